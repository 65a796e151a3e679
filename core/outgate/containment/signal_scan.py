"""Application of signals to what an action sends: its target, headers and body, in every class.

A body is read before the decision if it is published, or declares a size that can be scanned. Any other may be a stream
that waits for the response, so `UploadScanner` reads it as it is forwarded, and stops it before a secret is complete.

Reference: Containment / What signals scan

Targets, header names and values, SSH commands and their variables, and bodies are scanned. A model call's body is not,
since it quotes all that the agent has read. The agent's own authentication headers are scanned only for sensitive
values, on a rule with no credential. A GET with a body over 64 KiB is held. Below class `disclose`, a body that is over
1 MiB or has no declared size is scanned as it streams: it is aborted before the secret, and its retry is held.

A sensitive value is an address, or a token of 8 characters or more with a digit, from a `sensitive` response. In base64
or hex it is held on any `disclose` or `destructive` rule, even one that accepts the label.
"""

import re
import zlib
from contextlib import suppress
from itertools import islice

from outgate.action import Action, BodyNeededError
from outgate.containment import signals
from outgate.containment.compiler import SENSITIVE
from outgate.containment.decoding import decode_embedded_text, expand_escapes
from outgate.containment.response_history import ResponseHistory
from outgate.containment.vouched_values import hash_value
from outgate.git.push_checks import check_push
from outgate.model.base import Class
from outgate.model.rule import GitSpec
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.policy.rules import UNTRUSTED
from outgate.protocols.http.action import HttpAction
from outgate.protocols.registry import PROTOCOLS
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State
from outgate.token_formats import ANY_TOKEN_PREFIX

MAX_SCANNED_BYTES = 2**20
"""Limit: Uncompressed request body that signals scan before the decision. Beyond it, a `disclose` or `destructive`
action is held if the session has a label, and any other is scanned for secrets as it is sent.
"""
MAX_GET_BODY_BYTES = 65536
"""Limit: The body of a GET or HEAD request. Beyond it, the request is held."""
# Header names, identifiers and the agent's own authentication are scanned like any other text above this size.
_USUAL_METADATA_BYTES = 4096
# Enough to recognise any token that spans two chunks.
_OVERLAP_BYTES = 512
_MAX_PUSH_DETECTIONS = 16

_MODEL_PATH = re.compile(
    r"(?:/(?:messages|count_tokens|completions|responses|compact|input_tokens|embeddings|converse(?:-stream)?"
    r"|invoke(?:-with-response-stream)?|api/chat|api/generate)"
    r"|:(?:\w*[gG]enerateContent|countTokens|\w*[eE]mbedContents?|\w*[rR]awPredict))\Z"
)
# Translates each character of base64 or hex to `a`, so that a substring search finds a run as long as a token.
_ENCODING_CHARACTERS = re.sub(rb"[\w+/-]", b"a", bytes(range(256)))
# The base64 of a usual token, and of the shortest.
_ENCODED_TOKEN, _SHORTEST_ENCODED_TOKEN = b"a" * 40, b"a" * 22
_MAX_SHORT_TEXT_BYTES = 512


def is_model_call(action: Action, decision: Decision) -> bool:
    """Whether `action` is a prompt for a named host. A prompt quotes all that was read, test keys included."""
    rule = decision.rule
    return (
        isinstance(action, HttpAction)
        and action.method == "POST"
        and decision.class_ is Class.READ
        and not decision.parts
        and rule is not None
        and all(host.host != "*" for host in rule.hosts)
        and _MODEL_PATH.search(action.target.partition("?")[0][-64:]) is not None
    )


def scan_action(policy: Policy, action: Action, decision: Decision, state: State) -> list[str]:
    """Return a sentence for each detection in one part's action. May raise `BodyNeededError`."""
    detections = _scan_text(policy, action, decision, state)
    if decision.parts and (report := getattr(action, "push_report", None)) and (spec := _get_git_spec(decision)):
        detections += islice(check_push(spec, report, holds_secrets=policy.spec.signals.secrets), _MAX_PUSH_DETECTIONS)
    return detections


def _get_git_spec(decision: Decision) -> GitSpec | None:
    return getattr(getattr(decision.rule, "spec", None), "git", None)


def _scan_text(policy: Policy, action: Action, decision: Decision, state: State) -> list[str]:
    enabled, containment = policy.spec.signals, policy.containment.by_rule[decision.rule]
    published = decision.class_ in (Class.DISCLOSE, Class.DESTRUCTIVE)
    history = state.memory if enabled.sensitive_values and SENSITIVE in state.labels else None
    is_sink = history is not None and SENSITIVE not in containment.permitted_labels
    if not (enabled.secrets or is_sink or (published and (enabled.sensitive_values or enabled.remote_content))):
        return []
    if not is_sink and decision.class_ is Class.READ and _is_plain_read(action, decision):
        return []
    detections: list[str] = []
    text = action.get_outbound_text()
    if not containment.streams and (is_sink or not is_model_call(action, decision)):
        text += b"\n" + _read_body(action, state, detections, published=published)
    if not (is_sink or published or isinstance(action, HttpAction)) and _is_plain_text(action, text):
        return detections
    unescaped = expand_escapes(_remove_placeholders(policy, text))
    decoded = decode_embedded_text(unescaped)
    if enabled.secrets:
        metadata = PROTOCOLS[action.protocol].get_metadata_text(action, with_authentication=False)
        detections += signals.detect_secrets(b"\n".join([unescaped, decoded, metadata]))
    if enabled.remote_content and published and UNTRUSTED in state.labels:
        detections += signals.detect_remote_content(unescaped)
    if history is not None and (published or is_sink):
        detections += signals.detect_sensitive_values(decoded, history, "in base64 or hex")
    if history is not None and is_sink:
        detections += signals.detect_sensitive_values(unescaped, history, "as plain or URL-encoded text")
        detections += _find_sensitive_metadata(action, decision, history)
    return detections


