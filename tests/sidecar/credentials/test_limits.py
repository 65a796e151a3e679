"""Oversized secrets and responses, and timeouts of Vault and of token endpoints."""

import asyncio
import json
import socket

from aiohttp import web

from outgate.secret import Secret
from outgate_sidecar.credentials import backend_factories, grant_cache, grant_request
from outgate_sidecar.credentials.vault import api, transport
from outgate_sidecar.http import token_client
from tests.support.credentials import build_credential_spec
from tests.support.prerequisites import wait_until
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer, wait_forever


def create_backend(address):
    return backend_factories.create_vault_backend_with_token(address, Secret(b"a-token"))


async def test_oversized_secret_is_refused(credential_env):
    longest = "x" * grant_request.MAX_SECRET_BYTES
    client_at_limit, client_over_limit = (
        credential_env.start_client(
            backend_factories.create_file_backend(json.dumps({"api": secret}).encode()), build_credential_spec()
        )
        for secret in (longest, longest + "x")
    )
    assert await client_at_limit.has_authorization(f"Bearer {longest}")
    assert "64 KiB" in await client_over_limit.get_refusal_detail()


async def test_vault_response_timeout_causes_refusal(credential_env, monkeypatch):
    monkeypatch.setattr(api, "RESPONSE_TIMEOUT_SECONDS", 0.1)
    assert (
        "request to Vault timed out"
        in await credential_env.start_client(
            create_backend(await credential_env.start_server(wait_forever)), build_credential_spec()
        ).get_refusal_detail()
    )


async def test_vault_connect_timeout_causes_refusal(credential_env, monkeypatch):
    monkeypatch.setattr(transport, "CONNECT_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(api, "RESPONSE_TIMEOUT_SECONDS", 2 * grant_cache.FETCH_TIMEOUT_SECONDS)
    # One connection fills this backlog, and Linux ignores the next.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        client = credential_env.start_client(
            create_backend(f"http://127.0.0.1:{listener.getsockname()[1]}"), build_credential_spec()
        )
        assert "request to Vault timed out" in await client.get_refusal_detail()


async def test_concurrent_vault_requests_are_limited_to_four(credential_env):
    request_paths, release = [], asyncio.Event()

    async def respond_when_released(request):
        request_paths.extend([request.path] if "/kv/" in request.path else [])
        await release.wait()
        return web.json_response({"data": {"data": {"token": "a-secret"}}})

    names = [f"api-{index}" for index in range(8)]
    spec = build_credential_spec() | {
        "credentials": [build_credential_spec()["credentials"][0] | {"name": name} for name in names],
        "http": [{"name": name, "hosts": [f"{name}.test"], "credential": name} for name in names],
    }
    client = credential_env.start_client(create_backend(await credential_env.start_server(respond_when_released)), spec)
    authorizations = asyncio.gather(*map(client.get_authorization, names))
    await wait_until(lambda: len(request_paths) >= 4)
    await asyncio.sleep(0.2)
    assert len(request_paths) == 4
    release.set()
    assert await authorizations == ["Bearer a-secret"] * 8


async def test_unresponsive_vault_does_not_block_close(credential_env, monkeypatch):
    monkeypatch.setattr(grant_cache, "CLOSE_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(api, "RESPONSE_TIMEOUT_SECONDS", 60)
    request_paths = []

    async def respond_with_lease(request):
        request_paths.append(request.path)
        if "revoke" in request.path:
            await wait_forever()
        return web.json_response({"data": {"token": "a-secret"}, "lease_id": "kv/a/1", "lease_duration": 3600})

    client = credential_env.start_client(
        create_backend(await credential_env.start_server(respond_with_lease)), build_credential_spec(dynamic={})
    )
    await client.get_grant()
    await asyncio.wait_for(client.grant_cache.close(), 20)
    await wait_until(lambda: "revoke" in str(request_paths))


async def get_token_endpoint_refusal(directory, endpoint):
    async with UpstreamServer() as upstream:
        upstream.routes["/token"], url = endpoint, f"http://127.0.0.1:{upstream.port}"
        spec = build_credential_spec({"oauth2": {"tokenUrl": f"{url}/token", "clientId": "agent"}})
        spec["http"][0]["hosts"] = [url]
        async with start_sidecar(directory, spec, secrets={"api": "client-secret"}) as proxy:
            response = await proxy.client.get(url)
    assert (response.status_code, response.json()["reason"]) == (503, "credential-unavailable")
    return response.json()["detail"]


async def test_credential_fetch_timeout_causes_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(grant_cache, "FETCH_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(grant_cache, "CLOSE_TIMEOUT_SECONDS", 0.2)
    assert "timed out after" in await get_token_endpoint_refusal(tmp_path, wait_forever)


async def test_oversized_token_response_is_refused(tmp_path):
    async def respond_oversized(_):
        return web.json_response(
            {"access_token": "issued", "token_type": "bearer", "a": "x" * token_client.MAX_TOKEN_RESPONSE_BYTES}
        )

    assert f"over {token_client.MAX_TOKEN_RESPONSE_BYTES} bytes" in await get_token_endpoint_refusal(
        tmp_path, respond_oversized
    )
