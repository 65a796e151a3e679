"""Application of tasks, budgets, flows, guards and signals to an action that a rule permits."""

from collections.abc import Iterable

from msgspec.structs import replace

from outgate.action import Action, ActionPart, BodyNeededError
from outgate.containment.budgets import create_budget_counters, create_limit_counter
from outgate.containment.compiler import UNTRUSTED_THEN_ACT, RuleContainment
from outgate.containment.model_budgets import apply_model_budgets
from outgate.containment.owners import find_owner_violation
from outgate.containment.shared_budgets import create_shared_counters
from outgate.containment.signal_scan import scan_action
from outgate.containment.tasks import create_task_counters, is_handshake
from outgate.model.base import Class, Effect
from outgate.model.containment import Flow
from outgate.policy.decision import BudgetCounter, Decision
from outgate.policy.policy import Policy
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.protocols.http.variants import awaits_parameters
from outgate.protocols.registry import PROTOCOLS
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State
from outgate.trace import GuardedValue

MAX_COUNTERS = 4096
"""Limit: Budget counters in a session. Beyond it, the action is refused with `budget-spent`."""


class _ContainmentFindings:
    def __init__(self) -> None:
        self.causes: dict[str, Reason] = {}
        self.flows: dict[str, None] = {}
        self.signals: dict[str, None] = {}
        self.guarded_values: list[GuardedValue] = []


def apply_containment(policy: Policy, state: State, action: Action, decision: Decision, now: float) -> Decision:
    """Return `decision`, restricted. `now` is Unix time. May raise `ActionRefusedError` or `BodyNeededError`."""
    containment = policy.containment
    part_decisions = decision.part_decisions or (decision,)
    counters: dict[str, BudgetCounter] | None = None
    findings: _ContainmentFindings | None = None
    scan_keys: list[object] = []
    for part_decision in part_decisions:
        rule, class_ = part_decision.rule, part_decision.class_ or Class.READ
        rule_containment = containment.by_rule[rule]
        if policy.spec.budget or policy.spec.budgets or rule_containment.limit or state.is_narrowed:
            counters = _add_counters(counters or {}, policy, state, part_decision, rule_containment, now)
        # A duplex action can send after it has received, so its rule's labels already apply.
        labels = state.labels | rule.labels if rule and action.duplex else state.labels
        flows = containment.get_flows(rule, class_, labels)
        if flows and containment.uses_task_tokens and is_handshake(policy, part_decision):
            flows = ()
        if (
            rule_containment.mcp
            and rule
            and part_decision.parts
            and (part_decision.preliminary or part_decision.parts[0].is_poll)
        ):
            # A housekeeping message can carry short text to the same server as the rule's calls.
            scanned = replace(part_decision, class_=rule.class_)
        else:
            scanned = part_decision
        if flows or rule_containment.guard or rule_containment.vouches:
            findings = findings or _ContainmentFindings()
            vouched = _evaluate_guard(findings, rule_containment, action, part_decision, state)
            for flow in select_binding_flows(flows, vouched=vouched):
                _apply_flow(findings, flow, part_decision)
            if containment.has_owners and (cause := find_owner_violation(findings.guarded_values, class_, state)):
                findings.causes[cause] = Reason.UNVOUCHED
        # The parts of a request share its text, so each rule and class scans it once.
        if (scan_key := (rule, scanned.class_)) not in scan_keys:
            scan_keys.append(scan_key)
            if detections := scan_action(policy, action, scanned, state):
                findings = findings or _ContainmentFindings()
                findings.signals.update(dict.fromkeys(detections))
                findings.causes.update(dict.fromkeys(detections, Reason.SIGNAL))
    if isinstance(action, HttpAction) and awaits_parameters(action):
        raise BodyNeededError
    if containment.redacts:
        _check_resumption(policy, action)
    if isinstance(decision.rule, CompiledHttpRule) and decision.rule.spec.meter:
        model_counters = [counter for counter in (counters or {}).values() if counter.unit]
        decision = apply_model_budgets(policy, state, action, decision, model_counters, now)
    if counters:
        decision = replace(decision, counters=tuple(counter for counter in counters.values() if not counter.unit))
        check_counters(decision.counters, state, action.get_size_bytes(), now)
    return _apply_findings(decision, findings) if findings else decision


def select_binding_flows(flows: Iterable[Flow], *, vouched: bool) -> list[Flow]:
    """Return those of `flows` that hold or deny an action. `vouched` says that its guard is satisfied."""
    return [flow for flow in flows if not (vouched and flow.name == UNTRUSTED_THEN_ACT)]


