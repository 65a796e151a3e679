"""Validates and compiles the `spec` of a ceiling."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from outgate.containment.compiler import BUILT_IN_FLOWS
from outgate.loader.task_checks import validate_shared_budgets
from outgate.model.base import MAX_NAME_LENGTH, Effect
from outgate.model.ceiling import CEILING_KIND, CEILING_PREFIX, CeilingSpec
from outgate.model.containment import Flow
from outgate.policy.findings import FindingCollector, PolicyError
from outgate.policy.globs import validate_glob
from outgate.policy.hosts import HostPattern, Network, parse_host_pattern
from outgate.policy.paths import validate_path_pattern
from outgate.policy.validation import convert_to_model

# With the prefix and a protocol suffix, the name must be a valid rule name.
MAX_CEILING_NAME_LENGTH = 47
"""Limit: Characters in a ceiling's name. Beyond it, the ceiling is invalid."""
MAX_CEILING_ENTRIES = 2000
"""Limit: Entries in the lists of one ceiling. Beyond it, the ceiling is invalid."""

NAMESPACE_PLACEHOLDER = "{namespace}"


def parse_any_port_pattern(text: str) -> HostPattern:
    """Parse a host of any protocol's rule, for a comparison that ignores the port."""
    return parse_host_pattern(text.rpartition("://")[2], "https", denies=True)


def expand_namespace(patterns: Iterable[str], namespace: str) -> tuple[str, ...]:
    return tuple(pattern.replace(NAMESPACE_PLACEHOLDER, namespace) for pattern in patterns)


@dataclass(frozen=True)
class Ceiling:
    name: str
    spec: CeilingSpec
    denied: tuple[HostPattern, ...]

    def __str__(self) -> str:
        return f'the {CEILING_KIND} "{self.name}"'

    def overlaps_pattern(self, other: HostPattern) -> bool:
        """Whether `deniedHosts` has any host that `other` matches."""
        hosts, wildcards, networks = self._index
        if other.network:
            return "*" in hosts or any(
                network.version == other.network.version and network.overlaps(other.network) for network in networks
            )
        return other.host in wildcards or not hosts.isdisjoint((other.host, *other.get_covering_wildcards()))

    @cached_property
    def _index(self) -> tuple[set[str], set[str], list[Network]]:
        hosts = {pattern.host for pattern in self.denied}
        wildcards = {wildcard for pattern in self.denied for wildcard in pattern.get_covering_wildcards()}
        return hosts, wildcards, [pattern.network for pattern in self.denied if pattern.network]


def load_ceiling(name: str, raw: object) -> Ceiling:
    """Validate and compile a decoded `spec`. Raise `PolicyError`."""
    spec, report = convert_to_model(raw, CeilingSpec), FindingCollector()
    if len(name) > MAX_CEILING_NAME_LENGTH:
        report.add_error(f'the name "{name}" is too long; use at most {MAX_CEILING_NAME_LENGTH} characters')
    if _count_entries(spec) > MAX_CEILING_ENTRIES:
        report.add_error(f"a ceiling can list at most {MAX_CEILING_ENTRIES} hosts and paths; merge some with wildcards")
    for index, expression in enumerate(spec.namespace_selector.match_expressions):
        if bool(expression.values) != (expression.operator in ("In", "NotIn")):
            fix = "takes none; remove them" if expression.values else "needs some; add at least one"
            report.for_field("namespaceSelector", "matchExpressions", index, "values").add_error(
                f"{expression.operator} {fix}"
            )
    denied = report.for_field("deniedHosts").parse_items(spec.denied_hosts, _parse_host)
    report.for_field("allowedHosts").parse_items(spec.allowed_hosts or (), _validate_host_template)
    report.for_field("trustedHosts").parse_items(spec.trusted_hosts, _validate_host_template)
    report.for_field("vaultPaths").parse_items(spec.vault_paths or (), _validate_vault_path)
    report.for_field("vaultRoles").parse_items(spec.vault_roles or (), _validate_vault_role)
    for index, binding in enumerate(spec.credential_hosts):
        binding_report = report.for_field("credentialHosts", index)
        binding_report.for_field("vaultPaths").parse_items(binding.vault_paths, _validate_vault_path)
        hosts = (host.removeprefix("http://") for host in binding.hosts)
        binding_report.for_field("hosts").parse_items(hosts, _validate_host_template)
    for index, exception in enumerate(spec.read_exceptions):
        report.for_field("readExceptions", index, "hosts").parse_items(exception.hosts, _validate_host_template)
        report.for_field("readExceptions", index, "paths").parse_items(exception.paths or (), validate_path_pattern)
    for index, flow in enumerate(spec.required_flows):
        _validate_flow(name, flow, spec.required_flows[:index], report.for_field("requiredFlows", index))
    validate_shared_budgets(spec.required_budgets, report.for_field("requiredBudgets"))
    if report.findings:
        raise PolicyError(report.findings)
    return Ceiling(name, spec, denied)


