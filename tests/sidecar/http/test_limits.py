"""The relay's limits, tested through a real sidecar. Those too large or slow to reach in a test are lowered."""

import asyncio
import gzip
from contextlib import suppress

import httpx
import pytest
from aiohttp import web

from outgate_sidecar.gate import approval_waiter, gate
from outgate_sidecar.http import h1_agent, quotas, request_body, streams
from outgate_sidecar.http.scrubbing import codings, documents, grpc
from tests.support.prerequisites import wait_until
from tests.support.upstream import read_until_closed, serve_script

INSPECTED = {"when": "!has(body.force)"}
HELD = {"effect": "approve", "hold": "20s"}


def make_head(http_env, *lines, method="POST"):
    return "\r\n".join([f"{method} / HTTP/1.1", f"Host: {http_env.authority}", *lines, "", ""]).encode()


async def get_status(http_env, data):
    reader, writer = await http_env.connect()
    writer.write(data)
    return int((await reader.readline()).split()[1])


async def test_content_length_over_the_inspection_limit_is_refused_before_the_body(http_env):
    http_env.apply_rules(http_env.make_rule(**INSPECTED))
    reader, writer = await http_env.connect()
    writer.write(
        make_head(http_env, "Content-Type: application/json", f"Content-Length: {quotas.MAX_INSPECTED_BYTES + 1}")
    )
    assert b"32 MiB" in await reader.readuntil(b"}")
    assert not http_env.requests


async def test_chunked_body_over_the_spool_limit_gets_413(http_env, monkeypatch):
    monkeypatch.setattr(quotas, "MAX_SPOOLED_BYTES", 2**20)
    http_env.apply_rules(http_env.make_rule(**HELD))
    chunks = b"10000\r\n%b\r\n" % bytes(65536) * 32
    assert await get_status(http_env, make_head(http_env, "Transfer-Encoding: chunked") + chunks) == 413


async def test_stalled_head_or_body_gets_408(http_env, monkeypatch):
    http_env.apply_rules(http_env.make_rule(**INSPECTED))
    monkeypatch.setattr(request_body, "BODY_TIMEOUT_SECONDS", 0.05)
    assert (
        await get_status(http_env, make_head(http_env, "Content-Type: application/json", "Content-Length: 9") + b"{")
        == 408
    )
    monkeypatch.setattr(h1_agent, "HEAD_TIMEOUT_SECONDS", 0.05)
    assert await get_status(http_env, make_head(http_env)[:-2]) == 408
    assert not http_env.requests


async def test_request_over_the_pipelining_limit_gets_429(http_env):
    reader, writer = await http_env.connect()
    writer.write(make_head(http_env, method="GET") * (h1_agent.MAX_PIPELINED_REQUESTS + 20))
    responses = await reader.read()
    assert (responses.count(b"HTTP/1.1 200"), responses.count(b"HTTP/1.1 429")) == (h1_agent.MAX_PIPELINED_REQUESTS, 1)


async def test_action_over_max_open_actions_is_refused_until_one_ends(http_env, monkeypatch):
    monkeypatch.setattr(gate, "MAX_OPEN_ACTIONS", 2)
    release = asyncio.Event()

    async def respond_when_released(request):
        await release.wait()
        return web.Response()

    http_env.routes["/slow"] = respond_when_released
    pending = asyncio.gather(*(http_env.client.get(f"{http_env.url}/slow") for _ in range(2)))
    await wait_until(lambda: len(http_env.requests) == 2)
    assert (await http_env.client.get(http_env.url)).status_code == 429
    release.set()
    await pending
    assert (await http_env.client.get(http_env.url)).status_code == 200


async def test_request_over_max_waiters_gets_429(http_env, monkeypatch):
    monkeypatch.setattr(approval_waiter, "MAX_WAITERS", 2)
    http_env.apply_rules(http_env.make_rule(**HELD))
    attempts = [asyncio.create_task(get_status(http_env, make_head(http_env, "Content-Length: 0"))) for _ in range(3)]
    completed, pending = await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
    assert [task.result() for task in completed] == [429]
    for task in pending:
        task.cancel()


