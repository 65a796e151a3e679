"""A ceiling's bounds on where a policy connects, and on which secrets it sends there."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from msgspec.structs import replace

from outgate.loader.ceilings.definition import Ceiling, expand_namespace, parse_any_port_pattern
from outgate.loader.ceilings.rule_lists import format_rule_names, get_permitting_rules
from outgate.model.ceiling import CEILING_PREFIX, HostAllowlist
from outgate.model.credentials import Credential
from outgate.model.http import HttpRule
from outgate.model.rule import RuleSpec
from outgate.model.spec import Spec
from outgate.model.ssh import SshRule
from outgate.model.user_credentials import PRINCIPAL_SEGMENT
from outgate.policy.findings import FindingCollector, SpecPath
from outgate.policy.globs import translate_glob, translate_name_pattern
from outgate.policy.hosts import HostSet
from outgate.protocols.registry import PROTOCOLS, get_rule_specs


def bound_hosts(spec: Spec, namespace: str, ceiling: Ceiling, report: FindingCollector) -> Spec:
    """Return `spec` with `deniedHosts` as deny rules, and with `allowedHosts` if it could reach another host."""
    rules = get_permitting_rules(spec)
    if denied_hosts := ceiling.spec.denied_hosts:
        if names := format_rule_names(
            rule
            for rule in rules
            if any(ceiling.overlaps_pattern(parse_any_port_pattern(host)) for host in _list_hosts(rule))
        ):
            report.add_warning(f"{ceiling} denies hosts of {names}")
        for name, protocol in PROTOCOLS.items():
            deny_all_rules = protocol.create_deny_all_rules(CEILING_PREFIX + ceiling.name, denied_hosts, spec)
            spec = replace(spec, **{name: (*get_rule_specs(spec, name), *deny_all_rules)})
    if ceiling.spec.allowed_hosts is None:
        return spec
    allowlist = HostAllowlist(ceiling.name, expand_namespace(ceiling.spec.allowed_hosts, namespace))
    allowed = HostSet(allowlist.hosts)
    if names := format_rule_names(
        rule for rule in rules if not all(allowed.includes(parse_any_port_pattern(host)) for host in _list_hosts(rule))
    ):
        report.add_warning(f"{ceiling} denies the hosts outside its allowedHosts in {names}")
    # A sidecar that predates the field cannot parse it, so it is sent only where the rules alone do not suffice.
    may_exceed = names or spec.default_effect != "deny" or spec.inbound.http
    if may_exceed or spec.mode == "audit":
        allowlist = replace(allowlist, is_for_audit_mode=not may_exceed)
        return replace(spec, ceiling_hosts=(*spec.ceiling_hosts, allowlist))
    return spec


def _list_hosts(rule: RuleSpec) -> tuple[str, ...]:
    return (*rule.hosts, *(rule.forward if isinstance(rule, SshRule) else ()))


def check_sidecar_connections(spec: Spec, namespace: str, ceiling: Ceiling, report: FindingCollector) -> None:
    """Report an error for each forbidden host that the sidecar would connect to by itself, under no rule."""
    allowed_hosts = ceiling.spec.allowed_hosts
    allowed = HostSet(("*",) if allowed_hosts is None else expand_namespace(allowed_hosts, namespace))
    for field, host, usage, fix in _list_sidecar_connections(spec):
        try:
            pattern = parse_any_port_pattern(host)
        except ValueError as error:
            report.for_field(*field).add_error(f"{error}, so {ceiling} cannot check it; {fix}")
            continue
        if ceiling.overlaps_pattern(pattern) or not allowed.includes(pattern):
            report.for_field(*field).add_error(f"{usage} {host}, which {ceiling} denies; {fix}")


def _list_sidecar_connections(spec: Spec) -> Iterator[tuple[SpecPath, str, str, str]]:
    """Yield each connection's field, host, description and fix."""
    for index, credential in enumerate(spec.credentials):
        if endpoint := credential.settings.get_token_endpoint():
            usage = f'"{credential.name}" gets its tokens from'
            yield ("credentials", index), _get_url_host(endpoint.url), usage, "remove the credential"
    for index, rule in enumerate(spec.ssh):
        if rule.jump:
            yield ("ssh", index, "jump"), rule.jump.host, f'rule "{rule.name}" has the jump host', "remove the rule"
    for index, listener in enumerate(spec.inbound.http):
        usage = "the issuer's keys are fetched from"
        yield ("inbound", "http", index, "issuer"), _get_url_host(listener.issuer), usage, "use another issuer"


