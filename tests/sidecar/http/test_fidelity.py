"""Messages that are unusual but work without the sidecar also work through it."""

import asyncio
import base64
import socket
import ssl
import zlib
from compression import zstd
from contextlib import suppress

import brotli
import pytest
from aiohttp import web
from jh2 import events as h2_events
from jh2.config import H2Configuration
from jh2.connection import H2Connection

from outgate.action import Destination
from tests.sidecar.http.test_transcripts import CHUNKED_HEAD, OK, UPGRADE, agent, deliver, make_request, relay
from tests.support.upstream import read_until_closed, serve_script

__all__ = ["agent", "relay"]

H2_HEAD = [(":method", "GET"), (":scheme", "https"), (":authority", "api.test"), (":path", "/open/a")]


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.1 200 OK\r\nA: b c\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nA: b c\r\nTransfer-Encoding: chunked\r\nContent-Length: 9\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nA: b c\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\nA : b c\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nA: b\r\n\tc\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 200 OK\nA: b c\nContent-Length: 2\n\nok",
    ],
)
async def test_irregular_head_is_normalized_and_its_connection_is_closed(relay, agent, response, chunk_bytes):
    await deliver(agent, make_request())
    for offset in range(0, len(response), chunk_bytes):
        await deliver(relay.upstreams[0], response[offset : offset + chunk_bytes])
    head, _, body = agent.read().partition(b"\r\n\r\n")
    assert head.split(b"\r\n")[:2] == [b"HTTP/1.1 200 OK", b"A: b c"] and head.count(b"\n") == 2
    assert body in (b"ok", b"2\r\nok\r\n0\r\n\r\n", b"1\r\no\r\n1\r\nk\r\n0\r\n\r\n")
    assert (relay.upstreams[0].closed_by, relay.get_results()) == ("abort", [(200, None)])


@pytest.mark.parametrize("fields", [b"Content-Length: 2\r\nContent-Length: 3", b"A: b\rC: d", b"no colon"])
async def test_ambiguous_head_gets_502(relay, agent, fields):
    await deliver(agent, make_request())
    await deliver(relay.upstreams[0], b"HTTP/1.1 200 OK\r\n%b\r\n\r\nok" % fields)
    assert agent.read().startswith(b"HTTP/1.1 502")


async def test_early_hints_and_unrequested_trailers_are_forwarded(relay, agent):
    response = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n%b2\r\nok\r\n0\r\nSum: 1\r\n\r\n" % CHUNKED_HEAD
    await deliver(agent, make_request())
    await deliver(relay.upstreams[0], response)
    assert agent.read() == response


