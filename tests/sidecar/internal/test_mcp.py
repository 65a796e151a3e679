"""The MCP server's protocol handling. Its tools are tested in test_tools.py."""

import asyncio

import pytest
from mcp import MCPError
from mcp_types.version import KNOWN_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS

from outgate import events
from outgate_sidecar.internal import mcp
from tests.support.prerequisites import wait_until

URL = "http://outgate.internal/mcp"
MODERN = MODERN_PROTOCOL_VERSIONS[-1]


def create_message(method, id=1, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


@pytest.mark.parametrize("version", KNOWN_PROTOCOL_VERSIONS)
async def test_sdk_lists_and_calls_tools_in_every_protocol_version(agent, monkeypatch, version):
    # The SDK has no option for the version that it offers in a handshake.
    monkeypatch.setattr("mcp.client.session.LATEST_HANDSHAKE_VERSION", version)
    async with agent.connect_mcp(mode="auto" if version in MODERN_PROTOCOL_VERSIONS else "legacy") as client:
        assert client.protocol_version == version
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(tools) == ["capabilities", "http_request", "ssh_exec", "wait_for_approval"]
        assert all(tool.description for tool in tools.values())
        assert tools["ssh_exec"].input_schema["required"] == ["host", "user", "command"]
        assert [tool.annotations.read_only_hint for tool in tools.values()] == [True, False, False, True]

        result = await client.call_tool("capabilities")
        assert "### api" in result.content[0].text
        assert result.structured_content == (await agent.client.get("http://outgate.internal/")).json()
        assert '"body":"ok"' in (await client.call_tool("http_request", {"url": agent.url})).content[0].text
        with pytest.raises(MCPError, match="no tool 'shell'"):
            await client.call_tool("shell", {})


async def test_server_is_available_over_tls(agent):
    async with agent.connect_mcp("https://outgate.internal/mcp") as client:
        assert not (await client.call_tool("capabilities")).is_error


@pytest.mark.parametrize("mode", ["legacy", MODERN])
async def test_cancelled_call_sends_nothing(agent, mode):
    agent.apply_policy(http=[agent.create_rule(effect="approve")])
    async with agent.connect_mcp(mode=mode) as client:
        call = asyncio.create_task(client.call_tool("http_request", {"url": agent.url, "method": "POST"}))
        card = await agent.review.wait_for_card()
        call.cancel()
        await wait_until(lambda: agent.proxy.sidecar._approval_waiter._waiter_counts.total() == 0, 10)
        await agent.review.submit_vote(card["id"])
        answer = await client.call_tool("wait_for_approval", {"approval": card["id"]})
    assert answer.structured_content["status"] == "approved"
    assert await agent.proxy.get_events(events.Intent) == []


async def test_cancellation_from_another_client_is_ignored(agent):
    agent.apply_policy(http=[agent.create_rule(effect="approve")])
    request = create_message("tools/call", name="http_request", arguments={"url": agent.url})
    call = asyncio.create_task(agent.client.post(URL, json=request, headers={"Mcp-Session-Id": "one"}))
    card = await agent.review.wait_for_card()
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    assert (await agent.client.post(URL, json=cancel, headers={"Mcp-Session-Id": "two"})).status_code == 202
    await agent.review.submit_vote(card["id"])
    assert (await call).json()["result"]["structuredContent"]["body"] == "ok"


async def test_batch_gets_a_reply_for_each_request(agent):
    batch = [
        create_message("ping"),
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        create_message("prompts/list", "b"),
    ]
    first, second = (await agent.client.post(URL, json=batch)).json()
    assert (first["id"], first["result"], second["id"], second["error"]["code"]) == (1, {}, "b", -32601)


async def test_invalid_body_gets_a_json_rpc_error(agent):
    nested_body = b'{"jsonrpc":"2.0","id":1,"params":{"arguments":' + b"[" * 100_000
    oversized_batch = b"[%b]" % b",".join([b'{"jsonrpc":"2.0"}'] * (mcp.MAX_BATCH_MESSAGES + 1))
    for body, code in {
        b"": -32700,
        b'{"jsonrpc":"\xff': -32700,
        nested_body: -32700,
        b"[]": -32600,
        oversized_batch: -32600,
    }.items():
        response = await agent.client.post(URL, content=body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, code), body[:30]


async def test_unknown_version_gets_the_supported_versions(agent):
    initialization = (
        await agent.client.post(URL, json=create_message("initialize", protocolVersion="2099-01-01"))
    ).json()
    assert initialization["result"]["protocolVersion"] == mcp.HANDSHAKE_VERSIONS[-1]
    response = await agent.client.post(URL, json=create_message("ping"), headers={"MCP-Protocol-Version": "2099-01-01"})
    assert response.status_code == 400
    assert set(response.json()["error"]["data"]["supported"]) == set(KNOWN_PROTOCOL_VERSIONS)


async def test_headers_that_differ_from_the_body_are_rejected(agent):
    meta = {"io.modelcontextprotocol/protocolVersion": MODERN}
    request = create_message("tools/call", name="http_request", arguments={"url": agent.url}, _meta=meta)
    headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "capabilities"}
    response = await agent.client.post(URL, json=request, headers=headers)
    assert (response.status_code, response.json()["error"]["code"], agent.upstream.requests) == (400, -32020, [])


async def test_cross_origin_and_get_requests_are_rejected(agent):
    request = create_message("tools/call", name="http_request", arguments={"url": agent.url})
    response = await agent.client.post(URL, json=request, headers={"Origin": "https://page.test"})
    assert (response.status_code, agent.upstream.requests) == (403, [])
    assert (await agent.client.get(URL)).status_code == 405


async def test_tool_call_over_the_concurrency_limit_is_rejected(agent, monkeypatch):
    monkeypatch.setattr(mcp, "MAX_TOOL_CALLS", 1)
    agent.apply_policy(http=[agent.create_rule(effect="approve")])
    first = asyncio.create_task(agent.call_tool("http_request", url=agent.url))
    card = await agent.review.wait_for_card()
    second = await agent.client.post(URL, json=create_message("tools/call", name="capabilities"))
    assert "running already" in second.json()["error"]["message"]
    await agent.review.submit_vote(card["id"])
    assert (await first)[1]["body"] == "ok"
    assert not (await agent.call_tool("capabilities"))[0]
