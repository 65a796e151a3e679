"""The chart's admission objects on a real API server without nodes, with the operator, kubectl and other webhooks."""

import json
import secrets
import subprocess
import threading
from base64 import b64encode
from http.server import ThreadingHTTPServer

import httpx
import pytest
import yaml

from outgate.pod import METRICS_PORT, POLICY_LABEL
from outgate_cli.doctor.api import DoctorClient
from outgate_cli.doctor.platforms import check_cilium, check_confinement
from outgate_operator.binding_owner import BINDING_PATH
from outgate_review.config import KubernetesConfig
from outgate_review.kubernetes_auth import KubernetesAuthProvider
from tests.operator.test_chart import render_objects
from tests.support.identity_webhook import TOKEN_VOLUME, IdentityWebhook
from tests.support.prerequisites import require_program, wait_until

ADMISSION_API = "/apis/admissionregistration.k8s.io/v1"
# The operator is shared, so the admission objects apply only to namespaces with this label.
SELECTOR = {"key": "test/admission", "operator": "Exists"}


@pytest.fixture(scope="module")
def kubeconfig(operator):
    cluster = {"server": f"https://127.0.0.1:{operator.api_port}", "certificate-authority": str(operator.pki.file)}
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": (operator.directory / "token").read_text()}}],
    }
    (path := operator.directory / "kubeconfig").write_text(yaml.safe_dump(config))
    return path


def get_collection_path(item):
    return f"{ADMISSION_API}/{item['kind'].lower().replace('policy', 'policie').replace('iebinding', 'ybinding')}s"


@pytest.fixture(scope="module")
def admission_objects(operator):
    service = {"metadata": {"name": "outgate-operator"}, "spec": {"type": "ExternalName", "externalName": "localhost"}}
    operator.call("POST", "/api/v1/namespaces/default/services", service)
    objects = [item for item in render_objects().values() if item["apiVersion"].startswith("admissionregistration")]
    for item in objects:
        for webhook in item.get("webhooks", ()):
            item["metadata"]["name"] = "outgate-test"
            webhook["clientConfig"]["service"] |= {"namespace": "default", "port": operator.ports["admission"]}
            webhook["clientConfig"]["caBundle"] = b64encode(operator.get_ca_bundle().encode()).decode()
            webhook.setdefault("namespaceSelector", {"matchExpressions": []})["matchExpressions"].append(SELECTOR)
        if "webhooks" in item:
            item["webhooks"] = [hook for hook in item["webhooks"] if hook["rules"][0]["apiGroups"] == [""]]
        elif item["kind"].endswith("Binding"):
            item["spec"]["matchResources"] = {"namespaceSelector": {"matchExpressions": [SELECTOR]}}
        operator.call("POST", get_collection_path(item), item)
    yield objects
    for item in objects:
        operator.call("DELETE", f"{get_collection_path(item)}/{item['metadata']['name']}")


class AgentNamespace:
    def __init__(self, operator, kubeconfig):
        self._operator, self._kubeconfig = operator, kubeconfig
        self.name = f"n{secrets.token_hex(4)}"
        self.path = f"/api/v1/namespaces/{self.name}"
        self.policies_path = f"/apis/outgate.dev/v1alpha1/namespaces/{self.name}/agentpolicies"
        operator.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        for account in ("agent", "other"):
            operator.call("POST", f"{self.path}/serviceaccounts", {"metadata": {"name": account}})

    def create_policy(self):
        policy = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "agent"}}
        self._operator.call("POST", self.policies_path, policy | {"spec": {"serviceAccounts": ["agent"]}})

    def build_pod(self, name, account="agent", policy="agent"):
        return {
            "metadata": {"name": name, "labels": {POLICY_LABEL: policy} if policy else {}},
            "spec": {"serviceAccountName": account, "containers": [{"name": "main", "image": "agent"}]},
        }

    def create_pod(self, *arguments, **options):
        return self._operator.call("POST", f"{self.path}/pods", self.build_pod(*arguments, **options))

    def dry_run_pod(self, **options):
        return self._operator.request("POST", f"{self.path}/pods?dryRun=All", self.build_pod("dry-run", **options))

    async def enable_admission(self):
        self._operator.call("PATCH", self.path, {"metadata": {"labels": {SELECTOR["key"]: "true"}}})
        await wait_until(lambda: "initContainers" in self.dry_run_pod().json().get("spec", {}))

    def run_kubectl(self, *arguments):
        options = [f"--kubeconfig={self._kubeconfig}", f"--cache-dir={self._kubeconfig}.cache", "-n", self.name]
        return subprocess.run([require_program("kubectl"), *options, *arguments], capture_output=True, text=True)

    def get_conditions(self):
        status = self._operator.call("GET", f"{self.policies_path}/agent").get("status", {})
        return {condition["type"]: condition["status"] for condition in status.get("conditions", ())}


