"""The reasons for which the contents of a permitted push need a person's approval.

Reference: SSH and git / What a push may change

CI configuration is the workflows and actions of GitHub, Gitea, Forgejo and GitLab, a `Jenkinsfile`, and the files of
other well-known CI services. Only a glob in `git.paths` that itself names such a path permits it, so `**` does not.
Every new commit is checked, and a commit is new if no branch on the server has it.

`fetch` covers every ref, and starting a push shows the agent every ref's name. List `pushOptions` with care: some
servers merge a branch or change a setting on an option.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from outgate.git.access import compile_globs
from outgate.git.report import PushReport, RefReport
from outgate.model.rule import GitSpec

# Files that a forge or CI service executes, with the repository's secrets, as soon as they are pushed. A parent
# directory matches by itself, because a link or a submodule in its place can supply its contents.
_CI_PATH = re.compile(
    r"""(?:
      \.(?:github|gitea|forgejo|gitlab)(?:\Z|/(?:workflows|actions|ci|\*\*)(?:/|\Z))
    | \.(?:circleci|buildkite|woodpecker|tekton|teamcity|semaphore|azure-pipelines|builds|lighthouse)(?:/|\Z)
    | (?:.*/)?(?:[^/]*\.gitlab-ci\.ya?ml\Z|jenkinsfile[^/]*\Z)
    | (?:\.(?:travis|drone|woodpecker|cirrus|appveyor)|azure-pipelines|bitbucket-pipelines|cloudbuild|buildspec
        |appveyor|bitrise|codemagic)(?:[.-][^/]*)?\.(?:ya?ml|json|jsonnet|star)\Z
    )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def is_ci_path(path: str) -> bool:
    return _CI_PATH.match(path.replace("\\", "/")) is not None


def check_push(spec: GitSpec, report: PushReport, *, holds_secrets: bool) -> Iterator[str]:
    """Yield a sentence for each reason to hold a push under the rule whose `git` block is `spec`."""
    if report.error:
        yield f"The push was not read in full: {report.error}."
    yield from (f"It adds what looks like {secret}." for secret in report.secrets if holds_secrets)
    for name, ref in report.refs.items():
        yield from _check_ref(spec, name, ref)


def _check_ref(spec: GitSpec, name: str, ref: RefReport) -> Iterator[str]:
    if ref.rewrites and not spec.force and not name.startswith("refs/tags/"):
        yield f"It rewrites {name[:200]}, and discards commits that this task did not push."
    if ref.is_unrelated:
        yield f"It adds history to {name[:200]} that is unrelated to the repository's."
    listed_paths, listed_ci_paths = _compile_paths(spec.paths)
    if paths := [path for path in ref.paths if is_ci_path(path) and not listed_ci_paths.fullmatch(f"/{path}")]:
        yield f"It changes CI configuration: {_format_paths(paths)}."
    if paths := [path for path in ref.paths if spec.paths and not listed_paths.fullmatch(f"/{path}")]:
        yield f"It changes paths that the rule does not list: {_format_paths(paths)}."


@lru_cache(maxsize=256)
def _compile_paths(globs: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Only a glob that itself names CI configuration permits it, so that `**` does not."""
    return compile_globs(globs), compile_globs(list(filter(is_ci_path, globs)))


def _format_paths(paths: list[str]) -> str:
    names = ", ".join(ascii(path[-120:]) for path in sorted(paths)[:3])
    return f"{names} and {len(paths) - 3} more" if len(paths) > 3 else names
