"""Removes or sets one field of a JSON document or a URL-encoded form. Every other value keeps its bytes.

A field that is set comes first in the result. A server that parses the body in another format than its Content-Type
declares can then not read a secret as the end of a value that the agent began.
"""

import re
from collections.abc import Callable, Sequence
from urllib.parse import quote_plus, unquote_plus

import msgspec

from outgate.reasons import ActionRefusedError, Reason

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_OBJECT_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\{")
_FORM_PAIR = re.compile(r"([&;]?)([^&;=]*)[^&;]*")
_PUNCTUATION = re.compile(r"[^a-z0-9]+")


def normalize_parameter_name(name: str) -> str:
    """Map variants that some server treats as equal to one name: apiKey, api.key, api%5Fkey and api_key[]."""
    return _PUNCTUATION.sub("", re.sub(r"\[[^\[\]]*\]", "", unquote_plus(name)).casefold())


def remove_parameters(form: str, normalized_names: frozenset[str]) -> str:
    """Remove parameters from a query or form, and preserve every other byte. Both `&` and `;` are separators."""
    filtered_form = "".join(
        pair[0] for pair in _FORM_PAIR.finditer(form) if normalize_parameter_name(pair[2]) not in normalized_names
    )
    return form if len(filtered_form) == len(form) else filtered_form.lstrip("&;")


def set_form_field(form: bytes, keys: Sequence[str], value: str | None) -> bytes:
    """Set the field `keys`, which a form spells `a[b]`, or remove it if `value` is None."""

    def normalize_nested_name(name: str) -> list[str]:
        return [normalize_parameter_name(key) for key in re.findall(r"[^\[\]]+", unquote_plus(name))][: len(keys)]

    name = keys[0] + "".join(f"[{key}]" for key in keys[1:])
    normalized_name = normalize_nested_name(name)
    pairs = _FORM_PAIR.finditer(form.decode("latin-1"))
    remainder = "".join(pair[0] for pair in pairs if normalize_nested_name(pair[2]) != normalized_name).lstrip("&;")
    new_pair = "" if value is None else f"{quote_plus(name)}={quote_plus(value)}"
    return "&".join(filter(None, (new_pair, remainder))).encode("latin-1")


def is_json_object(document: bytes) -> bool:
    return _OBJECT_START.match(document) is not None


def set_json_field(document: bytes, keys: Sequence[str], value: object, *, create: bool = False) -> bytes:
    """Replace the member at `keys`, or remove it if `value` is None. Raise `ActionRefusedError` for invalid JSON.

    Without `create`, a document that lacks the member is returned unchanged. A name that differs only in case is the
    same member, as it is to Go's parser.
    """
    if not is_json_object(document):
        if create:
            raise ActionRefusedError(Reason.UNINSPECTABLE, f"The JSON body has no object to hold {keys[0]!r}.")
        return document
    try:
        members = _decode_members(document)
    except ValueError, RecursionError:
        raise ActionRefusedError(
            Reason.UNINSPECTABLE, "The credential belongs in this JSON, which is invalid."
        ) from None
    key, *nested_keys = keys
    previous_values = [members.pop(name) for name in list(members) if name.casefold() == key.casefold()]
    if not (previous_values or create):
        return document
    new_value: object = value
    if nested_keys:
        # Re-encode even if the nested member is absent: a repeated `key`, which decoding dropped, may contain it.
        child = bytes(previous_values[-1]) if previous_values else b"{}"
        new_value = msgspec.Raw(set_json_field(child, nested_keys, value, create=create))
    return msgspec.json.encode(members if new_value is None else {key: new_value} | members)


def filter_json_array(document: bytes, key: str, predicate: Callable[[object], bool]) -> bytes:
    """Remove the items of the top-level array `key` that fail `predicate`. Any other document is returned unchanged."""
    try:
        members = _decode_members(document)
        items = msgspec.json.decode(members.get(key, b"[]"), type=list[msgspec.Raw])
        retained_items = [item for item in items if predicate(msgspec.json.decode(item))]
    except ValueError, RecursionError:
        return document
    return document if len(retained_items) == len(items) else msgspec.json.encode({**members, key: retained_items})
