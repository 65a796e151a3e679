"""The text and Markdown forms of a comparison. A policy's text never becomes markup or a terminal sequence."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from outgate.authoring.diff.changes import Change, ChangeKind
from outgate.escaping import escape_control_characters
from outgate_cli.diff.trees import PolicyComparison

MAX_MARKDOWN_BYTES = 60_000
"""Limit: The Markdown of `diff`, which must fit a pull request's comment. Beyond it, the rest is only counted."""

_TITLES: dict[ChangeKind, str] = {"widened": "Widened", "unknown": "Cannot tell", "narrowed": "Narrowed"}
_MAX_LISTED_RULES = 5
_MAX_SPAN_LENGTH = 500


def format_totals(comparisons: Sequence[PolicyComparison]) -> str:
    counts = Counter(change.kind for comparison in comparisons for change in comparison.changes)
    if not counts:
        return "Nothing is widened or narrowed."
    return f"{counts['widened']} widened, {counts['narrowed']} narrowed, {counts['unknown']} cannot tell."


def _format_change(change: Change, quote: Callable[[str], str]) -> list[str]:
    rules = ", ".join(map(quote, change.rules[:_MAX_LISTED_RULES]))
    rules += f" and {len(change.rules) - _MAX_LISTED_RULES} more" if len(change.rules) > _MAX_LISTED_RULES else ""
    lines = [f"rule{'s' * (len(change.rules) > 1)} {rules}: " * bool(rules) + quote(change.summary)]
    if example := change.example:
        labels = f", in a session that is {quote(' and '.join(example.labels))}" if example.labels else ""
        lines.append(f"for example {quote(example.action)}{labels}")
        lines += [f"was {quote(example.old)}; now {quote(example.new)}"] * (example.old != example.new)
    return lines


def _list_sections(comparisons: Sequence[PolicyComparison]) -> Iterator[tuple[str, str, str, list[Change]]]:
    """Yield every policy's widenings first, so that truncation drops narrowings before them."""
    for kind, title in _TITLES.items():
        for comparison in comparisons:
            if changes := [change for change in comparison.changes if change.kind == kind]:
                status = "" if comparison.status == "changed" else f" ({comparison.status})"
                yield title, comparison.policy, status, changes


def format_text(comparisons: Sequence[PolicyComparison]) -> str:
    lines = []
    for title, policy, status, changes in _list_sections(comparisons):
        lines.append(f"{title} in {policy}{status}:")
        lines += ("  " + "\n    ".join(_format_change(change, escape_control_characters)) for change in changes)
        lines.append("")
    return "\n".join([*lines, format_totals(comparisons)])


def _format_code_span(text: str) -> str:
    text = escape_control_characters(text)[:_MAX_SPAN_LENGTH]
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def format_markdown(comparisons: Sequence[PolicyComparison]) -> str:
    blocks, size, omitted_count = [f"### Outgate: {format_totals(comparisons)}"], 0, 0
    for title, policy, status, changes in _list_sections(comparisons):
        heading = f"\n**{title}** in {_format_code_span(policy)}{status}\n\n"
        for change in changes:
            block = heading + "- " + "\n  - ".join(_format_change(change, _format_code_span))
            heading, size = "", size + len(block.encode()) + 1
            if size > MAX_MARKDOWN_BYTES:
                omitted_count += 1
            else:
                blocks.append(block)
    if omitted_count:
        blocks.append(f"\n{omitted_count} more are not listed. `outgate diff` without `--markdown` prints them all.")
    return "\n".join(blocks)
