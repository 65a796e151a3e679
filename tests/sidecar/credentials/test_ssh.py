"""Keys and passwords from KV, and certificates from Vault's SSH engine."""

import time

import asyncssh
import pytest
import yaml
from cryptography.hazmat.primitives.serialization import load_ssh_public_identity

from outgate_sidecar.credentials.backend_factories import create_file_backend
from tests.support.credentials import (
    build_ssh_credential_spec,
    create_pod_backend,
    create_root_backend,
    generate_unique_name,
    grant_vault_access,
)
from tests.support.prerequisites import wait_until

RESTRICTIVE_ROLE = {"key_type": "ca", "allow_user_certificates": True, "allowed_users": "deploy,backup"}
PERMISSIVE_ROLE = RESTRICTIVE_ROLE | {
    "allow_user_key_ids": True,
    "allowed_extensions": "permit-pty,permit-port-forwarding",
}


@pytest.fixture(scope="module")
def signer(vault):
    mount = generate_unique_name()
    vault.mount(mount, "ssh")
    return mount, vault.write(f"{mount}/config/ca", key_type="ed25519")["data"]["public_key"]


def build_signing_spec(vault, signer, role, **rule):
    name = generate_unique_name()
    vault.write(f"{signer[0]}/roles/{name}", **role)
    return build_ssh_credential_spec({"vault": {"mount": signer[0], "signRole": name}}, **rule)


def get_certificate(grant):
    (pair,) = (pair for pair in grant.client_keys if pair.has_cert)
    return load_ssh_public_identity(asyncssh.public_key.decode_ssh_certificate(pair.public_data).export_certificate())


async def log_in(grant, authorized_keys):
    host_key = asyncssh.generate_private_key("ssh-ed25519")
    async with (
        asyncssh.listen(
            "127.0.0.1",
            0,
            server_host_keys=[host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(authorized_keys),
        ) as server,
        asyncssh.connect(
            "127.0.0.1",
            server.get_port(),
            config=None,
            agent_path=None,
            known_hosts=([host_key.convert_to_public()], [], []),
            username="deploy",
            client_keys=grant.client_keys,
            password=grant.password,
        ) as connection,
    ):
        return connection.get_extra_info("username")


async def test_certificate_has_short_ttl_and_session_key_id_and_authenticates(
    vault, kubernetes, signer, credential_env
):
    spec = build_signing_spec(vault, signer, PERMISSIVE_ROLE, users=["deploy", "backup"])
    grant_vault_access(vault, spec)
    grant = await credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec).get_grant()
    certificate = get_certificate(grant)
    assert certificate.key_id == b"outgate:session-7"
    assert certificate.valid_principals == [b"backup", b"deploy"]
    assert certificate.extensions == {}
    assert certificate.valid_before - time.time() <= 301
    assert await log_in(grant, f"cert-authority {signer[1]}") == "deploy"


async def test_each_rule_gets_only_the_extensions_that_it_needs(vault, kubernetes, signer, credential_env):
    spec = build_signing_spec(
        vault, signer, PERMISSIVE_ROLE | {"default_extensions": {"permit-agent-forwarding": ""}}, pty=True
    )
    spec["ssh"].append(spec["ssh"][0] | {"name": "tunnel", "pty": False, "forward": ["db.test:5432"]})
    grant_vault_access(vault, spec)
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec)
    assert list(get_certificate(await client.get_grant()).extensions) == [b"permit-pty"]
    assert list(get_certificate(await client.get_grant("tunnel")).extensions) == [b"permit-port-forwarding"]


async def test_restrictive_role_signs_with_its_defaults(vault, signer, credential_env):
    role = RESTRICTIVE_ROLE | {"ttl": "60s", "max_ttl": "60s", "default_extensions": {"permit-pty": ""}}
    grant = await credential_env.start_client(
        create_root_backend(vault), build_signing_spec(vault, signer, role, pty=True)
    ).get_grant()
    assert get_certificate(grant).key_id.startswith(b"vault-")
    assert list(get_certificate(grant).extensions) == [b"permit-pty"]
    assert 0 < grant.ttl_seconds < 60


async def test_a_user_that_the_role_does_not_permit_is_named(vault, signer, credential_env):
    client = credential_env.start_client(
        create_root_backend(vault), build_signing_spec(vault, signer, PERMISSIVE_ROLE, users=["root"])
    )
    assert "root is not a valid value" in await client.get_refusal_detail()


async def test_least_privilege_policy_signs_only_for_rule_users(vault, kubernetes, signer, credential_env):
    spec = build_signing_spec(vault, signer, PERMISSIVE_ROLE)
    grant_vault_access(vault, spec)
    spec["ssh"][0]["users"] = ["backup"]
    assert (
        "403"
        in await credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec).get_refusal_detail()
    )


async def test_seal_invalidates_certificate_grant(vault, signer, credential_env):
    client = credential_env.start_client(create_root_backend(vault), build_signing_spec(vault, signer, PERMISSIVE_ROLE))
    await client.get_grant()
    with vault.sealed():
        await wait_until(lambda: client.grant_cache.sealed)
        assert "sealed" in await client.get_refusal_detail()


async def test_a_private_key_or_a_password_comes_from_kv(vault, credential_env):
    key, path = asyncssh.generate_private_key("ssh-ed25519"), generate_unique_name()
    vault.put_secret(path, private_key=key.export_private_key().decode(), password="correct horse")
    source = {"mount": "kv", "path": path}
    grant = await credential_env.start_client(
        create_root_backend(vault), build_ssh_credential_spec({"vault": source})
    ).get_grant()
    assert await log_in(grant, key.export_public_key().decode()) == "deploy"

    password = {"vault": source | {"key": "password"}}
    assert (
        "sshPassword"
        in await credential_env.start_client(
            create_root_backend(vault), build_ssh_credential_spec(password)
        ).get_refusal_detail()
    )
    client = credential_env.start_client(
        create_root_backend(vault), build_ssh_credential_spec(password | {"inject": {"sshPassword": {}}})
    )
    grant = await client.get_grant()
    assert (grant.client_keys, grant.password) == (None, "correct horse")
    assert client.is_masked("correct horse")


async def test_file_backend_substitutes_private_key_for_certificate(credential_env):
    key = asyncssh.generate_private_key("ssh-ed25519")
    source = create_file_backend(yaml.safe_dump({"api": key.export_private_key().decode()}).encode())
    grant = await credential_env.start_client(
        source, build_ssh_credential_spec({"vault": {"mount": "ssh", "signRole": "deploy"}})
    ).get_grant()
    assert await log_in(grant, key.export_public_key().decode()) == "deploy"
