"""Replaces the MCP session of a deferred tool call, which its client may have closed before the approval."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic

import msgspec
from msgspec.structs import replace

from outgate import __version__
from outgate.decide import decide
from outgate.model.base import Effect
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.canonical import MCP_SESSION_HEADER
from outgate_sidecar.http.streams import RequestHead
from outgate_sidecar.http.subrequest import SubrequestResult
from outgate_sidecar.session.session import Session

_TIMEOUT_SECONDS = 10.0

SendHousekeeping = Callable[[HttpAction, RequestHead, list[bytes], float, None, None], Awaitable[SubrequestResult]]


@asynccontextmanager
async def ensure_mcp_session(session: Session, action: HttpAction, send: SendHousekeeping) -> AsyncIterator[None]:
    """If the server has ended the session of `action`, put a new one in its headers, and close that on exit.

    A ping finds that out, because the call itself would use up its approval. Each message passes through the gate.
    """

    async def send_message(method: str, session_id: bytes | None, message: dict[str, object]) -> SubrequestResult:
        body = msgspec.json.encode({"jsonrpc": "2.0", **message}) if message else b""
        headers = {
            name: value
            for name, value in action.headers.items()
            if name == b"mcp-protocol-version" or not name.startswith(b"mcp-")
        }
        headers |= {b"content-length": b"%d" % len(body)} | ({MCP_SESSION_HEADER: session_id} if session_id else {})
        request = replace(action, method=method, headers=headers, body=body, complete=True)
        if decide(session.policy, session.state, request, monotonic()).effect is not Effect.ALLOW:
            return SubrequestResult()
        head = RequestHead({}, len(body), not body, False)
        return await send(replace(request, body=b""), head, [body] if body else [], _TIMEOUT_SECONDS, None, None)

    async def post_message(session_id: bytes | None, name: str, **fields: object) -> SubrequestResult:
        return await send_message("POST", session_id, {"method": name, **fields})

    new_id = None
    old_id = action.headers.get(MCP_SESSION_HEADER, b"").strip()
    if old_id and (await post_message(old_id, "ping", id="outgate-ping")).status in (400, 404):
        params = {
            "protocolVersion": action.headers.get(b"mcp-protocol-version", b"2025-03-26").strip().decode("latin-1"),
            "capabilities": {},
            "clientInfo": {"name": "outgate", "version": __version__},
        }
        response = await post_message(None, "initialize", id="outgate-initialize", params=params)
        if new_id := next((value for name, value in response.headers if name.lower() == MCP_SESSION_HEADER), None):
            await post_message(new_id, "notifications/initialized")
            action.headers[MCP_SESSION_HEADER] = new_id
    yield
    if new_id:
        await send_message("DELETE", new_id, {})
