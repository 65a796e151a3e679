"""Queries for unreviewed writes to stores. A store is updated only while its row is locked."""

import secrets
import time
from collections.abc import Collection
from itertools import groupby
from typing import Any

import msgspec
import sqlalchemy as sa

from outgate.trace import LabelSource, ValueProvenance
from outgate.wire.shared_state import MAX_WRITE_TEXT_BYTES, WriteText
from outgate_review.db.database import Transaction
from outgate_review.db.sessions import filter_namespaces
from outgate_review.db.tables import stores, write_texts, writes
from outgate_review.keys import RootKeyring
from outgate_review.schemas import StoreSummary

MAX_WRITES = 256
"""Limit: Unreviewed writes listed for a store. Beyond it, a new write replaces the last and inherits its labels."""


class WriteRow(msgspec.Struct, frozen=True):
    """`many` is the number of writes that were merged into this one."""

    store: str
    number: int
    many: int
    session: str
    time: float
    target: str
    labels: dict[str, LabelSource]
    encrypted: bytes

    def decrypt_values(self, root_keys: RootKeyring) -> tuple[ValueProvenance, ...]:
        """Return the write's values, or () if no key decrypts them. Labels are stored unencrypted."""
        plaintext = root_keys.decrypt(f"store {self.store}", self.encrypted)
        return msgspec.json.decode(plaintext, type=tuple[ValueProvenance, ...]) if plaintext else ()


def get_topic(store: str) -> str:
    return f"store {store}"


def get_namespace(store: str) -> str:
    return store.partition("/")[0]


async def insert_write(
    tx: Transaction, store: str, session: str, target: str, labels: dict[str, LabelSource], encrypted: bytes
) -> int:
    """Add a write. In a full store it replaces the last write and inherits its labels. Return its number.

    It always gets a new number, so a review of the replaced write cannot clear it.
    """
    await tx.require_capacity()
    await tx.insert_if_absent(stores, id=store, namespace=get_namespace(store), stamp="")
    number = await _update_store(tx, store, written=stores.c.written + 1) or 0
    count = 1
    query = sa.select(writes.c.number, writes.c.many, writes.c.labels).filter_by(store=store)
    for last in await tx.fetch_rows(query.order_by(writes.c.number).offset(MAX_WRITES - 1)):
        for table in (writes, write_texts):
            await tx.execute(table.delete().filter_by(store=store, number=last.number))
        count, labels = count + last.many, labels | last.labels
    row = {"session": session, "time": time.time(), "target": target, "labels": labels, "encrypted": encrypted}
    await tx.insert_if_absent(writes, store=store, number=number, many=count, **row)
    return number


async def insert_text(tx: Transaction, store: str, number: int, text: WriteText, drop_at: float) -> None:
    kept = WriteText(text.data[:MAX_WRITE_TEXT_BYTES], text.is_complete and len(text.data) <= MAX_WRITE_TEXT_BYTES)
    encrypted = tx.root_keys.encrypt(f"write {store} {number}", msgspec.msgpack.encode(kept))
    await tx.insert_if_absent(write_texts, store=store, number=number, drop_at=drop_at, encrypted=encrypted)


async def get_texts(tx: Transaction, store: str) -> dict[int, WriteText]:
    """Return the texts that are still stored, by the number of their write."""
    return {
        row.number: msgspec.msgpack.decode(plaintext, type=WriteText)
        for row in await tx.fetch_rows(sa.select(write_texts).filter_by(store=store))
        if (plaintext := tx.root_keys.decrypt(f"write {store} {row.number}", row.encrypted))
    }


async def delete_expired_texts(tx: Transaction) -> int:
    """Delete a batch of texts past `bodyRetention`, and return its size."""
    expired = sa.select(*write_texts.primary_key).where(write_texts.c.drop_at <= time.time()).limit(MAX_WRITES)
    return (await tx.execute(write_texts.delete().where(sa.tuple_(*write_texts.primary_key).in_(expired)))).rowcount


async def delete_writes(tx: Transaction, store: str, numbers: Collection[int]) -> set[int]:
    """Delete the writes. Return the numbers of those that existed."""
    await _update_store(tx, store)
    await tx.execute(write_texts.delete().filter_by(store=store).where(write_texts.c.number.in_(numbers)))
    delete = writes.delete().filter_by(store=store).where(writes.c.number.in_(numbers))
    return {row.number for row in await tx.fetch_rows(delete.returning(writes.c.number))}


async def get_stamp(tx: Transaction, store: str) -> str:
    """Return the store's version, or "" if no labelled session has written to it."""
    return await tx.fetch_scalar(str, sa.select(stores.c.stamp).filter_by(id=store)) or ""


async def list_unreviewed(tx: Transaction, store: str) -> list[WriteRow]:
    """Return the store's writes, oldest first."""
    query = sa.select(writes).filter_by(store=store)
    return await tx.fetch_structs(WriteRow, query.order_by(writes.c.number))


async def list_summaries(tx: Transaction, namespaces: Collection[str] | None) -> list[StoreSummary]:
    # One row for each distinct label set of a store's writes. An empty store has one row with null labels.
    count, last = sa.func.sum(writes.c.many).label("many"), sa.func.max(writes.c.time).label("last")
    query = sa.select(stores.c.id, writes.c.labels, count, last).outerjoin(writes, writes.c.store == stores.c.id)
    query = query.where(filter_namespaces(stores.c.namespace, namespaces)).group_by(stores.c.id, writes.c.labels)
    summaries = []
    for id, group in groupby(await tx.fetch_rows(query.order_by(stores.c.id)), lambda row: row.id):
        rows = [row for row in group if row.labels]
        summaries.append(
            StoreSummary(
                id=id,
                labels=tuple(sorted({label for row in rows for label in row.labels})),
                unreviewed=sum(int(row.many) for row in rows),
                last=max((row.last for row in rows), default=None),
            )
        )
    return summaries


async def _update_store(tx: Transaction, store: str, **values: Any) -> int | None:
    tx.topics.add(get_topic(store))
    update = stores.update().filter_by(id=store).values(stamp=secrets.token_hex(8), **values)
    return await tx.fetch_scalar(int, update.returning(stores.c.written))
