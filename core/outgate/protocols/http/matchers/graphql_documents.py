"""Extraction of the root fields of every operation in a GraphQL request, regardless of `operationName`."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

from graphql import GraphQLError, Undefined, parse, value_from_ast_untyped
from graphql import language as ast

from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import (
    MAX_PARTS,
    build_unique_dict,
    check_part_limits,
    create_uninspectable_error,
    parse_json,
    read_body,
    read_query,
)
from outgate.protocols.http.matchers.graphql import RootField
from outgate.protocols.http.matchers.normalization import KeySet
from outgate.reasons import ActionRefusedError, Reason

MAX_DOCUMENT_BYTES = 2**20
"""Limit: GraphQL text in one request. Beyond it, the request is refused with `uninspectable`."""
MAX_TOKENS = 15_000
"""Limit: GraphQL tokens in one request. Beyond it, the request is refused with `uninspectable`."""
MAX_SELECTIONS = 2000
"""Limit: Selections below one GraphQL root field, with fragments expanded, under a rule with `fields`.
Beyond it, or with a path of as many characters, the request is refused with `uninspectable`."""

_REQUEST_KEYS = ("query", "variables", "operationName", "extensions")
# Any of these keys identifies a GraphQL request. The last five reference a persisted document.
_MARKER_KEYS = KeySet(
    [*_REQUEST_KEYS, "operations", "_json", "id", "documentId", "docId", "queryId", "queryHash", "hash"]
)
# Lexers differ on whether these end a comment.
_AMBIGUOUS_LINE_BREAK = re.compile(r"\r(?!\n)|[\0\v\f\x85\u2028\u2029]")


def _read_requests(action: HttpAction) -> tuple[list[Any], int]:
    body, query = read_body(action), read_query(action)
    in_query = any(name in _MARKER_KEYS for name in (*query.values, *query.ambiguous_names))
    if body.size and in_query:
        raise ActionRefusedError(Reason.AMBIGUOUS, "The request has a body, and GraphQL parameters in its URL too.")
    if not body.size:
        return [query.get_unambiguous_values(None)] if in_query else [], len(action.target)
    requests = body.value if isinstance(body.value, list) else [body.value]
    names = [name for request in requests if isinstance(request, dict) for name in request]
    if not any(name in _MARKER_KEYS for name in (*names, *(body.form.ambiguous_names if body.form else ()))):
        return [], body.size
    if len(requests) > MAX_PARTS:
        raise create_uninspectable_error(f"its batch has over {MAX_PARTS} requests")
    return [body.form.get_unambiguous_values(None)] if body.form else requests, body.size


def _get_object(request: dict[str, Any], name: str) -> dict[str, Any]:
    value = request.get(name) or {}
    value = (parse_json(value) or {}) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise create_uninspectable_error(f"its GraphQL {name} are not an object")
    return value


def _get_query_source(request: Any) -> str:
    if not isinstance(request, dict) or not isinstance(source := request.get("query"), str):
        raise create_uninspectable_error("it has no GraphQL query in full; a persisted query cannot be inspected")
    for name in request.keys() - _REQUEST_KEYS:
        raise create_uninspectable_error(f"its key {name[:64]!a} is not one of GraphQL's ({', '.join(_REQUEST_KEYS)})")
    digest = sha256(source.encode(errors="replace")).hexdigest()
    for name, value in _get_object(request, "extensions").items():
        if name != "clientLibrary" and (name, value) != ("persistedQuery", {"version": 1, "sha256Hash": digest}):
            raise create_uninspectable_error(f"its extension {name[:64]!a} could make the server run another query")
    return source


def _parse_documents(sources: tuple[str, ...]) -> list[ast.DocumentNode]:
    if sum(map(len, sources)) > MAX_DOCUMENT_BYTES:
        raise create_uninspectable_error(f"its GraphQL is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    if any(map(_AMBIGUOUS_LINE_BREAK.search, sources)):
        raise create_uninspectable_error(
            "its GraphQL has a line break or control character that servers read differently"
        )
    documents, remaining_tokens = [], MAX_TOKENS
    for source in sources:
        try:
            documents.append(parse(source, no_location=True, max_tokens=remaining_tokens))
        except GraphQLError as error:
            cause = f"it has over {MAX_TOKENS:,} tokens" if "tokens." in error.message else error.message[:200]
            raise create_uninspectable_error(f"its GraphQL does not parse ({cause})") from None
        remaining_tokens -= documents[-1].token_count
    return documents


def _find_root_nodes(
    selections: ast.SelectionSetNode, fragments: dict[str, Any], visited_fragments: set[str]
) -> Iterator[ast.FieldNode]:
    for node in selections.selections:
        if isinstance(node, ast.FieldNode):
            yield node
        elif isinstance(node, ast.InlineFragmentNode):
            yield from _find_root_nodes(node.selection_set, fragments, visited_fragments)
        elif isinstance(node, ast.FragmentSpreadNode) and (name := node.name.value) not in visited_fragments:
            if name not in fragments:
                raise create_uninspectable_error(f"its fragment {name[:64]} is not defined")
            visited_fragments.add(name)
            yield from _find_root_nodes(fragments[name].selection_set, fragments, visited_fragments)


def _list_leaf_paths(root: ast.FieldNode, fragments: dict[str, Any]) -> list[str]:
    paths: list[str] = []
    pending: list[tuple[str, Any]] = [("", root)]
    for prefix, node in pending:
        if len(pending) > MAX_SELECTIONS or len(prefix) > MAX_SELECTIONS:
            raise create_uninspectable_error(f"its GraphQL selects over {MAX_SELECTIONS} fields, or is too deep")
        if isinstance(node, ast.FragmentSpreadNode):
            if node.name.value not in fragments:
                raise create_uninspectable_error(f"its fragment {node.name.value[:64]} is not defined")
            node = fragments[node.name.value]
        elif isinstance(node, ast.FieldNode):
            path = prefix + ":".join(name.value for name in (node.alias, node.name) if name)
            if node.selection_set is None:
                paths.append(path)
                continue
            prefix = f"{path}."
        pending += [(prefix, child) for child in node.selection_set.selections]
    return paths


def _evaluate_named_nodes(nodes: Sequence[Any] | None, variables: dict[str, Any]) -> dict[str, Any]:
    """Evaluate arguments or input object fields, omitting those whose variable is undefined."""
    values = build_unique_dict([(node.name.value, _evaluate_node(node.value, variables)) for node in nodes or ()])
    return {name: value for name, value in values.items() if value is not Undefined}


def _evaluate_node(node: ast.ValueNode, variables: dict[str, Any]) -> Any:
    if isinstance(node, ast.ObjectValueNode):
        return _evaluate_named_nodes(node.fields, variables)
    if isinstance(node, ast.ListValueNode):
        return [
            None if (value := _evaluate_node(item, variables)) is Undefined else value for item in node.values or ()
        ]
    return value_from_ast_untyped(node, variables)


def _extract_root_fields(document: ast.DocumentNode, request_variables: dict[str, Any]) -> Iterator[RootField]:
    operations = [node for node in document.definitions if isinstance(node, ast.OperationDefinitionNode)]
    fragments = build_unique_dict(
        [(node.name.value, node) for node in document.definitions if isinstance(node, ast.FragmentDefinitionNode)]
    )
    if not operations or len(operations) + len(fragments) < len(document.definitions):
        raise create_uninspectable_error("its GraphQL is not made of operations and fragments")
    for operation in operations:
        kind = operation.operation.value
        defaults = build_unique_dict(
            [(node.variable.name.value, node.default_value) for node in operation.variable_definitions or ()]
        )
        variables = {name: _evaluate_node(node, {}) for name, node in defaults.items() if node} | request_variables
        for node in _find_root_nodes(operation.selection_set, fragments, set()):
            name = node.name.value
            yield RootField(
                summary=f"the {kind} {name[:200]}",
                read=kind != "mutation",
                preliminary=name == "__typename",
                operation=kind,
                field=name,
                arguments=_evaluate_named_nodes(node.arguments, variables),
                get_leaf_paths=partial(_list_leaf_paths, node, fragments),
            )


def read_root_fields(action: HttpAction) -> list[RootField]:
    if action.upgrade:
        raise create_uninspectable_error("GraphQL over a WebSocket is not read")
    requests, size = _read_requests(action)
    parts: list[RootField] = []
    try:
        for request, document in zip(requests, _parse_documents(tuple(map(_get_query_source, requests))), strict=True):
            for part in _extract_root_fields(document, _get_object(request, "variables")):
                parts.append(part)
                check_part_limits(parts, size)
    except RecursionError:
        raise create_uninspectable_error("its GraphQL is nested too deeply") from None
    except ValueError:
        raise create_uninspectable_error("its GraphQL contains a number out of range") from None
    return parts
