"""Queries for sealed records. Frames are stored as received, without being unsealed."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from outgate_review.db import bulk
from outgate_review.db.database import Transaction
from outgate_review.db.tables import chains, records, sessions

_RANGES_PER_QUERY = 2000
# The storage that a row uses in addition to its frames.
ROW_OVERHEAD_BYTES = 256


class RecordRange(msgspec.Struct, frozen=True):
    """Consecutive records that advance their chain from `base` to `hash`, with the sidecar's signature of the end."""

    session: str
    chain: int
    first: int
    last: int
    base: bytes
    hash: bytes
    signature: bytes
    frames: bytes

    @property
    def size(self) -> int:
        return len(self.frames) + ROW_OVERHEAD_BYTES


_INSERT_RANGES = bulk.BulkInsert(records, *RecordRange.__struct_fields__)
_UPDATE_ACTIVE_SESSIONS = bulk.BulkUpdate(sessions, "stored", "bytes", "last_active")
_UPDATE_PASSIVE_SESSIONS = bulk.BulkUpdate(sessions, "stored", "bytes")
_RANGES = sa.select(*(records.c[name] for name in RecordRange.__struct_fields__)).order_by(records.c.last)


async def insert_ranges(
    tx: Transaction, ranges: Sequence[RecordRange], stored_bytes: Mapping[str, int], active_sessions: Collection[str]
) -> None:
    """Insert `ranges`. `stored_bytes` is each session's new total. Only `active_sessions` get a new `last_active`."""
    await tx.require_capacity()
    now, stored = time.time(), {record_range.session: record_range.last for record_range in ranges}
    await _INSERT_RANGES.run(tx, list(map(msgspec.structs.astuple, ranges)))
    if rows := [(last, stored_bytes[id], now, id) for id, last in stored.items() if id in active_sessions]:
        await _UPDATE_ACTIVE_SESSIONS.run(tx, rows)
    if passive_rows := [(last, stored_bytes[id], id) for id, last in stored.items() if id not in active_sessions]:
        await _UPDATE_PASSIVE_SESSIONS.run(tx, passive_rows)


async def set_closed(tx: Transaction, session: str, closed: bool) -> None:
    await tx.execute(sessions.update().where(sessions.c.id == session).values(closed=closed))


async def list_session_ranges(
    tx: Transaction, session: str, after: int, last: int, max_bytes: int
) -> tuple[list[RecordRange], bool]:
    """Return the ranges that contain any record from `after` + 1 to `last`, and whether `max_bytes` omitted some."""
    end = sa.select(sa.func.min(records.c.last)).filter_by(session=session).where(records.c.last >= last)
    conditions = records.c.last > after, records.c.last <= sa.func.coalesce(end.scalar_subquery(), last)
    return await _load_ranges(tx, _RANGES.filter_by(session=session).where(*conditions), max_bytes)


async def list_chain_ranges(tx: Transaction, chain: int, after: int, last: int, max_bytes: int) -> list[RecordRange]:
    """Return the ranges after record `after`, up to record `last` or until their size reaches `max_bytes`."""
    session = sa.select(chains.c.session).filter_by(number=chain).scalar_subquery()
    conditions = records.c.session == session, records.c.chain == chain, records.c.last > after, records.c.last <= last
    ranges, _ = await _load_ranges(tx, _RANGES.where(*conditions), max_bytes)
    return ranges


async def _load_ranges(tx: Transaction, query: sa.Select[Any], max_bytes: int) -> tuple[list[RecordRange], bool]:
    query, has_more = await bulk.limit_bytes(tx, query, records.c.frames, max_bytes, _RANGES_PER_QUERY)
    return [RecordRange(*row) for row in await tx.fetch_rows(query)], has_more
