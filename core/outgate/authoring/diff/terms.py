"""The terms of a rule: what applies to an action once the rule has matched it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from outgate.authoring.diff.fields import (
    Comparator,
    FieldChange,
    Fields,
    Verdict,
    compare_fields,
    compare_maximums,
    compare_permissions,
    compare_permitting_flags,
    compare_restricting_flags,
    compare_restrictions,
    flatten_fields,
    order_values,
)
from outgate.authoring.uncertainty import get_scanned_sections
from outgate.containment.compiler import UNTRUSTED_THEN_ACT
from outgate.model.base import Class, Effect
from outgate.model.credentials import get_members
from outgate.policy.policy import Policy
from outgate.policy.rules import UNTRUSTED, Rule


class AppliedFlow(NamedTuple):
    """`labels` is empty for a ceiling's flow. A satisfied guard lifts a flow that `is_waivable`."""

    name: str
    labels: frozenset[str]
    denies: bool
    is_waivable: bool
    class_: Class | None

    def implies(self, other: AppliedFlow) -> bool:
        is_as_strict = self.denies >= other.denies and self.is_waivable <= other.is_waivable
        return is_as_strict and self.labels <= other.labels and self.class_ == other.class_


class Terms(NamedTuple):
    """`fields` has the terms that compare one by one."""

    fields: Fields
    class_: Class
    accepted_labels: frozenset[str]
    flows: tuple[AppliedFlow, ...]


def _compare_credentials(baseline: Any, candidate: Any) -> Verdict | None:
    """A rule with no credential forwards the agent's own, so removing one is not known to be safe."""
    return compare_permissions(baseline, candidate) or "unknown"


def _compare_guards(baseline: Any, candidate: Any) -> Verdict | None:
    """A guard that finds no value holds the action, so one more field can release it."""
    return compare_restrictions(baseline, candidate) or (
        "unknown" if baseline and {*baseline} != {*candidate} else None
    )


def _compare_limit_scopes(baseline: Any, candidate: Any) -> Verdict | None:
    """A limit that is added or removed is reported under `limit.requests`."""
    return "unknown" if baseline and candidate else None


COMPARATORS: dict[str, Comparator] = {
    "effect": order_values("approve", "allow"),
    "credential": _compare_credentials,
    "labels": compare_restrictions,
    "networks": compare_permissions,
    "limit.requests": compare_maximums,
    "limit scope": _compare_limit_scopes,
    "approvalGrant.maxUses": lambda baseline, candidate: "widened" if (candidate or 0) > (baseline or 0) else None,
    "everyUse": compare_restricting_flags,
    "taskless": compare_permitting_flags,
    "guard": _compare_guards,
    "vouches": compare_permissions,
    "vouchesAlways": compare_permitting_flags,
    "redact": compare_restrictions,
    "meter": lambda baseline, candidate: "widened" if baseline else None,
    "wrap": compare_restricting_flags,
    "git.force": compare_permitting_flags,
    "env": compare_permissions,
    "denyColumns": compare_restrictions,
    "maxRows": compare_maximums,
    "tls": order_values(None, False),
}
# Fields that `build_terms` resolves, or that have no part in a decision.
RESOLVED_FIELDS = frozenset(
    {"name", "group", "effect", "class", "trusted", "accepts", "hold", "preset", "with", "limit.per", "hint"}
)


def build_terms(policy: Policy, rule: Rule, fields: Fields) -> Terms:
    """`fields` are those of the rule's flattened spec that do not select actions."""
    containment = policy.containment.by_rule[rule]
    terms = {name: value for name, value in fields.items() if name not in RESOLVED_FIELDS}
    members = get_members(rule.credential)
    is_held = rule.effect is Effect.APPROVE or any(member.approval != "none" for member in members)
    terms |= {"effect": "approve" if is_held else "allow", "labels": sorted(rule.labels)}
    if members:
        ignored_fields = ("name", "approval", "env", "placeholder")
        terms["credential"] = [
            {name: value for name, value in flatten_fields(member).items() if name not in ignored_fields}
            for member in members
        ]
        if any(member.approval != "none" for member in members) and rule.is_typed:
            terms["everyUse"] = True  # Unlike `effect: approve`, this holds a handshake too.
    if containment.limit:
        terms["limit scope"] = [rule.group, containment.limit.per]
    if rule.matches_any_name(policy.spec.session.taskless_rules):
        terms["taskless"] = True
    # A typed matcher lowers the class of a part that only reads.
    flows = [*_find_flows(policy, rule, rule.class_, None)]
    flows += _find_flows(policy, rule, Class.READ, Class.READ) if rule.is_typed else ()
    return Terms(terms, rule.class_, containment.permitted_labels, tuple(flows))


