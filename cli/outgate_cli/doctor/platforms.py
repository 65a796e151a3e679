"""Checks of the cluster around Outgate: pods that admission never saw, and network plugins that affect capture."""

from collections.abc import Iterator
from functools import cache

from outgate.checks import Check, create_failed_check, create_ok_check, create_warning_check
from outgate_cli.doctor.api import DoctorClient
from outgate_cli.doctor.policies import POLICY_API
from outgate_operator.pods.unconfined import RUNNING_SELECTOR, UnconfinedPod, select_policy_pods, summarize_unconfined


def check_confinement(api: DoctorClient, _: str) -> Iterator[Check]:
    """List the pods again, since a policy's status is stale while the operator is down."""

    @cache
    def list_unconfined_pods(namespace: str) -> list[UnconfinedPod]:
        path = f"/api/v1/namespaces/{namespace}/pods?fieldSelector={RUNNING_SELECTOR}"
        return summarize_unconfined(api.list_items(path))

    failures = []
    for policy in api.list_items(f"{POLICY_API}/agentpolicies"):
        namespace, name = policy["metadata"]["namespace"], policy["metadata"]["name"]
        if pods := select_policy_pods(policy, list_unconfined_pods(namespace)):
            detail = f"These pods have no sidecar, so no rule or lock applies to them: {', '.join(pods)}."
            fix = f"Give their template the policy's label, and run `kubectl -n {namespace} delete pod` on each."
            failures.append(create_failed_check(f"pods of policy {namespace}/{name}", detail, fix))
    yield from failures or [create_ok_check("confinement", "Every pod of a policy has the sidecar.")]


def check_cilium(api: DoctorClient, _: str) -> Iterator[Check]:
    """Socket load balancing replaces a Service's address in `connect`, before the capture rules see it."""
    for config_map in api.list_items("/api/v1/configmaps?fieldSelector=metadata.name%3Dcilium-config"):
        settings = config_map.get("data", {})
        is_enabled = not {settings.get("kube-proxy-replacement"), settings.get("bpf-lb-sock")}.isdisjoint(
            ("true", "strict")
        )
        if is_enabled and settings.get("bpf-lb-sock-hostns-only") != "true":
            yield create_warning_check(
                "Cilium",
                "Its socket load balancing shows the sidecar a backend's address in place of a Service's, so a rule "
                "for a Service's IP address does not match. Rules for names work.",
                "Name Services in rules and in clients, or set Cilium's socketLB.hostNamespaceOnly to true.",
            )
        else:
            yield create_ok_check("Cilium", "It does not balance connections inside pods.")
