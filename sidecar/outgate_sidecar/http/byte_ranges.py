"""The syntax and arithmetic of byte ranges (RFC 9110, section 14). No I/O."""

import re
import secrets
from collections import deque
from typing import NamedTuple

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.streams import Headers, format_header_block

MAX_RANGES = 200
"""Limit: Ranges in one request. Beyond it, the range header is ignored and the complete content is sent."""

# In order of precedence. Azure Storage reads the first, and older servers and proxies the last two.
RANGE_HEADERS = (b"x-ms-range", b"range", b"request-range", b"x-range")

_RANGE = re.compile(rb"(\d{0,19})[ \t]*+-[ \t]*+(\d{0,19})")
_MAX_OFFSET = 2**63 - 1


class ByteRange(NamedTuple):
    """Excludes `end`. A negative `start` counts from the end of the content."""

    start: int
    end: int


def is_range_request(action: HttpAction) -> bool:
    """On an upload, a range header specifies the offset to write at."""
    return not action.headers.keys().isdisjoint(RANGE_HEADERS) and action.method not in ("HEAD", "PUT", "PATCH")


def parse_range_header(value: bytes) -> list[ByteRange] | None:
    """Return None for another unit, invalid syntax or more than `MAX_RANGES` ranges."""
    unit, _, range_set = value.partition(b"=")
    specifiers = [specifier.strip() for specifier in range_set.split(b",") if specifier.strip()]
    if unit.strip().lower() != b"bytes" or not 0 < len(specifiers) <= MAX_RANGES:
        return None
    ranges = []
    for specifier in specifiers:
        if not (match := _RANGE.fullmatch(specifier)) or not any(match.groups()):
            return None
        first, last = match.groups()
        if not first:
            ranges.append(ByteRange(-int(last) or _MAX_OFFSET, _MAX_OFFSET))
        elif not last or int(first) <= int(last):
            ranges.append(ByteRange(int(first), int(last) + 1 if last else _MAX_OFFSET))
        else:
            return None
    return ranges


def format_covering_range(ranges: list[ByteRange], margin: int, *, from_start: bool) -> bytes:
    """Return a header value for one range that contains all of `ranges`, with `margin` bytes on both sides."""
    start, end = min(start for start, _ in ranges), max(end for _, end in ranges) + margin
    if not from_start and all(start < 0 for start, _ in ranges):
        return b"bytes=-%d" % min(margin - start, _MAX_OFFSET)
    start = 0 if from_start else max(0, start - margin)
    return b"bytes=%d-%d" % (start, end - 1) if end < _MAX_OFFSET else b"bytes=%d-" % start


def resolve_ranges(ranges: list[ByteRange], received: ByteRange, total: int | None, margin: int) -> list[ByteRange]:
    """Return the satisfiable `ranges`, sorted and coalesced. Each lies `margin` bytes inside `received`, or at an end.

    A server may cap a response's length. The result is then shorter, as its Content-Range tells the client.
    """
    size = received.end if total is None else total
    safe_start = received.start + margin if received.start else 0
    safe_end = size if received.end >= size else received.end - margin
    parts: list[ByteRange] = []
    for start, end in sorted((start if start >= 0 else max(0, size + start), end) for start, end in ranges):
        if start >= size or (parts and start >= safe_end):
            break
        if not safe_start <= start < safe_end:
            raise ActionRefusedError(
                Reason.UPSTREAM_FAILED, "The upstream's 206 does not contain the range that was requested."
            )
        part = parts.pop() if parts and start <= parts[-1].end else ByteRange(start, start)
        parts.append(ByteRange(part.start, max(part.end, min(end, safe_end))))
    return parts


class RangeSlicer:
    """Extracts `parts` from a stream that starts at `offset`. Several parts are framed as multipart/byteranges."""

    def __init__(self, parts: list[ByteRange], offset: int, total: int | None, content_type: bytes | None) -> None:
        self._parts = deque(parts)
        self._offset = offset
        self._total = b"*" if total is None else b"%d" % total
        self._part_headers = [(b"Content-Type", content_type)] if content_type else []
        self._boundary = secrets.token_hex(16).encode() if len(parts) > 1 else b""

    @property
    def complete(self) -> bool:
        return not self._parts

    def build_headers(self) -> Headers:
        """Return the headers that describe the body. Call it before `slice_chunk`."""
        length = sum(part.end - part.start + len(self._build_part_head(part)) for part in self._parts)
        if self._boundary:
            header = b"Content-Type", b"multipart/byteranges; boundary=" + self._boundary
        else:
            header = self._build_content_range(self._parts[0] if self._parts else None)
        return [header, (b"Content-Length", b"%d" % (length + len(self._build_closing())))]

    def slice_chunk(self, chunk: bytes) -> bytes:
        start, self._offset = self._offset, self._offset + len(chunk)
        output = []
        while self._parts and (part := self._parts[0]).start < self._offset:
            if part.start >= start:
                output.append(self._build_part_head(part))
            output.append(chunk[max(0, part.start - start) : part.end - start])
            if part.end > self._offset:
                break
            self._parts.popleft()
            if not self._parts:
                output.append(self._build_closing())
        return b"".join(output)

    def _build_content_range(self, part: ByteRange | None) -> tuple[bytes, bytes]:
        return b"Content-Range", b"bytes %b/%b" % (b"%d-%d" % (part.start, part.end - 1) if part else b"*", self._total)

    def _build_part_head(self, part: ByteRange) -> bytes:
        headers = format_header_block([*self._part_headers, self._build_content_range(part)])
        return b"\r\n--%b%b\r\n\r\n" % (self._boundary, headers) if self._boundary else b""

    def _build_closing(self) -> bytes:
        return b"\r\n--%b--\r\n" % self._boundary if self._boundary else b""
