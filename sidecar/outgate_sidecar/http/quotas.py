"""The memory and disk that all requests share. When a quota is exhausted, a request waits or fails, not the sidecar."""

from functools import partial
from pathlib import Path

import msgspec

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.event_loop import AsyncCondition

MAX_INSPECTED_BYTES = 32 * 2**20
"""Limit: A request body that a rule inspects. Beyond it, the request is refused with `too-large`."""
MAX_SPOOLED_BYTES = 256 * 2**20
"""Limit: A request body that is held or signed. Beyond it, the request is refused with `too-large`."""
MAX_BUFFERED_BYTES = 64 * 2**20
"""Limit: Data buffered for slow readers, in total. Beyond it, the request gets `too-many`, or its stream is aborted."""
INSPECTION_QUOTA_BYTES = 2 * MAX_INSPECTED_BYTES
"""Limit: Request and response bodies that rules are reading, in total. Beyond it, the next one waits."""
SPOOL_QUOTA_BYTES = 2 * MAX_SPOOLED_BYTES
"""Limit: Request bodies that are held or signed, in total. Beyond it, the request is refused with `too-many`."""
MEMORY_TIMEOUT_SECONDS = 60.0
"""Limit: Wait for memory to read a body, while none is released. Beyond it, the request is refused with `too-many`."""

# What a stream retains when its reader has stopped: a full write buffer, and the read that filled it.
STALLED_STREAM_BYTES = 384 * 1024


def check_inspectable(size: int) -> None:
    if size > MAX_INSPECTED_BYTES:
        detail = f"A rule must inspect this body, and can read at most {MAX_INSPECTED_BYTES >> 20} MiB of one."
        raise ActionRefusedError(Reason.TOO_LARGE, detail)


def is_spoolable(size: int) -> bool:
    return size <= MAX_SPOOLED_BYTES


def check_spoolable(size: int) -> None:
    if not is_spoolable(size):
        detail = f"A body that must be buffered completely can be at most {MAX_SPOOLED_BYTES >> 20} MiB."
        raise ActionRefusedError(Reason.TOO_LARGE, detail)


class ByteQuota:
    def __init__(self, total_bytes: int, purpose: str) -> None:
        self._total_bytes = self._remaining_bytes = total_bytes
        self._purpose = purpose
        self._released, self._release_count = AsyncCondition(), 0

    @property
    def is_half_used(self) -> bool:
        return 2 * self._remaining_bytes <= self._total_bytes

    async def wait_for_capacity(self, size: int) -> None:
        """Return when `size` bytes can be acquired, or when none were released for `MEMORY_TIMEOUT_SECONDS`."""
        while not self.has_capacity(size):
            if not await self._released.wait_until(
                partial(self._has_released, self._release_count), MEMORY_TIMEOUT_SECONDS
            ):
                return

    def _has_released(self, previous_count: int) -> bool:
        return self._release_count > previous_count

    def has_capacity(self, size: int) -> bool:
        return size <= self._remaining_bytes

    def acquire(self, size: int) -> None:
        if size > self._remaining_bytes:
            detail = f"The {self._total_bytes >> 20} MiB for {self._purpose} are in use. Try again later."
            raise ActionRefusedError(Reason.TOO_MANY, detail)
        self._remaining_bytes -= size
        if size < 0:
            self._release_count += 1
            self._released.notify_all()

    def release(self, size: int) -> None:
        self.acquire(-size)


class Reservation(msgspec.Struct, gc=False):
    """One holder's share of a quota."""

    quota: ByteQuota
    size: int = 0

    def resize(self, size: int) -> None:
        """Raise `ActionRefusedError`, and keep the previous size, if the quota has no capacity."""
        if size != self.size:
            self.quota.acquire(size - self.size)
            self.size = size

    async def grow(self, size: int) -> None:
        """Like `resize`, but first wait for the capacity."""
        await self.quota.wait_for_capacity(size - self.size)
        self.resize(size)


class BufferQuotas:
    def __init__(self, spool_directory: Path) -> None:
        spool_directory.mkdir(exist_ok=True)
        self.spool_directory = spool_directory
        self.memory = ByteQuota(INSPECTION_QUOTA_BYTES, "bodies being inspected")
        self.buffers = ByteQuota(MAX_BUFFERED_BYTES, "buffered data")
        self.disk = ByteQuota(SPOOL_QUOTA_BYTES, "bodies being held")
