"""Sidecar injection. It replaces the output of any previous injection, so it is idempotent."""

import copy
import itertools
import json
import secrets
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from outgate.model.spec import Spec
from outgate.pod import ANY_PORT, METRICS_PORT, POLICY_LABEL, TASK_ANNOTATION
from outgate.task import Task
from outgate_operator.config import InstallConfig
from outgate_operator.pods import api_access, hardening, platforms, pod_spec, sidecar_spec, validation
from outgate_operator.pods.pod_spec import AdmissionError, Json, get_agent_containers, get_list, get_object
from outgate_operator.pods.probes import assign_probe_aliases

# The task is passed in an environment variable, which Linux limits to 128 KiB. JSON escaping can expand it sixfold.
MAX_TASK_BYTES = 16 * 1024
"""Limit: A pod's task annotation. Beyond it, the pod is refused."""
# Time for the sidecar to upload its last records and revoke its Vault leases.
SHUTDOWN_SECONDS = 8
_DEFAULT_GRACE_SECONDS = 30
# The identity webhooks of EKS and AKS add variables and a token to every container that these do not list.
_SKIP_CONTAINERS_ANNOTATIONS = {
    "eks.amazonaws.com/skip-containers": ",",
    "azure.workload.identity/skip-containers": ";",
}
_MAX_REPORTED_ERRORS = 10
"""Limit: Errors listed in one admission refusal. The rest are counted."""


class InjectionResult(NamedTuple):
    pod: Json
    warnings: list[str]


def get_policy_name(pod: Json, namespace_default: str | None) -> str | None:
    name: str | None = get_object(pod, "metadata", "labels").get(POLICY_LABEL, namespace_default)
    if name == "":
        raise AdmissionError(f"the label {POLICY_LABEL} is empty; set it to the name of an AgentPolicy")
    return name


def inject_pod(
    original: Json,
    name: str,
    policy: Spec,
    install: InstallConfig,
    ca: str | None,
    sidecar_ids: range = pod_spec.SIDECAR_IDS,
) -> InjectionResult:
    """Return a copy of the pod `original`, bound to the policy `name`. Raise `AdmissionError` if it is not permitted.

    `ca` is the PEM bundle that verifies the operator's and review's certificates. The sidecar's uid and gid are one
    value from `sidecar_ids`.
    """
    pod = copy.deepcopy(original)
    metadata = pod["metadata"] = get_object(pod, "metadata")
    spec = pod["spec"] = get_object(pod, "spec")
    metadata["labels"] = {**get_object(metadata, "labels"), POLICY_LABEL: name}
    sidecar_id = _select_sidecar_id(spec, sidecar_ids)
    containers = get_agent_containers(spec)
    raise_if_errors(
        [
            *_find_binding_errors(pod, name, policy),
            *platforms.find_platform_errors(pod, install),
            *validation.find_pod_errors(spec),
            *(error for item in containers for error in validation.find_container_errors(spec, item, sidecar_id)),
        ]
    )

    api_access.configure_api_access(spec, policy)
    for container in containers:
        hardening.harden_container(spec, container)
        hardening.configure_clients(container, policy)
    _extend_grace_period(spec)
    inbound_ports = tuple(sorted(set(policy.inbound.all_ports)))
    untrusted_by = "an inbound port" if inbound_ports else _find_shared_volume(spec)
    is_auditing = policy.mode == "audit"
    if is_auditing:
        inbound_ports = (ANY_PORT, *inbound_ports)
    settings = sidecar_spec.build_settings(
        name, _parse_task(metadata), install, ca, untrusted_by=untrusted_by, inbound_ports=inbound_ports
    )
    settings = msgspec.structs.replace(settings, grace_seconds=spec["terminationGracePeriodSeconds"])
    spec["initContainers"] = [
        sidecar_spec.build_capture_container(install, sidecar_id, assign_probe_aliases(spec), inbound_ports),
        sidecar_spec.build_sidecar_container(install, sidecar_id, settings),
        *get_agent_containers({"initContainers": spec.get("initContainers")}),
    ]
    for container in spec["initContainers"][:2]:
        container["resources"] = sidecar_spec.build_resources(install, spec)
    _exclude_from_identity_webhooks(metadata)
    # A pod has one such port, so the agent's own choice is kept.
    if install.scrape_annotations and not any(key.startswith("prometheus.io/") for key in metadata["annotations"]):
        metadata["annotations"] |= {"prometheus.io/scrape": "true", "prometheus.io/port": str(METRICS_PORT)}
        # Prometheus's usual pod discovery copies pod labels to targets, and the alerts select by this one.
        metadata["labels"].setdefault("job", pod_spec.SIDECAR_CONTAINER)
    spec["volumes"] = [item for item in get_list(spec, "volumes") if item.get("name") not in pod_spec.VOLUMES]
    spec["volumes"] += sidecar_spec.build_volumes(
        name, with_api_token=api_access.has_token_credential(policy), is_auditing=is_auditing
    )
    for secret in install.image_pull_secrets:
        if {"name": secret} not in get_list(spec, "imagePullSecrets"):
            spec["imagePullSecrets"] = [*get_list(spec, "imagePullSecrets"), {"name": secret}]
    return InjectionResult(
        pod,
        [
            *validation.get_secret_warnings(spec),
            *validation.find_unknown_field_warnings(spec),
            *platforms.find_pod_warnings(pod, install),
        ],
    )


