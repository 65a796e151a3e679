"""One side of a relayed connection: splits incoming bytes into messages, and applies backpressure."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from struct import Struct
from typing import cast

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.event_loop import get_batch

MAX_MESSAGE_BYTES = 16 * 2**20
"""Limit: One PostgreSQL message, such as a row or a statement's parameters. Beyond it, the connection is closed."""
_SHUTDOWN_SECONDS = 1.0
_READ_AHEAD_BYTES = 128 * 1024
_MAX_BATCHED_WRITE_BYTES = 4096
_unpack_length = Struct("!xI").unpack_from


class Wakeup:
    """Suspends one task until any stream of its connection changes state."""

    __slots__ = ("_future", "_loop")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._future: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._future = self._loop.create_future()
        return self._future

    def notify(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)


class MessageStream(asyncio.Protocol):
    """`messages` has the complete messages that have arrived. Call `request_more` before waiting for others."""

    def __init__(self, wakeup: Wakeup) -> None:
        self.messages: deque[bytes] = deque()
        self.is_closed = False
        self.is_congested = False
        self.on_close: Callable[[], None] = lambda: None
        self.transport = cast(asyncio.Transport, None)
        self._wakeup = wakeup
        self._batch, self._batched_output = get_batch(asyncio.get_running_loop()), b""
        self._partial = bytearray()
        self._missing_bytes = 0
        self._queued_bytes = 0
        self._is_paused = False
        self._error: ActionRefusedError | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def expect_startup_packet(self, received: bytes = b"") -> None:
        """A start-up packet has no type byte, so supply one."""
        self._partial += b"\0" + received

    def data_received(self, data: bytes) -> None:
        if self._partial:
            self._partial += data
            self._missing_bytes -= len(data)
            if self._missing_bytes > 0:
                return
            data = bytes(self._partial)
            self._partial.clear()
        if not self.messages:
            self._queued_bytes = 0
        offset, size, append = 0, len(data), self.messages.append
        while offset + 5 <= size:
            (length,) = _unpack_length(data, offset)
            if not 4 <= length <= MAX_MESSAGE_BYTES:
                detail = f"A message has length {length}, and the limit is {MAX_MESSAGE_BYTES} bytes."
                self._error = ActionRefusedError(Reason.TOO_LARGE, detail)
                break
            if (end := offset + 1 + length) > size:
                self._missing_bytes = end - size
                break
            append(data[offset:end])
            offset = end
        if offset < size:
            self._partial += memoryview(data)[offset:]
        self._queued_bytes += offset
        if (self._queued_bytes > _READ_AHEAD_BYTES or self._error) and not self._is_paused:
            self._is_paused = True
            self.transport.pause_reading()
        self._wakeup.notify()

    def request_more(self) -> None:
        """Raise `ActionRefusedError` if the next message is too large."""
        if not self.messages:
            if self._error:
                raise self._error
            if self._is_paused and not self.is_closed:
                self._is_paused = False
                self.transport.resume_reading()

    async def receive_message(self) -> bytes:
        """Raise `ConnectionError` at the end of the stream."""
        while not self.messages:
            self.request_more()
            if self.is_closed:
                raise ConnectionResetError("the connection was closed")
            await self._wakeup.wait()
        return self.messages.popleft()

    def write(self, data: bytes = b"") -> None:
        data, self._batched_output = self._batched_output + data, b""
        if data and not self.is_closed:
            self.transport.write(data)

    def write_in_batch(self, data: bytes) -> None:
        """Like `write`, but a small message waits for those of the other ready connections."""
        if self._batched_output or len(data) > _MAX_BATCHED_WRITE_BYTES:
            self.write(data)
        else:
            self._batched_output = data
            self._batch.add_step(self.write)

    def close(self) -> None:
        if not self.is_closed and self.transport is not None:
            self.write()
            self.is_closed = True
            self.transport.pause_reading()
            self.transport.abort()

    async def shut_down(self) -> None:
        """Send what is buffered and end TLS properly. libpq reports a cancel request as failed otherwise."""
        if not self.is_closed and self.transport is not None:
            self.write()
            self.transport.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(_SHUTDOWN_SECONDS):
                    while not self.is_closed:
                        await self._wakeup.wait()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed, self.is_congested = True, False
        self._wakeup.notify()
        self.on_close()

    def pause_writing(self) -> None:
        self.is_congested = True

    def resume_writing(self) -> None:
        self.is_congested = False
        self._wakeup.notify()
