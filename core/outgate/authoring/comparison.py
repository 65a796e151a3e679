"""Aggregation of replay results in bounded memory. The field names are those of the JSON output."""

from collections.abc import Iterable

import msgspec

from outgate.authoring.replay import DecisionSummary, ReplayResult

MAX_GROUPS = 10_000
"""Limit: Groups of changed, and of uncertain, decisions that `replay` lists. Beyond it, the rest are only counted."""


class ResultGroup(msgspec.Struct, omit_defaults=True):
    """Actions with the same target and the same two decisions. `session` and `seq` identify the first."""

    target: str
    session: str
    seq: int
    count: int
    was: DecisionSummary | None = None
    now: DecisionSummary | None = None
    why: str | None = None


class Comparison(msgspec.Struct):
    """`outside` counts refusals that no rule caused, and `unlisted` the actions beyond `MAX_GROUPS`."""

    changed: int = 0
    same: int = 0
    unjudged: int = 0
    outside: int = 0
    unlisted: int = 0
    changes: list[ResultGroup] = []
    doubts: list[ResultGroup] = []


def compare_results(results: Iterable[ReplayResult]) -> Comparison:
    comparison = Comparison()
    groups: dict[object, ResultGroup] = {}
    for result in results:
        if result.changed:
            comparison.changed += result.count
            group_list = comparison.changes
        elif result.why:
            comparison.unjudged += result.count
            group_list = comparison.doubts
        else:
            comparison.same += result.count if result.was else 0
            comparison.outside += 0 if result.was else result.count
            continue
        if (key := (result.target, result.was, result.now, result.why)) in groups:
            groups[key].count += result.count
        elif len(group_list) < MAX_GROUPS:
            groups[key] = ResultGroup(
                result.target, result.session, result.seq, result.count, result.was, result.now, result.why
            )
            group_list.append(groups[key])
        else:
            comparison.unlisted += result.count
    return comparison
