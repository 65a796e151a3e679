"""Generates the least-privilege Vault policy and role for a policy's sidecars, and the commands that create them."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from outgate.model.credentials import Credential, VaultLogin
from outgate.model.spec import Spec
from outgate.model.user_credentials import PRINCIPAL_SEGMENT
from outgate.pod import VAULT_AUDIENCE

# A token is renewed with two thirds of its TTL remaining, so it outlasts the cached secrets in a Vault outage.
TOKEN_TTL = "15m"
TOKEN_MAX_TTL = "4h"

# Roles of one name on different auth mounts share a Vault policy, so that records its owner too.
_OWNER_COMMENT = "# Kubernetes namespace: "
_OWNERSHIP_FUNCTIONS = """\
read_field() {
  if value=$(vault read "$@" 2>&1); then printf '%s\\n' "$value"; return; fi
  case $value in *"No value found"*) ;; *) printf '%s\\n' "$value" >&2; return 1 ;; esac
}
check_owner() {
  if [ -z "$2" ] || [ "$2" = "$namespace" ] || [ "$2" = "[$namespace]" ]; then return; fi
  echo "outgate: $1 belongs to the Kubernetes namespace $2, so nothing was changed." >&2
  echo "Give vault.role a name of its own, such as $namespace.$role." >&2
  exit 1
}
"""


@dataclass
class _PathRule:
    capabilities: set[str] = field(default_factory=set)
    # An empty set permits any value.
    parameters: dict[str, set[str]] = field(default_factory=dict)

    def add_capability(self, capability: str, parameters: Mapping[str, Iterable[str]] | None = None) -> None:
        self.capabilities.add(capability)
        for name, values in (parameters or {}).items():
            self.parameters.setdefault(name, set()).update(values)

    def format_hcl(self, path: str) -> str:
        lines = [f"path {_quote_hcl(path)} {{", f"  capabilities = {_quote_hcl(sorted(self.capabilities))}"]
        if self.parameters:
            parameter_lines = [
                f"    {_quote_hcl(name)} = {_quote_hcl(sorted(values))}" for name, values in self.parameters.items()
            ]
            lines += ["  allowed_parameters = {", *parameter_lines, "  }"]
        return "\n".join([*lines, "}\n"])


def _quote_hcl(value: object) -> str:
    # Escape braces: `${` is interpolation in HCL, and `{{` is a template in Vault.
    return json.dumps(value).replace("{", "\\u007b")


@dataclass(frozen=True)
class VaultAccess:
    """`policies` maps each Vault namespace to HCL, the login's first. The root namespace is the empty string.

    `namespace` is the Kubernetes namespace that the role is bound to.
    """

    name: str
    login: VaultLogin
    policies: Mapping[str, str]
    role: Mapping[str, object]
    namespace: str

    @property
    def role_path(self) -> str:
        return f"auth/{self.login.auth_mount}/role/{self.login.role}"

    def format_script(self, auth_setup: str = "") -> str:
        """`auth_setup` has commands that run first."""
        login_namespace = self.login.namespace or ""
        steps = [
            "#!/bin/sh\n# This replaces the role and the Vault policy of these names, if no other namespace has them."
            "\nset -eu\n",
            *filter(None, [auth_setup]),
            self._format_ownership_checks(),
        ]
        for namespace, hcl in self.policies.items():
            note = (
                ""
                if namespace == login_namespace
                else "# Give this policy to an identity group that holds the sidecars.\n"
            )
            steps.append(
                note + _format_command("policy write", namespace, self.name, f"{_OWNER_COMMENT}{self.namespace}\n{hcl}")
            )
        steps.append(_format_command("write", login_namespace, self.role_path, json.dumps(self.role, indent=2) + "\n"))
        return "\n".join(steps)

    def _format_ownership_checks(self) -> str:
        def format_read(vault_namespace: str, field: str, path: str) -> str:
            options = [f"-namespace={vault_namespace}"] if vault_namespace else []
            return f"text=$(read_field {shlex.join([*options, f'-field={field}', path])})"

        lines = [
            f"namespace={shlex.quote(self.namespace)} role={shlex.quote(self.login.role)}",
            format_read(self.login.namespace or "", "bound_service_account_namespaces", self.role_path),
            'check_owner "the Vault role $role" "$text"',
        ]
        for vault_namespace in self.policies:
            lines += [
                format_read(vault_namespace, "policy", f"sys/policies/acl/{self.name}"),
                f"""check_owner 'the Vault policy {self.name}' "$(echo "$text" | sed -n '1s/^{_OWNER_COMMENT}//p')\"""",
            ]
        return _OWNERSHIP_FUNCTIONS + "\n".join(lines) + "\n"


