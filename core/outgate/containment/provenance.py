"""Provenance of an action's values: the response in which each first occurred."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from outgate.containment import signals
from outgate.containment.decoding import decode_embedded_text, expand_escapes, generate_encodings
from outgate.containment.response_history import MAX_VALUE_BYTES, Occurrence, find_identifiers
from outgate.containment.token_match import is_in_task
from outgate.policy.decision import Decision
from outgate.state import State
from outgate.trace import GuardedValue, LabelSource, Trace, ValueProvenance
from outgate.wire.shared_state import StoreWrite

MAX_TRACED_VALUES = 8
"""Limit: Values in a trace, of 256 characters each. Beyond it, values are omitted, vouched ones first."""
MAX_CANDIDATES = 24
MAX_TRACED_TEXT_BYTES = 16384
EXCERPT_CHARACTERS = 160
# The encoding of a shorter value would match unrelated text.
_MIN_ENCODED_VALUE_BYTES = 10

_URL = re.compile(rb"https?://[^\s\"'<>\\)\]]++")
_PHRASE = re.compile(rb'[:\[,] ?"([^"\\]{16,120}+)')


def build_trace(
    state: State,
    decision: Decision,
    outbound_text: bytes,
    session: str,
    store_writes: Mapping[str, Sequence[StoreWrite]],
    *,
    thorough: bool,
    mask: Callable[[bytes], bytes] = bytes,
) -> Trace:
    """Trace the guarded values, unvouched first, and then identifiers from `outbound_text`.

    `mask` replaces secrets, preserving length. It runs before an excerpt is truncated, which could split a secret.
    """
    guarded = sorted(decision.guarded_values, key=lambda value: value.voucher is not None)[:MAX_TRACED_VALUES]
    values = [_trace_value(state, guarded_value, session, store_writes, thorough, mask) for guarded_value in guarded]
    if state.memory is not None and state.labels:
        for candidate in _extract_candidates(outbound_text)[: MAX_CANDIDATES if thorough else MAX_CANDIDATES // 6]:
            if len(values) < MAX_TRACED_VALUES and not any(candidate in traced.value for traced in values):
                provenance = _trace_value(
                    state, GuardedValue("", candidate, None), session, store_writes, thorough, mask
                )
                if provenance.origin is not None and not is_in_task(candidate, state.task):
                    values.append(provenance)
    labels = {label: state.origins.get(label, LabelSource("an unknown source")) for label in sorted(state.labels)}
    return Trace(labels=labels, values=tuple(values), flows=decision.flows, signals=decision.signals)


def _extract_candidates(outbound_text: bytes) -> list[str]:
    text = expand_escapes(outbound_text[:MAX_TRACED_TEXT_BYTES])
    tokens = sorted(islice(find_identifiers(text), 256), key=lambda token: b"@" not in token)
    candidates = dict.fromkeys([*_URL.findall(text)[:4], *tokens[: MAX_CANDIDATES // 2], *_PHRASE.findall(text)])
    return [token[:MAX_VALUE_BYTES].decode(errors="ignore") for token in islice(candidates, MAX_CANDIDATES)]


def _trace_value(
    state: State,
    guarded_value: GuardedValue,
    session: str,
    store_writes: Mapping[str, Sequence[StoreWrite]],
    thorough: bool,
    mask: Callable[[bytes], bytes],
) -> ValueProvenance:
    value = guarded_value.value[:MAX_VALUE_BYTES].encode(errors="backslashreplace").decode()
    provenance = ValueProvenance(
        value=value, sentence="", field=guarded_value.field, vouched=guarded_value.voucher is not None
    )
    subject = f"The value of {guarded_value.field}" if guarded_value.field else "This value"
    if guarded_value.voucher is not None:
        return replace(provenance, sentence=f"{subject} is in {guarded_value.voucher}.")
    sentence_start = f"{subject} is in neither the task nor a vouched field. It" if guarded_value.field else subject
    literal_occurrence = _find_occurrence(state, value)
    occurrence = literal_occurrence or (_find_encoded_occurrence(state, value.encode()) if thorough else None)
    if occurrence is None:
        has_evicted = state.memory is None or state.memory.has_evicted
        return replace(
            provenance, sentence=f"{sentence_start} is in no response that is {'still ' * has_evicted}remembered."
        )

    source = occurrence.source
    labels = tuple(sorted(source.labels))
    sentence = f"{sentence_start} first appeared in the response to {source.target}"
    sentence += f", which is {' and '.join(labels)}." if labels else "."
    origin = LabelSource(f"the response to {source.target}", session, source.time)
    text = mask(occurrence.before + value.encode() + occurrence.after)
    start, end = len(occurrence.before), len(text) - len(occurrence.after)
    before, match, after = (part.decode(errors="replace") for part in (text[:start], text[start:end], text[end:]))
    excerpt = before[-EXCERPT_CHARACTERS:] + match + after[:EXCERPT_CHARACTERS]
    if source.store and (
        first_source := _find_source_before_store(value, source.store, store_writes.get(source.store, ()))
    ):
        origin = first_source
        sentence += f" Its first source is {first_source}."
    markers = signals.detect_injection_markers(occurrence.before + value.encode() + occurrence.after)
    markers += () if literal_occurrence else ("encoded text",)
    return replace(provenance, sentence=sentence, origin=origin, labels=labels, excerpt=excerpt, markers=markers)


def _find_occurrence(state: State, value: str) -> Occurrence | None:
    if state.memory is None:
        return None
    escaped = json.dumps(value)[1:-1]
    variants = dict.fromkeys([value, escaped, escaped.replace("/", "\\/")])
    return next(filter(None, (state.memory.find_first_occurrence(variant.encode()) for variant in variants)), None)


def _find_encoded_occurrence(state: State, value: bytes) -> Occurrence | None:
    """Find `value` in URL, hex or base64 encoding, and return it with its context decoded."""
    for encoded in generate_encodings(value) if state.memory and len(value) >= _MIN_ENCODED_VALUE_BYTES else ():
        if encoded != value and (occurrence := state.memory.find_first_occurrence(encoded)):
            text = expand_escapes(occurrence.before + encoded + occurrence.after)
            before, match, after = (text + b"\n" + decode_embedded_text(text)).partition(value)
            if match:
                return Occurrence(occurrence.source, before, after)
    return None


def _find_source_before_store(value: str, store: str, store_writes: Sequence[StoreWrite]) -> LabelSource | None:
    """Return the writer's source for `value`, or else the source of the first writer's labels."""
    for store_write in store_writes:
        for provenance in store_write.values:
            if provenance.origin is not None and (value in provenance.value or provenance.value in value):
                return append_store_hop(provenance.origin, store, store_write)
    return next(
        (
            append_store_hop(origin, store, store_write)
            for store_write in store_writes
            for origin in store_write.labels.values()
        ),
        None,
    )


def append_store_hop(origin: LabelSource, store: str, store_write: StoreWrite) -> LabelSource:
    hop = f'store "{store}", written by {store_write.target}'
    return replace(origin, session=origin.session or store_write.session, via=(*origin.via[-7:], hop))
