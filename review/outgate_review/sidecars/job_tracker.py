"""Stores each session's labels, and sends each pod of a job the labels and usage of the others.

Reference: Containment / A Job's pod that ends with its records unclosed

A killed sidecar may not have reported its last label. So when a pod is gone with no closing record, or its last records
are imported from its log, every other pod of its Job takes each label that the policy can give.

A pod is gone when the API server no longer has it, or reports it `Succeeded` or `Failed`. Review asks when a pod of the
Job connects, and every 15 s while one is connected. If the API server does not answer, the new pod waits. Retention
never deletes a Job's totals.
"""

import asyncio
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from outgate.containment import task_tokens
from outgate.wire.shared_state import JobState, UsageReport
from outgate_review import metrics
from outgate_review.approvals import sanitization
from outgate_review.context import ReviewContext
from outgate_review.db import jobs, model_usage
from outgate_review.sidecars.connection import SidecarConnection

# The interval between checks for terminated pods among a job's sessions that are not connected to this replica.
POLL_INTERVAL_SECONDS = 15.0
_MAX_CONCURRENT_POLLS = 16
_IDS_PER_QUERY = 500


@dataclass(eq=False)
class _JobMember:
    connection: SidecarConnection
    job: str | None
    state: JobState
    read_at: float = 0.0
    is_initialized: bool = False
    labels: set[str] = field(default_factory=set)

    @property
    def session(self) -> str:
        return self.connection.cursor.session


class JobTracker:
    def __init__(self, context: ReviewContext) -> None:
        self._context = context
        self._database = context.database
        self._task_key = task_tokens.derive_public_key(context.root_key.derive_task_seed())
        self._members: dict[SidecarConnection, _JobMember] = {}
        self._poll_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_POLLS)
        self.topics: dict[str, set[_JobMember]] = {}

    async def add_connection(self, connection: SidecarConnection) -> None:
        session, job, workload = connection.session_at_registration, connection.job, connection.workload
        initial_state = JobState(
            labels={},
            spent={},
            started=session.started,
            job=job is not None,
            unclosed=False,
            task_key=self._task_key,
            workload=f"{workload.namespace}/{workload.service_account}",
        )
        member = self._members[connection] = _JobMember(connection, job, initial_state)
        self._count_labels(member, set(session.labels))
        if job:
            self.topics.setdefault(jobs.get_topic(job), set()).add(member)
            await self._detect_terminated_pods(job)
            await self._refresh_members([member])
        member.is_initialized = True
        connection.send(member.state)

    def remove_connection(self, connection: SidecarConnection) -> None:
        if not (member := self._members.pop(connection, None)):
            return
        for label in member.labels:
            metrics.TAINTED_SESSIONS.labels(connection.workload.namespace, label).dec()
        if member.job:
            self.topics[topic := jobs.get_topic(member.job)].remove(member)
            if not self.topics[topic]:
                del self.topics[topic]

    async def handle_report(self, connection: SidecarConnection, report: UsageReport) -> None:
        """Read the reply after the commit, so that of two concurrent reports at least one sees the other."""
        member, labels = self._members[connection], sanitization.sanitize_labels(report.labels)
        if report.spent or not labels.keys() <= member.labels:
            async with self._database.write() as tx:
                await jobs.add_usage(tx, member.session, member.job, labels, report.spent)
            self._count_labels(member, set(labels))
        if report.model_usage:
            async with self._database.write() as tx:
                await model_usage.store_rows(tx, member.session, connection.workload, report.model_usage)
        if report.ask:
            await self._refresh_members([member])
            connection.send(replace(member.state, ask=report.ask))

    async def publish_changes(self, topics: list[str]) -> None:
        members = [member for topic in topics for member in self.topics[topic]]
        for start in range(0, len(members), _IDS_PER_QUERY):
            await self._refresh_members(members[start : start + _IDS_PER_QUERY])

    async def poll_pods(self) -> float:
        """Detect pods that terminate while another pod of their job is running."""
        for job in {member.job for member in self._members.values() if member.job}:
            await self._detect_terminated_pods(job)
        return POLL_INTERVAL_SECONDS

    async def _refresh_members(self, members: list[_JobMember]) -> None:
        read_at = time.monotonic()
        async with self._database.read() as tx:
            rows = await jobs.get_job_totals(tx, [member.session for member in members])
        for member in members:
            if (row := rows.get(member.session)) and read_at >= member.read_at:
                state = replace(
                    member.state,
                    # Omit its own labels: it may confine them to one task, but would apply these to the whole session.
                    labels={label: origin for label, origin in row.labels.items() if label not in row.own_labels},
                    spent=jobs.combine_spending(row.spent, row.own_spent, -1),
                    started=row.started,
                    unclosed=row.unclosed,
                )
                if member.is_initialized and state != member.state:
                    member.connection.send(state)
                member.state, member.read_at = state, read_at

    async def _detect_terminated_pods(self, job: str) -> None:
        """Ask the API server about unconnected sessions, since a pod may be connected to another replica."""
        async with self._database.read() as tx:
            unclosed = await jobs.list_unclosed_sessions(tx, job)
        connected = {member.session for member in self.topics.get(jobs.get_topic(job), ())}
        for session in unclosed.keys() - connected:
            async with self._poll_semaphore:
                is_terminated = await self._context.auth.is_pod_terminated(session, unclosed[session])
            if is_terminated:
                async with self._database.write() as tx:
                    await jobs.mark_unclosed(tx, job, session)

    def _count_labels(self, member: _JobMember, labels: set[str]) -> None:
        for label in labels - member.labels:
            metrics.TAINTED_SESSIONS.labels(member.connection.workload.namespace, label).inc()
        member.labels |= labels