def _get_url_host(url: str) -> str:
    try:
        return urlsplit(url).hostname or url
    except ValueError:
        return url


def check_vault_access(spec: Spec, namespace: str, ceiling: Ceiling, report: FindingCollector) -> None:
    """Report an error for a Vault role, a Vault path or a secret's recipient that `ceiling` does not permit."""
    limits = ceiling.spec
    if spec.vault and limits.vault_roles is not None:
        roles = expand_namespace(limits.vault_roles, namespace)
        # Vault stores a role under its name in lower case.
        if not any(re.fullmatch(translate_name_pattern(role), spec.vault.role, re.IGNORECASE) for role in roles):
            fix = f"use a name that matches {' or '.join(roles[:5])}" if roles else "remove vault"
            report.for_field("vault", "role").add_error(
                f'{ceiling} does not permit the role "{spec.vault.role}"; {fix}'
            )
    for index, credential in enumerate(spec.credentials):
        for message in _find_credential_errors(credential, spec, namespace, ceiling) if credential.uses_vault else ():
            report.for_field("credentials", index).add_error(message)


def _find_credential_errors(credential: Credential, spec: Spec, namespace: str, ceiling: Ceiling) -> Iterator[str]:
    vault_namespace = credential.vault.namespace or (spec.vault and spec.vault.namespace)
    path = f"{vault_namespace}/{credential.vault.api_path}" if vault_namespace else credential.vault.api_path
    if ceiling.spec.vault_paths is not None:
        globs = expand_namespace(ceiling.spec.vault_paths, namespace)
        if not any(re.fullmatch(translate_glob(f"/{glob}"), f"/{path}") for glob in globs):
            fix = f"move the secret to {' or '.join(globs[:5])}" if globs else "remove the credential"
            yield f'"{credential.name}" is at {path}, which {ceiling} does not permit; {fix}'
    for binding in ceiling.spec.credential_hosts:
        # A Vault without namespaces ignores the namespace, so naming one must not avoid the binding.
        if not any(
            _may_match_path(glob, candidate)
            for glob in expand_namespace(binding.vault_paths, namespace)
            for candidate in (path, credential.vault.api_path)
        ):
            continue
        hosts = expand_namespace(binding.hosts, namespace)
        cleartext_hosts = HostSet(host.removeprefix("http://") for host in hosts if host.startswith("http://"))
        all_hosts = HostSet(host.removeprefix("http://") for host in hosts)
        for recipient in dict.fromkeys(_list_recipients(credential, spec)):
            permitted = cleartext_hosts if recipient.lower().startswith("http://") else all_hosts
            if not permitted.includes(parse_any_port_pattern(recipient)):
                yield (
                    f'"{credential.name}" would go to {recipient}, and {ceiling} permits {path} only for '
                    f"{', '.join(hosts[:5]) or 'no host'}; remove that host or the credential"
                )


def _may_match_path(glob: str, path: str) -> bool:
    """Whether `glob` matches `path` for any principal."""
    pattern = re.compile(translate_glob(f"/{glob}"), re.IGNORECASE)
    if PRINCIPAL_SEGMENT not in path:
        return pattern.fullmatch(f"/{path}") is not None
    if path.count(PRINCIPAL_SEGMENT) > 1:
        literal_prefixes = glob.partition("*")[0].lower(), path.partition(PRINCIPAL_SEGMENT)[0].lower()
        return max(literal_prefixes, key=len).startswith(min(literal_prefixes, key=len))
    principals = glob.replace("*", "x").split("/")
    return any(pattern.fullmatch(f"/{path.replace(PRINCIPAL_SEGMENT, principal)}") for principal in principals)


def _list_recipients(credential: Credential, spec: Spec) -> Iterator[str]:
    """Yield each host that is sent the secret, or a token that it obtained."""
    if endpoint := credential.settings.get_token_endpoint():
        scheme = "http://" if endpoint.url.startswith("http://") else ""
        yield scheme + _get_url_host(endpoint.url)
    for rule in get_permitting_rules(spec):
        is_used = credential.name in rule.get_credential_names()
        if is_used:
            yield from rule.hosts
        if is_used and isinstance(rule, HttpRule) and rule.issued_tokens:
            yield from rule.issued_tokens.hosts
        # The team states the target's host key, so a jump host of its choice could pose as the target.
        if isinstance(rule, SshRule) and rule.jump and (is_used or rule.jump.credential == credential.name):
            yield rule.jump.host
