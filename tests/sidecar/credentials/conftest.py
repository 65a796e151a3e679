from collections.abc import AsyncIterator

import pytest

from tests.support.credentials import (
    CredentialFixture,
    build_credential_spec,
    generate_unique_name,
    open_credential_fixture,
)
from tests.support.postgres import postgres_fixture  # noqa: F401
from tests.support.vault import kubernetes_fixture, vault_fixture  # noqa: F401


@pytest.fixture
async def credential_env() -> AsyncIterator[CredentialFixture]:
    async with open_credential_fixture() as fixture:
        yield fixture


@pytest.fixture(scope="session")
def engine(vault, postgres):
    """The mount of a database engine."""
    mount = generate_unique_name()
    vault.mount(mount, "database")
    vault.write(
        f"{mount}/config/db", plugin_name="postgresql-database-plugin", connection_url=postgres, allowed_roles="*"
    )
    return mount


@pytest.fixture
def build_leased_spec(vault, engine):
    """A function that builds a spec whose credential is a new role of `engine`."""

    def build_spec(ttl="1h", max_ttl="1h"):
        role = generate_unique_name()
        statement = """CREATE ROLE "{{name}}" LOGIN PASSWORD '{{password}}'"""
        vault.write(
            f"{engine}/roles/{role}", db_name="db", creation_statements=statement, default_ttl=ttl, max_ttl=max_ttl
        )
        basic = {"basic": {"usernameKey": "username"}}
        return build_credential_spec(basic, mount=engine, path=f"creds/{role}", key="password", dynamic={})

    return build_spec
