"""Credentials and headers that act as a task's principal."""

import asyncio
from urllib.parse import parse_qsl

import jwt
import pytest
from aiohttp import web

from outgate.loader.documents import load_spec
from outgate.policy.findings import PolicyError
from outgate_sidecar.credentials.backend_factories import create_file_backend
from tests.review.shared_state.test_conversations import get_reason, service_fixture  # noqa: F401
from tests.review.shared_state.test_tasks import build_task_header, get_refusal_reason, issue_token
from tests.support.credentials import create_root_backend
from tests.support.pki import Pki
from tests.support.upstream import UpstreamServer
from tests.support.vault import vault_fixture  # noqa: F401

USER_KEY = {
    "name": "own",
    "vault": {"mount": "kv", "path": "users/{task.principal}", "key": "key"},
    "inject": {"bearer": {}},
}


@pytest.fixture
async def tls_upstream(tmp_path):
    pki = Pki(tmp_path / "pki")
    async with UpstreamServer(pki.create_server_context("desk.test")) as upstream:
        upstream.ca_pem = pki.pem
        yield upstream


async def serve_token_in_two_chunks(request):
    await (response := web.StreamResponse()).prepare(request)
    await response.write(b"a=Narrow0To")
    await asyncio.sleep(0.02)
    await response.write_eof(b"ken1For2ann&b")
    return response


async def serve_token_in_hex(_):
    return web.Response(text=b"Narrow0Token1For2ann".hex())


async def echo_authorization(request):
    return web.Response(text=request.headers["Authorization"])


@pytest.mark.parametrize(
    ("exchange", "token_field", "expected_fields"),
    [
        (
            "rfc8693",
            "subject_token",
            {
                "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
                "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
            },
        ),
        (
            "entra",
            "assertion",
            {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "requested_token_use": "on_behalf_of"},
        ),
    ],
)
async def test_each_caller_gets_the_exchange_of_their_own_token(
    service, tls_upstream, exchange, token_field, expected_fields
):
    team, forms = service.team, []

    async def exchange_token(request):
        forms.append(form := dict(parse_qsl(await request.text())))
        subject = jwt.decode(form.pop(token_field), options={"verify_signature": False})["sub"]
        return web.json_response(
            {"access_token": f"Narrow0Token1For2{subject}", "token_type": "Bearer", "expires_in": 300}
        )

    tls_upstream.routes |= {"/token": exchange_token, "/tickets/1": echo_authorization}
    url = f"https://desk.test:{tls_upstream.port}"
    team.rules["tickets"] |= {"credential": "user", "hosts": [url], "upstreamCA": {"pem": tls_upstream.ca_pem}}
    team.rules["customers"]["hosts"] = [other_url := f"http://other.test:{team.upstream.port}"]
    team.backend = create_file_backend(b"user: Client0Secret1Value2")
    oauth2 = {"tokenUrl": f"{url}/token", "clientId": "agent", "scopes": ["read"], "exchange": exchange}
    pod = await service.start_pod(
        credentials=[{"name": "user", "vault": {"mount": "kv", "path": "c"}, "inject": {"oauth2": oauth2}}],
    )
    async with service.open_request(pod, "ann", "c1") as ann, service.open_request(pod, "bob", "c2") as bob:
        for baggage, name in ((ann, "ann"), (bob, "bob")) * 2:
            response = await pod.client.get(f"{url}/tickets/1", headers={"baggage": baggage})
            assert tls_upstream.requests[-1].headers["Authorization"] == f"Bearer Narrow0Token1For2{name}"
            assert set(response.text.removeprefix("Bearer ")) == {"*"}
        tls_upstream.routes["/tickets/2"] = serve_token_in_two_chunks
        assert (await pod.client.get(f"{url}/tickets/2", headers={"baggage": bob})).text == f"a={'*' * 20}&b"
        team.upstream.routes["/customers/7"] = serve_token_in_hex
        assert (await pod.client.get(f"{other_url}/customers/7", headers={"baggage": bob})).text == "*" * 40
        token = await issue_token(team.first_replica, principal="ann")
        assert await get_refusal_reason(pod, token, "GET", f"{url}/tickets/1") == "credential-unavailable"
    assert forms == [expected_fields | {"scope": "read"}] * 2


async def test_principal_is_one_literal_segment_of_a_vault_path(team, vault):
    secrets = {"ann@example.test": "Ann0Secret1Value2", "auth0|bob": "Bob0Secret1Value2", "team/admin": "Admin0Secret1"}
    for principal, value in secrets.items():
        vault.put_secret(f"users/{principal}", key=value)
    team.backend, team.rules["tickets"]["credential"] = create_root_backend(vault), "own"
    team.upstream.routes["/tickets/1"] = echo_authorization
    pod = await team.start_pod("server", credentials=[USER_KEY])
    for principal in ("ann@example.test", "auth0|bob") * 2:
        headers = build_task_header(await issue_token(team.first_replica, principal=principal))
        assert "Secret" not in (await pod.client.get("/tickets/1", headers=headers)).text
        assert team.upstream.requests[-1].headers["Authorization"] == f"Bearer {secrets[principal]}"
    for principal in ("", "..", "team/admin", "team%2Fadmin", "x/../auth0|bob", "auth0|bob?version=1", "nobody"):
        token = await issue_token(team.first_replica, principal=principal)
        assert await get_refusal_reason(pod, token, "GET", "/tickets/1") == "credential-unavailable", principal


@pytest.mark.parametrize("path", ["users/x{task.principal}", "users/{task.name}"])
def test_principal_must_be_a_complete_segment(path):
    with pytest.raises(PolicyError, match="not a plain Vault path"):
        load_spec({"credentials": [USER_KEY | {"vault": USER_KEY["vault"] | {"path": path}}]})


async def test_agent_cannot_set_the_principal_header_under_any_rule(team):
    team.rules["log"]["principalHeader"] = "X-User"
    pod, token = await team.start_pod("server"), await issue_token(team.first_replica, principal="ann")
    forged = {"X-User": "root", "X_User": "root"}
    await pod.client.post("/log", headers=forged | build_task_header(token))
    await pod.client.get("/tickets/91", headers=forged)
    assert await get_reason(pod, "", headers=forged) == "task-invalid"
    assert [[request.headers.get(name) for name in forged] for request in team.upstream.requests] == [
        ["ann", None],
        [None, None],
    ]
