"""Redaction of `sensitive` response content from records, which outlive cards and are copied to the decision log.

Reference: Records / Records of a sensitive session

A trace quotes up to 8 values of the action, each with 160 characters on either side from the response in which it first
appeared. In a `sensitive` session:

- Values and excerpts are recorded only from a response that preceded the label and is not sensitive. A guarded value
  from a later such response is recorded without its excerpt. Sources and warning signs stay.
- In an action that is refused or raises a signal, query values become `[redacted]`. So does each address or identifier
  from a sensitive response in its path, command or reason.
- Any other action's target and query are recorded as sent, so that a responder can see who was looked up.
- A shell's input is recorded, and its output is not.

A name or a sentence in a path or a command is not recognized, and stays.
"""

import re
from typing import Any

from msgspec.structs import replace

from outgate.containment import signals
from outgate.containment.compiler import SENSITIVE
from outgate.containment.decoding import decode_embedded_text, expand_escapes
from outgate.containment.response_history import ResponseHistory
from outgate.records.redaction import REDACTED
from outgate.trace import Trace, ValueProvenance

# The start of a target that names its destination: `GET https://host`, `ssh user@host` or `tcp://host`.
DESTINATION_PREFIX = re.compile(r"ssh \S++|(?:[A-Z-]++ )?[a-z]++://[^/\s]*+|")
_GIT_QUERIES = ("service=git-upload-pack", "service=git-receive-pack")
_WORD = re.compile(r"[\w.+@%-]{8,}+", re.ASCII)


def redact_trace(trace: Trace) -> Trace:
    """Remove each quotation that may come from a sensitive response. Sentences, sources and markers remain."""
    label_source = trace.labels.get(SENSITIVE)
    sensitive_since = label_source.time if label_source else None
    return replace(trace, values=tuple(_redact_provenance(provenance, sensitive_since) for provenance in trace.values))


def _redact_provenance(provenance: ValueProvenance, sensitive_since: float | None) -> ValueProvenance:
    """A later response may repeat sensitive data, as a model's does, and a value with no source may paraphrase it."""
    origin = provenance.origin
    if SENSITIVE not in provenance.labels:
        if sensitive_since is None or (origin and not origin.via and origin.time < sensitive_since):
            return provenance
        if origin and provenance.field:
            return replace(provenance, excerpt="")
    return replace(provenance, value=REDACTED, excerpt="")


def redact_sensitive_values(text: str, history: ResponseHistory) -> str:
    """Redact each word, after a leading destination, in which the `sensitiveValues` signal would find a value."""

    def is_sensitive(word: str) -> bool:
        unescaped = expand_escapes(word.encode(errors="replace"))
        return bool(signals.detect_sensitive_values(unescaped + b"\n" + decode_embedded_text(unescaped), history, ""))

    prefix = DESTINATION_PREFIX.match(text)
    assert prefix
    return prefix[0] + _WORD.sub(lambda word: REDACTED if is_sensitive(word[0]) else word[0], text[prefix.end() :])


def redact_facts(facts: dict[str, Any] | None, history: ResponseHistory) -> dict[str, Any] | None:
    """Redact the agent's text in `facts`, including every query value, since names and prose cannot be detected."""
    if not facts:
        return facts
    redacted = dict(facts)
    if "query" in facts and facts["query"] not in _GIT_QUERIES:
        pairs = (parameter.partition("=") for parameter in facts["query"].split("&"))
        query = "&".join(f"{name}={REDACTED}" if equals else REDACTED for name, equals, _ in pairs)
        redacted["query"] = redact_sensitive_values(query, history)
    for name in facts.keys() & {"mcp", "uses"}:
        redacted[name] = [[kind, redact_sensitive_values(subject, history)] for kind, subject in facts[name]]
    if "options" in facts:
        redacted["options"] = [redact_sensitive_values(option, history) for option in facts["options"]]
    if "updates" in facts:
        redacted["updates"] = [[redact_sensitive_values(ref, history), *ids] for ref, *ids in facts["updates"]]
    return redacted
