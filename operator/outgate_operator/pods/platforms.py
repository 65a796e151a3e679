"""What particular platforms require or cannot do. Without this a pod would hang, or be refused without a cure."""

import re
from collections.abc import Iterator, Mapping

from outgate_operator.config import InstallConfig
from outgate_operator.pods.pod_spec import SIDECAR_IDS, AdmissionError, Json, get_object

_POD_SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
_UID_RANGE_ANNOTATION = "openshift.io/sa.scc.uid-range"
_FARGATE_LABEL = "eks.amazonaws.com/fargate-profile"


def find_platform_errors(pod: Json, install: InstallConfig) -> Iterator[str]:
    runtime = pod["spec"].get("runtimeClassName") or ""
    if re.search("gvisor|runsc", runtime):
        yield f'runtimeClassName: "{runtime}" is gVisor, which cannot enforce the capture rules; remove it'
    if "kata" in runtime and install.capture == "node":
        yield f'runtimeClassName: the node agent cannot reach a pod in "{runtime}"; install with capture: init'
    if _FARGATE_LABEL in pod["metadata"]["labels"] or pod["spec"].get("schedulerName") == "fargate-scheduler":
        yield "Fargate permits neither NET_ADMIN nor a DaemonSet, so traffic cannot be captured; use an EC2 node group"


def find_pod_warnings(pod: Json, install: InstallConfig) -> Iterator[str]:
    if install.capture == "init" and "openshift.io/scc" in get_object(pod, "metadata", "annotations"):
        yield "OpenShift's restricted SCCs refuse the root user and NET_ADMIN of capture; install with capture: node"
    if any(name.startswith("autopilot.gke.io/") for name in get_object(pod, "metadata", "annotations")):
        yield (
            "GKE Autopilot refuses capture's NET_ADMIN unless the cluster has --workload-policies=allow-net-admin, "
            "and never permits capture: node"
        )


def find_namespace_warnings(labels: Mapping[str, str], install: InstallConfig) -> Iterator[str]:
    """These are not errors, because the API server can exempt a namespace or a user from Pod Security."""
    if install.capture == "init" and (level := labels.get(_POD_SECURITY_LABEL)) in ("baseline", "restricted"):
        yield (
            f'this namespace enforces the Pod Security level "{level}", which refuses the NET_ADMIN of capture; '
            f"install Outgate with capture: node, or set the label {_POD_SECURITY_LABEL} to privileged"
        )


def get_sidecar_ids(namespace: Json) -> range:
    """Return the uids that a sidecar may have in `namespace`. OpenShift gives a range's first uid to the agent."""
    text = get_object(namespace, "metadata", "annotations").get(_UID_RANGE_ANNOTATION)
    if text is None:
        return SIDECAR_IDS
    if match := re.fullmatch(r"([0-9]{1,10})([/-])([0-9]{1,10})", text):
        first, second = int(match[1]), int(match[3])
        if sidecar_ids := range(first + 1, min(first + second if match[2] == "/" else second + 1, 2**31)):
            return sidecar_ids
    raise AdmissionError(
        f"the namespace's annotation {_UID_RANGE_ANNOTATION}: {text[:100]!a} is not a range of two or more uids; "
        "write FIRST/COUNT"
    )
