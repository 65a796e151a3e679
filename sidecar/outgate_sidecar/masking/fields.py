"""Masks secrets in the text fields of cards and records.

Responses are masked before they enter the response history, but that is not enough: a secret may be registered after a
response was stored, and the agent may have obtained one elsewhere and quote it in an action.
"""

from functools import cache
from typing import Any

import msgspec

from outgate_sidecar.masking.registry import SecretRegistry

# Every field of a card, an event or a store write that can quote the agent or an upstream. Identifiers and rule names
# are left out, because a short secret could match one by chance.
_TEXT_FIELDS = (
    "target",
    "detail",
    "why",
    "details",
    "justification",
    "parts",
    "facts",
    "trace",
    "values",
    "task",
    "headline",
    "evidence",
)
_encode = msgspec.msgpack.Encoder().encode


@cache
def _list_text_fields(struct_type: type[msgspec.Struct]) -> list[str]:
    return [name for name in struct_type.__struct_fields__ if name in _TEXT_FIELDS]


def mask_text_fields[Value: msgspec.Struct](value: Value, masks: SecretRegistry) -> Value:
    """Return `value` with every secret in its text fields masked, at any depth."""
    fields = {name: field for name in _list_text_fields(type(value)) if (field := getattr(value, name))}
    try:
        # MessagePack stores strings unescaped, so one search clears the usual case.
        encoded = _encode(fields)
        if masks.mask(encoded) is encoded:
            return value
    except UnicodeEncodeError:
        pass
    return msgspec.structs.replace(value, **{name: _mask_value(field, masks) for name, field in fields.items()})


def _mask_value(value: Any, masks: SecretRegistry) -> Any:
    if type(value) is str:
        return masks.mask(value.encode(errors="backslashreplace")).decode(errors="replace")
    if isinstance(value, list):
        return [_mask_value(item, masks) for item in value]
    if isinstance(value, tuple):
        return tuple(_mask_value(item, masks) for item in value)
    if isinstance(value, dict):
        return {_mask_value(key, masks): _mask_value(item, masks) for key, item in value.items()}
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return msgspec.structs.replace(value, **{name: _mask_value(field, masks) for name, field in fields.items()})
    return value
