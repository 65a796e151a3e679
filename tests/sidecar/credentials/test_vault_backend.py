"""Reading from a real Vault, including while it is sealed or unreachable."""

import asyncio
import subprocess
import sys
import time

import pytest
from aiohttp import web
from prometheus_client import REGISTRY

from outgate.secret import Secret
from outgate_sidecar.credentials import secret_cache
from outgate_sidecar.credentials.backend_factories import create_empty_backend, create_vault_backend_with_token
from tests.support.credentials import (
    CredentialClient,
    build_credential_spec,
    create_root_backend,
    generate_unique_name,
    get_secret_path,
)
from tests.support.pki import Pki
from tests.support.prerequisites import reserve_port, wait_until


@pytest.fixture
def spec(vault):
    spec = build_credential_spec()
    vault.put_secret(get_secret_path(spec), token="first-secret")
    return spec


@pytest.mark.parametrize("version", [1, 2])
async def test_nested_mount_and_data_prefix_resolve_to_correct_secret(vault, credential_env, version):
    mount = f"{generate_unique_name()}/kv"
    vault.mount(mount, "kv", version=str(version))
    for path, value in (("x", "the-wrong-one"), ("data/x", "the-right-one")):
        if version == 1:
            vault.write(f"{mount}/{path}", token=value)
        else:
            vault.write(f"{mount}/data/{path}", data={"token": value})
    client = credential_env.start_client(
        create_root_backend(vault), build_credential_spec(mount=mount, path="data/x", kvVersion=version)
    )
    assert await client.get_authorization() == "Bearer the-right-one"


async def test_rotated_secret_is_refreshed_and_both_values_stay_masked(vault, credential_env, spec):
    client = credential_env.start_client(create_root_backend(vault), spec)
    assert await client.get_authorization() == "Bearer first-secret"
    vault.put_secret(get_secret_path(spec), token="second-secret")
    await wait_until(lambda: client.has_authorization("Bearer second-secret"))
    assert client.is_masked("first-secret")
    assert client.is_masked("second-secret")


async def test_a_secret_that_has_not_changed_keeps_its_grant(vault, credential_env, spec):
    vault_proxy = await credential_env.start_vault_proxy(vault)
    client = credential_env.start_client(create_root_backend(vault, vault_proxy.address), spec)
    grant = await client.get_grant()
    assert client.grant_cache.get_cached(client.rules["api"]) is grant
    await wait_until(lambda: len(vault_proxy.get_request_headers(get_secret_path(spec))) >= 3)
    client.configure(spec)
    assert await client.get_grant() is grant


async def test_a_secret_is_masked_before_its_first_use(vault, credential_env, spec):
    client = credential_env.start_client(create_root_backend(vault), spec)
    assert await wait_until(lambda: client.is_masked("first-secret"))


async def test_a_deleted_secret_stops_being_sent(vault, credential_env, spec):
    client = credential_env.start_client(create_root_backend(vault), spec)
    await client.get_grant()
    vault.call("DELETE", f"kv/data/{get_secret_path(spec)}")
    await wait_until(lambda: client.has_authorization(None))
    assert "404" in await client.get_refusal_detail()


async def test_an_edited_credential_takes_effect_at_once(vault, credential_env, spec):
    client = credential_env.start_client(create_root_backend(vault), spec)
    await client.get_grant()
    spec["credentials"][0]["vault"]["path"] = path = generate_unique_name()
    vault.put_secret(path, token="other-secret")
    client.configure(spec)
    assert await client.get_authorization() == "Bearer other-secret"


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"other": "long-secret"}, 'no text field "token"'),
        ({"token": {"nested": "long-secret"}}, 'no text field "token"'),
        ({"token": "abc"}, "so that it can be masked"),
        ({"token": "long-secret\r\nx-admin: 1"}, "control character"),
    ],
)
async def test_a_secret_that_cannot_be_used_is_refused_and_not_shown(
    vault, credential_env, spec, caplog, fields, expected_message
):
    vault.put_secret(get_secret_path(spec), **fields)
    detail = await credential_env.start_client(create_root_backend(vault), spec).get_refusal_detail()
    assert expected_message in detail
    assert "long-secret" not in detail + caplog.text


