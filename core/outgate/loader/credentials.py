"""Validates a policy's credentials: the Vault source, the injection, and the rules that use each."""

import re

from outgate.model.base import Effect, parse_duration
from outgate.model.credential_kinds.base import (
    CredentialKind,
    FieldErrors,
    validate_header_name,
    validate_parameter_name,
)
from outgate.model.credentials import NO_VAULT, Credential, Injection, VaultLogin
from outgate.model.http import HttpRule, IssuedTokens
from outgate.model.spec import Spec
from outgate.model.user_credentials import PRINCIPAL_SEGMENT, has_principal_path
from outgate.policy.findings import FindingCollector
from outgate.policy.hosts import parse_address, parse_destination, parse_host_pattern
from outgate.protocols.registry import PROTOCOLS, get_rule_specs
from outgate.trust_config import get_replaced_variables

MAX_CREDENTIALS = 256
"""Limit: Credentials in a policy. Beyond it, the policy is invalid."""
MAX_VAULT_PATH_LENGTH = 1024
"""Limit: Characters in a Vault path. Beyond it, the policy is invalid."""
MAX_VAULT_SEGMENT_LENGTH = 255
"""Limit: Characters in one segment of a Vault path. Beyond it, the policy is invalid."""
MAX_REFRESH_SECONDS = 120
"""Limit: The interval `vault.refresh`. Beyond it, the policy is invalid."""

