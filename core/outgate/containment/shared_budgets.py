"""The counters of `spec.budgets`, which limit a task, a principal or a policy over a period, on all pods together."""

import hashlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from outgate.containment.budgets import compute_bucket_expiry, create_budget_counters
from outgate.model.base import Class, parse_duration
from outgate.model.containment import SharedBudget
from outgate.policy.decision import BudgetCounter
from outgate.state import State


def hash_principal(principal: str) -> str:
    return hashlib.sha256(principal.encode(errors="surrogatepass")).hexdigest()[:32]


def create_shared_counters(
    budgets: Iterable[SharedBudget], state: State, class_: Class, now: float
) -> Iterator[BudgetCounter]:
    """A pod with no task is one task, which it counts itself. Actions with no principal share one principal's count."""
    for budget in budgets:
        period = parse_duration(budget.per)
        subject = ""
        if budget.for_ == "principal":
            subject = hash_principal(state.task.principal)
        elif budget.for_ == "task":
            subject = state.task_id
        prefix = f"{budget.for_}/{subject}/{period:.0f}s/"
        expires_at = compute_bucket_expiry(period, now)
        for counter in create_budget_counters(budget, class_, prefix, f"the {budget.for_}'s", expires_at):
            yield replace(
                counter,
                description=f"{counter.description} in {budget.per}",
                is_shared=bool(subject) or budget.for_ == "policy",
            )
