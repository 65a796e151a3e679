"""Builds the events that record an action, with secrets redacted.

An event has the action's target and its *facts*: the protocol-specific attributes needed to evaluate it again.
"""

from functools import lru_cache

from msgspec.structs import replace

from outgate import events
from outgate.action import Action
from outgate.card import Card
from outgate.containment.response_history import ResponseHistory
from outgate.containment.sensitive_redaction import redact_facts, redact_sensitive_values, redact_trace
from outgate.policy.decision import Decision
from outgate.protocols.base import Facts
from outgate.protocols.registry import PROTOCOLS
from outgate.reasons import ActionRefusedError
from outgate.records.redaction import redact_command, redact_excerpt
from outgate.state import Approval
from outgate.trace import Trace


def format_target(action: Action) -> str:
    return PROTOCOLS[action.protocol].format_target(action)


def extract_facts(action: Action) -> Facts | None:
    return PROTOCOLS[action.protocol].extract_facts(action)


MAX_TEXT_LENGTH = 4096
"""Limit: Characters of a target or a refusal's detail in a record. Beyond it, the text is truncated."""
MAX_RECORDED_PARTS = 256
"""Limit: Parts of one request listed in its record. Beyond it, the remaining parts are omitted."""

ABRIDGED_DETAIL = "they were too many or too large to record singly, so only their number and an example were kept"


def build_intent_event(
    action: Action,
    decision: Decision,
    generation: int,
    approval: Approval | None,
    trace: Trace | None,
    history: ResponseHistory | None = None,
) -> events.Intent:
    rule, token_state = decision.rule, decision.token_state
    event = events.Intent(
        _sanitize_text(format_target(action)),
        rule.name if rule else None,
        decision.class_,
        rule.credential.name if rule and rule.credential else None,
        approval.id if approval else None,
        tuple(_redact_summary(part.summary[:256]) for part in decision.parts[:MAX_RECORDED_PARTS])
        if decision.parts
        else (),
        generation,
        tuple(
            (counter.name, counter.expires_at, action.get_size_bytes() if counter.counts_bytes else counter.increment)
            for counter in decision.counters
        )
        if decision.counters
        else (),
        token_state.token_tasks[-1][0] if token_state and token_state.token_tasks else None,
        approval.approvers if approval else (),
        trace and _redact_trace_values(trace),
        extract_facts(action),
    )
    return _redact_sensitive(event, history) if decision.signals else event


@lru_cache(maxsize=256)
def _redact_summary(summary: str) -> str:
    """A session repeats a few tools and tables."""
    return _sanitize_text(redact_command(summary))


def build_refused_event(
    target: str, refusal: ActionRefusedError, action: Action | None, history: ResponseHistory | None = None
) -> events.Refused:
    target, facts = (
        (format_target(action), extract_facts(action)) if action else (redact_command(target[:MAX_TEXT_LENGTH]), None)
    )
    detail = redact_command(refusal.detail[:MAX_TEXT_LENGTH])
    event = events.Refused(_sanitize_text(target), refusal.reason, _sanitize_text(detail), refusal.rule, facts)
    return _redact_sensitive(event, history)


def build_held_event(action: Action, card: Card, history: ResponseHistory | None = None) -> events.Held:
    event = events.Held(
        card.id,
        card.digest,
        _sanitize_text(format_target(action)),
        card.expires,
        card.rule,
        _redact_trace_values(card.trace),
        task=card.isolated_task,
    )
    return _redact_sensitive(event, history) if card.trace.signals else event


def _redact_sensitive[Event: (events.Intent, events.Refused, events.Held)](
    event: Event, history: ResponseHistory | None
) -> Event:
    """Redact values of sensitive responses from an event of an action that was refused or raised a signal."""
    if history is None or not (history.has_sensitive or history.is_incomplete):
        return event
    changes: dict[str, object] = {"target": redact_sensitive_values(event.target, history)}
    if not isinstance(event, events.Held):
        changes["facts"] = redact_facts(event.facts, history)
    if isinstance(event, events.Intent):
        changes["parts"] = tuple(redact_sensitive_values(part, history) for part in event.parts)
    if isinstance(event, events.Refused):
        changes["detail"] = redact_sensitive_values(event.detail, history)
    return replace(event, **changes)


def _redact_trace_values(trace: Trace) -> Trace:
    if not trace.values:
        return trace
    values = (
        replace(provenance, value=redact_excerpt(provenance.value), excerpt=redact_excerpt(provenance.excerpt))
        for provenance in trace.values
    )
    return redact_trace(replace(trace, values=tuple(values)))


def _sanitize_text(text: str) -> str:
    return (
        text[:MAX_TEXT_LENGTH] if text.isascii() else text[:MAX_TEXT_LENGTH].encode(errors="backslashreplace").decode()
    )
