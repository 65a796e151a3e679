"""Checks of one agent pod."""

from collections.abc import Iterator
from functools import partial

from outgate.checks import Check, create_failed_check, create_ok_check, create_warning_check
from outgate.pod import POLICY_LABEL
from outgate_cli.doctor.api import DoctorClient, Json, describe_pod_failure, is_running, run_checks
from outgate_cli.doctor.policies import POLICY_API, find_policy_problems, read_channels
from outgate_operator.pods.pod_spec import SIDECAR_CONTAINER, get_init_container


def check_pod(api: DoctorClient, system_namespace: str, namespace: str, name: str) -> Iterator[Check]:
    status, pod = api.request_json("GET", f"/api/v1/namespaces/{namespace}/pods/{name}")
    if status != 200:
        yield create_failed_check(
            "pod", pod.get("message", ""), f"`kubectl -n {namespace} get pods,events` shows any refusal."
        )
        return
    policy = pod["metadata"].get("labels", {}).get(POLICY_LABEL)
    if not (policy and get_init_container(pod["spec"], SIDECAR_CONTAINER)):
        fix = f"Give its template, or its namespace, the label {POLICY_LABEL}, and replace the pod."
        yield create_failed_check("pod", "It has no sidecar, so nothing confines it.", fix)
        return
    yield from run_checks("policy", partial(_check_policy, api, system_namespace, namespace, policy))
    if is_running(pod, SIDECAR_CONTAINER):
        yield _check_sidecar(pod)
        yield from run_checks(
            "the sidecar's own checks", partial(api.check_in_container, pod, SIDECAR_CONTAINER, "sidecar")
        )
    else:
        fix = f"`kubectl -n {namespace} describe pod {name}` has the whole message."
        yield create_failed_check("sidecar", f"It is not running. {describe_pod_failure(pod)}", fix)


def _check_policy(api: DoctorClient, system_namespace: str, namespace: str, name: str) -> list[Check]:
    check_name = f"policy {namespace}/{name}"
    if policy := api.get_or_none(f"{POLICY_API}/namespaces/{namespace}/agentpolicies/{name}"):
        return list(find_policy_problems(policy, read_channels(api, system_namespace))) or [
            create_ok_check(check_name, "Ready.")
        ]
    return [create_failed_check(check_name, "It does not exist, so the pod is denied everything.", "Apply it again.")]


def _check_sidecar(pod: Json) -> Check:
    [status] = (
        container for container in pod["status"]["initContainerStatuses"] if container["name"] == SIDECAR_CONTAINER
    )
    if not status.get("started"):
        return create_failed_check(
            "sidecar", "It is not ready, so the agent waits.", "The checks of its links say why."
        )
    if terminated := status.get("lastState", {}).get("terminated"):
        detail = f"It has restarted {status['restartCount']} times, last for {terminated.get('reason')}."
        return create_warning_check(
            "sidecar", detail, "Read `kubectl logs --previous`. For OOMKilled, raise sidecar.resources."
        )
    return create_ok_check("sidecar", "Running.")
