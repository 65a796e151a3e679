"""The canonical form of a request, to which an approval is bound.

A client that repeats a request rarely repeats its bytes: key order, ids and boundaries change. Two requests
with one canonical form share an approval. That cannot let unseen data out, because the held request is what is sent.
Only the identifiers that route an MCP reply are the repeat's own, and `_IDENTIFIER` and `_SESSION_ID` bound them.

Reference: Approvals / What may differ in a repeat

| Must be equal | May differ |
|---|---|
| Method, URL, rule, credential, task token | Trace and request ids, dates, retry counters, idempotency keys |
| Other headers | `User-Agent`, SDK telemetry, authentication that a credential replaces |
| A JSON value, a form's fields, a multipart's parts, another body's bytes | Key order, whitespace, escapes, boundary |
| An MCP tool, its arguments, `inputResponses` and `baggage` | Request id, progress token, session, other `_meta` |

Only what routes the reply is taken from the repeat: an MCP request id and progress token of up to 36 characters, an MCP
session id of up to 128, and a WebSocket's key. An approved SSH command with a terminal and no `stdin` gets a fixed
`xterm` of 80 by 24.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace

from outgate.action import ActionPart
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import read_body
from outgate.protocols.http.matchers.kubernetes_requests import KubernetesRequest
from outgate.reasons import ActionRefusedError

MAX_CANONICAL_BYTES = 32 * 2**20
"""Limit: A held body that a repeat may encode differently. Beyond it, the repeat must have the same bytes."""
MAX_MULTIPART_PARTS = 1000
"""Limit: Parts of a held multipart body that a repeat may encode differently. Beyond it, the repeat must have the same
bytes.
"""

MCP_SESSION_HEADER = b"mcp-session-id"
_IDENTIFIER = re.compile(r"[\w-]{1,36}", re.ASCII)
_SESSION_ID = re.compile(rb"[\w.~+/=:-]{1,128}")
# These depend on the body's encoding.
_ENCODING_HEADERS = frozenset(b"content-length content-md5 content-digest digest x-amz-content-sha256".split())
_MULTIPART_TYPE = re.compile(rb'(multipart/[\w-]++) *+; *+boundary=("?)([^";]{1,70}+)\2', re.IGNORECASE)
_PART_NAME = re.compile(rb'; name="([^"\r\n]*+)"')
_RawObject = dict[str, msgspec.Raw]


class CanonicalRequest(NamedTuple):
    """`action` lacks the headers that may differ. `arguments` are the body's top-level fields, for the headline."""

    action: HttpAction
    body_sha256: bytes
    arguments: dict[str, Any]


def canonicalize_request(action: HttpAction, parts: Sequence[ActionPart]) -> CanonicalRequest | None:
    """Return None unless the complete `action.body` is unambiguous JSON, a form or a multipart."""
    headers = {name: value for name, value in action.headers.items() if name not in _ENCODING_HEADERS}
    arguments: Any
    if multipart := _MULTIPART_TYPE.fullmatch(headers.get(b"content-type", b"").strip()):
        if b"content-encoding" in headers or not (result := _canonicalize_multipart(action.body, multipart[3])):
            return None
        headers[b"content-type"] = multipart[1]
        value, arguments = result
    else:
        try:
            body = read_body(action)
        except ActionRefusedError:
            return None
        value = arguments = body.value
        if request := _get_operation_request(parts):
            value = ["kubernetes", *request.operation]
        elif body.form:
            if b"content-encoding" in headers:
                return None
            # The sort is stable, because the order of a repeated field's values is significant.
            value = sorted(parse_qsl(action.body.decode(), keep_blank_values=True), key=lambda field: field[0])
        elif _is_mcp_request(action, parts):
            value = _remove_identifiers(value)
            if _SESSION_ID.fullmatch(headers.get(MCP_SESSION_HEADER, b"").strip()):
                headers[MCP_SESSION_HEADER] = b""
    digest = hashlib.sha256(b"canonical\0" + json.dumps(value, sort_keys=True).encode()).digest()
    return CanonicalRequest(replace(action, headers=headers), digest, arguments if isinstance(arguments, dict) else {})


