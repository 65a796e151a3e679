"""Dispatches sidecars' shared-state messages, and publishes changes to jobs, stores and tasks.

Each database read is timestamped when it begins, and a sidecar is never sent an earlier read after a later one. Any
commit after the start of a read triggers another read.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from outgate.wire import task_state
from outgate.wire.shared_state import FromSidecar, StoreSubscription, UsageReport
from outgate_review.context import ReviewContext, run_periodically
from outgate_review.db.database import ALL_TOPICS
from outgate_review.sidecars.connection import SidecarConnection
from outgate_review.sidecars.job_tracker import JobTracker
from outgate_review.sidecars.store_tracker import StoreTracker
from outgate_review.sidecars.task_tracker import TaskTracker


class SharedStatePublisher:
    def __init__(self, context: ReviewContext) -> None:
        self.jobs = JobTracker(context)
        self._stores = StoreTracker(context)
        self._tasks = TaskTracker(context)
        self._stale: set[str] = set()
        self._wakeup = asyncio.Event()
        context.database.subscribers.append(self._on_change)

    @asynccontextmanager
    async def track_connection(self, connection: SidecarConnection) -> AsyncIterator[None]:
        """Send the initial `JobState`, and remove the connection's subscriptions on exit."""
        try:
            await self.jobs.add_connection(connection)
            yield
        finally:
            self.jobs.remove_connection(connection)
            self._stores.remove_connection(connection)
            self._tasks.remove_connection(connection)

    async def handle_message(
        self, connection: SidecarConnection, message: FromSidecar | task_state.FromSidecar
    ) -> None:
        if isinstance(message, UsageReport):
            await self.jobs.handle_report(connection, message)
        elif isinstance(message, StoreSubscription):
            await self._stores.handle_subscription(connection, message)
        else:
            await self._tasks.handle_message(connection, message)

    async def run(self) -> None:
        """Publish from a single task, so that publishing uses at most one database connection."""
        await run_periodically(self._publish_changes, self._wakeup)

    def _on_change(self, topic: str) -> None:
        if topic == ALL_TOPICS or topic in self.jobs.topics or topic in self._stores.topics:
            self._stale.add(topic)
            self._wakeup.set()

    async def _publish_changes(self) -> float:
        stale, self._stale = self._stale, set()
        try:
            for tracker in (self._stores, self.jobs):
                await tracker.publish_changes(
                    [topic for topic in tracker.topics if ALL_TOPICS in stale or topic in stale]
                )
        except Exception:
            self._stale |= stale
            raise
        return 3600