def _is_plain_read(action: Action, decision: Decision) -> bool:
    """Rule out a secret quickly in the commonest actions: a short request with no body, and a model call."""
    if not isinstance(action, HttpAction):
        return False
    if (action.body or not action.complete) and not is_model_call(action, decision):
        return False
    text = b"\n".join([action.target.encode("latin-1"), *action.headers, *action.headers.values()])
    return not _may_contain_token(text, _ENCODED_TOKEN)


def _is_plain_text(action: Action, text: bytes) -> bool:
    """Rule out a secret quickly in a short statement or command."""
    text += b"\n" + PROTOCOLS[action.protocol].get_metadata_text(action, with_authentication=False)
    return len(text) <= _MAX_SHORT_TEXT_BYTES and not (
        ord("\\") in text or _may_contain_token(text, _SHORTEST_ENCODED_TOKEN)
    )


def _may_contain_token(text: bytes, encoded_run: bytes) -> bool:
    may_be_encoded = ord("%") in text or text.translate(_ENCODING_CHARACTERS).find(encoded_run) >= 0
    return may_be_encoded or ANY_TOKEN_PREFIX.search(text) is not None


def _remove_placeholders(policy: Policy, text: bytes) -> bytes:
    for placeholder in policy.containment.placeholders:
        text = text.replace(placeholder, b"")
    return text


def _read_body(action: Action, state: State, detections: list[str], *, published: bool) -> bytes:
    """Return the part of the body to scan, and add to `detections` if the rest needs a person's attention."""
    body = PROTOCOLS[action.protocol].get_body(action)
    if body is None:
        return b""
    declared_bytes = action.get_declared_bytes()
    is_get = isinstance(action, HttpAction) and action.method in ("GET", "HEAD")
    is_awaited = published or is_get or 0 < declared_bytes <= MAX_SCANNED_BYTES
    if is_get and max(declared_bytes, len(body.data)) > MAX_GET_BODY_BYTES:
        detections.append(f"It is a GET or HEAD request with a body of over {MAX_GET_BODY_BYTES >> 10} KiB.")
    elif is_awaited and not body.complete and len(body.data) <= MAX_SCANNED_BYTES:
        raise BodyNeededError
    if state.memory and state.memory.flagged_uploads and _hash_upload(action) in state.memory.flagged_uploads:
        detections.append("An earlier upload to this target was stopped, because it held what looks like a secret.")
    if published and state.labels and (len(body.data) > MAX_SCANNED_BYTES or (body.data and body.encoded)):
        detections.append(
            f"Its body is compressed or over {MAX_SCANNED_BYTES >> 20} MiB, so not all of it was scanned."
        )
    data = body.data[:MAX_SCANNED_BYTES]
    if body.encoded:
        with suppress(zlib.error):
            return zlib.decompressobj(wbits=47).decompress(data, MAX_SCANNED_BYTES)
    return data


def _find_sensitive_metadata(action: Action, decision: Decision, history: ResponseHistory) -> list[str]:
    """Nearly every request has a trace id or a token, so metadata of the usual size must match a remembered value."""
    metadata = PROTOCOLS[action.protocol].get_metadata_text(
        action, with_authentication=not (decision.rule and decision.rule.credential)
    )
    unescaped = expand_escapes(metadata)
    text = unescaped + b"\n" + decode_embedded_text(unescaped)
    return signals.detect_sensitive_values(
        text, history, "in a header", known_only=len(metadata) <= _USUAL_METADATA_BYTES
    )


def _hash_upload(action: Action) -> bytes:
    return hash_value("", action.format_summary())


class UploadScanner:
    """Scans a streamed body for secrets. A stream cannot wait for a person, so it is refused, and its retry is held."""

    def __init__(self, policy: Policy, history: ResponseHistory, action: Action) -> None:
        self._policy, self._history, self._action = policy, history, action
        self._overlap = b""

    def check_chunk(self, chunk: bytes) -> None:
        """Raise `ActionRefusedError` if `chunk` must not be sent."""
        text, self._overlap = self._overlap + chunk, (self._overlap + chunk[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        if signals.detect_secrets(text) and (found := signals.detect_secrets(_remove_placeholders(self._policy, text))):
            self._history.flagged_uploads.append(_hash_upload(self._action))
            raise ActionRefusedError(Reason.SIGNAL, f"{found[0]} The upload was stopped. Repeat it to ask a person.")


def create_upload_scanner(policy: Policy, state: State, action: Action, decision: Decision) -> UploadScanner | None:
    """Return None if a person has seen a signal for this action, or it is a model call or a git request."""
    is_git = _get_git_spec(decision) is not None
    if not policy.spec.signals.secrets or decision.signals or is_git or is_model_call(action, decision):
        return None
    return UploadScanner(policy, state.memory, action) if state.memory else None
