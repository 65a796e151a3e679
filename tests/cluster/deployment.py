"""The Helm release, and a team's namespace with its policy and pods."""

import json
import os
import secrets
from contextlib import contextmanager

from outgate.pod import POLICY_LABEL
from tests.cluster.cluster import Namespace, Pod, make_manifest, make_python_command, poll_until
from tests.cluster.external_services import SYSTEM_NAMESPACE
from tests.support.prerequisites import OUTGATE, ROOT

POLICY = "agentpolicy/agent"
_OPERATOR_SELECTOR = "--selector=app.kubernetes.io/name=outgate-operator"
TEST_SELECTOR = "--selector=outgate.dev/test=true"
RETAINED_RESOURCES = (
    "validatingwebhookconfiguration/outgate",
    *(
        f"validatingadmissionpolicy{suffix}/outgate-{name}"
        for suffix in ("binding", "")
        for name in ("accounts", "audiences", "binding", "exec")
    ),
)
LOGIN_GROUP = "developers"
THOROUGH = bool(os.environ.get("OUTGATE_TEST_THOROUGH"))
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
UNPRIVILEGED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def mark_single_mode(test):
    """Run `test` only in the first capture mode, `init`, in which the agent is root."""
    test.once = True
    return test


def mark_single_mode_unless_thorough(test):
    """Run a slow `test` in both capture modes only if OUTGATE_TEST_THOROUGH is set."""
    return test if THOROUGH else mark_single_mode(test)


class HelmRelease(Namespace):
    def __init__(self, cluster, external):
        super().__init__(cluster, SYSTEM_NAMESPACE)
        repository, _, tag = cluster.images["outgate"].rpartition(":")
        webhook = {
            "url": external.webhook_url,
            "secretFile": "/secrets/on-call/secret",
            "caFile": "/secrets/on-call/ca",
        }
        self.values = {
            "image": {"repository": repository, "tag": tag},
            "sidecar": {"image": cluster.images["sidecar"]},
            "vault": {"address": external.vault_address, "ca": external.pki.pem},
            # The operator's certificates then rotate every few seconds, under every test.
            "operator": {"certificateLifetime": "24s"},
            "review": {
                "secrets": ["on-call"],
                "channels": [{"name": "on-call", "webhook": webhook}],
                "users": [{"kind": "Group", "name": LOGIN_GROUP}],
            },
        }

    def helm(self, *arguments):
        chart = ("outgate", ROOT / "charts/outgate", "--namespace", self.name, "--values=-")
        return self.cluster.helm(*arguments, *chart, input=json.dumps(self.values))

    def set_capture_mode(self, mode):
        if self.values.get("capture", "init") != mode:
            self.values["capture"] = mode
            self.helm("upgrade")
            self.wait_for_rollout()

    def uninstall(self):
        self.cluster.helm("uninstall", "outgate", "--namespace", self.name, "--ignore-not-found")

    def apply_rendered(self):
        """Render the chart offline and apply the output, as Argo CD does."""
        rendered = self.helm("template").stdout
        self.cluster.kubectl("apply", "--server-side", "--field-manager=argocd", "--filename=-", input=rendered)

    def wait_for_rollout(self):
        for name in ("operator", "review"):
            result = self.kubectl("rollout", "status", f"deployment/outgate-{name}", "--timeout=100s", check=False)
            assert result.returncode == 0, self.describe()
        if self.values.get("capture") == "node":
            self.cluster.kubectl("--namespace=kube-system", "rollout", "status", "daemonset/outgate-node")
        # A terminating replica still serves requests, with its old configuration.
        poll_until(
            lambda: (
                not any(
                    "deletionTimestamp" in item["metadata"] for item in self.get("pods", _OPERATOR_SELECTOR)["items"]
                )
            )
        )
        # A Service's endpoints are updated shortly after its pods become ready.
        poll_until(lambda: self.dry_run(make_policy("probe")).returncode == 0)

    @contextmanager
    def scale_to_zero(self, name):
        deployment = f"deployment/outgate-{name}"
        replicas = self.get(deployment)["spec"]["replicas"]
        self.kubectl("scale", deployment, "--replicas=0")
        try:
            poll_until(lambda: not self.get("pods", f"--selector=app.kubernetes.io/name=outgate-{name}")["items"])
            yield
        finally:
            self.kubectl("scale", deployment, f"--replicas={replicas}")
            self.wait_for_rollout()


def remove_installation(cluster):
    """Remove the release, what it retains, and the tests' namespaces."""
    cluster.helm("uninstall", "outgate", "--namespace", SYSTEM_NAMESPACE, "--ignore-not-found")
    cluster.kubectl("delete", "--ignore-not-found", *RETAINED_RESOURCES)
    cluster.kubectl("delete", "namespaces,clusterrolebindings,clusteragentpolicies,clusteragentpresets", TEST_SELECTOR)


