import asyncio
import os
import socket
import ssl

import grpc
import pytest
from aiohttp import web
from hypercorn.asyncio import serve
from hypercorn.config import Config
from jh2 import events as h2_events
from jh2.connection import H2Connection
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from outgate import events
from outgate_sidecar.http import h2
from tests.support.prerequisites import wait_until
from tests.support.sidecar import SECRET
from tests.support.upstream import serve_script

MASKED_SECRET = "*" * len(SECRET)


@pytest.fixture
async def http2_upstream(http_env):
    """A server that reports the request's HTTP version in a header, and echoes the body."""

    async def application(scope, receive, send):
        if scope["type"] == "http":
            ports.add(scope["client"][1])
            await send(
                {
                    "type": "http.response.start",
                    "status": 200,
                    "headers": [(b"version", scope["http_version"].encode())],
                }
            )
            more = True
            while more:
                message = await receive()
                more = message.get("more_body", False)
                await send({"type": "http.response.body", "body": message.get("body", b""), "more_body": more})

    ports, stop = set(), asyncio.Event()
    listener = socket.create_server(("127.0.0.1", 0))
    authority = f"api.test:{listener.getsockname()[1]}"
    identity = str(http_env.pki.issue_certificate("api.test"))
    config = Config.from_mapping(
        bind=[f"fd://{listener.detach()}"], certfile=identity, keyfile=identity, graceful_timeout=0.1
    )
    config.errorlog = None
    server = asyncio.create_task(serve(application, config, shutdown_trigger=stop.wait))
    http_env.apply_rules(http_env.make_rule(hosts=[authority]))
    yield f"https://{authority}", ports
    http_env.proxy.sidecar.http_services.pool.close_idle(close_all=True)
    stop.set()
    await asyncio.wait([server])


async def test_http2_runs_end_to_end_and_shares_one_connection(http_env, http2_upstream):
    url, ports = http2_upstream
    bodies = [os.urandom(size) for size in (0, 1, 20_000, 60_000) * 5]
    async with http_env.proxy.create_client(http2=True) as client:
        responses = await asyncio.gather(*(client.post(url, content=body) for body in bodies))
    assert [response.content for response in responses] == bodies
    assert ({response.headers["version"] for response in responses}, len(ports)) == ({"2"}, 1)


class EchoService(grpc.GenericRpcHandler):
    def service(self, call):
        token = dict(call.invocation_metadata)["authorization"]

        async def unary(request, context):
            context.set_trailing_metadata([("seen", token), ("valid", str(token == f"Bearer {SECRET}"))])
            if request == b"compress":
                context.set_compression(grpc.Compression.Gzip)
            return request + token.encode() + bytes(500)

        async def echo_stream(requests, context):
            async for request in requests:
                yield request

        if call.method.endswith("Chat"):
            return grpc.stream_stream_rpc_method_handler(echo_stream)
        return grpc.unary_unary_rpc_method_handler(unary)


@pytest.fixture(params=["https", "http"])
async def grpc_channel(request, http_env):
    server = grpc.aio.server(handlers=[EchoService()])
    identity = http_env.pki.issue_certificate("api.test").read_bytes()
    options = [("grpc.http_proxy", http_env.proxy.url)]
    if request.param == "https":
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(identity, identity)]))
        channel = grpc.aio.secure_channel(
            f"api.test:{port}", grpc.ssl_channel_credentials(http_env.proxy.ca_file.read_bytes()), options
        )
    else:
        port = server.add_insecure_port("127.0.0.1:0")
        channel = grpc.aio.insecure_channel(f"api.test:{port}", options)
    await server.start()
    http_env.grpc_url = f"{request.param}://api.test:{port}"
    http_env.apply_rules(http_env.make_rule(hosts=[http_env.grpc_url], paths=["/test.Echo/*"]))
    async with channel:
        yield channel
    await server.stop(None)


@pytest.mark.parametrize("request_bytes", [b"hi", b"compress", bytes(3 * 2**20)], ids=["small", "compressed", "large"])
async def test_unary_grpc_gets_the_token_and_its_reply_and_trailers_are_masked(grpc_channel, request_bytes):
    call = grpc_channel.unary_unary("/test.Echo/Say")(request_bytes)
    assert await call == request_bytes + f"Bearer {MASKED_SECRET}".encode() + bytes(500)
    assert dict(list(await call.trailing_metadata())) == {"seen": f"Bearer {MASKED_SECRET}", "valid": "True"}


