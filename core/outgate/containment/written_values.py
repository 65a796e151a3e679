"""What a session has written. Such a value must not come back vouched, or an agent could add a contact and look it up.

Values are compared by their letters and digits, since a server may change case, spacing and punctuation. If a write
cannot be read in full, its host is recorded in place of its values, and vouches for nothing afterwards.
"""

import re
from collections.abc import Iterator
from unicodedata import normalize

from outgate.action import Action
from outgate.containment.decoding import decode_embedded_text, expand_escapes
from outgate.containment.echo_filter import MAX_REQUEST_BYTES, decode_unicode_escapes
from outgate.containment.vouched_values import Role, VouchEntry, VouchTable, hash_value
from outgate.model.base import Class
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.protocols.registry import PROTOCOLS
from outgate.state import State

# From the widest unit to the narrowest: a quoted string or a parameter, a word with its punctuation, an address.
_UNITS = tuple(map(re.compile, (r"""[^"\n]++""", r"""[^"'\n=&,;<>]++""", r"""[^\s"'<>(),;\\]++""", r"[\w.+@-]++")))
_NOT_ALPHANUMERIC = re.compile(r"[\W_]++")
_DECIMAL = re.compile(r"\W*+(\d++)\.(\d{1,32}?)0*+\W*+")


def record_write(
    policy: Policy, state: State, action: Action, decision: Decision, *, in_job: bool = False
) -> list[VouchEntry]:
    """Record the values of a committed action above class `read`, and return their entries."""
    if decision.class_ is Class.READ or not policy.containment.tracks_writes or state.memory is None:
        return []
    scope, table = (decision.token_state or state).scope, state.memory.vouched
    body = PROTOCOLS[action.protocol].get_body(action)
    data = body.data[:MAX_REQUEST_BYTES] if body else b""
    # A value that was already vouched for gains nothing by being read back.
    keys = set(_generate_keys(action.get_outbound_text() + b"\n" + data)) - {
        _normalize_value(guarded.value) for guarded in decision.guarded_values if guarded.voucher
    }
    is_readable = body and body.complete and not body.encoded and data == body.data and b"\0" not in data
    if len(keys) > table.get_written_capacity(scope, is_shared=in_job or bool(scope)):
        keys, is_readable = set(), False
    keys = keys if is_readable else {*keys, _format_host_key(action)}
    entries = [VouchEntry(Role.WRITTEN, hash_value(scope, key), scope=scope) for key in keys]
    for entry in entries:
        table.record_entry(entry)
    return entries


def is_written(state: State, value: str) -> bool:
    """Whether the session wrote `value`, or both halves of an address, which a server may join."""
    table: VouchTable = state.memory.vouched
    return any(
        all(hash_value(state.scope, _normalize_value(part)) in table.written for part in parts)
        for parts in ([value], value.split("@", 1))
    )


def has_unread_write(state: State, action: Action) -> bool:
    """Whether the session sent the host of `action` data that `record_write` could not read."""
    return hash_value(state.scope, _format_host_key(action)) in state.memory.vouched.written


def _format_host_key(action: Action) -> str:
    return f"host {action.destination.host}"


def _generate_keys(data: bytes) -> Iterator[str]:
    expanded = expand_escapes(decode_unicode_escapes(data))
    text = (expanded + b"\n" + decode_embedded_text(expanded)).decode(errors="replace")
    return map(_normalize_value, {match for unit in _UNITS for match in unit.findall(text)})


def _normalize_value(value: str) -> str:
    if number := _DECIMAL.fullmatch(value):
        value = number[1] + number[2].rstrip("0")
    return _NOT_ALPHANUMERIC.sub("", normalize("NFKC", value).casefold())
