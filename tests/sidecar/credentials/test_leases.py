"""Dynamic secrets, from Vault's database engine and a real PostgreSQL."""

import asyncio
import time
from base64 import b64decode
from pathlib import Path

import asyncpg
import httpx
import pytest

from outgate_sidecar.credentials.backend_factories import create_vault_backend_with_login
from tests.support.credentials import (
    build_credential_spec,
    create_pod_backend,
    create_root_backend,
    get_secret_path,
    grant_vault_access,
)
from tests.support.prerequisites import wait_until


async def get_database_user(client):
    authorization = (await client.build_request()).headers[b"authorization"]
    user, password = b64decode(authorization.removeprefix(b"Basic ")).decode().split(":")
    assert client.is_masked(password)
    return user


@pytest.fixture
async def role_exists(postgres):
    connection = await asyncpg.connect(postgres)
    yield lambda user: connection.fetchval("SELECT count(*) = 1 FROM pg_roles WHERE rolname = $1", user)
    await connection.close()


async def test_lease_is_per_session_and_revoked_on_close(
    vault, kubernetes, build_leased_spec, credential_env, role_exists
):
    spec = build_leased_spec()
    grant_vault_access(vault, spec)
    first_client, second_client = (
        credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec),
        credential_env.start_client(create_root_backend(vault), spec),
    )
    first_user, second_user = await get_database_user(first_client), await get_database_user(second_client)
    assert first_user != second_user
    await first_client.grant_cache.close()
    assert (await role_exists(first_user), await role_exists(second_user)) == (False, True)
    await second_client.grant_cache.close()
    assert not await role_exists(second_user)


async def test_a_lease_is_revoked_when_its_credential_leaves_the_policy(
    vault, kubernetes, build_leased_spec, credential_env, role_exists
):
    spec = build_leased_spec()
    grant_vault_access(vault, spec)
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec)
    user = await get_database_user(client)
    client.configure(spec | {"credentials": [], "http": []})

    async def is_revoked():
        return not await role_exists(user)

    await wait_until(is_revoked)


async def test_long_lease_is_not_renewed_at_each_refresh_and_is_replaced_when_revoked(
    vault, kubernetes, build_leased_spec, credential_env, role_exists
):
    spec = build_leased_spec(ttl="10m")
    grant_vault_access(vault, spec)
    vault_proxy = await credential_env.start_vault_proxy(vault)
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec, vault_proxy.address), spec)
    user = await get_database_user(client)
    prefix = client.rules["api"].credential.vault.api_path
    (lease,) = (f"{prefix}/{name}" for name in vault.list_keys(f"sys/leases/lookup/{prefix}"))
    await wait_until(lambda: vault_proxy.get_request_headers("/leases/lookup")[1:])
    assert not vault.write("sys/leases/lookup", lease_id=lease)["data"]["last_renewal"]
    assert await get_database_user(client) == user
    vault.write("sys/leases/revoke", lease_id=lease, sync=True)

    async def is_replaced():
        return await role_exists(await get_database_user(client))

    await wait_until(is_replaced)


async def test_lease_is_renewed_after_a_third_of_its_duration(vault, kubernetes, build_leased_spec, credential_env):
    spec = build_leased_spec(ttl="9s")
    grant_vault_access(vault, spec)
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec)
    user = await get_database_user(client)
    prefix = client.rules["api"].credential.vault.api_path
    (lease,) = (f"{prefix}/{name}" for name in vault.list_keys(f"sys/leases/lookup/{prefix}"))
    await wait_until(lambda: vault.write("sys/leases/lookup", lease_id=lease)["data"]["last_renewal"])
    assert await get_database_user(client) == user


def test_least_privilege_policy_cannot_modify_leases_of_other_roles(vault, kubernetes, engine, build_leased_spec):
    own_spec, other_spec = build_leased_spec(), build_leased_spec()
    grant_vault_access(vault, own_spec)
    role = own_spec["vault"]["role"]
    token = vault.write("auth/kubernetes/login", role=role, jwt=kubernetes.issue_jwt(role))["auth"]["client_token"]
    other_lease_id = vault.call("GET", f"{engine}/{get_secret_path(other_spec)}")["lease_id"]
    with httpx.Client(base_url=f"{vault.address}/v1/sys/leases", headers={"X-Vault-Token": token}) as client:
        for verb in ("renew", "revoke"):
            assert client.post(f"{verb}/{other_lease_id}").status_code == 403
            assert (
                client.post(
                    f"{verb}/{engine}/{get_secret_path(own_spec)}/x", json={"lease_id": other_lease_id}
                ).status_code
                == 403
            )


async def test_short_tokens_short_leases_and_a_rotated_jwt_cause_no_failure(
    vault, kubernetes, build_leased_spec, credential_env, role_exists
):
    """Three cases share the twenty seconds: a KV secret, a lease longer than its token, and a lease that runs out."""
    spec = build_leased_spec()
    static_spec = build_credential_spec()
    vault.put_secret(get_secret_path(static_spec), token="stored-secret")
    spec["credentials"].append(static_spec["credentials"][0] | {"name": "stored"})
    spec["http"].append({"name": "stored", "hosts": ["other.test"], "credential": "stored"})
    grant_vault_access(vault, spec, token_ttl="2s", token_max_ttl="6s")
    account = spec["serviceAccounts"][0]
    link = kubernetes.create_vault_link(vault, account)
    short_token = credential_env.start_client(create_vault_backend_with_login(link), spec)
    short_lease = credential_env.start_client(create_root_backend(vault), build_leased_spec(ttl="4s", max_ttl="8s"))

    users = {short_token: set(), short_lease: set()}
    old_jwt = Path(link.token_file).read_text()
    start_time, rotated = time.monotonic(), False
    while (elapsed := time.monotonic() - start_time) < 20:
        assert await short_token.get_authorization("stored") == "Bearer stored-secret"
        for client, usernames in users.items():
            usernames.add(user := await get_database_user(client))
            # A busy machine can stall this test until the lease has rightly been replaced.
            assert await role_exists(user) or user != await get_database_user(client)
        if not rotated and elapsed > 1:
            kubernetes.delete_account(account)
            kubernetes.create_vault_link(vault, account)
            rotated = True
        await asyncio.sleep(0.1)
    assert all(len(usernames) >= 3 for usernames in users.values())
    with pytest.raises(httpx.HTTPStatusError):
        vault.write("auth/kubernetes/login", role=account, jwt=old_jwt)
