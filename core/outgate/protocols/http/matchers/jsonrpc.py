"""Parsing of the JSON-RPC messages in an MCP request."""

import json
from base64 import b64encode
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from outgate.action import Action, ActionPart, MessagePayload
from outgate.headline import Headline
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import (
    MAX_BODY_BYTES,
    MAX_PARTS,
    check_part_limits,
    create_uninspectable_error,
    read_body,
    read_query,
)
from outgate.protocols.http.matchers.mcp_payload import (
    HOUSEKEEPING_PARAMS,
    HOUSEKEEPING_REPLY,
    LISTINGS,
    MAX_HOUSEKEEPING_BYTES,
    META,
    extract_inputs,
    extract_payload,
)
from outgate.protocols.http.matchers.normalization import KeySet, create_key_variant_error
from outgate.reasons import ActionRefusedError, Reason

MAX_NAME_CHARACTERS = 2048
"""Limit: An MCP name or resource URI. Beyond it, the request is refused with `uninspectable`."""

MessageKind = Literal["tool", "prompt", "resource", "template", "session", "unknown"]

_TASK_METHODS = ("tasks/get", "tasks/result", "tasks/cancel", "tasks/update")
_TARGETS: dict[str, tuple[MessageKind, str]] = {
    "tools/call": ("tool", "name"),
    "prompts/get": ("prompt", "name"),
    "resources/read": ("resource", "uri"),
    "resources/subscribe": ("resource", "uri"),
    "resources/unsubscribe": ("resource", "uri"),
}
_METHODS = KeySet([*HOUSEKEEPING_PARAMS, *_TASK_METHODS, *_TARGETS, "completion/complete"])
_REQUEST_KEYS = frozenset({"jsonrpc", "id", "method", "params"})
_REPLY_KEYS = frozenset({"jsonrpc", "id", "result", "error"})
_MARKER_KEYS = KeySet(["jsonrpc", "method"])


class McpMessage(ActionPart, frozen=True, kw_only=True):
    """`name` is a tool name, prompt name or URI. `lists` is set if the response may contain a listing.

    A message that names no tool, prompt or resource has the kind `session`.
    """

    kind: MessageKind
    method: str = ""
    name: str = ""
    arguments: dict[str, Any] = {}  # noqa: RUF012
    lists: bool = False

    def get_headline(self, action: Action) -> Headline:
        operation = self.name if self.kind == "tool" else f"{self.method} {self.name}".strip()
        inputs = {"inputs": self.payload.inputs} if self.payload.inputs else {}
        return Headline(f"{operation} on {action.destination.authority}", {**self.arguments, **inputs})

    def get_traced_body(self) -> bytes:
        uri = self.name if self.kind == "resource" else ""
        values = [uri, self.arguments, self.payload.inputs, self.payload.metadata]
        return json.dumps(values, ensure_ascii=False).encode(errors="backslashreplace")


def create_named_message(kind: MessageKind, name: Any, method: str = "", arguments: Any = None) -> McpMessage:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise create_uninspectable_error(f"its {kind} is not named by up to {MAX_NAME_CHARACTERS} printable characters")
    if not isinstance(arguments, dict | None):
        raise create_uninspectable_error("its arguments are not an object")
    summary = f"the {kind} {name[:200]}"
    return McpMessage(
        summary=summary, read=kind != "tool", kind=kind, method=method, name=name, arguments=arguments or {}
    )


def format_task_handle(task_id: object) -> str:
    return f"task {task_id}"


def format_request_handle(action: HttpAction, request_id: object) -> str:
    """Include the MCP session id, because a server's request ids are unique only within a session."""
    return f"request {action.headers.get(b'mcp-session-id', b'')!r} {request_id}"


def format_state_handle(request_state: object) -> str:
    return f"state {request_state}"


def encode_calls(parts: Sequence[ActionPart]) -> bytes:
    """Encode the agent-controlled content of the MCP messages in `parts`, excluding their ids."""
    calls = [[part.name, part.arguments, part.payload] for part in parts if isinstance(part, McpMessage)]
    return json.dumps(calls).encode() if calls else b""


def _create_session_message(method: str, *, lists: bool = False) -> McpMessage:
    return McpMessage(summary=f"MCP {method}", read=True, preliminary=True, kind="session", method=method, lists=lists)


