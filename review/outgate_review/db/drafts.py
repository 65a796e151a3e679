"""Queries for deferred requests: the copies that review can give to another sidecar, their keys and their results."""

import sqlalchemy as sa

from outgate.events import ApprovalStatus
from outgate_review.db.database import Transaction
from outgate_review.db.tables import approvals, draft_keys, drafts

_MAX_LISTED = 1000


async def insert_draft(tx: Transaction, approval_id: str, request: bytes) -> None:
    encrypted = tx.root_keys.encrypt(f"draft {approval_id}", request)
    await tx.insert_if_absent(drafts, approval=approval_id, encrypted=encrypted)


async def get_request(tx: Transaction, approval_id: str) -> bytes | None:
    encrypted = await tx.fetch_scalar(bytes, sa.select(drafts.c.encrypted).filter_by(approval=approval_id))
    return encrypted and tx.root_keys.decrypt(f"draft {approval_id}", encrypted)


async def list_resolved(tx: Transaction) -> list[str]:
    """Return the ids of the drafts whose cards are not pending."""
    query = sa.select(drafts.c.approval).join(approvals, approvals.c.id == drafts.c.approval)
    query = query.where(approvals.c.status != ApprovalStatus.PENDING.value)
    return [row.approval for row in await tx.fetch_rows(query.limit(_MAX_LISTED))]


async def delete_draft(tx: Transaction, approval_id: str) -> None:
    await tx.execute(drafts.delete().filter_by(approval=approval_id))


async def set_sender(tx: Transaction, approval_id: str, session: str) -> None:
    """The approval's row must be locked. No other session can send the request now, so its copy is deleted."""
    await tx.execute(approvals.update().filter_by(id=approval_id).values(sender=session))
    await tx.execute(draft_keys.update().filter_by(approval=approval_id).values(result=None))
    await delete_draft(tx, approval_id)


async def get_key_approval(tx: Transaction, key: str) -> str | None:
    return await tx.fetch_scalar(str, sa.select(draft_keys.c.approval).filter_by(id=key))


async def lock_key(tx: Transaction, key: str, approval_id: str, drop_at: float) -> str:
    """Return the id of the approval that has `key`, which is `approval_id` if the key is new."""
    query = sa.select(draft_keys.c.approval).filter_by(id=key).with_for_update()
    while (holder_id := await tx.fetch_scalar(str, query)) is None:
        await tx.insert_if_absent(draft_keys, id=key, approval=approval_id, drop_at=drop_at)
    return holder_id


async def reassign_key(tx: Transaction, key: str, approval_id: str, drop_at: float) -> None:
    await tx.execute(draft_keys.update().filter_by(id=key).values(approval=approval_id, result=None, drop_at=drop_at))


async def save_result(tx: Transaction, approval_id: str, result: bytes) -> None:
    encrypted = tx.root_keys.encrypt(f"result {approval_id}", result)
    await tx.execute(draft_keys.update().filter_by(approval=approval_id).values(result=encrypted))


async def get_result(tx: Transaction, approval_id: str) -> bytes | None:
    encrypted = await tx.fetch_scalar(bytes, sa.select(draft_keys.c.result).filter_by(approval=approval_id))
    return encrypted and tx.root_keys.decrypt(f"result {approval_id}", encrypted)
