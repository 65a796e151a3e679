"""Version 2 of the GitHub presets, which adds the GraphQL that `gh` sends.

GitHub's graph leads from any object to any repository, so each rule lists the fields that a query may select. A
mutation names its target by an opaque id, so it is guarded by the ids that a permitted query returned. An alias could
make any text appear under a vouched name, which is why a field with an alias must be listed with it.
"""

import re
from collections.abc import Iterator, Sequence

from outgate.presets.base import RawMapping
from outgate.presets.git_hosting import GithubPullRequests, GithubRead


def _nest(parents: str, children: str) -> str:
    """Return each of the space-separated `children` below each of the space-separated `parents`."""
    return " ".join(f"{parent}.{child}" for parent in parents.split() for child in children.split())


_USER = "__typename id databaseId login name"
_LIST = "totalCount pageInfo.* nodes.*"
_REACTIONS = "reactionGroups.content reactionGroups.users.totalCount"
_CHECKS = _nest(
    "statusCheckRollup:commits.nodes.commit.statusCheckRollup.contexts",
    "* pageInfo.* nodes.* checkRunCountsByState.* statusContextCountsByState.* nodes.checkSuite.workflowRun.event "
    "nodes.checkSuite.workflowRun.workflow.name",
)
_DISCUSSION = " ".join(
    [
        f"* milestone.* issueType.* subIssuesSummary.* {_REACTIONS}",
        _nest("author assignees.nodes comments.nodes.author", _USER),
        _nest("labels comments", _LIST),
        _nest("comments.nodes", _REACTIONS),
        _nest("projectItems", "totalCount pageInfo.* nodes.id nodes.project.id nodes.project.title"),
        "assignees.totalCount projectItems.nodes.status:fieldValueByName.*",
    ]
)
_PULL_REQUEST = " ".join(
    [
        f"{_DISCUSSION} {_CHECKS} autoMergeRequest.* commits.totalCount reviews.nodes.commit.oid",
        _nest("autoMergeRequest.enabledBy headRepositoryOwner reviews.nodes.author", _USER),
        _nest("headRepository", "id name nameWithOwner"),
        _nest("reviewRequests.nodes.requestedReviewer", f"{_USER} slug organization.login"),
        _nest("reviews files", _LIST),
        _nest("reviews.nodes", _REACTIONS),
    ]
)
_ISSUE = "repository.issue:issueOrPullRequest"
_REPOSITORY = (
    "id databaseId name nameWithOwner url owner.login sshUrl description hasIssuesEnabled hasWikiEnabled "
    "viewerPermission defaultBranchRef.name mergeCommitAllowed rebaseMergeAllowed squashMergeAllowed"
)
# `gh` always selects these, which can be in another repository. They are redacted from the response.
_LINKED_ISSUES = "parent subIssues blockedBy blocking"
_LINKED_ISSUE_FIELDS = _nest(_LINKED_ISSUES, "* repository.nameWithOwner nodes.* nodes.repository.nameWithOwner")
_REPOSITORY_FIELDS = " ".join(
    [
        _nest("repository repository.parent", _REPOSITORY),
        _nest(_ISSUE, f"{_DISCUSSION} {_LINKED_ISSUE_FIELDS}"),
        _nest("repository.issue", _DISCUSSION),
        _nest("repository.pullRequest repository.pullRequests.nodes", _PULL_REQUEST),
    ]
)
_SUBJECT_IDS = [f"$.data.repository.{path}.id" for path in ("issue", "pullRequest", "pullRequests.nodes[*]")]
_SCHEMA_TYPES = "PullRequest WorkflowRun StatusCheckRollupContextConnection"
_CREATION_INPUTS = ["repositoryId", "baseRefName", "headRefName", "title", "body", "draft", "maintainerCanModify"]


def _build_graphql_rule(name: str, operations: str, root_field: str, fields: str) -> RawMapping:
    class_ = "disclose" if operations == "mutations" else "read"
    return {"name": name, "class": class_, "graphql": {operations: [root_field], "fields": fields.split()}}


def _generate_query_rules(repos: Sequence[str], subject_condition: str | None) -> Iterator[RawMapping]:
    """`subject_condition` is a suffix for `vouches` that selects the ids that accept a comment, or None for no ids."""
    pattern = "|".join(repo.replace(".", "[.]").replace("*", "[^/]+") for repo in repos)
    kinds = ("github_node",) if subject_condition is None else ("github_node", f"github_subject{subject_condition}")
    yield _build_graphql_rule("query", "queries", "repository", _REPOSITORY_FIELDS) | {
        "when": f"(graphql.arguments.owner + '/' + graphql.arguments.name).matches('(?i)^({pattern})$')",
        "redact": ["$.data.repository.parent", *_nest("$.data.repository.issue", _LINKED_ISSUES).split()],
        "vouches": [
            "$.data.repository.id as github_repository",
            *(f"{path} as {kind}" for path in _SUBJECT_IDS for kind in kinds),
        ],
        "vouchesAlways": True,
    }
    node_fields = _nest("node", f"{_CHECKS} {_nest('comments', _LIST)}")
    node_fields += " " + _nest("node.comments.nodes", f"{_REACTIONS} {_nest('author', _USER)}")
    yield _build_graphql_rule("node", "queries", "node", node_fields) | {"guard": ["$.arguments.id as github_node"]}
    yield _build_graphql_rule("schema", "queries", "__type", re.sub(r"\w+", r"\g<0>:__type.fields.name", _SCHEMA_TYPES))


class GithubReadV2(GithubRead, frozen=True, kw_only=True):
    additions = "the GraphQL of gh issue view, pr view and pr checks"

    def generate_rules(self) -> Iterator[RawMapping]:
        yield from GithubRead.generate_rules(self)
        yield from _generate_query_rules(self.repos, None)


class GithubPullRequestsV2(GithubPullRequests, frozen=True, kw_only=True):
    additions = "the GraphQL of gh issue view, issue comment, pr create, pr view, pr comment and pr checks"

    def generate_rules(self) -> Iterator[RawMapping]:
        for rule in GithubPullRequests.generate_rules(self):
            # `gh pr comment` names a pull request by its node id, however it was opened.
            yield rule | {"vouches": [*rule["vouches"], "$.node_id as github_subject"]} if "vouches" in rule else rule
        # In a task's scope, an id accepts a comment only if the REST API would accept one for the number in its URL.
        yield from _generate_query_rules(self.repos, " if url as issue" if self.scope == "task" else "")
        created_fields = _nest("createPullRequest.pullRequest", "id url number")
        yield _build_graphql_rule("gh-open", "mutations", "createPullRequest", created_fields) | {
            "when": f"graphql.arguments.input.all(key, key in {_CREATION_INPUTS}) && "
            f"graphql.arguments.input.headRefName.matches('{self._build_head_schema()['pattern']}')",
            "guard": ["$.arguments.input.repositoryId as github_repository"],
            "vouches": [
                "$.data.createPullRequest.pullRequest.id as github_subject",
                # `gh` does not select the number, by which the REST API names the pull request.
                "$.data.createPullRequest.pullRequest.url as issue",
            ],
            "vouchesAlways": True,
            "accepts": ["untrusted"] if self.scope == "task" else [],
        }
        yield _build_graphql_rule("gh-comment", "mutations", "addComment", "addComment.commentEdge.node.url") | {
            "guard": ["$.arguments.input.subjectId as github_subject"]
        }