async def test_websocket_close_1014_and_the_message_before_it_are_forwarded(relay, agent):
    frames = b"\x81\x02hi\x88\x04\x03\xf6no"
    await deliver(agent, make_request("GET /socket", *UPGRADE))
    await deliver(relay.upstreams[0], b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n" + frames)
    assert agent.read().endswith(frames)


async def test_http2_stream_keeps_repeated_headers_and_finishes_after_goaway(relay):
    transport, client = relay.connect_agent(http2=True), H2Connection()
    client.initiate_connection()
    client.send_headers(1, [*H2_HEAD, ("tag", "a"), ("tag", "b"), ("range", "a"), ("range", "b")], end_stream=True)
    await deliver(transport, client.data_to_send() + b"\0\0\x08\7" + bytes(13))
    server = H2Connection(H2Configuration(client_side=False))
    server.initiate_connection()
    (request,) = (e for e in server.receive_data(relay.upstreams[0].read()) if isinstance(e, h2_events.RequestReceived))
    assert request.headers[4:] == [(b"tag", b"a"), (b"tag", b"b"), (b"range", b"a, b")]
    server.send_headers(1, [(":status", "103")])
    server.send_headers(1, [(":status", "200")])
    server.send_data(1, b"ok", end_stream=True)
    await deliver(relay.upstreams[0], server.data_to_send())
    received = {type(event): event for event in client.receive_data(transport.read())}
    assert {h2_events.InformationalResponseReceived, h2_events.StreamEnded} <= received.keys()
    assert (received[h2_events.DataReceived].data, transport.closed_by) == (b"ok", "close")


async def test_half_closed_agent_gets_its_response(http_env):
    async def respond_late(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(0.05)
        writer.write(OK)

    async with serve_script(respond_late) as port:
        http_env.apply_rules({"name": "plain", "hosts": [f"http://api.test:{port}"]})
        reader, writer = await http_env.proxy.connect(f"api.test:{port}")
        writer.write(b"GET / HTTP/1.1\r\nHost: api.test:%d\r\n\r\n" % port)
        writer.write_eof()
        assert await read_until_closed(reader) == OK.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
        writer.close()


@pytest.mark.parametrize("is_delayed", [False, True])
@pytest.mark.parametrize("body_bytes", [2, 3_000_000])
async def test_agent_that_half_closes_under_tls_gets_its_response(http_env, is_delayed, body_bytes):
    async def respond_late(request):
        await asyncio.sleep(0.1)
        return web.Response(body=bytes(body_bytes))

    http_env.routes["/"] = respond_late
    reader, writer = await http_env.proxy.connect(http_env.authority)
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = http_env.proxy.create_tls_context().wrap_bio(incoming, outgoing, server_hostname="api.test")
    while not tls.version():
        with suppress(ssl.SSLWantReadError):
            tls.do_handshake()
        writer.write(outgoing.read())
        incoming.write(b"" if tls.version() else await reader.read(65536))
    tls.write(b"GET / HTTP/1.1\r\nHost: %b\r\n\r\n" % http_env.authority.encode())
    if is_delayed:
        writer.write(outgoing.read())
        await asyncio.sleep(0.02)
    with suppress(ssl.SSLWantReadError):
        tls.unwrap()
    writer.write(outgoing.read())
    writer.write_eof()
    incoming.write(await read_until_closed(reader))
    writer.close()
    response = bytearray()
    with suppress(ssl.SSLZeroReturnError, ssl.SSLWantReadError):
        while chunk := tls.read(65536):
            response += chunk
    assert response.startswith(b"HTTP/1.1 200 OK") and len(response.partition(b"\r\n\r\n")[2]) == body_bytes


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_only_checksum_trailers_of_a_request_are_forwarded(relay, agent, is_streamed):
    token = base64.b64encode(b"ghp_" + b"a1B2" * 9)
    head = b"POST /open/a HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"
    end = b"0\r\nContent-Digest: sha-256=:AbC+9=:\r\nX-HTTP-Method: DELETE\r\nX-Checksum: %b\r\n\r\n" % token
    for data in [head, end] if is_streamed else [head + end]:
        await deliver(agent, data)
    assert relay.upstreams[0].read().endswith(b"2\r\nok\r\n0\r\ncontent-digest: sha-256=:AbC+9=:\r\n\r\n")


async def test_checksum_trailer_of_an_http2_request_is_forwarded(relay):
    transport, client = relay.connect_agent(http2=True), H2Connection()
    client.initiate_connection()
    client.send_headers(1, [(":method", "POST"), *H2_HEAD[1:]])
    client.send_data(1, b"ok")
    client.send_headers(1, [("x-amz-checksum-crc32", "AbC+9="), ("authorization", "a")], end_stream=True)
    await deliver(transport, client.data_to_send())
    server = H2Connection(H2Configuration(client_side=False))
    received = {type(event): event for event in server.receive_data(relay.upstreams[0].read())}
    assert received[h2_events.TrailersReceived].headers == [(b"x-amz-checksum-crc32", b"AbC+9=")]


async def test_early_refusal_of_a_large_upload_reaches_the_agent(http_env, tmp_path):
    def refuse_uploads(listener):
        context = http_env.pki.create_server_context("api.test")
        for _ in range(attempt_count):
            with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

    attempt_count = 10
    (upload := tmp_path / "upload").write_bytes(bytes(20_000_000))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        authority = f"api.test:{listener.getsockname()[1]}"
        http_env.apply_rules(http_env.make_rule(hosts=[authority]))
        server = asyncio.create_task(asyncio.to_thread(refuse_uploads, listener))
        targets = ["-T", str(upload), "-o", "/dev/null", f"https://{authority}/"] * attempt_count
        options = ("-s", "--http1.1", "-H", "Expect:", "-w", "%{http_code} ")
        _, output, _ = await http_env.proxy.run_command("curl", *options, *targets)
        await server
    assert output.split() == [b"413"] * attempt_count


@pytest.mark.parametrize(
    ("coding", "compress"), [("deflate", zlib.compress), ("br", brotli.compress), ("zstd", zstd.compress)]
)
async def test_compressed_prompt_with_a_large_csv_is_inspected(http_env, coding, compress):
    http_env.apply_rules(http_env.make_rule(when="body.ok", methods=["POST"]))
    http_env.routes["/"] = lambda request: asyncio.sleep(0, web.Response())
    headers = {"Content-Type": "application/json", "Content-Encoding": coding}
    for fields, status in ((b'"ok": true', 200), (b'"ok": false', 403), (b'"_method": "DELETE", "ok": true', 403)):
        body = compress(b'{%b, "csv": "\\"%b"}' % (fields, b"1," * 600_000))
        assert (await http_env.client.post(http_env.url, content=body, headers=headers)).status_code == status


async def test_upstream_connection_sends_keepalive_probes_within_a_minute(http_env):
    sidecar = http_env.proxy.sidecar
    destination = Destination("https", "api.test", http_env.upstream.port)
    with await sidecar.dialer.connect(sidecar.session.policy.rules_by_name["api"], destination) as connection:
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 60
