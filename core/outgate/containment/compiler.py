"""Compilation and validation of a policy's containment fields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

from outgate.model.base import Class, Effect, parse_duration
from outgate.model.containment import Flow, FlowTargets, RuleLimit
from outgate.model.http import HttpRule
from outgate.model.postgres import PostgresRule
from outgate.model.rule import RuleSpec
from outgate.model.spec import Spec
from outgate.policy.findings import FindingCollector
from outgate.policy.rules import UNTRUSTED, Rule
from outgate.protocols.http.rule import CompiledHttpRule

if TYPE_CHECKING:
    from outgate.containment.guards import Guard
    from outgate.containment.jsonpath import FieldPath, VouchPath

SENSITIVE = "sensitive"
UNTRUSTED_THEN_ACT = "untrusted-then-act"
MAX_FLOWS = 256
"""Limit: Flows in a policy. Beyond it, the policy is invalid."""
MAX_LABELS = 64
"""Limit: Labels in a policy. Beyond it, the policy is invalid."""

BUILT_IN_FLOWS = (
    Flow(UNTRUSTED_THEN_ACT, (UNTRUSTED,), FlowTargets(classes=(Class.DISCLOSE, Class.DESTRUCTIVE))),
    Flow("sensitive-then-sink", (SENSITIVE,)),
)


@dataclass(frozen=True)
class RuleContainment:
    """One rule's compiled containment fields. `permitted_labels` is the union of `labels` and `accepts`.

    `streams` is set if the body cannot be buffered: a git packfile, or gRPC messages that may wait for the response.
    """

    accepts: frozenset[str] = frozenset()
    permitted_labels: frozenset[str] = frozenset()
    limit: RuleLimit | None = None
    store: str | None = None
    streams: bool = False
    guard: Guard | None = None
    vouches: Sequence[VouchPath] = ()
    redact: Sequence[FieldPath] = ()
    wrap: bool = False
    mcp: bool = False
    vouches_always: bool = False
    owner: FieldPath | None = None
    reads_response: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "reads_response", bool(self.vouches or self.redact or self.wrap or self.owner))


class Containment:
    def __init__(self, spec: Spec, rules: Mapping[str, Sequence[Rule]], report: FindingCollector) -> None:
        self.by_rule: dict[Rule | None, RuleContainment] = {None: RuleContainment()}
        for protocol, protocol_rules in rules.items():
            for rule, rule_spec in zip(protocol_rules, getattr(spec, protocol), strict=True):
                self.by_rule[rule] = _compile_rule(rule, rule_spec, report.for_field(*rule.field))
        built_in = {flow.name: flow for flow in BUILT_IN_FLOWS}
        policy_flows = {flow.name: merge_built_in_flow(flow, built_in.get(flow.name)) for flow in spec.flows}
        self.flows = [flow for flow in (built_in | policy_flows).values() if flow.effect is not Effect.ALLOW]
        self.get_flows = lru_cache(maxsize=4096)(self._select_flows)

        assigned_labels = {UNTRUSTED}.union(*(rule.labels for rule in self.by_rule if rule))
        self.has_stores = any(rule_containment.store for rule_containment in self.by_rule.values())
        # A store can add any label, so the labels that flows name are included.
        self.labels = frozenset(assigned_labels.union(*(flow.after for flow in self.flows if self.has_stores)))
        self.uses_task_tokens = spec.session.isolation == "perTask" or spec.session.task == "required"
        self.lifetime_seconds = parse_duration(spec.session.expires_after) if spec.session.expires_after else math.inf
        self.redacts = any(rule_containment.redact for rule_containment in self.by_rule.values())
        self.tracks_writes = any(rule.vouches for rules in (spec.http, spec.postgres) for rule in rules)
        self.has_owners = any(rule.owner for rules in (spec.http, spec.postgres) for rule in rules)
        # Whether responses must be decoded, to mask a secret or to trace a value to its source.
        self.needs_text = bool(spec.credentials) or any(rule and rule.restricts for rule in self.by_rule)
        self.placeholders = [
            value.encode()
            for credential in spec.credentials
            for value in credential.get_placeholder_variables().values()
        ]
        self._validate_flows(spec, assigned_labels, report)

    def _select_flows(self, rule: Rule | None, class_: Class, labels: frozenset[str]) -> tuple[Flow, ...]:
        """Return the flows that apply to an action of `rule` and `class_` in a session with `labels`."""
        rule_containment = self.by_rule[rule]

        def applies(flow: Flow) -> bool:
            if flow.to is None:
                return not rule_containment.permitted_labels.issuperset(flow.after)
            if rule is not None and rule.matches_any_name(flow.to.rules):
                return True
            return class_ in flow.to.classes and not rule_containment.accepts.issuperset(flow.after)

        return tuple(flow for flow in self.flows if labels.issuperset(flow.after) and applies(flow))

    def _validate_flows(self, spec: Spec, assigned_labels: set[str], report: FindingCollector) -> None:
        if len(spec.flows) > MAX_FLOWS or len(assigned_labels) > MAX_LABELS:
            report.add_error(f"a policy can have at most {MAX_FLOWS} flows and {MAX_LABELS} labels; merge some")
        names = {name for rule in self.by_rule if rule for name in (rule.name, rule.group)}
        for index, flow in enumerate(spec.flows):
            flow_report = report.for_field("flows", index)
            if flow.name in (earlier.name for earlier in spec.flows[:index]):
                flow_report.for_field("name").add_error(f'"{flow.name}" is used twice; use a unique name')
            if all(flow.name != built_in.name for built_in in BUILT_IN_FLOWS):
                if flow.effect is Effect.ALLOW:
                    flow_report.for_field("effect").add_error(
                        f'flow "{flow.name}" can only tighten; write approve or deny'
                    )
                if not flow.after:
                    flow_report.for_field("after").add_error(
                        f'flow "{flow.name}" names no label; add one, such as sensitive'
                    )
            if flow.to == FlowTargets():
                flow_report.for_field("to").add_error(
                    f'flow "{flow.name}" names no class or rule; add one, or remove to for all'
                )
            for position, name in enumerate(flow.to.rules if flow.to else ()):
                if name not in names:
                    flow_report.for_field("to", "rules", position).add_error(
                        f'"{name}" is not a rule; use one of {_format_names(names)}'
                    )
            for position, label in enumerate(flow.after):
                if label not in assigned_labels and label != SENSITIVE and not self.has_stores:
                    flow_report.for_field("after", position).add_error(
                        f'no rule gives "{label}"; use one of {_format_names(assigned_labels)}'
                    )


def _format_names(names: set[str]) -> str:
    return ", ".join(sorted(names)[:20])


def merge_built_in_flow(flow: Flow, built_in: Flow | None) -> Flow:
    """Fill the unset fields of `flow` from the built-in flow that it overrides."""
    return Flow(flow.name, flow.after or built_in.after, flow.to or built_in.to, flow.effect) if built_in else flow


def _compile_rule(rule: Rule, spec: RuleSpec, report: FindingCollector) -> RuleContainment:
    for name in ("accepts", "limit", "store", "guard", "vouches", "redact", "wrap", "owner") if rule.denies else ():
        if getattr(spec, name, None):
            report.for_field(name).add_error(f'rule "{spec.name}" denies, so {name} has no effect; remove it')
    if spec.limit and spec.limit.per and parse_duration(spec.limit.per) < 1:
        report.for_field("limit", "per").add_error(f'"{spec.limit.per}" is too short; use 1s or more')
    accepts = frozenset(spec.accepts)
    kind = rule.matcher_kind if isinstance(rule, CompiledHttpRule) else None
    streams = kind is not None and kind.streams
    mcp = kind is not None and kind.has_tool_results
    rule_containment = RuleContainment(
        accepts, accepts | frozenset(spec.labels), spec.limit, spec.store, streams, mcp=mcp
    )
    if isinstance(spec, HttpRule | PostgresRule) and spec.owner and SENSITIVE not in spec.labels:
        report.for_field("owner").add_error(f"only sensitive data has an owner; add labels: [{SENSITIVE}]")
    if isinstance(spec, PostgresRule) and spec.guard:
        from outgate.containment.column_values import ColumnGuard

        return replace(rule_containment, guard=ColumnGuard(cast(Any, rule)))
    if not isinstance(spec, HttpRule):
        return rule_containment
    if spec.vouches_always and not spec.vouches:
        report.for_field("vouchesAlways").add_error(f'rule "{spec.name}" vouches for no field; add vouches')
    if not (spec.guard or spec.vouches or spec.redact or spec.wrap or spec.owner):
        return rule_containment

    from outgate.containment.guards import Guard, parse_guard_entry
    from outgate.containment.jsonpath import FieldPath, VouchPath

    if spec.upgrade or streams:
        report.add_error(
            f'rule "{spec.name}" is for WebSocket, git or gRPC, where guard, vouches, redact and wrap cannot read'
        )
    guard = report.for_field("guard").parse_items(spec.guard, parse_guard_entry)
    vouches = report.for_field("vouches").parse_items(spec.vouches, VouchPath)
    redact = report.for_field("redact").parse_items(spec.redact, FieldPath)
    owners = report.for_field("owner").parse_items([spec.owner] if spec.owner else [], FieldPath)
    document = kind.guard_document if kind else None
    for index, path in enumerate(guard):
        if not isinstance(path, FieldPath):
            continue
        if kind and document and path.keys[:1] != [document.root_key] and not path.text.startswith("$.."):
            report.for_field("guard", index).add_error(
                f'"{path.text}" is not in the call that {kind.name} matches; '
                f"write {document.arguments_path}{path.text[1:]}"
            )
    return RuleContainment(
        accepts,
        rule_containment.permitted_labels,
        spec.limit,
        spec.store,
        False,
        Guard(guard, document) if guard else None,
        vouches,
        redact,
        spec.wrap,
        mcp,
        spec.vouches_always,
        owners[0] if owners else None,
    )
