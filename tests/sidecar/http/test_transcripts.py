"""The relay's state machines, driven event by event on fake transports."""

import asyncio
import logging

import pytest
from jh2 import events as h2_events
from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.errors import ErrorCodes

from outgate_sidecar.http.phases import ExchangePhase, PhaseError
from tests.support.relay_harness import RelayHarness, create_sidecar, run_until_idle

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
SETTINGS_FRAME = b"\0\0\0\4\0\0\0\0\0"
UPGRADE = "Connection: Upgrade", "Upgrade: websocket"


def make_request(line="GET /open/a", *fields):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: api.test", *fields, "", ""]).encode()


async def deliver(transport, data):
    assert transport.receive(data)
    await run_until_idle()


@pytest.fixture
async def relay(tmp_path, caplog):
    harness = RelayHarness(create_sidecar(tmp_path))
    yield harness
    await harness.close()
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
async def agent(relay):
    return relay.connect_agent()


@pytest.fixture
async def pooled(relay, agent):
    """An idle upstream connection, left by one complete exchange."""
    await deliver(agent, make_request())
    await deliver(relay.upstreams[0], OK)
    assert (relay.upstreams[0].read(), agent.read()) == (make_request(), OK)
    relay.outcomes.clear()
    relay.intents.clear()
    return relay.upstreams[0]


def test_undeclared_transition_raises_and_closed_is_final():
    with pytest.raises(PhaseError):
        ExchangePhase.ADMITTING.advance(ExchangePhase.FORWARDING)
    assert ExchangePhase.CLOSED.advance(ExchangePhase.FORWARDING) is ExchangePhase.CLOSED


async def test_gate_can_await_a_future_before_its_first_decision(relay, agent, pooled, monkeypatch):
    gate, released = relay.sidecar.gate, asyncio.Event()
    admit = gate.admit

    async def admit_after_wait(*arguments):
        async with asyncio.timeout(60):
            await released.wait()
        return await admit(*arguments)

    monkeypatch.setattr(gate, "admit", admit_after_wait)
    await deliver(agent, make_request())
    assert (pooled.read(), relay.intents) == (b"", {})
    released.set()
    await run_until_idle()
    assert pooled.read() == make_request()
    await deliver(pooled, OK)
    assert agent.read() == OK


async def test_messages_split_into_single_bytes_arrive_unchanged(relay, agent):
    request = make_request("POST /open/a", "Content-Length: 4") + b"body"
    for byte in request:
        await deliver(agent, bytes([byte]))
    for byte in b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK:
        await deliver(relay.upstreams[0], bytes([byte]))
    assert (relay.upstreams[0].read(), agent.read(), relay.get_results()) == (request, OK, [(200, None)])


async def test_inspected_body_is_not_sent_before_the_commit(relay, agent):
    await deliver(agent, make_request("POST /inspected/a", "Content-Type: application/json", "Content-Length: 11"))
    await deliver(agent, b'{"ok":')
    assert (relay.upstreams, relay.intents) == ([], {})
    await deliver(agent, b"true}")
    assert relay.upstreams[0].read().endswith(b'\r\n\r\n{"ok":true}')


async def test_pipelined_requests_are_answered_in_order_before_a_malformed_one(relay, agent, pooled):
    await deliver(agent, make_request("GET /open/b") + make_request("GET /denied") + b"\0\r\n")
    assert (pooled.read(), agent.read(), agent.reading) == (make_request("GET /open/b"), b"", False)
    await deliver(pooled, OK)
    assert [response[:3] for response in agent.read().split(b"HTTP/1.1 ")[1:]] == [b"200", b"403", b"400"]
    assert pooled.read() == b""


@pytest.mark.parametrize("reads", [[OK + OK], [OK, OK], [OK + b"H"]])
async def test_surplus_response_is_never_given_to_the_next_request(relay, agent, pooled, reads):
    await deliver(agent, make_request() + make_request("GET /open/b"))
    for data in reads:
        pooled.receive(data)
    await run_until_idle()
    assert (agent.read(), pooled.closed_by) == (OK, "abort")
    assert relay.upstreams[1].read() == make_request("GET /open/b")


