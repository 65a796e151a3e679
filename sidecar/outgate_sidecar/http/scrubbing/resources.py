"""The memory and the worker that a response's scrubbers wait for.

A scrubber is a generator, not a coroutine. To wait, it sets `pending` and yields an empty chunk. The forwarder then
stops reading the upstream, and resumes the generator when `pending` is done.
"""

import asyncio
from collections.abc import Generator

from outgate_sidecar.http.quotas import ByteQuota, Reservation

# Up to this size, a response is covered by its connection's buffers.
UNRESERVED_BYTES = 256 * 1024


class ScrubberResources:
    def __init__(self, quota: ByteQuota) -> None:
        self.pending: asyncio.Future[object] | None = None
        self._quota = quota
        self._optional, self._required = Reservation(quota), Reservation(quota)

    @property
    def is_waiting(self) -> bool:
        return self.pending is not None and not self.pending.done()

    def try_reserve(self, size: int) -> bool:
        """Resize the reservation for buffering that the response can do without."""
        size = size if size > UNRESERVED_BYTES else 0
        if size > self._optional.size and not self._quota.has_capacity(size - self._optional.size):
            return False
        self._optional.resize(size)
        return True

    def reserve(self, size: int) -> Generator[bytes]:
        """Wait for `size` bytes. Pass the most that the response can need: two that grew in steps could deadlock."""
        if size > self._required.size:
            yield from self.wait_for(asyncio.ensure_future(self._required.grow(size)))

    def release(self) -> None:
        """Undo `reserve`."""
        self._required.resize(0)

    def wait_for[Result](self, future: asyncio.Future[Result]) -> Generator[bytes, None, Result]:
        self.pending = future  # type: ignore[assignment]
        while not future.done():
            yield b""
        self.pending = None
        return future.result()

    def close(self) -> None:
        if self.pending is not None and not self.pending.cancel() and not self.pending.cancelled():
            self.pending.exception()  # Marks it as retrieved.
        self._optional.resize(0)
        self.release()