async def test_seal_clears_cache_within_five_seconds_and_unseal_recovers(vault, credential_env, spec):
    spec["vault"]["refresh"] = "2m"
    client = credential_env.start_client(create_root_backend(vault), spec)
    await client.get_grant()
    with vault.sealed():
        await wait_until(lambda: client.grant_cache.get_cached(client.rules["api"]) is None, timeout_seconds=5)
        assert client.grant_cache.sealed
        assert "Vault is sealed" in await client.get_refusal_detail()
        assert REGISTRY.get_sample_value("outgate_vault_sealed") == 1
    await wait_until(lambda: client.has_authorization("Bearer first-secret"))
    assert not client.grant_cache.sealed
    assert REGISTRY.get_sample_value("outgate_vault_sealed") == 0


async def test_retries_against_sealed_vault_are_rate_limited(vault, credential_env, spec):
    vault_proxy = await credential_env.start_vault_proxy(vault)
    with vault.sealed():
        client = credential_env.start_client(create_root_backend(vault, vault_proxy.address), spec)
        for _ in range(200):
            assert "Vault is sealed" in await client.get_refusal_detail()
    assert len(vault_proxy.get_request_headers(get_secret_path(spec))) < 20


async def test_response_in_flight_during_seal_is_discarded(vault, credential_env, spec):
    vault_proxy = await credential_env.start_vault_proxy(vault)
    client = credential_env.start_client(create_root_backend(vault, vault_proxy.address), spec)
    await client.get_grant()
    read_started, release = asyncio.Event(), asyncio.Event()

    async def delay_response(request):
        vault_proxy.override_handler = None
        response = await vault_proxy.handle(request)
        if request.path.endswith("/late"):
            read_started.set()
            await release.wait()
        elif not read_started.is_set():
            vault_proxy.override_handler = delay_response
        return response

    vault.put_secret(f"{get_secret_path(spec)}/late", token="late-secret")
    spec["credentials"][0]["vault"]["path"] += "/late"
    vault_proxy.override_handler = delay_response
    client.configure(spec)
    refusal_task = asyncio.create_task(client.get_refusal_detail())
    await read_started.wait()
    with vault.sealed():
        await wait_until(lambda: client.grant_cache.sealed)
        release.set()
        assert "Vault is sealed" in await refusal_task


async def _abort_connection(request):
    request.transport.abort()
    return web.Response()


async def _respond_with_503(request):
    return web.Response(status=503, text="no healthy upstream")


@pytest.mark.parametrize("failure_handler", [_abort_connection, _respond_with_503])
async def test_cached_secret_is_usable_during_outage_until_max_stale_seconds(
    vault, credential_env, spec, monkeypatch, failure_handler
):
    vault_proxy = await credential_env.start_vault_proxy(vault)
    client = credential_env.start_client(create_root_backend(vault, vault_proxy.address), spec)
    await client.get_grant()
    vault_proxy.override_handler, read_count = (
        failure_handler,
        len(vault_proxy.get_request_headers(get_secret_path(spec))),
    )
    await wait_until(lambda: len(vault_proxy.get_request_headers(get_secret_path(spec))) > read_count)
    await wait_until(lambda: REGISTRY.get_sample_value("outgate_vault_reachable") == 0)

    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + secret_cache.MAX_STALE_SECONDS - 60)
    assert await client.get_authorization() == "Bearer first-secret"
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 300)
    assert "Vault" in await client.get_refusal_detail()
    assert not client.grant_cache.sealed
    vault_proxy.override_handler = None
    await wait_until(lambda: client.has_authorization("Bearer first-secret"))


