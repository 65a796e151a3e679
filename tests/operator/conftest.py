"""A real operator and API server on loopback, connected through a proxy that can simulate a network partition."""

import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from base64 import b64decode
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from outgate_operator.api import InClusterClient
from outgate_operator.pods.pod_spec import get_feed_audience
from tests.support.prerequisites import OUTGATE, ROOT, reserve_port
from tests.support.vault import KubernetesApiServer


class PartitionProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self._target = ("127.0.0.1", port)
        self._open_times = {}
        self._drop_before = 0.0

    @contextmanager
    def drop_traffic(self, opened_before):
        """Discard the data of connections opened before `opened_before`, and close them when the block exits."""
        self._drop_before = opened_before
        try:
            yield
        finally:
            self._drop_before = 0.0
            for request, opened in self._open_times.copy().items():
                if opened < opened_before:
                    with suppress(OSError):
                        request.shutdown(socket.SHUT_RDWR)

    def finish_request(self, request, _):
        opened = self._open_times[request] = time.monotonic()
        with suppress(OSError), socket.create_connection(self._target) as upstream:
            while data := (source := select.select([request, upstream], [], [])[0][0]).recv(65536):
                if opened > self._drop_before:
                    (upstream if source is request else request).sendall(data)
        del self._open_times[request]


class OperatorFixture:
    HOST = "outgate-operator.default.svc"
    WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/{}webhookconfigurations"

    def __init__(self, directory):
        server = KubernetesApiServer()
        self.pki = server.pki
        headers = {"Authorization": f"Bearer {server.token}"}
        self._api = httpx.Client(
            base_url=server.address,
            headers=headers,
            verify=server.pki.create_client_context(),
            timeout=60,
            trust_env=False,
        )
        for path in (ROOT / "crds").iterdir():
            definition = yaml.load(path.read_text(), yaml.CSafeLoader)
            self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        # These webhooks have no rules and are never called, so a test can store objects that admission would refuse.
        hook = {"name": "none.outgate.dev", "admissionReviewVersions": ["v1"], "sideEffects": "None"}
        hook["clientConfig"] = {"url": "https://127.0.0.1"}
        for kind in ("mutating", "validating"):
            self.call("POST", self.WEBHOOKS.format(kind), {"metadata": {"name": "outgate"}, "webhooks": [hook]})
        server.issue_jwt("agent")

        self.directory, self.api_port = directory, httpx.URL(server.address).port
        self.proxy = PartitionProxy(self.api_port)
        self.ports = {name: reserve_port() for name in ("admission", "feed", "metrics")}
        config = {"install": {"namespace": "default"}, "listen": "127.0.0.1", "ports": self.ports, "resync": "1s"}
        (directory / "config.yaml").write_text(
            yaml.safe_dump(config | {"lease": "1s", "proxyLoginDir": str(directory)})
        )
        (directory / "username").write_text("team")
        (directory / "password").write_text("first\n")
        (directory / "token").write_text(server.token)
        (directory / "ca.crt").write_text(server.pki.pem)

    def request(self, method, path, body=None):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        return self._api.request(method, path, json=body, headers=headers)

    def call(self, method, path, body=None):
        response = self.request(method, path, body)
        assert response.is_success, response.text
        return response.json()

    def is_ready(self):
        with suppress(httpx.TransportError):
            return httpx.get(
                f"http://127.0.0.1:{self.ports['metrics']}/ready", verify=False, trust_env=False
            ).is_success

    def get_ca_bundle(self):
        (hook,) = self.call("GET", self.WEBHOOKS.format("mutating") + "/outgate")["webhooks"]
        return b64decode(hook["clientConfig"]["caBundle"]).decode()

    def get_tls_options(self, bundle=None):
        """Return aiohttp's TLS keyword arguments for a request to the operator."""
        context = ssl.create_default_context(cadata=bundle or self.get_ca_bundle())
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return {"ssl": context, "server_hostname": self.HOST}

    def create_token(self, policy, *, bound_to_pod=True):
        """Return the feed token that the kubelet would project for a pod bound to `policy`."""
        spec = {"audiences": [get_feed_audience(policy)]}
        if bound_to_pod:
            pod = {"serviceAccountName": "agent", "containers": [{"name": "agent", "image": "agent"}]}
            created = self.call(
                "POST", "/api/v1/namespaces/default/pods", {"metadata": {"generateName": "p"}, "spec": pod}
            )
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", "name": created["metadata"]["name"]}
        return self.call("POST", "/api/v1/namespaces/default/serviceaccounts/agent/token", {"spec": spec})["status"][
            "token"
        ]


@pytest.fixture(scope="session")
def operator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("operator")
    operator = OperatorFixture(directory)
    threading.Thread(target=operator.proxy.serve_forever, daemon=True).start()
    address = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(operator.proxy.server_address[1])}
    command = [OUTGATE, "operator", "--config", directory / "config.yaml", "--account", directory]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, env=os.environ | address, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + 60
            while not operator.is_ready():
                assert process.poll() is None, (directory / "log").read_text()
                assert time.monotonic() < deadline, (directory / "log").read_text()
                time.sleep(0.1)
            yield operator
            process.terminate()
            assert process.wait(30) == 0
            assert "Traceback" not in (directory / "log").read_text()
        finally:
            process.kill()
            operator.proxy.shutdown()


@pytest.fixture
async def api(operator, monkeypatch):
    """A client for running a second replica's components in the test process."""
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(operator.api_port))
    client = InClusterClient(operator.directory)
    yield client
    await client.close()
