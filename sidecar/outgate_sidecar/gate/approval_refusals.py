"""The refusals that tell an agent the status of an approval."""

from outgate import events
from outgate.events import ApprovalStatus
from outgate.pod import INTERNAL_HOST
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import Approval
from outgate_sidecar.session.session import Session

# Review sends a revocation before the answer that caused it, so that the agent cannot act between the two.
_STOP_ANSWER_TIMEOUT_SECONDS = 0.5


def check_approved(session: Session, approval_id: str) -> None:
    """Raise `ActionRefusedError` unless the approval is granted and unused."""
    approval = session.state.get_approval(approval_id)
    if approval is None:
        raise create_used_refusal(approval_id)
    if approval.status is ApprovalStatus.PENDING:
        raise create_pending_refusal(approval_id)
    if approval.status is ApprovalStatus.DENIED:
        raise create_denied_refusal(approval_id, approval.comment)
    if approval.status is ApprovalStatus.EXPIRED:
        # Retire the approval: its current waiters get `approval-expired`, and a later request creates a new card.
        session.record_with_retry(events.Retired(approval_id))
        raise create_expired_refusal(approval_id)


def create_denied_refusal(approval_id: str, comment: str) -> ActionRefusedError:
    detail = "A person denied this action." + (f" They said: {comment}" if comment else "")
    return ActionRefusedError(Reason.APPROVAL_DENIED, detail, approval=approval_id)


def create_expired_refusal(approval_id: str) -> ActionRefusedError:
    return ActionRefusedError(Reason.APPROVAL_EXPIRED, "Nobody approved this action in time.", approval=approval_id)


async def add_stop_comment(session: Session, refusal: ActionRefusedError) -> ActionRefusedError:
    """Return `refusal`, with the comment of the latest denial if the session is revoked. Tasks' are not disclosed."""
    if refusal.reason is not Reason.REVOKED or not session.state.revoked:
        return refusal

    def select_approvals(status: ApprovalStatus) -> list[Approval]:
        return [approval for approval in session.state.approvals if approval.status is status and not approval.task]

    await session.changed.wait_until(lambda: not select_approvals(ApprovalStatus.PENDING), _STOP_ANSWER_TIMEOUT_SECONDS)
    denials = [approval for approval in select_approvals(ApprovalStatus.DENIED) if approval.approvers]
    if denials and (comment := max(denials, key=lambda approval: approval.expires).comment):
        return ActionRefusedError(refusal.reason, f"{refusal.detail} The last person to deny an action said: {comment}")
    return refusal


def create_used_refusal(approval_id: str) -> ActionRefusedError:
    detail = "An identical request used this approval and was sent. This one was not."
    return ActionRefusedError(Reason.APPROVAL_USED, detail, approval=approval_id)


def create_pending_refusal(approval_id: str) -> ActionRefusedError:
    detail = (
        f"This action is waiting for a person. GET http://{INTERNAL_HOST}/approvals/{approval_id}?wait "
        "until its status is approved, then send the same request again."
    )
    return ActionRefusedError(Reason.APPROVAL_PENDING, detail, approval=approval_id)


def create_deferred_refusal(approval_id: str) -> ActionRefusedError:
    detail = (
        "This action is waiting for a person, and will be sent if they approve. Do not send it again. "
        f"GET http://{INTERNAL_HOST}/approvals/{approval_id}?wait gives the result."
    )
    return ActionRefusedError(Reason.APPROVAL_DEFERRED, detail, approval=approval_id)
