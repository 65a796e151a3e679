"""JSONPath (RFC 9535) for `guard`, `vouches` and `redact`. Imported only if a policy has one of them."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, cast

import jsonpath
from jsonpath.exceptions import JSONPathRecursionError
from jsonpath.segments import JSONPathChildSegment
from jsonpath.selectors import IndexSelector, NameSelector, SliceSelector, WildcardSelector

from outgate.containment.value_kinds import split_kind
from outgate.protocols.http.matchers.body import MAX_DEPTH


class _Environment(jsonpath.JSONPathEnvironment):
    max_recursion_depth = MAX_DEPTH + 1


_ENVIRONMENT = _Environment(strict=True)
_FIELD_NAME = re.compile(r"[$@]?[A-Za-z_][A-Za-z0-9_-]*")
_CONDITION_SUFFIX = re.compile(r" if ([\w-]{1,128}(?: as [A-Za-z][\w-]{0,62})?)\Z", re.ASCII)
_PARAMETER_NAME = re.compile(r"[A-Za-z_][\w-]*+(?:\[[\w-]*+\]|\.[A-Za-z_][\w-]*+)++")


class FieldPath:
    def __init__(self, text: str) -> None:
        """Raise `ValueError` if `text` is not a JSONPath that selects a field. It may end with `as KIND`."""
        text, self.kind = split_kind(text)
        try:
            self._path = cast(jsonpath.JSONPath, _ENVIRONMENT.compile(text))
        except jsonpath.JSONPathError as error:
            raise ValueError(f'"{text}" is not a JSONPath ({error.message}); write one such as $.to[*].email') from None
        if not self._path.segments:
            raise ValueError(f'"{text}" selects the root; name a field, as in $.email, or write $.*')
        self.text = text
        self.keys = [
            s.name for segment in self._path.segments for s in segment.selectors if isinstance(s, NameSelector)
        ]

    def find_matches(self, document: Any) -> list[jsonpath.JSONPathMatch]:
        """Raise `RecursionError` if `document` is nested deeper than `MAX_DEPTH`."""
        try:
            return list(self._path.finditer(document)) if isinstance(document, dict | list) else []
        except JSONPathRecursionError:
            raise RecursionError from None

    def remove_matches(self, document: Any) -> int:
        """Delete the matches in place, and return their number. Descending order keeps the other indexes valid."""
        matches = {match.parts: match for match in self.find_matches(document)}
        for match in sorted(
            matches.values(), key=lambda match: -last if isinstance(last := match.parts[-1], int) else 0
        ):
            assert match.parent is not None
            del cast(Any, match.parent.obj)[match.parts[-1]]
        return len(matches)

    def build_document(self, value: Any) -> Any:
        """Return the minimal document with `value` at this path. Filter selectors are not satisfied."""
        for segment in reversed(self._path.segments):
            selector = segment.selectors[0]
            value = {selector.name: value} if isinstance(selector, NameSelector) else [value]
        return value

    def find_guarded_values(self, document: Any) -> Iterator[str]:
        """Yield every value that a server might read from this field.

        Servers coerce between a string and a list, so a node whose type does not match its selector yields all of its
        leaves instead of bypassing the guard. Some servers accept a map from addresses to names, so a key that is not
        an identifier is yielded too.
        """
        if not isinstance(document, dict | list):
            return
        nodes = [
            jsonpath.JSONPathMatch(filter_context={}, obj=document, parent=None, parts=(), path="$", root=document)
        ]
        for segment in self._path.segments:
            if isinstance(segment, JSONPathChildSegment):
                mismatched_nodes = [
                    node
                    for node in nodes
                    if not all(_is_selector_applicable(selector, node.obj) for selector in segment.selectors)
                ]
                for node in (
                    mismatched_nodes if segment is not self._path.segments[0] or isinstance(document, list) else ()
                ):
                    yield from iterate_leaves(node.obj, keys=True)
                if any(isinstance(selector, WildcardSelector) for selector in segment.selectors):
                    yield from (key for node in nodes for key in _get_data_keys(node.obj))
            nodes = list(segment.resolve(nodes))
        for node in nodes:
            yield from iterate_leaves(node.obj, keys=True)


class VouchPath(FieldPath):
    """An entry of `vouches`. If it ends with `if FIELD as KIND`, `condition` is `(FIELD, KIND)`."""

    def __init__(self, text: str) -> None:
        suffix = _CONDITION_SUFFIX.search(text)
        super().__init__(text[: suffix.start()] if suffix else text)
        self.condition = split_kind(suffix[1]) if suffix else None


def _is_selector_applicable(selector: object, value: object) -> bool:
    if isinstance(selector, NameSelector):
        return isinstance(value, dict)
    if isinstance(selector, IndexSelector | SliceSelector):
        return isinstance(value, list)
    return isinstance(value, dict | list)


def _get_data_keys(value: Any) -> list[str]:
    return [key for key in value if not _FIELD_NAME.fullmatch(key)] if isinstance(value, dict) else []


def iterate_leaves(value: Any, *, keys: bool = False) -> Iterator[str]:
    """Yield each scalar in `value` as text, except null and "". With `keys`, also yield non-identifier keys."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            yield from _get_data_keys(item) if keys else ()
            pending += reversed(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, bool):
            yield str(item).lower()
        elif isinstance(item, float | Decimal):
            yield repr(float(item)).removesuffix(".0")
        elif item is not None and item != "":
            yield str(item)


def iterate_fields(document: Any) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield what `iterate_leaves` does with `keys`, each value with the last few keys that lead to it."""
    pending: list[tuple[tuple[str, ...], Any]] = [((), document)]
    while pending:
        keys, item = pending.pop()
        if isinstance(item, dict):
            yield from ((keys, key) for key in _get_data_keys(item) if not _PARAMETER_NAME.fullmatch(key))
            pending += (((*keys[-3:], key), value) for key, value in reversed(item.items()))
        elif isinstance(item, list):
            pending += ((keys, value) for value in reversed(item))
        else:
            yield from ((keys, text) for text in iterate_leaves(item))
