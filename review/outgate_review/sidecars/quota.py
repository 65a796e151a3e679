"""Reserves the last free storage for small sessions, so that a session that fills the storage stops only itself.

There are two thresholds. At the first, the session's lease is withheld, which stops its actions. Review still accepts
its records until the second, so that everything it did is stored, but not an unbounded stream of refusals.

Reference: Records / Storage thresholds

A session's size is that of all its records and cards, until it is pruned.

- With under 20% free, a session that is larger than the free space gets no lease, so its agent is denied everything.
  Review still takes its records.
- With under 15% free, a session of over twice the free space is also refused its records and cards. They wait in its
  spool, and go to its log if the pod ends.

Both end once there is room. SQLite's volume is measured every five seconds, and its last 64 MiB, or a tenth of a
smaller volume, is reserved for start-up, login, locks, revocations and pruning. On PostgreSQL the capacity is
`audit.capacityGiB`. Until that is set, a session under 128 MiB is never stopped.
"""

from outgate_review import metrics
from outgate_review.context import ReviewContext
from outgate_review.db import sessions
from outgate_review.db.database import DiskUsage

STOP_FREE_RATIO = 0.2
"""Limit: The free fraction of review's storage. Below it, a session that stores more than is free loses its lease."""
REFUSE_FREE_RATIO = 0.15
MEASURE_INTERVAL_SECONDS = 5.0

DEFAULT_CAPACITY_BYTES = 5 * 2**30
"""Limit: Records and cards on PostgreSQL without `audit.capacityGiB`. Near it, the largest sessions are stopped."""
DEFAULT_SESSION_FLOOR_BYTES = 128 * 2**20
"""Limit: What a session may always store on PostgreSQL without `audit.capacityGiB`. Beyond it, it can be stopped."""


class StorageQuota:
    def __init__(self, context: ReviewContext) -> None:
        self._database = context.database
        self._capacity_gib = context.config.audit.capacity_gib
        self._usages: list[DiskUsage] = []

    def should_stop(self, stored_bytes: int) -> bool:
        return any(free < STOP_FREE_RATIO * size and stored_bytes > free for size, free in self._usages)

    def should_refuse(self, stored_bytes: int) -> bool:
        return any(free < REFUSE_FREE_RATIO * size and stored_bytes > 2 * free for size, free in self._usages)

    async def measure_usage(self) -> float:
        usages = [usage] if (usage := await self._database.get_disk_usage()) else []
        if self._capacity_gib or not usages:
            # PostgreSQL does not report its free space. The default capacity is an assumption, and the database may
            # be far larger, so reaching it must not stop small sessions too.
            size = self._capacity_gib * 2**30 if self._capacity_gib else DEFAULT_CAPACITY_BYTES
            floor = 0 if self._capacity_gib else DEFAULT_SESSION_FLOOR_BYTES
            async with self._database.read() as tx:
                usages.append(DiskUsage(size, max(floor, size - await sessions.get_total_bytes(tx))))
        self._usages = usages
        metrics.STORAGE_FREE.set(min(free / size for size, free in usages))
        return MEASURE_INTERVAL_SECONDS
