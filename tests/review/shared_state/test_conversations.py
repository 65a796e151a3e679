"""Tasks that the sidecar makes from inbound requests, and the handles that carry them."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from outgate.secret import Secret
from outgate.task import MAX_SUMMARY_LENGTH
from outgate_sidecar.capture import oidc
from outgate_sidecar.capture.conversations import append_summary
from outgate_sidecar.pod import create_inbound_proxy
from tests.review.shared_state.test_task_state import ISOLATED, NO_LEAK
from tests.review.shared_state.test_tasks import issue_token
from tests.support.oidc_issuer import AUDIENCE, OidcIssuer
from tests.support.prerequisites import wait_until
from tests.support.upstream import UpstreamServer, wait_forever

TOOLS = {"paths": ["/mcp"], "mcp": {"tools": ["lookup"]}, "class": "read"}


class ServiceFixture:
    """An agent behind inbound proxies. A test makes the agent's requests itself, with the baggage that it received."""

    def __init__(self, team, issuer, agent, http, stack):
        self.team, self.issuer, self.agent, self.http, self._stack = team, issuer, agent, http, stack
        self.listener = {
            "port": agent.port,
            "issuer": issuer.url,
            "audience": AUDIENCE,
            "conversation": {"header": "x-conversation", "path": "/threads/{id}", "body": "$.conversation"},
            "summary": "$.message",
        }
        agent.routes["/chat"] = self._stream_baggage

    async def _stream_baggage(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(request.headers["baggage"].encode() + b"\n")
        await wait_forever()

    async def start_pod(self, name="first", replica=None, **spec):
        spec = {"inbound": {"http": [self.listener]}, "session": ISOLATED, "flows": NO_LEAK, **spec}
        pod = await self.team.start_pod(name, replica, **spec)
        proxy = create_inbound_proxy(pod.sidecar)
        self._stack.push_async_callback(proxy.close)
        factory = partial(proxy.create_protocol, self.agent.port)
        server = await asyncio.get_running_loop().create_server(factory, "127.0.0.1", 0)
        self._stack.callback(server.close)
        pod.inbound_url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        return pod

    def send_request(self, pod, user, path="/echo", *, headers=None, token=None, **options):
        authorization = {"Authorization": f"Bearer {token or self.issuer.sign_token(user)}"}
        return self.http.post(pod.inbound_url + path, headers=authorization | (headers or {}), **options)

    async def get_status(self, *arguments, **options):
        async with self.send_request(*arguments, **options) as response:
            return response.status

    @asynccontextmanager
    async def open_request(self, pod, user, conversation, message="", **options):
        """Yield the agent's `baggage` header while the response is open."""
        body = {"conversation": conversation, "message": message}
        async with self.send_request(pod, user, "/chat", json=body, **options) as response:
            assert response.status == 200, await response.text()
            yield (await response.content.readline()).decode().strip()


@pytest.fixture(name="service")
async def service_fixture(team):
    async with (
        OidcIssuer() as issuer,
        UpstreamServer() as agent,
        aiohttp.ClientSession() as http,
        AsyncExitStack() as stack,
    ):
        yield ServiceFixture(team, issuer, agent, http, stack)


async def get_reason(pod, baggage, method="POST", path="/log", headers=None, **options):
    headers = ({"baggage": baggage} if baggage else {}) | (headers or {})
    return (await pod.client.request(method, path, headers=headers, **options)).headers.get("Outgate-Reason")


def build_mcp_message(method="tools/call", baggage=None):
    params = {"name": "lookup", "arguments": {}} if method == "tools/call" else {}
    meta = {"_meta": {"baggage": baggage}} if baggage else {}
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | meta}


async def test_only_a_valid_token_passes_and_the_agent_never_sees_it(service, monkeypatch):
    monkeypatch.setattr(oidc, "MIN_FETCH_INTERVAL_SECONDS", 0)
    pod, sign = await service.start_pod(), partial(service.issuer.sign_token, "ann")
    invalid_tokens = [
        "text",
        sign(aud="other"),
        sign(aud=None),
        sign(iss="https://other.test"),
        sign(exp=1),
        sign(exp=None),
        sign(nbf=2**32),
        sign(algorithm="none"),
        sign(key="k" * 32, algorithm="HS256"),
        sign(key=ec.generate_private_key(ec.SECP256R1())),
    ]
    assert [await service.get_status(pod, "ann", token=token) for token in invalid_tokens] == [401] * len(
        invalid_tokens
    )
    assert (await service.get_status(pod, None), service.agent.requests) == (403, [])

    service.issuer.rotate_key()
    token = sign(aud=["other", AUDIENCE])
    headers = {"Cookie": f"t={token}", "Outgate-Task": "x", "Outgate-Principal": "bob", "x-conversation": "c"}
    assert await service.get_status(pod, "ann", token=token, headers=headers | {"baggage": "outgate.task=x,a=b"}) == 200
    [request] = service.agent.requests
    assert token not in str(request.headers)
    assert (request.headers.getall("Outgate-Principal"), "Outgate-Task" in request.headers) == (["ann"], False)
    assert [member[:15] for member in request.headers["baggage"].split(",")] == ["outgate.task=h-", "a=b"]


