"""Queries for the search index, which can be rebuilt from the records."""

from collections.abc import Collection

import msgspec
import sqlalchemy as sa

from outgate_review.db import bulk
from outgate_review.db.database import Transaction
from outgate_review.db.sessions import filter_namespaces
from outgate_review.db.tables import blocks, sessions

_ORDER = blocks.c.ended, blocks.c.session, blocks.c.number
_BYTES_PER_QUERY = 2**21
_STREAMED_BYTES_PER_QUERY = 2**19
_STREAMED_BLOCKS_PER_QUERY = 1024


class BlockRow(msgspec.Struct, frozen=True):
    """The page after record `number`. `ended` is its last entry's time. `packed` is its entries, encrypted."""

    namespace: str
    session: str
    number: int
    ended: float
    packed: bytes


class SessionSelection(msgspec.Struct, frozen=True):
    """An empty `session` or `policy` selects all. `since` is the earliest time of a session's last activity."""

    session: str
    policy: str
    since: float


async def list_unindexed_sessions(
    tx: Transaction, namespaces: Collection[str] | None, session: str, limit: int
) -> list[tuple[str, str, int, int]]:
    """Return the id, namespace, indexed count and stored count of sessions with unindexed records.

    The order is random, so that replicas share the work.
    """
    query = sa.select(sessions.c.id, sessions.c.namespace, sessions.c.indexed, sessions.c.stored)
    query = query.where(sessions.c.indexed < sessions.c.stored, filter_namespaces(sessions.c.namespace, namespaces))
    return await tx.fetch_rows(
        (query.filter_by(id=session) if session else query).order_by(sa.func.random()).limit(limit)
    )


async def advance_indexed_count(tx: Transaction, session: str, previous: int, indexed: int) -> bool:
    """Compare and set the indexed count. Return False if another replica or retention has changed it."""
    return (
        await tx.execute(sessions.update().filter_by(id=session, indexed=previous).values(indexed=indexed))
    ).rowcount > 0


async def reset_indexed_count(tx: Transaction, session: str) -> None:
    await tx.execute(sessions.update().filter_by(id=session).values(indexed=0))


async def replace_block(tx: Transaction, row: BlockRow, last: int, started: float, secret: bytes) -> None:
    """Store `row`, and delete any other page that starts within it."""
    await tx.require_capacity()
    await tx.execute(
        blocks.delete().filter_by(session=row.session).where(blocks.c.number >= row.number, blocks.c.number < last)
    )
    await tx.insert_if_absent(blocks, **msgspec.structs.asdict(row), last=last, started=started, secret=secret)


async def find_page_start(tx: Transaction, session: str, seq: int) -> tuple[int, bytes] | None:
    """Return the number and encrypted secret of the last page that starts before record `seq` ends."""
    query = sa.select(blocks.c.number, blocks.c.secret).filter_by(session=session).where(blocks.c.number < seq)
    return next(iter(await tx.fetch_rows(query.order_by(blocks.c.number.desc()).limit(1))), None)


async def list_blocks(
    tx: Transaction,
    namespaces: Collection[str] | None,
    session: str,
    times: tuple[float, float],
    last: BlockRow | None,
    limit: int,
) -> list[BlockRow]:
    """Return blocks that overlap `times`, newest first, starting after the row `last`."""
    query = sa.select(blocks.c.namespace, blocks.c.session, blocks.c.number, blocks.c.ended, blocks.c.packed)
    query = query.where(
        filter_namespaces(blocks.c.namespace, namespaces), blocks.c.ended >= times[0], blocks.c.started < times[1]
    )
    if session:
        query = query.filter_by(session=session)
    if last:
        query = query.where(sa.tuple_(*_ORDER) < (last.ended, last.session, last.number))
    query = query.order_by(*(column.desc() for column in _ORDER))
    query, _ = await bulk.limit_bytes(tx, query, blocks.c.packed, _BYTES_PER_QUERY, limit)
    return await tx.fetch_structs(BlockRow, query)


async def list_blocks_by_session(
    tx: Transaction, namespaces: Collection[str] | None, selection: SessionSelection, after: tuple[float, str, int]
) -> list[tuple[float, BlockRow]]:
    """Return the blocks after the key `after`, each with its session's start time, by which they are ordered."""
    order = sessions.c.started, sessions.c.id, blocks.c.number
    query = sa.select(sessions.c.started, *(blocks.c[name] for name in BlockRow.__struct_fields__)).where(
        blocks.c.session == sessions.c.id,
        filter_namespaces(blocks.c.namespace, namespaces),
        sessions.c.last_active >= selection.since,
        sessions.c.started >= after[0],
        sa.tuple_(*order) > after,
    )
    query = query.where(sessions.c.id == selection.session) if selection.session else query
    query = query.where(sessions.c.policy == selection.policy) if selection.policy else query
    query, _ = await bulk.limit_bytes(
        tx, query.order_by(*order), blocks.c.packed, _STREAMED_BYTES_PER_QUERY, _STREAMED_BLOCKS_PER_QUERY
    )
    return [(started, BlockRow(*row)) for started, *row in await tx.fetch_rows(query)]
