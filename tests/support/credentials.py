"""A `GrantCache` without a sidecar, and a proxy for Vault that records requests and injects failures."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from ssl import SSLContext
from typing import Any

import aiohttp
import msgspec
import pytest
from aiohttp import web

from outgate.loader.compiler import compile_policy
from outgate.loader.vault_policy import compute_minimal_access
from outgate.model.spec import Spec
from outgate.policy.hosts import parse_destination
from outgate.policy.rules import Rule
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate_sidecar.credentials.backend import SecretBackend
from outgate_sidecar.credentials.backend_factories import (
    create_vault_backend_with_login,
    create_vault_backend_with_token,
)
from outgate_sidecar.credentials.grant_cache import GrantCache
from outgate_sidecar.masking.registry import SecretRegistry
from tests.support.prerequisites import reserve_port
from tests.support.vault import KubernetesApiServer, VaultServer

HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx"


def generate_unique_name() -> str:
    return f"t{secrets.token_hex(5)}"


def build_credential_spec(
    inject: dict[str, Any] | None = None, *, extra: dict[str, Any] | None = None, **vault: Any
) -> dict[str, Any]:
    """A spec with the credential `api`, and the rule `api` that sends it to api.test."""
    name = generate_unique_name()
    source = {"mount": "kv", "path": name, "key": "token", **vault}
    source = {field: value for field, value in source.items() if value is not None}
    return {
        "serviceAccounts": [name],
        "vault": {"role": name, "refresh": "1s"},
        "credentials": [{"name": "api", "vault": source, "inject": inject or {"bearer": {}}, **(extra or {})}],
        "http": [{"name": "api", "hosts": ["api.test"], "credential": "api"}],
    }


def build_ssh_credential_spec(credential: dict[str, Any], **rule: Any) -> dict[str, Any]:
    defaults = {
        "hosts": ["ssh.test"],
        "users": ["deploy"],
        "anyCommand": True,
        "class": "write",
        "hostKeys": [HOST_KEY],
    }
    return build_credential_spec() | {
        "credentials": [{"name": "api", **credential}],
        "http": [],
        "ssh": [{"name": "api", "credential": "api", **defaults, **rule}],
    }


def get_secret_path(spec: dict[str, Any]) -> str:
    return spec["credentials"][0]["vault"]["path"]


def create_root_backend(vault: VaultServer, address: str | None = None, ca_file: Any = None) -> SecretBackend:
    return create_vault_backend_with_token(address or vault.address, Secret(vault.token.encode()), ca_file)


def grant_vault_access(vault: VaultServer, spec: dict[str, Any], **role: Any) -> None:
    """Grant the service account of `spec` exactly the access that `outgate vault-policy` prints."""
    access = compute_minimal_access(msgspec.convert(spec, Spec), "default")
    vault.write(f"sys/policies/acl/{access.name}", policy="".join(access.policies.values()))
    vault.write(access.role_path, **{**access.role, **role})


def create_pod_backend(
    vault: VaultServer, kubernetes: KubernetesApiServer, spec: dict[str, Any], address: str | None = None
) -> SecretBackend:
    link = kubernetes.create_vault_link(vault, spec["serviceAccounts"][0])
    return create_vault_backend_with_login(msgspec.structs.replace(link, url=address or link.url))


class CredentialClient:
    """Uses a `GrantCache` as the gate and the relay do."""

    def __init__(self, backend: SecretBackend, spec: dict[str, Any]) -> None:
        self.masks = SecretRegistry()
        self.grant_cache = GrantCache(backend, self.masks, _fetch_json)
        self.configure(spec)

    def configure(self, spec: dict[str, Any]) -> None:
        compiled = compile_policy(msgspec.convert(spec, Spec))
        self.rules: dict[str, Rule] = {rule.name: rule for rules in compiled.rules.values() for rule in rules}
        self.grant_cache.configure(compiled.spec, "session-7")

    async def get_grant(self, rule: str = "api") -> Any:
        return self.grant_cache.get_cached(self.rules[rule]) or await self.grant_cache.fetch(self.rules[rule])

    async def build_request(
        self, target: str = "/", headers: dict[bytes, bytes] | None = None, rule: str = "api"
    ) -> HttpAction:
        request = HttpAction(parse_destination("https", "api.test"), "GET", target, dict(headers or {}))
        (await self.get_grant(rule)).attach(request, None)
        return request

    async def get_authorization(self, rule: str = "api") -> str | None:
        """None if the credential is refused."""
        try:
            return (await self.build_request(rule=rule)).headers[b"authorization"].decode()
        except ActionRefusedError:
            return None

    async def has_authorization(self, authorization: str | None) -> bool:
        return await self.get_authorization() == authorization

    async def get_refusal_detail(self, rule: str = "api") -> str:
        with pytest.raises(ActionRefusedError) as raised:
            await self.get_grant(rule)
        assert raised.value.reason is Reason.CREDENTIAL_UNAVAILABLE
        return raised.value.detail

    def is_masked(self, value: str) -> bool:
        return self.masks.mask(value.encode()) == b"*" * len(value.encode())


async def _fetch_json(rule: Rule, url: str, method: str, headers: dict[str, str], body: bytes) -> tuple[int, bytes]:
    async with aiohttp.request(method, url, headers=headers, data=body) as response:
        return response.status, await response.read()


Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class CredentialFixture:
    """Starts clients and servers, and stops them when the test ends."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack

    def start_client(self, backend: SecretBackend, spec: dict[str, Any]) -> CredentialClient:
        client = CredentialClient(backend, spec)
        run_task = asyncio.create_task(client.grant_cache.run())

        async def stop() -> None:
            assert not run_task.done(), run_task.exception()
            run_task.cancel()
            await client.grant_cache.close()

        self._stack.push_async_callback(stop)
        return client

    async def start_server(self, handler: Handler, tls: SSLContext | None = None) -> str:
        runner = web.ServerRunner(web.Server(handler, auto_decompress=False), shutdown_timeout=0.1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        port = reserve_port()
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        return f"{'https' if tls else 'http'}://127.0.0.1:{port}"

    async def start_vault_proxy(self, vault: VaultServer, tls: SSLContext | None = None) -> VaultProxy:
        vault_proxy = VaultProxy(vault)
        vault_proxy.address = await self.start_server(vault_proxy.handle, tls)
        return vault_proxy


@asynccontextmanager
async def open_credential_fixture() -> AsyncIterator[CredentialFixture]:
    async with AsyncExitStack() as stack:
        yield CredentialFixture(stack)


class VaultProxy:
    """Forwards requests to Vault unless `override_handler` is set. Drops the Enterprise-only namespace header."""

    address: str

    def __init__(self, vault: VaultServer) -> None:
        self._vault = vault
        self.override_handler: Handler | None = None
        self.requests: list[tuple[str, Any]] = []

    def get_request_headers(self, path_suffix: str) -> list[Any]:
        return [headers for path, headers in self.requests if path.endswith(path_suffix)]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.requests.append((request.path, request.headers))
        if self.override_handler:
            return await self.override_handler(request)
        headers = {name: value for name, value in request.headers.items() if name == "X-Vault-Token"}
        url = self._vault.address + request.raw_path
        async with aiohttp.request(request.method, url, headers=headers, data=await request.read()) as response:
            return web.Response(status=response.status, body=await response.read(), content_type="application/json")