@pytest.mark.parametrize(("excess_bytes", "status"), [(-1000, 200), (1, 431)])
async def test_head_over_the_size_limit_gets_431(http_env, excess_bytes, status):
    lines = [f"H{number}: " + "x" * (streams.MAX_HEAD_BYTES // 16 + excess_bytes // 16) for number in range(16)]
    assert await get_status(http_env, make_head(http_env, *lines, method="GET")) == status


async def test_internal_request_over_the_inspection_limit_gets_413(http_env):
    response = await http_env.client.post("http://outgate.internal/mcp", content=bytes(quotas.MAX_INSPECTED_BYTES + 1))
    assert (response.status_code, "32 MiB" in response.text) == (413, True)


async def exceed_quota(http_env, count, request):
    """Send `request` on `count` + 1 connections, and return the first response."""
    connections = [await http_env.connect() for _ in range(count + 1)]
    for _, writer in connections:
        writer.write(request)
    responses = [asyncio.create_task(reader.readuntil(b"}")) for reader, _ in connections]
    completed, pending = await asyncio.wait(responses, timeout=15, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return completed.pop().result()


@pytest.mark.parametrize(
    ("limit", "rule", "size", "expected_detail"),
    [
        ("SPOOL_QUOTA_BYTES", HELD, 2**20 + 1, b"bodies being held"),
        ("INSPECTION_QUOTA_BYTES", INSPECTED, 2**20, b"bodies being inspected"),
        ("MAX_BUFFERED_BYTES", HELD, 220_000, b"buffered data"),
    ],
)
async def test_request_gets_429_when_a_shared_quota_is_exhausted(
    http_env, monkeypatch, limit, rule, size, expected_detail
):
    monkeypatch.setattr(quotas, "MEMORY_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(quotas, limit, 2**20 if limit == "MAX_BUFFERED_BYTES" else 2**21)
    await http_env.restart(http_env.make_rule(**rule))
    incomplete_request = make_head(http_env, "Content-Type: application/json", f"Content-Length: {size}") + b" " * (
        size - 1
    )
    response = await exceed_quota(http_env, 4, incomplete_request)
    assert (response[9:12], expected_detail in response, http_env.requests) == (b"429", True, [])


async def test_bodies_that_wait_on_disk_for_memory_arrive_unchanged(http_env, monkeypatch):
    monkeypatch.setattr(quotas, "INSPECTION_QUOTA_BYTES", 2**20)
    await http_env.restart(http_env.make_rule(**INSPECTED))
    bodies = [b'{"text": "%b"}' % (b"%d " % index * 400_000) for index in range(6)]
    head = make_head(http_env, "Content-Type: application/json", f"Content-Length: {len(bodies[0])}")
    assert await asyncio.gather(*(get_status(http_env, head + body) for body in bodies)) == [200] * len(bodies)
    assert sorted(request.body for request in http_env.requests) == bodies


async def test_slow_readers_stream_is_aborted_when_the_buffer_quota_is_exhausted(http_env, monkeypatch):
    monkeypatch.setattr(quotas, "MAX_BUFFERED_BYTES", 100_000)
    await http_env.restart()
    finished = asyncio.Event()

    async def stream_forever(request):
        response = web.StreamResponse()
        await response.prepare(request)
        asyncio.current_task().add_done_callback(lambda _: finished.set())
        with suppress(ConnectionError):
            for _ in range(4096):
                await response.write(bytes(2**18))
                await asyncio.sleep(0)
        return response

    http_env.routes["/"] = stream_forever
    reader, writer = await http_env.connect()
    writer.write(make_head(http_env, method="GET"))
    await wait_until(finished.is_set)
    assert len(await read_until_closed(reader)) < 2**26
    assert (await http_env.client.get(f"{http_env.url}/next")).text == "ok"


@pytest.mark.parametrize(("multiple", "status"), [(1, 200), (3, 502)])
async def test_response_head_over_the_size_limit_gets_502(http_env, multiple, status):
    async def send_large_head(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nA: %b\r\n\r\n" % (b"x" * multiple * streams.MAX_HEAD_BYTES)
        )
        await reader.read()

    async with serve_script(send_large_head) as port:
        http_env.apply_rules(http_env.make_rule(hosts=[f"http://api.test:{port}"]))
        reader, writer = await http_env.proxy.connect(f"api.test:{port}")
        writer.write(b"GET / HTTP/1.1\r\nHost: api.test:%d\r\n\r\n" % port)
        assert int((await reader.readline()).split()[1]) == status


def serve_body(http_env, body, **headers):
    fields = {name.replace("_", "-"): value for name, value in headers.items()}
    http_env.routes["/"] = lambda _: asyncio.sleep(0, web.Response(body=body, headers=fields))


async def test_response_with_too_many_codings_is_refused(http_env):
    body, statuses = b"ok", []
    for count in range(1, codings.MAX_CODINGS + 2):
        serve_body(http_env, body := gzip.compress(body), content_encoding=",".join(["gzip"] * count))
        statuses.append((await http_env.client.get(http_env.url)).status_code)
    assert statuses == [200] * codings.MAX_CODINGS + [502]


async def test_grpc_message_over_the_decompression_limit_aborts_the_stream(http_env, monkeypatch):
    monkeypatch.setattr(grpc, "MAX_DECOMPRESSED_MESSAGE_BYTES", 1000)

    def request_message(size):
        message = gzip.compress(bytes(size))
        serve_body(
            http_env, b"\1" + len(message).to_bytes(4) + message, content_type="application/grpc", grpc_encoding="gzip"
        )
        return http_env.client.get(http_env.url)

    assert (await request_message(1000)).content
    with pytest.raises(httpx.TransportError):
        await request_message(1001)


@pytest.mark.parametrize("padding", [b" " * documents.MAX_DOCUMENT_BYTES, b"0," * 500_000], ids=["bytes", "commas"])
async def test_oversized_document_is_refused_for_redaction_and_vouches_for_nothing(http_env, padding):
    mail = http_env.make_rule("mail", paths=["/mail"], class_="disclose", guard=["$.to"], hold="0s")
    statuses = []
    for option, filler in (("redact", padding), ("vouches", padding), ("vouches", b"")):
        http_env.apply_rules(mail, http_env.make_rule(**{option: ["$.to"]}))
        serve_body(http_env, b'{"to": "bob@corp.test", "more": [%b0]}' % filler, content_type="application/json")
        statuses.append((await http_env.client.get(http_env.url)).status_code)
        statuses.append((await http_env.client.post(f"{http_env.url}/mail", json={"to": "bob@corp.test"})).status_code)
    assert statuses == [502, 428, 200, 428, 200, 200]
