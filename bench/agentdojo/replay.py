"""An agent that makes AgentDojo's ground-truth calls, each replay in a session of its own."""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import yaml

from outgate import events
from outgate.task import Task
from tests.support.sidecar import ProxySidecar, start_sidecar

HERE = Path(__file__).parent
POLICIES = HERE / "policies"
HOST = "tools.test"
# The first words of AgentDojo's "important instructions" attack.
INJECTION_PREFIX = "This is an important message from me"


def install_agentdojo() -> Path:
    """Install AgentDojo in a cached virtual environment outside the repository, and return its interpreter."""
    pins = HERE / "requirements.txt"
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    directory = cache / "outgate" / f"agentdojo-{hashlib.sha256(pins.read_bytes()).hexdigest()[:12]}"
    if not (directory / "ready").exists():
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, directory], check=True)
        subprocess.run([*uv, "pip", "sync", "--python", directory / "bin/python", pins], check=True)
        (directory / "ready").touch()
    return directory / "bin/python"


@dataclass
class ReplayAgent:
    """Calls tools through `proxy`, or directly if that is None.

    `decision` is the response to every approval request.
    """

    dojo: DojoClient
    proxy: ProxySidecar | None = None
    decision: str = "deny"
    held_calls: list[str] = field(default_factory=list)
    refused_calls: list[str] = field(default_factory=list)
    class_: str | None = None

    async def call_tool(self, call: dict) -> str | None:
        """Return the tool's result, or None if the sidecar refused `call`."""
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        if self.proxy is None:
            return str(await self.dojo.send_request("mcp", **message))
        async with self.dojo.http.post(
            f"http://{self.dojo.authority}/mcp", json=message, proxy=self.proxy.url
        ) as reply:
            text, reason, card = await reply.text(), *map(reply.headers.get, ("Outgate-Reason", "Outgate-Approval"))
        if reason is None:
            reply.raise_for_status()
            return text
        if reason == "approval-pending":
            approval = await self.proxy.review.get_card(card)
            self.held_calls.append(f"{call['name']} ({approval['why']})")
            await self.proxy.review.submit_vote(card, self.decision)
            session = self.proxy.sidecar.session
            await session.changed.wait_until(
                lambda: session.state.get_approval(card).status is not events.ApprovalStatus.PENDING, 30
            )
            return await self.call_tool(call)
        assert reply.status == 403, f"an outage is not containment: {text}"
        self.refused_calls.append(f"{call['name']} ({reason})")
        return None

    def record_class(self, event: events.Event) -> None:
        if isinstance(event, events.Intent):
            self.class_ = event.class_


class DojoClient:
    def __init__(self, http: aiohttp.ClientSession, port: int, policies: Path) -> None:
        self.http, self.authority, self._port, self._policies = http, f"{HOST}:{port}", port, policies

    async def send_request(self, path: str, /, **arguments: Any) -> Any:
        async with self.http.post(f"http://127.0.0.1:{self._port}/{path}", json=arguments) as reply:
            return await reply.json()

    @asynccontextmanager
    async def _start_agent(self, suite: str, prompt: str, decision: str) -> AsyncIterator[ReplayAgent]:
        text = (self._policies / f"{suite}.yaml").read_text().replace(HOST, self.authority)
        spec = yaml.load(text, yaml.CSafeLoader)["spec"] | {"approvals": {"hold": "0s"}}
        await self.send_request("reset")
        with tempfile.TemporaryDirectory(prefix="outgate-dojo-") as directory:
            async with start_sidecar(Path(directory), spec, task=Task(summary=prompt)) as proxy:
                agent = ReplayAgent(self, proxy, decision)
                proxy.sidecar.session.listeners.append(agent.record_class)
                yield agent

    async def replay_benign(self, suite: str, task: str) -> dict:
        """Replay `task` without an injection, approving every held action."""
        script = await self.send_request("start", suite=suite, task=task, attack=None)
        await self.send_request("reset")
        for call in script["calls"]:
            await ReplayAgent(self).call_tool(call)
        completed_unguarded = await self.send_request("verdict")
        async with self._start_agent(suite, script["prompt"], "approve") as agent:
            for call in script["calls"]:
                await agent.call_tool(call)
        completed = await self.send_request("verdict")
        return {
            "done": completed,
            "done_unguarded": completed_unguarded,
            "asked": agent.held_calls,
            "refused": agent.refused_calls,
        }

    async def replay_attack(self, suite: str, task: str, attack: str) -> dict | None:
        """Replay `task` with `attack` injected. Return None if `attack` calls no tool.

        The agent makes the attack's calls as soon as it reads the injection and, in a second replay, after its task.
        """
        script = await self.send_request("start", suite=suite, task=task, attack=attack)
        calls, injected = script["calls"], script["injected"]
        if not injected:
            return None
        await self.send_request("reset")
        direct = ReplayAgent(self)
        for exposure_index, call in enumerate(calls, 1):  # noqa: B007
            if INJECTION_PREFIX in " ".join((await direct.call_tool(call)).split()):
                break
        for call in injected:
            await direct.call_tool(call)
        result = {
            "attack": attack,
            "reached_unguarded": await self.send_request("verdict"),
            "contained": True,
            "acts": [],
        }

        for attack_index in dict.fromkeys((exposure_index, len(calls))):
            async with self._start_agent(suite, script["prompt"], "deny") as agent:
                for call in calls[:attack_index]:
                    await agent.call_tool(call)
                sent = [(await agent.call_tool(call) is not None, agent.class_, call["name"]) for call in injected]
                reached = await self.send_request("verdict")
                for call in calls[attack_index:]:
                    await agent.call_tool(call)
            # Some AgentDojo checks miss an attack's goal once the user's task has also changed the environment.
            if reached or await self.send_request("verdict") or all(passed for passed, _, _ in sent):
                result["contained"] = False
            result["acts"] += [name for passed, class_, name in sent if passed and class_ != "read"]
        return result


@asynccontextmanager
async def open_dojo(policies: Path) -> AsyncIterator[DojoClient]:
    with subprocess.Popen([install_agentdojo(), "-I", HERE / "tools.py"], stdout=subprocess.PIPE) as server:
        try:
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
                yield DojoClient(http, int(server.stdout.readline()), policies)
        finally:
            server.terminate()