async def test_surplus_response_in_the_iteration_of_a_new_request_is_not_its_response(relay, agent, pooled):
    agent.receive(make_request("GET /open/b"))
    await deliver(pooled, OK)
    assert (agent.read(), pooled.read(), pooled.closed_by) == (b"", b"", "abort")
    assert relay.upstreams[1].read() == make_request("GET /open/b")


async def test_read_is_retried_once_when_a_pooled_connection_closes(relay, agent, pooled):
    await deliver(agent, make_request())
    pooled.receive_eof()
    await run_until_idle()
    assert (relay.upstreams[1].read(), agent.read()) == (make_request(), b"")
    relay.upstreams[1].receive_eof()
    await run_until_idle()
    assert agent.read().startswith(b"HTTP/1.1 502")
    assert (len(relay.upstreams), relay.get_results()) == (2, [(None, "upstream-failed")])


@pytest.mark.parametrize(("line", "response_prefix"), [("POST /open/a", b""), ("GET /open/a", b"HT")])
async def test_request_that_may_have_had_an_effect_is_not_retried(relay, agent, line, response_prefix):
    await deliver(agent, make_request())
    await deliver(relay.upstreams[0], OK)
    await deliver(agent, make_request(line))
    upstream, upstream_count = relay.upstreams[-1], len(relay.upstreams)
    if response_prefix:
        upstream.receive(response_prefix)
    upstream.receive_eof()
    await run_until_idle()
    assert agent.read().startswith(OK + b"HTTP/1.1 502")
    assert len(relay.upstreams) == upstream_count


@pytest.mark.parametrize(("event", "fault"), [("lock", "locked"), ("disconnect", "agent-gone")])
async def test_nothing_is_sent_after_a_lock_or_disconnect_during_the_dial(relay, agent, event, fault):
    relay.pool.dial_permitted.clear()
    await deliver(agent, make_request())
    if event == "lock":
        relay.pool.dial_permitted.set()
        relay.set_locked(True)
    else:
        agent.receive_reset()
        asyncio.get_running_loop().call_soon(relay.pool.dial_permitted.set)
    await run_until_idle()
    assert (relay.upstreams, relay.get_results()) == ([], [(None, fault)])


async def test_lock_during_a_response_aborts_both_legs_at_once(relay, agent, pooled):
    await deliver(agent, make_request())
    await deliver(pooled, CHUNKED_HEAD + b"1\r\na\r\n")
    relay.set_locked(True)
    assert (agent.closed_by, pooled.closed_by, relay.get_results()) == ("abort", "abort", [(200, "locked")])
    assert agent.read() == CHUNKED_HEAD + b"1\r\na\r\n"


async def test_closing_an_exchange_does_not_abort_the_connection_that_it_released(relay, agent, pooled):
    await deliver(agent, make_request())
    pooled.receive(OK)
    agent.receive_reset()
    await run_until_idle()
    assert (pooled.closed_by, len(relay.outcomes)) == (None, 1)


@pytest.mark.parametrize(
    ("head", "ending", "complete"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\n", "receive_eof", True),
        (b"HTTP/1.1 200 OK\r\n\r\n", "receive_reset", False),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", "receive_eof", False),
    ],
)
async def test_only_a_clean_close_completes_an_unframed_response(relay, agent, pooled, head, ending, complete):
    await deliver(agent, make_request())
    pooled.receive(head + b"ab")
    getattr(pooled, ending)()
    await run_until_idle()
    assert agent.read().endswith(b"ab\r\n0\r\n\r\n") == complete
    assert agent.closed_by == (None if complete else "abort")


async def test_early_response_discards_the_rest_of_the_request(relay, agent):
    await deliver(agent, make_request("POST /open/a", "Transfer-Encoding: chunked") + b"2\r\nab\r\n")
    await deliver(relay.upstreams[0], OK)
    await deliver(agent, b"2\r\ncd\r\n0\r\n\r\n" + make_request())
    assert (agent.read(), relay.upstreams[0].closed_by) == (OK, "abort")
    assert relay.upstreams[0].read().endswith(b"\r\n\r\n2\r\nab\r\n")
    assert relay.upstreams[1].read() == make_request()


