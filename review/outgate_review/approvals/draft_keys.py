"""One card for each deferred request of a workload, whichever of its pods make that request."""

import hashlib
import time

import msgspec

from outgate.events import ApprovalStatus
from outgate.model.base import parse_duration
from outgate.task import Task
from outgate_review.db import approvals, drafts
from outgate_review.db.database import Transaction
from outgate_review.schemas import ApprovalInfo, Workload


def compute_draft_key(workload: Workload, task: Task, digest: str) -> str:
    """`task` is the pod's and `digest` covers the action's, so a response is never shared between two tasks."""
    return hashlib.sha256(msgspec.json.encode((_get_workload_key(workload), task, digest), order="sorted")).hexdigest()


def is_same_workload(first: Workload, second: Workload) -> bool:
    return _get_workload_key(first) == _get_workload_key(second)


def _get_workload_key(workload: Workload) -> tuple[str, ...]:
    return workload.namespace, workload.policy, workload.service_account


def get_answer_expiry(approval: ApprovalInfo) -> float:
    """`settled` is not authenticated, so a database writer could postpone it. The card's expiry bounds it."""
    return min(approval.settled or 0, approval.expires) + parse_duration(approval.terms.expires_after)


def is_joinable(approval: ApprovalInfo) -> bool:
    """Whether a repeat of the request gets this card's status. Otherwise it gets a new card."""
    if approval.status is ApprovalStatus.PENDING:
        return True
    is_abandoned = approval.fate and approval.fate.state == "unused" and not approval.sender
    is_expired = approval.status is ApprovalStatus.EXPIRED or time.time() >= get_answer_expiry(approval)
    return not (is_abandoned or is_expired)


async def acquire_draft_key(tx: Transaction, key: str, new_approval: approvals.NewApproval) -> bool:
    """Assign `key` to `new_approval` and return True, unless another card that is joinable has it."""
    drop_at = new_approval.expires + parse_duration(new_approval.request.terms.expires_after)
    holder_id = await drafts.lock_key(tx, key, new_approval.id, drop_at)
    if holder_id == new_approval.id or await approvals.get_approval(tx, new_approval.id):
        return True
    if (holder := await approvals.get_approval(tx, holder_id)) and is_joinable(holder):
        return False
    await drafts.reassign_key(tx, key, new_approval.id, drop_at)
    return True