def make_policy(name="agent", **spec):
    return make_manifest("AgentPolicy", name, "outgate.dev/v1alpha1", spec={"serviceAccounts": [name], **spec})


class TeamNamespace(Namespace):
    """A namespace with the service account `agent` and a policy of that name."""

    def __init__(self, cluster, external, labels=None):
        super().__init__(cluster, f"outgate-test-{secrets.token_hex(3)}")
        self.external = external
        self.restricted = RESTRICTED.items() <= (labels or {}).items()
        self.secret = f"secret-{secrets.token_hex(16)}"
        self.apply(
            make_manifest("Namespace", self.name, labels={"outgate.dev/test": "true", **(labels or {})}),
            make_manifest("ServiceAccount", "agent"),
            make_manifest("ConfigMap", "ca", data={"ca.crt": external.pki.pem}),
        )
        self.kubectl("wait", "serviceaccount/default", "--for=create")

    def make_rule(self, name, **fields):
        return {
            "name": name,
            "hosts": ["api.test"],
            "paths": [f"/{name}/**"],
            "upstreamCA": {"configMap": "ca"},
            **fields,
        }

    def apply_policy(self, **spec):
        """Apply the policy. If it has credentials, write `secret` and the output of `outgate vault-policy` to Vault."""
        manifest = make_policy(**spec)
        self.apply(manifest)
        if "credentials" in spec:
            vault_policy = self.cluster.run(
                OUTGATE, "vault-policy", "-f", "-", "-n", self.name, input=json.dumps(manifest)
            )
            self.external.run_vault_script(
                f"vault kv put secret/{self.name} token={self.secret}\n{vault_policy.stdout}"
            )
        self.wait(POLICY)

    def make_credential_spec(self):
        """Return the spec fields that define the credential `api`."""
        source = {"mount": "secret", "path": self.name, "key": "token"}
        credential = {"name": "api", "vault": source, "inject": {"bearer": {}}, "env": "API_TOKEN"}
        return {"vault": {"role": self.name}, "credentials": [credential]}

    def make_container(self, name="main", command=("sleep", "infinity"), **fields):
        context = {"securityContext": UNPRIVILEGED} if self.restricted else {}
        return {"name": name, "image": self.cluster.images["agent"], "command": list(command), **context, **fields}

    def make_pod(self, name="agent", main=None, *, bound=True, **spec):
        """Return a pod manifest, as root if the namespace permits. `bound=False` omits the policy label and account."""
        defaults = {"containers": [self.make_container(**main or {})], "terminationGracePeriodSeconds": 5}
        defaults["serviceAccountName"] = "agent" if bound else "default"
        return make_manifest("Pod", name, labels={POLICY_LABEL: "agent"} if bound else {}, spec=defaults | spec)

    def launch_pods(self, *manifests):
        self.apply(*manifests)
        names = [item["metadata"]["name"] for item in manifests]
        self.wait("pods", *names)
        return [AgentPod(self, name) for name in names]

    def run_outgate(self, *arguments):
        """Run an `outgate` command with `--json`, and return the decoded output."""
        return json.loads(self.cluster.run(OUTGATE, *arguments, "--json").stdout)


class AgentPod(Pod):
    @property
    def sidecar(self):
        return Pod(self.namespace, self.name, "outgate-sidecar")

    @property
    def sidecar_status(self):
        return self.status["initContainerStatuses"][1]

    def stop_sidecar(self):
        """Terminate the sidecar. The kubelet restarts it immediately the first time, and then with backoff."""
        running = poll_until(lambda: (status := self.sidecar_status)["started"] and status)
        self.sidecar.run("sh", "-c", "kill 1", check=False)
        poll_until(lambda: self.sidecar_status["state"] != running["state"])

    def curl(self, method, url):
        """Send a request with curl, and return the status, the `Outgate-Reason` header and the body."""
        output = self.run("curl", "-sSm40", "-X", method, "-w", "\n%{http_code} %header{outgate-reason}", url).stdout
        body, _, last = output.rpartition("\n")
        status, _, reason = last.partition(" ")
        return int(status), reason or None, body

    def urlopen(self, method, url):
        with self.start_client() as call:
            return call(method, url)

    @contextmanager
    def start_client(self):
        """Yield a function like `urlopen` that reuses one process, to avoid kubectl's startup time on each request."""

        def call(method, url):
            process.stdin.write(f"{method} {url}\n")
            return tuple(json.loads(process.stdout.readline()))

        with self.start(*make_python_command("caller")) as process:
            yield call
