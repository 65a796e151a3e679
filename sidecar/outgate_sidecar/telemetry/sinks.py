"""The decision log's line format, the interface of a sink, and the sink for stdout."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Literal, Protocol

import msgspec

from outgate.escaping import escape_control_characters
from outgate.reasons import Reason

MAX_UNWRITTEN_BYTES = 4 * 2**20
"""Limit: Decision log buffered for stdout. Beyond it, lines are dropped and counted."""

_encode_lines = msgspec.json.Encoder().encode_lines


class DecisionLine(msgspec.Struct, omit_defaults=True, gc=False):
    """`seq` is the number of the session's record of the decision. `count` is above 1 for a summary of refusals."""

    time: datetime
    session: str
    seq: int
    policy: str
    policy_hash: str
    decision: Literal["allowed", "refused", "held"]
    target: str
    rule: str | None = None
    approval: str | None = None
    class_: str | None = msgspec.field(default=None, name="class")
    credential: str | None = None
    reason: Reason | None = None
    count: int = 1


class DecisionSink(Protocol):
    dropped_count: int

    def write_lines(self, lines: Sequence[DecisionLine]) -> None: ...


class DescriptorSink:
    """Writes complete lines to a non-blocking file descriptor."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.dropped_count = 0
        self._descriptor = descriptor
        self._unwritten = bytearray()
        self._retry_timer: asyncio.Handle | None = None

    def write_lines(self, lines: Sequence[DecisionLine]) -> None:
        if len(self._unwritten) >= MAX_UNWRITTEN_BYTES:
            self.dropped_count += len(lines)
            return
        text = _encode_lines(lines)
        # JSON escapes the C0 controls alone, and `kubectl logs` prints to a terminal.
        self._unwritten += text if text.isascii() else escape_control_characters(text.decode(), keep="\n").encode()
        self._write_buffered()

    def _write_buffered(self) -> None:
        try:
            with suppress(BlockingIOError):
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]
        except OSError:
            self.dropped_count += self._unwritten.count(b"\n")
            self._unwritten.clear()
        if self._retry_timer:
            self._retry_timer.cancel()
        self._retry_timer = (
            asyncio.get_running_loop().call_later(0.005, self._write_buffered) if self._unwritten else None
        )

    async def drain(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                while self._unwritten:
                    await asyncio.sleep(0.01)
        if self._retry_timer:
            self._retry_timer.cancel()
