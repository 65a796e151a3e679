"""Finds the documents that report usage in a response: JSON, server-sent events, or an AWS event stream.

A stream has hundreds of events, and only its first and last few report usage. So a chunk is only appended to a buffer,
and the buffer is searched when it is full or the response ends. The events in between are never parsed.
"""

import json
import re
import struct
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from outgate.spend.reports import ReportedUsage

MAX_USAGE_DOCUMENT_BYTES = 2**20
"""Limit: A model's response or event that is parsed for its usage. Beyond it, only its last 128 KiB are searched."""
_TAIL_BYTES = 2**17
_BATCH_BYTES = 2**16
# How many of a batch's last events are tried.
_LAST_EVENT_COUNT = 4
# Inside a JSON string the quotes would be escaped, so this matches only a member.
_USAGE_MEMBER = re.compile(rb'"usage(?:Metadata)?"\s{0,8}:\s{0,8}(?=\{)')
# The lengths of an AWS event and of its headers. A checksum follows these, and another ends the event.
_PRELUDE = struct.Struct(">II4x")
_CHECKSUM_BYTES = 4


def decode_document(data: bytes | bytearray) -> Any:
    """Return None if `data` is not JSON."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(data)
    with suppress(ValueError, RecursionError):
        return json.loads(data)  # This accepts an escaped lone surrogate, which a model can be made to write.
    return None


class UsageReader:
    __slots__ = ("_buffer", "_capacity", "_first_byte", "_is_truncated", "_processed_bytes", "_report")

    def __init__(self) -> None:
        self._report = ReportedUsage()
        self._buffer = bytearray()
        self._capacity = _BATCH_BYTES
        self._first_byte = b""
        self._is_truncated = False
        self._processed_bytes = 0

    @property
    def is_stream(self) -> bool:
        return self._first_byte not in b"{["

    @property
    def size_bytes(self) -> int:
        return self._processed_bytes + len(self._buffer)

    def feed(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if len(buffer) > self._capacity:
            self._read_batch()

    def finish(self, *, is_complete: bool) -> ReportedUsage:
        """`is_complete` says that the provider ended the response."""
        self._read_batch()
        if is_complete and self._first_byte != b"\0":
            self._read_remainder(self._buffer)
        return self._report

    def _read_batch(self) -> None:
        """Read and discard the complete events in the buffer."""
        buffer = self._buffer
        self._first_byte = self._first_byte or bytes(buffer.lstrip()[:1])
        end = 0
        if self._first_byte == b"\0":
            end = self._read_aws_events()
        elif self.is_stream and (end := buffer.rfind(b"\n") + 1):
            self._read_lines(end)
        if len(buffer) - end > MAX_USAGE_DOCUMENT_BYTES:
            end, self._is_truncated = len(buffer) - _TAIL_BYTES, True
        del buffer[:end]
        self._processed_bytes += end
        self._capacity = len(buffer) + _BATCH_BYTES

    def _read_lines(self, end: int) -> None:
        buffer, start = self._buffer, 0
        if self._is_truncated:
            self._read_remainder(buffer[: (start := buffer.find(b"\n"))])
        usage_offsets = _select_ends([match.start() for match in _USAGE_MEMBER.finditer(buffer, start, end)])
        # The first event has the response's id, and the last may be an error.
        offsets = buffer.find(b"data:", start, end), *usage_offsets, buffer.rfind(b"data:", start, end)
        lines = [
            buffer[buffer.rfind(b"\n", 0, offset) + 1 : buffer.find(b"\n", offset)] for offset in offsets if offset >= 0
        ]
        for line in dict.fromkeys(map(bytes, lines)):
            self._report.add_document(decode_document(line.removeprefix(b"data:")))

    def _read_aws_events(self) -> int:
        """Return the offset after the last complete event."""
        buffer, offset, payloads = self._buffer, 0, []
        while offset + _PRELUDE.size <= len(buffer):
            event_bytes, header_bytes = _PRELUDE.unpack_from(buffer, offset)
            if not _PRELUDE.size <= event_bytes <= len(buffer) - offset:
                break
            payloads.append(slice(offset + _PRELUDE.size + header_bytes, offset + event_bytes - _CHECKSUM_BYTES))
            offset += event_bytes
        for payload in _select_ends(payloads):
            document = decode_document(buffer[payload])
            with suppress(LookupError, TypeError, ValueError):  # InvokeModel wraps the model's own event.
                document = decode_document(b64decode(document["bytes"]))
            self._report.add_document(document)
        return offset

    def _read_remainder(self, data: bytearray) -> None:
        """Read one whole document, or the tail of an oversized one, where usage comes after the model's output."""
        if not self._is_truncated:
            document = decode_document(data.removeprefix(b"data:"))
            for item in _select_ends(document) if isinstance(document, list) else [document]:
                self._report.add_document(item)
        elif offsets := [match.end() for match in _USAGE_MEMBER.finditer(data)]:
            with suppress(ValueError, RecursionError):
                usage, _ = json.JSONDecoder().raw_decode(data[offsets[-1] :].decode(errors="replace"))
                self._report.add_document({"usage": usage})
        self._is_truncated = False


def _select_ends[Item](items: Sequence[Item]) -> Sequence[Item]:
    return items if len(items) <= 2 + _LAST_EVENT_COUNT else [*items[:2], *items[-_LAST_EVENT_COUNT:]]