def merge_identifiers(held: HttpAction, repeat: HttpAction, parts: Sequence[ActionPart]) -> HttpAction:
    """Return `held`, with the MCP session, request id and progress token of `repeat`, which has its canonical form."""
    if _get_operation_request(parts) and (repeat.method == "PUT" or b'"resourceVersion"' in repeat.body):
        # The held body's resourceVersion may be stale. The repeat has been verified as the same operation.
        length = {b"content-length": b"%d" % len(repeat.body)} if b"content-length" in held.headers else {}
        return replace(held, headers=held.headers | length, body=repeat.body)
    if not _is_mcp_request(repeat, parts):
        return held
    message, repeated_message = (msgspec.json.decode(action.body, type=_RawObject) for action in (held, repeat))
    headers = held.headers.copy()
    if MCP_SESSION_HEADER in headers:
        headers[MCP_SESSION_HEADER] = repeat.headers[MCP_SESSION_HEADER].strip()
    if held.body == repeat.body:
        return replace(held, headers=headers)
    # Values are encoded again, since the choice of escapes in a string could carry data.
    message["id"] = _encode_raw(json.loads(bytes(repeated_message["id"])))
    params = msgspec.json.decode(message["params"], type=_RawObject)
    metadata = msgspec.json.decode(params.pop("_meta", b"{}"), type=_RawObject)
    metadata.pop("progressToken", None)
    repeated_metadata = json.loads(bytes(repeated_message["params"])).get("_meta", {})
    if "progressToken" in repeated_metadata:
        metadata["progressToken"] = _encode_raw(repeated_metadata["progressToken"])
    message["params"] = _encode_raw(params | ({"_meta": metadata} if metadata else {}))
    body = msgspec.json.encode(message)
    if b"content-length" in headers:
        headers[b"content-length"] = b"%d" % len(body)
    return replace(held, headers=headers, body=body)


def _get_operation_request(parts: Sequence[ActionPart]) -> KubernetesRequest | None:
    return next((part for part in parts if isinstance(part, KubernetesRequest) and part.is_exact_operation), None)


def _encode_raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


class _McpParams(msgspec.Struct):
    metadata: _RawObject = msgspec.field(default_factory=dict, name="_meta")


class _McpRequest(msgspec.Struct):
    jsonrpc: str
    id: int | str
    method: str
    params: _McpParams


def _is_mcp_request(action: HttpAction, parts: Sequence[ActionPart]) -> bool:
    """Whether `action` is one MCP request. Without an `mcp` rule there are no parts, and only the header shows that."""
    if b"content-encoding" not in action.headers and (
        b"mcp-protocol-version" in action.headers or any(hasattr(part, "lists") for part in parts)
    ):
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(action.body, type=_McpRequest)
            return True
    return False


def _remove_identifiers(message: dict[str, Any]) -> list[Any]:
    """Clients put the ids of their turns in `_meta`, so all of it may differ but `baggage`, which can name a user."""
    params = dict(message["params"])
    metadata = params.pop("_meta", {})
    identifiers = [message["id"], metadata.get("progressToken", 0)]
    return [
        "mcp",
        message | {"id": None, "params": params},
        metadata.get("baggage"),
        [None if _is_bounded_identifier(identifier) else [identifier] for identifier in identifiers],
    ]


def _is_bounded_identifier(value: object) -> bool:
    return type(value) in (int, str) and _IDENTIFIER.fullmatch(str(value)) is not None


def _canonicalize_multipart(body: bytes, boundary: bytes) -> tuple[list[Any], dict[str, str]] | None:
    """Return the digest of each part in order, and the text fields by name."""
    delimiter = b"\r\n--" + boundary
    if body.count(delimiter) > MAX_MULTIPART_PARTS:
        return None
    segments = (b"\r\n" + body).split(delimiter)
    fields = {}
    for segment in segments[1:-1]:
        head, _, content = segment[:32768].partition(b"\r\n\r\n")
        if name := _PART_NAME.search(head):
            filename = head.partition(b"filename=")[2].partition(b"\r")[0].strip(b'"')
            text = b"file " + filename if filename else content
            fields[name[1].decode(errors="replace")] = text.decode(errors="replace")
    return ["multipart", *(hashlib.sha256(segment).hexdigest() for segment in segments)], fields
