"""Bounds the length of the tasks and traces that a sidecar sends, and escapes their control characters."""

from collections.abc import Iterable, Mapping
from itertools import islice

from msgspec.structs import replace

from outgate.escaping import escape_control_characters
from outgate.task import MAX_COMBINED_SUMMARY_LENGTH, MAX_SUMMARY_LENGTH, CombinedTask, Task
from outgate.trace import LabelSource, Trace, ValueProvenance
from outgate_review.approvals.formatting import truncate_text

MAX_VALUES = 8
"""Limit: Traced values on a card, or stored for one write to a store. Further values are omitted."""
MAX_NAMES = 64
"""Limit: Labels, and signals, in a card's trace. Further ones are not shown."""
MAX_STEPS = 8
MAX_TEXT_LENGTH = 4000
"""Limit: Characters in each text of a card's trace. Longer text is truncated."""
MAX_SOURCE_LENGTH = 500


def sanitize_task(raw: Task) -> Task:
    """Truncate after escaping, which can exceed the limits that `Task` enforces when the row is decoded."""
    sanitized = sanitize_combined_task(raw)
    return Task(truncate_text(sanitized.summary, MAX_SUMMARY_LENGTH), sanitized.principal, sanitized.params)


def sanitize_combined_task(raw: CombinedTask) -> CombinedTask:
    return CombinedTask(
        summary=truncate_text(escape_control_characters(raw.summary, keep="\n"), MAX_COMBINED_SUMMARY_LENGTH),
        principal=truncate_text(escape_control_characters(raw.principal), 256),
        params={
            escape_control_characters(name): escape_control_characters(str(value)) for name, value in raw.params.items()
        },
    )


def sanitize_trace(raw: Trace) -> Trace:
    """Sanitize the trace, and sort its values with the most suspect first."""
    values = sorted(
        raw.values[:MAX_VALUES],
        key=lambda value: (value.vouched, not value.field, not value.markers, "untrusted" not in value.labels),
    )
    return Trace(
        labels=sanitize_labels(dict(islice(raw.labels.items(), MAX_NAMES))),
        values=tuple(map(sanitize_provenance, values)),
        flows=sanitize_names(raw.flows),
        signals=sanitize_names(raw.signals),
    )


def sanitize_provenance(raw: ValueProvenance) -> ValueProvenance:
    return replace(
        raw,
        value=sanitize_text(raw.value),
        sentence=sanitize_text(raw.sentence),
        field=sanitize_text(raw.field, MAX_SOURCE_LENGTH),
        origin=raw.origin and sanitize_label_source(raw.origin),
        labels=sanitize_names(raw.labels),
        excerpt=truncate_text(escape_control_characters(raw.excerpt[:MAX_TEXT_LENGTH], keep="\n"), MAX_TEXT_LENGTH),
        markers=sanitize_names(raw.markers),
    )


def sanitize_labels(raw: Mapping[str, LabelSource]) -> dict[str, LabelSource]:
    """Sanitize the names and sources. No label is dropped, since labels restrict a session."""
    return {escape_control_characters(label): sanitize_label_source(source) for label, source in raw.items()}


def sanitize_label_source(raw: LabelSource) -> LabelSource:
    return LabelSource(
        sanitize_text(raw.source, MAX_SOURCE_LENGTH),
        sanitize_text(raw.session, 64),
        min(max(raw.time, 0), 2**35),
        sanitize_names(raw.via[-MAX_STEPS:]),
    )


def sanitize_names(raw: Iterable[str]) -> tuple[str, ...]:
    return tuple(sanitize_text(name, MAX_SOURCE_LENGTH) for name in islice(raw, MAX_NAMES))


def sanitize_text(raw: str, limit: int = MAX_TEXT_LENGTH) -> str:
    return truncate_text(escape_control_characters(raw[: limit + 1]), limit)


def strip_quotations(raw: Trace) -> Trace:
    """Remove the text that the trace quotes from bodies, which is stored only until `bodyRetention` expires."""
    return replace(raw, values=tuple(replace(value, value="", excerpt="") for value in raw.values))
