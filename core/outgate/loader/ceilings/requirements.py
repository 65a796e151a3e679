"""What a ceiling requires of a policy: flows, signals, budgets and approvers.

Each function returns the policy with the requirement met, in fields that a team could have written itself.
"""

from collections.abc import Iterator

from msgspec.structs import fields, replace

from outgate.containment.compiler import BUILT_IN_FLOWS, SENSITIVE, merge_built_in_flow
from outgate.loader.ceilings.definition import Ceiling, expand_namespace, parse_any_port_pattern
from outgate.loader.ceilings.rule_lists import format_rule_names, get_permitting_rules
from outgate.model.approvals import Approvers
from outgate.model.base import Effect, parse_duration
from outgate.model.ceiling import CEILING_PREFIX
from outgate.model.containment import Budget, Flow, Signals, parse_size
from outgate.model.prices import parse_dollars
from outgate.model.rule import RuleSpec
from outgate.model.spec import Spec
from outgate.policy.findings import FindingCollector
from outgate.policy.hosts import HostSet
from outgate.policy.rules import UNTRUSTED
from outgate.protocols.registry import PROTOCOLS, get_rule_specs

_BUILT_IN_FLOWS = {flow.name: flow for flow in BUILT_IN_FLOWS}


def require_flows(spec: Spec, ceiling: Ceiling, report: FindingCollector) -> Spec:
    flows = {flow.name: flow for flow in spec.flows}
    rules = get_permitting_rules(spec)
    has_stores = any(rule.store for rule in rules)
    labels = {UNTRUSTED, SENSITIVE}.union(*(rule.labels for rule in rules))
    for required in ceiling.spec.required_flows:
        if built_in := _BUILT_IN_FLOWS.get(required.name):
            current = merge_built_in_flow(flows.get(required.name, built_in), built_in)
            flows |= {flow.name: flow for flow in _restore_flow(current, required.effect, ceiling, report)}
        # A flow that names a label which no rule gives is invalid, and could never apply.
        elif has_stores or labels.issuperset(required.after):
            name = f"{CEILING_PREFIX}{ceiling.name}.{required.name}"
            flows[name] = replace(required, name=name)
    return replace(spec, flows=tuple(flows.values()))


def _restore_flow(current: Flow, effect: Effect, ceiling: Ceiling, report: FindingCollector) -> Iterator[Flow]:
    """Yield the flows that replace `current`, a policy's version of a built-in flow, so that it has `effect`."""
    built_in = _BUILT_IN_FLOWS[current.name]
    has_all_targets = current.to == built_in.to or (
        current.to and built_in.to and set(current.to.classes) >= set(built_in.to.classes)
    )
    if current.effect is Effect.ALLOW or not has_all_targets or current.after != built_in.after:
        report.for_field("flows").add_error(
            f'{ceiling} requires the built-in flow "{current.name}", so it applies unchanged; remove this override'
        )
        yield replace(built_in, effect=effect)
        if current.effect is not Effect.ALLOW:
            yield replace(current, name=f"{CEILING_PREFIX}policy.{current.name}")
    elif effect is Effect.DENY and current.effect is not Effect.DENY:
        report.add_warning(f'{ceiling} makes the flow "{current.name}" deny')
        yield replace(current, effect=effect)


def restrict_trust(spec: Spec, namespace: str, ceiling: Ceiling, report: FindingCollector) -> Spec:
    """Remove the settings by which a rule outside `trustedHosts` would avoid a required flow after `untrusted`."""
    if not any(UNTRUSTED in _BUILT_IN_FLOWS.get(flow.name, flow).after for flow in ceiling.spec.required_flows):
        return spec
    trusted_hosts = HostSet(expand_namespace(ceiling.spec.trusted_hosts, namespace))
    restricted_rules = []

    def restrict_rule(rule: RuleSpec) -> RuleSpec:
        if not (rule.trusted or UNTRUSTED in (*rule.accepts, *rule.labels)) or all(
            trusted_hosts.includes(parse_any_port_pattern(host)) for host in rule.hosts
        ):
            return rule
        restricted_rules.append(rule)
        accepts, labels = (tuple(name for name in names if name != UNTRUSTED) for names in (rule.accepts, rule.labels))
        return replace(rule, trusted=False, accepts=accepts, labels=labels)

    spec = replace(spec, **{name: tuple(map(restrict_rule, get_rule_specs(spec, name))) for name in PROTOCOLS})
    if names := format_rule_names(restricted_rules):
        report.add_warning(
            f"{ceiling} ignores trusted and accepts: [untrusted] outside its trustedHosts, so in {names}"
        )
    return spec