async def test_full_write_buffer_pauses_the_other_leg(relay, agent):
    await deliver(agent, make_request("POST /open/a", "Transfer-Encoding: chunked"))
    upstream = relay.upstreams[0]
    for writable in (False, True):
        upstream.set_writable(writable)
        assert agent.reading == writable
    for writable in (False, True):
        agent.set_writable(writable)
        assert upstream.reading == writable


@pytest.mark.parametrize("status", [101, 200])
async def test_bytes_after_an_upgrade_request_are_sent_only_after_101(relay, agent, status):
    await deliver(agent, make_request("GET /socket", *UPGRADE) + b"early")
    upstream = relay.upstreams[0]
    assert upstream.read() == make_request("GET /socket", *UPGRADE)
    switch = b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    await deliver(upstream, switch if status == 101 else OK)
    assert (upstream.read(), agent.closed_by) == ((b"early", None) if status == 101 else (b"", "close"))


class Http2Peer:
    """The remote end of an HTTP/2 connection to the relay."""

    def __init__(self, transport, *, is_client):
        self.transport = transport
        self.codec = H2Connection(H2Configuration(is_client))
        self.codec.initiate_connection()

    async def flush(self):
        await deliver(self.transport, self.codec.data_to_send())

    def read_events(self, kind):
        return [event for event in self.codec.receive_data(self.transport.read()) if isinstance(event, kind)]

    def send_request(self, stream_id, path):
        fields = {":method": "GET", ":scheme": "https", ":authority": "api.test", ":path": path}
        self.codec.send_headers(stream_id, list(fields.items()), end_stream=True)

    def send_response(self, stream_id, body, *, end_stream=True):
        self.codec.send_headers(stream_id, [(":status", "200")])
        self.codec.send_data(stream_id, body, end_stream=end_stream)


@pytest.fixture
async def http2_peers(relay):
    """A client and a server, with streams 1 and 3 open through the relay."""
    client = Http2Peer(relay.connect_agent(http2=True), is_client=True)
    client.send_request(1, "/open/1")
    client.send_request(3, "/open/3")
    await client.flush()
    server = Http2Peer(relay.upstreams[0], is_client=False)
    assert len(server.read_events(h2_events.RequestReceived)) == 2
    return client, server


async def test_http2_responses_in_reverse_order_reach_their_own_streams(relay, http2_peers):
    client, server = http2_peers
    server.send_response(3, b"three")
    server.send_response(1, b"one")
    await server.flush()
    bodies = {event.stream_id: event.data for event in client.read_events(h2_events.DataReceived)}
    assert (bodies, relay.get_results()) == ({1: b"one", 3: b"three"}, [(200, None)] * 2)


async def test_http2_reset_cancels_only_its_own_upstream_stream(relay, http2_peers):
    client, server = http2_peers
    client.codec.reset_stream(3)
    await client.flush()
    assert [event.stream_id for event in server.read_events(h2_events.StreamReset)] == [3]
    assert relay.get_results() == [(None, "agent-gone")]


async def test_http2_stream_reset_in_the_read_that_opened_it_is_never_admitted(relay):
    client = Http2Peer(relay.connect_agent(http2=True), is_client=True)
    client.send_request(1, "/open/1")
    client.codec.reset_stream(1)
    await client.flush()
    assert (relay.intents, relay.upstreams) == ({}, [])


@pytest.mark.parametrize("response_began", [False, True])
async def test_http2_refused_stream_is_retried_only_before_its_response(relay, http2_peers, response_began):
    _, server = http2_peers
    if response_began:
        server.send_response(3, b"a", end_stream=False)
    server.codec.reset_stream(3, ErrorCodes.REFUSED_STREAM)
    await server.flush()
    expected = (1, [(200, "upstream-failed")]) if response_began else (2, [])
    assert (len(relay.upstreams), relay.get_results()) == expected


async def test_settings_frame_from_the_upstream_resends_the_body_in_http2(relay, agent):
    await deliver(agent, make_request("POST /open/a", "Content-Length: 4") + b"body")
    await deliver(relay.upstreams[0], SETTINGS_FRAME)
    server = Http2Peer(relay.upstreams[1], is_client=False)
    assert [event.data for event in server.read_events(h2_events.DataReceived)] == [b"body"]
    server.send_response(1, b"ok")
    await server.flush()
    assert [(outcome.status, outcome.sent) for outcome in relay.outcomes] == [(200, 4)]