def check_counters(counters: Iterable[BudgetCounter], state: State, size: int, now: float) -> None:
    """Raise `ActionRefusedError` unless each counter has capacity for its increment, or for `size` bytes."""
    for counter in counters:
        if counter.get_remaining(state, now) < (size if counter.counts_bytes else counter.increment):
            raise counter.create_refusal()
        check_counter_capacity(counter.name, state)


def check_counter_capacity(counter_name: str, state: State) -> None:
    if counter_name not in state.spent and len(state.spent) >= MAX_COUNTERS:
        raise ActionRefusedError(Reason.BUDGET_SPENT, f"The session already has {MAX_COUNTERS} budget counters.")


def _check_resumption(policy: Policy, action: Action) -> None:
    resumes = isinstance(action, HttpAction) and b"last-event-id" in action.headers
    if resumes and any(policy.containment.by_rule[rule].redact for rule in policy.get_rules(action.destination)):
        raise ActionRefusedError(
            Reason.AMBIGUOUS,
            "A resumed stream could bring back what a rule redacts. Repeat the request without Last-Event-ID.",
        )


def _add_counters(
    counters: dict[str, BudgetCounter],
    policy: Policy,
    state: State,
    part_decision: Decision,
    rule_containment: RuleContainment,
    now: float,
) -> dict[str, BudgetCounter]:
    """Add the counters of one part. Each part is charged, so that batching cannot bypass a limit."""
    rule, class_ = part_decision.rule, part_decision.class_ or Class.READ
    new_counters = list(create_task_counters(state, rule, class_, preliminary=part_decision.preliminary))
    new_counters += create_shared_counters(policy.spec.budgets, state, class_, now)
    if policy.spec.budget:
        new_counters += create_budget_counters(policy.spec.budget, class_, "", "the session's")
    if (
        rule
        and rule_containment.limit
        and not part_decision.preliminary
        and not any(part.follow_up for part in part_decision.parts)
    ):
        new_counters.append(create_limit_counter(rule.group, rule_containment.limit, now))
    for counter in new_counters:
        counters[counter.name] = (
            replace(counter, increment=counters[counter.name].increment + 1) if counter.name in counters else counter
        )
    return counters


def _evaluate_guard(
    findings: _ContainmentFindings,
    rule_containment: RuleContainment,
    action: Action,
    part_decision: Decision,
    state: State,
) -> bool:
    """Add the guard's findings. Return whether it selected values and all are vouched for."""
    if part_decision.preliminary:
        return False
    protocol = PROTOCOLS[action.protocol]
    if rule_containment.vouches and (body := protocol.get_body(action)) and not body.complete:
        raise BodyNeededError
    if rule_containment.guard is None:
        return False
    part: ActionPart | None = part_decision.parts[0] if part_decision.parts else None
    values = protocol.find_guarded_values(rule_containment.guard, action, part, state)
    findings.guarded_values += values
    # A vouched input does not compensate for a guard that selects no argument.
    has_arguments = any(value.field.startswith(("$", "/")) for value in values)
    unvouched = [value for value in values if value.voucher is None]
    if unvouched:
        field = unvouched[0].field
        findings.causes[f"The value of {field} is in neither the task nor a vouched field."] = Reason.UNVOUCHED
    elif part and part.follow_up:
        return True
    elif not has_arguments:
        findings.causes["The rule's guard finds no value in this request."] = Reason.UNVOUCHED
    return has_arguments and not unvouched


def _apply_flow(findings: _ContainmentFindings, flow: Flow, part_decision: Decision) -> None:
    message_prefix = f'Flow "{flow.name}": the session is {" and ".join(flow.after)}'
    if flow.effect is Effect.DENY:
        raise ActionRefusedError(
            Reason.FLOW_DENIES,
            f"{message_prefix}, so this action is denied.",
            part_decision.rule.name if part_decision.rule else None,
        )
    findings.flows[flow.name] = None
    findings.causes[f"{message_prefix}, so this action needs a person's approval."] = Reason.FLOW_NEEDS_APPROVAL


def _apply_findings(decision: Decision, findings: _ContainmentFindings) -> Decision:
    if findings.guarded_values:
        decision = replace(decision, guarded_values=tuple(findings.guarded_values))
    if not findings.causes:
        return decision
    return replace(
        decision,
        effect=Effect.APPROVE,
        reason=decision.reason if decision.effect is Effect.APPROVE else next(iter(findings.causes.values())),
        detail=" ".join([decision.detail, *findings.causes]).strip(),
        flows=tuple(findings.flows),
        signals=tuple(findings.signals),
    )
