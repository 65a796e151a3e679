import asyncio
import hashlib
import os
import ssl

import httpx
import pytest
from aiohttp import web

from outgate import events
from tests.support.prerequisites import require_program, reserve_port, wait_until
from tests.support.sidecar import SECRET
from tests.support.upstream import serve_script

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


async def test_credential_replaces_the_agents_authentication_headers(http_env, client):
    agent_headers = {"Authorization": "Bearer mine", "Cookie": "a=b", "X-Api-Key": "mine", "X-Kept": "yes"}
    response = await client.get(f"{http_env.url}/a?b=c", headers=agent_headers)
    assert (response.status_code, response.text) == (200, "ok")
    (recorded,) = http_env.requests
    assert (recorded.target, recorded.headers["Authorization"], recorded.headers["X-Kept"]) == (
        "/a?b=c",
        f"Bearer {SECRET}",
        "yes",
    )
    assert "mine" not in str(recorded.headers) and "Cookie" not in recorded.headers


async def test_rule_without_credential_preserves_the_agents_headers(http_env):
    http_env.apply_rules(http_env.make_rule(credential=None))
    await http_env.client.get(http_env.url, headers={"Authorization": "Bearer mine", "x-MiXed": "1"})
    assert http_env.requests[0].headers["Authorization"] == "Bearer mine"
    assert "x-MiXed" in list(http_env.requests[0].headers)


async def test_refusal_names_its_reason_and_nothing_is_sent(http_env, client):
    http_env.apply_rules(
        http_env.make_rule(paths=["/ok/**"]),
        {"name": "never", "hosts": ["api.test"], "paths": ["/ok/no"], "effect": "deny"},
    )
    for path, reason, rule in [("/else", "no-rule", None), ("/ok/no", "rule-denies", "never")]:
        response = await client.post(http_env.url + path, content=b"x" * 300_000)
        assert (response.status_code, response.headers["outgate-reason"]) == (403, reason)
        assert response.headers["content-type"] == "application/problem+json"
        assert (response.json()["reason"], response.json()["rule"]) == (reason, rule)
    assert http_env.requests == []


async def test_every_action_has_a_record_with_no_query_or_secret(http_env):
    http_env.apply_rules(http_env.make_rule(paths=["/a"], class_="write"))
    await http_env.client.post(f"{http_env.url}/a?api_key=private", content=b"12345")
    await http_env.client.get(f"{http_env.url}/b")
    (intent,) = await http_env.proxy.get_events(events.Intent)
    (outcome,) = await http_env.proxy.get_events(events.Outcome)
    (refused,) = await http_env.proxy.get_events(events.Refused)
    assert (intent.target, intent.rule, intent.class_, intent.credential) == (
        f"POST {http_env.url}/a",
        "api",
        "write",
        "token",
    )
    assert "private" not in str(intent) and outcome.body_sha256 == hashlib.sha256(b"12345").hexdigest()
    assert (outcome.status, outcome.sent, outcome.received, outcome.fault) == (200, 5, 2, None)
    assert (refused.target, refused.reason) == (f"GET {http_env.url}/b", "no-rule")


async def test_write_is_durable_in_review_before_it_is_sent(http_env):
    async def list_intents(request):
        return web.json_response([isinstance(record.body, events.Intent) for record in http_env.review.read_records()])

    http_env.routes["/"] = list_intents
    http_env.apply_rules(http_env.make_rule(class_="write"))
    assert any((await http_env.client.post(http_env.url)).json())


@pytest.mark.parametrize("chunked", [False, True])
async def test_large_bodies_arrive_intact_in_both_directions(http_env, client, chunked):
    body = os.urandom(5 * 2**20 + 1)

    async def echo_body(request):
        return web.Response(body=await request.read())

    async def generate_chunks():
        for offset in range(0, len(body), 70_000):
            yield body[offset : offset + 70_000]

    http_env.routes["/"] = echo_body
    response = await client.put(http_env.url, content=generate_chunks() if chunked else body)
    assert hashlib.sha256(response.content).digest() == hashlib.sha256(body).digest()


async def test_slow_reader_applies_backpressure_to_the_upstream(http_env, client):
    written = 0

    async def stream_forever(request):
        nonlocal written
        response = web.StreamResponse()
        await response.prepare(request)
        while written < 2**30:
            await response.write(bytes(2**18))
            written += 2**18
        return response

    http_env.routes["/"] = stream_forever
    async with client.stream("GET", http_env.url):
        before = -1
        while before != written:
            before = written
            await asyncio.sleep(0.3)
    assert written < 64 * 2**20


async def test_server_sent_event_is_forwarded_before_the_next_is_written(http_env, client):
    first_received = asyncio.Event()

    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: " + SECRET[:9].encode() + b"\n\n")
        await first_received.wait()
        await response.write(b"data: two\n\n")
        return response

    http_env.routes["/"] = stream
    lines = []
    async with client.stream("GET", http_env.url) as response:
        async for line in response.aiter_lines():
            lines.append(line)
            first_received.set()
    assert lines == [f"data: {SECRET[:9]}", "", "data: two", ""]


