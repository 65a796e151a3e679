"""pkt-lines: see gitprotocol-common(5)."""

import re

from outgate.action import BodyNeededError
from outgate.reasons import ActionRefusedError, Reason

FLUSH = b"0000"
MAX_LINE_BYTES = 65520
"""Limit: A git pkt-line. Beyond it, the action is refused with `too-large`."""
MAX_LINES = 20_000
"""Limit: Consecutive pkt-lines before the pack of a git push. Beyond it, the push is refused with `too-large`."""

_LENGTH = re.compile(rb"[0-9a-fA-F]{4}")


def encode_line(payload: bytes) -> bytes:
    return b"%04x%s" % (len(payload) + 4, payload)


def parse_line_size(prefix: bytes) -> int:
    """Return the line size that the four-byte `prefix` encodes, including the prefix, or 0 for a flush packet."""
    if not _LENGTH.fullmatch(prefix) or 0 < (size := int(prefix, 16)) < 4:
        raise ActionRefusedError(Reason.MALFORMED, f"The git request has the invalid pkt-line length {prefix!r}.")
    if size > MAX_LINE_BYTES:
        raise ActionRefusedError(Reason.TOO_LARGE, f"A pkt-line has {size} bytes, and git's limit is {MAX_LINE_BYTES}.")
    return size


def parse_section(data: bytes, start: int) -> tuple[list[bytes], int]:
    """Return the lines from `start` to the next flush packet, and the offset after it. Raise `BodyNeededError`."""
    lines: list[bytes] = []
    while start + 4 <= len(data):
        size = parse_line_size(data[start : start + 4])
        if not size:
            return lines, start + 4
        if len(lines) == MAX_LINES:
            raise ActionRefusedError(Reason.TOO_LARGE, f"The git request has over {MAX_LINES} pkt-lines in a row.")
        lines.append(data[start + 4 : start + size].removesuffix(b"\n"))
        start += size
    raise BodyNeededError


class PktLineTracker:
    """Tracks pkt-line boundaries in a server's output. After any other data, it never reports a boundary again."""

    def __init__(self) -> None:
        self._prefix = b""
        self._remaining_bytes = 0
        self._is_desynchronized = False

    def feed_chunk(self, data: bytes) -> bool:
        """Consume `data`, and return whether it ends at a line boundary."""
        data, start = self._prefix + data, self._remaining_bytes
        while start + 4 <= len(data) and not self._is_desynchronized:
            if _LENGTH.fullmatch(data, start, start + 4):
                # A flush packet and version 2's delimiters consist of the four-byte prefix only.
                start += max(4, int(data[start : start + 4], 16))
            else:
                self._is_desynchronized = True
        self._prefix, self._remaining_bytes = (
            b"" if self._is_desynchronized else data[start:],
            max(0, start - len(data)),
        )
        return start == len(data) and not self._is_desynchronized
