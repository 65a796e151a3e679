"""A request that uses an approval is sent with the headers that its card showed."""

import asyncio
import base64
from functools import partial

import pytest
from aiohttp import web

from outgate.protocols.http.action import VOLATILE_HEADERS
from tests.support.prerequisites import wait_until
from tests.support.upstream import serve_script

ADDRESS = "customer7@corp.example"


def require_approval(http_env, **fields):
    http_env.apply_rules(http_env.make_rule(effect="approve", hold="0s", **fields))


async def approve_request(http_env):
    card = await http_env.review.wait_for_card()
    await http_env.review.submit_vote(card["id"])
    await http_env.client.get(f"http://outgate.internal/approvals/{card['id']}?wait")
    return card


async def read_sensitive_response(http_env, **fields):
    """The built-in flow is disabled, so that only a signal can hold a later request."""

    async def respond(_):
        return web.json_response({"email": ADDRESS})

    http_env.routes["/crm"] = respond
    rules = (
        http_env.make_rule("crm", paths=["/crm"], labels=["sensitive"]),
        http_env.make_rule(paths=["/"], hold="0s", **fields),
    )
    http_env.apply_rules(*rules, flows=[{"name": "sensitive-then-sink", "effect": "allow"}])
    await http_env.client.get(f"{http_env.url}/crm")


@pytest.mark.parametrize("restart", [False, True])
async def test_retry_is_sent_with_the_held_volatile_headers(http_env, restart):
    require_approval(http_env)
    await http_env.client.get(http_env.url, headers={"X-Request-Id": "held"})
    await approve_request(http_env)
    if restart:
        await http_env.restart(http_env.make_rule(effect="approve", hold="0s"))
    headers = {name.decode(): ADDRESS for name in VOLATILE_HEADERS} | {"x-request-id": f"{ADDRESS}," * 2300}
    assert (await http_env.client.get(http_env.url, headers=headers | {"cookie": ADDRESS})).status_code == 200
    (request,) = http_env.requests
    assert request.headers["X-Request-Id"] == "held"
    assert ADDRESS not in str(request.headers)


async def test_retry_cannot_encode_data_in_order_case_repeats_chunks_or_trailers(http_env):
    received = []

    async def record_request(reader, writer):
        received.append(await reader.readuntil(b"draft"))
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

    async with serve_script(record_request) as port:
        authority = f"api.test:{port}"
        require_approval(http_env, hosts=[f"http://{authority}"], credential=None, upstreamCA=None)

        async def send(headers, body):
            reader, writer = await http_env.proxy.connect(authority)
            writer.write(f"POST / HTTP/1.1\r\nHost: {authority}\r\nTransfer-Encoding: chunked\r\n".encode())
            writer.write(headers + b"\r\n" + body)
            return int((await reader.readline()).split()[1])

        held = b"X-First: 1, 2\r\nX-Second: 3\r\n", b"5\r\ndraft\r\n0\r\n\r\n"
        varied = (
            b"x-sEcOnD: 3\r\nX-fIRST: 1\r\nx-first: 2\r\n",
            b"2;a=b\r\ndr\r\n3\r\naft\r\n0\r\nContent-MD5: c\r\n\r\n",
        )
        for retry in (held, varied):
            assert await send(*held) == 428
            await approve_request(http_env)
            assert await send(*retry) == 200
    assert received[0] == received[1]


async def test_websocket_card_states_the_stream_and_only_a_valid_key_may_change(http_env):
    async def accept(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        return socket

    async def upgrade(key):
        reader, writer = await http_env.connect()
        headers = f"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}"
        writer.write(f"GET / HTTP/1.1\r\nHost: {http_env.authority}\r\n{headers}\r\n\r\n".encode())
        return int((await reader.readline()).split()[1])

    http_env.routes["/"] = accept
    require_approval(http_env, upgrade=True)
    first_key, second_key = (base64.b64encode(bytes([byte]) * 16).decode() for byte in (1, 2))
    assert await upgrade(first_key) == 428
    assert "may send any data" in dict((await approve_request(http_env))["details"])["WebSocket"]
    assert (await upgrade(ADDRESS), await upgrade(second_key)) == (428, 101)
    assert [request.headers["Sec-WebSocket-Key"] for request in http_env.requests] == [second_key]


@pytest.mark.parametrize("sdk", ["openai", "anthropic", "boto3"])
async def test_sdk_retry_uses_its_approval(http_env, monkeypatch, sdk):
    for name in ("HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, http_env.proxy.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(http_env.proxy.ca_file))
    module = pytest.importorskip(sdk)
    if sdk == "boto3":

        async def delete_object(_):
            return web.Response(status=204)

        http_env.routes["/bucket/key"] = delete_object
        keys = {"aws_access_key_id": "placeholder", "aws_secret_access_key": "placeholder", "region_name": "eu-west-1"}
        client = module.client("s3", endpoint_url=http_env.url, verify=str(http_env.proxy.ca_file), **keys)
        call, error_type = partial(client.delete_object, Bucket="bucket", Key="key"), client.exceptions.ClientError
    else:
        client = (module.OpenAI if sdk == "openai" else module.Anthropic)(base_url=http_env.url, api_key="placeholder")
        call, error_type = partial(client.post, "/", cast_to=str, body={"input": "draft"}), module.APIStatusError
    require_approval(http_env)
    with pytest.raises(error_type):
        await asyncio.to_thread(call)
    await approve_request(http_env)
    if sdk == "boto3":  # Its signature changes with the second.
        await asyncio.sleep(1)
    await asyncio.to_thread(call)
    client.close()
    assert (len(http_env.requests), await http_env.review.list_pending()) == (1, [])


async def test_held_headers_are_deleted_once_the_approval_is_used(http_env):
    require_approval(http_env)
    await http_env.client.get(http_env.url)
    path = http_env.proxy.directory / "sidecar" / "held-requests" / (await approve_request(http_env))["id"]
    assert path.exists()
    await http_env.client.get(http_env.url)
    await wait_until(lambda: not path.exists())


async def test_signals_scan_volatile_headers_and_forwarded_authentication(http_env):
    await read_sensitive_response(http_env, credential=None)
    encoded = base64.b64encode(ADDRESS.encode()).decode()
    for headers in ({"x-request-id": ADDRESS}, {"tracestate": f"a={encoded}," * 9}, {"cookie": f"a={ADDRESS}"}):
        assert (await http_env.client.get(http_env.url, headers=headers)).status_code == 428
    http_env.proxy.sidecar.session.response_history.is_incomplete = True
    traced = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "user-agent": "agent"}
    assert (await http_env.client.get(http_env.url, headers=traced)).status_code == 200
