"""A stateless MCP server over Streamable HTTP. Each POST gets one JSON reply.

Reference: HTTP / The sidecar's MCP tools

| Tool | Arguments | Result |
|---|---|---|
| `capabilities` | None | Markdown as text, and JSON as structured content |
| `http_request` | `url`; `method`, `headers`, `body`, `justification`, `timeout` | `status`, `headers`, `body`, `cut` |
| `ssh_exec` | `host`, `user`, `command`; `stdin`, `timeout` | `exit_status`, `stdout`, `stderr`, `cut` |
| `wait_for_approval` | `approval`; `timeout` | As `/approvals/ID?wait` |

- Arguments after the semicolon are optional. Binary data is in `body_base64`, `stdout_base64` or `stderr_base64`.
- The header `Outgate-Task` on the MCP request puts every tool under that task, whatever the call's `headers` say.
- A refusal is an error result with `reason`, `rule` and `detail`. An upstream's 4xx or 5xx is not an error, but an exit
  status other than 0 is.
- After `hold`, a call returns `approval-pending` and an `approval`. The model calls `wait_for_approval`, then repeats
  the call. Keep `hold` below the call's `timeout`.
- A call that is cancelled while it is held is not sent. A request whose `Origin` is another site is refused.
"""

import asyncio
import secrets
from typing import Annotated, Any, Literal

import msgspec

from outgate import __version__
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.replies import Reply, build_json_reply
from outgate_sidecar.internal.tools import TOOLS, call_tool, list_tools
from outgate_sidecar.internal.tools.tool import Json, ToolContext

# These versions start with `initialize`. Later ones carry their version in every request.
HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSIONS = ("2026-07-28",)
MAX_TOOL_CALLS = 64
"""Limit: Concurrent tool calls at `outgate.internal`. Beyond it, the call gets a JSON-RPC error."""
MAX_BATCH_MESSAGES = 16
"""Limit: Messages in a JSON-RPC batch to `outgate.internal`. Beyond it, the batch gets status 400."""

_PARSE_ERROR, _INVALID_REQUEST, _METHOD_NOT_FOUND, _INVALID_PARAMS = -32700, -32600, -32601, -32602
_HEADER_MISMATCH, _UNSUPPORTED_VERSION, _CANCELLED = -32020, -32022, -32800

_SERVER_INFO = {"name": "outgate", "version": __version__}
_SERVER_CAPABILITIES = {
    "capabilities": {"tools": {}},
    "instructions": "Every action is evaluated against a policy. Call capabilities first, to learn what it permits.",
}
_CACHING = {"cacheScope": "private", "ttlMs": 60_000}


class _Meta(msgspec.Struct, frozen=True):
    version: str | None = msgspec.field(default=None, name="io.modelcontextprotocol/protocolVersion")


class _Params(msgspec.Struct, rename="camel"):
    name: str = ""
    arguments: msgspec.Raw = msgspec.Raw(b"null")
    protocol_version: str = ""
    request_id: int | str | None = None
    meta: _Meta = msgspec.field(default=_Meta(), name="_meta")


class _Message(msgspec.Struct):
    """A notification has no `id`, and a response has no `method`. Neither gets a reply."""

    jsonrpc: Literal["2.0"]
    id: int | str | None = None
    method: str | None = None
    params: _Params | None = None


_DECODER: msgspec.json.Decoder[_Message | list[_Message]] = msgspec.json.Decoder(
    _Message | Annotated[list[_Message], msgspec.Meta(min_length=1, max_length=MAX_BATCH_MESSAGES)]
)


class _JsonRpcError(Exception):
    """`status` is the HTTP status of a reply that contains only this error."""

    def __init__(self, code: int, message: str, status: int = 200, **data: Any) -> None:
        self.error = {"code": code, "message": message, **({"data": data} if data else {})}
        self.status = status

    def create_reply(self, id: int | str | None) -> tuple[int, Json]:
        return self.status, {"jsonrpc": "2.0", "id": id, "error": self.error}


