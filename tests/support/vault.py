"""A real Vault on loopback, and a real Kubernetes API server for it to check logins with.

A test module imports the fixtures that it needs. Each test run has one of each server, so a test writes under
names of its own, and one that seals Vault does so inside `with vault.sealed():`.
"""

import atexit
import functools
import os
import re
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import pytest

from outgate.pod import VAULT_AUDIENCE, ServiceEndpoint
from tests.support.pki import Pki
from tests.support.prerequisites import require_program, reserve_port


class _Server:
    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="outgate-test-"))
        atexit.register(shutil.rmtree, self.directory, ignore_errors=True)
        self.log = self.directory / "log"
        self._processes: list[subprocess.Popen[bytes]] = []

    def _start_process(self, name: str, *arguments: str) -> None:
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                [require_program(name), *arguments], stdout=log, stderr=log, env={"HOME": str(self.directory)}
            )
        self._processes.append(process)
        atexit.register(lambda: (process.kill(), process.wait()))

    def _wait_until(self, predicate: Callable[[], object]) -> None:
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and all(process.poll() is None for process in self._processes):
            with suppress(httpx.HTTPError):
                if predicate():
                    return
            time.sleep(0.05)
        pytest.fail(f"the server did not start:\n{self.log.read_text()[-3000:]}")


class VaultServer(_Server):
    """`kv` is a KV 2 engine. `token` is the root token."""

    def __init__(self) -> None:
        super().__init__()
        listen = f"127.0.0.1:{reserve_port()}"
        self.address = f"http://{listen}"
        self.token = secrets.token_hex(16)
        self._client = httpx.Client(
            base_url=f"{self.address}/v1/", headers={"X-Vault-Token": self.token}, timeout=60, trust_env=False
        )
        self._start_process(
            "vault",
            *("server", "-dev", "-dev-no-store-token"),
            *(f"-dev-root-token-id={self.token}", f"-dev-listen-address={listen}"),
        )
        self._wait_until(lambda: "Unseal Key: " in self.log.read_text() and self.call("GET", "secret/config"))
        self._unseal_key = re.findall(r"Unseal Key: (\S+)", self.log.read_text())[0]
        self.mount("kv", "kv", version="2")

    @property
    def environment(self) -> dict[str, str]:
        """For the `vault` command and for `outgate run`."""
        path = f"{Path(require_program('vault')).parent}{os.pathsep}{os.environ['PATH']}"
        return {"VAULT_ADDR": self.address, "VAULT_TOKEN": self.token, "PATH": path, "HOME": str(self.directory)}

    def call(self, method: str, path: str, /, **body: Any) -> dict[str, Any]:
        response = self._client.request(method, path, json=body or None)
        if response.is_error:
            raise httpx.HTTPStatusError(response.text, request=response.request, response=response)
        return response.json() if response.content else {}

    def write(self, path: str, /, **body: Any) -> dict[str, Any]:
        return self.call("POST", path, **body)

    def list_keys(self, path: str) -> list[str]:
        response = self._client.request("LIST", path)
        return [] if response.status_code == 404 else response.raise_for_status().json()["data"]["keys"]

    def mount(self, path: str, engine: str, **options: str) -> None:
        self.write(f"sys/mounts/{path}", type=engine, options=options)
        if options.get("version") == "2":
            self._wait_until(lambda: self.call("GET", f"{path}/config"))

    def put_secret(self, path: str, /, **fields: Any) -> None:
        """Stores a secret in `kv`."""
        self.write(f"kv/data/{path}", data=fields)

    @contextmanager
    def sealed(self) -> Iterator[None]:
        self.write("sys/seal")
        try:
            yield
        finally:
            self.write("sys/unseal", key=self._unseal_key)
            self._wait_until(lambda: self.call("GET", "kv/config"))


class KubernetesApiServer(_Server):
    """An API server with no nodes, which issues and reviews service account tokens in the namespace `default`."""

    def __init__(self) -> None:
        super().__init__()
        self.pki = Pki(self.directory / "pki")
        etcd, peer = (f"http://127.0.0.1:{reserve_port()}" for _ in range(2))
        port, serving_pem, signing_pem = (
            reserve_port(),
            self.pki.issue_certificate("127.0.0.1"),
            self.pki.issue_certificate("accounts.test"),
        )
        self.address = f"https://127.0.0.1:{port}"
        self.token = secrets.token_hex(16)
        (self.directory / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self._start_process(
            "etcd",
            *(f"--data-dir={self.directory}/etcd", "--unsafe-no-fsync", f"--listen-peer-urls={peer}"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        )
        self._start_process(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={serving_pem}", f"--tls-private-key-file={serving_pem}"),
            *(f"--service-account-key-file={signing_pem}", f"--service-account-signing-key-file={signing_pem}"),
            *("--service-account-issuer=https://kubernetes.default.svc", "--service-cluster-ip-range=10.0.0.0/24"),
            f"--token-auth-file={self.directory}/tokens.csv",
        )
        self._client = httpx.Client(
            base_url=f"{self.address}/api/v1/namespaces/default/serviceaccounts",
            headers={"Authorization": f"Bearer {self.token}"},
            verify=self.pki.create_client_context(),
            timeout=60,
            trust_env=False,
        )
        self._wait_until(lambda: self._client.post("", json={"metadata": {"name": "ready"}}).is_success)

    def issue_jwt(self, account: str, audience: str = VAULT_AUDIENCE) -> str:
        """Issue a token for `account`, creating the account if necessary."""
        self._client.post("", json={"metadata": {"name": account}})
        response = self._client.post(f"{account}/token", json={"spec": {"audiences": [audience]}})
        return response.raise_for_status().json()["status"]["token"]

    def delete_account(self, account: str) -> None:
        """Delete `account`, so that its tokens fail TokenReview."""
        self._client.delete(account).raise_for_status()

    def enable_vault_auth(self, vault: VaultServer, mount: str) -> None:
        vault.write(f"sys/auth/{mount}", type="kubernetes")
        vault.write(
            f"auth/{mount}/config",
            kubernetes_host=self.address,
            kubernetes_ca_cert=self.pki.pem,
            token_reviewer_jwt=self.issue_jwt("vault", "https://kubernetes.default.svc"),
            disable_local_ca_jwt=True,
        )

    def create_vault_link(self, vault: VaultServer, account: str) -> ServiceEndpoint:
        """Return the Vault endpoint that admission would configure for a pod that runs as `account`."""
        file = self.directory / f"{account}.jwt"
        file.write_text(self.issue_jwt(account))
        return ServiceEndpoint(vault.address, str(file))


@functools.cache
def _get_shared_vault() -> VaultServer:
    return VaultServer()


@functools.cache
def _get_shared_kubernetes() -> KubernetesApiServer:
    server = KubernetesApiServer()
    server.enable_vault_auth(_get_shared_vault(), "kubernetes")
    return server


@pytest.fixture(scope="session", name="vault")
def vault_fixture() -> VaultServer:
    return _get_shared_vault()


@pytest.fixture(scope="session", name="kubernetes")
def kubernetes_fixture() -> KubernetesApiServer:
    """`vault` trusts it at the auth mount `kubernetes`."""
    return _get_shared_kubernetes()
