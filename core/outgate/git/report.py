"""What the sidecar found in a push's pack, which is all that `decide` needs to know of it."""

from collections.abc import Iterable

import msgspec

from outgate.action import ActionPart
from outgate.git.parts import GitPart
from outgate.headline import Evidence


class RefReport(msgspec.Struct, frozen=True):
    """The effect of one ref update. `paths` are those that any of its new commits changes.

    `rewrites` is set if it discards commits that this task did not push, and `is_unrelated` if it adds a root commit.
    """

    paths: frozenset[str] = frozenset()
    rewrites: bool = False
    is_unrelated: bool = False


class PushReport(msgspec.Struct, frozen=True):
    """`secrets` describes each that the push adds. `error` says why the rest of the report may be incomplete."""

    refs: dict[str, RefReport] = {}
    secrets: tuple[str, ...] = ()
    error: str = ""
    evidence: tuple[Evidence, ...] = ()


class InspectionError(Exception):
    """A push cannot be read in full. The message completes "The push was not read in full: "."""


def has_pack(parts: Iterable[ActionPart]) -> bool:
    """Whether `parts` are those of a push that does more than delete refs."""
    return any(isinstance(part, GitPart) and part.update and not part.update.deletes for part in parts)
