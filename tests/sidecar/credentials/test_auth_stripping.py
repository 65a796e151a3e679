"""The kinds that send the secret itself, and the removal of the agent's own keys."""

from base64 import b64encode
from urllib.parse import parse_qsl, quote

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from outgate.policy.hosts import parse_destination
from outgate.protocols.http.action import HttpAction
from outgate_sidecar.credentials.backend_factories import create_file_backend
from tests.support.credentials import CredentialClient, build_credential_spec


def create_client(inject, secret="s3cret-value", **extra):
    return CredentialClient(
        create_file_backend(yaml.safe_dump({"api": secret}).encode()), build_credential_spec(inject, extra=extra)
    )


async def test_basic_takes_its_user_from_the_policy_or_the_secret():
    encoded = b64encode("zoë:s3cret-value".encode()).decode()
    for client in (
        create_client({"basic": {"username": "zoë"}}),
        create_client({"basic": {"usernameKey": "user"}}, {"user": "zoë", "token": "s3cret-value"}),
    ):
        assert await client.get_authorization() == f"Basic {encoded}"
        assert client.is_masked(encoded)
        assert client.is_masked("s3cret-value")


async def test_header_credential_strips_name_variants():
    client = create_client({"header": {"name": "X-Acme-Key", "prefix": "Key "}})
    sent = await client.build_request(headers={b"x-acme-key": b"mine", b"x_acme_key": b"mine", b"accept": b"*/*"})
    assert sent.headers == {b"x-acme-key": b"Key s3cret-value", b"accept": b"*/*"}


async def test_a_secret_saved_with_a_final_line_break_works():
    assert await create_client({"bearer": {}}, "s3cret-value\r\n").get_authorization() == "Bearer s3cret-value"


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("/a?access_token=mine", "/a"),
        ("/a?x=1&access_token=mine&y=%2f+", "/a?x=1&y=%2f+"),
        ("/a?access%5Ftoken=mine&x", "/a?x"),
        ("/a?x=1;access_token=mine", "/a?x=1"),
        ("/a?apiKey=1&api.key=2&API-KEY=3&api_key[]=4&api_key%5B0%5D=5&private_token", "/a"),
        ("/a?key=row&token=page&&x=access_token", "/a?key=row&token=page&&x=access_token"),
        ("/access_token=x?", "/access_token=x?"),
    ],
)
async def test_keys_in_the_query_are_removed_and_nothing_else_changes(target, expected):
    assert (await create_client({"bearer": {}}).build_request(target)).target == expected


@pytest.mark.parametrize(
    ("host", "expected"),
    [("slack.com", "/?key=1"), ("www.googleapis.com", "/?token=2"), ("notslack.com", "/?key=1&token=2")],
)
async def test_domain_specific_parameter_is_stripped_only_on_its_domain(host, expected):
    request = HttpAction(parse_destination("https", host), "GET", "/?key=1&token=2", {})
    (await create_client({"bearer": {}}).get_grant()).attach(request, None)
    assert request.target == expected


async def test_replaces_field_strips_additional_headers_and_parameters():
    client = create_client({"bearer": {}}, replaces={"headers": ["X-Acme-Login"], "query": ["pw"]})
    sent = await client.build_request("/?pw=mine&x=1", {b"x-acme-login": b"mine"})
    assert (sent.target, list(sent.headers)) == ("/?x=1", [b"authorization"])


_QUERY_FRAGMENTS = ["appid", "AppId", "%61ppid", "app", "id", "[]", "=", "&", ";", "?", "x", "%", "+", "%26"]


@given(
    st.lists(st.sampled_from(_QUERY_FRAGMENTS), max_size=12).map("".join),
    st.text(st.characters(min_codepoint=0x21, codec="utf-8"), min_size=4).filter(lambda text: text == text.strip()),
)
async def test_secret_parameter_occurs_once_for_any_agent_query(query, secret):
    client = create_client({"query": {"name": "appid"}}, secret)
    path, _, sent = (await client.build_request(f"/p?{query}")).target.partition("?")
    assert path == "/p"
    for variant in (sent, sent.replace(";", "&")):
        assert [value for name, value in parse_qsl(variant, True) if name.lower() == "appid"] == [secret]
    assert quote(secret, safe="").encode() not in client.masks.mask(sent.encode()[: sent.find("&") % (len(sent) + 1)])
