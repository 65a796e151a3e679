"""The recording of an interactive shell's input and output."""

import codecs

from outgate import events
from outgate.containment.compiler import SENSITIVE
from outgate.reasons import ActionRefusedError, Reason
from outgate.records.redaction import redact_command
from outgate_sidecar.masking.registry import SecretRegistry
from outgate_sidecar.session.session import Session

MAX_TRANSCRIPT_BYTES = 2**20
"""Limit: Recorded input, and recorded output, of an SSH terminal or shell.

Beyond it, input closes the channel with `too-large`, and output is delivered unrecorded.
"""
_CHUNK_BYTES = 16 * 1024
# Charged for each record in addition to its text, so that single keystrokes cannot fill the journal.
_RECORD_OVERHEAD_BYTES = 64


class Transcript:
    """Output beyond the limit is delivered unrecorded. Such input is refused, as it would run unrecorded commands."""

    def __init__(self, session: Session, masks: SecretRegistry, intent_seq: int) -> None:
        self._session = session
        self._masks = masks
        self._intent_seq = intent_seq
        self._remaining_bytes = {"input": MAX_TRANSCRIPT_BYTES, "output": MAX_TRANSCRIPT_BYTES}
        self._decoders = {
            stream: codecs.getincrementaldecoder("utf-8")("backslashreplace") for stream in self._remaining_bytes
        }

    def record_input(self, data: bytes) -> None:
        if self._session.journal.is_full:
            raise ActionRefusedError(Reason.CANNOT_RECORD, "The spool of records is full, so the shell was closed.")
        if len(data) > self._remaining_bytes["input"]:
            raise ActionRefusedError(
                Reason.TOO_LARGE, f"A shell takes {MAX_TRANSCRIPT_BYTES} bytes of input. Open another."
            )
        self._record_chunks("input", self._masks.mask(data))

    def record_output(self, data: bytes) -> None:
        if (remaining_bytes := self._remaining_bytes["output"]) > 0 and not self._session.journal.is_full:
            if SENSITIVE in self._session.state.labels:  # The output may be, or may repeat, a sensitive response.
                self._remaining_bytes["output"] = 0
            else:
                self._record_chunks("output", data[:remaining_bytes])
            if self._remaining_bytes["output"] <= 0:
                self._session.record_event(
                    events.Transcribed(self._intent_seq, "note", "Further output is not recorded.")
                )

    def _record_chunks(self, stream: str, data: bytes) -> None:
        for offset in range(0, len(data), _CHUNK_BYTES):
            chunk = data[offset : offset + _CHUNK_BYTES]
            self._remaining_bytes[stream] -= len(chunk) + _RECORD_OVERHEAD_BYTES
            text = redact_command(self._decoders[stream].decode(chunk))
            self._session.record_event(events.Transcribed(self._intent_seq, stream, text))
