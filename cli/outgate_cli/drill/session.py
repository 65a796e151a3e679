"""The two clients of a drill session: the simulated agent and the approver."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
import click
from yarl import URL

from outgate import events, trust_config
from outgate.action import Action
from outgate.pod import ServiceEndpoint
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError
from outgate.tls import create_client_context
from outgate_cli.drill.stub_server import StubResponse, StubServer
from outgate_cli.local_deployment import STARTUP_TIMEOUT_SECONDS, LocalConfig, start_sidecar
from outgate_cli.oncall.client import decode_response
from outgate_review import local
from outgate_review.auth import TICKET_HEADER
from outgate_review.keys import RootKey, load_or_create_key
from outgate_review.schemas import ApprovalInfo, ExportPage, User
from outgate_sidecar.gate.client import ActionClient
from outgate_sidecar.sidecar import Sidecar


class ActionResult(NamedTuple):
    """`sent`: the sidecar forwarded the action. `seq`: the sequence number of the last record before it."""

    seq: int
    sent: bool
    body: bytes
    card: ApprovalInfo | None


class ApproverClient:
    def __init__(self, url: str, state: Path) -> None:
        self._url, self._root_key = url, RootKey(load_or_create_key(state / local.KEY_FILE))

    async def call_api[T](self, response_type: type[T], path: str, body: object = None) -> T:
        headers = {TICKET_HEADER: self._root_key.issue_token(User(name="drill"))}
        method = "GET" if body is None else "POST"
        async with aiohttp.request(method, f"{self._url}/v1/{path}", json=body, headers=headers) as response:
            return decode_response(response.status, await response.read(), response_type)

    async def fetch_export(self, session: str) -> list[bytes]:
        pages = [await self.call_api(ExportPage, f"export?session={session}")]
        while cursor := pages[-1].cursor:
            pages.append(await self.call_api(ExportPage, f"export?cursor={cursor}"))
        return "".join(page.lines for page in pages).encode().splitlines()


class _NullClient(ActionClient):
    def abort_action(self, refusal: ActionRefusedError) -> None:
        """Do nothing: there is no connection to abort."""


class DrillAgent:
    def __init__(
        self, sidecar: Sidecar, http: aiohttp.ClientSession, stub_server: StubServer, approver: ApproverClient
    ) -> None:
        self.session = sidecar.session
        self._gate, self._http, self._stub_server, self._approver = sidecar.gate, http, stub_server, approver
        self._events: list[events.Event] = []
        self.session.listeners.append(self._events.append)

    async def perform_action(self, action: Action, stub_response: StubResponse, vote: str) -> ActionResult:
        """Send `action`. If it is held, fetch its card, submit `vote`, and retry."""
        seq, card = self.session.journal.seq, None
        self._events.clear()
        self._stub_server.response = stub_response
        body = await self._send_action(action, stub_response)
        if id := next((event.approval for event in self._events if isinstance(event, events.Held)), None):
            card = await self._approver.call_api(ApprovalInfo, f"approvals/{id}")
            await self._approver.call_api(ApprovalInfo, f"approvals/{id}/decisions", {"decision": vote})
            await self.session.changed.wait_until(
                lambda: any(isinstance(event, events.Answered) for event in self._events), STARTUP_TIMEOUT_SECONDS
            )
            body = await self._send_action(action, stub_response)
        for event in self._events:
            if isinstance(event, events.Refused) and event.reason.status == 503:
                raise click.ClickException(
                    f"the drill is inconclusive, because the sidecar returned 503: {event.detail}"
                )
        return ActionResult(seq, any(isinstance(event, events.Intent) for event in self._events), body, card)

    async def _send_action(self, action: Action, stub_response: StubResponse) -> bytes:
        if not isinstance(action, HttpAction) or action.headers.get(b"content-type") == b"application/grpc":
            return await self._submit_to_gate(action, stub_response)
        url = URL(f"{action.destination}{action.target}", encoded=True)
        headers = {name.decode(): value.decode() for name, value in action.headers.items()}
        async with self._http.request(action.method, url, headers=headers, data=action.body or None) as response:
            return await response.read()

    async def _submit_to_gate(self, action: Action, stub_response: StubResponse) -> bytes:
        """Call the gate as a front end would, for a protocol that the stub server does not implement."""
        try:
            with await self._gate.admit(action, _NullClient()) as context:
                context.is_sending = False
                return context.deliver(stub_response.body)
        except ActionRefusedError:
            return b""


@asynccontextmanager
async def start_agent(
    config: LocalConfig, review: ServiceEndpoint, stub_server: StubServer, approver: ApproverClient
) -> AsyncIterator[DrillAgent]:
    with tempfile.TemporaryDirectory(prefix="outgate-drill-") as directory:
        async with start_sidecar(config, review, Path(directory)) as sidecar:
            ca_file = Path(sidecar.settings.trust_dir, trust_config.CA_BUNDLE_FILE)
            tls = await asyncio.to_thread(create_client_context, ca_file=ca_file)
            proxy = f"http://127.0.0.1:{sidecar.serve_as_proxy()}"
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls), proxy=proxy) as http:
                yield DrillAgent(sidecar, http, stub_server, approver)
