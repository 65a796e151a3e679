"""The runner of `outgate test`. Each case has its own simulated session."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from outgate.action import Action
from outgate.authoring.actions import attach_token
from outgate.authoring.cases import (
    Case,
    CaseStep,
    CaseSuite,
    StepResponse,
    build_step_action,
    encode_body,
    get_set_fields,
)
from outgate.authoring.simulation import Simulation, get_credential_name
from outgate.model.base import Effect, parse_duration
from outgate.policy.decision import Decision
from outgate.policy.findings import Finding, FindingCollector, PolicyError, SpecPath
from outgate.policy.policy import Policy
from outgate.policy.validation import suggest_correction
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.jsonrpc import McpMessage
from outgate.reasons import ActionRefusedError, Reason


@dataclass(frozen=True)
class CaseResult:
    """`failure` describes the first failed step. `reached_rules` names the rules that decided an action."""

    name: str
    location: SpecPath
    failure: Finding | None
    reached_rules: set[str]


@dataclass
class _CasePlan:
    case: Case
    location: SpecPath
    session: Simulation
    tokens: dict[str, str] = field(default_factory=dict)
    steps: list[tuple[CaseStep, Action | None, SpecPath]] = field(default_factory=list)


class _ExpectationError(Exception):
    """The result of a step differs from the expected one."""


def run_suite(policy: Policy, suite: CaseSuite) -> list[CaseResult]:
    """Run every case. If any case is invalid, raise `PolicyError` before the first one runs."""
    report = FindingCollector()
    plans = [
        _plan_case(policy, suite, case, report.for_field("cases", index)) for index, case in enumerate(suite.cases)
    ]
    if report.findings:
        raise PolicyError(report.findings)
    # Pop each plan, so that its response history is freed once its case has run.
    plans.reverse()
    return [_run_case(plans.pop()) for _ in suite.cases]


def _plan_case(policy: Policy, suite: CaseSuite, case: Case, report: FindingCollector) -> _CasePlan:
    plan = _CasePlan(case, report.field, Simulation(policy, case.task or suite.task))
    for name, task in case.tokens.items():
        try:
            plan.tokens[name] = plan.session.issue_token(task)
        except ValueError as error:
            report.for_field("tokens", name).add_error(str(error))
    for name in get_set_fields(case) if case.steps else ():
        report.for_field(name).add_error(f"a case with steps takes no {name}; move it into a step")
    for step, step_report in [(case_step, report.for_field("steps", i)) for i, case_step in enumerate(case.steps)] or [
        (case, report)
    ]:
        action = build_step_action(step, step_report)
        if step.token is not None and step.token not in case.tokens:
            step_report.for_field("token").add_error(
                f'"{step.token}" is not a token of this case; give its task under tokens'
            )
        elif step.token is not None and isinstance(action, HttpAction):
            action = attach_token(action, plan.tokens.get(step.token, ""))
        elif step.token is not None and action and action.protocol == "postgres":
            action = replace(action, task_token=plan.tokens.get(step.token, ""))
        elif step.token is not None and action:
            step_report.for_field("token").add_error("SSH cannot carry a token; remove it")
        if step.rule and not any(rule.matches_any_name([step.rule]) for rule in policy.rules_by_name.values()):
            hint = suggest_correction(step.rule, policy.rules_by_name) if policy.rules_by_name else "remove it"
            step_report.for_field("rule").add_error(f'"{step.rule}" is not a rule of the policy; {hint}')
        plan.steps.append((step, action, step_report.field))
    if all(step.wait for step, _, _ in plan.steps):
        report.add_error("this only waits, and so cannot fail; list the wait and an action under steps")
    return plan


def _run_case(plan: _CasePlan) -> CaseResult:
    case, session = plan.case, plan.session
    name = case.name or next((action.format_summary() for _, action, _ in plan.steps if action), "")
    session.add_labels(*case.labels)
    if case.admitted:
        session.admit_session()
    reached_rules: set[str] = set()
    for step, action, location in plan.steps:
        if action is None:
            session.advance_clock(parse_duration(step.wait or ""))
            continue
        for count in range(1, step.repeat + 1):
            try:
                _run_step(session, step, action, reached_rules)
            except _ExpectationError as error:
                repetition = f" (time {count} of {step.repeat})" if step.repeat > 1 else ""
                return CaseResult(
                    name,
                    plan.location,
                    Finding(location, f"{action.format_summary()}{repetition}: {error}"),
                    reached_rules,
                )
    return CaseResult(name, plan.location, None, reached_rules)


def _run_step(session: Simulation, step: CaseStep, action: Action, reached_rules: set[str]) -> None:
    """Evaluate and apply `action`. Raise `_ExpectationError` if the result differs from what `step` expects."""
    decision = session.evaluate_action(action)
    reached_rules.update(
        part_decision.rule.name for part_decision in (decision, *decision.part_decisions) if part_decision.rule
    )
    if mismatches := list(_find_mismatches(step, decision)):
        rule_suffix = f' under rule "{decision.rule.name}"' if decision.rule else ""
        raise _ExpectationError(
            f"{'; '.join(mismatches)}. The reason is {decision.reason}{rule_suffix}. {decision.detail}".strip()
        )
    if step.approved and decision.reason is Reason.SESSION_NEEDS_APPROVAL:
        session.admit_session()
        decision = session.evaluate_action(action)
    if decision.effect is Effect.ALLOW or step.approved:
        session.commit_action(action, decision)
        _apply_response(session, step.response or StepResponse(), action, decision)
    labels = session.state.labels | session.state.get_task_labels(
        decision.token_state.scope if decision.token_state else ""
    )
    if step.labels_after is not None and labels != set(step.labels_after):
        raise _ExpectationError(
            f"expected the labels [{', '.join(step.labels_after)}], got [{', '.join(sorted(labels))}]"
        )


def _find_mismatches(step: CaseStep, decision: Decision) -> Iterator[str]:
    rule = decision.rule
    for field_name, expected, actual in (
        ("", step.expect, decision.effect),
        ("rule ", step.rule, rule and (step.rule if step.rule == rule.group else rule.name)),
        ("reason ", step.reason, decision.reason),
        ("class ", step.class_, decision.class_),
        ("credential ", step.credential, get_credential_name(decision)),
    ):
        if expected is not None and expected != actual:
            yield f"expected {field_name}{expected}, got {actual or 'none'}"


def _apply_response(session: Simulation, response: StepResponse, action: Action, decision: Decision) -> None:
    body = response.body
    if body is not None and any(isinstance(part, McpMessage) for part in decision.parts):
        body = {
            "jsonrpc": "2.0",
            "id": 1,
            "result": {"content": [{"type": "text", "text": encode_body(body).decode()}]},
        }
    try:
        delivered = session.apply_response(action, decision, encode_body(body), response.status)
    except ActionRefusedError as refusal:
        raise _ExpectationError(f"the response is refused. {refusal.detail}") from None
    for text in response.hides:
        if text not in encode_body(response.body).decode():
            raise _ExpectationError(f'"{text}" is not in the response, so nothing could hide it')
        if encode_body([text])[2:-2] in delivered or text.encode() in delivered:
            raise _ExpectationError(f'expected "{text}" to be redacted, and the agent sees it')
