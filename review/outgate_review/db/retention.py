"""Queries that delete expired data. Locks and revocations are never deleted."""

from collections.abc import Collection

import sqlalchemy as sa

from outgate_review.db import bulk
from outgate_review.db.chains import ChainRow
from outgate_review.db.database import Transaction
from outgate_review.db.records import ROW_OVERHEAD_BYTES
from outgate_review.db.tables import (
    approval_grants,
    approvals,
    blocks,
    bodies,
    chains,
    drafts,
    history,
    notices,
    records,
    sessions,
)

# SQLite logs every page that it overwrites, so a transaction must fit in the volume's reserve.
_BYTES_PER_DELETE = 2**20
_ROWS_PER_DELETE = 500
_CARDS_PER_DELETE = 8


async def list_idle_sessions(tx: Transaction, cutoff: float, after: str, limit: int) -> list[str]:
    """Return unpruned sessions whose whole job has been inactive since `cutoff`."""
    job_members = sessions.alias()
    active = sa.exists().where(job_members.c.family == sessions.c.family, job_members.c.last_active >= cutoff)
    unpruned = sa.exists().where(chains.c.session == sessions.c.id, ~chains.c.pruned)
    query = sa.select(sessions.c.id).where(sessions.c.id > after, sessions.c.last_active < cutoff, unpruned, ~active)
    return [row.id for row in await tx.fetch_rows(query.order_by(sessions.c.id).limit(limit))]


async def mark_linked(tx: Transaction, ids: Collection[str], time: float) -> None:
    """Skip locked rows, which are being written and are therefore not idle."""
    query = sa.select(sessions.c.id).where(bulk.build_in_clause(tx, sessions.c.id, ids))
    unlocked = query.with_for_update(skip_locked=True)
    await tx.execute(sessions.update().where(sessions.c.id.in_(unlocked)).values(last_linked=time))


async def start_pruning(tx: Transaction, session: str) -> None:
    stored = sessions.c.stored
    await tx.execute(sessions.update().filter_by(id=session).values(indexed=stored, pruning_until=stored))


async def list_partly_pruned(tx: Transaction) -> list[str]:
    query = sa.select(sessions.c.id).where(sessions.c.pruning_until.is_not(None))
    return [row.id for row in await tx.fetch_rows(query)]


async def delete_pruned_batch(tx: Transaction, session: str) -> bool:
    """Delete a batch of a pruned session's index, records or resolved cards. Return whether more remain."""
    query = sa.select(sessions.c.pruning_until, sessions.c.stored).filter_by(id=session).with_for_update()
    last, stored = next(iter(await tx.fetch_rows(query)), (None, 0))
    if last is None:
        return False
    for table, key, payload in (
        (blocks, blocks.c.number, blocks.c.packed),
        (records, records.c.last, records.c.frames),
    ):
        pruned = sa.select(key).filter_by(session=session).where(table.c.last <= last).order_by(key)
        batch, has_more = await bulk.limit_bytes(tx, pruned, payload, _BYTES_PER_DELETE, _ROWS_PER_DELETE)
        await tx.execute(table.delete().filter_by(session=session).where(key.in_(batch)))
        if has_more:
            return True
    # A session that has resumed writing keeps its cards until it is pruned again.
    if stored == last and await _delete_cards(tx, session):
        return True
    size = sa.func.coalesce(sa.func.sum(sa.func.length(records.c.frames) + ROW_OVERHEAD_BYTES), 0)
    remaining_bytes = sa.select(size).where(records.c.session == session).scalar_subquery()
    await tx.execute(sessions.update().filter_by(id=session).values(pruning_until=None, bytes=remaining_bytes))
    return False


async def _delete_cards(tx: Transaction, session: str) -> bool:
    """Delete a batch of resolved cards. Return whether more may remain."""
    resolved = sa.select(approvals.c.id).filter_by(session=session).where(approvals.c.settled.is_not(None))
    ids = [row.id for row in await tx.fetch_rows(resolved.limit(_CARDS_PER_DELETE))]
    dependent_columns = [table.c.approval for table in (approval_grants, drafts, notices, bodies)]
    for column in (*dependent_columns, approvals.c.id) if ids else ():
        await tx.execute(column.table.delete().where(column.in_(ids)))
    return len(ids) == _CARDS_PER_DELETE


async def delete_chain(tx: Transaction, row: ChainRow, cutoff: float) -> bool:
    """Delete the chain, and its session if that has no later chain.

    Return False if its receipt has changed, its records are still being deleted, or it was linked since `cutoff`.
    """
    is_in_use = (sessions.c.last_linked >= cutoff) | sessions.c.pruning_until.is_not(None)
    query = sa.select(is_in_use).where(sessions.c.id == row.session).with_for_update()
    if await tx.fetch_scalar(bool, query):
        return False
    if not (await tx.execute(chains.delete().filter_by(number=row.number, receipt=row.receipt))).rowcount:
        return False
    await tx.execute(records.delete().filter_by(session=row.session, chain=row.number))
    await tx.execute(sessions.delete().filter_by(id=row.session, chain=row.number))
    return True


async def delete_history(tx: Transaction, cutoff: float) -> bool:
    """Delete a batch of entries. Return whether more may remain."""
    batch = sa.select(history.c.id).where(history.c.time < cutoff).limit(_ROWS_PER_DELETE)
    return (await tx.execute(history.delete().where(history.c.id.in_(batch)))).rowcount == _ROWS_PER_DELETE
