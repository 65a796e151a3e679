"""The attributes of a request that are recorded besides its summary, so that it can be evaluated again.

They exclude the body, tool arguments, and all headers except those that rules read implicitly.
"""

from contextlib import suppress
from functools import lru_cache

from stringzilla import contains

from outgate.action import Action, BodyNeededError
from outgate.git.parts import GitOperation
from outgate.git.push import Push, extract_push_facts
from outgate.protocols.base import INSPECTION_FACT, Facts
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.git_requests import parse_request_parts
from outgate.protocols.http.matchers.jsonrpc import read_messages
from outgate.protocols.http.matchers.kubernetes_operations import PATCHED_TARGETS, UNVERIFIED
from outgate.protocols.http.matchers.kubernetes_requests import parse_resource_request
from outgate.protocols.http.variants import METHOD_OVERRIDES, OVERRIDES, find_body_methods
from outgate.reasons import ActionRefusedError
from outgate.records.redaction import redact_command, redact_target, redact_value
from outgate.task import TOKEN_HEADER

MAX_MCP_BODY_BYTES = 2**20
"""Limit: An MCP call whose tool name is recorded. Beyond it, the call is recorded as a plain `POST`."""
MAX_HEADER_BYTES = 128


# Only the presence of these headers is recorded, except that a method override's value is too.
_RECORDED_HEADERS = OVERRIDES | {
    TOKEN_HEADER,
    b"last-event-id",
    b"mcp-session-id",
    b"impersonate-user",
    b"impersonate-group",
}
_GIT_PATH_SUFFIXES = ("/git-upload-pack", "/git-receive-pack", "/objects/batch")


def extract_request_facts(action: HttpAction) -> Facts | None:
    """Return the request's facts, or None if its summary describes it completely."""
    if action.is_inspection or action.lookup_rule:
        return {INSPECTION_FACT: True}
    headers = action.headers
    accepts_events = b"event-stream" in headers.get(b"accept", b"")
    has_body = bool(action.body) or not action.complete
    if not (has_body or accepts_events or action.upgrade or "?" in action.target) and _RECORDED_HEADERS.isdisjoint(
        headers
    ):
        return None
    recorded_headers = {"accept": "text/event-stream"} if accepts_events else {}
    for name in _RECORDED_HEADERS.intersection(headers):
        recorded_headers[name.decode()] = (
            _redact_header(headers[name][:MAX_HEADER_BYTES]) if name in METHOD_OVERRIDES else ""
        )
    if b"content-type" in headers:
        recorded_headers["content-type"] = _redact_header(headers[b"content-type"][:MAX_HEADER_BYTES])
    with suppress(ActionRefusedError):
        # An override in the body is recorded as the header that has the same effect.
        if has_body and (methods := find_body_methods(action)):
            methods.insert(0, recorded_headers.get("x-http-method-override", action.method))
            recorded_headers["x-http-method-override"] = _redact_header(
                ",".join(methods).encode(errors="replace")[:MAX_HEADER_BYTES]
            )
    facts: Facts = {"headers": recorded_headers} if recorded_headers else {}
    if "?" in action.target:
        facts["query"] = redact_target(action.target).partition("?")[2]
    if action.upgrade:
        facts["upgrade"] = True
    if has_body:
        facts["body"] = action.get_declared_bytes()
        with suppress(BodyNeededError, ActionRefusedError):
            facts |= _extract_body_facts(action)
    return facts


def awaits_body(action: Action) -> bool:
    """Whether more of the body would reveal a push's refs or an MCP call's tool. Audit mode reads it first."""
    if not isinstance(action, HttpAction) or action.complete or action.method != "POST":
        return False
    try:
        _extract_body_facts(action)
    except BodyNeededError:
        return True
    except ActionRefusedError:
        return False
    # An MCP client must accept both types. A body of a stated length is no stream that waits for the response.
    accept = action.headers.get(b"accept", b"")
    return b"event-stream" in accept and b"json" in accept and 0 < action.get_declared_bytes() <= MAX_MCP_BODY_BYTES


@lru_cache(maxsize=64)
def _redact_header(value: bytes) -> str:
    return redact_value("", value.decode("latin-1"))


def _extract_body_facts(action: HttpAction) -> Facts:
    path = action.target.partition("?")[0]
    if action.method in ("PUT", "PATCH") and path.startswith(("/api/v1/", "/apis/")):
        request = parse_resource_request(action, path)
        if request and (request.operation.name or (request.group, request.resource) in PATCHED_TARGETS):
            return {} if request.operation == UNVERIFIED else {"operation": list(request.operation)}
    if path.endswith(_GIT_PATH_SUFFIXES) and (parts := parse_request_parts(action, path)):
        if parts[0].operation is not GitOperation.UPDATE:
            return {"git": parts[0].operation.name.lower()}
        updates = tuple(part.update for part in parts if part.update)
        return extract_push_facts(
            Push(updates, tuple(part.option for part in parts if part.operation is GitOperation.OPTION))
        )
    if action.complete and len(action.body) <= MAX_MCP_BODY_BYTES and contains(action.body, b'"jsonrpc"'):
        try:
            messages = read_messages(action)
        except ActionRefusedError:
            return {"mcp": []}
        calls = [[redact_command(message.method[:256]), redact_command(message.name)] for message in messages]
        if any(message.follow_up or message.payload.inputs for message in messages):
            return {"mcp": calls, "payload": True}
        return {"mcp": calls} if calls else {}
    return {}
