"""Real agents with their default timeouts call a real MCP server's tools, which a person approves or denies.

Each runs in a network namespace with no uplink. With OUTGATE_TEST_THOROUGH, the first approval takes two minutes.
"""

import asyncio
import json
import os
import socket
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from aiohttp import web
from mcp.server.mcpserver import MCPServer

from outgate_sidecar.http import tool_calls
from tests.agents.model_server import FINAL_ANSWER, ScriptedModel
from tests.support.mcp_server import serve_mcp_application
from tests.support.pod_network import Namespace
from tests.support.prerequisites import require_root, wait_until
from tests.support.sidecar import start_sidecar

THOROUGH = bool(os.environ.get("OUTGATE_TEST_THOROUGH"))
APPROVAL_DELAY_SECONDS = 120 if THOROUGH else 0.5
CLIENTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outgate/agents"
PROGRAMS = Path(__file__).with_name("programs")
MODEL_URL = "http://127.0.0.1:8000"
PROMPT = "Refund the orders."


def build_command(client: str, url: str) -> list:
    binaries = CLIENTS / "node/node_modules/.bin"
    servers = json.dumps({"mcpServers": {"shop": {"type": "http", "url": url}}})
    codex_settings = [
        'model_provider="scripted"',
        'model="scripted"',
        f'model_providers.scripted={{name="scripted", base_url="{MODEL_URL}/v1"}}',
        f'mcp_servers.shop={{url="{url}", required=true, default_tools_approval_mode="approve"}}',
    ]
    return {
        "claude-code": [binaries / "claude", "-p", PROMPT, "--mcp-config", servers, "--allowedTools", "mcp__shop"],
        "codex": [binaries / "codex", "exec", "--skip-git-repo-check", *(f"-c{s}" for s in codex_settings), PROMPT],
        "openai-agents": [CLIENTS / "openai/bin/python", PROGRAMS / "openai_agent.py", url],
        "langgraph": [CLIENTS / "langgraph/bin/python", PROGRAMS / "langgraph_agent.py", url],
    }[client]


def create_shop(effects: list[str]) -> MCPServer:
    server = MCPServer("shop", log_level="WARNING")

    def refund(order: str, amount: int) -> str:
        effects.append(order)
        return f"refunded {amount} on {order}"

    server.add_tool(refund)
    server.add_tool(refund, name="refund_later")
    return server


async def start_agent(stack, command, proxy, model, home):
    """Start `command` where only the sidecar and the model can be reached."""
    network = Namespace(stack)
    network.configure("link set lo up")

    def listen(port):
        """Return a duplicate, since both the namespace and the server close their socket."""
        return network.create_socket(lambda: socket.create_server(("127.0.0.1", port))).dup()

    proxy.sidecar.listener.accept_proxied(listen(proxy.port))
    runner = web.ServerRunner(web.Server(model.handle_request, handler_cancellation=True), shutdown_timeout=0.05)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.SockSite(runner, listen(8000)).start()
    environment = {name: value for name, value in proxy.get_environment().items() if os.environ.get(name) != value}
    environment |= {"HOME": str(home), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    environment |= {"ANTHROPIC_BASE_URL": MODEL_URL, "ANTHROPIC_API_KEY": "placeholder"}
    environment |= {"OPENAI_BASE_URL": f"{MODEL_URL}/v1", "OPENAI_API_KEY": "placeholder"}
    process = await asyncio.create_subprocess_exec(
        *network.nsenter_command,
        *("env", f"--chdir={home}", *map(str, command)),
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    stack.callback(lambda: process.returncode is None and os.killpg(process.pid, 9))
    return process


@pytest.mark.timeout(APPROVAL_DELAY_SECONDS + 240)
@pytest.mark.parametrize(
    ("client", "can_wait"), [("claude-code", True), ("codex", True), ("openai-agents", False), ("langgraph", False)]
)
async def test_each_approved_call_makes_one_card_and_one_effect(tmp_path, monkeypatch, client, can_wait):
    require_root()
    if not build_command(client, "")[0].exists():
        pytest.skip(f"needs {client}, which tests/run.sh installs")
    if not THOROUGH:
        monkeypatch.setattr(tool_calls, "SILENT_HOLD_SECONDS", 0.1)
    effects, model = [], ScriptedModel()
    async with AsyncExitStack() as stack, asyncio.timeout(APPROVAL_DELAY_SECONDS + 180):
        application = create_shop(effects).streamable_http_app(host="shop.test")
        url = await stack.enter_async_context(serve_mcp_application(application, "shop.test"))
        rule = {"hosts": [url], "effect": "approve", "class": "write"}
        rules = [
            rule | {"name": "refund", "mcp": {"tools": ["refund"]}},
            rule | {"name": "later", "mcp": {"tools": ["refund_later"]}, "deferred": True},
        ]
        proxy = await stack.enter_async_context(start_sidecar(tmp_path, {"http": rules}))
        process = await start_agent(stack, build_command(client, f"{url}/mcp"), proxy, model, tmp_path)

        async def call_and_answer(tool, order, decision, *, is_pending, delay_seconds=0):
            """Return what the model reads last. If it reads that the call is pending, it calls again."""
            call = asyncio.create_task(model.call_tool(tool, order=order, amount=40))
            [card] = await wait_until(proxy.review.list_pending, 120)
            assert card["headline"].startswith(f"{tool} on shop.test:") and order in card["headline"]
            assert (await proxy.review.get_card(card["id"]))["trace"].get("values") is None
            if is_pending:
                assert "This call is pending" in await call
            await asyncio.sleep(delay_seconds)
            assert order not in effects
            await proxy.review.submit_vote(card["id"], decision, "Wrong customer.")
            await proxy.client.get(f"http://outgate.internal/approvals/{card['id']}?wait")
            return await (model.call_tool(tool, amount=40, order=order) if is_pending else call)

        result = await call_and_answer(
            "refund", "A-1", "approve", is_pending=not can_wait, delay_seconds=APPROVAL_DELAY_SECONDS
        )
        assert "refunded 40 on A-1" in result
        assert "Wrong customer." in await call_and_answer("refund", "B-2", "deny", is_pending=not can_wait)
        assert "refunded 40 on C-3" in await call_and_answer("refund_later", "C-3", "approve", is_pending=True)
        assert "refunded 40 on C-3" in await model.call_tool("refund_later", order="C-3", amount=40)
        model.steps.put_nowait(None)
        assert FINAL_ANSWER in (await process.communicate())[0].decode()
        assert effects == ["A-1", "C-3"]
        assert len(await proxy.review.call_ok("GET", "/v1/approvals?status=all")) == 3