async def test_unreachable_vault_without_cached_secret_causes_refusal(vault, credential_env, spec):
    client = credential_env.start_client(create_root_backend(vault, f"http://127.0.0.1:{reserve_port()}"), spec)
    assert "cannot be reached" in await client.get_refusal_detail()


async def test_redirect_is_not_followed(vault, credential_env, spec):
    vault_proxy, redirect_target = (
        await credential_env.start_vault_proxy(vault),
        await credential_env.start_vault_proxy(vault),
    )

    async def redirect(request):
        return web.Response(status=307, headers={"location": redirect_target.address + request.path})

    vault_proxy.override_handler = redirect
    assert (
        "307"
        in await credential_env.start_client(create_root_backend(vault, vault_proxy.address), spec).get_refusal_detail()
    )
    assert not redirect_target.requests


async def test_proxy_and_token_variables_are_ignored(vault, credential_env, spec, monkeypatch):
    proxy = await credential_env.start_vault_proxy(vault)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", proxy.address)
    monkeypatch.setenv("VAULT_TOKEN", vault.token)
    assert (
        "403"
        in await credential_env.start_client(
            create_vault_backend_with_token(vault.address, Secret(b"not-a-token")), spec
        ).get_refusal_detail()
    )
    assert not proxy.requests


async def test_tls_is_verified_by_the_given_ca_and_by_name(vault, credential_env, spec, tmp_path):
    pki, untrusted_pki = Pki(tmp_path / "ours"), Pki(tmp_path / "theirs")
    vault_proxy = await credential_env.start_vault_proxy(vault, pki.create_server_context("127.0.0.1"))
    wrong_name_proxy = await credential_env.start_vault_proxy(vault, pki.create_server_context("other.test"))
    for address, ca in (
        (vault_proxy.address, untrusted_pki.file),
        (vault_proxy.address, None),
        (wrong_name_proxy.address, pki.file),
    ):
        client = CredentialClient(create_root_backend(vault, address, ca), spec)
        assert "not trusted" in await client.get_refusal_detail()
        await client.grant_cache.close()
    assert not vault_proxy.requests + wrong_name_proxy.requests
    assert await credential_env.start_client(
        create_root_backend(vault, vault_proxy.address, pki.file), spec
    ).has_authorization("Bearer first-secret")


async def test_user_supplied_token_is_not_revoked(vault, credential_env, spec):
    token = vault.write("auth/token/create")["auth"]["client_token"]
    client = credential_env.start_client(create_vault_backend_with_token(vault.address, Secret(token.encode())), spec)
    await client.get_grant()
    await client.grant_cache.close()
    assert vault.write("auth/token/lookup", token=token)["data"]["id"] == token
    assert "session has ended" in await client.get_refusal_detail()


async def test_empty_backend_refusal_names_vault_address_setting(credential_env):
    assert (
        "vault.address"
        in await credential_env.start_client(create_empty_backend(), build_credential_spec()).get_refusal_detail()
    )


def test_grant_cache_import_loads_no_large_library():
    code = "import sys; from outgate_sidecar.credentials import backend_factories, grant_cache; print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "outgate_sidecar.credentials.vault.backend" in loaded_modules
    assert not {"hvac", "requests", "asyncssh", "awscrt", "joserfc", "yaml", "prometheus_client"} & set(loaded_modules)


async def test_request_is_retried_after_412_from_a_stale_node(vault, credential_env):
    spec, vault_proxy = build_credential_spec(), await credential_env.start_vault_proxy(vault)
    vault.put_secret(get_secret_path(spec), token="replicated-secret")

    async def report_missing_index(request):
        if vault_proxy.get_request_headers(get_secret_path(spec))[1:]:
            vault_proxy.override_handler = None
        return web.json_response({"errors": ["required index state not present"]}, status=412)

    vault_proxy.override_handler = report_missing_index
    client = credential_env.start_client(create_root_backend(vault, vault_proxy.address), spec)
    assert await client.get_authorization() == "Bearer replicated-secret"
