"""Formatting of an entry for the terminal and the review page. Control characters are escaped in all output."""

from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from outgate.escaping import escape_control_characters
from outgate.records.entries import DAMAGED, SEALED, STARTED, RecordEntry
from outgate.records.search import get_displayed_kind

_HEADLINES = {
    STARTED: "{pod} under the policy {policy}",
    SEALED: "{records} records that only an auditor's key opens",
    DAMAGED: "These records are not as the sidecar signed them. Run `outgate audit export`, then `verify`.",
    "opened": "Sidecar {sidecar} started",
    "loaded": "Generation {generation} of the policy took effect",
    "answered": "Approval {approval} is {status}",
    "outcome": "Record {intent} ended",
    "transcribed": "{text}",
    "labelled": "The session became {labels}",
    "closed": "The sidecar stopped",
}
# Fields that are shown under `details`, and omitted from the summary line.
_DETAIL_FIELDS = frozenset(
    {"digest", "since", "expires", "time", "uid", "revision", "version", "locked", "revoked", "body_sha256"}
)


class EntryRow(NamedTuple):
    moment: str
    word: str
    headline: str
    facts: list[tuple[str, str]]
    details: list[tuple[str, str]]


def format_entry(entry: RecordEntry) -> EntryRow:
    fields = {name: value for name, value in entry.event.items() if name != "event"}
    template = _HEADLINES.get(entry.kind, "{target}")
    if isinstance(labels := fields.get("labels"), dict):
        fields |= {"labels": list(labels), "origins": labels}
    headline_fields = {name: _format_value(fields.pop(name)) for name in list(fields) if f"{{{name}}}" in template}
    headline = template.format(**headline_fields) if len(headline_fields) == template.count("{") else ""
    if entry.kind == "refused" and "since" in fields:
        noun = "refusals such as" if fields.pop("abridged", False) else "times:"
        headline = f"{_format_value(fields.pop('count', 1))} {noun} {headline}"
    fields = fields | (entry.outcome or {}) | ({} if headline else headline_fields)
    facts: list[tuple[str, str]] = []
    details: list[tuple[str, str]] = []
    for name, value in fields.items():
        if value not in (None, "", [], {}):
            is_detail = name in _DETAIL_FIELDS or _is_nested(value)
            (details if is_detail else facts).append((escape_control_characters(name), _format_value(value)))
    timestamp = f"{datetime.fromtimestamp(entry.time, UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3]
    return EntryRow(timestamp, escape_control_characters(get_displayed_kind(entry)), headline, facts, details)


def _is_nested(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict | list) for item in value))


def _format_value(value: object) -> str:
    if isinstance(value, list) and not _is_nested(value):
        return ", ".join(map(_format_value, value))
    return escape_control_characters(value if isinstance(value, str) else msgspec.json.encode(value).decode())
