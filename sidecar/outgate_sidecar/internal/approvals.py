"""Reports the status of an approval to the agent."""

import re
from time import monotonic

from outgate.events import ApprovalStatus
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import Approval
from outgate.wire.drafts import DraftStatus
from outgate_sidecar.http.deferred import DeferredRequestQueue
from outgate_sidecar.http.draft_results import UnknownOutcome
from outgate_sidecar.session.session import Session

# Shorter than common client timeouts.
LONG_POLL_SECONDS = 25.0
"""Limit: Default wait of `?wait` and `wait_for_approval`. Beyond it, the reply has the status `pending`."""

_OUTCOME_UNKNOWN = (
    "The outcome is unknown: the sidecar was interrupted while sending this request, and will not send it again. "
    "Check whether it took effect before you repeat it."
)
_NEXT_STEP_BY_STATUS = {
    ApprovalStatus.PENDING: "Nobody has answered yet. Wait for it again.",
    ApprovalStatus.APPROVED: "Send the same request again. It will pass once.",
    ApprovalStatus.DENIED: "A person denied this action. Do not try it another way.",
    ApprovalStatus.EXPIRED: "Nobody approved this action in time, and it was not sent.",
}


async def get_approval_status(
    session: Session, deferred_queue: DeferredRequestQueue, approval_id: str, timeout_seconds: float
) -> dict[str, object]:
    """Wait up to `timeout_seconds` for an answer and, for a deferred request, its response.

    Raise `ActionRefusedError` if `approval_id` is unknown.
    """

    def is_resolved() -> bool:
        approval = session.state.get_approval(approval_id)
        return not deferred_queue.is_unresolved(approval_id) and (
            approval is None or approval.status is not ApprovalStatus.PENDING
        )

    deadline = monotonic() + timeout_seconds
    await session.changed.wait_until(lambda: is_resolved() or session.get_halt_decision(), timeout_seconds)
    result = deferred_queue.get_result(approval_id) if approval_id.isalnum() and len(approval_id) <= 64 else None
    is_unresolved = deferred_queue.is_unresolved(approval_id)
    approval: Approval | DraftStatus | None
    approval = session.state.get_approval(approval_id)
    # A deferred approval is not in the queue if the sidecar was killed before it saved the request.
    is_shared = approval is None or (
        approval.deferred and approval.status in (ApprovalStatus.PENDING, ApprovalStatus.APPROVED)
    )
    if is_shared and not (result or is_unresolved) and re.fullmatch("[0-9a-f]{20}", approval_id):
        shared = await deferred_queue.follower.wait_for_status(approval_id, deadline)
        approval, is_unresolved = shared if shared.approval else None, shared.is_unresolved
        if shared.result is not None:
            result = deferred_queue.follower.accept_result(approval_id, shared)
    if isinstance(result, UnknownOutcome):
        return {"id": approval_id, "status": "unknown", "next": _OUTCOME_UNKNOWN}
    if result:
        response = {"status": result.status, "body": result.body.decode(errors="replace"), "cut": result.cut}
        return {"id": approval_id, "status": "sent", "response": response, "next": "Do not send it again."}
    if not is_resolved() and (halt_decision := session.get_halt_decision()):
        raise halt_decision.to_error()
    if is_unresolved:
        return {
            "id": approval_id,
            "status": ApprovalStatus.PENDING,
            "next": "It will be sent once approved. Wait for it again.",
        }
    if approval is None:
        raise ActionRefusedError(
            Reason.NOT_FOUND, "This session has no such approval. It may have been used, or have lapsed."
        )
    return {
        "id": approval_id,
        "status": approval.status,
        "comment": approval.comment,
        "next": _NEXT_STEP_BY_STATUS[approval.status],
    }
