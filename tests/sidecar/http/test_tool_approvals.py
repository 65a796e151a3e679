"""Held, refused and deferred MCP tool calls, on the wire. tests/agents has the real clients."""

import asyncio
import json

import pytest
from aiohttp import web

from outgate_sidecar.http import tool_calls
from tests.sidecar.http.test_approval_meaning import MCP, build_call
from tests.support.prerequisites import wait_until


@pytest.fixture
def calls(http_env):
    """The tool calls that the upstream has run."""
    received = []

    async def respond(request):
        message = await request.json()
        if message["method"] != "tools/call":
            return web.Response(status=202)
        received.append(message)
        result = {"content": [{"type": "text", "text": "refunded"}]}
        return web.json_response(text=json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}, indent=1))

    http_env.routes["/mcp"] = respond
    return received


def hold_refunds(http_env, **fields):
    rule = http_env.make_rule(effect="approve", mcp={"tools": ["refund"]}, methods=None, class_="write", **fields)
    http_env.apply_rules(rule)
    return rule


async def post_message(http_env, message, client=None):
    """Return every JSON-RPC message of the response."""
    response = await (client or http_env.client).post(f"{http_env.url}/mcp", json=message, headers=MCP)
    assert response.status_code == 200
    if response.headers["content-type"] != "text/event-stream":
        return [response.json()]
    return [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]


def get_text(messages):
    return messages[-1]["result"]["content"][0]["text"]


@pytest.mark.parametrize(("decision", "expected"), [("approve", "refunded"), ("deny", "wrong customer")])
async def test_call_with_a_progress_token_waits_on_a_stream(http_env, client, calls, decision, expected):
    hold_refunds(http_env)
    call = asyncio.create_task(post_message(http_env, build_call(3, {"progressToken": "p"}), client))
    card = await http_env.review.wait_for_card()
    await wait_until(lambda: http_env.proxy.sidecar.http_services.held_calls)
    await http_env.review.submit_vote(card["id"], decision, "wrong customer")
    messages = await call
    assert (messages[0]["params"]["progressToken"], messages[-1]["id"]) == ("p", 3)
    assert expected in get_text(messages) and len(calls) == (decision == "approve")
    assert not http_env.proxy.sidecar.http_services.held_calls


async def test_server_error_after_the_stream_began_is_a_tool_result(http_env):
    async def fail(_):
        return web.Response(status=500, text="out of\nservice")

    http_env.routes["/mcp"] = fail
    hold_refunds(http_env)
    call = asyncio.create_task(post_message(http_env, build_call(3, {"progressToken": 3})))
    await wait_until(lambda: http_env.proxy.sidecar.http_services.held_calls)
    await http_env.review.submit_vote((await http_env.review.wait_for_card())["id"])
    assert "status 500 and no tool result: out of\nservice" in get_text(await call)


async def test_cancelled_call_leaves_its_approval_for_the_repeat(http_env, calls):
    hold_refunds(http_env)
    call = asyncio.create_task(post_message(http_env, build_call(3, {"progressToken": 3})))
    await wait_until(lambda: http_env.proxy.sidecar.http_services.held_calls)
    cancellation = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 3}}
    await http_env.client.post(f"{http_env.url}/mcp", json=cancellation, headers=MCP)
    assert "pending" in get_text(await call)
    await http_env.review.submit_vote((await http_env.review.wait_for_card())["id"])
    assert (get_text(await post_message(http_env, build_call(4))), len(calls)) == ("refunded", 1)


async def test_refusal_before_the_body_is_read_is_a_tool_result(http_env):
    async def generate_body():
        await asyncio.sleep(0.05)
        yield json.dumps(build_call(9)).encode()

    http_env.apply_rules(locked=True)
    reply = (await http_env.client.post(f"{http_env.url}/mcp", content=generate_body(), headers=MCP)).json()
    assert (reply["id"], reply["result"]["isError"]) == (9, True) and "locked" in get_text([reply])


async def test_racing_repeats_of_a_deferred_call_all_get_its_one_result(http_env, calls, monkeypatch):
    monkeypatch.setattr(tool_calls, "SILENT_HOLD_SECONDS", 20)
    rule = hold_refunds(http_env, deferred=True)
    assert "pending" in get_text(await post_message(http_env, build_call(1)))
    card = await http_env.review.wait_for_card()
    repeats = [asyncio.create_task(post_message(http_env, build_call(index))) for index in range(2, 10)]
    await http_env.review.submit_vote(card["id"])
    replies = await asyncio.gather(*repeats)
    await http_env.restart(rule)
    replies.append(await post_message(http_env, build_call(10)))
    assert [(reply[-1]["id"], get_text(reply)) for reply in replies] == [(id, "refunded") for id in range(2, 11)]
    assert (len(calls), await http_env.review.list_pending()) == (1, [])
    continuation = build_call(11, inputResponses={"confirm": {"action": "accept", "content": {"sure": True}}})
    assert "pending" in get_text(await post_message(http_env, continuation))


async def test_repeat_of_a_sent_deferred_request_gets_its_response(http_env):
    http_env.apply_rules(http_env.make_rule(effect="approve", deferred=True))
    first = await http_env.client.post(http_env.url, json={"a": 1, "b": 2})
    await http_env.review.submit_vote(approval_id := first.headers["outgate-approval"])
    await http_env.client.get(f"http://outgate.internal/approvals/{approval_id}?wait")
    repeat = await http_env.client.post(http_env.url, json={"b": 2, "a": 1})
    assert (repeat.status_code, repeat.text, repeat.headers["outgate-approval"]) == (200, "ok", approval_id)
    assert len(http_env.requests) == 1