async def test_bidirectional_grpc_message_that_ends_in_a_secret_prefix_is_not_delayed(grpc_channel):
    call = grpc_channel.stream_stream("/test.Echo/Chat")()
    for message in (b"one", SECRET[:6].encode(), b"", b"three"):
        await call.write(message)
        assert await call.read() == message
    await call.done_writing()
    assert await call.code() == grpc.StatusCode.OK


async def test_refused_grpc_call_shows_the_reason(grpc_channel):
    with pytest.raises(grpc.aio.AioRpcError) as refused:
        await grpc_channel.unary_unary("/test.Admin/Wipe")(b"")
    assert refused.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert "No rule permits" in refused.value.details()


async def test_http1_agent_reaches_an_http2_only_server(http_env, grpc_channel):
    headers = {"Content-Type": "application/grpc", "TE": "trailers"}
    response = await http_env.client.post(
        f"{http_env.grpc_url}/test.Echo/Say", content=b"\0\0\0\0\2hi", headers=headers
    )
    assert response.content[5:].startswith(b"hiBearer ***"), response.headers


async def open_h2_session(http_env):
    reader, writer = await http_env.proxy.connect(http_env.authority, http_env.proxy.create_tls_context("h2"))
    connection = H2Connection()
    connection.config.validate_outbound_headers = connection.config.normalize_outbound_headers = False
    connection.initiate_connection()
    head = [(":method", "POST"), (":scheme", "https"), (":authority", http_env.authority), (":path", "/")]

    async def read_until_event(*kinds):
        writer.write(connection.data_to_send())
        while data := await reader.read(65536):
            for event in connection.receive_data(data):
                if isinstance(event, kinds):
                    return event
        return None

    return connection, head, read_until_event


@pytest.mark.parametrize("flood", ["resets", "streams", "pings", "headers"])
async def test_http2_flood_ends_the_connection(http_env, flood):
    http_env.apply_rules(http_env.make_rule(methods=["GET"]))
    connection, head, read_until_event = await open_h2_session(http_env)
    if flood == "headers":
        connection.send_headers(1, head + [("a", "b" * 1000)] * 100)
    for number in range({"streams": h2.MAX_STREAMS + 1, "headers": 0}.get(flood, h2.MAX_OVERHEAD_FRAMES + 1)):
        if flood == "pings":
            connection.ping(bytes(8))
        else:
            connection.send_headers(2 * number + 1, head)
        if flood == "resets":
            connection.reset_stream(2 * number + 1)
    termination = await read_until_event(h2_events.ConnectionTerminated)
    assert termination is None or termination.error_code != 0
    assert (await http_env.client.get(http_env.url)).text == "ok"
    assert any(
        "HTTP/2 connection was closed" in event.detail for event in await http_env.proxy.get_events(events.Refused)
    )


@pytest.mark.parametrize(
    ("extra", "body"),
    [
        ([("a", "b\r\nx: y")], None),
        ([("a b", "c")], None),
        ([("content-length", "5")], None),
        ([("content-length", "1")], b"GET /smuggled HTTP/1.1\r\n\r\n"),
        ([("transfer-encoding", "chunked")], b"0\r\n\r\n"),
        ([("host", "other.test")], None),
    ],
)
async def test_http2_cannot_smuggle_into_the_http1_leg(http_env, extra, body):
    connection, head, read_until_event = await open_h2_session(http_env)
    connection.send_headers(1, head + extra, end_stream=body is None)
    if body:
        connection.send_data(1, body, end_stream=True)
    response = await read_until_event(h2_events.ResponseReceived, h2_events.ConnectionTerminated, h2_events.StreamReset)
    assert not isinstance(response, h2_events.ResponseReceived) or response.headers[0][1].startswith(b"4")
    assert http_env.requests == []


async def echo_websocket(request):
    socket = web.WebSocketResponse(max_msg_size=0)
    await socket.prepare(request)
    await socket.send_str(f"é {request.headers['Authorization']}")
    async for message in socket:
        await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(message.data)
    return socket


def open_websocket(http_env):
    http_env.routes["/"] = echo_websocket
    return connect(
        f"wss://{http_env.authority}/", proxy=http_env.proxy.url, ssl=http_env.proxy.create_tls_context(), max_size=None
    )


async def test_websocket_needs_upgrade_in_its_rule(http_env):
    with pytest.raises(InvalidStatus, match="403"):
        await open_websocket(http_env)


