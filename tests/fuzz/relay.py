"""The relay's state machines, under arbitrary bytes, splits and orders of events on both legs.

The input is a list of steps, separated by `|`. A step's first byte selects an event, and the rest is its data.
"""

import asyncio
import atexit
import logging
import re
import tempfile
from functools import cache
from logging.handlers import BufferingHandler

from jh2.connection import H2Connection

from tests.fuzz.registry import register_target
from tests.support.relay_harness import RelayHarness, create_sidecar, run_until_idle

MAX_STEPS = 48
GET = b"GET /open/%d HTTP/1.1\r\nHost: api.test\r\n\r\n"
POST = b"POST /inspected/1 HTTP/1.1\r\nHost: api.test\r\nContent-Type: application/json\r\n"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
REQUEST_LINE = re.compile(rb"[A-Z-]+ (/\S*) HTTP/1\.1\r\n")


@cache
def get_sidecar_and_runner():
    """The state is in memory-backed storage, since each lock and unlock is synced to disk."""
    directory, runner = tempfile.TemporaryDirectory(dir="/dev/shm"), asyncio.Runner()
    atexit.register(directory.cleanup)
    atexit.register(runner.close)
    return create_sidecar(directory.name), runner


def encode_http2_requests():
    client = H2Connection()
    client.initiate_connection()
    for stream_id, method in ((1, "GET"), (3, "POST")):
        fields = {":method": method, ":scheme": "https", ":authority": "api.test", ":path": f"/open/{stream_id}"}
        client.send_headers(stream_id, list(fields.items()), end_stream=method == "GET")
    client.send_data(3, b"body", end_stream=True)
    return client.data_to_send()


async def run_steps(sidecar, data, *, http2):
    """Assert that nothing is written upstream before a commit, and that each intent has exactly one outcome."""

    def check_committed(transport, written):
        assert relay.intents

    relay = RelayHarness(sidecar, check_committed)
    agent = relay.connect_agent(http2=http2)
    for step in filter(None, data.split(b"|")[:MAX_STEPS]):
        event, payload = step[:1], step[1:]
        upstream = relay.upstreams[-1] if relay.upstreams else None
        # Upper case is the agent's leg, and lower case the newest upstream connection.
        transport = agent if event.isupper() else upstream
        match event.lower():
            case b"d" if transport and payload:
                transport.receive(payload)
            case b"e" if transport:
                transport.receive_eof()
            case b"r" if transport:
                transport.receive_reset()
            case b"w" if transport:
                transport.set_writable(not transport.writable)
            case b"l":
                relay.set_locked(event.isupper())
            case b"1":
                await asyncio.sleep(0)
            case _:
                await run_until_idle()
    await relay.close()


async def run_numbered_requests(sidecar, data):
    """Valid messages in any order: each response names its request, and must reach the agent that sent it."""
    relay = RelayHarness(sidecar)
    agents = [relay.connect_agent(), relay.connect_agent()]
    requested, unsent = [[], []], {}
    for number, byte in enumerate(data[:MAX_STEPS]):
        event, index = byte % 8, byte // 8
        upstream = relay.upstreams[index % len(relay.upstreams)] if relay.upstreams else None
        if event < 2 and agents[event].receive(GET % number):
            requested[event].append(b"/open/%d" % number)
        elif event in (2, 3) and upstream:
            for path in REQUEST_LINE.findall(upstream.read()):
                assert any(intent.target.endswith(path.decode()) for intent in relay.intents.values())
                unsent[upstream] = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(path), path)
            response = unsent.get(upstream, b"")
            size = len(response) if event == 2 else index + 1
            if response and upstream.receive(response[:size]):
                unsent[upstream] = response[size:]
        elif event == 4 and upstream:
            upstream.receive_eof()
        elif event == 5:
            agents[index % 2].set_writable(index % 4 < 2)
        else:
            await (asyncio.sleep(0) if event == 6 else run_until_idle())
    await relay.close()
    for agent, paths in zip(agents, requested, strict=True):
        responses = agent.written.split(b"HTTP/1.1 ")[1:]
        assert len(responses) <= len(paths)
        for response, path in zip(responses, paths, strict=False):
            body = response.partition(b"\r\n\r\n")[2]
            is_truncated = response is responses[-1] and path.startswith(body)
            assert body == path or is_truncated or response.startswith(b"502")


def run_without_bugs(function, data, **options):
    """The relay catches its own bugs, such as a `PhaseError`, and logs them. Any such log record is a finding."""
    sidecar, runner = get_sidecar_and_runner()
    handler = BufferingHandler(capacity=10_000)
    handler.setLevel(logging.ERROR)
    logging.root.addHandler(handler)
    try:
        runner.run(function(sidecar, data, **options))
    finally:
        logging.root.removeHandler(handler)
    assert [record.getMessage() for record in handler.buffer] == []


@register_target(
    b"D"
    + GET % 1
    + GET % 2
    + b"|.|dHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\no|W|dk|W|.|e|.|dHTTP/1.1 204 \r\n\r\n|.",
    b"D"
    + POST
    + b'Transfer-Encoding: chunked\r\n\r\nb\r\n{"ok":|1|Dtrue}\r\n0\r\n\r\n|.|dHTTP/1.1 200 OK\r\n\r\na|L|e',
    b"DGET /socket HTTP/1.1\r\nHost: api.test\r\n" + UPGRADE + b"a|.|dHTTP/1.1 101 \r\n" + UPGRADE + b"\x81\1a|w|Db|E",
    b"DPUT /open/1 HTTP/1.1\r\nHost: api.test\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n|.|Da|r|.|Db|R",
)
def http1_relay(data):
    run_without_bugs(run_steps, data, http2=False)


# An empty SETTINGS frame, then HEADERS with status 200 and the last DATA on stream 1, then GOAWAY.
@register_target(
    b"D" + encode_http2_requests() + b"|.|d\0\0\0\4\0\0\0\0\0|d\0\0\1\1\4\0\0\0\1\x88|W|d\0\0\1\0\1\0\0\0\1a|W|."
    b"|d\0\0\x08\7\0\0\0\0\0\0\0\0\1\0\0\0\0|.|L|E"
)
def http2_relay(data):
    run_without_bugs(run_steps, data, http2=True)


@register_target(bytes([0, 1, 0, 7, 10, 3, 6, 2, 7, 4, 1, 7, 2, 10, 18, 7]))
def response_routing(data):
    run_without_bugs(run_numbered_requests, data)
