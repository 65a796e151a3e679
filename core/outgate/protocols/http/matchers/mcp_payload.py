"""Separation of an MCP message's protocol fields from its payload, the data that an agent can choose.

A *housekeeping* message (a handshake, listing or notification) is a read that needs no approval, so its capacity for
data must be small: it has only fields that the protocol defines, its strings are short, and none contains an email
address. Any other message is evaluated like a call.

Reference: HTTP / MCP messages other than calls

- A handshake, listing, notification, or a reply that is empty, an error or a list of roots is a read with no approval,
  if it is small and has only fields that MCP defines and no email address.
- Any other reply to a request that the server made during a call, and `tasks/update`, get that call's rule.
- Every remaining message gets the strictest `mcp` rule that covers the request.
- `inputResponses`, an unknown field, and an `Mcp-Param` header that mirrors no argument are evaluated with the call.
  Under a `guard`, each string and number in them must be vouched for. One that sets a key of a `when` is refused.
- Under a `guard`, `requestState` must be one that the server sent in this session, and the addresses, URLs and guarded
  keys in `_meta` must be vouched for.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

MAX_HOUSEKEEPING_BYTES = 8192
"""Limit: Body, or target and headers, of an MCP handshake, listing or notification.
Beyond it, the message is evaluated like a call."""
MAX_HOUSEKEEPING_STRING_BYTES = 1024
"""Limit: One string, such as a cursor, in an MCP handshake, listing or notification. Beyond it, the message is
evaluated like a call.
"""

# An object's defined fields. None means a scalar, and `...` any value. A list has the shape of its items.
Shape = Mapping[str, Any]

_NAMESPACE = "io.modelcontextprotocol/"
_CLIENT_INFO: Shape = dict.fromkeys(("name", "title", "version", "description", "websiteUrl")) | {"icons": ...}
# Tracing libraries add these, and `baggage` may name the user.
_TRACE_KEYS = ("traceparent", "tracestate", "baggage")
META: Shape = {
    **dict.fromkeys(("progressToken", *_TRACE_KEYS)),
    **dict.fromkeys(_NAMESPACE + name for name in ("protocolVersion", "logLevel", "subscriptionId")),
    f"{_NAMESPACE}clientInfo": _CLIENT_INFO,
    f"{_NAMESPACE}clientCapabilities": ...,
    f"{_NAMESPACE}related-task": {"taskId": None},
}
LISTINGS = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")
_SUBSCRIPTIONS = ("toolsListChanged", "promptsListChanged", "resourcesListChanged", "taskIds")
_TASK_STATUS = ("taskId", "status", "statusMessage", "createdAt", "lastUpdatedAt", "ttl", "pollInterval")
HOUSEKEEPING_PARAMS: Mapping[str, Shape] = {
    **{method: {"cursor": None} for method in (*LISTINGS, "tasks/list")},
    "initialize": {"protocolVersion": None, "capabilities": ..., "clientInfo": _CLIENT_INFO},
    "server/discover": {},
    "ping": {},
    "logging/setLevel": {"level": None},
    "subscriptions/listen": {"notifications": dict.fromkeys((*_SUBSCRIPTIONS, "resourceSubscriptions"))},
    "notifications/initialized": {},
    "notifications/cancelled": dict.fromkeys(("requestId", "reason")),
    "notifications/progress": dict.fromkeys(("progressToken", "progress", "total", "message")),
    "notifications/roots/list_changed": {},
    "notifications/tasks/status": dict.fromkeys(_TASK_STATUS),
}
# A reply to a ping or to `roots/list`, or an error.
HOUSEKEEPING_REPLY: Shape = {
    "result": {"_meta": META, "roots": dict.fromkeys(("uri", "name"))},
    "error": dict.fromkeys(("code", "message", "data")),
}

_EMAIL_DOMAIN = re.compile(r"(?<=\w)(?:@|%40)[\w-]++\.[^\W\d]")


def is_address(text: str) -> bool:
    return "://" in text or _EMAIL_DOMAIN.search(text) is not None


def extract_payload(value: Any, shape: Any, key: str = "") -> Iterator[dict[str, Any]]:
    """Each field of `value` that is not in `shape`, or whose text is not housekeeping, as `{key: value}`."""
    if isinstance(value, list):
        for item in value:
            yield from extract_payload(item, shape, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            if (shape is ... and _is_housekeeping_text(name)) or (isinstance(shape, Mapping) and name in shape):
                yield from extract_payload(item, shape if shape is ... else shape[name], name)
            else:
                yield {name: item}
    elif isinstance(value, str) and key not in _TRACE_KEYS and not _is_housekeeping_text(value):
        yield {key: value}


def _is_housekeeping_text(text: str) -> bool:
    return len(text) <= MAX_HOUSEKEEPING_STRING_BYTES and _EMAIL_DOMAIN.search(text) is None


def extract_inputs(response: Any) -> list[Any]:
    """Return the data in one reply to a server's request, excluding an elicitation's enumerated `action`."""
    if isinstance(response, dict) and response.get("action") in ("accept", "decline", "cancel"):
        response = {key: value for key, value in response.items() if key != "action" and value is not None}
    return [response] if response else []
