"""Reconstruction of an action from its record, with the set of data that the record omits."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

import msgspec

from outgate import events
from outgate.action import Action
from outgate.event_builders import MAX_TEXT_LENGTH
from outgate.git.push import Push, RefUpdate
from outgate.model.base import Effect
from outgate.protocols.base import INSPECTION_FACT
from outgate.protocols.registry import PROTOCOLS
from outgate.reasons import Reason
from outgate.records.redaction import REDACTED

# Refusal reasons that can be caused by a malformed request under any policy.
REQUEST_ERROR_REASONS = frozenset({Reason.AMBIGUOUS, Reason.CONDITION_FAILED, Reason.UNINSPECTABLE})
_DENIAL_REASONS = REQUEST_ERROR_REASONS | {
    *(Reason.NO_RULE, Reason.RULE_DENIES, Reason.FLOW_DENIES, Reason.BUDGET_SPENT, Reason.OUTSIDE_TASK),
    *(Reason.SESSION_EXPIRED, Reason.TASK_EXPIRED, Reason.TASK_INVALID),
}


class MissingData(StrEnum):
    """Data that a record omits. Each value is the message for a decision that depends on it."""

    BODY = "the body was not kept"
    ARGUMENTS = "the call's arguments were not kept"
    PARAMETERS = "the statement's parameters were not kept"
    HEADERS = "the headers were not kept"
    TOKEN = "the task's token was not kept"
    TARGET = "part of the target was redacted or truncated"
    QUERY = "a value in the query was redacted"
    PAYLOAD = "the data outside the call's arguments, and the call that a task belongs to, were not kept"
    NAME = "a ref, push option or tool's name was redacted"


class GitFacts(msgspec.Struct):
    """The facts of a git operation, over any protocol."""

    git: str = ""
    updates: list[tuple[str, str, str]] = []
    options: tuple[str, ...] = ()

    @property
    def push(self) -> Push:
        return Push(tuple(RefUpdate(*update) for update in self.updates), self.options)


@dataclass(frozen=True)
class RecordedAction:
    """If the record lists refs or tools, `action` has a synthetic body that requests the same ones."""

    action: Action
    missing_data: frozenset[MissingData]
    is_jsonrpc: bool


def get_recorded_effect(event: events.Intent | events.Refused) -> Effect | None:
    """Return the effect of the recorded decision, or None for a refusal that no rule caused, such as a lock."""
    if isinstance(event, events.Intent):
        return Effect.APPROVE if event.approval else Effect.ALLOW
    if event.reason.startswith("approval-"):
        return Effect.APPROVE
    return Effect.DENY if event.reason in _DENIAL_REASONS else None


def is_inspection(event: events.Intent | events.Refused) -> bool:
    """Whether the sidecar made the request itself, so that it needs no rule of its own."""
    return INSPECTION_FACT in (event.facts or ())


def reconstruct_action(event: events.Intent | events.Refused) -> RecordedAction | None:
    """Return the action of `event`, or None if no protocol of this version recognizes it."""
    facts = event.facts or {}
    missing_data = {MissingData.TARGET} if REDACTED in event.target or len(event.target) >= MAX_TEXT_LENGTH else set()
    if REDACTED in str([facts.get(name) for name in ("updates", "options", "mcp")]):
        missing_data.add(MissingData.NAME)
    # A target can resemble another protocol's, so a fact that is named after a protocol takes precedence.
    with suppress(ValueError):
        for name in PROTOCOLS.keys() & facts or PROTOCOLS:
            if action := PROTOCOLS[name].load_authoring().rebuild_action(event.target, facts, missing_data):
                return RecordedAction(action, frozenset(missing_data), facts.get("mcp") is not None)
    return None
