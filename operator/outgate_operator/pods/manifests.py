"""Offline injection into the objects of a manifest file, for `outgate inject`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from outgate.loader.documents import PolicyDocument
from outgate.pod import POLICY_LABEL
from outgate_operator.config import InstallConfig
from outgate_operator.pods.injection import get_policy_name, inject_pod
from outgate_operator.pods.platforms import get_sidecar_ids
from outgate_operator.pods.pod_spec import AdmissionError, Json, get_object, get_service_account

_TEMPLATED_KINDS = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job")
_POD_PATHS = {
    "Pod": (),
    "PodTemplate": ("template",),
    "Sandbox": ("spec", "podTemplate"),
    "SandboxTemplate": ("spec", "podTemplate"),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    **dict.fromkeys(_TEMPLATED_KINDS, ("spec", "template")),
}


def inject_manifests(
    objects: Sequence[Any], policies: Sequence[PolicyDocument], install: InstallConfig, default_policy: str | None
) -> list[str]:
    """Inject the pods and pod templates in `objects` in place, and return the warnings. Raise `AdmissionError`.

    `default_policy` replaces the policy label of a namespace that is not in `objects`.
    """
    if not all(isinstance(item, dict) and isinstance(item.get("kind"), str) for item in objects):
        raise AdmissionError("a document is not a Kubernetes object; give each an apiVersion, a kind and metadata")
    workloads = [item for item in objects if item["kind"] in _POD_PATHS]
    if not workloads:
        raise AdmissionError(f"the file holds no pod; give one of {', '.join(_POD_PATHS)}")
    warnings = []
    for workload in workloads:
        title = workload["kind"]
        try:
            title += f' "{get_object(workload, "metadata").get("name", "")}"'
            namespaces = {
                get_object(item, "metadata").get("name"): item for item in objects if item["kind"] == "Namespace"
            }
            warnings += [
                f"{title}: {item}" for item in _inject_workload(workload, policies, install, namespaces, default_policy)
            ]
        except AdmissionError as error:
            raise AdmissionError(f"{title} is refused:\n{error}") from None
        except (AttributeError, TypeError) as error:
            # In a cluster, the API server validates field types before admission.
            raise AdmissionError(f"{title} has a field of the wrong type ({error}); see kubectl explain") from None
    return warnings


def _inject_workload(
    workload: Json,
    policies: Sequence[PolicyDocument],
    install: InstallConfig,
    namespaces: Mapping[Any, Json],
    default_policy: str | None,
) -> Iterator[str]:
    pod = get_object(workload, *_POD_PATHS[workload["kind"]])
    if not get_object(pod, "spec").get("containers"):
        raise AdmissionError(
            f"{'.'.join((*_POD_PATHS[workload['kind']], 'spec', 'containers'))} is missing; add a container"
        )
    namespace = get_object(workload, "metadata").get("namespace")
    specs = {item.name: item.policy.spec for item in policies if not namespace or item.namespace in (None, namespace)}
    namespace_object = namespaces.get(namespace, {})
    name = get_policy_name(pod, get_object(namespace_object, "metadata", "labels").get(POLICY_LABEL) or default_policy)
    if name is None:
        account = get_service_account(pod["spec"])
        if bound_policy := next((name for name, spec in specs.items() if account in spec.service_accounts), None):
            raise AdmissionError(
                f'the service account "{account}" belongs to the policy "{bound_policy}", and cannot run a pod without '
                f"the sidecar; give the pod the label {POLICY_LABEL}: {bound_policy}"
            )
        yield f"the pod has no label {POLICY_LABEL}, so it is left as it is"
    elif name not in specs:
        location = f" in the namespace {namespace}" if namespace else ""
        raise AdmissionError(f'{POLICY_LABEL}: there is no AgentPolicy "{name}"{location}; give its file with -f')
    else:
        injected = inject_pod(pod, name, specs[name], install, None, get_sidecar_ids(namespace_object))
        pod.update(injected.pod)
        yield from injected.warnings
