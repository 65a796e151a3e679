"""Serves the messages of `outgate.wire.drafts`."""

import time
from typing import Literal

from outgate.events import ApprovalStatus
from outgate.wire import drafts as wire
from outgate_review.approvals.draft_keys import compute_draft_key, is_joinable, is_same_workload
from outgate_review.db import approvals, drafts, sessions
from outgate_review.db.database import Database, Transaction
from outgate_review.schemas import ApprovalInfo, ExecutionStatus
from outgate_review.sidecars.connection import SidecarConnection

# The time between a sender's outcome record and its result.
_RESULT_DELAY_SECONDS = 10.0


async def handle_draft_message(database: Database, connection: SidecarConnection, message: wire.FromSidecar) -> None:
    session, is_granted = connection.cursor.session, False
    async with database.read() if isinstance(message, wire.DraftQuery) else database.write() as tx:
        if isinstance(message, wire.DraftQuery):
            approval = await _find_approval(tx, connection, message)
        else:
            approval = await approvals.get_approval(tx, message.approval, lock=True)
            if not (approval and approval.deferred and is_same_workload(approval.workload, connection.workload)):
                approval = None
            elif isinstance(message, wire.DraftClaim):
                is_granted = await _claim_draft(tx, approval, session, message.intent)
            elif approval.sender == session:
                await drafts.save_result(tx, approval.id, message.result)
        reply = wire.DraftStatus(ask=message.ask)
        if approval:
            sender: Literal["none", "self", "other"] = "other" if approval.sender else "none"
            reply = wire.DraftStatus(
                ask=message.ask,
                approval=approval.id,
                status=approval.status,
                comment=approval.comment,
                sender="self" if is_granted or approval.sender == session else sender,
                is_granted=is_granted,
                result=await _get_result(tx, approval) if isinstance(message, wire.DraftQuery) else None,
            )
    connection.send(reply)


async def _find_approval(tx: Transaction, connection: SidecarConnection, query: wire.DraftQuery) -> ApprovalInfo | None:
    digests = query.digests
    if query.approval and (named := await approvals.get_approval(tx, query.approval)):
        if named.sender == connection.cursor.session:
            return named
        digests = (named.digest,)
    for digest in digests:
        approval_id = await drafts.get_key_approval(tx, compute_draft_key(connection.workload, connection.task, digest))
        approval = await approvals.get_approval(tx, approval_id) if approval_id else None
        if (
            approval
            and query.approval in (None, approval.id)
            and approval.digest == digest
            and is_same_workload(approval.workload, connection.workload)
            and is_joinable(approval)
        ):
            return approval
    return None


async def _claim_draft(tx: Transaction, approval: ApprovalInfo, session: str, intent: int | None) -> bool:
    """A claim whose reply was lost is granted again. So is a sender's next claim after it refused the request."""
    if approval.sender == session and not (approval.fate and approval.fate.state == "unused"):
        return intent is not None and (await approvals.get_in_flight(tx, session)).get(intent) == approval.id
    if (
        approval.sender not in (None, session)
        or approval.status is not ApprovalStatus.APPROVED
        or not is_joinable(approval)
        or await sessions.find_revoked(tx, [approval.session])
    ):
        return False
    await drafts.set_sender(tx, approval.id, session)
    execution = ExecutionStatus(state="unused" if intent is None else "sent", time=time.time())
    await approvals.set_execution_status(tx, approval, execution, intent)
    return True


async def _get_result(tx: Transaction, approval: ApprovalInfo) -> bytes | None:
    """Return empty bytes once the sender can no longer be expected to report a result."""
    if not (approval.sender and approval.fate):
        return None
    result = await drafts.get_result(tx, approval.id)
    timeout_seconds = _RESULT_DELAY_SECONDS + (wire.SEND_TIMEOUT_SECONDS if approval.fate.state == "sent" else 0)
    return b"" if result is None and time.time() > approval.fate.time + timeout_seconds else result
