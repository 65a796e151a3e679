"""Patterns over slash-separated names: `*` within a segment, `**` across segments."""

import re
from collections.abc import Callable

# Represents a percent-encoded slash that the server treats as a separator.
DECODED_SLASH = "\uf8ff"

_SLASH = f"[/{DECODED_SLASH}]"
_NOT_SLASH = f"[^/{DECODED_SLASH}]"


def validate_glob(glob: str) -> str:
    if any("**" in segment and segment != "**" for segment in glob.split("/")):
        raise ValueError(f'"{glob}" has ** inside a segment; make it a segment of its own, as in /a/**/*.json')
    return glob


def translate_glob(glob: str, translate_literal: Callable[[str], str] = re.escape) -> str:
    """Translate a glob that starts with a slash into a regular expression for `fullmatch`.

    Each wildcard except the last is an atomic group, which loses no match and prevents backtracking.
    """
    runs = [""]
    for segment in glob.split("/")[1:]:
        if segment == "**":
            runs.append("")
        else:
            runs[-1] += _SLASH + _translate_segment(segment, translate_literal)
    return _join_with_wildcard(runs, f"(?:{_SLASH}{_NOT_SLASH}*+)*")


def translate_name_pattern(pattern: str) -> str:
    """Translate a pattern in which `*` matches any text, including slashes, into a regular expression."""
    return _join_with_wildcard([re.escape(fragment) for fragment in pattern.split("*")], ".*")


def _translate_segment(segment: str, translate_literal: Callable[[str], str]) -> str:
    if segment == "*":
        return f"{_NOT_SLASH}++"
    fragments = [translate_literal(fragment) for fragment in segment.split("*")]
    return f"(?>{_join_with_wildcard(fragments, f'{_NOT_SLASH}*')}(?!{_NOT_SLASH}))"


def _join_with_wildcard(fragments: list[str], wildcard: str) -> str:
    first, *rest = fragments
    if not rest:
        return first
    return first + "".join(f"(?>{wildcard}?{fragment})" for fragment in rest[:-1]) + wildcard + rest[-1]


def includes_name(outer: str, inner: str) -> bool:
    """Compare patterns in which `*` is any text. A `*` of `inner` can only be matched by one of `outer`."""
    return outer == inner or ("*" in outer and re.fullmatch(translate_name_pattern(outer), inner) is not None)


def includes_path(outer: str, inner: str) -> bool:
    """Whether the glob `outer` matches every path that the glob `inner` does."""
    if outer == inner or "*" not in outer:
        return outer == inner
    inner_segments = inner.split("/")
    indexes = {0}
    for segment in outer.split("/"):
        if segment == "**":
            indexes = set(range(min(indexes), len(inner_segments) + 1))
        else:
            remaining = (index for index in indexes if index < len(inner_segments))
            indexes = {index + 1 for index in remaining if _includes_segment(segment, inner_segments[index])}
        if not indexes:
            return False
    return len(inner_segments) in indexes


def _includes_segment(outer: str, inner: str) -> bool:
    # An escape or a task's parameter can stand for a slash.
    is_plain = inner not in ("", "**") and not re.search("[%{]", outer + inner)
    return outer == inner or (is_plain and includes_name(outer, inner))
