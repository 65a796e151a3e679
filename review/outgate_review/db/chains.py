"""Queries for the ledger and for each chain's opening and latest receipt, which are stored as signed lines."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from outgate.records.export_format import Opening
from outgate_review.db import bulk
from outgate_review.db.database import Transaction
from outgate_review.db.tables import chains, sessions
from outgate_review.db.tables import ledger as ledger_table

_NEWEST = sa.select(sa.func.coalesce(sa.func.max(chains.c.number), 0))
_INSERT_CHAINS = bulk.BulkInsert(chains, "number", "session", "namespace", "started", "pruned", "opening", "receipt")
_UPDATE_HEADS = bulk.BulkUpdate(sessions, "chain", "stored")
_UPDATE_RECEIPTS = bulk.BulkUpdate(chains, "receipt", "pruned")
_HEADS = sa.select(sessions.c.id, chains.c.number, chains.c.receipt, sessions.c.bytes).join(
    chains, chains.c.number == sessions.c.chain
)


class ChainRow(msgspec.Struct, frozen=True):
    """`opening` and `receipt` are signed lines that have not been verified yet."""

    number: int
    session: str
    started: float
    opening: bytes
    receipt: bytes


class ChainHead(NamedTuple):
    """The number and receipt of a session's current chain, and the session's storage use."""

    number: int
    receipt: bytes
    stored_bytes: int


async def get_ledger(tx: Transaction) -> tuple[bytes, int]:
    """Return the ledger's line and the number of the newest opening, from one snapshot."""
    line = sa.select(ledger_table.c.line).scalar_subquery()
    [(ledger_line, newest)] = await tx.fetch_rows(sa.select(line, _NEWEST.scalar_subquery()))
    return ledger_line or b"", newest


async def lock_ledger(tx: Transaction) -> tuple[bytes, int]:
    await tx.insert_if_absent(ledger_table, id=1, line=b"")
    await tx.execute(sa.select(ledger_table.c.id).with_for_update())
    return await get_ledger(tx)


async def set_ledger(tx: Transaction, line: bytes) -> None:
    await tx.execute(ledger_table.update().values(line=line))


async def insert_chains(tx: Transaction, new_chains: Sequence[tuple[Opening, bytes, bytes, int]]) -> None:
    """Each chain is its opening, the signed lines of that and of its receipt, and the session's record count."""
    await tx.require_capacity()
    await _INSERT_CHAINS.run(
        tx,
        [
            (opening.number, opening.session, opening.namespace, opening.time / 1e6, False, opening_line, receipt_line)
            for opening, opening_line, receipt_line, _ in new_chains
        ],
    )
    await _UPDATE_HEADS.run(tx, [(opening.number, stored, opening.session) for opening, _, _, stored in new_chains])


async def list_session_chains(tx: Transaction, session: str) -> list[ChainRow]:
    return await tx.fetch_structs(ChainRow, sa.select(chains).filter_by(session=session).order_by(chains.c.number))


async def lock_session(tx: Transaction, session: str) -> tuple[int, int, list[ChainRow]]:
    """Lock the session's row. Return its record count, its stored bytes and its chains."""
    rows = await tx.fetch_rows(sa.select(sessions.c.stored, sessions.c.bytes).filter_by(id=session).with_for_update())
    stored, stored_bytes = rows[0] if rows else (0, 0)
    return stored, stored_bytes, await list_session_chains(tx, session)


async def lock_heads(tx: Transaction, ids: Collection[str]) -> dict[str, ChainHead | None]:
    """Lock sessions without waiting. One that is already locked maps to None, and one with no chain is omitted."""
    rows = await tx.fetch_rows(
        _HEADS.where(bulk.build_in_clause(tx, sessions.c.id, ids)).with_for_update(skip_locked=True)
    )
    heads: dict[str, ChainHead | None] = {
        id: ChainHead(number, receipt, stored_bytes) for id, number, receipt, stored_bytes in rows
    }
    if skipped := [id for id in ids if id not in heads]:
        heads |= {
            row.id: None for row in await tx.fetch_rows(_HEADS.where(bulk.build_in_clause(tx, sessions.c.id, skipped)))
        }
    return heads


async def set_receipts(tx: Transaction, receipts: Mapping[int, bytes], *, pruned: bool) -> None:
    await _UPDATE_RECEIPTS.run(tx, [(line, pruned, number) for number, line in receipts.items()])


async def list_chains(
    tx: Transaction, namespace: str, session: str, after: int, last: int, limit: int
) -> list[ChainRow]:
    """Return chains numbered from `after` + 1 to `last`. An empty `namespace` or `session` matches all."""
    filters = {field: name for field, name in (("namespace", namespace), ("session", session)) if name}
    query = sa.select(chains).filter_by(**filters).where(chains.c.number > after, chains.c.number <= last)
    return await tx.fetch_structs(ChainRow, query.order_by(chains.c.number).limit(limit))