def _count_entries(spec: CeilingSpec) -> int:
    lists = [spec.denied_hosts, spec.allowed_hosts, spec.trusted_hosts, spec.vault_paths, spec.vault_roles]
    lists += [(*binding.vault_paths, *binding.hosts) for binding in spec.credential_hosts]
    lists += [(*item.hosts, *(item.paths or ()), *(item.commands or ())) for item in spec.read_exceptions]
    return sum(len(entries or ()) for entries in lists)


def _parse_host(text: str) -> HostPattern:
    pattern = parse_host_pattern(text, "https", denies=True)
    if pattern.port is not None:
        host = pattern.network or pattern.host
        raise ValueError(f'"{text}" has a port or a scheme, and a ceiling covers all of them; write "{host}"')
    return pattern


def _validate_host_template(text: str) -> None:
    _parse_host(text.replace(NAMESPACE_PLACEHOLDER, "namespace"))


def _validate_vault_path(text: str) -> None:
    if not all(text.split("/")) or {"{", "}", "+"} & set(text.replace(NAMESPACE_PLACEHOLDER, "")):
        raise ValueError(
            f'"{text}" is not a path pattern; join names, *, ** and {NAMESPACE_PLACEHOLDER} by single slashes, '
            f"as in kv/data/{NAMESPACE_PLACEHOLDER}/**"
        )
    validate_glob(text)


def _validate_vault_role(text: str) -> None:
    if not text or {"{", "}", "/"} & set(text.replace(NAMESPACE_PLACEHOLDER, "")):
        raise ValueError(f'"{text}" is not a role pattern; write one such as {NAMESPACE_PLACEHOLDER}.*')


def _validate_flow(ceiling_name: str, flow: Flow, earlier_flows: Iterable[Flow], report: FindingCollector) -> None:
    if any(earlier.name == flow.name for earlier in earlier_flows):
        report.for_field("name").add_error(f'"{flow.name}" is used twice; use a unique name')
    if flow.effect is Effect.ALLOW:
        report.for_field("effect").add_error("a ceiling permits nothing; write approve or deny")
    built_in_names = [built_in.name for built_in in BUILT_IN_FLOWS]
    if flow.name in built_in_names:
        if flow.after or flow.to:
            report.add_error(f'"{flow.name}" is built in, and takes only effect; give a different flow its own name')
        return
    if not flow.after:
        report.for_field("after").add_error(
            f'flow "{flow.name}" names no label; add one, or name a built-in flow: {" or ".join(built_in_names)}'
        )
    if flow.to and (flow.to.rules or not flow.to.classes):
        report.for_field("to").add_error("each team names its own rules; list only classes, or remove to for all")
    if len(full_name := f"{CEILING_PREFIX}{ceiling_name}.{flow.name}") > MAX_NAME_LENGTH:
        report.for_field("name").add_error(f'"{full_name}" is over {MAX_NAME_LENGTH} characters; shorten the name')
