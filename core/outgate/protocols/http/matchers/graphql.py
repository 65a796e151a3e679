"""Matches GraphQL by operation type and root field.

Reference: HTTP / GraphQL

Root fields are found through aliases, fragments and batches, in every operation of the document, whatever
`operationName` or `@skip` says. `__typename` is always permitted, and introspection needs `__schema` or `__type`
listed. A persisted query is refused unless its full text comes with the matching hash. GraphQL over WebSocket or
multipart is refused. `paths` defaults to `/graphql` and `/api/graphql`, or to every path on a deny rule.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from outgate.action import Action, ActionPart
from outgate.headline import Headline
from outgate.model.base import Effect
from outgate.model.http import GraphqlSpec
from outgate.policy.findings import FindingCollector
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers import ExampleRequest, FillPattern, GuardDocument, MatcherKind
from outgate.protocols.http.matchers.normalization import NamePatterns


class RootField(ActionPart, frozen=True, kw_only=True):
    operation: str
    field: str
    arguments: dict[str, Any]
    get_leaf_paths: Callable[[], list[str]] = list
    """Returns the dotted path of each selected leaf field. A field with an alias is written `alias:name`."""

    def get_headline(self, action: Action) -> Headline:
        return Headline(f"{self.operation} {self.field} on {action.destination.authority}", self.arguments)


def _validate_field_name(text: str) -> str:
    if not re.fullmatch(r"[\w*]+", text, re.ASCII):
        raise ValueError(f'"{text}" is not a root field; write its name alone, as in addComment or add*')
    return text


def _validate_field_path(text: str) -> str:
    if not re.fullmatch(r"(\w+(:\w+)?\.)*(\w+(:\w+)?|\*)", text, re.ASCII):
        raise ValueError(f'"{text}" is not a field\'s path; write one such as repository.name or repository.*')
    return text


class GraphqlMatcher:
    def __init__(self, spec: GraphqlSpec, effect: Effect, report: FindingCollector) -> None:
        # The parser's library is loaded only by a policy that has a graphql rule.
        from outgate.protocols.http.matchers.graphql_documents import read_root_fields

        self._read_root_fields = read_root_fields
        self._denies = denies = effect is Effect.DENY
        self._fields = {
            operation: NamePatterns(
                report.for_field(field).parse_items(getattr(spec, field), _validate_field_name), normalized=denies
            )
            for operation, field in (("query", "queries"), ("mutation", "mutations"), ("subscription", "subscriptions"))
        }
        self._leaf_paths = None
        if spec.fields is not None and denies:
            report.for_field("fields").add_error("a deny rule matches by root field only; remove fields")
        elif spec.fields is not None:
            self._leaf_paths = frozenset(report.for_field("fields").parse_items(spec.fields, _validate_field_path))
        self.permits = "mutations" if spec.mutations else None
        if not (spec.queries or spec.mutations or spec.subscriptions):
            report.add_error('this matches nothing; list queries, mutations or subscriptions, or "*" for all')

    def parse_parts(self, action: HttpAction, path: str) -> Sequence[ActionPart]:
        return action.parse_once(self._read_root_fields)

    def matches(self, part: ActionPart) -> bool:
        if not isinstance(part, RootField):
            return False
        if part.preliminary:
            return not self._denies
        return part.field in self._fields[part.operation] and self._find_unlisted_path(part) is None

    def describe_unlisted_field(self, part: ActionPart | None) -> str | None:
        """Return the mismatch of a part whose root field the rule permits."""
        if (
            isinstance(part, RootField)
            and part.field in self._fields[part.operation]
            and (path := self._find_unlisted_path(part))
        ):
            return f"does not list {path[:200]} in graphql.fields"
        return None

    def _find_unlisted_path(self, part: RootField) -> str | None:
        if self._leaf_paths is not None:
            for path in part.get_leaf_paths():
                parent, dot, leaf = path.rpartition(".")
                if path not in self._leaf_paths and (":" in leaf or f"{parent}{dot}*" not in self._leaf_paths):
                    return path
        return None


def _choose_selection(spec: GraphqlSpec, root_field: str) -> tuple[str, str]:
    """Return `root_field` with any alias that `spec.fields` requires, and a selection set that it permits."""
    paths = (path.replace("*", "id").split(".") for path in spec.fields or ())
    head, *names = next((path for path in paths if path[0].rpartition(":")[2] == root_field), [root_field, "id"])
    return head, "".join(f"{{ {name} " for name in names) + "}" * len(names)


def _generate_examples(
    spec: GraphqlSpec, arguments: dict[str, Any], fill_pattern: FillPattern
) -> Iterator[ExampleRequest]:
    variables = {"id": "1", **arguments}
    declarations = ", ".join(f"${name}: String" for name in variables)
    references = ", ".join(f"{name}: ${name}" for name in variables)
    for operation, fields in (("mutation", spec.mutations), ("query", spec.queries)):
        for field in fields:
            head, selection = _choose_selection(spec, fill_pattern(field))
            query = f"{operation} ({declarations}) {{ {head}({references}) {selection} }}"
            yield ExampleRequest("POST", "", json.dumps({"query": query, "variables": variables}).encode())


KIND = MatcherKind[GraphqlSpec](
    name="graphql",
    get_spec=lambda rule: rule.graphql,
    build=GraphqlMatcher,
    default_methods=frozenset({"GET", "POST"}),
    default_paths=("/graphql", "/graphql/", "/api/graphql"),
    cel_variables={"operation": "string", "field": "string", "arguments": "object"},
    guard_document=GuardDocument("arguments", "$.arguments", lambda field: field.arguments),
    streams=False,
    supports_upgrade=False,
    reads_query=True,
    checks_variants=False,
    has_tool_results=False,
    format_refusal=lambda action, refusal, problem: None,
    generate_examples=_generate_examples,
)