async def test_conversation_belongs_to_its_first_principal_on_every_pod(service):
    first, second = await service.start_pod(), await service.start_pod("second", service.team.second_replica)
    id = "0b5ae0f2-5b1c-4f6e-9d57-1f0c7a9e2d11"
    assert await service.get_status(first, "ann", f"/threads/{id}/runs") == 200
    for pod in (first, second):
        for options, expected_status in (
            ({"path": f"/threads/{id}"}, 403),
            ({"path": f"/Threads/{id.upper()}/"}, 403),
            ({"headers": {"x-conversation": id.replace("-", "")}}, 403),
            ({"json": {"conversation": id}}, 403),
            ({"json": {"conversation": id}, "headers": {"x-conversation": "own"}}, 400),
            ({"data": f'{{"conversation": "{id}", "conversation": "own"}}'}, 400),
            ({"path": f"//threads/{id}"}, 400),
        ):
            assert await service.get_status(pod, "bob", **options) == expected_status, options
    assert len(service.agent.requests) == 1
    assert await service.get_status(second, "ann", json={"conversation": id}) == 200


async def test_conversation_keeps_its_words_and_labels_through_a_rollout(service):
    service.listener["params"] = {"customer": "customer_id"}
    service.team.rules["customers"]["paths"] = ["/customers/{task.customer}"]
    service.team.rules["mail"]["accepts"] = ["sensitive"]
    ann, bob = (service.issuer.sign_token(name, customer_id=id) for name, id in (("ann", 7), ("bob", 8)))
    old_pod = await service.start_pod()
    async with service.open_request(old_pod, None, "c1", "Write to a@example.test", token=ann) as baggage:
        assert [await get_reason(old_pod, baggage, "GET", f"/customers/{id}") for id in (8, 7)] == ["no-rule", None]
    await old_pod.stop()
    pod, mail = await service.start_pod("second"), {"path": "/mail", "json": {"to": "a@example.test"}}
    async with service.open_request(pod, None, "c1", "Go on", token=ann) as baggage:
        assert [await get_reason(pod, baggage), await get_reason(pod, baggage, **mail)] == ["flow-denies", None]
    async with service.open_request(pod, None, "c2", "Hello", token=bob) as baggage:
        assert [await get_reason(pod, baggage), await get_reason(pod, baggage, **mail)] == [None, "approval-pending"]


async def test_handle_is_stripped_and_expires_with_its_request(service):
    pod, upstream = await service.start_pod(), service.team.upstream
    async with service.open_request(pod, "ann", "c1") as baggage:
        assert await get_reason(pod, f"a=b, {baggage};p=1") is None
        assert (upstream.requests[-1].headers["baggage"], "Outgate-Task" in upstream.requests[-1].headers) == (
            "a=b",
            False,
        )
        assert await get_reason(pod, "", headers={"Outgate-Task": baggage.partition("=")[2]}) is None
        [task_id] = pod.sidecar.session.state.isolated
        assert await get_reason(pod, f"outgate.task=%00conversation/{task_id}") == "task-invalid"
        async with service.open_request(pod, "bob", "c2") as other_baggage:
            assert await get_reason(pod, f"{baggage},{other_baggage}") == "task-invalid"
    await wait_until(lambda: not pod.sidecar.session.task_handles.requests)
    assert await get_reason(pod, baggage) == "task-expired"
    token = await issue_token(service.team.first_replica)
    assert await get_reason(pod, f"outgate.task={token['token']}") is None
    assert "baggage" not in upstream.requests[-1].headers


