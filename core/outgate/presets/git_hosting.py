"""GitHub's and GitLab's REST APIs, for named repositories. Cloning and pushing are for a `git` rule.

Reference: Presets / GitHub and GitLab presets

GitHub's take `repos`, each `OWNER/NAME` or `OWNER/*`. GitLab's take `projects`, each `GROUP/NAME` or an id in quotes.
They read code, issues, pull or merge requests, releases, checks and CI runs, but no variables or security alerts. On
GitHub, the agent can also request reviewers. For GitHub Enterprise Server, set `hosts` and `basePath: /api/v3`.

With `scope: task`, opening a pull or merge request is not held. Nor is editing or commenting on that request, or on an
issue that the task names, as in `#91`. Any other edit or comment is.

A comparison or a pull request's `head` cannot name another owner's repository, and the sidecar rewrites pagination
links to name the repository. GitLab's `sudo` is refused, and so is text with a line that starts with a slash, which
would run as a command such as `/merge`.

GitHub's GraphQL leads from any object to any repository. So version 2 lists each field that may be selected, and
redacts a repository's parent and an issue's linked issues. A mutation's target id must come from a permitted query.
"""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta

from outgate.model.base import constrain_format
from outgate.presets.base import BasePath, BasePathPreset, RawMapping, build_closed_schema

Repo = Annotated[
    str, constrain_format(r"^[A-Za-z0-9_-]+/(\*|\.?[A-Za-z0-9_-][A-Za-z0-9._-]*)$", 200, "OWNER/NAME or OWNER/*")
]
Project = Annotated[
    str,
    constrain_format(
        r"^([0-9]+|[A-Za-z0-9_][A-Za-z0-9._-]*(/[A-Za-z0-9_][A-Za-z0-9._-]*)+)$", 255, "GROUP/NAME, or an id in quotes"
    ),
]

# Settings, hooks, keys, variables and security alerts are left out: each can hold a secret.
_GITHUB_READS = (
    "issues pulls contents readme commits compare branches tags git releases labels milestones statuses "
    "check-runs check-suites actions/runs actions/jobs actions/workflows"
)
_GITLAB_READS = (
    "/repository/** /issues/** /merge_requests/** /labels/** /milestones/** /releases/** "
    "/pipelines /pipelines/* /pipelines/*/jobs /jobs /jobs/* /jobs/*/trace"
)
# Both services also take a body's fields from the query.
_NO_QUERY = "size(query) == 0"
# OWNER:REPO:BRANCH in a comparison names another repository, and a branch's protection is a setting.
_GITHUB_OWN_CONTENT = "!path.matches('(?is)/repos/[^/]+/[^/]+/(compare/.*:|branches/.+/protection)')"
# With an administrator's token, sudo acts as any user.
_NO_SUDO_HEADER = "!has(headers.sudo)"
# A GET of merge_ref writes a ref, and from_project_id compares with another project.
_GITLAB_OWN_READS = (
    "!path.matches('(?i)/merge_requests/[^/]+/merge_ref') && !has(query.from_project_id) && !has(query.sudo) && "
    + _NO_SUDO_HEADER
)
_TEXT = {"type": "string"}
# GitLab runs a line that starts with a slash as a command, such as /merge or /approve.
_NO_COMMAND = {**_TEXT, "not": {"pattern": r"(^|[\r\n])\s*/"}}

Scope = Literal["repository", "task"]


def _build_creation_fields(id_field: str) -> RawMapping:
    """Opening a request publishes no more than pushing its branch did, so it is not held, and its number is vouched."""
    return {"accepts": ["untrusted"], "vouches": [id_field]}


class GithubRead(BasePathPreset, frozen=True, kw_only=True):
    hosts = ("api.github.com",)
    hint = (
        "In the preset's with, repos lists the repositories. "
        "It never permits merging, settings such as branch protection, or a comparison or head in another repository."
    )

    repos: Annotated[tuple[Repo, ...], Meta(min_length=1)]

    def get_repo_paths(self, paths: str) -> list[str]:
        return self.prefix_paths(paths, [f"/repos/{repo}" for repo in self.repos])

    def generate_rules(self) -> Iterator[RawMapping]:
        resource_paths = " ".join(f"/{area}/**" for area in _GITHUB_READS.split())
        yield {
            "name": "read",
            "paths": [
                *self.prefix_paths(" ".join(f"/repos/{repo}" for repo in self.repos)),
                *self.get_repo_paths(resource_paths),
            ],
            "when": _GITHUB_OWN_CONTENT,
        }