@pytest.fixture
def namespace(operator, kubeconfig, admission_objects):
    namespace = AgentNamespace(operator, kubeconfig)
    yield namespace
    operator.call("DELETE", namespace.policies_path)


@pytest.fixture
def doctor(kubeconfig):
    return DoctorClient(str(kubeconfig), None, "default", None, ())


async def test_pods_that_started_before_their_policy_are_reported_until_deleted(operator, namespace, doctor):
    namespace.create_pod("by-account", policy=None)
    namespace.create_pod("by-label", account="other")
    namespace.create_pod("unrelated", account="other", policy=None)
    namespace.create_pod("finished", policy=None)
    operator.call("PATCH", f"{namespace.path}/pods/finished/status", {"status": {"phase": "Succeeded"}})
    namespace.create_policy()
    await namespace.enable_admission()
    namespace.create_pod("injected")

    await wait_until(lambda: namespace.get_conditions() == {"Ready": "True", "Confined": "False"})
    events_path = f"{namespace.path}/events?fieldSelector=reason=UnconfinedPods"
    (event,) = await wait_until(lambda: operator.call("GET", events_path)["items"])
    assert event["type"] == "Warning" and event["message"].endswith("(2): by-account, by-label")
    sample = f'outgate_operator_unconfined_pods{{agent_namespace="{namespace.name}",policy="agent"}} 2.0'

    def read_metrics():
        return httpx.get(f"http://127.0.0.1:{operator.ports['metrics']}/metrics", verify=False, trust_env=False).text

    await wait_until(lambda: sample in read_metrics())
    (check,) = (check for check in check_confinement(doctor, "") if namespace.name in check.name)
    assert check.result == "failed" and check.detail.endswith(": by-account, by-label.")
    files = (str(operator.directory / name) for name in ("ca.crt", "token"))
    review = KubernetesAuthProvider(KubernetesConfig(f"https://127.0.0.1:{operator.api_port}", *files))
    (pods,) = (pods for pods in await review.list_unconfined_pods() if pods.namespace == namespace.name)
    await review.aclose()
    assert (pods.policy, pods.count, pods.pods) == ("agent", 2, ("by-account", "by-label"))

    for name in ("by-account", "by-label"):
        operator.call("DELETE", f"{namespace.path}/pods/{name}")
    await wait_until(lambda: namespace.get_conditions() == {"Ready": "True", "Confined": "True"})
    await wait_until(lambda: sample not in read_metrics())


async def test_admission_policies_outlive_an_uninstall_and_the_crd_owns_the_one_that_needs_it(
    operator, namespace, admission_objects
):
    removed = [item["kind"] for item in admission_objects if "helm.sh/resource-policy" not in str(item["metadata"])]
    assert removed == ["MutatingWebhookConfiguration"]
    namespace.create_policy()
    await namespace.enable_admission()
    await wait_until(lambda: "cannot run a pod without the sidecar" in namespace.dry_run_pod(policy=None).text, 45)
    (owner,) = await wait_until(lambda: operator.call("GET", BINDING_PATH)["metadata"].get("ownerReferences"))
    crd = operator.call("GET", f"/apis/{owner['apiVersion']}/customresourcedefinitions/agentpolicies.outgate.dev")
    assert (owner["kind"], owner["uid"]) == (crd["kind"], crd["metadata"]["uid"])


async def test_refused_debug_copy_names_the_options_that_work(namespace):
    namespace.create_policy()
    await namespace.enable_admission()
    await wait_until(lambda: "cannot run a pod without the sidecar" in namespace.dry_run_pod(policy=None).text, 45)
    namespace.create_pod("agent")
    command = ("debug", "agent", "--copy-to=copy", "--image=tools", "--container=debugger")
    options = namespace.run_kubectl(*command).stderr.rpartition("--copy-to, add ")[2].split()
    assert "--share-processes=false" in namespace.run_kubectl(*command, *options[:2]).stderr
    result = namespace.run_kubectl(*command, *options)
    assert result.returncode == 0, result.stderr
    spec = json.loads(namespace.run_kubectl("get", "pod/copy", "-o=json").stdout)["spec"]
    assert [container["name"] for container in spec["initContainers"]] == ["outgate-capture", "outgate-sidecar"]
    assert "SETUID" in spec["containers"][1]["securityContext"]["capabilities"]["drop"]


