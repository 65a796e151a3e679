"""Registers a sidecar's session. New sessions share a commit, and a known one has a transaction of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from outgate.escaping import escape_control_characters
from outgate.task import Task
from outgate.wire.review import Hello
from outgate_review.approvals import sanitization
from outgate_review.audit import chain_writer
from outgate_review.auth import AuthenticatedPod
from outgate_review.context import ReviewContext, run_periodically
from outgate_review.db import approvals, jobs, sessions
from outgate_review.db.database import Transaction, WriteCategory
from outgate_review.db.group_commit import GroupCommit
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import SessionInfo
from outgate_review.sidecars.connection import SidecarConnection
from outgate_review.sidecars.ingest import ChainCursor

MAX_HELLO_BYTES = 2**18
"""Limit: A sidecar's first message to review. Beyond it, the link is closed."""
_SESSIONS_PER_COMMIT = 128
_SHARED_HELLO_BYTES = 2**14


class _Registration(NamedTuple):
    pod: AuthenticatedPod
    task: Task
    hello: Hello


class SessionRegistrar:
    def __init__(self, context: ReviewContext) -> None:
        self._database = context.database
        self._keyring = context.keyring
        self._new_sessions = GroupCommit(context.database, self._insert_sessions, lambda: None, _SESSIONS_PER_COMMIT)

    async def run(self) -> None:
        await run_periodically(self._new_sessions.commit_queue, self._new_sessions.wakeup)

    async def register_session(self, pod: AuthenticatedPod, hello: Hello) -> SidecarConnection:
        if (hello_bytes := len(msgspec.json.encode(hello))) > MAX_HELLO_BYTES:
            raise RequestError(ErrorReason.MALFORMED, f"Hello is over {MAX_HELLO_BYTES} bytes")
        if (bound_policy := pod.workload.policy) not in ("", hello.policy):
            raise RequestError(
                ErrorReason.FORBIDDEN, f'the pod is bound to the policy "{bound_policy}", not "{hello.policy}"'
            )
        pod = replace(pod, workload=replace(pod.workload, policy=escape_control_characters(hello.policy)))
        task = sanitization.sanitize_task(hello.task)
        may_be_new = hello.oldest.seq == 0 and hello_bytes <= _SHARED_HELLO_BYTES
        if may_be_new and (connection := await self._new_sessions.submit(_Registration(pod, task, hello))):
            return connection
        async with self._database.write(WriteCategory.REGISTRATION) as tx:
            await sessions.insert_sessions(tx, [(pod, task)])
            session = await sessions.get_session(tx, pod.session)
            assert session
            expected = replace(pod.workload, policy=bound_policy or session.workload.policy)
            if approvals.get_identity(session.workload) != approvals.get_identity(expected):
                raise RequestError(ErrorReason.FORBIDDEN, "the session's database row does not match the pod's token")
            chain = await chain_writer.resume_or_open_chain(tx, self._keyring, session, hello)
            cursor = ChainCursor(chain, await approvals.get_in_flight(tx, session.id))
            return SidecarConnection(session, await jobs.register_job(tx, session.id), task, cursor)

    async def _insert_sessions(
        self, tx: Transaction, registrations: Sequence[_Registration]
    ) -> list[SidecarConnection | None]:
        """Return None for each session that exists already, or that an earlier registration in the group creates."""
        first = {registration.pod.session: registration for registration in reversed(registrations)}
        created = await sessions.insert_sessions(tx, [(pod, task) for pod, task, _ in first.values()])
        requests = [chain_writer.ChainRequest(session, first[session.id].hello.key) for session in created]
        chains = await chain_writer.open_chains(tx, self._keyring, requests) if created else []

        def get_job(session: SessionInfo) -> str | None:
            job = first[session.id].pod.job
            return None if job == session.id else job

        await jobs.insert_jobs(tx, {job: session.started for session in created if (job := get_job(session))})
        connections = {
            session.id: SidecarConnection(session, get_job(session), session.task, ChainCursor(chain, {}))
            for session, chain in zip(created, chains, strict=True)
        }
        return [connections.pop(registration.pod.session, None) for registration in registrations]