class GithubPullRequests(GithubRead, frozen=True, kw_only=True):
    scope: Scope = "repository"

    def generate_rules(self) -> Iterator[RawMapping]:
        yield from GithubRead.generate_rules(self)
        post: RawMapping = {"methods": ["POST"], "class": "disclose"}
        comment_paths = "/issues/*/comments /pulls/*/comments /pulls/*/comments/*/replies"
        guard: RawMapping = {}
        if self.scope == "task":
            # Issues and pull requests share one sequence of numbers.
            guard = {"guard": [f"{path} as issue" for path in self.prefix_paths("/repos/*/*/*/{number}")]}
            comment_paths += " /pulls/*/requested_reviewers"
            yield {"name": "open", **post, **self._build_open_fields()}
        else:
            schema = {
                "description": "a head that is a branch of the repository, and no head_repo",
                "properties": {"head": self._build_head_schema(), "head_repo": False},
            }
            yield {
                "name": "open",
                **post,
                "paths": self.get_repo_paths("/pulls /pulls/*/requested_reviewers"),
                "schema": schema,
            }
        yield {"name": "comment", **post, "paths": self.get_repo_paths(comment_paths), **guard}
        yield {
            "name": "edit",
            "methods": ["PATCH"],
            "class": "disclose",
            "paths": self.get_repo_paths("/pulls/*"),
            "when": _NO_QUERY,
            "schema": build_closed_schema({"title": _TEXT, "body": _TEXT}, "title and body only"),
            **guard,
        }

    def _build_head_schema(self) -> RawMapping:
        """A `head` with another owner would propose untrusted code."""
        owners = "|".join(dict.fromkeys(repo.partition("/")[0] for repo in self.repos))
        return {**_TEXT, "pattern": f"^((?i:{owners}):)?[^:]+$"}

    def _build_open_fields(self) -> RawMapping:
        """`issue` would convert another issue."""
        fields = dict.fromkeys(("title", "body", "base", "draft", "maintainer_can_modify"), True)
        head = self._build_head_schema()
        return {
            "paths": self.get_repo_paths("/pulls"),
            "when": _NO_QUERY,
            "schema": build_closed_schema(
                {**fields, "head": head}, "a new pull request from a branch of the repository"
            ),
            **_build_creation_fields("$.number as issue"),
        }


class GitlabRead(BasePathPreset, frozen=True, kw_only=True):
    hosts = ("gitlab.com",)
    hint = (
        "In the preset's with, projects lists the projects. "
        "It never permits merging, settings, sudo, merge_ref, or a comparison with another project."
    )

    projects: Annotated[tuple[Project, ...], Meta(min_length=1)]
    base_path: BasePath = "/api/v4"

    def get_project_roots(self) -> list[str]:
        return [f"/projects/{project.replace('/', '%2F')}" for project in self.projects]

    def generate_rules(self) -> Iterator[RawMapping]:
        # The project resource is excluded, because it exposes the runners' token to a maintainer.
        yield {
            "name": "read",
            "paths": self.prefix_paths(_GITLAB_READS, self.get_project_roots()),
            "when": _GITLAB_OWN_READS,
        }


class GitlabMergeRequests(GitlabRead, frozen=True, kw_only=True):
    scope: Scope = "repository"

    def _build_scope_fields(self, rule_name: str) -> RawMapping:
        if self.scope != "task":
            return {}
        if rule_name == "open":
            return _build_creation_fields("$.iid as merge_request")
        roots = self.get_project_roots()
        return {
            "guard": [
                f"{path} as {kind}"
                for kind in ("issue", "merge_request")
                for path in self.prefix_paths(f"/{kind}s/{{iid}}", roots)
            ]
        }

    def generate_rules(self) -> Iterator[RawMapping]:
        yield from GitlabRead.generate_rules(self)
        text_fields = {"title": _TEXT, "description": _NO_COMMAND}
        creation_fields = {
            **text_fields,
            "source_branch": _TEXT,
            "target_branch": _TEXT,
            "reviewer_ids": True,
            "squash": True,
        }
        note_paths = "/merge_requests/*/notes /merge_requests/*/discussions/*/notes /issues/*/notes"
        for name, method, paths, fields in (
            ("open", "POST", "/merge_requests", creation_fields),
            ("comment", "POST", note_paths, {"body": _NO_COMMAND}),
            ("edit", "PUT", "/merge_requests/*", text_fields),
        ):
            yield {
                "name": name,
                "methods": [method],
                "class": "disclose",
                "paths": self.prefix_paths(paths, self.get_project_roots()),
                "when": f"{_NO_QUERY} && {_NO_SUDO_HEADER}",
                "schema": build_closed_schema(
                    dict(fields), f"only {', '.join(fields)}, and no line that starts with a slash"
                ),
                **self._build_scope_fields(name),
            }
