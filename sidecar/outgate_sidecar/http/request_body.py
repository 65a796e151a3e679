"""A request's body: buffered for as long as the gate needs it, then streamed upstream."""

import asyncio
import hashlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, cast

import msgspec

from outgate.card import MAX_CARD_BODY_BYTES
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.event_loop import AsyncCondition, garbage_meter
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.gate.client import HeldBody
from outgate_sidecar.http.phases import RequestBodyPhase
from outgate_sidecar.http.quotas import (
    MAX_INSPECTED_BYTES,
    STALLED_STREAM_BYTES,
    BufferQuotas,
    Reservation,
    check_inspectable,
    check_spoolable,
    is_spoolable,
)
from outgate_sidecar.http.request_trailers import select_trailers
from outgate_sidecar.http.streams import AgentStream, Headers, UpstreamStream

BODY_TIMEOUT_SECONDS = 60.0
"""Limit: A stall in a request body that the gate is waiting for. Beyond it, the request is refused with `too-slow`."""

CHUNK_BYTES = 256 * 1024
# How much of a body is read before the request is known to need it.
_READ_AHEAD_BYTES = 65536
_EXCHANGE_BYTES = 8192
_MAX_INLINE_COPY_BYTES = 4 * 2**20


class RequestBodyBuffer(msgspec.Struct):
    """The first `spooled_bytes` of the body are in a temporary file, and `chunks` follow them."""

    quotas: BufferQuotas
    complete: bool
    chunks: list[bytes] = []
    size: int = 0
    spooled_bytes: int = 0
    _inspected_bytes: int = 0
    _file: IO[bytes] | None = None
    _hash: hashlib._Hash | None = None

    @property
    def has_own_quota(self) -> bool:
        return self.size <= self._inspected_bytes

    def reserve_inspection(self, size: int) -> None:
        """Reserve memory for a rule to read the first `size` bytes."""
        check_inspectable(size)
        if size > max(self._inspected_bytes, CHUNK_BYTES):
            self.quotas.memory.acquire(size - self._inspected_bytes)
            self._inspected_bytes = size

    def get_missing_memory(self, declared_bytes: int) -> int:
        """Return how much more of the inspection quota a body of `declared_bytes` needs."""
        is_reservable = max(self._inspected_bytes, CHUNK_BYTES) < declared_bytes <= MAX_INSPECTED_BYTES
        return declared_bytes - self._inspected_bytes if is_reservable else 0

    def unspool(self) -> None:
        """Move the part that is on disk back to memory."""
        if self._file is not None:
            self.chunks.insert(0, self.read_at(0, self.spooled_bytes))
            self.quotas.disk.release(self.spooled_bytes)
            self._file.close()
            self._file, self._hash, self.spooled_bytes = None, None, 0

    def move_to_disk(self) -> mmap.mmap:
        """Release the memory of a complete body, and return a map of it."""
        self.spool(min_bytes=0)
        assert self._file is not None
        self.quotas.memory.release(self._inspected_bytes)
        self._inspected_bytes = 0
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)

    async def join_chunks(self) -> None:
        """Copy a large body in a thread, so that `read_prefix` need not. `bytes.join` releases the GIL."""
        while len(chunks := self.chunks) > 1 and self.size > _MAX_INLINE_COPY_BYTES:
            count = len(chunks)
            chunks[:count] = [await asyncio.to_thread(b"".join, chunks[:count])]

    def read_prefix(self, size: int) -> bytes:
        """Return the first `size` bytes, or as many as have arrived."""
        if self._file is None:
            self.chunks = [b"".join(self.chunks)]
            return self.chunks[0][:size]
        self.spool()
        self._file.seek(0)
        return self._file.read(size)

    def spool(self, min_bytes: int = CHUNK_BYTES) -> None:
        """Move a body of over `min_bytes` to disk."""
        if self.size <= min_bytes:
            return
        check_spoolable(self.size)
        self.quotas.disk.acquire(self.size - self.spooled_bytes)
        self.spooled_bytes = self.size
        self._hash = self._hash or hashlib.sha256()
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self.quotas.spool_directory)  # noqa: SIM115
            self._file.seek(0, 2)
            for chunk in self.chunks:
                self._hash.update(chunk)
                self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            raise ActionRefusedError(
                Reason.CANNOT_RECORD, f"The sidecar cannot spool the body: {error.strerror}."
            ) from None
        self.chunks = []

    def get_content(self) -> HeldBody:
        """Return the digest, size and prefix of a complete body."""
        self.spool()
        prefix = self.read_prefix(MAX_CARD_BODY_BYTES)
        return HeldBody((self._hash or hashlib.sha256(prefix)).digest(), self.size, prefix)

    def get_spooled_content(self) -> HeldBody:
        """Return the digest of the part that is on disk, and the size so far."""
        return HeldBody((self._hash or hashlib.sha256()).digest(), self.size)

    def read_at(self, offset: int, size: int) -> bytes:
        """Read from the part that is on disk. Another thread may call this while the body is being spooled."""
        return os.pread(file.fileno(), size, offset) if (file := self._file) else b""

    def slice_chunks(self) -> Iterator[bytes]:
        for chunk in self.chunks:
            yield from (chunk[offset : offset + CHUNK_BYTES] for offset in range(0, len(chunk), CHUNK_BYTES))

    def read_spooled(self) -> Iterator[bytes]:
        if self._file is not None:
            self._file.seek(0)
            while chunk := self._file.read(CHUNK_BYTES):
                yield chunk

    def close(self) -> None:
        self.chunks = []
        self.quotas.memory.release(self._inspected_bytes)
        self.quotas.disk.release(self.spooled_bytes)
        self._inspected_bytes = self.spooled_bytes = 0
        if self._file is not None:
            self._file.close()
            self._file = None


