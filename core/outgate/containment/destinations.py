"""The fields of a call that name a destination. A guard covers them whether or not it lists them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from outgate.containment.jsonpath import iterate_fields
from outgate.containment.value_kinds import extract_destinations, get_evident_kind
from outgate.protocols.http.action import AUTHENTICATION_HEADERS, HttpAction
from outgate.protocols.http.matchers.normalization import normalize_key

# A user name, a channel or an account number has no form of its own, so its key identifies it.
_DESTINATION_KEY = re.compile(
    r"(?:to|cc|bcc|replyto|forwardto|sendto|iban|(?:to|cc|bcc)?recipient|payee|beneficiary|channel|phone"
    r"|(?:to|destination|target|bank)?account|destination)(?:id|number|name|address)?(?:s|es)?"
)
# These say nothing about a value, so the enclosing key is used: `to.id` is a `to`.
_GENERIC_KEYS = frozenset({"", "id", "ids", "value", "values", "address", "email", "emailaddress", "number"})
# `to` also ends a range.
_NOT_A_DESTINATION = re.compile(r"true|false|\d{4}-\d\d-\d\d(?:[T ][\d:.+Z-]{5,24})?|\d\d?:\d\d")
_CONTEXT_HEADERS = frozenset({b"referer", b"http-referer", b"origin", b"user-agent"})
_UNSAFE_CHARACTERS = re.compile(r"[^\w.-]", re.ASCII)


def get_significant_key(keys: tuple[str, ...] | list[str]) -> str:
    """Return the last of `keys` that is not generic, normalized."""
    return next((key for key in map(normalize_key, reversed(keys)) if key not in _GENERIC_KEYS), "")


def find_document_destinations(document: Any, guarded_keys: frozenset[str]) -> Iterator[tuple[str, str]]:
    """Yield `(description, value)`. A key in `guarded_keys` counts at any depth, since a server may read it there."""
    for keys, value in iterate_fields(document):
        destinations = extract_destinations(value)
        key = get_significant_key(keys)
        if not destinations and value.startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                yield from find_document_destinations({key: json.loads(value)}, guarded_keys)
                continue
        is_named = key in guarded_keys or _DESTINATION_KEY.fullmatch(key)
        if not destinations and is_named and not _NOT_A_DESTINATION.fullmatch(value):
            destinations = [value]
        yield from ((_describe_location("the field", ".".join(keys)), item) for item in destinations)


def find_head_destinations(action: HttpAction) -> Iterator[tuple[str, str]]:
    for segment in map(unquote, action.target.partition("?")[0].split("/")):
        if get_evident_kind(segment):
            yield "a path segment", segment
    for name in sorted(action.headers.keys() - _CONTEXT_HEADERS - AUTHENTICATION_HEADERS):
        for item in extract_destinations(action.headers[name].decode(errors="replace")):
            yield _describe_location("the header", name.decode("latin-1")), item


def _describe_location(noun: str, name: str) -> str:
    """The agent chose `name`, and the description appears in sentences for approvers."""
    return f'{noun} "{_UNSAFE_CHARACTERS.sub("?", name[-64:])}"'
