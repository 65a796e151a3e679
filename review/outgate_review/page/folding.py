"""Splits a body or evidence into lines, and folds what is long, so that no part of it can push another off the screen.

JSON is folded as indented text and is never decoded, so duplicate keys, numbers and escapes appear as they are sent.
"""

import re
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import msgspec

from outgate.escaping import escape_control_characters
from outgate_review.approvals.formatting import truncate_text

MAX_FOLDED_JSON_DEPTH = 16
"""Limit: Nesting levels of a body that a card shows field by field. A deeper one is shown as text."""
MAX_JSON_LINES = 200_000
"""Limit: Values in a body that a card shows field by field. A body with more is shown as text."""
_MAX_LINE_LENGTH = 160
_PREVIEW_LENGTH = 80
_MAX_NESTED_LINES = 24
_MAX_TOP_LEVEL_LINES = 500
_MAX_TEXT_LINES = 60
_MAX_TEXT_LENGTH = 3000
_MAX_FOLDED_LENGTH = 2**15
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')


class Line(NamedTuple):
    """A displayed line. If `folded` is set, `text` is its preview and `note` is its size."""

    text: str
    folded: str = ""
    note: str = ""


def indent_json(body: bytes) -> list[str] | None:
    """Return the indented lines of `body`, or None if it is not JSON or would grow too much."""
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        msgspec.json.decode(body, type=msgspec.Raw)
        structure = _JSON_STRING.sub(b"", body)
        if sum(map(structure.count, b",[{")) > MAX_JSON_LINES:
            return None
        depths = accumulate(1 if bracket in b"[{" else -1 for bracket in re.sub(rb"[^][{}]++", b"", structure))
        if max(depths, default=0) <= MAX_FOLDED_JSON_DEPTH:
            return escape_control_characters(msgspec.json.format(body).decode(), keep="\n").split("\n")
    return None


def fold_json(body: bytes) -> list[Line] | None:
    """Return lines that show every top-level field, or None if `indent_json` does."""
    if (texts := indent_json(body)) is None:
        return None
    # Each open container has the index of its first line in `texts`, and in `lines`.
    containers: list[tuple[int, int]] = []
    lines: list[Line] = []
    for index, text in enumerate(texts):
        if text.endswith(("{", "[")):
            containers.append((index, len(lines)))
        lines.append(_fold_line(text))
        if text.lstrip().startswith(("}", "]")):
            text_start, line_start = containers.pop()
            if containers and len(lines) - line_start > _MAX_NESTED_LINES:
                preview = f"{lines[line_start].text} … {text.lstrip()}"
                lines[line_start:] = [_fold_lines(preview, texts[text_start : index + 1])]
    if len(lines) > _MAX_TOP_LEVEL_LINES and body.lstrip().startswith(b"["):
        return _fold_remainder(lines, _MAX_TEXT_LINES)
    return _fold_remainder(lines, _MAX_TOP_LEVEL_LINES * _MAX_NESTED_LINES)


def fold_text(text: str, visible_length: int = _MAX_TEXT_LENGTH) -> list[Line]:
    """Return the first lines of `text`, which is already escaped, and then one fold with the remainder."""
    head = text[:visible_length].split("\n")[:_MAX_TEXT_LINES]
    remainder = text[len("\n".join(head)) :].removeprefix("\n")
    folds = [Line("…", remainder, f"{len(remainder):,} more characters")] if remainder else []
    return [*map(Line, head), *folds]


def _fold_line(text: str) -> Line:
    if len(text) <= _MAX_LINE_LENGTH:
        return Line(text)
    note = f"{len(text) - _PREVIEW_LENGTH:,} more characters"
    return Line(f"{text[:_PREVIEW_LENGTH]}…", truncate_text(text.lstrip(), _MAX_FOLDED_LENGTH), note)


def _fold_lines(preview: str, texts: list[str]) -> Line:
    return Line(preview, truncate_text("\n".join(texts), _MAX_FOLDED_LENGTH), f"{len(texts):,} lines")


def _fold_remainder(lines: list[Line], visible_count: int) -> list[Line]:
    remainder = [line.folded or line.text for line in lines[visible_count:]]
    return [*lines[:visible_count], _fold_lines("…", remainder)] if remainder else lines
