"""Which pods belong to a policy and run without its sidecar, for the operator and `outgate doctor`."""

from collections.abc import Iterable
from typing import NamedTuple

from outgate.pod import POLICY_LABEL
from outgate_operator.pods.pod_spec import SIDECAR_CONTAINER, Json, get_init_container, get_object, get_service_account

RUNNING_SELECTOR = "status.phase!=Succeeded,status.phase!=Failed"


class UnconfinedPod(NamedTuple):
    """`policy` is the value of the policy label, which a pod has without a sidecar if it started before Outgate."""

    name: str
    service_account: str
    policy: str | None


def summarize_unconfined(pods: Iterable[Json]) -> list[UnconfinedPod]:
    unconfined = []
    for pod in pods:
        policy = get_object(pod, "metadata", "labels").get(POLICY_LABEL)
        if not (policy and get_init_container(pod["spec"], SIDECAR_CONTAINER)):
            unconfined.append(UnconfinedPod(pod["metadata"]["name"], get_service_account(pod["spec"]), policy))
    return unconfined


def select_policy_pods(policy: Json, pods: Iterable[UnconfinedPod]) -> list[str]:
    """Return the names of the `pods` that have the label or a service account of `policy`, which may be invalid."""
    accounts = get_object(policy, "spec").get("serviceAccounts")
    accounts = accounts if isinstance(accounts, list) else []
    name = policy["metadata"]["name"]
    return sorted(pod.name for pod in pods if pod.policy == name or pod.service_account in accounts)