async def test_connections_to_the_upstream_are_reused_across_clients(http_env):
    for method in ("GET", "HEAD", "POST", "GET"):
        async with http_env.proxy.create_client() as client:
            assert (await client.request(method, http_env.url)).status_code == 200
    assert len({recorded.peer_port for recorded in http_env.requests if recorded.method != "POST"}) == 1


async def test_redirect_is_not_followed(http_env):
    async def redirect(request):
        raise web.HTTPFound("/target")

    http_env.routes["/"] = redirect
    assert (await http_env.client.get(http_env.url)).headers["location"] == "/target"
    assert len(http_env.requests) == 1


@pytest.mark.parametrize("size", [0, 20 * 2**20])
@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
async def test_expect_100_continue_completes(http_env, size, version):
    curl = [require_program("curl"), "-sSf", version, "--expect100-timeout", "60", "-H", "Expect: 100-continue"]
    assert await http_env.proxy.run_command(*curl, "--data-binary", "@-", http_env.url, input=bytes(size)) == (
        0,
        b"ok",
        b"",
    )
    assert len(http_env.requests[0].body) == size


async def test_refusal_is_sent_instead_of_100_continue(http_env):
    http_env.apply_rules(http_env.make_rule(methods=["GET"]))
    reader, writer = await http_env.connect()
    writer.write(b"POST / HTTP/1.1\r\nHost: api.test\r\nExpect: 100-continue\r\nContent-Length: 99\r\n\r\n")
    assert (await reader.readline()).startswith(b"HTTP/1.1 403")


async def test_pipelined_requests_are_each_evaluated_and_answered_in_order(http_env):
    http_env.apply_rules(http_env.make_rule(paths=["/yes"]))
    reader, writer = await http_env.connect()
    request = b"POST /%b HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\n%b\r\nx"
    writer.write(request % (b"yes", b"") + request % (b"no", b"") + request % (b"yes", b"Connection: close\r\n"))
    responses = (await reader.read()).split(b"HTTP/1.1 ")[1:]
    assert [response_bytes[:3] for response_bytes in responses] == [b"200", b"403", b"200"]
    assert [(recorded.target, recorded.body) for recorded in http_env.requests] == [("/yes", b"x")] * 2


async def test_h2c_upgrade_is_ignored_and_its_body_is_forwarded(http_env):
    reader, writer = await http_env.connect()
    writer.write(
        b"POST / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
        b"HTTP2-Settings: AAA\r\nContent-Length: 5\r\n\r\nhello"
        b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n"
    )
    assert (await reader.read()).count(b"200 OK") == 2
    assert [(recorded.body, "Upgrade" in recorded.headers) for recorded in http_env.requests] == [
        (b"hello", False),
        (b"", False),
    ]


async def test_http_1_0_client_gets_a_streamed_body_until_close(http_env):
    async def stream(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"body")
        return response

    http_env.routes["/"] = stream
    reader, writer = await http_env.connect()
    writer.write(b"GET / HTTP/1.0\r\nHost: api.test\r\n\r\n")
    assert (await reader.read()).endswith(b"\r\n\r\nbody")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: api.test\r\nHost: other.test\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: other.test\r\n\r\n", 421),
        (b"GET / HTTP/1.1\r\nHost: api.test:1\r\n\r\n", 421),
        (b"GET https://other.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n", 421),
        (b"GET /a#b HTTP/1.1\r\nHost: api.test\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: api.test\r\nA : b\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: api.test\r\nA: b\r\n c\r\n\r\n", 400),
        (b"GET / HTTP/1.1\nHost: api.test\n\n", 400),
        (b"TRACE / HTTP/1.1\r\nHost: api.test\r\n\r\n", 400),
        (b"CONNECT other.test:443 HTTP/1.1\r\nHost: api.test\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: upgrade\r\nUpgrade: spdy\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
        (b"POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: api.test\r\nA: " + b"x" * 200_000, 431),
        (b"GET /" + b"x" * 20_000 + b" HTTP/1.1\r\nHost: api.test\r\n\r\n", 431),
        (b"GET / HTTP/1.1\r\nHost: api.test\r\n" + b"".join(b"h%d: x\r\n" % n for n in range(300)) + b"\r\n", 431),
    ],
    ids=lambda value: str(value)[:70],
)
async def test_malformed_or_ambiguous_request_gets_a_4xx_and_nothing_is_sent(http_env, request_bytes, status):
    reader, writer = await http_env.connect()
    writer.write(request_bytes)
    head = await reader.readuntil(b"\r\n\r\n")
    assert (int(head[9:12]), b"Outgate-Reason" in head) == (status, True)
    assert http_env.requests == []
    assert len(await http_env.proxy.get_events(events.Refused)) == 1


async def test_content_length_in_connection_header_does_not_remove_the_framing(http_env):
    reader, writer = await http_env.connect()
    inner = b"GET /smuggled HTTP/1.1\r\nHost: api.test\r\n\r\n"
    head = b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close, content-length\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % len(inner) + inner)
    await reader.read()
    assert [(recorded.target, recorded.body) for recorded in http_env.requests] == [("/", inner)]


