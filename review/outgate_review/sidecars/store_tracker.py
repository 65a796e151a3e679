"""Records labelled writes to stores, and sends them to the sessions that use each store.

Reference: Containment / Writes to a store

Before a write is sent, review saves the writer's labels with their first sources, its session, the target, the traced
values and the start of its body. A reader whose stream is open, or closed in the last five seconds, takes the labels of
a new write too.

Writes are cleared by number, so one that arrived after you looked stays, and if any number is unknown none is cleared.
A write that is still open when it is cleared gets a new number. Writes never expire, and retention does not delete
them. A value that the writer reworded is attributed to the first source of the store's labels.
"""

import time
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from outgate.model.base import parse_duration
from outgate.wire.shared_state import MAX_STORE_WRITES, StoreSubscription, StoreWrite, StoreWriteList
from outgate_review.approvals import sanitization
from outgate_review.context import ReviewContext
from outgate_review.db import store_writes
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.keys import RootKeyring
from outgate_review.sidecars.connection import SidecarConnection

MAX_STORES = 4096
"""Limit: Stores that one sidecar uses on one connection. Beyond it, the link is closed and reopened."""


@dataclass
class _SentState:
    """The version and labels that were last sent to one subscriber."""

    stamp: str | None = None
    labels: frozenset[str] = frozenset()


@dataclass
class _CachedStore:
    id: str
    stamp: str = ""
    read_at: float = 0.0
    writes: tuple[StoreWrite, ...] = ()
    subscribers: dict[tuple[SidecarConnection, str], _SentState] = field(default_factory=dict)

    @property
    def labels(self) -> frozenset[str]:
        return frozenset(label for write in self.writes for label in write.labels)


class StoreTracker:
    def __init__(self, context: ReviewContext) -> None:
        self._database = context.database
        self._root_keys = context.keyring.root_keys
        self._text_retention_seconds = parse_duration(context.config.body_retention)
        self._subscriptions: dict[SidecarConnection, dict[str, _CachedStore]] = {}
        self.topics: dict[str, _CachedStore] = {}

    async def handle_subscription(self, connection: SidecarConnection, subscription: StoreSubscription) -> None:
        store = self._subscribe(connection, subscription.store)
        if (write := subscription.mark) and write.labels:
            # Omit the excerpt, so that one session's response text is not disclosed to another.
            values = [
                replace(sanitization.sanitize_provenance(value), excerpt="")
                for value in write.values[: sanitization.MAX_VALUES]
            ]
            encrypted = self._root_keys.encrypt(f"store {store.id}", msgspec.json.encode(values))
            target, labels = (
                sanitization.sanitize_text(write.target, sanitization.MAX_SOURCE_LENGTH),
                sanitization.sanitize_labels(write.labels),
            )
            async with self._database.write() as tx:
                session = connection.cursor.session
                number = await store_writes.insert_write(tx, store.id, session, target, labels, encrypted)
                if subscription.text:
                    drop_at = time.time() + self._text_retention_seconds
                    await store_writes.insert_text(tx, store.id, number, subscription.text, drop_at)
        await self._refresh_store(store)
        _send_writes(store, connection, subscription.store, subscription.ask)

    def remove_connection(self, connection: SidecarConnection) -> None:
        for name, store in self._subscriptions.pop(connection, {}).items():
            del store.subscribers[connection, name]
            if not store.subscribers:
                del self.topics[store_writes.get_topic(store.id)]

    async def publish_changes(self, topics: list[str]) -> None:
        """Send changed labels immediately. Other changes are sent in reply to the next subscription message."""
        for store in [self.topics[topic] for topic in topics]:
            await self._refresh_store(store)
            labels = store.labels
            for (connection, name), sent in store.subscribers.items():
                if sent.stamp is not None and sent.labels != labels:
                    _send_writes(store, connection, name, 0)

    def _subscribe(self, connection: SidecarConnection, name: str) -> _CachedStore:
        subscriptions = self._subscriptions.setdefault(connection, {})
        if name not in subscriptions:
            if len(subscriptions) >= MAX_STORES:
                raise RequestError(ErrorReason.MALFORMED, f"one link can visit at most {MAX_STORES} stores")
            id = name if "/" in name else f"{connection.workload.namespace}/{name}"
            subscriptions[name] = self.topics.setdefault(store_writes.get_topic(id), _CachedStore(id))
            subscriptions[name].subscribers[connection, name] = _SentState()
        return subscriptions[name]

    async def _refresh_store(self, store: _CachedStore) -> None:
        """Always query the database, since the notification of another replica's write may not have arrived."""
        read_at, stamp, selected_writes = time.monotonic(), store.stamp, store.writes
        async with self._database.read() as tx:
            if (current_stamp := await store_writes.get_stamp(tx, store.id)) != stamp:
                selected_writes = _select_writes(self._root_keys, await store_writes.list_unreviewed(tx, store.id))
        if read_at >= store.read_at:
            store.read_at, store.stamp, store.writes = read_at, current_stamp, selected_writes


def _send_writes(store: _CachedStore, connection: SidecarConnection, name: str, request_id: int) -> None:
    sent = store.subscribers[connection, name]
    is_unchanged = (sent.stamp, sent.labels) == (store.stamp, store.labels)
    connection.send(StoreWriteList(ask=request_id, store=name, marks=None if is_unchanged else store.writes))
    sent.stamp, sent.labels = store.stamp, store.labels


def _select_writes(root_keys: RootKeyring, rows: list[store_writes.WriteRow]) -> tuple[StoreWrite, ...]:
    """Select the first write with each label, then the newest writes. Every label appears exactly once."""
    first = {label: row for row in reversed(rows) for label in row.labels}
    first_numbers = {row.number for row in first.values()}
    selected = {
        row.number
        for row in sorted(rows, key=lambda row: (row.number in first_numbers, row.number))[-MAX_STORE_WRITES:]
    }
    selected_writes = {
        row.number: StoreWrite(
            target=row.target, labels={}, values=row.decrypt_values(root_keys), session=row.session, time=row.time
        )
        for row in rows
        if row.number in selected
    }
    for label, row in first.items():
        selected_writes[row.number if row.number in selected else min(selected)].labels[label] = row.labels[label]
    return tuple(selected_writes.values())