def _get_unambiguous_value(value: Any, key: str) -> Any:
    """Return `value[key]`. Raise `ActionRefusedError` if `value` also has a variant of `key`."""
    if not isinstance(value, dict):
        raise create_uninspectable_error(f"it has no object where {key} belongs")
    keys = KeySet([key])
    if any(other_key != key and other_key in keys for other_key in value):
        raise create_key_variant_error()
    return value.get(key)


def _attach_payload(part: McpMessage, inputs: list[Any], metadata: list[Any]) -> McpMessage:
    """A message with a payload is neither housekeeping nor a read."""
    if not inputs and not metadata:
        return part
    payload = MessagePayload((*part.payload.inputs, *inputs), (*part.payload.metadata, *metadata), part.payload.handles)
    if part.kind == "session":
        return replace(part, payload=payload, read=False, preliminary=False, follow_up=True)
    # Clients add their own `_meta` keys to every call, which must not change the class of a read.
    return replace(part, payload=payload, read=part.read and not inputs)


def _read_reply(action: HttpAction, message: dict[str, Any]) -> McpMessage:
    outcome = {key: value for key, value in message.items() if key in HOUSEKEEPING_REPLY}
    if not any(extract_payload(outcome, HOUSEKEEPING_REPLY)):
        return _create_session_message("reply")
    inputs = [item for value in outcome.values() for item in extract_inputs(value)]
    if not inputs and {"action": "accept"} not in extract_payload(outcome, HOUSEKEEPING_REPLY):
        return _create_session_message("reply")
    part = replace(_create_session_message("reply"), handle=format_request_handle(action, message.get("id")))
    # An acceptance without content still lets the call proceed.
    return _attach_payload(part, inputs or [True], [])


def _attach_params(part: McpMessage, params: Any, shape: dict[str, Any]) -> McpMessage:
    """`shape` has the fields that the protocol defines for the method, other_key than `_meta` and the inputs."""
    if not isinstance(params, dict):
        return _attach_payload(part, [params] if params else [], [])
    fields = dict(params)
    metadata = list(extract_payload(fields.pop("_meta", None), META))
    responses = fields.pop("inputResponses", None)
    inputs = [
        item
        for response in (responses.values() if isinstance(responses, dict) else [responses])
        for item in extract_inputs(response)
    ]
    if part.kind != "session" and (request_state := fields.pop("requestState", None)) is not None:
        part = replace(part, payload=MessagePayload(handles=(format_state_handle(request_state),)))
    return _attach_payload(part, [*inputs, *extract_payload(fields, shape)], metadata)


def _omit_keys(params: Any, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in params.items() if key not in keys}


def _read_message(action: HttpAction, message: Any) -> Iterator[McpMessage]:
    if isinstance(message, dict) and message.keys() <= _REPLY_KEYS:
        yield _read_reply(action, message)
        return
    if not isinstance(message, dict) or message.keys() - _REQUEST_KEYS or not isinstance(message.get("method"), str):
        raise create_uninspectable_error("it is not a JSON-RPC message with just jsonrpc, id, method and params")
    method, params = message["method"], message.get("params")
    if method in HOUSEKEEPING_PARAMS:
        yield _attach_params(
            _create_session_message(method, lists=method in LISTINGS), params, dict(HOUSEKEEPING_PARAMS[method])
        )
        if method == "subscriptions/listen":
            uris = (
                _get_unambiguous_value(_get_unambiguous_value(params, "notifications"), "resourceSubscriptions") or []
            )
            if not isinstance(uris, list):
                raise create_uninspectable_error("its resourceSubscriptions are not a list")
            yield from (create_named_message("resource", uri, method) for uri in uris)
    elif method in _TASK_METHODS:
        task_id = _get_unambiguous_value(params, "taskId")
        if not isinstance(task_id, str):
            raise create_uninspectable_error("its taskId is not a string")
        handle = format_task_handle(task_id)
        part = replace(
            _create_session_message(method), preliminary=False, follow_up=True, handle=handle, needs_owner=True
        )
        yield _attach_params(part, _omit_keys(params, "taskId"), {})
    elif method in _TARGETS:
        kind, key = _TARGETS[method]
        part = create_named_message(
            kind, _get_unambiguous_value(params, key), method, _get_unambiguous_value(params, "arguments")
        )
        yield _attach_params(part, _omit_keys(params, key, "arguments"), {"task": {"ttl": None}})
    elif method == "completion/complete":
        ref = _get_unambiguous_value(params, "ref")
        prompt = _get_unambiguous_value(ref, "type") == "ref/prompt"
        if _get_unambiguous_value(ref, "uri" if prompt else "name") is not None:
            raise create_uninspectable_error("its completion names both a prompt and a resource")
        part = (
            create_named_message("prompt", _get_unambiguous_value(ref, "name"), method)
            if prompt
            else create_named_message("resource", _get_unambiguous_value(ref, "uri"), method)
        )
        yield _attach_params(part, _omit_keys(params, "ref"), {"argument": ..., "context": ...})
    elif method in _METHODS or not method.isprintable():
        raise ActionRefusedError(
            Reason.AMBIGUOUS, f"Servers could interpret the method {method[:64]!a} as a standard MCP method."
        )
    else:
        yield McpMessage(summary=f"the method {method[:200]}", kind="unknown", method=method)