def inject_debug_containers(original: Json, old_pod: Json, policy: Spec) -> Json:
    """Return a copy of `original` with each ephemeral container that `old_pod` lacks validated and hardened.

    A pod without a sidecar is returned unchanged.
    """
    pod = copy.deepcopy(original)
    spec = pod["spec"]
    if sidecar_id := pod_spec.get_sidecar_id(spec):
        existing_names = {existing["name"] for existing in get_list(old_pod["spec"], "ephemeralContainers")}
        for container in get_list(spec, "ephemeralContainers"):
            if container.get("name") not in existing_names:
                raise_if_errors(validation.find_container_errors(spec, container, sidecar_id))
                # The kubelet starts an ephemeral container without waiting for the init containers.
                if get_object(pod_spec.get_capture_status(old_pod), "state", "terminated").get("exitCode") != 0:
                    raise AdmissionError(
                        f"the pod is not captured yet; see kubectl logs --container {pod_spec.CAPTURE_CONTAINER}"
                    )
                hardening.harden_container(spec, container)
                hardening.configure_clients(container, policy, debug=True)
    return pod


def raise_if_errors(errors: Iterable[str]) -> None:
    if messages := list(errors):
        overflow = [f"and {len(messages) - _MAX_REPORTED_ERRORS} more"] if len(messages) > _MAX_REPORTED_ERRORS else []
        raise AdmissionError("\n".join(messages[:_MAX_REPORTED_ERRORS] + overflow))


def _find_binding_errors(pod: Json, name: str, policy: Spec) -> Iterable[str]:
    if (account := pod_spec.get_service_account(pod["spec"])) not in policy.service_accounts:
        yield (
            f'serviceAccountName: "{account}" may not use the policy "{name}"; use one of its serviceAccounts '
            f"({', '.join(policy.service_accounts) or 'it has none'}), or add this one to them"
        )
    if pod["metadata"]["labels"].get("istio.io/dataplane-mode") == "ambient":
        yield "another mesh cannot share the pod's traffic; set the label istio.io/dataplane-mode to none"


def _exclude_from_identity_webhooks(metadata: Json) -> None:
    annotations = metadata["annotations"] = get_object(metadata, "annotations")
    for annotation, separator in _SKIP_CONTAINERS_ANNOTATIONS.items():
        names = [
            *annotations.get(annotation, "").split(separator),
            pod_spec.CAPTURE_CONTAINER,
            pod_spec.SIDECAR_CONTAINER,
        ]
        annotations[annotation] = separator.join(dict.fromkeys(filter(None, names)))


def _extend_grace_period(spec: Json) -> None:
    """Add `SHUTDOWN_SECONDS` once: the kubelet stops the sidecar after the agent, within the same grace period."""
    grace_seconds = spec.get("terminationGracePeriodSeconds")
    grace_seconds = _DEFAULT_GRACE_SECONDS if grace_seconds is None else max(grace_seconds, 0)
    is_extended = bool(pod_spec.get_init_container(spec, pod_spec.SIDECAR_CONTAINER))
    spec["terminationGracePeriodSeconds"] = (
        max(grace_seconds, SHUTDOWN_SECONDS) if is_extended else grace_seconds + SHUTDOWN_SECONDS
    )


def _find_shared_volume(spec: Json) -> str | None:
    """Describe the first volume that another pod may have written, or return None.

    A generic ephemeral volume counts only if its claim can be populated from, or bound to, existing data.
    """
    for volume in get_list(spec, "volumes"):
        claim = get_object(volume, "ephemeral", "volumeClaimTemplate", "spec")
        is_prepopulated = any(map(claim.get, ("dataSource", "dataSourceRef", "volumeName", "selector")))
        if (is_prepopulated or volume.keys() & {"persistentVolumeClaim", "csi"}) and volume.get(
            "name"
        ) not in pod_spec.VOLUMES:
            return f'the persistent volume "{volume.get("name")}"'
    return None


def _select_sidecar_id(spec: Json, sidecar_ids: range) -> int:
    if (injected_id := pod_spec.get_sidecar_id(spec)) and injected_id in sidecar_ids:
        return injected_id
    fields = ("runAsUser", "runAsGroup")
    used_ids = {
        pod_spec.get_run_as_id(spec, container, field) for container in get_agent_containers(spec) for field in fields
    }
    start = secrets.randbelow(len(sidecar_ids))
    for candidate in itertools.chain(sidecar_ids[start:], sidecar_ids[:start]):
        if candidate not in used_ids:
            return candidate
    raise AdmissionError("the pod's containers use every uid of the namespace's range; leave one for the sidecar")


def _parse_task(metadata: Json) -> Task:
    text = get_object(metadata, "annotations").get(TASK_ANNOTATION, "{}").encode()
    if len(text) > MAX_TASK_BYTES:
        raise AdmissionError(f"annotation {TASK_ANNOTATION}: it has {len(text)} bytes; shorten it to {MAX_TASK_BYTES}")
    try:
        task = msgspec.json.decode(text, type=Task)
        json.loads(text, object_pairs_hook=_reject_duplicate_keys)
        return task
    except (msgspec.DecodeError, ValueError) as error:
        fields = ", ".join(Task.__struct_encode_fields__)
        raise AdmissionError(
            f"annotation {TASK_ANNOTATION}: {error}; write a JSON object with any of {fields}"
        ) from None


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> None:
    """msgspec keeps the last of two equal keys, which would discard a restriction without an error."""
    keys: set[str] = set()
    for key, _ in pairs:
        if key in keys:
            raise ValueError(f"{json.dumps(key)} is set twice in one object")
        keys.add(key)
