"""Every kind in the core's table has an implementation, and declares each URL among its settings."""

import msgspec
import pytest

from outgate.model.credential_kinds.base import CredentialKind
from outgate.model.credentials import Injection
from outgate_sidecar.credentials.kinds import GrantFactory, load_grant_factory

KINDS = {field.name: field.type.type.types[0].cls for field in msgspec.inspect.type_info(Injection).fields}


@pytest.mark.parametrize("name", [*KINDS, "ssh_key", "ssh_certificate"])
def test_each_kind_has_a_module_in_the_sidecar(name):
    assert isinstance(load_grant_factory(name), GrantFactory)


@pytest.mark.parametrize("kind", KINDS.values())
def test_a_kind_with_a_url_setting_declares_a_token_endpoint(kind):
    has_url = any(field.endswith("url") for field in kind.__struct_fields__)
    assert has_url == (kind.get_token_endpoint is not CredentialKind.get_token_endpoint)
