"""Sends each connected sidecar its session's status and its approvals' answers as soon as they change."""

import asyncio
import logging
import time

from outgate.model.base import parse_duration
from outgate.wire import HEARTBEAT_SECONDS
from outgate.wire.review import ApprovalAnswer, SessionStatus
from outgate_review import metrics
from outgate_review.context import ReviewContext, run_periodically
from outgate_review.db import acknowledgements, approvals, sessions
from outgate_review.db.database import ALL_TOPICS
from outgate_review.schemas import ApprovalInfo
from outgate_review.sidecars.connection import PingFrame, SidecarConnection
from outgate_review.sidecars.quota import StorageQuota

log = logging.getLogger(__name__)

_IDS_PER_QUERY = 5000


class StatusPublisher:
    """One task sends every `SessionStatus`, so they cannot be reordered.

    Each is read from the database first, so a replica that has lost its database renews no lease.
    """

    def __init__(self, context: ReviewContext, quota: StorageQuota) -> None:
        self._quota = quota
        self._database = context.database
        self._readers = context.keyring.readers
        self._lease_seconds = parse_duration(context.config.lease)
        self._heartbeat_seconds = min(HEARTBEAT_SECONDS, self._lease_seconds / 3)
        self._connections: dict[str, set[SidecarConnection]] = {}
        self._linked_sessions = context.linked_sessions
        self._stale: set[str] = set()
        self._wakeup = asyncio.Event()
        self._next_heartbeat = 0.0
        self._acknowledged: dict[str, float] = {}
        self._acknowledgement_added = asyncio.Event()
        context.database.subscribers.append(self.invalidate)

    def add(self, connection: SidecarConnection) -> None:
        self._connections.setdefault(connection.cursor.session, set()).add(connection)
        self._linked_sessions.add(connection.cursor.session)
        self.invalidate(connection.cursor.session)

    def remove(self, connection: SidecarConnection) -> None:
        connections = self._connections[connection.cursor.session]
        connections.remove(connection)
        if not connections:
            del self._connections[connection.cursor.session]
            self._linked_sessions.remove(connection.cursor.session)

    def list_connections(self) -> list[SidecarConnection]:
        return self._get_connections(list(self._connections))

    def invalidate(self, topic: str) -> None:
        if topic == approvals.SHARED_APPROVALS_TOPIC:
            for connection in self._get_connections(list(self._connections)):
                if connection.pending_approvals:
                    self.invalidate(connection.cursor.session)
        elif topic == ALL_TOPICS or topic in self._connections:
            self._stale.add(topic)
            self._wakeup.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(run_periodically(self._publish_changes, self._wakeup))
            tasks.create_task(run_periodically(self._save_acknowledgements, self._acknowledgement_added))

    def handle_pong(self, connection: SidecarConnection, payload: bytes) -> None:
        if connection.order_time is not None and payload == connection.order_time.hex().encode():
            self._acknowledged[connection.cursor.session] = connection.order_time
            self._acknowledgement_added.set()

    async def _save_acknowledgements(self) -> float:
        """Acknowledgements that arrive during one commit are batched into the next."""
        if batch := self._acknowledged.copy():
            async with self._database.write() as tx:
                await acknowledgements.save_acknowledgements(tx, batch)
            self._acknowledged = dict(self._acknowledged.items() - batch.items())
        return 3600

    async def _publish_changes(self) -> float:
        stale, self._stale = self._stale, set()
        is_heartbeat = time.monotonic() >= self._next_heartbeat
        session_ids = list(self._connections if is_heartbeat or ALL_TOPICS in stale else stale)
        try:
            # Read answers first and send them last, so that none precedes a revocation from the same commit.
            resolved = await self._load_resolved(session_ids)
            for start in range(0, len(session_ids), _IDS_PER_QUERY):
                await self._publish_statuses(session_ids[start : start + _IDS_PER_QUERY], is_heartbeat)
            self._publish_answers(resolved, session_ids)
        except Exception:
            self._stale |= stale
            raise
        if is_heartbeat:
            self._next_heartbeat = time.monotonic() + self._heartbeat_seconds
        return self._next_heartbeat - time.monotonic()

    async def _publish_statuses(self, session_ids: list[str], is_heartbeat: bool) -> None:
        # Snapshot before the read, so that a sidecar that connects during it is not sent a stale status.
        connections = self._get_connections(session_ids)
        async with self._database.read() as tx:
            locks = await sessions.list_locks(tx)
            revoked = await acknowledgements.get_revocation_times(tx, session_ids)
        for connection in connections:
            cursor = connection.cursor
            lock_time = acknowledgements.get_lock_time(locks, connection.workload.namespace, connection.workload.policy)
            state = lock_time is not None, cursor.session in revoked
            is_over_quota = self._quota.should_stop(cursor.chain.stored_bytes)
            if is_over_quota and not connection.is_over_quota:
                _report_over_quota(connection)
            if is_heartbeat or state != connection.sent_status or is_over_quota != connection.is_over_quota:
                connection.sent_status, connection.is_over_quota = state, is_over_quota
                lease = 0 if is_over_quota else self._lease_seconds
                status = SessionStatus(
                    cursor.session, cursor.stored, self._readers, lease, *state, accepts_policies=True
                )
                connection.send(status)
                connection.first_status_sent.set()
            if (order_time := revoked.get(cursor.session, lock_time)) != connection.order_time:
                connection.order_time = order_time
                if order_time is not None:
                    connection.send(PingFrame(order_time.hex().encode()))

    async def _load_resolved(self, session_ids: list[str]) -> list[ApprovalInfo]:
        pending_ids = list(
            {id for connection in self._get_connections(session_ids) for id in connection.pending_approvals}
        )
        resolved = []
        for start in range(0, len(pending_ids), _IDS_PER_QUERY):
            async with self._database.read() as tx:
                resolved += await approvals.list_resolved(tx, pending_ids[start : start + _IDS_PER_QUERY])
        return resolved

    def _publish_answers(self, resolved: list[ApprovalInfo], session_ids: list[str]) -> None:
        for approval in resolved:
            for connection in self._get_connections(session_ids if approval.isolated_task else [approval.session]):
                if approval.id in connection.pending_approvals:
                    connection.pending_approvals.remove(approval.id)
                    connection.send(ApprovalAnswer(approval.id, approval.status, approval.approvers, approval.comment))

    def _get_connections(self, session_ids: list[str]) -> list[SidecarConnection]:
        return [connection for id in session_ids for connection in self._connections.get(id, ())]


def _report_over_quota(connection: SidecarConnection) -> None:
    workload, stored_bytes = connection.workload, connection.cursor.chain.stored_bytes
    metrics.STORAGE_STOPS.labels(workload.namespace).inc()
    log.error(
        "storage is nearly full: %s/%s holds %d MiB, and has no lease",
        workload.namespace,
        workload.pod,
        stored_bytes >> 20,
    )
