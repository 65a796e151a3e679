"""Approval grants: an approver covers further actions like one card's, and review approves their cards by itself."""

import hashlib
import time

import msgspec
from msgspec.structs import replace

from outgate.events import ApprovalStatus
from outgate_review.db import approval_grants, approvals
from outgate_review.db.database import Transaction
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import ApprovalInfo, GrantStatus, Vote, VoteRequest, VoteType


def get_requested_uses(approval: ApprovalInfo, request: VoteRequest) -> int:
    """Return how many further actions `request` covers. Raise `RequestError` if the card offers fewer."""
    offer = approval.grant_offer
    if request.uses is None:
        return offer.max_uses if offer and offer.is_default and request.decision is VoteType.APPROVE else 0
    if request.uses and request.decision is not VoteType.APPROVE:
        raise RequestError(ErrorReason.MALFORMED, f"uses={request.uses} is valid only with the decision approve")
    if request.uses and offer is None:
        raise RequestError(
            ErrorReason.MALFORMED,
            "this card offers no grant: its rule has no approvalGrant, or a signal, a ceiling, a batch or an everyUse "
            "credential excludes one",
        )
    if offer and request.uses > offer.max_uses:
        raise RequestError(ErrorReason.MALFORMED, f"uses={request.uses} is above the rule's maxUses={offer.max_uses}")
    return request.uses


async def create_grant(tx: Transaction, approval: ApprovalInfo, votes: tuple[Vote, ...]) -> None:
    """Create the grant that all of `votes` agree on, if any, and apply it to the cards that are pending."""
    if approval.grant_offer and (uses := min(vote.uses for vote in votes)):
        scope = _compute_scope(approval)
        status = GrantStatus(uses=uses, used=0, expires=time.time() + approval.grant_offer.ttl_seconds)
        await approval_grants.save_grant(tx, approval.id, scope, status)
        for pending in await approvals.lock_related_pending(tx, approval):
            if _compute_scope(pending) == scope and pending.expires > time.time():
                await apply_grant(tx, pending.id)


async def withdraw_grant(tx: Transaction, approval: ApprovalInfo, user_name: str) -> None:
    scope = _compute_scope(approval)
    status = await approval_grants.lock_grant(tx, approval.id, scope)
    if status is None or not status.is_usable:
        raise RequestError(ErrorReason.SETTLED, "this card has no grant that is still usable")
    await approval_grants.save_grant(tx, approval.id, scope, replace(status, withdrawn_by=user_name))
    tx.topics.add(approval.session)


async def apply_grant(tx: Transaction, approval_id: str) -> ApprovalInfo | None:
    """Approve the pending card `approval_id` if a grant covers it, and return it then."""
    approval = await approvals.get_approval(tx, approval_id, lock=True)
    if approval is None or approval.grant_offer is None or approval.status is not ApprovalStatus.PENDING:
        return None
    scope = _compute_scope(approval)
    for source_id in await approval_grants.list_usable(tx, scope):
        status = await approval_grants.lock_grant(tx, source_id, scope)
        source = await approvals.get_approval(tx, source_id)
        if status and status.is_usable and source and source.status is ApprovalStatus.APPROVED:
            await approval_grants.save_grant(tx, source_id, scope, replace(status, used=status.used + 1))
            votes = tuple(replace(vote, comment="", uses=0, grant=source_id) for vote in source.votes)
            await approvals.resolve_approval(tx, approval, ApprovalStatus.APPROVED, "", votes=votes)
            return await approvals.get_approval(tx, approval_id)
    return None


def _compute_scope(approval: ApprovalInfo) -> str:
    """The sidecar supplies only the key and the task's ids, so it cannot reach the grant of another workload."""
    workload, key = approval.workload, approval.grant_offer and approval.grant_offer.key
    fields = workload.namespace, workload.policy, workload.service_account, approval.task_ids or approval.session, key
    return hashlib.sha256(msgspec.json.encode(fields)).hexdigest()
