"""Finds a request's task in W3C baggage or in MCP's `_meta`, and removes the reference before the request is decided.

An MCP client that is shared between users may send its first user's `baggage` header on every later request. So the
header never names the task of an MCP message: `_meta` does, which is set for each call.

Reference: Containment / How an action names its task

An inbound request reaches the agent with its principal, percent-encoded, in `Outgate-Principal`, and with a handle as
`outgate.task` in `baggage`. If it names no conversation although `conversation` is set, it has no task. A task keeps
the newest 8,192 characters of its summary.

An outgoing request names a handle or an issued token in `baggage`, in `Outgate-Task` or in MCP's `_meta.baggage`. The
sidecar removes it before the upstream, and refuses a request that names two tasks. A plain SSH or TCP connection cannot
name one, so under `task: required` it needs `session.tasklessRules`, or for SSH the tool `ssh_exec`. `outgate check`
reports such rules. Set `Outgate-Task` in the MCP client's configuration, where the model cannot change it.
"""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from outgate.containment.tasks import identify_task
from outgate.pod import INTERNAL_HOST
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.mcp_payload import HOUSEKEEPING_PARAMS
from outgate.reasons import ActionRefusedError, Reason
from outgate.task import BAGGAGE_KEY, CONVERSATION_PREFIX, TOKEN_HEADER
from outgate_sidecar.session.session import Session

# JSON may escape any letter of a key.
_BAGGAGE_NAME = b"".join(rb"(?:%c|\\u00%x)" % (letter, letter) for letter in b"baggage")
_BAGGAGE_FIELD = re.compile(rb'("%b"\s*+:\s*+)("(?:[^"\\]++|\\.)*+")' % _BAGGAGE_NAME)
_AMBIGUOUS_MCP_DETAIL = (
    "This MCP call names its task only in the header baggage, which a shared session copies from its first user. "
    "Upgrade to mcp 2, which sends baggage in _meta, or pass it yourself: call_tool(..., meta={'baggage': ...})."
)


def split_baggage(baggage: str) -> tuple[list[str], str]:
    """Return the values of `outgate.task` in a W3C baggage string, and the string without them."""
    references, other_members = [], []
    for member in baggage.split(","):
        key, _, value = member.partition("=")
        if key.strip() == BAGGAGE_KEY:
            references.append(unquote(value.partition(";")[0].strip()))
        elif member.strip():
            other_members.append(member.strip())
    return references, ",".join(other_members)


def may_name_task(session: Session, action: HttpAction) -> bool:
    """Whether `bind_task` has anything to do."""
    headers = action.headers
    return (
        b"baggage" in headers or TOKEN_HEADER in headers or (action.method == "POST" and _serves_mcp(session, action))
    )


async def bind_task(
    session: Session, action: HttpAction, read_more_body: Callable[[], Awaitable[None]]
) -> bytes | None:
    """Set `action.token`. Return the body to send instead of the agent's, if it had a reference.

    Raise `ActionRefusedError` if a handle has expired, or the task is ambiguous.
    """
    references = _pop_header_references(action)
    body, messages = None, None
    if _serves_mcp(session, action):
        if action.method == "POST" and b"json" in action.headers.get(b"content-type", b"").lower():
            while not action.complete:
                await read_more_body()
            messages = _parse_messages(action.body) if references or BAGGAGE_KEY.encode() in action.body else None
        elif b"mcp-session-id" in action.headers or b"text/event-stream" in action.headers.get(b"accept", b""):
            references = []
    if messages:
        has_header_reference, references, baggages = bool(references), [], set()
        for message in messages:
            message_references = split_baggage(baggage := _get_meta_baggage(message))[0]
            if message_references:
                baggages.add(baggage)
            if str(message.get("method", "ping")) not in HOUSEKEEPING_PARAMS:
                if not message_references and (has_header_reference or len(messages) > 1) and not action.token:
                    raise ActionRefusedError(Reason.TASK_INVALID, _AMBIGUOUS_MCP_DETAIL)
                references += message_references
        body = _remove_meta_references(action.body, baggages) if baggages else None
    if token := _resolve_token(session, action.token, references):
        action.headers[TOKEN_HEADER] = token.encode("latin-1")
    return body


def _resolve_token(session: Session, header_token: str, references: list[str]) -> str:
    """`Outgate-Task` comes first, since it may be narrowed from the token in baggage."""
    resolve = session.task_handles.resolve_reference
    tokens = [resolve(reference) for reference in references if reference]
    if header_token:
        tokens.insert(0, header_token if header_token.startswith(CONVERSATION_PREFIX) else resolve(header_token))
    distinct = set(tokens)
    if (
        len(distinct) > 1
        and len({identify_task(session.state, token, session.get_time())[0] for token in distinct}) > 1
    ):
        raise ActionRefusedError(
            Reason.TASK_INVALID, "This request names two tasks. Send one, in baggage, _meta or Outgate-Task."
        )
    return tokens[0] if tokens else ""


def _serves_mcp(session: Session, action: HttpAction) -> bool:
    if action.destination.host == INTERNAL_HOST:
        return action.target.startswith("/mcp")
    policy = session.policy
    return any(policy.containment.by_rule[rule].mcp for rule in policy.get_rules(action.destination))


def _pop_header_references(action: HttpAction) -> list[str]:
    references, remainder = split_baggage(action.headers.get(b"baggage", b"").decode("latin-1"))
    if references and remainder:
        action.headers[b"baggage"] = remainder.encode("latin-1")
    elif references:
        del action.headers[b"baggage"]
    return references


def _parse_messages(body: bytes) -> list[dict[str, Any]]:
    """Return the JSON-RPC messages in `body`. The MCP matcher refuses a body that servers could parse differently."""
    try:
        document = json.loads(body.decode())
    except ValueError, RecursionError:
        return []
    items = document if isinstance(document, list) else [document]
    return [item for item in items if isinstance(item, dict) and "jsonrpc" in item]


def _get_meta_baggage(message: Any) -> str:
    for key in ("params", "_meta", "baggage"):
        message = message.get(key) if isinstance(message, dict) else None
    return message if isinstance(message, str) else ""


def _remove_meta_references(body: bytes, baggages: set[str]) -> bytes:
    """Edit the text, not the parsed document, so that every other byte arrives as it was sent."""

    def replace_field(match: re.Match[bytes]) -> bytes:
        baggage = json.loads(match[2])
        return match[1] + json.dumps(split_baggage(baggage)[1]).encode() if baggage in baggages else match[0]

    return _BAGGAGE_FIELD.sub(replace_field, body)
