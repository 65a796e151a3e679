"""The agent containers' service account directory, from which clients of the Kubernetes API configure themselves.

The sidecar terminates TLS, so the cluster's own `ca.crt` would fail every request. The directory therefore comes from
the sidecar. Its token is a placeholder, except in audit mode, where it links to the workload's own token.
"""

from outgate.model.spec import Spec
from outgate.trust_config import AUDITED_ACCOUNT_DIR, AUDITED_TOKEN_MOUNT, PLACEHOLDER_ACCOUNT_DIR
from outgate_operator.pods.pod_spec import TRUST_VOLUME, Json, get_agent_containers, get_list

_API_TOKEN_VOLUME_PREFIX = "kube-api-access-"
_SERVICE_ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"


def has_token_credential(policy: Spec) -> bool:
    """Whether the sidecar sends the pod's service account token."""
    return not all(credential.uses_vault for credential in policy.credentials)


def configure_api_access(spec: Json, policy: Spec) -> None:
    """Remove the automounted token, which the API server adds before it calls any webhook. Audit mode moves it."""
    spec["automountServiceAccountToken"] = False
    is_auditing = policy.mode == "audit"
    if not is_auditing and spec.get("volumes"):
        spec["volumes"] = [volume for volume in spec["volumes"] if not _is_api_token(volume)]
    for container in get_agent_containers(spec):
        mounts = get_list(container, "volumeMounts")
        token_mounts = [{**mount, "mountPath": AUDITED_TOKEN_MOUNT} for mount in mounts if _is_api_token(mount)]
        mounts = [mount for mount in mounts if not (_is_api_token(mount) or _is_account_directory(mount))]
        directory = PLACEHOLDER_ACCOUNT_DIR if has_token_credential(policy) else None
        if is_auditing and token_mounts:
            directory = AUDITED_ACCOUNT_DIR
            mounts.append(token_mounts[0])
        if directory and all(mount.get("mountPath", "").rstrip("/") != _SERVICE_ACCOUNT_DIR for mount in mounts):
            mounts.append(
                {"name": TRUST_VOLUME, "mountPath": _SERVICE_ACCOUNT_DIR, "readOnly": True, "subPath": directory}
            )
        container["volumeMounts"] = mounts


def _is_api_token(volume_or_mount: Json) -> bool:
    return str(volume_or_mount.get("name", "")).startswith(_API_TOKEN_VOLUME_PREFIX)


def _is_account_directory(mount: Json) -> bool:
    return mount.get("name") == TRUST_VOLUME and mount.get("mountPath") == _SERVICE_ACCOUNT_DIR