@pytest.mark.parametrize("uid_range", ["1000680000/3", "1000680000-1000680002"])
async def test_sidecar_uid_is_from_the_openshift_range_and_debug_containers_cannot_take_it(
    operator, namespace, uid_range
):
    operator.call("PATCH", namespace.path, {"metadata": {"annotations": {"openshift.io/sa.scc.uid-range": uid_range}}})
    namespace.create_policy()
    await namespace.enable_admission()
    pod = namespace.build_pod("agent")
    pod["spec"]["securityContext"] = {"runAsUser": 1000680001}
    created = operator.call("POST", f"{namespace.path}/pods", pod)
    capture, sidecar = created["spec"]["initContainers"]
    assert sidecar["securityContext"]["runAsUser"] == 1000680002 and "--id=1000680002" in capture["args"]
    debugger = {"name": "debugger", "image": "tools", "securityContext": {"runAsUser": 1000680002}}
    patch = {"spec": {"ephemeralContainers": [debugger]}}
    assert (
        "is the sidecar's" in operator.request("PATCH", f"{namespace.path}/pods/agent/ephemeralcontainers", patch).text
    )


# The API server calls mutating webhooks in the order of their configurations' names.
@pytest.mark.parametrize("name", ["identity-before-outgate", "pod-identity-webhook"])
async def test_identity_webhook_changes_only_the_agent_and_causes_a_warning(operator, namespace, name):
    namespace.create_policy()
    await namespace.enable_admission()
    with ThreadingHTTPServer(("127.0.0.1", 0), IdentityWebhook) as server:
        server.socket = operator.pki.create_server_context("127.0.0.1").wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        webhook = {
            "name": "identity.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "reinvocationPolicy": "IfNeeded",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_port}",
                "caBundle": b64encode(operator.pki.pem.encode()).decode(),
            },
        }
        operator.call("POST", operator.WEBHOOKS.format("mutating"), {"metadata": {"name": name}, "webhooks": [webhook]})
        await wait_until(lambda: TOKEN_VOLUME["name"] in namespace.dry_run_pod().text)
        response = namespace.dry_run_pod()
        server.shutdown()
    assert response.is_success, response.text
    spec = response.json()["spec"]
    assert "AWS_ROLE_ARN" in str(spec["containers"]) and "aws" not in str(spec["initContainers"]).lower()
    assert "the agent can read the service account token" in response.headers["Warning"]


@pytest.mark.parametrize(
    ("settings", "expected_result"),
    [
        ({"kube-proxy-replacement": "true"}, "warning"),
        ({"kube-proxy-replacement": "false", "bpf-lb-sock": "true"}, "warning"),
        ({"kube-proxy-replacement": "true", "bpf-lb-sock-hostns-only": "true"}, "ok"),
        ({"kube-proxy-replacement": "false", "bpf-lb-sock": "false"}, "ok"),
    ],
)
def test_doctor_names_the_cilium_setting_that_hides_service_addresses(operator, doctor, settings, expected_result):
    path = "/api/v1/namespaces/kube-system/configmaps"
    operator.call("POST", path, {"metadata": {"name": "cilium-config"}, "data": settings})
    (check,) = check_cilium(doctor, "")
    operator.call("DELETE", f"{path}/cilium-config")
    assert (check.result, "socketLB.hostNamespaceOnly" in check.fix) == (expected_result, expected_result == "warning")


def test_chart_leaves_ids_to_openshift():
    for name in ("outgate-operator", "outgate-review"):
        deployment = render_objects(api_version="security.openshift.io/v1")["Deployment", name]
        assert deployment["spec"]["template"]["spec"]["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}


def test_chart_omits_scrape_annotations_when_pod_monitors_find_its_pods():
    objects = render_objects("capture=node", "monitoring.enabled=true")
    assert "prometheus.io/" not in str(objects)
    assert "scrapeAnnotations: false" in objects["ConfigMap", "outgate-operator"]["data"]["config.yaml"]


async def test_every_part_has_the_metadata_that_prometheus_discovers_pods_by(namespace):
    namespace.create_policy()
    await namespace.enable_admission()
    pods = [
        item["spec"]["template"]
        for item in render_objects("capture=node").values()
        if "template" in item.get("spec", ())
    ]
    targets = {
        metadata["labels"]["job"]: metadata["annotations"]["prometheus.io/port"]
        for pod in (*pods, namespace.create_pod("agent"))
        if (metadata := pod["metadata"])["annotations"]["prometheus.io/scrape"] == "true"
    }
    expected = {f"outgate-{name}": "9090" for name in ("operator", "review", "node")}
    assert targets == expected | {"outgate-sidecar": str(METRICS_PORT)}