class RequestBodyReader(msgspec.Struct, eq=False):
    """Reads the body from the agent, and raises `ActionRefusedError` to its caller if it cannot.

    Most rules never inspect a body, so reading pauses at `_target_bytes` until the gate requests more. Once the request
    is committed, `send_to` writes what is buffered, and each later chunk goes straight upstream. Reading then pauses
    whenever the upstream's write buffer is full, so a body of any size takes constant memory.
    """

    _agent: AgentStream
    _action: HttpAction
    buffer: RequestBodyBuffer
    _reservation: Reservation
    phase: RequestBodyPhase = RequestBodyPhase.BUFFERING
    _sink: tuple[UpstreamStream, ActionContext] | None = None
    _progress: AsyncCondition | None = None
    _target_bytes: int = _READ_AHEAD_BYTES
    _reading: bool = True
    _upstream_writable: bool = True
    # While this task reserves part of a shared budget, chunks wait in `buffer`, and reading is paused.
    _reservation_task: asyncio.Task[None] | None = None
    _is_end_pending: bool = False
    trailers: Headers | None = None

    @property
    def replayable(self) -> bool:
        """Whether the whole body is still buffered, so that it can be sent again."""
        return self.phase is RequestBodyPhase.BUFFERING and self.buffer.complete

    # From the agent.

    def receive_chunk(self, chunk: bytes) -> None:
        self.buffer.size += len(chunk)
        if self._sink is not None and self._reservation_task is None:
            upstream, context = self._sink
            if context.needs_reservation(len(chunk)):
                self.buffer.chunks.append(chunk)
                self._reservation_task = asyncio.create_task(self._resume_sending(upstream, context))
                self._update_reading()
            else:
                upstream.send_body(context.send(chunk))
        elif self.phase is not RequestBodyPhase.CLOSED:
            self.buffer.chunks.append(chunk)

    def receive_end(self, declared_bytes: int | None) -> None:
        self.buffer.complete = True
        if declared_bytes is not None and declared_bytes != self.buffer.size:
            raise ActionRefusedError(Reason.MALFORMED, "The request's Content-Length is not the size of its body.")
        if self._reservation_task is not None:
            self._is_end_pending = True
        elif self._sink is not None:
            upstream, context = self._sink
            context.is_sending = False
            upstream.send_end(self.select_trailers(context))

    def select_trailers(self, context: ActionContext) -> Headers:
        return select_trailers(self.trailers, self._action, context) if self.trailers else []

    def flush(self) -> None:
        if self._sink is not None:
            self._sink[0].flush()
        else:
            self._notify_progress()

    # For the gate.

    async def extend_action_body(self) -> None:
        """Double `action.body`, so that the total work of deciding after each call stays linear."""
        buffer, action = self.buffer, self._action
        size = max(2 * len(action.body), 1)
        buffer.reserve_inspection(len(action.body) + 1)
        if size > _READ_AHEAD_BYTES:
            await self._reserve_whole_body()
        await self._read_until(size)
        buffer.reserve_inspection(min(buffer.size, size))
        await buffer.join_chunks()
        action.body = buffer.read_prefix(buffer.size if buffer.size <= size + CHUNK_BYTES else size)
        action.complete = buffer.complete and len(action.body) == buffer.size
        garbage_meter.add_document(buffer.size if action.complete else 0)

    async def _reserve_whole_body(self) -> None:
        """Reserve the declared size at once, since two bodies that waited with a part each could deadlock."""
        buffer, quotas, declared_bytes = self.buffer, self.buffer.quotas, self._action.get_declared_bytes()
        if not (missing_bytes := buffer.get_missing_memory(declared_bytes)):
            return
        # The prefixes of hundreds of waiting bodies would exhaust the buffer quota, so they wait on disk.
        waits_on_disk = (
            not quotas.memory.has_capacity(missing_bytes)
            and not buffer.spooled_bytes
            and quotas.disk.has_capacity(buffer.size)
        )
        if waits_on_disk:
            buffer.spool(min_bytes=0)
            self._action.body = b""
            self.reserve_buffers()
        await quotas.memory.wait_for_capacity(missing_bytes)
        buffer.reserve_inspection(declared_bytes)
        if waits_on_disk:
            buffer.unspool()

    async def read_content(self) -> HeldBody:
        check_spoolable(self._action.get_declared_bytes())
        while not self.buffer.complete:
            self.buffer.spool()
            await self._read_until(self.buffer.size + CHUNK_BYTES)
        return self.buffer.get_content()

    async def spool_content(self, report_progress: Callable[[], None]) -> None:
        """Move the body to disk as it arrives. At `MAX_SPOOLED_BYTES`, leave the rest for `send_to` to stream."""
        buffer = self.buffer
        while is_spoolable(buffer.size):
            buffer.spool(min_bytes=0)
            report_progress()
            if buffer.complete:
                return
            await self._read_until(buffer.size + CHUNK_BYTES)

    def replace_content(self, body: bytes) -> None:
        """Replace a complete body, both in the buffer and in the action."""
        self.buffer.close()
        self.buffer = buffer = RequestBodyBuffer(self.buffer.quotas, True, [body], len(body))
        buffer.reserve_inspection(len(body))
        buffer.spool()
        self._action.body, self._action.complete, self.trailers = body, True, None

    async def discard_remainder(self) -> None:
        while not self.buffer.complete:
            self.buffer.chunks.clear()
            await self._read_until(self.buffer.size + CHUNK_BYTES)

    async def _read_until(self, size: int) -> None:
        buffer = self.buffer
        self._target_bytes = size
        self._agent.send_continue()
        self._update_reading()
        while not buffer.complete and (previous_size := buffer.size) < size:
            if not await self._wait_until(lambda: buffer.complete or buffer.size > previous_size, BODY_TIMEOUT_SECONDS):
                raise ActionRefusedError(
                    Reason.TOO_SLOW, f"The request's body stalled for {BODY_TIMEOUT_SECONDS:.0f} s."
                )

    # To the upstream.

    async def send_to(self, upstream: UpstreamStream, context: ActionContext) -> None:
        """Return when the buffer is written, or `detach_upstream` is called. Later chunks follow as they arrive."""
        buffer = self.buffer
        self.phase = self.phase.advance(RequestBodyPhase.SENDING)
        self._upstream_writable = True
        if buffer.spooled_bytes:
            await context.reserve_bytes(buffer.spooled_bytes)
            if self.phase is not RequestBodyPhase.SENDING:
                return
            if not await self._send_gradually(buffer.read_spooled(), upstream, context):
                return
        while context.needs_reservation(buffered_bytes := buffer.size - buffer.spooled_bytes):
            await context.reserve_bytes(buffered_bytes)
            if self.phase is not RequestBodyPhase.SENDING:
                return
        if not (buffer.complete and buffered_bytes > _MAX_INLINE_COPY_BYTES):
            for chunk in buffer.chunks:
                upstream.send_body(context.send(chunk))
        elif not await self._send_gradually(buffer.slice_chunks(), upstream, context):
            return
        if buffer.complete and not self._action.upgrade:
            context.is_sending = False
            upstream.send_end(self.select_trailers(context))
            if buffer.size > _EXCHANGE_BYTES and self.phase is RequestBodyPhase.SENDING:
                self._release_sent_body(context)
        else:
            self.phase = self.phase.advance(RequestBodyPhase.STREAMING)
            self._sink, buffer.chunks = (upstream, context), []
            upstream.flush()
            self._agent.send_continue()
            self._update_reading()

    async def _send_gradually(self, chunks: Iterator[bytes], upstream: UpstreamStream, context: ActionContext) -> bool:
        """Let the event loop run after each chunk. Return False if the upstream was detached meanwhile."""
        for chunk in chunks:
            upstream.send_body(context.send(chunk))
            upstream.flush()
            await asyncio.sleep(0)
            await self._wait_until(lambda: self._upstream_writable, None)
            if self.phase is not RequestBodyPhase.SENDING:
                return False
        return True

    async def _resume_sending(self, upstream: UpstreamStream, context: ActionContext) -> None:
        """Send the chunks that wait for a reservation. A refusal has stopped the action, so it needs no handling."""
        with suppress(ActionRefusedError):
            while self._sink and context.needs_reservation(byte_count := sum(map(len, self.buffer.chunks))):
                await context.reserve_bytes(byte_count)
            if self._sink:
                chunks, self.buffer.chunks, self._reservation_task = self.buffer.chunks, [], None
                for chunk in chunks:
                    upstream.send_body(context.send(chunk))
                if self._is_end_pending:
                    self.receive_end(None)
                self.flush()
                self._update_reading()

    def _release_sent_body(self, context: ActionContext) -> None:
        """Move the body to disk if memory is scarce. A retry needs it, and so does a decision under a new policy."""
        buffer, action, quotas = self.buffer, self._action, self.buffer.quotas
        is_read_again = context.containment.reads_response or context.containment.store or context.decision.parts
        is_scarce = quotas.memory.is_half_used or quotas.buffers.is_half_used
        if is_scarce and not is_read_again and quotas.disk.has_capacity(buffer.size):
            mapped_body = buffer.move_to_disk()
            if action.complete:
                action.body = cast(bytes, mapped_body)
            self.reserve_buffers()

    def set_upstream_writable(self, writable: bool) -> None:
        self._upstream_writable = writable
        self._notify_progress()

    def detach_upstream(self) -> None:
        """The upstream's stream has ended, and its connection may already serve another request."""
        replayable = self.phase is RequestBodyPhase.SENDING
        self.phase = self.phase.advance(RequestBodyPhase.BUFFERING if replayable else RequestBodyPhase.CLOSED)
        self._sink, self._upstream_writable = None, True
        if self._progress is not None:
            self._progress.notify_all()

    def close(self) -> None:
        self.phase, self._sink = RequestBodyPhase.CLOSED, None
        self._reservation.resize(0)
        if self.buffer.size:
            self.buffer.close()
            self._action.body = b""

    # Flow control.

    def reserve_buffers(self) -> None:
        """Reserve what this request retains while it waits. A body over `CHUNK_BYTES` has its own quota."""
        buffer, body = self.buffer, self._action.body
        buffered = 0
        if not (self._sink or buffer.has_own_quota):
            buffered = min(buffer.size - buffer.spooled_bytes, CHUNK_BYTES)
            if not (buffer.chunks and buffer.chunks[0] is body):
                buffered += min(len(body), buffered)
        self._reservation.resize(_EXCHANGE_BYTES + buffered + (0 if self._upstream_writable else STALLED_STREAM_BYTES))

    def _notify_progress(self) -> None:
        if self.phase is not RequestBodyPhase.CLOSED:
            self._update_reading()
            if self._progress is not None:
                self._progress.notify_all()
            self.reserve_buffers()

    async def _wait_until(self, predicate: Callable[[], bool], timeout_seconds: float | None) -> bool:
        self._progress = self._progress or AsyncCondition()
        return await self._progress.wait_until(predicate, timeout_seconds)

    def _update_reading(self) -> None:
        buffer = self.buffer
        reading = self._upstream_writable if self._sink else buffer.complete or buffer.size < self._target_bytes
        reading = reading and self._reservation_task is None
        if reading != self._reading and self.phase is not RequestBodyPhase.CLOSED:
            self._reading = reading
            self._agent.set_reading(reading)
