"""Idempotent mutations of the agent containers: security context, environment and trust mounts."""

from outgate.model.spec import Spec
from outgate.trust_config import FILES_BY_MOUNT_PATH, KNOWN_HOSTS_FILE, get_extended_variables, get_replaced_variables
from outgate_operator.pods.pod_spec import (
    TRUST_DIR,
    TRUST_VOLUME,
    Json,
    get_list,
    get_object,
    get_run_as_id,
)

_DROPPED_CAPABILITIES = ("NET_RAW", "SETGID", "SETUID")
# A value from a ConfigMap or Secret cannot be appended to. The same programs also read these fallback variables.
_FALLBACK_VARIABLES = {"JAVA_TOOL_OPTIONS": "_JAVA_OPTIONS"}


def harden_container(spec: Json, container: Json) -> None:
    """Prevent `container` from assuming the sidecar's uid and gid, and from opening raw sockets."""
    context = container["securityContext"] = get_object(container, "securityContext")
    context["allowPrivilegeEscalation"] = False
    capabilities = context["capabilities"] = get_object(context, "capabilities")
    dropped = get_list(capabilities, "drop")
    if "ALL" not in dropped:
        capabilities["drop"] = dropped + [name for name in _DROPPED_CAPABILITIES if name not in dropped]
    # Otherwise the image could be republished with the sidecar's uid and gid as its USER, once those are known.
    if get_run_as_id(spec, container, "runAsUser") is None and get_run_as_id(spec, container, "runAsGroup") is None:
        context["runAsGroup"] = 0


def configure_clients(container: Json, policy: Spec, *, debug: bool = False) -> None:
    """Configure `container` to trust the sidecar's CA and SSH host key, and set `policy`'s placeholder variables."""
    injected_values = get_replaced_variables(policy, TRUST_DIR)
    # Injected variables come first, so that the container's variables can reference them. The kubelet unescapes $$ to
    # $.
    variables = [{"name": name, "value": value.replace("$", "$$")} for name, value in injected_values.items()]
    container["env"] = variables + [
        item for item in get_list(container, "env") if item.get("name") not in injected_values
    ]
    for name, suffix in get_extended_variables(TRUST_DIR).items():
        _append_to_variable(container, name, suffix)

    mounts = [{"name": TRUST_VOLUME, "mountPath": TRUST_DIR, "readOnly": True}]
    # Kubernetes forbids subPath in an ephemeral container.
    if not debug:
        mounts += [
            {**mounts[0], "mountPath": path, "subPath": name}
            for path, name in FILES_BY_MOUNT_PATH.items()
            if name != KNOWN_HOSTS_FILE or not _relays_all_ssh(policy)
        ]
    other_mounts = [item for item in get_list(container, "volumeMounts") if item not in mounts]
    # A mount point cannot be created inside the container's own volume, which may be read-only.
    own_prefixes = tuple(item.get("mountPath", "").rstrip("/") + "/" for item in other_mounts)
    mounts[1:] = [item for item in mounts[1:] if not f"{item['mountPath']}/".startswith(own_prefixes)]
    container["volumeMounts"] = other_mounts + mounts


def _relays_all_ssh(policy: Spec) -> bool:
    """Whether SSH clients meet only real servers, whose keys would conflict with the sidecar's in `known_hosts`."""
    return not policy.ssh and (
        policy.mode == "audit" or any(host.endswith(":22") for rule in policy.tcp for host in rule.hosts)
    )


def _append_to_variable(container: Json, name: str, suffix: str) -> None:
    variable = next((item for item in reversed(container["env"]) if item.get("name") == name), None)
    is_indirect = variable.get("valueFrom") if variable else container.get("envFrom")
    if is_indirect and name in _FALLBACK_VARIABLES:
        _append_to_variable(container, _FALLBACK_VARIABLES[name], suffix)
    elif variable is None:
        container["env"].append({"name": name, "value": suffix})
    elif not variable.get("valueFrom") and suffix not in (value := variable.get("value") or ""):
        variable["value"] = f"{value} {suffix}".lstrip()