class McpServer:
    def __init__(self, context: ToolContext) -> None:
        self._context = context
        self._calls: dict[asyncio.Task[Json], tuple[bytes | None, int | str | None]] = {}

    async def handle_request(self, request: HttpAction) -> Reply:
        # A page open in the agent's browser must not be able to act as the agent.
        if request.headers.get(b"origin", b"") not in (b"", str(request.destination).encode()):
            raise ActionRefusedError(Reason.NO_RULE, "A web page may not call this MCP server.")
        if request.method != "POST":
            return Reply(405, b"text/plain", b"This MCP server takes only POST.\n", [(b"Allow", b"POST")])
        try:
            decoded = _decode_messages(request.body)
        except _JsonRpcError as rpc_error:
            status, error = rpc_error.create_reply(None)
            return build_json_reply(error, status)
        messages = decoded if isinstance(decoded, list) else [decoded]
        replies = [reply for message in messages if (reply := await self._handle_message(message, request))]
        if not replies:
            return Reply(202, b"text/plain", b"")
        if isinstance(decoded, list):
            return build_json_reply([body for _, body in replies])
        response = build_json_reply(replies[0][1], replies[0][0])
        if decoded.method == "initialize":
            # The session id serves only to scope the request id in a cancellation to its client.
            response.headers.append((b"Mcp-Session-Id", secrets.token_hex(16).encode()))
        return response

    async def _handle_message(self, message: _Message, request: HttpAction) -> tuple[int, Json] | None:
        params, client_id = message.params or _Params(), request.headers.get(b"mcp-session-id")
        if message.method == "notifications/cancelled":
            for task, key in self._calls.items():
                if key == (client_id, params.request_id):
                    task.cancel()
        if message.id is None or message.method is None:
            return None
        try:
            stateless = _is_stateless(message.method, params, request.headers)
            result = await self._dispatch_method(message, params, client_id, request.token, stateless)
        except _JsonRpcError as error:
            return error.create_reply(message.id)
        if stateless:
            result |= {"resultType": "complete", "_meta": {"io.modelcontextprotocol/serverInfo": _SERVER_INFO}}
        return 200, {"jsonrpc": "2.0", "id": message.id, "result": result}

    async def _dispatch_method(
        self, message: _Message, params: _Params, client_id: bytes | None, token: str, stateless: bool
    ) -> Json:
        match message.method:
            case "initialize" if not stateless:
                requested_version = params.protocol_version
                version = requested_version if requested_version in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[-1]
                return {"protocolVersion": version, "serverInfo": _SERVER_INFO, **_SERVER_CAPABILITIES}
            case "server/discover" if stateless:
                return {
                    "supportedVersions": STATELESS_VERSIONS + HANDSHAKE_VERSIONS,
                    **_SERVER_CAPABILITIES,
                    **_CACHING,
                }
            case "ping":
                return {}
            case "tools/list":
                return {"tools": list_tools(), **(_CACHING if stateless else {})}
            case "tools/call":
                return await self._run_tool_call(params, (client_id, message.id), token)
        raise _JsonRpcError(_METHOD_NOT_FOUND, "This server has only tools.", 404 if stateless else 200)

    async def _run_tool_call(self, params: _Params, key: tuple[bytes | None, int | str | None], token: str) -> Json:
        if params.name not in TOOLS:
            raise _JsonRpcError(
                _INVALID_PARAMS, f"There is no tool {params.name[:64]!a}. The tools: {', '.join(TOOLS)}."
            )
        if len(self._calls) >= MAX_TOOL_CALLS:
            raise _JsonRpcError(_INVALID_REQUEST, f"{MAX_TOOL_CALLS} tool calls are running already. Try again later.")
        # The call has its own task, so that `notifications/cancelled` can cancel it without cancelling the request.
        async with asyncio.TaskGroup() as group:
            task = group.create_task(call_tool(params.name, params.arguments, self._context._replace(token=token)))
            self._calls[task] = key
            task.add_done_callback(self._calls.pop)
        if task.cancelled():
            raise _JsonRpcError(_CANCELLED, "The call was cancelled.")
        return task.result()


def _decode_messages(body: bytes) -> _Message | list[_Message]:
    try:
        return _DECODER.decode(body)
    except msgspec.ValidationError as error:
        raise _JsonRpcError(_INVALID_REQUEST, f"The body is not a JSON-RPC message: {error}", 400) from None
    except (ValueError, RecursionError) as error:
        raise _JsonRpcError(_PARSE_ERROR, f"The body cannot be read as JSON: {error}", 400) from None


def _is_stateless(method: str, params: _Params, headers: dict[bytes, bytes]) -> bool:
    """Raise `_JsonRpcError` for an unsupported protocol version, or for headers that do not match the body."""
    header_version = headers.get(b"mcp-protocol-version", b"").decode("latin-1")
    version = params.meta.version or header_version
    if version in ("", *HANDSHAKE_VERSIONS) or (method == "initialize" and params.meta.version is None):
        return False
    if version not in STATELESS_VERSIONS:
        supported = STATELESS_VERSIONS + HANDSHAKE_VERSIONS
        raise _JsonRpcError(
            _UNSUPPORTED_VERSION, "Unsupported protocol version", 400, supported=supported, requested=version
        )
    expected_headers = {b"mcp-protocol-version": params.meta.version, b"mcp-method": method}
    if method == "tools/call" and params.name in TOOLS:
        expected_headers[b"mcp-name"] = params.name
    for name, value in expected_headers.items():
        if headers.get(name, b"").decode("latin-1") != value:
            raise _JsonRpcError(_HEADER_MISMATCH, f"The header {name.decode()} does not match the body.", 400)
    return True
