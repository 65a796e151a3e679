"""A ceiling's bounds on classes: which rules may claim `read`, and which classes need approval.

A team states each rule's class, so a bound by class would be void if any rule could claim `read`. Under such a bound,
a rule keeps that claim only if it permits nothing but reads, comes from a preset, or is within `readExceptions`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from outgate.containment.compiler import Containment
from outgate.loader.ceilings.definition import Ceiling, expand_namespace, parse_any_port_pattern
from outgate.loader.ceilings.rule_lists import format_rule_names, get_permitting_rules
from outgate.model.base import MAX_NAME_LENGTH, Class, Effect
from outgate.model.ceiling import CEILING_KIND, CEILING_PREFIX, ApprovalThreshold, ReadException
from outgate.model.containment import Flow
from outgate.model.http import HttpRule
from outgate.model.rule import RuleSpec
from outgate.model.spec import Spec
from outgate.model.ssh import SshRule
from outgate.policy.findings import FindingCollector
from outgate.policy.globs import includes_path
from outgate.policy.hosts import HostSet
from outgate.policy.rules import CompileContext, Rule
from outgate.protocols.http.matchers.registry import MATCHER_KINDS
from outgate.protocols.http.rule import READ_METHODS, CompiledHttpRule
from outgate.protocols.registry import PROTOCOLS, get_rule_specs


def correct_classes(
    spec: Spec, namespace: str, ceiling: Ceiling, preset_rule_names: Collection[str], report: FindingCollector
) -> Spec:
    """Return `spec` with the class `write` on each rule that claims `read` without grounds."""
    if not ceiling.spec.depends_on_classes:
        return spec
    spec = replace(spec, http=tuple(_deny_foreign_methods(spec.http, ceiling, preset_rule_names, report)))
    context = CompileContext({credential.name: credential for credential in spec.credentials}, spec.approvals)
    exceptions = [(item, HostSet(expand_namespace(item.hosts, namespace))) for item in ceiling.spec.read_exceptions]
    used_names = {name for rule in get_rule_specs(spec) for name in (rule.name, rule.group or rule.name)}
    corrected_rules: list[RuleSpec] = []

    def correct_rule(protocol_name: str, rule: RuleSpec) -> Iterator[RuleSpec]:
        # A rule with no class is valid only if it permits nothing but reads.
        if rule.class_ is Class.READ and rule.effect is not Effect.DENY and rule.name not in preset_rule_names:
            compiled = PROTOCOLS[protocol_name].compile_rule(rule, context, FindingCollector())
            if compiled.permits and not any(
                _is_within_exception(rule, compiled, *exception) for exception in exceptions
            ):
                corrected_rules.append(rule)
                yield from _split_writes(rule, compiled, used_names)
                return
        yield rule

    rules_by_protocol = {
        name: tuple(result for rule in get_rule_specs(spec, name) for result in correct_rule(name, rule))
        for name in PROTOCOLS
    }
    if names := format_rule_names(corrected_rules):
        report.add_warning(
            f"{ceiling} does not accept class read for the writes of {names}, so they have class write; "
            "use a preset, or ask for an entry in its readExceptions"
        )
    return replace(spec, **rules_by_protocol)


def _deny_foreign_methods(
    rules: Sequence[HttpRule], ceiling: Ceiling, preset_rule_names: Collection[str], report: FindingCollector
) -> Iterator[HttpRule]:
    """A matcher classifies the body, so a DELETE that carries a GraphQL query would otherwise be a read.

    Such methods are denied, and not only removed, since a later rule or audit mode could then permit more.
    """
    for index, rule in enumerate(rules):
        kind = next((kind for kind in MATCHER_KINDS if kind.get_spec(rule) is not None), None)
        methods = {method.upper() for method in rule.methods or ()}
        own_methods = kind.default_methods | READ_METHODS if kind else methods
        if kind is None or rule.effect is Effect.DENY or rule.name in preset_rule_names or methods <= own_methods:
            yield rule
            continue
        report.add_warning(f'{ceiling} limits rule "{rule.name}" to the methods that {kind.name} uses')
        if "*" in methods:
            methods = {*own_methods, "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
        if remaining := methods & own_methods:
            yield replace(rule, methods=tuple(sorted(remaining)))
        # Flows may name the rule, so if no method remains, the deny rule takes its names.
        yield HttpRule(
            name=f"{CEILING_PREFIX}methods.{index}" if remaining else rule.name,
            group=None if remaining else rule.group,
            hosts=rule.hosts,
            methods=tuple(sorted(methods - own_methods)),
            paths=rule.paths or kind.default_paths,
            effect=Effect.DENY,
        )


def _split_writes(rule: RuleSpec, compiled: Rule, used_names: Collection[str]) -> Iterator[RuleSpec]:
    """Yield `rule` with the class `write`. An untyped HTTP rule is split, so that its GET and HEAD stay reads."""
    write_name = f"{rule.name}.write"
    # Flows, tasks and limits reach the second rule through its group, so `rule` must have none of its own.
    is_divisible = rule.group is None and write_name not in used_names and len(write_name) <= MAX_NAME_LENGTH
    if (
        is_divisible
        and isinstance(compiled, CompiledHttpRule)
        and not (compiled.matcher or compiled.spec.upgrade)
        and (read_methods := READ_METHODS & (compiled.methods or READ_METHODS))
    ):
        yield replace(compiled.spec, methods=tuple(sorted(read_methods)))
        rule = replace(rule, name=write_name, group=rule.name)
    yield replace(rule, class_=Class.WRITE)


def _is_within_exception(rule: RuleSpec, compiled: Rule, exception: ReadException, hosts: HostSet) -> bool:
    if not all(hosts.includes(parse_any_port_pattern(host)) for host in rule.hosts):
        return False
    if isinstance(rule, SshRule) and exception.commands is not None:
        permits_more = rule.any_command or rule.writes_without_commands
        return not permits_more and set(rule.commands) <= set(exception.commands)
    if exception.methods is None and exception.paths is None:
        return exception.commands is None
    if not (isinstance(rule, HttpRule) and isinstance(compiled, CompiledHttpRule)) or rule.upgrade:
        return False
    methods = {method.upper() for method in (("*",) if exception.methods is None else exception.methods)}
    if "*" not in methods and not (compiled.methods and compiled.methods <= methods | READ_METHODS):
        return False
    return exception.paths is None or all(
        any(includes_path(glob, path) for glob in exception.paths) for path in rule.paths or ("/**",)
    )


def add_approval_threshold(spec: Spec, ceiling: Ceiling, report: FindingCollector) -> Spec:
    if not ceiling.spec.approval_above:
        return spec
    above = Class(ceiling.spec.approval_above)
    if names := format_rule_names(
        rule for rule in get_permitting_rules(spec) if (rule.class_ or Class.READ).rank > above.rank
    ):
        report.add_warning(f"{ceiling} requires approval above class {above}, and so holds such actions of {names}")
    return replace(spec, ceiling_holds=(*spec.ceiling_holds, ApprovalThreshold(ceiling.name, above)))


class CeilingContainment(Containment):
    def __init__(self, spec: Spec, rules: Mapping[str, Sequence[Rule]], report: FindingCollector) -> None:
        super().__init__(spec, rules, report)
        self._thresholds = spec.ceiling_holds

    def _select_flows(self, rule: Rule | None, class_: Class, labels: frozenset[str]) -> tuple[Flow, ...]:
        ceiling_flows = (
            Flow(CEILING_PREFIX + threshold.ceiling, (f'under the {CEILING_KIND} "{threshold.ceiling}"',))
            for threshold in self._thresholds
            if class_.rank > threshold.above.rank
        )
        return (*super()._select_flows(rule, class_, labels), *ceiling_flows)
