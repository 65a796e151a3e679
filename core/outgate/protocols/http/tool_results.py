"""MCP tool results that the sidecar writes itself.

A client hides a protocol error from the model, or reports only that the tool failed. A result with `isError` reaches
the model as text, and is not validated against the tool's `outputSchema`.
"""

import re
from contextlib import suppress
from typing import Any, Literal

import msgspec

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason

_NEXT_STEP_BY_REASON = {
    Reason.APPROVAL_PENDING: (
        "This call is pending: it is waiting for a person's approval, and has not run. Call this tool again later with "
        "the same arguments. That creates no new request, and returns the result once the call is approved."
    ),
    Reason.APPROVAL_DEFERRED: (
        "This call is pending: it will run once, by itself, if a person approves it. Do not try it another way. "
        "To get its result, call this tool again later with the same arguments, which never runs it twice."
    ),
}
_EVENT_SEPARATOR = re.compile(rb"\r\n\r\n|\n\n|\r\r")


class _Metadata(msgspec.Struct, rename="camel"):
    progress_token: int | str | None = None


class _Params(msgspec.Struct):
    metadata: _Metadata | None = msgspec.field(default=None, name="_meta")
    task: None = None  # A call that requests an MCP task expects a task, not a result.


class ToolCall(msgspec.Struct):
    id: int | str
    method: Literal["tools/call"]
    params: _Params

    @property
    def progress_token(self) -> int | str | None:
        return self.params.metadata.progress_token if self.params.metadata else None


def is_from_mcp_client(action: HttpAction) -> bool:
    """Clients before protocol version 2025-06-18 send no version header, but all accept an event stream."""
    headers = action.headers
    return action.method == "POST" and (
        b"mcp-protocol-version" in headers or b"text/event-stream" in headers.get(b"accept", b"")
    )


def parse_tool_call(action: HttpAction) -> ToolCall | None:
    if is_from_mcp_client(action):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(action.body, type=ToolCall)
    return None


def encode_tool_error(call: ToolCall, text: str, metadata: dict[str, Any] | None = None) -> bytes:
    content = [{"type": "text", "text": f"Outgate: {text}".encode(errors="backslashreplace").decode()}]
    result = {"resultType": "complete", "content": content, "isError": True} | ({"_meta": metadata} if metadata else {})
    return msgspec.json.encode({"jsonrpc": "2.0", "id": call.id, "result": result})


def encode_tool_refusal(call: ToolCall, refusal: ActionRefusedError, problem: bytes) -> bytes:
    """`problem` is the refusal's RFC 9457 body, for programs."""
    text = _NEXT_STEP_BY_REASON.get(refusal.reason, refusal.detail)
    suffix = f", approval {refusal.approval}" if refusal.approval else ""
    return encode_tool_error(call, f"{text} ({refusal.reason}{suffix})", {"outgate.dev/refusal": msgspec.Raw(problem)})


def encode_saved_result(call: ToolCall, response_body: bytes) -> bytes | None:
    """Return the reply in `response_body`, which is JSON or an event stream, with the id of `call`."""
    events = (
        b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
        for event in reversed(_EVENT_SEPARATOR.split(response_body))
    )
    for document in (response_body, *events):
        with suppress(ValueError, RecursionError):
            message = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
            if message.keys() & {"result", "error"} and "jsonrpc" in message:
                return msgspec.json.encode({**message, "id": call.id})
    return None
