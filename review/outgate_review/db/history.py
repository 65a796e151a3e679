"""Queries for the history of users' actions, for page logins, and for the nonces of signed messages."""

import hashlib
import time
from collections.abc import Collection

import sqlalchemy as sa

from outgate_review.db.database import Transaction
from outgate_review.db.row_authentication import RowAuthenticator
from outgate_review.db.sessions import filter_namespaces
from outgate_review.db.tables import contains_field, history, logins, nonces
from outgate_review.schemas import HistoryEntry, User

# A signature is valid for five minutes either side of its timestamp, but a sender may re-sign retries for days.
_NONCE_TTL_SECONDS = 7 * 86400
"""Limit: The time for which a signed message's id is stored against replay. Its signature expires after 5 minutes."""
_CLOCK_SKEW_SECONDS = 2
_MAX_SKEWED_ENTRIES = 8
_LOGIN_MAC = RowAuthenticator(logins, "hash", "person", "drop_at")


async def insert_entry(tx: Transaction, entry: HistoryEntry) -> None:
    if entry.refused and not await tx.has_capacity():
        return
    row = {"time": entry.time, "namespace": entry.namespace, "approval": entry.approval, "entry": entry}
    await tx.execute(history.insert(), row)


async def list_entries(
    tx: Transaction, namespaces: Collection[str] | None, approval: str | None, before: float, limit: int
) -> list[HistoryEntry]:
    """A lock on everything concerns every namespace, so its entries are listed for all of them."""
    is_visible = filter_namespaces(history.c.namespace, namespaces)
    if namespaces:
        is_visible |= (history.c.namespace == "") & _filter_actions("lock everything", "unlock everything")
    query = sa.select(history.c.entry).where(is_visible, history.c.time < before)
    if approval:
        query = query.where(history.c.approval == approval)
    return [row.entry for row in await tx.fetch_rows(query.order_by(history.c.time.desc()).limit(limit))]


async def has_entry(tx: Transaction, entry: HistoryEntry) -> bool:
    """Return whether the user of `entry` has done its action before."""
    query = sa.select(history.c.entry).filter_by(namespace=entry.namespace).where(_filter_actions(entry.did))
    return any(row.entry.by == entry.by for row in await tx.fetch_rows(query))


async def find_nearest_entry(tx: Transaction, actions: Collection[str], timestamp: float) -> HistoryEntry | None:
    """Return the last of `actions` before `timestamp`, which is on another machine's clock."""
    query = sa.select(history.c.entry).where(
        history.c.time < timestamp + _CLOCK_SKEW_SECONDS, _filter_actions(*actions)
    )
    rows = await tx.fetch_rows(query.order_by(history.c.time.desc()).limit(_MAX_SKEWED_ENTRIES))
    return min((row.entry for row in rows), key=lambda entry: abs(entry.time - timestamp), default=None)


def _filter_actions(*actions: str) -> sa.ColumnElement[bool]:
    """Match entries that were not refused and whose `did` is one of `actions`."""
    is_action = sa.or_(*(contains_field(history.c.entry, did=action) for action in actions))
    return is_action & contains_field(history.c.entry, refused=None)


async def consume_nonce(tx: Transaction, nonce: str) -> bool:
    return await tx.insert_if_absent(nonces, hash=_hash_text(nonce), drop_at=time.time() + _NONCE_TTL_SECONDS)


async def insert_login(tx: Transaction, cookie: str, user: User, ttl_seconds: float) -> None:
    row = {"hash": _hash_text(cookie), "person": user, "drop_at": time.time() + ttl_seconds}
    await tx.insert_if_absent(logins, **_LOGIN_MAC.sign(tx, row))


async def get_login_user(tx: Transaction, cookie: str) -> User | None:
    query = sa.select(logins, *_LOGIN_MAC.columns).filter_by(hash=_hash_text(cookie))
    rows = await tx.fetch_rows(query.where(logins.c.drop_at > time.time()))
    return next((row.person for row in rows if _LOGIN_MAC.verify(tx, row)), None)


async def delete_login(tx: Transaction, cookie: str) -> None:
    await tx.execute(logins.delete().where(logins.c.hash == _hash_text(cookie)))


async def delete_expired(tx: Transaction) -> None:
    for table in (nonces, logins):
        await tx.execute(table.delete().where(table.c.drop_at <= time.time()))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