def _attach_envelope(action: HttpAction, part: McpMessage, message: Any, body_size: int) -> McpMessage:
    """Add the payload outside `params`: the id, headers that mirror no argument, and an oversized body."""
    envelope = {key: message[key] for key in ("jsonrpc", "id") if key in message}
    inputs: list[Any] = list(extract_payload(envelope, {"jsonrpc": None, "id": None}))
    headers = {name: value for name, value in action.headers.items() if name.startswith(b"mcp-param-")}
    if len(headers) * body_size > MAX_BODY_BYTES:
        raise create_uninspectable_error(
            f"its {len(headers)} Mcp-Param headers times its size is over {MAX_BODY_BYTES >> 20} MiB"
        )
    for name, value in headers.items():
        if not _is_mirrored(value, part.arguments):
            inputs.append({name.removeprefix(b"mcp-param-").decode("latin-1"): value.decode(errors="replace")})
    is_housekeeping = part.kind == "session" and (part.read or not part.handle)
    if is_housekeeping and max(body_size, len(action.get_outbound_text())) > MAX_HOUSEKEEPING_BYTES:
        inputs.append(f"over {MAX_HOUSEKEEPING_BYTES} bytes")
    return _attach_payload(part, inputs, [])


def _is_mirrored(header: bytes, value: Any) -> bool:
    if isinstance(value, dict):
        return any(_is_mirrored(header, item) for item in value.values())
    text = (str(value).lower() if isinstance(value, bool) else str(value)).encode(errors="replace")
    return header == text or (header.startswith(b"=?") and header == b"=?base64?%b?=" % b64encode(text))


def _check_headers(action: HttpAction, part: McpMessage) -> None:
    """Refuse an Mcp-Method or Mcp-Name header that differs from the body, since gateways route by them."""
    name = action.headers.get(b"mcp-name")
    if action.headers.get(b"mcp-method", b"").decode("latin-1") not in ("", part.method) or (
        part.method in _TARGETS and name is not None and not _is_mirrored(name, part.name)
    ):
        raise ActionRefusedError(Reason.AMBIGUOUS, "The Mcp-Method or Mcp-Name header does not agree with the body.")


def read_messages(action: HttpAction) -> list[McpMessage]:
    """Return the MCP messages of `action`, or none if it is not an MCP request."""
    if action.upgrade:
        raise create_uninspectable_error("MCP over a WebSocket is not read")
    body, query = read_body(action), read_query(action)
    if any(name in _MARKER_KEYS for name in (*query.values, *query.ambiguous_names)):
        raise create_uninspectable_error("it has JSON-RPC parameters in its URL")
    parts: list[McpMessage] = []
    messages = body.value if isinstance(body.value, list) else [body.value]
    if not body.size:
        # An event stream can deliver the response to an earlier listing.
        if action.method == "GET" and b"text/event-stream" in action.headers.get(b"accept", b""):
            parts.append(_attach_envelope(action, _create_session_message("stream", lists=True), {}, 0))
        elif action.method == "DELETE" and b"mcp-session-id" in action.headers:
            parts.append(_attach_envelope(action, _create_session_message("close"), {}, 0))
    elif any(key in _MARKER_KEYS for message in messages if isinstance(message, dict) for key in message):
        if body.form or action.method != "POST" or len(messages) > MAX_PARTS:
            raise create_uninspectable_error(f"it is not a POST of up to {MAX_PARTS} messages in JSON")
        for message in messages:
            for part in _read_message(action, message):
                parts.append(_attach_envelope(action, part, message, body.size))
                check_part_limits(parts, body.size)
    for part in parts:
        _check_headers(action, part)
    return parts
