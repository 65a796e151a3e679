"""Takes over an approved deferred request that no pod has sent."""

import asyncio
import logging

import msgspec

from outgate.events import ApprovalStatus
from outgate.reasons import ActionRefusedError
from outgate.wire.review import ApprovalAnswer, DraftAssignment
from outgate_sidecar.gate.approval_waiter import ApprovalWaiter
from outgate_sidecar.gate.drafts import Draft
from outgate_sidecar.http.deferred import DeferredRequestQueue
from outgate_sidecar.http.quotas import BufferQuotas
from outgate_sidecar.http.request_body import RequestBodyBuffer
from outgate_sidecar.http.streams import RequestHead
from outgate_sidecar.session.session import Session

log = logging.getLogger(__name__)


class DraftReceiver:
    """The draft becomes an approval of this session, and then takes the path of any deferred request.

    Review repeats an assignment until some pod claims it.
    """

    def __init__(
        self, session: Session, waiter: ApprovalWaiter, queue: DeferredRequestQueue, quotas: BufferQuotas
    ) -> None:
        self._session, self._waiter, self._queue, self._quotas = session, waiter, queue, quotas
        self._assignments: asyncio.Queue[DraftAssignment] = asyncio.Queue()

    def add_assignment(self, assignment: DraftAssignment) -> None:
        self._assignments.put_nowait(assignment)

    async def run(self) -> None:
        while assignment := await self._assignments.get():
            await self._session.changed.wait_until(lambda: self._session.get_halt_decision() is None)
            try:
                await self._adopt_draft(assignment)
            except ActionRefusedError as refusal:
                log.error("cannot take over approval %s: %s", assignment.approval, refusal.detail)

    async def _adopt_draft(self, assignment: DraftAssignment) -> None:
        session, approval_id, size = self._session, assignment.approval, len(assignment.body)
        # After a restart, the queue first asks review about a request whose approval this session has used.
        await session.changed.wait_until(
            lambda: session.state.get_approval(approval_id) or not self._queue.is_unresolved(approval_id)
        )
        if session.get_time() >= assignment.expires or self._queue.get_result(approval_id):
            return
        draft = msgspec.msgpack.decode(assignment.request, type=Draft)
        if session.state.get_approval(approval_id) is None:
            self._waiter.adopt_draft(assignment, draft.action)
        self._waiter.handle_answer(ApprovalAnswer(approval_id, ApprovalStatus.APPROVED, assignment.approvers))
        head = RequestHead({}, size, size == 0, False)
        await self._queue.save_request(
            approval_id,
            draft.action,
            head,
            RequestBodyBuffer(self._quotas, True, [assignment.body], size),
            draft.origin,
        )
