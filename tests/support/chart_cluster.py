"""An API server with RBAC and no nodes, with the chart's roles and admission, and the operator under its own role."""

import subprocess
from typing import Any

import httpx
import yaml

from tests.support.prerequisites import OUTGATE, ROOT, require_program, reserve_port
from tests.support.review_kubernetes import SYSTEM_NAMESPACE, RbacApiServer
from tests.support.vault import KubernetesApiServer

_TEMPLATES = ("crd", "operator-rbac", "people-rbac", "webhooks", "admission-policies")
_CONTROLLERS = "clusterrole-aggregation,deployment,replicaset"
_CLUSTER_KINDS = ("Cluster", "Namespace", "CustomResource", "Mutating", "Validating")


def get_resource_path(resource: dict) -> str:
    kind, version, metadata = resource["kind"], resource["apiVersion"], resource["metadata"]
    plural = f"{kind.lower()[:-1]}ies" if kind.endswith("y") else f"{kind.lower()}s"
    scope = "" if kind.startswith(_CLUSTER_KINDS) else f"/namespaces/{metadata['namespace']}"
    return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}/{metadata['name']}"


class ChartCluster(RbacApiServer):
    def __init__(self) -> None:
        super().__init__()
        self.ports = {name: reserve_port() for name in ("admission", "feed", "metrics")}
        self.create_namespace(SYSTEM_NAMESPACE)
        self._install_chart()
        self._start_process(
            "kube-controller-manager",
            f"--kubeconfig={self.write_kubeconfig(token=self.token)}",
            *(f"--controllers={_CONTROLLERS}", "--leader-elect=false", "--secure-port=0"),
        )
        self._start_operator()

    def _start_process(self, name: str, *arguments: str) -> None:
        """Omit the base class's tunnel, so that the API server dials the webhooks on loopback."""
        options = ("--authorization-mode=RBAC",) if name == "kube-apiserver" else ()
        KubernetesApiServer._start_process(self, name, *arguments, *options)

    def _install_chart(self) -> None:
        command = [require_program("helm"), "template", "outgate", ROOT / "charts/outgate", "-n", SYSTEM_NAMESPACE]
        text = subprocess.check_output([*command, *(f"--show-only=templates/{name}.yaml" for name in _TEMPLATES)])
        for resource in filter(None, yaml.load_all(text, yaml.CSafeLoader)):
            for webhook in resource.get("webhooks", ()):
                webhook["clientConfig"]["service"]["port"] = self.ports["admission"]
            self.apply(resource).raise_for_status()
        spec = {"type": "ExternalName", "externalName": "localhost"}
        self.create("services", SYSTEM_NAMESPACE, "outgate-operator", spec=spec)

    def _start_operator(self) -> None:
        config = {"install": {"namespace": SYSTEM_NAMESPACE}, "listen": "127.0.0.1", "ports": self.ports}
        (self.directory / "config.yaml").write_text(yaml.safe_dump(config))
        (self.directory / "token").write_text(self.create_account_token(SYSTEM_NAMESPACE, "outgate-operator"))
        (self.directory / "ca.crt").write_text(self.pki.pem)
        self._start_process(
            "env",
            *("KUBERNETES_SERVICE_HOST=127.0.0.1", f"KUBERNETES_SERVICE_PORT={httpx.URL(self.address).port}"),
            *(OUTGATE, "operator", f"--config={self.directory}/config.yaml", f"--account={self.directory}"),
        )
        probe = {"apiVersion": "outgate.dev/v1alpha1", "kind": "ClusterAgentPolicy", "metadata": {"name": "probe"}}
        self._wait_until(lambda: self.apply(probe | {"spec": {}}, dry_run=True).is_success)

    def request(self, method: str, path: str, user: str | None = None, **options: Any) -> httpx.Response:
        """Send a request as `user`, or else as a cluster admin."""
        headers = {"Content-Type": "application/apply-patch+yaml"} if method == "PATCH" else {}
        headers |= {"Impersonate-User": user} if user else {}
        return self._client.request(method, httpx.URL(self.address + path), headers=headers, **options)

    def apply(self, resource: dict, user: str | None = None, *, dry_run: bool = False) -> httpx.Response:
        parameters = {"fieldManager": "test", "force": "true", **({"dryRun": "All"} if dry_run else {})}
        return self.request("PATCH", get_resource_path(resource), user, json=resource, params=parameters)

    def get_status(self, resource: dict) -> dict:
        return self.call("GET", get_resource_path(resource)).get("status", {})

    def stop(self) -> None:
        for process in reversed(self._processes):
            process.kill()
            process.wait()