def require_signals(spec: Spec, ceiling: Ceiling, report: FindingCollector) -> Spec:
    for field in fields(Signals):
        if field.encode_name in ceiling.spec.required_signals and not getattr(spec.signals, field.name):
            report.for_field("signals", field.encode_name).add_error(
                f"{ceiling} requires the signal {field.encode_name}, so it stays on; remove this setting"
            )
            spec = replace(spec, signals=replace(spec.signals, **{field.name: True}))
    return spec


def require_budgets(spec: Spec, ceiling: Ceiling, report: FindingCollector) -> Spec:
    if required := ceiling.spec.required_budget:
        spec = replace(spec, budget=_lower_limits(spec.budget, required, ceiling, report.for_field("budget")))
    budgets = {(budget.for_, round(parse_duration(budget.per))): budget for budget in spec.budgets}
    for shared in ceiling.spec.required_budgets:
        key = shared.for_, round(parse_duration(shared.per))
        budgets[key] = _lower_limits(budgets.get(key), shared, ceiling, report.for_field("budgets"))
    return replace(spec, budgets=tuple(budgets.values()))


def _lower_limits[BudgetT: Budget](
    budget: BudgetT | None, required: BudgetT, ceiling: Ceiling, report: FindingCollector
) -> BudgetT:
    if budget is None:
        return required
    for field in fields(Budget):
        limit, required_limit = getattr(budget, field.name), getattr(required, field.name)
        parse = parse_dollars if field.name == "cost" else parse_size
        if field.name == "when_spent":
            if required_limit == "deny" and (required.tokens, required.cost) != (None, None):
                budget = replace(budget, when_spent="deny")
        elif required_limit is not None and (limit is None or parse(limit) > parse(required_limit)):
            if limit is not None:
                report.add_warning(f"{ceiling} lowers {field.encode_name} from {limit} to {required_limit}")
            budget = replace(budget, **{field.name: required_limit})
    return budget


def require_approvers(
    spec: Spec,
    ceilings: list[Ceiling],
    reports: dict[str, FindingCollector],
    locking_reports: dict[str, FindingCollector],
) -> Spec:
    """Apply all `ceilings` at once, because an approver must be listed by each of them."""
    requirements = [(ceiling, required) for ceiling in ceilings if (required := ceiling.spec.required_approvals)]
    if not requirements:
        return spec
    own = spec.approvals
    quorum = max([own.quorum, *(required.quorum for _, required in requirements)])
    permitted: Approvers | None = None
    for ceiling, required in requirements:
        if required.quorum > own.quorum:
            reports[ceiling.name].for_field("approvals").add_warning(f"{ceiling} raises quorum to {required.quorum}")
        if required.approvers:
            permitted = _intersect_approvers(permitted or required.approvers, required.approvers, quorum)
            if permitted is None:
                locking_reports[ceiling.name].for_field("approvals").add_error(
                    f"{ceiling} leaves too few approvers for a quorum of {quorum}; lower quorum, or ask its admin"
                )
                return spec
            if own.approvers and _intersect_approvers(own.approvers, required.approvers, quorum) != own.approvers:
                reports[ceiling.name].for_field("approvals", "approvers").add_warning(
                    f"{ceiling} lets only its own approvers answer: "
                    + ", ".join((*required.approvers.users, *required.approvers.groups)[:10])
                )
    approvers = own.approvers and _intersect_approvers(own.approvers, permitted or own.approvers, quorum)
    if own.approvers and not (approvers or permitted):
        ceiling = max(requirements, key=lambda requirement: requirement[1].quorum)[0]
        locking_reports[ceiling.name].for_field("approvals", "approvers").add_error(
            f"{ceiling} requires a quorum of {quorum}, which these approvers cannot meet; add some"
        )
        return spec
    exclude_principal = own.exclude_principal or any(required.exclude_principal for _, required in requirements)
    return replace(
        spec,
        approvals=replace(own, approvers=approvers or permitted, quorum=quorum, exclude_principal=exclude_principal),
    )


def _intersect_approvers(first: Approvers, second: Approvers, quorum: int) -> Approvers | None:
    """Return the users and groups that both list, or None if those cannot meet `quorum`."""
    users = tuple(user for user in first.users if user in second.users)
    groups = tuple(group for group in first.groups if group in second.groups)
    return Approvers(users, groups) if groups or len(set(users)) >= quorum else None
