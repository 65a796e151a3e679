"""Builders for events and record entries, and verification of an export by both verifiers."""

import io

import msgspec

from outgate import event_builders, events
from outgate.authoring.simulation import Simulation
from outgate.reasons import ActionRefusedError, Reason
from outgate.records.entries import RecordEntry
from outgate.records.export_format import TrustedKeys
from outgate.records.keys import parse_review_keys
from outgate.records.verifier import VerificationError, VerificationReport, Verifier
from outgate.state import Approval
from tests.support import spec_verifier


def simulate_entries(policy, actions, *, task=None, approving=False, id="s"):
    """Return the entries that a sidecar would record for `actions`. An event is recorded as is; an int is a delay."""
    session, entries = Simulation(policy, task), []
    session.admit_session()

    def append_entry(event, outcome=None):
        entries.append(
            RecordEntry(id, len(entries) + 1, session.now, msgspec.json.decode(msgspec.json.encode(event)), outcome)
        )

    append_entry(events.Opened("sample", "1", 1, session.now, task))
    for action in actions:
        if isinstance(action, int):
            session.advance_clock(action)
        elif isinstance(action, events.Event):
            session.apply_event(action)
            append_entry(action)
        elif (decision := session.evaluate_action(action)).effect == "deny":
            append_entry(event_builders.build_refused_event("", decision.to_error(), action))
        elif decision.effect == "approve" and not approving:
            append_entry(
                event_builders.build_refused_event(
                    "", ActionRefusedError(Reason.APPROVAL_PENDING, "", decision.rule and decision.rule.name), action
                )
            )
        else:
            approval = Approval("a", "d", 0) if decision.effect == "approve" else None
            outcome = {"status": 200, "sent": action.get_declared_bytes(), "received": 1, "time": session.now}
            append_entry(event_builders.build_intent_event(action, decision, 1, approval, None), outcome)
            session.commit_action(action, decision)
            session.apply_response(action, decision)
    return entries


def make_read_intent(path="/", rule="read", credential=None, host="api.example.test"):
    return events.Intent(f"GET https://{host}{path}", rule, "read", credential)


def verify_export(export: bytes, pem: bytes) -> VerificationReport | VerificationError:
    """Return the report or the error, and assert that `spec_verifier` agrees."""
    keys = parse_review_keys(pem)
    try:
        result = Verifier(io.BytesIO(export), TrustedKeys(keys)).verify()
    except VerificationError as error:
        result = error
    status = 1 if isinstance(result, VerificationError) else 2 if result.unclosed else 0
    assert spec_verifier.get_exit_status(export, [key.public_bytes_raw() for key in keys]) == status, result
    return result


async def export_and_verify(review, query="") -> VerificationReport | VerificationError:
    return verify_export(await review.fetch_export(query), await review.call_ok("GET", "/v1/audit-key"))