async def test_trace_id_names_a_task_only_if_no_other_task_has_used_it(service):
    pod, traceparent = await service.start_pod(), f"00-{'a' * 32}-{'b' * 16}-01"
    resolve, headers = pod.sidecar.session.task_handles.resolve_traceparent, {"traceparent": traceparent}
    async with service.open_request(pod, "ann", "c1", headers=headers):
        assert resolve(traceparent).endswith(*pod.sidecar.session.state.isolated)
        async with service.open_request(pod, "bob", "c2", headers=headers):
            assert resolve(traceparent) == ""
        assert resolve(traceparent) == ""


async def test_mcp_call_takes_its_task_from_meta_and_never_from_the_header(service):
    service.team.rules["tools"] = TOOLS | {"labels": ["sensitive"]}
    pod, upstream = await service.start_pod(), service.team.upstream
    async with service.open_request(pod, "ann", "c1") as ann, service.open_request(pod, "bob", "c2") as bob:
        refused = await pod.client.post("/mcp", json=build_mcp_message(), headers={"baggage": ann})
        assert (refused.headers["Outgate-Reason"], "mcp 2" in refused.text, upstream.requests) == (
            "task-invalid",
            True,
            [],
        )
        assert await get_reason(pod, ann, path="/mcp", json=build_mcp_message(baggage=f"{bob},a=b")) is None
        assert json.loads(upstream.requests[-1].body) == build_mcp_message(baggage="a=b")
        assert [await get_reason(pod, ann), await get_reason(pod, bob)] == [None, "flow-denies"]


async def test_handshakes_and_start_up_traffic_need_no_task_and_no_flow_holds_them(service):
    service.team.rules["tools"] = TOOLS
    pod = await service.start_pod(session=ISOLATED | {"tasklessRules": ["tickets"]})
    async with service.open_request(pod, "ann", "c1") as baggage:
        await get_reason(pod, baggage, "GET", "/customers/7")
    for header in ("", baggage):
        for method in ("initialize", "tools/list"):
            assert await get_reason(pod, header, path="/mcp", json=build_mcp_message(method)) is None
    assert await get_reason(pod, "", "GET", "/tickets/91") is None
    assert await get_reason(pod, "", path="/mcp", json=build_mcp_message()) == "task-invalid"
    assert await get_reason(pod, "") == "task-invalid"


async def test_websocket_passes_until_the_policy_is_locked(service):
    async def echo_messages(request):
        await (socket := web.WebSocketResponse(protocols=["chat"])).prepare(request)
        async for message in socket:
            await socket.send_str(f"{message.data} {request.headers['baggage'][:12]}")
        return socket

    service.agent.routes["/threads/c1"] = echo_messages
    pod, headers = await service.start_pod(), {"Authorization": f"Bearer {service.issuer.sign_token('ann')}"}
    async with service.http.ws_connect(f"{pod.inbound_url}/threads/c1", headers=headers, protocols=["chat"]) as socket:
        await socket.send_str("hello")
        assert (socket.protocol, await socket.receive_str()) == ("chat", "hello outgate.task")
        pod.apply_policy({"locked": True})
        assert (await socket.receive()).type is not aiohttp.WSMsgType.TEXT
    assert await service.get_status(pod, "ann") == 403


async def test_body_that_names_nothing_is_streamed_unchanged(service):
    service.listener["conversation"] = {"header": "x-conversation"}
    pod, content = await service.start_pod(), bytes(range(256)) * 4096
    assert await service.get_status(pod, "ann", data=content, expect100=True) == 200
    assert (service.agent.requests[-1].body, "baggage" in service.agent.requests[-1].headers) == (content, False)


def test_truncated_summary_never_starts_inside_a_word():
    summary = append_summary("evil.a@example.test", "x" * (MAX_SUMMARY_LENGTH - len("a@example.test\n")))
    assert set(summary) == {"x"}


async def test_keys_are_fetched_through_the_company_proxy_with_its_login(service):
    async def forward_request(request):
        async with service.http.get(service.issuer.url + request.path) as response:
            return web.Response(body=await response.read())

    async with UpstreamServer() as proxy:
        proxy.routes = dict.fromkeys(("/.well-known/openid-configuration", "/keys"), forward_request)
        pod = await service.start_pod()
        pod.sidecar.dialer._proxy = "127.0.0.1", proxy.port
        pod.sidecar.dialer.set_proxy_login(Secret(b"user:p@ss/word:1"))
        assert await service.get_status(pod, "ann") == 200
    logins = [request.headers["Proxy-Authorization"] for request in proxy.requests]
    assert logins == [f"Basic {base64.b64encode(b'user:p@ss/word:1').decode()}"] * 2
