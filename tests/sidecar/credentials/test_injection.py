"""Credentials in paths, bodies and messages, several on one rule, and issued tokens, through a complete sidecar."""

import base64
import gzip
import hashlib
import json
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web

from outgate import events
from outgate_sidecar.credentials.backend import VaultSealedError
from outgate_sidecar.credentials.issued_tokens import MAX_ISSUED_TOKENS
from tests.support.pki import Pki
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer

SECRET = "real/Secret+0123&"
ENCODED_SECRET = "real%2FSecret%2B0123%26"
FORM = {"content-type": "application/x-www-form-urlencoded"}
JSON = {"content-type": "application/json"}
GITHUB_TOKEN = "ghs_" + "aB3" * 12


@pytest.fixture
async def start(tmp_path):
    """Starts a sidecar with one credential for each of `injections`, and the rule `api` that has them all."""
    pki = Pki(tmp_path / "pki")
    async with AsyncExitStack() as stack:
        upstream = await stack.enter_async_context(UpstreamServer(pki.create_server_context("api.test", "other.test")))
        ca = {"upstreamCA": {"pem": pki.pem}}

        async def start_with(*injections, **rule):
            names = [f"key{index}" for index in range(len(injections))]
            vault = {"mount": "kv", "path": "api", "key": "token"}
            host, other_host = (f"{name}.test:{upstream.port}" for name in ("api", "other"))
            if "issuedTokens" in rule:
                rule["issuedTokens"] |= {"hosts": [host]}
            spec = {
                "credentials": [
                    {"name": name, "vault": vault, "inject": inject}
                    for name, inject in zip(names, injections, strict=True)
                ],
                "http": [
                    {"name": "api", "hosts": [host], "methods": ["*"], "class": "write", "credential": names, **ca}
                    | rule,
                    {"name": "rest", "hosts": [host, other_host], "methods": ["*"], "class": "write", **ca},
                ],
            }
            secrets = {name: SECRET + name.removeprefix("key").strip("0") for name in names}
            proxy = await stack.enter_async_context(start_sidecar(tmp_path / "run", spec, secrets=secrets))
            proxy.spec, proxy.api_url, proxy.other_url = spec, f"https://{host}", f"https://{other_host}"
            return proxy, upstream

        yield start_with


async def test_path_credential_replaces_only_its_own_segment(start):
    proxy, upstream = await start({"path": {"prefix": "/bot"}})
    for target in ("/botMINE/send/botMINE?a=/botMINE", "/bot/send"):
        await proxy.client.get(proxy.api_url + target)
    for target in ("/file/botMINE/a", "/%62otMINE/send", "/bot/%2e%2e/botMINE/send", "/bot/..;/botMINE/send"):
        assert (await proxy.client.get(proxy.api_url + target)).headers["outgate-reason"] == "malformed"
    assert [request.target for request in upstream.requests] == [
        f"/bot{ENCODED_SECRET}/send/botMINE?a=/botMINE",
        f"/bot{ENCODED_SECRET}/send",
    ]
    assert "real" not in repr(await proxy.get_events())


@pytest.mark.parametrize("http2", [False, True])
async def test_body_credential_replaces_every_variant_of_its_field(start, http2):
    proxy, upstream = await start({"body": {"field": "$.token"}})
    large_text = "a" * 600_000
    cases = [
        (FORM, "text=mine&token=mine;%54oken[]=mine", f"token={ENCODED_SECRET}&text=mine"),
        ({}, "", f"token={ENCODED_SECRET}"),
        (JSON, '{"n":1.10,"Token":"mine","a":{"token": 1}}', f'{{"token":"{SECRET}","n":1.10,"a":{{"token": 1}}}}'),
        (FORM, f"text={large_text}", f"token={ENCODED_SECRET}&text={large_text}"),
    ]
    async with proxy.create_client(http2=http2) as client:
        for headers, body, _ in cases:
            await client.post(f"{proxy.api_url}/?token=mine", headers=headers, content=body)
        for headers, body in ((JSON, "[]"), (JSON, '{"token":NaN}'), ({"content-type": "text/plain"}, "token=mine")):
            response = await client.post(proxy.api_url, headers=headers, content=body)
            assert response.headers["outgate-reason"] == "uninspectable"
    assert [(request.target, request.body.decode()) for request in upstream.requests] == [
        ("/", expected_body) for _, _, expected_body in cases
    ]
    # A digest of the body with the secret in it would let a reader of the records test guesses.
    assert hashlib.sha256(cases[0][1].encode()).hexdigest() in repr(await proxy.get_events(events.Outcome))


async def test_repeated_bearer_token_is_removed_before_a_condition_reads_the_body(start):
    proxy, upstream = await start({"bearer": {}}, when="!has(body.token)")
    for token in ("mine", "other"):
        await proxy.client.post(
            proxy.api_url, headers={"authorization": "Bearer mine"}, data={"a": "b", "token": token}
        )
    assert [(request.headers["authorization"], request.body) for request in upstream.requests] == [
        (f"Bearer {SECRET}", b"a=b"),
        ("Bearer mine", b"a=b&token=other"),
    ]


async def test_unlisted_tool_is_removed_from_the_body_that_is_sent(start):
    proxy, upstream = await start({"bearer": {}}, keepTools=["function"])
    await proxy.client.post(
        proxy.api_url, json={"tools": [{"type": "web_search"}, {"type": "function"}, {"name": "a"}]}
    )
    assert json.loads(upstream.requests[0].body) == {"tools": [{"type": "function"}, {"name": "a"}]}


