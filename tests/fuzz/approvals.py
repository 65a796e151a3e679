"""Fuzz targets for the canonical form of a held request, and for the tool results that the sidecar writes."""

import json

from outgate.action import Destination
from outgate.headline import Headline, format_headline
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.canonical import canonicalize_request, merge_identifiers
from outgate.protocols.http.tool_results import encode_saved_result, parse_tool_call
from tests.fuzz.registry import register_target, split_fields

CALL = '{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"a","_meta":{"progressToken":%d}}}'


def build_request(content_type: bytes, body: bytes) -> HttpAction:
    headers = {b"content-type": content_type, b"mcp-protocol-version": b"2025-06-18"}
    return HttpAction(Destination("https", "api.test", 443), "POST", "/mcp", headers, body)


@register_target(
    f"application/json\n{CALL % (1, 1)}\n{CALL % (2, 2)}",
    "application/x-www-form-urlencoded\na=1&b=2\nb=2&a=1",
    'multipart/form-data; boundary=x\n\n--x\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n--x--',
)
def held_request(data: bytes) -> None:
    """What is sent for a repeat has the canonical form of the request that was held."""
    content_type, *bodies = split_fields(data, 3)
    held, repeat = (build_request(content_type, body) for body in bodies)
    if (canonical := canonicalize_request(repeat, ())) is None:
        return
    format_headline(Headline("POST /mcp", canonical.arguments), (), bytes).encode()
    if (held_canonical := canonicalize_request(held, ())) and held_canonical.body_sha256 == canonical.body_sha256:
        merged = canonicalize_request(merge_identifiers(held, repeat, ()), ())
        assert merged and merged.body_sha256 == canonical.body_sha256


@register_target('{"jsonrpc":"2.0","id":1,"result":{}}', 'event: message\ndata: {"jsonrpc":"2.0","error":{}}\n\n')
def saved_tool_result(data: bytes) -> None:
    call = parse_tool_call(build_request(b"application/json", (CALL % (7, 7)).encode()))
    if reply := encode_saved_result(call, data):
        assert json.loads(reply.decode(errors="replace"))["id"] == 7
