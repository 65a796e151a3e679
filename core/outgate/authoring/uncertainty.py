"""Checks of whether the decision on a recorded action depends on data that its record omits."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from outgate.action import ActionPart, BodyNeededError
from outgate.authoring.reconstruction import MissingData, RecordedAction
from outgate.containment.compiler import SENSITIVE, UNTRUSTED_THEN_ACT
from outgate.model.base import Class, Effect
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.policy.rules import Rule
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.parameters import has_parameters
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State

UNKNOWN_HISTORY = "it depends on what an earlier action brought or spent, which is not known"

# The kinds of missing data that affect each variable of a condition.
_MISSING_DATA_BY_VARIABLE = {
    "body": (MissingData.BODY, MissingData.ARGUMENTS),
    "mcp.arguments": (MissingData.ARGUMENTS,),
    "headers": (MissingData.HEADERS,),
    "query": (MissingData.QUERY,),
}


def find_rule_uncertainty(policy: Policy, state: State, recorded: RecordedAction, *, labels_known: bool) -> str | None:
    """Return the reason why the deciding rule cannot be determined, or None if it can."""
    action, missing_data = recorded.action, recorded.missing_data
    table = policy.get_table(action.destination)
    if table.deny_all_rules or not table.rules:
        return None
    if MissingData.TOKEN in missing_data:
        return MissingData.TOKEN
    if MissingData.TARGET in missing_data or (MissingData.BODY in missing_data and not isinstance(action, HttpAction)):
        target_rule = next((rule for rule in table.rules if _reads_target(rule)), None)
        if target_rule:
            cause = MissingData.TARGET if MissingData.TARGET in missing_data else MissingData.BODY
            return f'{cause}, and rule "{target_rule.name}" reads it'
    try:
        for variant in table.rules[0].get_variants(action):
            inspecting_rules = _select_inspecting_rules(table.get_candidates(variant), recorded, variant, state)
            for rule, missing in _find_dependencies(inspecting_rules, recorded, variant, state):
                if missing is not None:
                    return f'{missing}, and rule "{rule.name}" depends on that'
                if not labels_known:
                    return UNKNOWN_HISTORY
    except ActionRefusedError:
        pass
    return None


def _reads_target(rule: Rule) -> bool:
    if isinstance(rule, CompiledHttpRule):
        return rule.paths is not None or rule.inspects_content
    spec = getattr(rule, "spec", None)
    return bool(spec and (rule.inspects_content or spec.commands))


def _select_inspecting_rules(
    candidates: Sequence[Rule], recorded: RecordedAction, variant: object, state: State
) -> list[Rule]:
    """Return the inspecting rules that precede the first unconditional one, or none if that one denies."""
    inspecting_rules: list[Rule] = []
    for rule in candidates:
        if rule.matches_target(recorded.action, variant, state):
            if not rule.inspects_content:
                return [] if rule.denies else inspecting_rules
            inspecting_rules.append(rule)
    return inspecting_rules


def _find_dependencies(
    rules: list[Rule], recorded: RecordedAction, variant: object, state: State
) -> Iterator[tuple[Rule, MissingData | None]]:
    """Yield each rule with the missing data that it reads, or with None if it reads the session's labels.

    Raise `ActionRefusedError` if a matcher cannot parse the action.
    """
    action, missing_data = recorded.action, recorded.missing_data
    unbuffered_action = (
        replace(action, complete=False)
        if MissingData.BODY in missing_data and isinstance(action, HttpAction)
        else action
    )
    parts: list[ActionPart] = []
    for rule in rules:
        if rule.is_typed:
            yield from (
                (rule, missing) for missing in (MissingData.NAME, MissingData.PAYLOAD) if missing in missing_data
            )
        try:
            parts += rule.parse_parts(unbuffered_action, variant)
        except BodyNeededError:
            yield rule, MissingData.BODY
            return
        if (
            MissingData.QUERY in missing_data
            and isinstance(rule, CompiledHttpRule)
            and rule.matcher_kind
            and rule.matcher_kind.reads_query
        ):
            yield rule, MissingData.QUERY
    for part in parts or (None,):
        for rule in rules:
            if isinstance(rule, CompiledHttpRule):
                yield from (
                    (rule, missing)
                    for missing in _find_condition_dependencies(rule, part)
                    if missing is None or missing in missing_data
                )
                # A server may merge the body's parameters into the query.
                if (
                    unbuffered_action is not action
                    and _reads_query(rule)
                    and isinstance(unbuffered_action, HttpAction)
                    and has_parameters(unbuffered_action)
                ):
                    yield rule, MissingData.BODY
            if rule.matches_part(action, variant, part, state):
                break


def _reads_query(rule: CompiledHttpRule) -> bool:
    return any("query" in getattr(condition, "variables", ()) for condition in rule.conditions)


def _find_condition_dependencies(rule: CompiledHttpRule, part: ActionPart | None) -> Iterator[MissingData | None]:
    if rule.matcher and (part is None or not rule.matcher.matches(part)):
        return
    for condition in rule.conditions:
        if not (rule.matcher and part and part.preliminary and not rule.denies and condition.reads_call):
            # A schema has no variables: it reads the body.
            for variable in sorted(getattr(condition, "variables", ("body",))):
                yield from (None,) if variable == "labels" else _MISSING_DATA_BY_VARIABLE.get(variable, ())


def find_guard_uncertainty(policy: Policy, recorded: RecordedAction, decision: Decision) -> str | None:
    """Return the reason if `decision` depends on a guard. Records omit guarded values and vouched values."""
    part_decisions = decision.part_decisions or (decision,)
    guarded_rule = next(
        (v.rule for v in part_decisions if policy.containment.by_rule[v.rule].guard and not v.preliminary), None
    )
    waivable = any(flow.name == UNTRUSTED_THEN_ACT and flow.effect is Effect.DENY for flow in policy.containment.flows)
    is_uncertain_by_reason = {
        Reason.RULE_ALLOWS: bool(recorded.missing_data - {MissingData.HEADERS}),
        Reason.UNVOUCHED: True,
        Reason.FLOW_NEEDS_APPROVAL: decision.flows == (UNTRUSTED_THEN_ACT,),
        Reason.FLOW_DENIES: waivable,
    }
    if guarded_rule and is_uncertain_by_reason.get(decision.reason):
        return f'the values that rule "{guarded_rule.name}" guards, and what vouched for them, were not kept'
    return None


def get_scanned_sections(class_: Class | None, labels: frozenset[str], permitted_labels: frozenset[str]) -> set[str]:
    """Return the sections of an action that signals scan: a subset of "head", "body" and "values"."""
    rank = class_.rank if class_ else 0
    published = rank >= Class.DISCLOSE.rank
    sensitive = SENSITIVE in labels and (published or SENSITIVE not in permitted_labels)
    return {name for name, is_scanned in (("head", rank), ("body", published), ("values", sensitive)) if is_scanned}
