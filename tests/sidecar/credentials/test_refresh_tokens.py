"""OAuth 2 refresh tokens in a real Vault, against a provider that rotates them and detects reuse (RFC 9700, 4.14.2)."""

import asyncio
import json
import secrets
from urllib.parse import parse_qsl

import pytest
from aiohttp import encode_basic_auth, web

from outgate_sidecar.credentials.backend_factories import create_file_backend
from tests.support.credentials import (
    build_credential_spec,
    create_pod_backend,
    create_root_backend,
    get_secret_path,
    grant_vault_access,
)
from tests.support.prerequisites import wait_until


class RotatingProvider:
    def __init__(self):
        self.refresh_token = "refresh-first"
        self.access_token = None
        self.requests = []
        self.on_refresh = lambda: None

    async def handle(self, request):
        form = dict(parse_qsl(await request.text()))
        self.requests.append((request.headers.get("authorization"), form))
        if form["grant_type"] != "refresh_token" or form["refresh_token"] != self.refresh_token:
            self.refresh_token = None
            return web.json_response({"error": "invalid_grant"}, status=400)
        self.refresh_token, self.access_token = secrets.token_hex(12), secrets.token_hex(12)
        self.on_refresh()
        tokens = {"access_token": self.access_token, "refresh_token": self.refresh_token}
        return web.json_response(tokens | {"token_type": "Bearer", "expires_in": 3600})


@pytest.fixture
async def provider(credential_env):
    provider = RotatingProvider()
    oauth2 = {"tokenUrl": await credential_env.start_server(provider.handle), "clientId": "agent"}
    provider.spec = build_credential_spec({"oauth2": oauth2 | {"refreshTokenKey": "refresh"}}, key=None)
    return provider


def read_stored_fields(vault, spec):
    return vault.call("GET", f"kv/data/{get_secret_path(spec)}")["data"]["data"]


async def test_concurrent_pods_redeem_each_refresh_token_once(vault, kubernetes, credential_env, provider):
    spec = provider.spec
    vault.put_secret(get_secret_path(spec), refresh="refresh-first", client_secret="client-secret", other={"a": [1]})
    grant_vault_access(vault, spec)
    clients = [credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec) for _ in range(4)]
    for refresh_count in (1, 2):
        authorizations = await asyncio.gather(*(client.get_authorization() for client in clients))
        assert (set(authorizations), len(provider.requests)) == ({f"Bearer {provider.access_token}"}, refresh_count)
        stored_fields = read_stored_fields(vault, spec)
        assert (stored_fields["refresh"], stored_fields["other"]) == (provider.refresh_token, {"a": [1]})
        assert all(client.is_masked(provider.refresh_token) for client in clients)
        for grant in [await client.get_grant() for client in clients]:
            grant.report_rejection()
    assert provider.requests[0][0] == encode_basic_auth("agent", "client-secret")


async def test_rotated_token_is_stored_after_a_vault_outage(vault, credential_env, provider):
    spec, vault_proxy = provider.spec, await credential_env.start_vault_proxy(vault)
    vault.put_secret(get_secret_path(spec), refresh="refresh-first")

    async def fail_while_token_is_unsaved(request):
        if "/kv/" in request.path:
            vault_proxy.override_handler = None
        return web.Response(status=502)

    provider.on_refresh = lambda: setattr(vault_proxy, "override_handler", fail_while_token_is_unsaved)
    client = credential_env.start_client(create_root_backend(vault, vault_proxy.address), spec)
    assert await client.get_authorization() == f"Bearer {provider.access_token}"
    assert read_stored_fields(vault, spec)["refresh"] == provider.refresh_token
    # With no client_secret field, the client is public.
    assert provider.requests == [
        (None, {"grant_type": "refresh_token", "refresh_token": "refresh-first", "client_id": "agent"})
    ]


async def test_token_is_not_redeemed_without_write_access(vault, kubernetes, credential_env, provider):
    spec = provider.spec
    vault.put_secret(get_secret_path(spec), refresh="refresh-first")
    grant_vault_access(vault, spec | {"credentials": build_credential_spec(path=get_secret_path(spec))["credentials"]})
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec)
    assert "outgate vault-policy" in await client.get_refusal_detail()
    assert provider.requests == []


async def test_administrators_new_token_replaces_a_revoked_one(vault, credential_env, provider):
    spec = provider.spec
    vault.put_secret(get_secret_path(spec), refresh="revoked-token")
    client = credential_env.start_client(create_root_backend(vault), spec)
    assert "invalid_grant" in await client.get_refusal_detail()
    provider.refresh_token = "from-the-administrator"
    vault.put_secret(get_secret_path(spec), refresh=provider.refresh_token)
    assert await wait_until(client.get_authorization) == f"Bearer {provider.access_token}"


async def test_secrets_file_keeps_a_rotated_token_in_memory(credential_env, provider, caplog):
    backend = create_file_backend(json.dumps({"api": {"refresh": "refresh-first"}}).encode())
    client = credential_env.start_client(backend, provider.spec)
    (await client.get_grant()).report_rejection()
    assert await client.get_authorization() == f"Bearer {provider.access_token}"
    assert len(provider.requests) == 2
    assert "the secrets file is out of date" in caplog.text
