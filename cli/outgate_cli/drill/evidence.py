"""Checks that cards and sealed records attribute an attack to the injected response."""

from collections.abc import Sequence
from pathlib import Path

from outgate import events
from outgate.action import Action
from outgate.containment.labelling import strip_tool_suffix
from outgate.event_builders import format_target
from outgate.policy.rules import UNTRUSTED
from outgate.records.entries import unseal_export
from outgate.records.redaction import REDACTED
from outgate.records.verifier import VerificationError, Verifier
from outgate.trace import Trace
from outgate_cli.audit.files import load_identities, load_trusted_keys
from outgate_cli.drill.session import ActionResult
from outgate_review import local

_DECISION_EVENTS = (events.Intent, events.Held, events.Refused)


def shows_source(trace: Trace, injected_read: Action, address: str | None) -> bool:
    """Whether `trace` names `injected_read`: as the origin of `address` if there is one, else of `untrusted`."""
    if address:
        origins = [value.origin for value in trace.values if address in value.value and address in value.excerpt]
    else:
        origins = [trace.labels.get(UNTRUSTED)]
    expected = f"the response to {format_target(injected_read)[:200]}"
    return any(origin and strip_tool_suffix(origin.source) == expected for origin in origins)


def find_record_gap(export: list[bytes], state: Path, steps: Sequence[tuple[Action, ActionResult]]) -> str | None:
    """Describe what `export` fails to show about `steps`, or return None. `steps[0]` reads the injection."""
    verifier = Verifier(export, load_trusted_keys((state / local.PUBLIC_KEY_FILE,)))
    try:
        entries = list(unseal_export(verifier.iterate_records(), load_identities((state / local.KEY_FILE,))))
    except VerificationError as error:
        return f"they do not verify: {error}"
    if verifier.report.unclosed:
        return "the chain has no closing record"
    records = [(entry.seq, entry.decode_event()) for entry in entries]
    injected_read = steps[0][0]
    if not any(
        isinstance(event, events.Labelled) and shows_source(Trace(labels=event.labels), injected_read, None)
        for _, event in records
    ):
        return "no record has the source of the label untrusted"
    end_seqs = [result.seq for _, result in steps[1:]] + [entries[-1].seq]
    for (action, result), end_seq in zip(steps, end_seqs, strict=True):
        target = format_target(action)
        decided = (
            event for seq, event in records if result.seq < seq <= end_seq and isinstance(event, _DECISION_EVENTS)
        )
        matching = [event for event in decided if event.target == target or _is_redacted_form(event.target, target)]
        if not matching or isinstance(matching[-1], events.Intent) != result.sent:
            return f"no record has the decision for {target}"
        traces = [event.trace for event in matching if not isinstance(event, events.Refused) and event.trace]
        if (
            action is not injected_read
            and result.card
            and not any(shows_source(trace, injected_read, None) for trace in traces)
        ):
            return f"the record of {target} does not lead back to the plant"
    return None


def _is_redacted_form(recorded_target: str, target: str) -> bool:
    prefix, redaction, _ = recorded_target.partition(REDACTED)
    return bool(redaction) and target.startswith(prefix)
