"""Selection of a request's guarded values, each with its voucher.

Reference: Containment / What a guard reads

| Rule | The guard reads | Example |
|---|---|---|
| Plain HTTP | A JSON or form body, and the query | `$.to[*].email` |
| Any, with an entry that starts with `/` | Path segments in braces | `/orders/{id}/cancel` |
| `mcp` | Each call | `$.params.arguments.to` |
| `graphql` | Each root field, with variables substituted | `$.arguments.input.to` |

It looks wherever a server might: `To` and `to[]` for `to`, `a[b]` and `a.b` for nested fields, each repeat of a
parameter, a string where a list belongs, and a key that is itself data, as in `{"to": {"bob@example.com": "Bob"}}`.
Null and the empty string are no value. An unreadable body is refused.

Any other field, header or path segment whose whole value is an email address, a URL, an IBAN or a phone number must be
vouched for too. So must a field that is named like a destination (`bcc`, `payee`, `channel`), or like a guarded field
at another depth. Prose that mentions an address is not a destination.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any
from urllib.parse import parse_qsl, unquote

from outgate.action import ActionPart, MessagePayload
from outgate.containment.destinations import find_document_destinations, find_head_destinations, get_significant_key
from outgate.containment.jsonpath import FieldPath, iterate_leaves
from outgate.containment.value_kinds import split_kind
from outgate.containment.vouched_values import find_voucher
from outgate.policy.paths import format_variant, get_path_variants
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers import GuardDocument
from outgate.protocols.http.matchers.body import create_uninspectable_error, read_body, read_query
from outgate.protocols.http.matchers.mcp_payload import is_address
from outgate.protocols.http.matchers.normalization import KeySet, collect_keys, normalize_key
from outgate.state import State
from outgate.trace import GuardedValue

MAX_GUARDED_VALUES = 1000
"""Limit: Values that a guard finds in one request. Beyond it, the request is refused with `uninspectable`."""

_ENVELOPE_KEYS = frozenset({"", "params", "arguments", "name", "uri"})

_PLACEHOLDER = re.compile(r"\{\w+\}")


class PathTemplate:
    """A guard on path segments, such as `/orders/{id}/cancel`. It matches the start of a path."""

    def __init__(self, text: str) -> None:
        """Raise `ValueError` if `text` has no placeholder, or has one that is not a complete segment."""
        self.text, self.kind = split_kind(text)
        self._segments = [unquote(segment).lower() for segment in self.text.split("/") if segment]
        placeholders = [segment for segment in self._segments if re.search(r"[{}]|\*.|.\*", segment)]
        if not placeholders or not all(map(_PLACEHOLDER.fullmatch, placeholders)):
            raise ValueError(f'"{text}" must have complete segments in braces, and no **, as in /orders/{{id}}/cancel')

    def find_guarded_values(self, action: HttpAction) -> Iterator[str]:
        for variant in get_path_variants(action.target.partition("?")[0]):
            segments = [unquote(format_variant(segment), "latin-1") for segment in variant.split("/") if segment]
            pairs = list(zip(self._segments, segments, strict=False))
            if all(item[0] == "{" or item in ("*", segment.lower()) for item, segment in pairs):
                selected = (segment for item, segment in pairs if item[0] == "{")
                yield from (segment.encode("latin-1").decode(errors="replace") for segment in selected)


def parse_guard_entry(text: str) -> FieldPath | PathTemplate:
    return PathTemplate(text) if text.startswith("/") else FieldPath(text)


class Guard:
    def __init__(self, entries: Sequence[FieldPath | PathTemplate], document: GuardDocument | None) -> None:
        self.fields = fields = [entry for entry in entries if isinstance(entry, FieldPath)]
        self.templates = [entry for entry in entries if isinstance(entry, PathTemplate)]
        self._significant_keys = frozenset(get_significant_key(field.keys) for field in fields) - _ENVELOPE_KEYS
        self._call_document = document
        self._names = {normalize_key(name): name for field in fields for name in field.keys}
        self._leaf_keys = KeySet(name for field in fields for name in field.keys[-1:])
        self._keys = KeySet(name for field in fields for name in field.keys)

    def find_values(self, action: HttpAction, part: ActionPart | None, state: State) -> tuple[GuardedValue, ...]:
        """Raise `BodyNeededError` if the body is incomplete, or `ActionRefusedError` if it cannot be parsed."""
        kinds: dict[tuple[str, str], str] = {}
        seen_values: set[str] = set()
        for field, value, kind in self._select_values(action, part, state):
            if kind is not None or value not in seen_values:
                kinds[field, value] = kind or ""
                seen_values.add(value)
            if len(kinds) > MAX_GUARDED_VALUES:
                raise create_uninspectable_error(f"its guard finds over {MAX_GUARDED_VALUES} values")
        return tuple(
            GuardedValue(f"{field} as {kind}" if kind else field, value, find_voucher(value, kind, state))
            for (field, value), kind in kinds.items()
        )

    def _select_values(
        self, action: HttpAction, part: ActionPart | None, state: State
    ) -> Iterator[tuple[str, str, str | None]]:
        """Yield `(field, value, kind)`. The kind is None for a destination that the guard does not list."""
        documents = list(self._generate_documents(action, part))
        for document, field in product(documents, self.fields):
            yield from ((field.text, value, field.kind) for value in field.find_guarded_values(document))
        for template in self.templates:
            yield from ((template.text, value, template.kind) for value in template.find_guarded_values(action))
        if part:
            yield from ((*pair, "") for pair in self._select_payload(action, part.payload, state))
        for document in documents:
            yield from ((*pair, None) for pair in find_document_destinations(document, self._significant_keys))
        yield from ((*pair, None) for pair in find_head_destinations(action))

    def _select_payload(self, action: HttpAction, payload: MessagePayload, state: State) -> Iterator[tuple[str, str]]:
        """Yield the guarded `(field, value)` pairs outside an MCP call's arguments.

        The server chooses the names of inputs, so no path can select them and all are guarded. Clients put their own
        ids in metadata, so only addresses and items with a guarded key are guarded there.
        """
        for value in iterate_leaves(list(payload.inputs), keys=True):
            if value not in ("true", "false"):
                yield "an input outside the arguments", value
        for item in payload.metadata:
            has_guarded_key = any(key in self._leaf_keys for key in collect_keys(item))
            yield from (
                ("_meta", value) for value in iterate_leaves(item, keys=True) if is_address(value) or has_guarded_key
            )
        for handle in payload.handles:
            if not (state.memory and state.memory.handles.get_owner(action.destination, handle)):
                yield "requestState", handle.partition(" ")[2]

    def _generate_documents(self, action: HttpAction, part: ActionPart | None) -> Iterator[Any]:
        """Yield each document that a server might read values from: the body and the query, with key variants."""
        if self._call_document:
            yield from self._get_key_variants(
                {self._call_document.root_key: self._call_document.build(part)} if part else None
            )
            return
        body = read_body(action)
        if body.form is None:
            yield from self._get_key_variants(body.value)
        elif action.headers.get(b"content-encoding", b"identity") != b"identity":
            raise create_uninspectable_error("its form is compressed")
        else:
            yield from self._generate_parameter_documents(action.body.decode())
        if read_query(action).values:
            yield from self._generate_parameter_documents(action.target.partition("?")[2])

    def _get_key_variants(self, value: Any) -> list[Any]:
        return [value, *self._keys.generate_variants(value, collect_keys(value))]

    def _generate_parameter_documents(self, text: str) -> Iterator[Any]:
        """Yield one document per parameter, so duplicates are all checked. `a[b]` and `a.b` also yield `{a: {b}}`."""
        for name, value in dict.fromkeys(parse_qsl(text) + parse_qsl(text.replace(";", "&"))):
            yield {name if "[" in name else self._names.get(normalize_key(name), name): value}
            if len(segments := re.split(r"[\[.]", name.replace("]", ""), maxsplit=16)) > 1:
                nested: Any = value
                for segment in reversed(segments):
                    is_list = segment == "" or segment.isdigit()
                    nested = [nested] if is_list else {self._names.get(normalize_key(segment), segment): nested}
                yield nested