async def test_message_credential_edits_only_messages_that_have_its_field(start):
    proxy, upstream = await start({"message": {"field": "$.d.token"}}, upgrade=True)
    received_messages = []

    async def echo_messages(request):
        websocket = web.WebSocketResponse()
        await websocket.prepare(request)
        async for message in websocket:
            received_messages.append(message.data)
            await websocket.send_str(str(message.data))
        return websocket

    upstream.routes["/"] = echo_messages
    unchanged_messages = ['{"op": 1, "token": "mine"}', "not JSON", "é" * 200_000]
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(proxy.api_url, proxy=proxy.url, ssl=proxy.create_tls_context()) as websocket,
    ):
        for message in ('{"op":2,"d":{"token":"mine"}}', *unchanged_messages):
            await websocket.send_str(message)
            assert SECRET not in await websocket.receive_str()
        await websocket.send_str('{"d":{"token":"mine"},"op":NaN}')
        assert (await websocket.receive()).type is not aiohttp.WSMsgType.TEXT
    assert received_messages == [f'{{"d":{{"token":"{SECRET}"}},"op":2}}', *unchanged_messages]


async def test_no_credential_of_a_rule_removes_another(start):
    proxy, upstream = await start({"query": {"name": "api_key"}}, {"header": {"name": "x-app-key"}}, {"bearer": {}})
    await proxy.client.get(f"{proxy.api_url}/?api_key=mine", headers={"x_app_key": "mine"})
    (request,) = upstream.requests
    assert (request.target, request.headers["x-app-key"], request.headers["authorization"]) == (
        f"/?api_key={ENCODED_SECRET}",
        f"{SECRET}1",
        f"Bearer {SECRET}2",
    )
    assert "mine" not in request.headers.values()
    assert [intent.credential for intent in await proxy.get_events(events.Intent)] == ["key0,key1,key2"]


async def start_issuer(start, **issued_tokens):
    """/token returns the request body, compressed. It is sent reversed, so that the `secrets` signal ignores it."""
    proxy, upstream = await start({"bearer": {}}, paths=["/token"], issuedTokens=issued_tokens)

    async def echo_body(request):
        body = gzip.compress((await request.read())[::-1])
        return web.Response(body=body, headers={"content-encoding": "gzip"})

    async def issue(body):
        return await proxy.client.post(f"{proxy.api_url}/token", content=body[::-1])

    upstream.routes["/token"] = echo_body
    return proxy, upstream, issue


async def test_placeholder_is_substituted_only_in_authentication_headers_for_listed_hosts(start):
    proxy, upstream, issue = await start_issuer(start)
    placeholder = (await issue(json.dumps({"token": GITHUB_TOKEN}))).json()["token"]
    bearer = {"authorization": f"Bearer {placeholder}"}

    async def send_request(url, **options):
        await proxy.client.post(url, **options)
        return upstream.requests[-1]

    request = await send_request(
        f"{proxy.api_url}/{placeholder}", headers=bearer | {"x-note": placeholder}, content=placeholder
    )
    assert request.headers["authorization"] == f"Bearer {GITHUB_TOKEN}"
    assert request.target[1:] == request.headers["x-note"] == request.body.decode() == placeholder
    request = await send_request(proxy.api_url, auth=("git", placeholder))
    assert base64.b64decode(request.headers["authorization"][6:]).decode() == f"git:{GITHUB_TOKEN}"
    assert placeholder in (await send_request(proxy.other_url, headers=bearer)).headers["authorization"]
    del proxy.spec["http"][0]["issuedTokens"]
    proxy.apply_policy(proxy.spec)
    assert placeholder in (await send_request(proxy.api_url, headers=bearer)).headers["authorization"]
    assert GITHUB_TOKEN not in repr(await proxy.get_events())


async def test_seal_drops_issued_tokens(start):
    proxy, upstream, issue = await start_issuer(start)
    placeholder = (await issue('{"token":"minted-value"}')).json()["token"]
    proxy.sidecar._grant_cache._handle_error(VaultSealedError())
    await proxy.client.get(proxy.api_url, headers={"authorization": placeholder})
    assert upstream.requests[-1].headers["authorization"] == placeholder


async def test_issued_token_never_reaches_the_agent_in_any_format(start):
    _, _, issue = await start_issuer(start, fields=["$..key"])
    for index, template in enumerate(
        (
            '{"a":[{"key":"TOKEN"}],"echo":"TOKEN"}',
            "key=TOKEN&scope=a",
            '<r><a:key type="b">TOKEN</a:key></r>',
            '{"Credentials":{"AccessKeyId":"id","SecretAccessKey":"TOKEN","SessionToken":"TOKEN2"}}',
        )
    ):
        response = await issue(template.replace("TOKEN", token := f"minted{index}value"))
        assert (response.status_code, token in response.text, "outgate-issued-" in response.text) == (200, False, True)
    for body in (
        "minted-value",
        'callback({"key":"minted-value"})',
        '{"key":["minted-value"]}',
        "<key><![CDATA[minted-value]]></key>",
        json.dumps([{"key": f"minted-{index}"} for index in range(MAX_ISSUED_TOKENS + 1)]),
    ):
        assert (await issue(body)).headers["outgate-reason"] == "unredactable"
