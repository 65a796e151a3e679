"""Applies budgets of tokens and cost to a model call. They limit no other action."""

from collections.abc import Sequence

from msgspec.structs import replace

from outgate.action import Action
from outgate.policy.decision import BudgetCounter, Decision
from outgate.policy.policy import Policy
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.state import State

# Under this suffix, a session counts what people have added to a budget.
GRANTED_SUFFIX = "/granted"


def get_unspent(counter: BudgetCounter, state: State, now: float) -> int:
    """Return what settled calls have left of a counter that the session keeps."""
    return counter.get_remaining(state, now) + state.get_count(counter.name + GRANTED_SUFFIX, now)


def apply_model_budgets(
    policy: Policy, state: State, action: Action, decision: Decision, counters: Sequence[BudgetCounter], now: float
) -> Decision:
    """Return `decision` with its model call and the `counters` to reserve it in.

    A call is refused only once a budget is spent, since its size is not known yet. The gate does the rest, which
    depends on other open calls: it reserves, and asks a person for more.
    """
    from outgate.spend.calls import parse_model_call
    from outgate.spend.pricing import CallPricer

    rule = decision.rule
    assert isinstance(rule, CompiledHttpRule) and isinstance(action, HttpAction) and rule.spec.meter
    call = parse_model_call(rule.spec.meter, rule.edit_request(action))
    if call is None or not call.models:
        return replace(decision, model_call=call)
    if any(counter.unit == "cost" for counter in counters):
        CallPricer(policy.spec.prices, call, now).check_priced()
    for counter in counters:
        if not counter.is_extensible and get_unspent(counter, state, now) <= 0:
            raise counter.create_refusal()
    return replace(decision, model_call=call, model_counters=tuple(counters))
