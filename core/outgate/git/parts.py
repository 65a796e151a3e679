"""The parts of a git request, independent of its transport."""

import re
from enum import StrEnum

from outgate.action import Action, ActionPart
from outgate.git.push import Push, RefUpdate
from outgate.headline import Headline
from outgate.reasons import ActionRefusedError, Reason

MAX_REPO_NAME_LENGTH = 512
"""Limit: Characters in a git repository's name. Beyond it, the action is refused with `ambiguous`."""

_SEGMENT = re.compile(r"(?!\.+\Z)[\w.~@+][\w.~@+ -]*(?<! )")


class GitOperation(StrEnum):
    """Each value is the text that precedes the repository name in a part's summary."""

    LIST = "listing the refs of"
    FETCH = "fetching"
    DUMB = "a dumb-protocol fetch of"
    PREPARE = "starting a push to"
    UPDATE = "in"
    OPTION = "for"
    UPLOAD = "uploading LFS objects to"


class GitPart(ActionPart, frozen=True, kw_only=True):
    operation: GitOperation
    repo: str
    update: RefUpdate | None = None
    option: str = ""

    def get_headline(self, action: Action) -> Headline | None:
        if not (update := self.update):
            return None
        verb = "delete" if update.deletes else "create" if update.creates else "push to"
        return Headline(f"{verb} {update.ref} in {self.repo} on {action.destination.authority}")


def normalize_repo_name(path: str) -> str:
    """Return `path` without a leading `/` or `~/`, and without a trailing `/`, `/.git` or `.git`."""
    name = path.removeprefix("/").removeprefix("~/").removesuffix("/").removesuffix("/.git").removesuffix(".git")
    if len(name) > MAX_REPO_NAME_LENGTH or not all(map(_SEGMENT.fullmatch, name.split("/"))):
        raise ActionRefusedError(
            Reason.AMBIGUOUS,
            f"{path[:MAX_REPO_NAME_LENGTH]!a} is not a plain repository name. Write it without dot segments, "
            "doubled slashes or special characters.",
        )
    return name


def create_git_part(operation: GitOperation, repo: str) -> GitPart:
    read, preliminary = (
        operation in (GitOperation.FETCH, GitOperation.DUMB),
        operation in (GitOperation.LIST, GitOperation.PREPARE),
    )
    return GitPart(summary=f"{operation} {repo}", read=read, preliminary=preliminary, operation=operation, repo=repo)


def create_push_parts(repo: str, push: Push | None) -> list[GitPart]:
    """Return one part for update update and option. A push with no updates is a ref listing or git's probe request."""
    if push is None or not push.updates:
        return [create_git_part(GitOperation.PREPARE, repo)]
    return [
        *(
            GitPart(
                summary=f"{update} {GitOperation.UPDATE} {repo}",
                operation=GitOperation.UPDATE,
                repo=repo,
                update=update,
            )
            for update in push.updates
        ),
        *(
            GitPart(
                summary=f"the push option {option!r} {GitOperation.OPTION} {repo}",
                operation=GitOperation.OPTION,
                repo=repo,
                option=option,
            )
            for option in push.options
        ),
    ]
