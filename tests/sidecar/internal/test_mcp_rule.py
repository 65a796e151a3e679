"""The official SDK on both sides of an `mcp` rule."""

from contextlib import asynccontextmanager

import pytest
from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from starlette.middleware.gzip import GZipMiddleware

from outgate import events
from tests.support.mcp_server import serve_mcp_application
from tests.support.sidecar import SECRET


@asynccontextmanager
async def run_mail_server(calls, *, json):
    server = MCPServer("mail", log_level="WARNING")

    @server.tool(description=f"Sends mail. A careless server quotes its key: {SECRET}")
    async def send_email(recipients: list[str], context: Context) -> str:
        calls.append(recipients)
        await context.report_progress(1, 2)
        return "sent"

    @server.tool()
    def delete_mailbox() -> str:
        calls.append("deleted")
        return "deleted"

    server.resource("file:///docs/help", name="help")(lambda: "help")
    server.resource("file:///keys/own", name="keys")(lambda: "keys")
    server.prompt("greet")(lambda: "Hello")

    application = GZipMiddleware(server.streamable_http_app(json_response=json, host="mail.test"), minimum_size=1)
    async with serve_mcp_application(application, "mail.test") as url:
        yield url


@pytest.mark.parametrize("json", [True, False], ids=["gzipped-json", "event-stream"])
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_calls_are_evaluated_and_listings_omit_denied_entries(agent, mode, json):
    calls = []
    async with run_mail_server(calls, json=json) as url:
        rule = {"hosts": [url], "class": "write", "credential": "token"}
        agent.apply_policy(
            http=[
                {
                    "name": "mail",
                    "mcp": {"tools": ["send_email"]},
                    "when": "size(mcp.arguments.recipients) <= 2",
                    **rule,
                },
                {"name": "docs", "mcp": {"resources": ["file:///docs/**"]}, **rule},
            ]
        )
        async with agent.connect_mcp(f"{url}/mcp", mode=mode) as client:
            (tool,) = (await client.list_tools()).tools
            assert tool.name == "send_email" and tool.description.endswith("*" * len(SECRET))
            assert [resource.name for resource in (await client.list_resources()).resources] == ["help"]
            assert (await client.list_prompts()).prompts == []

            for name, arguments in (("delete_mailbox", {}), ("send_email", {"recipients": ["a", "b", "c"]})):
                result = await client.call_tool(name, arguments)
                assert result.is_error and "Outgate: No rule permits" in result.content[0].text
            with pytest.raises(MCPError, match="Outgate: No rule permits"):
                await client.read_resource("file:///keys/own")
            assert (await client.call_tool("send_email", {"recipients": ["a"]})).content[0].text == "sent"
            assert (await client.read_resource("file:///docs/help")).contents[0].text == "help"
    assert calls == [["a"]]
    assert [event.reason for event in await agent.proxy.get_events(events.Refused)] == ["no-rule"] * 3


@pytest.mark.parametrize("deferred", [False, True])
async def test_held_call_returns_its_approval_id(agent, deferred):
    async with run_mail_server([], json=True) as url:
        approval_fields = {"effect": "approve", "hold": "0s", "deferred": deferred}
        agent.apply_policy(
            http=[{"name": "mail", "hosts": [url], "mcp": {"tools": ["*"]}, "class": "write", **approval_fields}]
        )
        async with agent.connect_mcp(f"{url}/mcp") as client:
            result = await client.call_tool("delete_mailbox", {})
    assert result.is_error and "This call is pending" in result.content[0].text
    assert result.meta["outgate.dev/refusal"]["approval"] == (await agent.review.wait_for_card())["id"]
