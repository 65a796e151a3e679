"""Finds what distinguishes cards whose rows would otherwise be identical."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice, takewhile

from outgate.escaping import escape_control_characters
from outgate_review.approvals import formatting
from outgate_review.approvals.bodies import load_body
from outgate_review.context import ReviewContext
from outgate_review.page.folding import indent_json
from outgate_review.schemas import ApprovalInfo

MAX_COMPARED_BODY_BYTES = 32 * 2**10
"""Limit: A body that the queue compares with those of similar cards. A larger one is compared by its size."""
ROW_TITLE_LENGTH = 240
_MAX_DIFFERENCES = 3
_CONTEXT_LENGTH = 40


async def find_differences(context: ReviewContext, approvals: Sequence[ApprovalInfo]) -> dict[str, list[str]]:
    """Map the id of each card that shares its title with another to its first lines that not all of those have."""
    groups: defaultdict[str, list[ApprovalInfo]] = defaultdict(list)
    for approval in approvals:
        groups[formatting.format_title(approval, ROW_TITLE_LENGTH)].append(approval)
    differences = {}
    for group in (group for group in groups.values() if len(group) > 1):
        lines_by_id = {approval.id: await _list_lines(context, approval) for approval in group}
        common = set.intersection(*map(set, lines_by_id.values()))
        distinct_by_id = {
            id: list(islice((line for line in lines if line not in common), _MAX_DIFFERENCES))
            for id, lines in lines_by_id.items()
        }
        candidates = sorted({line for lines in distinct_by_id.values() for line in lines})
        for id, lines in distinct_by_id.items():
            differences[id] = [_abbreviate_line(line, candidates) for line in lines]
    return differences


async def _list_lines(context: ReviewContext, approval: ApprovalInfo) -> list[str]:
    """Return the card's content, with the part that most likely matters first."""
    if approval.body_size <= MAX_COMPARED_BODY_BYTES and (body := await load_body(context, approval)):
        text = escape_control_characters(body.decode(errors="backslashreplace"), keep="\n")
        body_lines = indent_json(body) or text.replace("&", "\n").split("\n")
    else:
        body_lines = [f"body: {approval.body_size:,} bytes"]
    details = [f"{name}: {text}" for name, text in approval.details if name != "header content-length"]
    lines = [approval.target, *body_lines, *details, f"pod: {approval.workload.pod_name}"]
    return [line.strip().removesuffix(",") for line in lines if line.strip(" ,[]{}")]


def _abbreviate_line(line: str, candidates: list[str]) -> str:
    """Shorten `line` to its start and the position at which it differs from the most similar of `candidates`."""
    if len(line) > 3 * _CONTEXT_LENGTH:
        # The most similar line is adjacent in sorted order.
        position = candidates.index(line)
        neighbours = candidates[max(0, position - 1) : position] + candidates[position + 1 : position + 2]
        index = max(
            (sum(takewhile(bool, map(str.__eq__, line, other, strict=False))) for other in neighbours), default=0
        )
        if index > 2 * _CONTEXT_LENGTH:
            line = f"{line[: _CONTEXT_LENGTH // 2]}…{line[index - _CONTEXT_LENGTH :]}"
    return formatting.truncate_text(line, 3 * _CONTEXT_LENGTH)