# Excludes characters that are special in a URL, in a Vault policy's globs and templates, or in a shell.
_SEGMENT = re.compile(rf"(?!\.+\Z)[\w.@:=,~ -]{{1,{MAX_VAULT_SEGMENT_LENGTH}}}")
_URL = re.compile(r"(?P<scheme>https?)://(?P<authority>[^/?#@]+)(/[!\"$-~]{0,2000})?")
_ROLE = re.compile(r"\w([\w.-]{0,126}\w)?", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,254}")
_RESERVED_VARIABLES = {"PATH", "HOME", "JAVA_TOOL_OPTIONS", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"}


def validate_credentials(spec: Spec, report: FindingCollector) -> None:
    if (count := len(spec.credentials)) > MAX_CREDENTIALS:
        report.for_field("credentials").add_error(
            f"there are {count} and the limit is {MAX_CREDENTIALS}; split the policy"
        )
        return
    if spec.vault is not None:
        _validate_login(spec.vault, report.for_field("vault"))
    elif any(credential.uses_vault for credential in spec.credentials):
        report.for_field("vault").add_warning("a pod cannot fetch credentials without a role; add vault: {role: NAME}")

    variables: dict[str, str] = {}
    for index, credential in enumerate(spec.credentials):
        credential_report = report.for_field("credentials", index)
        _validate_source(credential, credential_report.for_field("vault"))
        _validate_injection(credential, credential_report)
        if credential.settings.exchanges_caller_token and not spec.inbound.http:
            credential_report.for_field("inject").add_error(
                f'"{credential.name}" exchanges the token of an inbound request; add inbound.http'
            )
        _validate_variable(credential, variables, credential_report)
    _validate_rule_credentials(spec, report)
    for index, rule in enumerate(spec.http):
        if rule.issued_tokens is not None:
            _validate_issued_tokens(rule, rule.issued_tokens, report.for_field("http", index, "issuedTokens"))


def _validate_issued_tokens(rule: HttpRule, settings: IssuedTokens, report: FindingCollector) -> None:
    from outgate.containment.jsonpath import FieldPath

    report.for_field("hosts").parse_items(settings.hosts, _validate_token_host)
    report.for_field("fields").parse_items(settings.fields, FieldPath)
    if rule.effect is Effect.DENY:
        report.add_error(f'rule "{rule.name}" denies, so issuedTokens has no effect; remove it')
    if rule.upgrade:
        report.add_error(f'rule "{rule.name}" cannot find tokens in WebSocket messages; give upgrade its own rule')


def _validate_token_host(text: str) -> None:
    host = parse_host_pattern(text, "https")
    if host.host == "*" or (host.network and host.network.prefixlen == 0):
        raise ValueError(f'"{text}" would let the agent send a token to any host; list the hosts that may have it')


def _validate_vault_path(path: str | None, report: FindingCollector) -> None:
    if path is not None and not (len(path) <= MAX_VAULT_PATH_LENGTH and all(map(_SEGMENT.fullmatch, path.split("/")))):
        report.add_error(
            f"{path[:100]!r} is not a plain Vault path; write names joined by single slashes, as in team/agents, "
            "with none at either end and no dot segment or wildcard"
        )


def _validate_role(role: str, report: FindingCollector) -> None:
    if not _ROLE.fullmatch(role):
        report.add_error(
            f"{role[:100]!r} is not a Vault role's name; use letters, digits, dots, dashes and underscores"
        )


def _validate_login(login: VaultLogin, report: FindingCollector) -> None:
    _validate_role(login.role, report.for_field("role"))
    _validate_vault_path(login.auth_mount, report.for_field("authMount"))
    _validate_vault_path(login.namespace, report.for_field("namespace"))
    if login.auth_mount.startswith("auth/"):
        report.for_field("authMount").add_error(f'"{login.auth_mount}" is below auth/ already; remove that prefix')
    if not 1 <= parse_duration(login.refresh) <= MAX_REFRESH_SECONDS:
        report.for_field("refresh").add_error(f'"{login.refresh}" is out of range; use 1s to 2m')


def _validate_source(credential: Credential, report: FindingCollector) -> None:
    source = credential.vault
    if source == NO_VAULT or not credential.uses_vault:
        if credential.uses_vault:
            report.add_error('"vault" is required; add it')
        elif source != NO_VAULT:
            report.add_error(f'"{credential.name}" is the pod\'s own token, which is not in Vault; remove vault')
        return
    for field in ("mount", "namespace"):
        _validate_vault_path(getattr(source, field), report.for_field(field))
    segments = ("principal" if segment == PRINCIPAL_SEGMENT else segment for segment in (source.path or "").split("/"))
    _validate_vault_path(source.path and "/".join(segments), report.for_field("path"))
    is_static = source.dynamic is None and credential.settings.get_rotating_key() is None
    if has_principal_path(credential) and not (is_static and credential.settings.protocol == "http"):
        report.for_field("path").add_error(f"{PRINCIPAL_SEGMENT} works only for a static KV secret that HTTP rules use")
    if source.mount.partition("/")[0] in ("sys", "auth", "cubbyhole"):
        report.for_field("mount").add_error(
            f'"{source.mount}" belongs to Vault itself; name a secrets engine, such as kv'
        )
    if source.kv_version != 2 and (source.dynamic is not None or source.sign_role is not None):
        report.for_field("kvVersion").add_error(f'"{credential.name}" does not come from a KV engine; remove kvVersion')
    if credential.settings.get_rotating_key() is not None and (source.kv_version != 2 or source.dynamic is not None):
        report.add_error(f'"{credential.name}" is written back with check-and-set; keep it in a KV 2 engine')
    if source.sign_role is not None:
        _validate_role(source.sign_role, report.for_field("signRole"))
        for field in ("path", "key", "dynamic"):
            if getattr(source, field) is not None:
                report.for_field(field).add_error(
                    f'"{credential.name}" is signed by signRole and not read; remove {field}'
                )
        return
    if source.path is None:
        report.for_field("path").add_error(
            f'"{credential.name}" names no secret; add its path below the mount, or signRole'
        )
    if not credential.key:
        report.for_field("key").add_error(
            f'"{credential.name}" does not say which field holds the value; add key: FIELD'
        )


def _validate_variable(
    credential: Credential, placeholders_by_variable: dict[str, str], report: FindingCollector
) -> None:
    name, placeholder = credential.env, credential.placeholder
    if not re.fullmatch(r"[ -~]{1,4096}", placeholder) or "$(" in placeholder:
        report.for_field("placeholder").add_error(
            "use 1 to 4096 printable ASCII characters, and no $(, which Kubernetes expands"
        )
    if name is None:
        if placeholder != Credential(credential.name, credential.vault).placeholder:
            report.for_field("placeholder").add_error(f'"{credential.name}" has no variable to hold it; add env: NAME')
    elif not _VARIABLE.fullmatch(name):
        report.for_field("env").add_error(f"{name[:100]!r} is not a variable's name; write one such as API_KEY")
    elif (
        name.upper() in _RESERVED_VARIABLES or name.startswith("OUTGATE_") or name in get_replaced_variables(Spec(), "")
    ):
        report.for_field("env").add_error(f'"{name}" is a reserved variable; name the variable that the SDK reads')
    elif placeholders_by_variable.setdefault(name, placeholder) != placeholder:
        report.for_field("env").add_error(f'"{name}" already holds another placeholder; give both the same one')


def _validate_rule_credentials(spec: Spec, report: FindingCollector) -> None:
    credentials = {credential.name: credential for credential in spec.credentials}
    for name, protocol in PROTOCOLS.items():
        for index, rule in enumerate(get_rule_specs(spec, name)):
            rule_report = report.for_field(name, index, "credential")
            names_by_location: dict[str, str] = {}
            for credential in filter(None, map(credentials.get, rule.get_credential_names())):
                protocol.validate_credential(credential, rule, rule_report)
                if (location := credential.settings.get_location()) in names_by_location:
                    rule_report.add_error(
                        f'"{names_by_location[location]}" and "{credential.name}" both go in {location}; remove one'
                    )
                names_by_location[location] = credential.name


def _validate_injection(credential: Credential, report: FindingCollector) -> None:
    inject, replaces = credential.inject, credential.replaces
    for index, name in enumerate(replaces.headers):
        _report_errors(validate_header_name(name, "replaces", "headers", index), report)
    for index, name in enumerate(replaces.query):
        _report_errors(validate_parameter_name(name, "replaces", "query", index), report)
    if credential.settings.protocol != "http" and (replaces.headers or replaces.query):
        report.for_field("replaces").add_error(
            f'"{credential.name}" is for SSH, which has no headers or query; remove replaces'
        )
    if inject is None:
        return
    report = report.for_field("inject")
    if credential.vault.sign_role is not None:
        report.add_error(f'"{credential.name}" is an SSH certificate, which needs no inject; remove inject or signRole')
    if len(inject.selected_kinds) != 1:
        report.add_error(f'"{credential.name}" must set exactly one of {", ".join(Injection.__struct_encode_fields__)}')
    for name, field in zip(Injection.__struct_fields__, Injection.__struct_encode_fields__, strict=True):
        kind: CredentialKind | None = getattr(inject, name)
        if kind is not None:
            if endpoint := kind.get_token_endpoint():
                _validate_token_url(endpoint.url, report.for_field(field, endpoint.field))
            _report_errors(kind.validate_settings(), report.for_field(field))


def _report_errors(errors: FieldErrors, report: FindingCollector) -> None:
    for path, message in errors:
        report.for_field(*path).add_error(message)


def _validate_token_url(url: str, report: FindingCollector) -> None:
    match = _URL.fullmatch(url)
    if not match:
        report.add_error("this is not a plain URL; write one such as https://id.example.com/token, with no user or #")
        return
    try:
        host = parse_destination("https", match["authority"]).host
    except ValueError as error:
        report.add_error(str(error))
        return
    address = parse_address(host)
    if match["scheme"] == "http" and not (address.is_loopback if address else host == "localhost"):
        report.add_error(f'"{url}" would carry the secret in the clear; use https')
