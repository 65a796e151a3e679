"""Logging in to a real Vault with a token from a real Kubernetes API server."""

import asyncio
from pathlib import Path

import httpx
import pytest
from prometheus_client import REGISTRY

from outgate.pod import ServiceEndpoint
from outgate_sidecar.credentials.backend_factories import create_vault_backend_with_login
from tests.support.credentials import (
    build_credential_spec,
    create_pod_backend,
    generate_unique_name,
    get_secret_path,
    grant_vault_access,
)
from tests.support.prerequisites import wait_until


@pytest.fixture
def spec(vault, kubernetes):
    spec = build_credential_spec()
    vault.put_secret(get_secret_path(spec), token="first-secret")
    grant_vault_access(vault, spec)
    return spec


def is_token_valid(vault, token):
    try:
        return bool(vault.write("auth/token/lookup", token=token))
    except httpx.HTTPStatusError:
        return False


async def test_concurrent_cache_misses_cause_one_login_and_one_read(vault, kubernetes, credential_env, spec):
    spec["vault"]["refresh"] = "2m"
    vault_proxy = await credential_env.start_vault_proxy(vault)
    logins = {"operation": "login", "outcome": "ok"}
    initial_count = REGISTRY.get_sample_value("outgate_vault_requests_total", logins) or 0
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec, vault_proxy.address), spec)
    assert await asyncio.gather(*(client.get_authorization() for _ in range(200))) == ["Bearer first-secret"] * 200
    assert (
        len(vault_proxy.get_request_headers("/login"))
        == len(vault_proxy.get_request_headers(get_secret_path(spec)))
        == 1
    )
    assert REGISTRY.get_sample_value("outgate_vault_requests_total", logins) == initial_count + 1


async def test_a_forbidden_path_causes_no_login_loop(vault, kubernetes, credential_env, spec):
    spec["credentials"][0]["vault"]["path"] = path = generate_unique_name()
    vault.put_secret(path, token="not-for-this-pod")
    vault_proxy = await credential_env.start_vault_proxy(vault)
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec, vault_proxy.address), spec)
    attempts = 0
    while len(vault_proxy.get_request_headers(path)) < 2:
        for detail in await asyncio.gather(*(client.get_refusal_detail() for _ in range(200))):
            assert f"403 for kv/data/{path}" in detail
        attempts += 200
        await asyncio.sleep(0.2)
    assert len(vault_proxy.get_request_headers("/login")) == 1
    assert len(vault_proxy.get_request_headers(path)) < attempts / 20


async def test_a_wrong_audience_names_role_mount_and_audience_and_never_the_jwt(
    vault, kubernetes, credential_env, spec, caplog
):
    role = spec["vault"]["role"]
    grant_vault_access(vault, spec, audience="something-else")
    link = kubernetes.create_vault_link(vault, role)
    detail = await credential_env.start_client(create_vault_backend_with_login(link), spec).get_refusal_detail()
    assert f'role "{role}" at mount "kubernetes" with audience "outgate-vault"' in detail
    assert "aud" in detail.partition("(")[2]
    assert role in caplog.text
    assert not any(part in detail + caplog.text for part in Path(link.token_file).read_text().split("."))


async def test_another_service_account_cannot_use_the_role(vault, kubernetes, credential_env, spec):
    client = credential_env.start_client(
        create_vault_backend_with_login(kubernetes.create_vault_link(vault, generate_unique_name())), spec
    )
    assert "not authorized" in await client.get_refusal_detail()


async def test_login_and_secret_can_be_in_different_namespaces(vault, kubernetes, credential_env, spec):
    spec["vault"]["namespace"] = "platform"
    vault.put_secret("inherited", token="second-secret")
    spec["credentials"].append(build_credential_spec(path="inherited")["credentials"][0] | {"name": "other"})
    spec["credentials"][0]["vault"]["namespace"] = "platform/team"
    vault_proxy = await credential_env.start_vault_proxy(vault)
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec, vault_proxy.address), spec)
    assert await client.get_authorization() == "Bearer first-secret"
    await wait_until(lambda: vault_proxy.get_request_headers("/inherited"))
    await client.grant_cache.close()
    for path_suffix, namespace in {
        "/login": "platform",
        "/inherited": "platform",
        "/revoke-self": "platform",
        get_secret_path(spec): "platform/team",
    }.items():
        assert {headers["X-Vault-Namespace"] for headers in vault_proxy.get_request_headers(path_suffix)} == {namespace}


async def test_the_auth_mount_is_settable(vault, kubernetes, credential_env, spec):
    spec["vault"]["authMount"] = mount = f"clusters/{generate_unique_name()}"
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec)
    assert f'mount "{mount}"' in await client.get_refusal_detail()
    kubernetes.enable_vault_auth(vault, mount)
    grant_vault_access(vault, spec)
    await wait_until(lambda: client.has_authorization("Bearer first-secret"))


async def test_a_revoked_token_is_replaced_and_the_last_is_revoked_on_exit(vault, kubernetes, credential_env, spec):
    vault_proxy = await credential_env.start_vault_proxy(vault)
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec, vault_proxy.address), spec)
    await client.get_grant()
    first_token = vault_proxy.get_request_headers(get_secret_path(spec))[-1]["X-Vault-Token"]
    vault.write("auth/token/revoke", token=first_token)
    vault.put_secret(get_secret_path(spec), token="second-secret")
    await wait_until(lambda: client.has_authorization("Bearer second-secret"))
    second_token = vault_proxy.get_request_headers(get_secret_path(spec))[-1]["X-Vault-Token"]
    assert is_token_valid(vault, second_token)
    await client.grant_cache.close()
    assert not is_token_valid(vault, second_token)


async def test_role_change_clears_cached_secrets(vault, kubernetes, credential_env, spec):
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec)
    await client.get_grant()
    client.configure(spec | {"vault": {"role": "nobody"}})
    assert 'role "nobody"' in await client.get_refusal_detail()


async def test_deleted_vault_policy_makes_credential_unavailable(vault, kubernetes, credential_env, spec):
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec)
    await client.get_grant()
    vault.call("DELETE", f"sys/policies/acl/outgate-{spec['vault']['role']}")
    await wait_until(lambda: client.has_authorization(None))
    assert "403" in await client.get_refusal_detail()


async def test_a_missing_role_or_token_file_is_named(vault, credential_env, spec, tmp_path):
    link = ServiceEndpoint(vault.address, str(tmp_path / "absent"))
    assert (
        "token for Vault cannot be read"
        in await credential_env.start_client(create_vault_backend_with_login(link), spec).get_refusal_detail()
    )
    assert (
        "vault.role"
        in await credential_env.start_client(
            create_vault_backend_with_login(link), spec | {"vault": None}
        ).get_refusal_detail()
    )
