"""Evaluates a large body in a worker, so that the event loop keeps serving other connections and locks.

The gate commits only a decision that is current, and a worker's is as old as its evaluation was long. So the gate uses
one only if the policy and the state that it depends on are unchanged, and evaluates again otherwise. What changes with
every action or with time is checked again on the loop: the leases, the task's token and the budgets.

`decide` only looks up keys in the response history, which the loop may extend meanwhile. A response that arrives after
the body cannot have shaped it.
"""

from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from outgate.action import Action
from outgate.containment.evaluation import check_counters
from outgate.containment.tasks import apply_task_token
from outgate.decide import decide, get_session_denial
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError
from outgate.state import State
from outgate_sidecar.workers import MAX_INLINE_BYTES, run_in_worker

# Most decisions on part of a body only ask for more of it.
_MAX_INLINE_PREFIX_BYTES = 512 * 1024
# Repetitive JSON compresses about this well.
_COMPRESSION_RATIO = 20


class WorkerDecision(NamedTuple):
    """`inputs` is None if the session or the task could not act."""

    decision: Decision
    policy: Policy
    inputs: State | None

    def confirm(self, policy: Policy, state: State, action: Action) -> Decision | None:
        """Return the decision for the present `policy` and `state`, or None if `action` must be evaluated again."""
        now, decision = monotonic(), self.decision
        if denial := get_session_denial(policy, state, now):
            return denial
        try:
            narrowed_state = _narrow_state(policy, state, action)
        except ActionRefusedError:
            return decide(policy, state, action, now)  # This refuses the token before it reads the body.
        if policy is not self.policy or _remove_volatile_fields(narrowed_state) != self.inputs:
            return None
        try:
            check_counters(decision.counters, state, action.get_size_bytes(), now + state.epoch)
        except ActionRefusedError:
            return None
        return replace(decision, token_state=narrowed_state) if decision.token_state else decision


def needs_worker(action: Action) -> bool:
    if not (isinstance(action, HttpAction) and action.body):
        return False
    return _estimate_document_bytes(action) > (MAX_INLINE_BYTES if action.complete else _MAX_INLINE_PREFIX_BYTES)


def _estimate_document_bytes(action: HttpAction) -> int:
    is_compressed = action.complete and b"content-encoding" in action.headers
    return len(action.body) * (_COMPRESSION_RATIO if is_compressed else 1)


async def decide_in_worker(policy: Policy, state: State, action: Action) -> WorkerDecision:
    assert isinstance(action, HttpAction)
    inputs = None
    with suppress(ActionRefusedError):
        if not get_session_denial(policy, state, monotonic()):
            inputs = _remove_volatile_fields(_narrow_state(policy, state, action))
    snapshot = replace(state, isolated=state.isolated.copy())
    evaluate = partial(decide, policy, snapshot, replace(action), monotonic())
    shared_objects = state.memory, snapshot.isolated, *policy.rules_by_name.values()
    decision = await run_in_worker(evaluate, _estimate_document_bytes(action), shared_objects)
    return WorkerDecision(decision, policy, inputs)


def _narrow_state(policy: Policy, state: State, action: Action) -> State:
    if action.token or policy.containment.uses_task_tokens:
        return apply_task_token(policy.spec, state, action.token, monotonic() + state.epoch)
    return state


def _remove_volatile_fields(state: State) -> State:
    return replace(
        state, isolated={}, task_revision=0, spent={}, others_spent={}, policy_lease=0, session_lease=0, epoch=0
    )
