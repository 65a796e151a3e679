"""Gives an approved deferred request whose own pod is gone to another sidecar of its policy and service account."""

import math
import time
from collections.abc import Callable, Iterable

from outgate.events import ApprovalStatus
from outgate.wire.review import DraftAssignment
from outgate_review.approvals.bodies import load_body
from outgate_review.approvals.draft_keys import get_answer_expiry, is_same_workload
from outgate_review.context import ReviewContext
from outgate_review.db import approvals, drafts, sessions
from outgate_review.schemas import ApprovalInfo, ExecutionStatus
from outgate_review.sidecars.connection import SidecarConnection

OWN_POD_SECONDS = 3.0
"""Limit: The time in which only its own pod may take an approved deferred request. Then any sidecar of its policy and
service account may.
"""
OFFER_SECONDS = 30.0
"""Limit: The time that a connected sidecar has to claim an approved deferred request. Then the next one is given it."""
POLL_INTERVAL_SECONDS = 1.0


class DraftDispatcher:
    """Each replica offers drafts to its own connections, until one sidecar claims it. See `outgate.wire.drafts`."""

    def __init__(self, context: ReviewContext, list_connections: Callable[[], Iterable[SidecarConnection]]) -> None:
        self._context = context
        self._list_connections = list_connections

    async def dispatch_drafts(self) -> float:
        async with self._context.database.read() as tx:
            ids = await drafts.list_resolved(tx)
        for connection in self._list_connections():
            for id in connection.draft_offer_times.keys() - ids if connection.draft_offer_times else ():
                if time.monotonic() > connection.draft_offer_times[id] + OFFER_SECONDS:
                    del connection.draft_offer_times[id]
        for id in ids:
            async with self._context.database.read() as tx:
                approval = await approvals.get_approval(tx, id)
            if approval and time.time() >= (approval.settled or 0) + OWN_POD_SECONDS:
                await self._dispatch_draft(approval)
        return POLL_INTERVAL_SECONDS

    async def _dispatch_draft(self, approval: ApprovalInfo) -> None:
        expires = get_answer_expiry(approval)
        async with self._context.database.read() as tx:
            is_revoked = await sessions.find_revoked(tx, [approval.session])
        if approval.status is not ApprovalStatus.APPROVED or is_revoked or time.time() >= expires:
            return await self._discard_draft(approval.id)
        candidates = [connection for connection in self._list_connections() if _can_send(connection, approval)]
        if candidates:
            # Its own session is first: a sidecar that was killed before it saved the request needs it too.
            candidates.sort(key=lambda connection: connection.cursor.session != approval.session)
            candidates.sort(key=lambda connection: connection.draft_offer_times.get(approval.id, -math.inf))
            if time.monotonic() >= candidates[-1].draft_offer_times.get(approval.id, -math.inf) + OFFER_SECONDS:
                await self._offer_draft(candidates[0], approval, expires)
        elif not (approval.sender or approval.fate) and time.time() >= (approval.settled or 0) + 2 * OWN_POD_SECONDS:
            async with self._context.database.write() as tx:
                current = await approvals.get_approval(tx, approval.id, lock=True)
                if current and not (current.sender or current.fate):
                    await approvals.set_execution_status(
                        tx, current, ExecutionStatus(state="waiting", time=time.time())
                    )
        return None

    async def _offer_draft(self, connection: SidecarConnection, approval: ApprovalInfo, expires: float) -> None:
        body = await load_body(self._context, approval) or b""
        async with self._context.database.write() as tx:
            current = await approvals.get_approval(tx, approval.id, lock=True)
            request = await drafts.get_request(tx, approval.id)
            if not (current and request and len(body) == approval.body_size):
                return
            if current.fate and current.fate.state == "waiting":
                await approvals.set_execution_status(tx, current, None)
        connection.draft_offer_times[approval.id] = time.monotonic()
        connection.send(DraftAssignment(approval.id, approval.digest, expires, approval.approvers, request, body))

    async def _discard_draft(self, approval_id: str) -> None:
        async with self._context.database.write() as tx:
            approval = await approvals.get_approval(tx, approval_id, lock=True)
            await drafts.delete_draft(tx, approval_id)
            if approval and approval.status is ApprovalStatus.APPROVED and approval.sender is None:
                await approvals.set_execution_status(tx, approval, ExecutionStatus(state="unused", time=time.time()))


def _can_send(connection: SidecarConnection, approval: ApprovalInfo) -> bool:
    return (
        connection.accepts_drafts
        and connection.sent_status == (False, False)
        and not connection.is_over_quota
        and is_same_workload(connection.workload, approval.workload)
    )
