"""Counters for budgets and rate limits. An action that would exceed a counter's limit is refused.

Reference: Containment / How budgets count

Each call in a batch counts, and an upload is aborted at `bytesOut`. `per` is a sliding window of 60 slices, rounded
towards refusing. Counts survive a restart of the sidecar.

A shared budget is charged in review before the action is sent. Two pods that compete for its last unit may both be
refused, and the unit stays spent. A stream reserves each byte first, except under a Job's own `budget`: there it is
reported twice a second, so parallel pods can exceed `bytesOut` by what they stream between reports.
"""

import math
from collections.abc import Iterator

from outgate.model.base import Class, parse_duration
from outgate.model.containment import Budget, RuleLimit, parse_size
from outgate.model.prices import MICRODOLLARS_PER_DOLLAR, format_microdollars, parse_dollars
from outgate.model_usage import SpendUnit
from outgate.policy.decision import NEVER_EXPIRES, BudgetCounter

# A sliding window is divided into this many buckets. A charge expires when its entire bucket has left the window.
BUCKETS_PER_PERIOD = 60


def create_budget_counters(
    budget: Budget, class_: Class, name_prefix: str, description_prefix: str, expires_at: int = NEVER_EXPIRES
) -> Iterator[BudgetCounter]:
    if budget.requests is not None:
        yield BudgetCounter(
            f"{name_prefix}requests",
            budget.requests,
            f"{description_prefix} budget of {budget.requests} requests",
            expires_at,
        )
    if (limit := getattr(budget, class_, None)) is not None:
        yield BudgetCounter(
            f"{name_prefix}{class_}",
            limit,
            f"{description_prefix} budget of {limit} actions of class {class_}",
            expires_at,
        )
    if budget.bytes_out is not None:
        description = f"{description_prefix} budget of {budget.bytes_out} bytes out"
        yield BudgetCounter(
            f"{name_prefix}bytesOut", parse_size(budget.bytes_out), description, expires_at, counts_bytes=True
        )
    model_limits: list[tuple[SpendUnit, int, str]] = []
    if budget.tokens is not None:
        model_limits.append(("tokens", budget.tokens, f"{budget.tokens:,} tokens"))
    if budget.cost is not None:
        microdollars = int(parse_dollars(budget.cost) * MICRODOLLARS_PER_DOLLAR)
        model_limits.append(("cost", microdollars, format_microdollars(microdollars)))
    for unit, model_limit, amount in model_limits:
        yield BudgetCounter(
            f"{name_prefix}{unit}",
            model_limit,
            f"{description_prefix} budget of {amount}",
            expires_at,
            increment=0,
            unit=unit,
            is_extensible=budget.when_spent == "approve" and model_limit > 0,
        )


def create_limit_counter(rule: str, limit: RuleLimit, now: float) -> BudgetCounter:
    description = f'the limit of rule "{rule}", which is {limit.requests} requests'
    if limit.per is None:
        return BudgetCounter(f"rule/{rule}", limit.requests, description)
    expires_at = compute_bucket_expiry(parse_duration(limit.per), now)
    return BudgetCounter(f"rule/{rule}", limit.requests, f"{description} in {limit.per}", expires_at)


def compute_bucket_expiry(period_seconds: float, now: float) -> int:
    """Return the Unix time at which a charge made at `now` leaves a sliding window of `period_seconds`."""
    bucket_seconds = max(1, int(period_seconds / BUCKETS_PER_PERIOD))
    return math.ceil((now + period_seconds) / bucket_seconds) * bucket_seconds
