"""In-cluster test dependencies: upstreams, listeners, the on-call webhook, Vault and Prometheus."""

import json
import secrets
from base64 import b64encode
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlencode

import standardwebhooks

from tests.cluster.cluster import Pod, make_manifest, make_python_command, poll_until
from tests.support import identity_webhook

SYSTEM_NAMESPACE = "outgate-system"
ZONE = "test"
HOSTS = ("api.test", "other.test")


def make_server_manifests(name, image, port, command, **container):
    """Return the manifests of a pod and its Service."""
    container |= {"name": "main", "image": image, "command": command, "imagePullPolicy": "IfNotPresent"}
    container["readinessProbe"] = {"tcpSocket": {"port": port}, "periodSeconds": 1}
    container["volumeMounts"] = [{"name": "files", "mountPath": "/files"}]
    spec = {"containers": [container], "volumes": [{"name": "files", "secret": {"secretName": "files"}}]}
    return (
        make_manifest("Pod", name, labels={"app": name}, spec=spec | {"terminationGracePeriodSeconds": 1}),
        make_manifest("Service", name, spec={"selector": {"app": name}, "ports": [{"port": port}]}),
    )


class ExternalServices:
    def __init__(self, namespace, pki):
        self.namespace, self.pki = namespace, pki
        self.pod = Pod(namespace, "world")
        self.vault_address = f"https://vault.{namespace.name}.svc:8200"
        self.webhook_url = f"https://world.{namespace.name}.svc/on-call"
        self.webhook_secret = f"whsec_{b64encode(secrets.token_bytes(32)).decode()}"
        self._vault_token = secrets.token_hex(16)

    def start(self):
        images, name = self.namespace.cluster.images, self.namespace.name
        listener = {
            "address": "0.0.0.0:8200",
            "tls_cert_file": "/files/server.pem",
            "tls_key_file": "/files/server.pem",
        }
        service_hosts = (f"{service}.{name}.svc" for service in ("vault", "world", "identity"))
        files = {
            "server.pem": self.pki.issue_certificate(*HOSTS, *service_hosts).read_text(),
            "vault.json": json.dumps({"listener": {"tcp": listener}}),
            "prometheus.yaml": json.dumps(_PROMETHEUS),
        }
        vault = ["vault", "server", "-dev", "-dev-no-store-token", "-dev-listen-address=127.0.0.1:8100"]
        vault += [f"-dev-root-token-id={self._vault_token}", "-config=/files/vault.json"]
        prometheus = ["prometheus", "--config.file=/files/prometheus.yaml", "--storage.tsdb.path=/tmp/data"]
        address = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        rbac = "rbac.authorization.k8s.io"
        self.namespace.apply(
            make_manifest("Secret", "files", stringData=files),
            make_manifest(
                "ClusterRoleBinding",
                "outgate-test-vault",
                f"{rbac}/v1",
                {"outgate.dev/test": "true"},
                roleRef={"apiGroup": rbac, "kind": "ClusterRole", "name": "system:auth-delegator"},
                subjects=[{"kind": "ServiceAccount", "name": "default", "namespace": name}],
            ),
            *make_server_manifests(
                "world",
                images["outgate"],
                443,
                ["/opt/outgate/bin/python3", *make_python_command("world")[1:]],
                env=[address],
                securityContext={"runAsUser": 0},
            ),
            *make_server_manifests("vault", images["vault"], 8200, vault),
            *make_server_manifests("prometheus", images["prometheus"], 9090, prometheus),
        )

    def finish_starting(self):
        self.namespace.wait("pods", "--all")
        self.address = self.pod.status["podIP"]
        self.namespace.cluster.forward_dns_zone(ZONE, self.address)
        self.run_vault_script(
            "until vault read secret/config; do sleep 0.2; done\n"
            "vault auth enable kubernetes\n"
            "vault write auth/kubernetes/config kubernetes_host=https://kubernetes.default.svc"
        )

    def run_vault_script(self, script):
        """Run the shell `script` with Vault's root token. `secret` is a KV version 2 mount."""
        variables = ("VAULT_ADDR=http://127.0.0.1:8100", f"VAULT_TOKEN={self._vault_token}")
        return Pod(self.namespace, "vault").run("env", *variables, "sh", "-e", input=script).stdout

    def get_received(self, **fields):
        """Return the logged events that match `fields`."""
        events = [json.loads(line) for line in self.pod.read_log().splitlines() if line.startswith('{"kind"')]
        return [event for event in events if fields.items() <= event.items()]

    def wait_for_approval(self, text):
        """Wait for a signed webhook event that contains `text`, and return its approval."""

        def find_card():
            for event in self.get_received(path="/on-call"):
                if text in event["text"] and json.loads(event["text"])["type"] == "approval.pending":
                    return standardwebhooks.Webhook(self.webhook_secret).verify(event["text"], event["headers"])
            return None

        return poll_until(find_card)["data"]["approval"]

    def send_decision(self, approval, decision):
        """Post a signed `decision` for `approval` to review's webhook channel."""
        data = {"approval": approval["id"], "decision": decision, "approver": "on-call@example.com"}
        body, now, message_id = (
            json.dumps({"type": "approval.decision", "data": data}),
            datetime.now(UTC),
            secrets.token_hex(8),
        )
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": standardwebhooks.Webhook(self.webhook_secret).sign(message_id, now, body),
        }
        script = "import json,sys,urllib.request as u; a,b,h=json.load(sys.stdin); u.urlopen(u.Request(a,b.encode(),h))"
        url = f"http://outgate-review.{SYSTEM_NAMESPACE}.svc/v1/channels/on-call"
        self.pod.run("python3", "-c", script, input=json.dumps([url, body, headers]))

    def install_mutating_webhook(self, namespace, patch):
        """Apply the JSON `patch` to each new pod in `namespace`, after each invocation of Outgate's webhook."""
        return self._register_webhook(namespace, "world", f"/mutate/{json.dumps(patch).encode().hex()}")

    def install_identity_webhook(self, namespace):
        """Start a pod that serves `IdentityWebhook`, and apply it to each new pod in `namespace`."""
        command = ["python3", "-c", Path(identity_webhook.__file__).read_text(), "/files/server.pem"]
        self.namespace.apply(*make_server_manifests("identity", self.namespace.cluster.images["agent"], 443, command))
        self.namespace.wait("pod/identity")
        return self._register_webhook(namespace, "identity", "/")

    @contextmanager
    def _register_webhook(self, namespace, service_name, path):
        service = {"namespace": self.namespace.name, "name": service_name, "path": path}
        hook = {
            "name": "later.outgate.dev",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "reinvocationPolicy": "IfNeeded",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
            "clientConfig": {"service": service, "caBundle": b64encode(self.pki.pem.encode()).decode()},
        }
        kind = "MutatingWebhookConfiguration"
        self.namespace.apply(
            make_manifest(kind, "outgate-test-later", "admissionregistration.k8s.io/v1", webhooks=[hook])
        )
        try:
            yield
        finally:
            self.namespace.kubectl("delete", kind, "outgate-test-later")

    def set_scrape_targets(self, *namespaces):
        """Make Prometheus scrape, in `namespaces`, the ports that the chart's PodMonitors name."""
        targets = [
            {
                "targets": [f"{pod['status']['podIP']}:{port['containerPort']}"],
                "labels": {
                    "namespace": namespace.name,
                    "pod": pod["metadata"]["name"],
                    "job": pod["metadata"]["labels"].get("app.kubernetes.io/name", "outgate-sidecar"),
                },
            }
            for namespace in namespaces
            for pod in namespace.get("pods", "--field-selector=status.phase=Running")["items"]
            for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
            for port in container.get("ports", [])
            if port.get("name") in ("metrics", "outgate-metrics")
        ]
        Pod(self.namespace, "prometheus").run("sh", "-c", "cat >/tmp/targets.json", input=json.dumps(targets))

    def query_prometheus(self, expression):
        """Return the result of the PromQL `expression` as (labels, value) pairs."""
        path = f"/api/v1/namespaces/{self.namespace.name}/services/prometheus:9090/proxy/api/v1/query"
        response = self.namespace.kubectl("get", "--raw", f"{path}?{urlencode({'query': expression})}").stdout
        return [(sample["metric"], float(sample["value"][1])) for sample in json.loads(response)["data"]["result"]]


# Debian's Prometheus has no Kubernetes discovery.
_PROMETHEUS = {
    "global": {"scrape_interval": "1s"},
    "scrape_configs": [{"job_name": "outgate", "file_sd_configs": [{"files": ["/tmp/targets.json"]}]}],
}
