"""Matches MCP by tool, resource and prompt, and removes from listings the items that are always denied.

Reference: HTTP / MCP

Revisions 2024-11-05 to 2026-07-28 are supported. `paths` defaults to `/mcp`, or to every path on a deny rule. For the
older SSE transport, list both the stream's path and the message path. A method that MCP does not define matches
nothing, and the headers `Mcp-Method` and `Mcp-Name` must agree with the body.

Resource patterns are path globs. A URI's authority is matched apart from its path, so `file:///docs/**` does not permit
`file://docs/a`. A deny rule ignores userinfo and ports. Listings omit what the policy would always refuse; an entry
that depends on a `when` stays listed.
"""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from outgate.action import ActionPart
from outgate.model.base import Effect
from outgate.model.http import McpSpec
from outgate.policy import paths
from outgate.policy.findings import FindingCollector
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers import (
    ExampleRequest,
    FillPattern,
    GuardDocument,
    MatcherKind,
    RefusalResponse,
    format_refusal_message,
)
from outgate.protocols.http.matchers.jsonrpc import McpMessage, MessageKind, create_named_message, read_messages
from outgate.protocols.http.matchers.normalization import NamePatterns
from outgate.protocols.http.matchers.resource_uris import UriPatterns, check_uri_pattern
from outgate.reasons import ActionRefusedError
from outgate.state import State

if TYPE_CHECKING:
    from outgate.policy.policy import Policy

# Outside the range that JSON-RPC and MCP reserve.
_REFUSAL_ERROR_CODE = -31403
_LISTING_FIELDS: dict[str, tuple[MessageKind, str]] = {
    "tools": ("tool", "name"),
    "prompts": ("prompt", "name"),
    "resources": ("resource", "uri"),
    "resourceTemplates": ("template", "uriTemplate"),
}


class McpMatcher:
    def __init__(self, spec: McpSpec, effect: Effect, report: FindingCollector) -> None:
        self._denies = denies = effect is Effect.DENY
        self._names = {
            "tool": NamePatterns(spec.tools, normalized=denies),
            "prompt": NamePatterns(spec.prompts, normalized=denies),
        }
        self._uris = UriPatterns(
            report.for_field("resources").parse_items(spec.resources, check_uri_pattern), denies=denies
        )
        self.permits = "tool calls" if spec.tools else None
        if spec == McpSpec():
            report.add_error('this matches nothing; list tools, resources or prompts, or "*" for all')

    def parse_parts(self, action: HttpAction, path: str) -> Sequence[ActionPart]:
        return read_messages(action)

    def matches(self, part: ActionPart) -> bool:
        if not isinstance(part, McpMessage) or part.kind == "unknown":
            return False
        if part.kind == "session":
            return not self._denies
        if part.kind in self._names:
            return part.name in self._names[part.kind]
        return self._uris.matches_template(part.name) if part.kind == "template" else self._uris.matches(part.name)


class _Envelope(msgspec.Struct):
    id: int | str | None = None


def _format_refusal(action: HttpAction, refusal: ActionRefusedError, problem: bytes) -> RefusalResponse | None:
    if action.method != "POST" or b"mcp-protocol-version" not in action.headers:
        return None
    try:
        request_id = msgspec.json.decode(action.body, type=_Envelope).id
    except ValueError, RecursionError:
        request_id = None
    error = {"code": _REFUSAL_ERROR_CODE, "message": format_refusal_message(refusal), "data": msgspec.Raw(problem)}
    body = msgspec.json.encode({"jsonrpc": "2.0", "id": request_id, "error": error})
    # To an MCP client, 202 means that there is no reply to read.
    return RefusalResponse(200 if refusal.reason.status == 202 else refusal.reason.status, b"application/json", body)


def _generate_examples(spec: McpSpec, arguments: dict[str, Any], fill_pattern: FillPattern) -> Iterator[ExampleRequest]:
    calls = [
        *(("tools/call", {"name": fill_pattern(name), "arguments": arguments}) for name in spec.tools),
        *(("prompts/get", {"name": fill_pattern(name), "arguments": arguments}) for name in spec.prompts),
        *(("resources/read", {"uri": fill_pattern(uri)}) for uri in spec.resources),
    ]
    for method, params in calls:
        yield ExampleRequest(
            "POST", "", json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
        )


KIND = MatcherKind[McpSpec](
    name="mcp",
    get_spec=lambda rule: rule.mcp,
    build=McpMatcher,
    default_methods=frozenset({"GET", "POST", "DELETE"}),
    default_paths=("/mcp", "/mcp/"),
    cel_variables={"method": "string", "name": "string", "arguments": "object"},
    guard_document=GuardDocument(
        "params", "$.params.arguments", lambda call: {"name": call.name, "uri": call.name, "arguments": call.arguments}
    ),
    streams=False,
    supports_upgrade=False,
    reads_query=False,
    checks_variants=False,
    has_tool_results=True,
    format_refusal=_format_refusal,
    generate_examples=_generate_examples,
)


def filter_listing(policy: Policy, state: State, action: HttpAction, message: bytes) -> bytes:
    """Remove from a JSON-RPC response, or batch, the listed items that `policy` denies for all arguments.

    Call it when a part of the decision has `lists` set. It only saves the model from futile calls and enforces nothing,
    so a `message` that cannot be parsed is returned unchanged.
    """
    try:
        decoded = msgspec.json.decode(message)
    except ValueError, RecursionError:
        return message
    has_removed_items = False
    for response in decoded if isinstance(decoded, list) else [decoded]:
        result = response.get("result") if isinstance(response, dict) else None
        for field, (kind, key) in _LISTING_FIELDS.items():
            if isinstance(result, dict) and isinstance(items := result.get(field), list):
                result[field] = [item for item in items if _is_item_permitted(policy, state, action, kind, key, item)]
                has_removed_items |= len(result[field]) < len(items)
    return msgspec.json.encode(decoded) if has_removed_items else message


def _is_item_permitted(
    policy: Policy, state: State, action: HttpAction, kind: MessageKind, key: str, item: Any
) -> bool:
    from outgate.protocols.http.rule import CompiledHttpRule

    call = replace(action, method="POST")
    try:
        part = create_named_message(kind, item.get(key) if isinstance(item, dict) else None)
        variant = ("POST", paths.get_path_variants(action.target.partition("?")[0])[0])
        for rule in policy.get_table(action.destination).get_candidates(variant):
            if not isinstance(rule, CompiledHttpRule) or not rule.matches_target(call, variant, state):
                continue
            if (rule.matcher is None or rule.matcher.matches(part)) and not (rule.denies and rule.conditions):
                return not rule.denies
    except ActionRefusedError:
        return False
    return policy.spec.mode == "audit"