async def test_websocket_is_masked_and_a_lock_aborts_it(http_env):
    http_env.apply_rules(http_env.make_rule(upgrade=True))
    async with open_websocket(http_env) as socket:
        assert await socket.recv() == f"é Bearer {MASKED_SECRET}"
        for message in (SECRET[:8], "ü" * 300_000, os.urandom(2**21)):
            await socket.send(message)
            assert await socket.recv() == message
        await (await socket.ping())
        await http_env.review.lock()
        with pytest.raises(ConnectionClosedError):
            await socket.recv()


UPGRADE = b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


async def test_frames_in_the_same_segment_as_the_101_arrive_and_fragments_are_masked(http_env):
    async def respond_with_frames(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        halves = SECRET[:20].encode(), SECRET[20:].encode()
        writer.write(
            b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
            + bytes([1, len(halves[0])]) + halves[0] + bytes([0x80, len(halves[1])]) + halves[1]
        )  # fmt: skip

    async with serve_script(respond_with_frames) as port:
        http_env.apply_rules(http_env.make_rule(hosts=[f"http://api.test:{port}"], upgrade=True))
        reader, writer = await http_env.proxy.connect(f"api.test:{port}")
        writer.write(UPGRADE)
        assert b" 101 " in await reader.readuntil(b"\r\n\r\n")
        assert await reader.read() == bytes([1, 0, 0x80, len(SECRET)]) + MASKED_SECRET.encode()


async def test_upgrade_that_the_server_declines_opens_no_tunnel(http_env):
    received = asyncio.get_running_loop().create_future()

    async def decline_upgrade(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        # The masker withholds a tail that could start a secret, so the partial body ends in a period.
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nslow.")
        received.set_result(await reader.read(100))

    async with serve_script(decline_upgrade) as port:
        http_env.apply_rules(http_env.make_rule(hosts=[f"http://api.test:{port}"], upgrade=True))
        reader, writer = await http_env.proxy.connect(f"api.test:{port}")
        writer.write(UPGRADE + b"DELETE /early HTTP/1.1\r\n\r\n")
        await reader.readuntil(b"slow")
        writer.write(b"DELETE /late HTTP/1.1\r\n\r\n")
        writer.close()
        assert await received == b""


def make_tcp_spec(port, **fields):
    return {"tcp": [{"name": "db", "hosts": [f"db.test:{port}"], "class": "write", **fields}]}


async def send_banner_then_echo(reader, writer):
    writer.write(b"220 hello\n")
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.write(b"bye")


async def test_tcp_rule_relays_a_server_banner_and_a_half_close(http_env):
    async with serve_script(send_banner_then_echo) as port:
        http_env.proxy.apply_policy(make_tcp_spec(port))
        reader, writer = await http_env.proxy.connect(f"db.test:{port}")
        assert await reader.readline() == b"220 hello\n"
        writer.write(data := os.urandom(2**22))
        writer.write_eof()
        assert await reader.read() == data + b"bye"
    (outcome,) = await wait_until(lambda: http_env.proxy.get_events(events.Outcome))
    assert (outcome.sent, outcome.received, outcome.fault) == (2**22, 2**22 + 13, None)


async def test_tcp_rule_does_not_terminate_tls(http_env):
    http_env.proxy.apply_policy({"tcp": [{"name": "pinned", "hosts": [http_env.authority], "class": "write"}]})
    with pytest.raises(ssl.SSLCertVerificationError):
        await http_env.connect()
    await http_env.proxy.connect(http_env.authority, http_env.pki.create_client_context())


async def test_tcp_connection_waits_for_approval_and_a_lock_aborts_it(http_env):
    async with serve_script(send_banner_then_echo) as port:
        http_env.proxy.apply_policy(make_tcp_spec(port, effect="approve"))
        reader, _ = await http_env.proxy.connect(f"db.test:{port}")
        await http_env.review.submit_vote((await http_env.review.wait_for_card())["id"])
        assert await reader.readline() == b"220 hello\n"
        await http_env.review.lock()
        with pytest.raises(ConnectionResetError):
            await reader.read()


@pytest.mark.parametrize("first_bytes", [b"", b"\0\0\0\x08\x04\xd2\x16\x2f"])
async def test_another_protocol_with_no_rule_is_reset_and_recorded(http_env, first_bytes):
    connections = []
    async with serve_script(lambda *connection: asyncio.sleep(0, connections.append(connection))) as port:
        reader, writer = await http_env.proxy.connect(f"db.test:{port}")
        writer.write(first_bytes)
        with pytest.raises(ConnectionResetError):
            await reader.read()
    assert ([event.target for event in await http_env.proxy.get_events(events.Refused)], connections) == (
        [f"tcp://db.test:{port}"],
        [],
    )
