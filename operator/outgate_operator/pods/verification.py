"""Verification of a pod after all mutating webhooks: injecting it again must change no field that confines it.

A pod's author cannot bypass injection, so this guards against other webhooks. During a rolling upgrade the replica that
injected the pod may be of another version, with other chart values, so what only those determine may differ.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from outgate.model.spec import Spec
from outgate.pod import POLICY_LABEL, SETTINGS_VARIABLE, SidecarSettings
from outgate_operator.config import InstallConfig
from outgate_operator.pods import pod_spec
from outgate_operator.pods.injection import inject_debug_containers, inject_pod, raise_if_errors
from outgate_operator.pods.pod_spec import AdmissionError, Json, get_agent_containers, get_list, get_object
from outgate_operator.pods.validation import KNOWN_CONTAINER_FIELDS, KNOWN_SECURITY_CONTEXT_FIELDS

_FIX_HINT = "exempt this pod from the webhook that runs after Outgate's"
# Container fields that other webhooks may change.
_IGNORED_FIELDS = {"resources", "resizePolicy", "imagePullPolicy"}
_COMPARED_FIELDS = sorted(KNOWN_CONTAINER_FIELDS - _IGNORED_FIELDS)
# The settings that come from the pod and its policy. The others come from the replica's configuration.
_POD_SETTINGS = ("policy", "task", "untrusted_by", "inbound_ports", "state_dir", "trust_dir")


def verify_pod(pod: Json, name: str, policy: Spec, install: InstallConfig) -> None:
    """Raises `AdmissionError`."""
    spec = get_object(pod, "spec")
    first_names = [container.get("name") for container in get_list(spec, "initContainers")[:2]]
    if first_names != [pod_spec.CAPTURE_CONTAINER, pod_spec.SIDECAR_CONTAINER] or POLICY_LABEL not in get_object(
        pod, "metadata", "labels"
    ):
        raise AdmissionError(
            f"the pod must keep the label {POLICY_LABEL}, and start "
            f"{pod_spec.CAPTURE_CONTAINER} and {pod_spec.SIDECAR_CONTAINER} "
            f"before any other container; {_FIX_HINT}"
        )
    # The uid may be from the namespace's range. Any is safe that equals the one in the capture rules, and no agent's.
    sidecar_id = pod_spec.get_sidecar_id(spec)
    sidecar_ids = range(sidecar_id, sidecar_id + 1) if sidecar_id else pod_spec.SIDECAR_IDS
    expected = inject_pod(pod, name, policy, install, None, sidecar_ids).pod["spec"]
    raise_if_errors(f"{change} was changed after injection; {_FIX_HINT}" for change in _find_changes(spec, expected))


def verify_debug_containers(pod: Json, old_pod: Json) -> None:
    expected = inject_debug_containers(pod, old_pod, Spec())["spec"]
    raise_if_errors(
        f"{change} was changed after injection; {_FIX_HINT}"
        for change in _find_security_context_changes(pod["spec"], expected)
    )


def _find_changes(spec: Json, expected: Json) -> Iterator[str]:
    for actual, expected_item in zip(spec["initContainers"][:2], expected["initContainers"], strict=False):
        for field in _COMPARED_FIELDS:
            if _normalize_field(actual, field) != _normalize_field(expected_item, field):
                yield f'container "{expected_item["name"]}": {field}'
    volumes = {volume.get("name"): volume for volume in get_list(spec, "volumes")}
    for name, expected_item in {
        **dict.fromkeys(volumes),
        **{volume.get("name"): volume for volume in expected["volumes"]},
    }.items():
        if volumes.get(name) != expected_item:
            yield f'volume "{name}"'
    yield from _find_security_context_changes(spec, expected)


def _find_security_context_changes(spec: Json, expected: Json) -> Iterator[str]:
    for actual, expected_item in zip(get_agent_containers(spec), get_agent_containers(expected), strict=True):
        if actual.get("securityContext") != expected_item.get("securityContext"):
            yield f'container "{actual.get("name")}": securityContext'


def _normalize_field(container: Json, field: str) -> object:
    """Return the part of a field of an injected container on which all replicas and API server versions agree."""
    match field, container.get(field):
        case "image", str(image):
            return re.sub(r"(:[^/:@]+)?(@.+)?$", "", image, count=1)
        case "securityContext", dict(context):
            return {name: context[name] for name in context.keys() & KNOWN_SECURITY_CONTEXT_FIELDS}
        case "env", [{"name": name, "value": text}] if name == SETTINGS_VARIABLE:
            with suppress(msgspec.DecodeError):
                settings = msgspec.json.decode(text, type=SidecarSettings)
                return [getattr(settings, setting) for setting in _POD_SETTINGS]
    return container.get(field)
