"""Cards, sessions and tokens over time, for installations without dashboards. Only unencrypted columns are read."""

import math
import time
from itertools import islice
from typing import Literal

from outgate.events import ApprovalStatus
from outgate.model_usage import UsageTotals
from outgate_review.api.operations import UserOperations
from outgate_review.approvals import formatting
from outgate_review.auth import Permission
from outgate_review.db import counts, model_usage
from outgate_review.schemas import Overview

Period = Literal["24h", "7d", "30d"]
# The duration of a step in seconds, and the number of steps.
_STEPS: dict[Period, tuple[int, int]] = {"24h": (3600, 24), "7d": (6 * 3600, 28), "30d": (86400, 30)}
_ANSWER_TIME_BUCKETS_SECONDS = (30, 120, 300, 900)
_MAX_POLICIES = 8


async def build_overview(operations: UserOperations, period: Period) -> Overview:
    step, step_count = _STEPS[period]
    start = (math.floor(time.time() / step) + 1 - step_count) * step
    card_namespaces, session_namespaces = (
        await operations.get_permitted_namespaces(Permission.GET_APPROVALS),
        await operations.get_permitted_namespaces(Permission.GET_SESSIONS),
    )
    async with operations.context.database.read() as tx:
        cards = await counts.count_cards(tx, card_namespaces, start, step)
        sessions = await counts.count_started_sessions(tx, session_namespaces, start, step)
        answer_times = await counts.count_answer_times(tx, card_namespaces, start, _ANSWER_TIME_BUCKETS_SECONDS)
        policies = await counts.count_cards_by_policy(tx, card_namespaces, start, _MAX_POLICIES)
        by_step, by_policy, by_model = await model_usage.sum_period_usage(tx, session_namespaces, start, step)
    names = [*(f"under {formatting.format_duration(limit)}" for limit in _ANSWER_TIME_BUCKETS_SECONDS), "longer"]
    return Overview(
        start=start,
        step=step,
        cards={
            status.value: [cards.get((index, status.value), 0) for index in range(step_count)]
            for status in ApprovalStatus
        },
        sessions={
            kind: [sessions.get((index, kind), 0) for index in range(step_count)] for kind in ("clean", "labelled")
        },
        answered={name: answer_times.get(index, 0) for index, name in enumerate(names)},
        policies=policies,
        model_usage=[by_step.get(index, UsageTotals()) for index in range(step_count)],
        usage_by_policy=dict(islice(by_policy.items(), _MAX_POLICIES)),
        usage_by_model=dict(islice(by_model.items(), _MAX_POLICIES)),
    )
