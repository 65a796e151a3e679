"""A real API server with RBAC and no nodes, and review in its cluster mode beside it, all on loopback."""

import asyncio
import json
import secrets
import ssl
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import yaml

from outgate.pod import POLICY_LABEL, REVIEW_AUDIENCE
from tests.support.prerequisites import OUTGATE, reserve_port, wait_until
from tests.support.review import ReviewApiClient
from tests.support.vault import KubernetesApiServer

SYSTEM_NAMESPACE = "outgate-system"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"


class RbacApiServer(KubernetesApiServer):
    """An API server whose service proxy reaches a local port.

    A pod IP cannot be a loopback address, so the API server gets an egress tunnel, as with Konnectivity. `start_tunnel`
    connects it to a local port, and the pod IP is never dialed.
    """

    def _start_process(self, name: str, *arguments: str) -> None:
        if name == "kube-apiserver":
            transport = {"uds": {"udsName": str(self.directory / "tunnel")}}
            selection = {"name": "cluster", "connection": {"proxyProtocol": "HTTPConnect", "transport": transport}}
            kind = {"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration"}
            (self.directory / "egress.json").write_text(json.dumps(kind | {"egressSelections": [selection]}))
            arguments += ("--authorization-mode=RBAC", f"--client-ca-file={self.pki.file}")
            arguments += (f"--egress-selector-config-file={self.directory}/egress.json",)
        super()._start_process(name, *arguments)

    def call(self, method: str, path: str, body: Any = None) -> dict:
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self._client.request(method, httpx.URL(self.address + path), json=body, headers=headers)
        assert response.is_success, response.text
        return response.json()

    def create(self, resource: str, namespace: str, name: str, metadata: dict | None = None, **fields: Any) -> dict:
        root = _RBAC if "role" in resource else "/api/v1"
        namespace_path = f"/namespaces/{namespace}" if namespace else ""
        return self.call(
            "POST", f"{root}{namespace_path}/{resource}", {"metadata": {"name": name, **(metadata or {})}, **fields}
        )

    def create_namespace(self, name: str) -> str:
        self.create("namespaces", "", name)
        self.create("serviceaccounts", name, "default")
        return name

    def bind_role(self, user: str, role: str, namespace: str = "") -> None:
        self.create(
            "rolebindings" if namespace else "clusterrolebindings",
            namespace,
            secrets.token_hex(4),
            roleRef={"kind": "ClusterRole", "name": role},
            subjects=[{"kind": "User", "name": user}],
        )

    def create_account_token(self, namespace: str, account: str, **spec: Any) -> str:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": spec})["status"]["token"]

    def create_pod(self, namespace: str, policy: str | None = "ci-fixer", job: str = "", audience=REVIEW_AUDIENCE):
        """The pod, and its sidecar's token."""
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": f"uid-{job}", "controller": True}
        metadata = {"labels": {POLICY_LABEL: policy} if policy else {}, "ownerReferences": [owner] if job else []}
        name, spec = f"agent-{secrets.token_hex(3)}", {"containers": [{"name": "agent", "image": "agent:1"}]}
        pod = self.create("pods", namespace, name, metadata, spec=spec)
        return pod, self.create_account_token(
            namespace, "default", audiences=[audience], boundObjectRef={"kind": "Pod", "name": name}
        )

    def write_kubeconfig(self, **user: Any) -> str:
        path = self.directory / f"kubeconfig-{secrets.token_hex(4)}"
        contents = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [
                {"name": "test", "cluster": {"server": self.address, "certificate-authority": str(self.pki.file)}}
            ],
            "users": [{"name": "test", "user": user}],
        }
        path.write_text(yaml.safe_dump(contents))
        return str(path)

    async def start_tunnel(self, port: int) -> asyncio.Server:
        """Route the Service outgate-review to `port`."""
        address = "192.0.2.1"
        pod, _ = self.create_pod(SYSTEM_NAMESPACE)
        reference = {"kind": "Pod", "namespace": SYSTEM_NAMESPACE, "name": pod["metadata"]["name"]}
        self.call(
            "PATCH",
            f"/api/v1/namespaces/{SYSTEM_NAMESPACE}/pods/{reference['name']}/status",
            {"status": {"podIP": address}},
        )
        ports = [{"name": "https", "port": 443}]
        self.create("services", SYSTEM_NAMESPACE, "outgate-review", spec={"ports": ports})
        subset = {"addresses": [{"ip": address, "targetRef": reference}], "ports": ports}
        self.create("endpoints", SYSTEM_NAMESPACE, "outgate-review", subsets=[subset])

        async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(ConnectionError):
                while data := await reader.read(2**16):
                    writer.write(data)
            writer.close()

        async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            await reader.readuntil(b"\r\n\r\n")
            upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(copy(reader, upstream_writer), copy(upstream_reader, writer))

        return await asyncio.start_unix_server(connect, self.directory / "tunnel")


class ClusterModeReview(ReviewApiClient):
    """`outgate review --config FILE`. `url` is its HTTP address, and `tls_url` the one for sidecars."""

    def __init__(self, file: Path, config: dict, tls: ssl.SSLContext) -> None:
        self.ports = {name: reserve_port() for name in ("https", "http", "metrics")}
        self.tls_url, self.url, self.health_url = (
            f"{scheme}://127.0.0.1:{port}"
            for scheme, port in zip(("https", "http", "http"), self.ports.values(), strict=True)
        )
        self.tls, self._file = tls, file
        file.write_text(yaml.safe_dump(config | {"listen": {"host": "127.0.0.1", **self.ports}}))

    async def start(self) -> None:
        self.process = await asyncio.create_subprocess_exec(
            OUTGATE, "review", "--config", self._file, stderr=sys.__stderr__
        )

        async def is_ready() -> bool:
            assert self.process.returncode is None
            with suppress(aiohttp.ClientError):
                async with aiohttp.request("GET", self.health_url + "/ready") as response:
                    return response.ok
            return False

        await wait_until(is_ready, 60)

    async def stop(self, signal: int = 15) -> int:
        self.process.send_signal(signal)
        return await self.process.wait()
