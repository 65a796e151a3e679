"""Compiles a `Spec` into a `Policy`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from outgate.containment.compiler import Containment
from outgate.loader.ceilings import CeilingContainment
from outgate.loader.credentials import validate_credentials
from outgate.loader.task_checks import validate_task_fields
from outgate.model.base import Effect, parse_duration
from outgate.model.http import HttpRule
from outgate.model.spec import Spec
from outgate.policy.findings import FindingCollector, PolicyError, SpecPath
from outgate.policy.policy import Policy
from outgate.policy.rules import CompileContext
from outgate.protocols.http.matchers.kubernetes_resources import INLINE_SECRET_PATHS
from outgate.protocols.http.rule import validate_ca
from outgate.protocols.registry import PROTOCOL_NAME_BY_SCHEME, PROTOCOLS, get_rule_specs

if TYPE_CHECKING:
    from outgate.presets.shared import SharedPresets

MAX_RULES = 10_000
"""Limit: Rules in a policy, with presets expanded. Beyond it, the policy is invalid. Kubernetes also limits an object
to about 1.5 MiB.
"""
MAX_APPROVAL_SECONDS = 7 * 86400
"""Limit: An approval's `expiresAfter`. Beyond it, the policy is invalid."""


def compile_policy(spec: Spec, presets: SharedPresets | None = None) -> Policy:
    """Return the compiled policy, with presets expanded in `Policy.spec`. Raise `PolicyError` with every error."""
    report = FindingCollector()
    source_spec = spec
    spec, source_indexes = _expand_presets(spec, presets or {}, report)
    if any(rule.preset is not None or rule.with_ is not None for rule in spec.ssh):
        spec = _expand_ssh_presets(spec, presets or {}, report)
    preset_finding_count = len(report.findings)
    if (count := len(get_rule_specs(spec))) > MAX_RULES:
        report.add_error(f"the policy has {count} rules and the limit is {MAX_RULES}; merge rules or split it")
        raise PolicyError(report.findings)

    context = CompileContext({credential.name: credential for credential in spec.credentials}, spec.approvals)
    validate_credentials(spec, report)
    if spec.upstream_ca:
        validate_ca(spec.upstream_ca, report.for_field("upstreamCA"))
    _validate_approvals(spec, report.for_field("approvals"))
    rules = {
        name: [
            protocol.compile_rule(rule, context, report.for_field(name, index))
            for index, rule in enumerate(get_rule_specs(spec, name))
        ]
        for name, protocol in PROTOCOLS.items()
    }
    _validate_unique_names(
        (rule.name, report.for_field(*rule.field)) for protocol_rules in rules.values() for rule in protocol_rules
    )
    _validate_unique_names(
        (credential.name, report.for_field("credentials", index)) for index, credential in enumerate(spec.credentials)
    )

    validate_task_fields(spec, rules, report)
    containment = (CeilingContainment if spec.ceiling_holds else Containment)(spec, rules, report)

    def get_source_field(field: SpecPath) -> SpecPath:
        return ("http", source_indexes[field[1]], *field[2:]) if field[:1] == ("http",) and field[1:] else field

    for rule in rules["http"]:
        rule.field = get_source_field(rule.field)
    rule_findings = [
        replace(finding, field=get_source_field(finding.field)) for finding in report.findings[preset_finding_count:]
    ]
    findings = dict.fromkeys([*report.findings[:preset_finding_count], *rule_findings])
    if errors := [finding for finding in findings if finding.error]:
        raise PolicyError(errors)
    return Policy(
        spec,
        rules,
        PROTOCOL_NAME_BY_SCHEME,
        containment,
        tuple(findings),
        _list_preset_rules(source_spec, spec, source_indexes),
    )


def _list_preset_rules(source_spec: Spec, spec: Spec, source_indexes: dict[str | int, int]) -> frozenset[str]:
    """Return the names of the rules whose class a preset states. `spec` is `source_spec` with its presets expanded.

    A preset describes one service, so its classes do not hold for a wildcard host that the author chose.
    """
    http_entries = (source_spec.http[source_indexes[index]] for index in range(len(spec.http)))
    names = {
        rule.name
        for rule, entry in zip(spec.http, http_entries, strict=True)
        if entry.preset and not any("*" in host and host in rule.hosts for host in entry.hosts)
    }
    return frozenset(names).union(
        rule.name for rule in source_spec.ssh if rule.preset and not rule.writes_without_commands
    )


def _expand_presets(spec: Spec, presets: SharedPresets, report: FindingCollector) -> tuple[Spec, dict[str | int, int]]:
    """Return the expanded spec, and a map from each HTTP rule's index to that of its entry in the original."""
    rules: list[HttpRule] = []
    source_indexes: dict[str | int, int] = {}
    for index, entry in enumerate(spec.http):
        entry_report = report.for_field("http", index)
        if entry.preset is None and entry.with_ is not None:
            entry_report.for_field("with").add_error(f'rule "{entry.name}" names no preset; add one, or remove with')
        expanded: Iterable[HttpRule] = [entry]
        if entry.preset is not None:
            from outgate.presets import expand_preset

            expanded = expand_preset(entry, entry_report, presets.get(entry.preset))
        for rule in expanded:
            if rule.kubernetes and rule.kubernetes.operations and rule.effect is not Effect.DENY:
                # The response to an operation has the whole object, which the rule does not permit reading.
                rule = replace(rule, redact=tuple(dict.fromkeys((*rule.redact, *INLINE_SECRET_PATHS))))
            source_indexes[len(rules)] = index
            rules.append(rule)
    return replace(spec, http=tuple(rules)), source_indexes


def _expand_ssh_presets(spec: Spec, presets: SharedPresets, report: FindingCollector) -> Spec:
    from outgate.presets.ssh import expand_ssh_preset

    rules = (
        rule
        if rule.preset is None and rule.with_ is None
        else expand_ssh_preset(rule, report.for_field("ssh", index), presets.get(rule.preset or ""))
        for index, rule in enumerate(spec.ssh)
    )
    return replace(spec, ssh=tuple(rules))


def _validate_unique_names(names: Iterable[tuple[str, FindingCollector]]) -> None:
    used_names = set()
    for name, report in names:
        if name in used_names:
            report.for_field("name").add_error(f'"{name}" is used twice; give each a name of its own')
        used_names.add(name)


def _validate_approvals(spec: Spec, report: FindingCollector) -> None:
    approvals = spec.approvals
    lifetime = parse_duration(approvals.expires_after)
    if not 1 <= lifetime <= MAX_APPROVAL_SECONDS:
        report.for_field("expiresAfter").add_error(f'"{approvals.expires_after}" is out of range; use 1s to 7d')
