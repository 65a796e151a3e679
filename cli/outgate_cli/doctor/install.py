"""Checks of an installation: its workloads, admission, certificates, channels and policies."""

from collections.abc import Iterator
from functools import partial

from outgate.checks import Check, create_failed_check, create_ok_check, create_warning_check
from outgate.model.spec import GROUP
from outgate.pod import POLICY_LABEL
from outgate_cli.doctor.api import DoctorClient, Json, describe_pod_failure, is_running, run_checks
from outgate_cli.doctor.certificates import check_certificates
from outgate_cli.doctor.platforms import check_cilium, check_confinement
from outgate_cli.doctor.policies import check_policies

ADMISSION_API = "/apis/admissionregistration.k8s.io/v1"
_RESTORE_HINT = "Run `helm upgrade` with the same values, which restores it."
# This one only labels the pods of a policy in audit mode, so it fails open by design.
_AUDIT_WEBHOOK = "accounts.outgate.dev"
_ADMISSION_POLICIES = ("outgate-accounts", "outgate-audiences", "outgate-binding", "outgate-exec")


def check_install(api: DoctorClient, namespace: str) -> Iterator[Check]:
    if api.request_json("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/outgate-operator")[0] == 404:
        yield create_failed_check(
            "install", f"Outgate is not in {namespace}.", "Install the chart, or pass --review-namespace."
        )
        return
    for name, checks in {
        "workloads": _check_workloads,
        "webhooks": _check_webhooks,
        "admission rules": _check_admission_policies,
        "admission": _check_admission,
        "review's own checks": _check_review_container,
        "policies": check_policies,
        "confinement": check_confinement,
        "Cilium": check_cilium,
    }.items():
        yield from run_checks(name, partial(checks, api, namespace))


def _list_pods(api: DoctorClient, namespace: str, name: str) -> list[Json]:
    pods = api.list_items(f"/api/v1/namespaces/{namespace}/pods?labelSelector=app.kubernetes.io/name%3D{name}")
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def _check_workloads(api: DoctorClient, namespace: str) -> Iterator[Check]:
    counts = {}
    for name in ("outgate-operator", "outgate-review"):
        workload = api.get_or_none(f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}") or {
            "spec": {},
            "status": {},
        }
        counts[name] = namespace, workload["status"].get("readyReplicas", 0), workload["spec"].get("replicas", 0)
    for workload in api.list_items("/apis/apps/v1/daemonsets?labelSelector=app.kubernetes.io/name%3Doutgate-node"):
        metadata, status = workload["metadata"], workload["status"]
        counts[metadata["name"]] = metadata["namespace"], status["numberReady"], status["desiredNumberScheduled"]
    for name, (workload_namespace, ready, desired) in counts.items():
        detail = f"{ready} of {desired} pods are ready."
        if ready >= desired > 0:
            yield create_ok_check(name, detail)
            continue
        causes = dict.fromkeys(describe_pod_failure(pod) for pod in _list_pods(api, workload_namespace, name))
        fix = (
            f"See `kubectl -n {workload_namespace} describe pods -l app.kubernetes.io/name={name}`."
            if desired
            else _RESTORE_HINT
        )
        yield (create_warning_check if ready else create_failed_check)(
            name, " ".join([detail, *causes.keys() - {"Running"}]), fix
        )


def _check_webhooks(api: DoctorClient, namespace: str) -> Iterator[Check]:
    hooks = []
    for kind in ("mutating", "validating"):
        name, configuration = f"{kind} webhook", api.get_or_none(f"{ADMISSION_API}/{kind}webhookconfigurations/outgate")
        configured_hooks = (configuration or {}).get("webhooks", [])
        hooks += configured_hooks
        if not configured_hooks:
            yield create_failed_check(name, "Its configuration is missing.", _RESTORE_HINT)
        elif fail_open := [
            hook["name"]
            for hook in configured_hooks
            if hook["failurePolicy"] != "Fail" and hook["name"] != _AUDIT_WEBHOOK
        ]:
            yield create_failed_check(
                name, f"{', '.join(fail_open)} would admit anything while the operator is down.", _RESTORE_HINT
            )
        else:
            yield create_ok_check(name, "It fails closed.")
    bundles = {hook["clientConfig"].get("caBundle", "") for hook in hooks}
    yield from run_checks("certificates", partial(check_certificates, api, namespace, bundles))


def _check_admission_policies(api: DoctorClient, _: str) -> Iterator[Check]:
    defined = {
        resource["metadata"]["name"] for resource in api.list_items(f"{ADMISSION_API}/validatingadmissionpolicies")
    }
    bindings = [resource["spec"] for resource in api.list_items(f"{ADMISSION_API}/validatingadmissionpolicybindings")]
    enforced = defined & {resource["policyName"] for resource in bindings if "Deny" in resource["validationActions"]}
    if missing := [name for name in _ADMISSION_POLICIES if name not in enforced]:
        yield create_failed_check(
            "admission rules", f"The API server does not enforce {', '.join(missing)}.", _RESTORE_HINT
        )
    else:
        yield create_ok_check("admission rules", "The API server enforces them.")


def _check_admission(api: DoctorClient, namespace: str) -> Iterator[Check]:
    """Dry-run a pod whose policy does not exist. Only a denial from Outgate proves that admission works."""
    metadata = {"generateName": "doctor-", "labels": {POLICY_LABEL: "outgate-doctor-has-no-policy"}}
    pod = {"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "none"}]}}
    status, response = api.request_json("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)
    message = response.get("message", "")
    if f'{GROUP}" denied the request' in message:
        yield create_ok_check("admission", "The API server calls the operator, and trusts it.")
    elif "cannot create resource" in message:
        yield create_warning_check("admission", f"Not checked. {message}", "Run this as a cluster admin.")
    elif "failed calling webhook" in message:
        fix = "Have the operator ready, and let the API server reach its port 9443."
        yield create_failed_check("admission", f"New agent pods are refused. {message}", fix)
    else:
        detail = (
            "A pod with a missing policy was admitted." if status < 300 else f"The webhook was not called. {message}"
        )
        yield create_failed_check("admission", detail, _RESTORE_HINT)


def _check_review_container(api: DoctorClient, namespace: str) -> Iterator[Check]:
    if running := [pod for pod in _list_pods(api, namespace, "outgate-review") if is_running(pod, "review")]:
        yield from api.check_in_container(running[0], "review", "review")
    else:
        yield create_warning_check(
            "channels", "Not checked, since review is not running.", "Fix that, and run this again."
        )
