"""Restricts the recipients of a session that has read a record with an `owner`."""

from collections.abc import Sequence
from typing import Any, cast

from outgate.action import Action
from outgate.containment.compiler import SENSITIVE
from outgate.containment.value_kinds import get_evident_kind
from outgate.containment.vouched_values import get_vouched_entries, hash_value
from outgate.model.base import Class
from outgate.policy.decision import Decision
from outgate.state import State
from outgate.trace import GuardedValue


def record_statement_owners(state: State, action: Action, decision: Decision) -> None:
    """Record the owners of the rows that a committed SQL statement reads. An HTTP response names its own."""
    if action.protocol == "postgres" and decision.rule and not decision.preliminary:
        from outgate.containment.column_values import record_owners

        record_owners(cast(Any, decision.rule), cast(Any, action), decision.token_state or state)


def find_owner_violation(values: Sequence[GuardedValue], class_: Class, state: State) -> str | None:
    """Explain why the guarded `values` may carry a record to someone other than its owner, or return None.

    What the agent puts into a message cannot be known, so every record that it has read counts as sent.
    """
    recipients = [value for value in values if get_evident_kind(value.value)]
    if not recipients and class_ is Class.DISCLOSE:
        recipients = list(values)
    if not recipients or SENSITIVE not in state.labels or state.memory is None:
        return None
    origin = state.origins.get(SENSITIVE)
    if origin and (origin.via or origin.time < state.memory.sensitive_since):
        return "The session has sensitive data from a store or from before a restart, and its owner is unknown."
    owners = state.memory.vouched.get_owners(state.scope)
    if len(owners) > 1:
        return "The session has read the records of more than one owner, so any recipient could get another's."
    for recipient in recipients if owners else ():
        recipient_owners = [entry.owner for entry in get_vouched_entries(recipient.value, state)]
        if owners[0] not in (*recipient_owners, hash_value(state.scope, recipient.value)):
            return f"The value of {recipient.field} does not belong to the owner of the record that was read."
    return None
