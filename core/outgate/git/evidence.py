"""The commits, files and diff that the card of a push shows."""

import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import unified_diff
from itertools import islice

from outgate.git.history import Change
from outgate.git.inspection import PushInspection
from outgate.git.packs import ObjectType
from outgate.git.push_checks import is_ci_path
from outgate.git.report import InspectionError
from outgate.headline import Evidence
from outgate.token_formats import find_tokens

MAX_LISTED_ITEMS = 200
"""Limit: Commits, files and diffs on the card of a push, each. Further ones are counted."""
MAX_DIFF_LINES = 4000
"""Limit: Lines of a file, from its first change to its last, that the card of a push compares. Beyond it, the card
says that the file is too large to show.
"""
_MAX_FILE_BYTES = 2**20
_MAX_DIFF_CHARACTERS = 60_000
_CONTEXT_LINES = 3


def render_evidence(inspection: PushInspection) -> tuple[Evidence, ...]:
    """Show each commit's own changes, CI configuration first, since a later commit does not hide an earlier one."""
    changes = [(commit_id, change) for commit_id, items in inspection.commits.items() for change in items]
    changes.sort(key=lambda item: not is_ci_path(item[1].path))
    shown = changes[:MAX_LISTED_ITEMS]
    with suppress(InspectionError):
        blob_ids = {blob_id for _, change in shown for blob_id in (change.old, change.new) if blob_id}
        inspection.remote.fetch_objects(blob_ids - inspection.store.entries.keys())
    files = dict.fromkeys(f"{'D' if not item.new else 'M' if item.old else 'A'} {item.path!r}" for _, item in changes)
    commits = [_describe_commit(inspection, commit_id) for commit_id in islice(inspection.commits, MAX_LISTED_ITEMS)]
    diffs: list[str] = []
    remaining_characters = _MAX_DIFF_CHARACTERS
    with suppress(InspectionError):
        for commit_id, change in shown:
            text = "\n".join(_generate_diff(inspection, commit_id, change))
            if len(text) > remaining_characters:
                diffs.append(f"{text[:remaining_characters]}\n(truncated)")
                break
            diffs.append(text)
            remaining_characters -= len(text)
    return (
        Evidence("Commits", _join_items(commits, len(inspection.commits))),
        Evidence("Files", _join_items(list(islice(files, MAX_LISTED_ITEMS)), len(files))),
        Evidence("Diff", _join_items(diffs, len(changes))),
    )


def _join_items(items: list[str], total_count: int) -> str:
    omitted = [f"(and {total_count - len(items)} more, not shown)"] if total_count > len(items) else []
    return "\n".join([*items, *omitted]) or "(none)"


def _describe_commit(inspection: PushInspection, commit_id: bytes) -> str:
    headers, _, message = inspection.store.read_object(commit_id, ObjectType.COMMIT).partition(b"\n\n")
    author = re.search(rb"^author ([^>\n]{0,100}>?)", headers, re.MULTILINE)
    subject = _redact_tokens(message[:8192]).partition("\n")[0][:120]
    return f"{commit_id[:12].decode()} {subject} ({author[1].decode(errors='replace') if author else 'no author'})"


def _generate_diff(inspection: PushInspection, commit_id: bytes, change: Change) -> Iterator[str]:
    yield f"=== {change.path!r} in {commit_id[:12].decode()}"
    old, new = (_read_lines(inspection, blob_id) for blob_id in (change.old, change.new))
    if old is None or new is None:
        yield "(binary, too large or not available)"
        return
    # Comparison takes quadratic time, so the unchanged start and end are removed first.
    start = max(0, _count_common_lines(old, new) - _CONTEXT_LINES)
    old, new = old[start:], new[start:]
    end = max(0, _count_common_lines(old[::-1], new[::-1]) - _CONTEXT_LINES)
    old, new = old[: len(old) - end], new[: len(new) - end]
    if old and new and max(len(old), len(new)) > MAX_DIFF_LINES:
        yield "(too large to show)"
        return
    for line in islice(unified_diff(old, new, lineterm=""), 2, None):
        yield re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + start), line) if line[0] == "@" else line


def _count_common_lines(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(old), len(new)))


def _read_lines(inspection: PushInspection, blob_id: bytes | None) -> list[str] | None:
    if blob_id is None:
        return []
    entry = inspection.store.entries.get(blob_id)
    content = inspection.store.read_entry(entry) if entry and entry.size <= _MAX_FILE_BYTES else None
    if content is None or len(content[1]) > _MAX_FILE_BYTES or b"\0" in content[1]:
        return None
    return _redact_tokens(content[1]).removesuffix("\n").split("\n")


def _redact_tokens(data: bytes) -> str:
    redacted = bytearray(data)
    for span in find_tokens(data):
        redacted[span.start : span.end] = re.sub(rb"[^\n]", b"*", data[span.start : span.end])
    return redacted.decode(errors="replace")
