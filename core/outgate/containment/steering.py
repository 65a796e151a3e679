"""The values that steer a request: those that select what its response is about.

Vouching is a chain that starts at the task. If hostile text chose the customer to look up, it also chose the address
that comes back. So every argument steers, except a flag, or a parameter that only pages or formats the result.
"""

import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any
from urllib.parse import parse_qsl, unquote

from msgspec.structs import replace

from outgate.action import ActionPart
from outgate.containment.jsonpath import iterate_fields
from outgate.containment.token_match import is_in_task
from outgate.containment.vouched_values import get_vouched_entries
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import read_body
from outgate.protocols.http.matchers.graphql import RootField
from outgate.protocols.http.matchers.jsonrpc import McpMessage
from outgate.protocols.http.matchers.normalization import normalize_key
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.state import State

# Each matches `NAME=VALUE`, with the name normalized.
_NEUTRAL_PARAMETER = re.compile(
    r"[^=]*+=(?:true|false)"
    r"|(?:n|limit|count|size|first|last|top|page|offset|skip|perpage|pagesize|max(?:results|items|count)?)=\d{1,6}"
    r"|(?:order|direction|sortorder)=(?i:asc|desc)"
    r"|(?:sort|sortby|orderby|fields|select|expand|include|format|alt)=[A-Za-z_,. -]*+"
    r"|apiversion=[\w.-]*+"
)
_STEERING_HEADER = re.compile(rb"customer|account|tenant|email|behalf|query|filter|user(?!-agent)")
_ROUTE_PREFIX = re.compile(r"api|rest|v\d[\w.]{0,8}")
_ROUTE_WORD = re.compile(r"[A-Za-z_.-]++")
# A literal at any depth of a GraphQL document, with its argument's name, or an alias with its field.
_GRAPHQL_LITERAL = re.compile(r'\$\w++\s*+:?|(?:(\w++)\s*+:\s*+(?!\$))?+("(?:[^"\\]|\\.)*+"?|[\w.-]++)')


def is_steering_vouched(name: str, value: str, state: State) -> bool:
    """Whether `value` may select a record. `name` describes the argument, as `customer_id` or `customers` does.

    The same small number identifies a record in many tables, so one that has a kind steers only where that is named.
    """
    task = state.task
    if is_in_task(value, task) or is_in_task(value.casefold(), replace(task, summary=task.summary.casefold())):
        return True
    return any(
        not value.isdigit() or normalize_key(entry.kind) in normalize_key(name)
        for entry in get_vouched_entries(value, state)
    )


def find_path_steering(action: HttpAction, rule: CompiledHttpRule) -> Iterator[tuple[str, str]]:
    """Yield `(previous segment, segment)` for each path segment that the rule's `paths` leave to the agent."""
    if rule.matcher_kind and rule.matcher_kind.guard_document:
        return
    segments = [unquote(segment) for segment in action.target.partition("?")[0].split("/") if segment]
    patterns = [[unquote(item) for item in path.split("/") if item] for path in rule.spec.paths or ("/**",)]
    aligned = [pattern for pattern in patterns if _is_aligned(pattern, segments)] or [["**"]]
    yield from min((list(_select_segments(pattern, segments)) for pattern in aligned), key=len)


def _is_aligned(pattern: list[str], segments: list[str]) -> bool:
    for item, segment in zip_longest(pattern, segments):
        if item == "**":
            return True
        if item is None or segment is None or (item != segment and "*" not in item and "{" not in item):
            return False
    return True


def _select_segments(pattern: list[str], segments: list[str]) -> Iterator[tuple[str, str]]:
    """Below `**`, routes are assumed to alternate between a collection and an id, as in /customers/1/orders."""
    fixed = pattern[: pattern.index("**")] if "**" in pattern else pattern
    expects_collection = True
    for index, segment in enumerate(segments):
        item, previous = fixed[index] if index < len(fixed) else None, segments[index - 1] if index else ""
        if item is not None and "*" in item:
            prefix, *_, suffix = item.split("*")
            yield previous, segment.removeprefix(prefix).removesuffix(suffix)
            expects_collection = True
        elif expects_collection and _ROUTE_PREFIX.fullmatch(segment):
            continue
        elif item is not None:
            expects_collection = "{" in item
        else:
            is_lone_name = len(segments) == 1 and not segment.endswith("s") and segment not in ("search", "me")
            is_collection = expects_collection and not is_lone_name and _ROUTE_WORD.fullmatch(segment)
            if not is_collection and not (segment == "search" and index == len(segments) - 1):
                yield previous, segment
            expects_collection = not is_collection


def find_argument_steering(
    action: HttpAction, parts: list[ActionPart], earlier_calls: bytes
) -> Iterator[tuple[str, str]]:
    """Yield `(name, value)` for the arguments and headers that steer. Raise `ActionRefusedError` if unparsable."""
    for header, header_value in action.headers.items():
        if _STEERING_HEADER.search(header):
            yield header.decode("latin-1"), header_value.decode(errors="replace")
    for subject, arguments in _generate_arguments(action, parts, earlier_calls):
        for keys, value in iterate_fields(arguments):
            if not _NEUTRAL_PARAMETER.fullmatch(f"{normalize_key(keys[-1]) if keys else ''}={value}"):
                yield " ".join((subject, *keys)), value


def _generate_arguments(action: HttpAction, parts: list[ActionPart], earlier_calls: bytes) -> Iterator[tuple[str, Any]]:
    if calls := [part for part in parts if isinstance(part, McpMessage)]:
        for call in calls:
            yield call.name, [call.arguments, list(call.payload.inputs), call.name if call.kind == "resource" else None]
        for line in earlier_calls.splitlines():
            yield from ((name, [arguments, payload[0]]) for name, arguments, payload in json.loads(line))
        return
    body = read_body(action)
    path, _, query = action.target.partition("?")
    pairs = parse_qsl(query) + (parse_qsl(action.body.decode(errors="replace")) if body.form else [])
    bare_values = [unquote(item) for item in query.split("&") if "=" not in item]
    documents = [*({name: value} for name, value in pairs), *bare_values, None if body.form else body.value]
    fields = [part.field for part in parts if isinstance(part, RootField)]
    for document in documents:
        yield " ".join(fields) or path.rpartition("/")[2], _expand_graphql(document) if fields else document


def _expand_graphql(request: Any) -> Any:
    """Replace each document with its literals, since a nested field's arguments steer as a root field's do."""
    if isinstance(request, list):
        return [_expand_graphql(item) for item in request]
    if not isinstance(request, dict):
        return request
    literals = _GRAPHQL_LITERAL.findall(str(request.get("query", "")))
    arguments = [{name: text.strip('"')} for name, text in literals if name or re.match(r'["\d-]', text)]
    return [arguments, request.get("variables")]
