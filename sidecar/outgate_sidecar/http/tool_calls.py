"""Keeps an MCP client waiting while its tool call is held.

A client that sends a progress token gets an event stream at once, and progress notifications until the answer. Any
other client may time out within seconds, so it gets a result that says that the call is pending.

Reference: Approvals / Held tool calls

A `hold` under 25 s shortens the wait of an MCP tool call, with or without a progress token. A longer one does not
extend it, since the client would time out first.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import msgspec

from outgate.model.approvals import Approvals
from outgate.model.base import parse_duration
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.canonical import MCP_SESSION_HEADER
from outgate.protocols.http.tool_results import ToolCall, encode_tool_error, is_from_mcp_client
from outgate_sidecar.http.streams import AgentStream, HeaderBlock, format_header_block, parse_header_block

# The OpenAI Agents SDK times out after 5 s, and Codex after 300 s.
SILENT_HOLD_SECONDS = 3.0
"""Limit: The wait of a held tool call that has no progress token. Beyond it, the result says that it is pending."""
PROGRESS_HOLD_SECONDS = 240.0
"""Limit: The wait of a held tool call that has a progress token. Beyond it, the result says that it is pending."""
PROGRESS_INTERVAL_SECONDS = 5.0
_MAX_ERROR_BYTES = 2000
_DEFAULT_HOLD_SECONDS = parse_duration(Approvals().hold)
_STREAM_HEADERS = format_header_block([(b"Content-Type", b"text/event-stream"), (b"Cache-Control", b"no-store")])
_LINE_ENDS_TO_SPACES = bytes.maketrans(b"\r\n", b"  ")

type CallKey = tuple[object, ...]


def select_tool_hold_seconds(call: ToolCall, hold_seconds: float) -> float:
    """A `hold` below its default shortens the wait. A longer one cannot extend a client's timeout."""
    if call.progress_token is None:
        return min(hold_seconds, SILENT_HOLD_SECONDS)
    return hold_seconds if hold_seconds < _DEFAULT_HOLD_SECONDS else PROGRESS_HOLD_SECONDS


class _CancelledParams(msgspec.Struct, rename="camel"):
    request_id: int | str


class _Cancellation(msgspec.Struct):
    method: Literal["notifications/cancelled"]
    params: _CancelledParams


def get_call_key(action: HttpAction, request_id: int | str) -> CallKey:
    return action.destination, action.headers.get(MCP_SESSION_HEADER, b"").strip(), request_id


def parse_cancelled_key(action: HttpAction) -> CallKey | None:
    if is_from_mcp_client(action):
        with suppress(ValueError, RecursionError):
            return get_call_key(action, msgspec.json.decode(action.body, type=_Cancellation).params.request_id)
    return None


class ProgressStream:
    """An `AgentStream` whose event stream has begun. The response that is later sent to it becomes events of that."""

    def __init__(self, agent: AgentStream, call: ToolCall, approval_id: str) -> None:
        self._agent, self._call = agent, call
        self._message = f"Waiting for a person's approval ({approval_id})."
        self._format: Literal["events", "json", "error"] = "error"
        self._status = 0
        self._error_body = b""
        agent.send_head(200, b"OK", _STREAM_HEADERS, None)
        self._send_progress(1)

    def _send_progress(self, count: int) -> None:
        # Progress must increase, and the server's own will follow, so these values stay close to zero.
        params = {"progressToken": self._call.progress_token, "progress": count / 1e6, "message": self._message}
        self._send_event(msgspec.json.encode({"jsonrpc": "2.0", "method": "notifications/progress", "params": params}))
        self._agent.flush()
        self._timer = asyncio.get_running_loop().call_later(PROGRESS_INTERVAL_SECONDS, self._send_progress, count + 1)

    def _send_event(self, message: bytes) -> None:
        self._agent.send_body(b"event: message\ndata: %b\n\n" % message)

    def stop_progress(self) -> None:
        self._timer.cancel()

    def send_head(self, status: int, reason: bytes, headers: HeaderBlock, length: int | None) -> None:
        self.stop_progress()
        self._status = status
        fields = {name.lower(): value.lower() for name, value in parse_header_block(headers)}
        if status == 200 and fields.get(b"content-encoding", b"identity") == b"identity":
            if fields.get(b"content-type", b"").startswith(b"text/event-stream"):
                self._format = "events"
            elif fields.get(b"content-type", b"").startswith(b"application/json"):
                self._format = "json"
                self._agent.send_body(b"event: message\ndata: ")

    def send_body(self, data: bytes) -> None:
        if self._format == "error":
            self._error_body += data[: _MAX_ERROR_BYTES - len(self._error_body)]
        else:
            self._agent.send_body(data.translate(_LINE_ENDS_TO_SPACES) if self._format == "json" else data)

    def send_end(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None:
        if self._format == "json":
            self._agent.send_body(b"\n\n")
        elif self._format == "error":
            self._send_event(encode_tool_error(self._call, format_server_error(self._status, self._error_body)))
        self._agent.send_end()

    def send_interim(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        pass

    def send_continue(self) -> None:
        pass

    def flush(self) -> None:
        self._agent.flush()

    def set_reading(self, reading: bool) -> None:
        self._agent.set_reading(reading)

    def abort(self) -> None:
        self._agent.abort()


def format_server_error(status: int, body: bytes) -> str:
    text = body[:_MAX_ERROR_BYTES].decode(errors="replace")
    return f"The call was approved and sent, and the server answered with status {status} and no tool result: {text}"
