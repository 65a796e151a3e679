"""Guards and vouching for SQL, where a column takes the role of a JSON field."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from outgate.action import ActionPart
from outgate.containment.echo_filter import MAX_REQUEST_BYTES, EchoFilter
from outgate.containment.guards import MAX_GUARDED_VALUES, Guard
from outgate.containment.response_history import ResponseSource
from outgate.containment.steering import is_steering_vouched
from outgate.containment.value_kinds import split_kind
from outgate.containment.vouched_values import UNKNOWN_OWNER, Role, VouchEntry, find_voucher, hash_value
from outgate.containment.written_values import has_unread_write, is_written
from outgate.protocols.postgres.action import PostgresAction
from outgate.protocols.postgres.columns import (
    find_column_values,
    find_owner_values,
    find_result_indexes,
    find_result_names,
    find_steering_values,
)
from outgate.protocols.postgres.rule import CompiledPostgresRule
from outgate.protocols.postgres.values import Value
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State
from outgate.trace import GuardedValue


class ColumnGuard(Guard):
    def __init__(self, rule: CompiledPostgresRule) -> None:
        super().__init__((), None)
        self._kinds = dict(zip(rule.guarded_columns, (split_kind(text)[1] for text in rule.spec.guard), strict=False))

    def find_values(self, action: Any, part: ActionPart | None, state: State) -> tuple[GuardedValue, ...]:
        values = [
            GuardedValue(f"$.{column}", "(not a constant)", None)
            if value is None
            else GuardedValue(f"$.{column}", value, find_voucher(value, kind, state))
            for column, kind in self._kinds.items()
            for value in dict.fromkeys(find_column_values(action, column))
        ]
        if len(values) > MAX_GUARDED_VALUES:
            raise ActionRefusedError(Reason.UNINSPECTABLE, f"The guard finds over {MAX_GUARDED_VALUES} values.")
        return tuple(values)


def _hash_owners(rule: CompiledPostgresRule, action: PostgresAction, state: State) -> set[bytes]:
    values = find_owner_values(action, rule.owner_columns) if rule.owner_columns else ()
    return {UNKNOWN_OWNER if value is None else hash_value(state.scope, value) for value in values}


def record_owners(rule: CompiledPostgresRule, action: PostgresAction, state: State) -> None:
    """Record whose rows `action` can return. Its text decides that, since rows reach the agent as they arrive."""
    for owner in _hash_owners(rule, action, state):
        state.memory.vouched.record_entry(VouchEntry(Role.OWNER, owner, scope=state.scope))


def vouch_for_json_rows(
    rule: CompiledPostgresRule, action: PostgresAction, state: State, source: ResponseSource, body: bytes
) -> None:
    """Like `vouch_for_rows`, for a simulated result: a JSON list of rows, each keyed by the names of its fields."""
    try:
        rows = msgspec.json.decode(body, type=list[dict[str, Any]])
    except ValueError:
        raise ActionRefusedError(Reason.MALFORMED, "Write its body as a list of rows, such as [{id: 7}].") from None
    names = find_result_names(action) or list(dict.fromkeys(name for row in rows for name in row))
    values = ([Value(None if row.get(name) is None else str(row[name]).encode()) for name in names] for row in rows)
    vouch_for_rows(rule, action, state, source, names, values)


def vouch_for_rows(
    rule: CompiledPostgresRule,
    action: PostgresAction,
    state: State,
    source: ResponseSource,
    field_names: Sequence[str],
    rows: Iterable[Sequence[Value]],
) -> None:
    """Vouch for the values of the rule's columns in `rows`, if only vouched values selected those rows."""
    request_text = action.get_outbound_text()
    if source.has_unreviewed_writes or len(request_text) > MAX_REQUEST_BYTES or has_unread_write(state, action):
        return
    if not rule.spec.vouches_always and not all(
        value is not None and is_steering_vouched(name, value, state) for name, value in find_steering_values(action)
    ):
        return
    owners = _hash_owners(rule, action, state)
    owner = next(iter(owners)) if len(owners) == 1 and UNKNOWN_OWNER not in owners else b""
    echo_filter, all_rows = EchoFilter(request_text, b""), list(rows)
    for column, text in zip(rule.vouching_columns, rule.spec.vouches, strict=True):
        indexes = find_result_indexes(action, [column], field_names)
        values = filter(None, (row[index].decode_text() for row in all_rows for index in indexes))
        unwritten = [value for value in echo_filter.drop_echoes(values) if not is_written(state, value)]
        state.memory.add_vouched_values(state.scope, unwritten, source.target, split_kind(text)[1], owner)