def build_default_terms(policy: Policy, class_: Class) -> Terms:
    """Return the terms of an action of `class_` that matches no rule, in a policy that does not deny it."""
    fields = {"effect": "allow" if policy.spec.mode == "audit" else "approve", "labels": [UNTRUSTED]}
    return Terms(fields, class_, frozenset(), tuple(_find_flows(policy, None, class_, None)))


def _find_flows(policy: Policy, rule: Rule | None, class_: Class, key: Class | None) -> Iterator[AppliedFlow]:
    containment = policy.containment
    labels = frozenset(label for flow in containment.flows for label in flow.after)
    for flow in containment.get_flows(rule, class_, labels):
        is_waivable = flow.name == UNTRUSTED_THEN_ACT and containment.by_rule[rule].guard is not None
        yield AppliedFlow(flow.name, labels.intersection(flow.after), flow.effect is Effect.DENY, is_waivable, key)


def compare_terms(baseline_policy: Policy, baseline: Terms, candidate: Terms, protocol: str) -> list[FieldChange]:
    """Return each term by which `candidate` may permit more than `baseline`."""
    if baseline == candidate:
        return []
    changes = [*compare_fields(baseline.fields, candidate.fields, COMPARATORS)]
    if baseline.class_ is not candidate.class_ and (
        verdict := _compare_classes(baseline_policy, baseline, candidate, protocol)
    ):
        changes.append(FieldChange(verdict, "class", baseline.class_, candidate.class_))
    # A label that no session of the baseline can have restricts nothing there.
    containment = baseline_policy.containment
    gained_labels = candidate.accepted_labels - baseline.accepted_labels
    if gained_labels if containment.has_stores else gained_labels & containment.labels:
        before, after = sorted(baseline.accepted_labels), sorted(candidate.accepted_labels)
        changes.append(FieldChange("widened", "accepted labels", before, after))
    is_held = candidate.fields["effect"] == "approve"
    for flow in baseline.flows:
        is_moot = not flow.labels <= containment.labels or (is_held and not flow.denies and flow.class_ is None)
        if not is_moot and not any(other.implies(flow) for other in candidate.flows):
            weaker = next((other for other in candidate.flows if other.name == flow.name), None)
            changes.append(FieldChange("widened", f'flow "{flow.name}"', _describe_flow(flow), _describe_flow(weaker)))
    return list({change.field: change for change in reversed(changes)}.values())[::-1]


def _describe_flow(flow: AppliedFlow | None) -> str:
    if flow is None:
        return "does not apply"
    condition = f" after {' and '.join(sorted(flow.labels))}" if flow.labels else ""
    return f"{'denies' if flow.denies else 'holds'}{condition}{' unless vouched for' if flow.is_waivable else ''}"


def _compare_classes(baseline_policy: Policy, baseline: Terms, candidate: Terms, protocol: str) -> Verdict | None:
    """A higher class is stricter, except where something applies to the lower class alone."""
    if candidate.class_.rank < baseline.class_.rank:
        return "widened"
    spec, labels = baseline_policy.spec, baseline_policy.containment.labels
    has_budget = any(getattr(budget, baseline.class_, None) is not None for budget in (spec.budget, *spec.budgets))
    # PostgreSQL runs a read in a read-only transaction, and only a read takes the labels of a store.
    is_read_special = baseline.class_ is Class.READ and (protocol == "postgres" or "store" in baseline.fields)
    loses_scan = any(
        get_scanned_sections(baseline.class_, session_labels, frozenset())
        - get_scanned_sections(candidate.class_, session_labels, frozenset())
        for session_labels in (frozenset(), labels)
    )
    return "unknown" if has_budget or is_read_special or loses_scan else None