async def test_upstream_that_closes_idle_connections_causes_no_5xx(http_env):
    async def close_when_idle(reader, writer):
        while True:
            await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 0.05 if writer in used else 10)
            used.add(writer)
            writer.write(OK)

    used = set()
    async with serve_script(close_when_idle) as port:
        http_env.apply_rules(http_env.make_rule(hosts=[f"http://api.test:{port}"]))
        for step in range(20):
            assert (await http_env.client.get(f"http://api.test:{port}/")).status_code == 200
            await asyncio.sleep(0.04 + step * 0.001)


@pytest.mark.parametrize(("method", "status", "expected_count"), [("GET", 200, 3), ("POST", 502, 2)])
async def test_only_a_read_is_retried_when_a_pooled_connection_closes(http_env, method, status, expected_count):
    received = []

    async def respond_once(reader, writer):
        received.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(OK)
        received.append(await reader.readuntil(b"\r\n\r\n"))

    async with serve_script(respond_once) as port:
        http_env.apply_rules(http_env.make_rule(hosts=[f"http://api.test:{port}"]))
        reader, writer = await http_env.proxy.connect(f"api.test:{port}")
        writer.write(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
        writer.write(b"%b / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n" % method.encode())
        assert int((await reader.read()).split(b"HTTP/1.1 ")[2][:3]) == status
    assert len(received) == expected_count


async def test_bytes_after_a_response_never_reach_the_next_request(http_env):
    async def send_surplus(reader, writer):
        while await reader.readuntil(b"\r\n\r\n"):
            writer.write(OK + b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nextra")

    async with serve_script(send_surplus) as port:
        http_env.apply_rules(http_env.make_rule(hosts=[f"http://api.test:{port}"]))
        assert [(await http_env.client.get(f"http://api.test:{port}/")).text for _ in range(3)] == ["ok"] * 3


@pytest.mark.parametrize(
    ("response_bytes", "outcome"),
    [
        (b"HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n" + OK, "ok"),
        (b"HTTP/1.0 200 OK\r\n\r\nuntil close", "until close"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", "cut"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\ncut\r\n", "cut"),
        (b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n", "502"),
        (b"not http\r\n\r\n", "502"),
        (b"", "502"),
    ],
)
async def test_unusual_response_is_forwarded_or_visibly_fails(http_env, response_bytes, outcome):
    async def send_response(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(response_bytes)

    async with serve_script(send_response) as port:
        http_env.apply_rules(http_env.make_rule(hosts=[f"http://api.test:{port}"]))
        try:
            response = await http_env.client.get(f"http://api.test:{port}/")
            assert (response.text if response.is_success else str(response.status_code)) == outcome
        except httpx.TransportError:
            assert outcome == "cut"


async def test_outgate_cookie_and_alt_svc_response_headers_are_dropped(http_env):
    async def forge_headers(request):
        return web.Response(headers={"Outgate-Reason": "locked", "Set-Cookie": "s=1", "Alt-Svc": 'h3=":443"', "A": "b"})

    http_env.routes["/"] = forge_headers
    headers = (await http_env.client.get(http_env.url)).headers
    assert headers.keys() & {"outgate-reason", "set-cookie", "alt-svc", "a"} == {"a"}


async def test_untrusted_or_unreachable_upstream_gives_a_refusal_with_the_reason(http_env):
    port = reserve_port()
    http_env.apply_rules(http_env.make_rule(upstreamCA=None, hosts=[http_env.authority, f"api.test:{port}"]))
    assert (await http_env.client.get(http_env.url)).json()["reason"] == "upstream-untrusted"
    assert (await http_env.client.get(f"https://api.test:{port}")).json()["reason"] == "upstream-failed"
    http_env.apply_rules(http_env.make_rule(hosts=[f"wrong.test:{http_env.upstream.port}"]))
    assert "mismatch" in (await http_env.client.get(f"https://wrong.test:{http_env.upstream.port}")).json()["detail"]
    assert http_env.requests == []


async def test_chain_passes_strict_verification(http_env):
    strict = http_env.proxy.create_tls_context()
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    _, writer = await http_env.proxy.connect(http_env.authority, strict)
    leaf = ssl.DER_cert_to_PEM_cert(writer.get_extra_info("ssl_object").getpeercert(True)).encode()
    verify = [
        require_program("openssl"),
        "verify",
        "-x509_strict",
        "-purpose",
        "sslserver",
        "-CAfile",
        http_env.proxy.ca_file,
    ]
    assert await http_env.proxy.run_command(*verify, input=leaf) == (0, b"stdin: OK\n", b"")


async def test_client_disconnect_aborts_the_upstream_request(http_env):
    cancelled = asyncio.Event()

    async def wait_for_cancel(request):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    http_env.routes["/"] = wait_for_cancel
    _, writer = await http_env.connect()
    writer.write(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    await wait_until(lambda: http_env.requests)
    writer.transport.abort()
    await cancelled.wait()
    assert (await http_env.proxy.get_events(events.Outcome))[0].fault == "agent-gone"