def _format_command(verb: str, namespace: str, subject: str, text: str) -> str:
    arguments = [f"-namespace={namespace}"] if namespace else []
    return f"vault {verb} {shlex.join([*arguments, subject, '-'])} <<'END'\n{text}END\n"


def compute_minimal_access(spec: Spec, namespace: str) -> VaultAccess:
    """Return the access that `spec` needs. `namespace` is the policy's Kubernetes namespace. Raise `ValueError`."""
    login = spec.vault
    if login is None:
        raise ValueError("vault: the policy names no role to log in as; add vault: {role: NAME}")
    if not spec.service_accounts:
        raise ValueError(
            "serviceAccounts: the role must be bound to a service account; add the agent's service account"
        )
    for name in (namespace, *spec.service_accounts):
        if "*" in name or "," in name:
            raise ValueError(f'"{name}" would bind the role to more than it names; write the name in full')

    login_namespace = login.namespace or ""
    path_rules: dict[str, dict[str, _PathRule]] = defaultdict(lambda: defaultdict(_PathRule))
    for verb, capability in (("lookup", "read"), ("renew", "update"), ("revoke", "update")):
        path_rules[login_namespace][f"auth/token/{verb}-self"].add_capability(capability)
    for credential in (credential for credential in spec.credentials if credential.uses_vault):
        vault_namespace, login_prefix = credential.vault.namespace or login_namespace, f"{login_namespace}/".lstrip("/")
        # A Vault policy applies only to its own namespace and that namespace's descendants.
        if vault_namespace and f"{vault_namespace}/".startswith(login_prefix):
            _add_credential_rules(
                credential, spec, path_rules[login_namespace], f"{vault_namespace}/".removeprefix(login_prefix)
            )
        else:
            _add_credential_rules(credential, spec, path_rules[vault_namespace], "")

    name = f"outgate-{login.role}".lower()
    policies = {
        vault_namespace: "".join(path_rule.format_hcl(path) for path, path_rule in paths.items())
        for vault_namespace, paths in path_rules.items()
    }
    role = {
        "bound_service_account_names": list(spec.service_accounts),
        "bound_service_account_namespaces": [namespace],
        "audience": VAULT_AUDIENCE,
        "token_policies": [name],
        "token_no_default_policy": True,
        "token_type": "service",
        "token_ttl": TOKEN_TTL,
        "token_max_ttl": TOKEN_MAX_TTL,
    }
    return VaultAccess(name, login, policies, role, namespace)


def _add_credential_rules(credential: Credential, spec: Spec, path_rules: dict[str, _PathRule], prefix: str) -> None:
    source = credential.vault
    path = prefix + source.api_path.replace(PRINCIPAL_SEGMENT, "+")
    if source.sign_role is not None:
        principals = [",".join(sorted(rule.users)) for rule in spec.ssh if rule.credential == credential.name]
        principals += [rule.jump.user for rule in spec.ssh if rule.jump and rule.jump.credential == credential.name]
        if principals:
            unconstrained = dict.fromkeys(("public_key", "key_id", "ttl", "extensions"), ())
            path_rules[path].add_capability(
                "update", {"cert_type": ["user"], "valid_principals": principals, **unconstrained}
            )
    elif source.dynamic and source.dynamic.parameters:
        path_rules[path].add_capability("update", {name: [value] for name, value in source.dynamic.parameters.items()})
    else:
        path_rules[path].add_capability("read")
    if credential.settings.get_rotating_key() is not None:
        path_rules[path].add_capability("update")
    if source.dynamic:
        path_rules[f"{prefix}sys/leases/lookup"].add_capability("update", {"lease_id": [f"{source.api_path}/*"]})
        # `allowed_parameters` excludes lease_id, which would override the id in the path.
        for verb, parameter in (("renew", "increment"), ("revoke", "sync")):
            path_rules[f"{prefix}sys/leases/{verb}/{source.api_path}/*"].add_capability("update", {parameter: ()})
