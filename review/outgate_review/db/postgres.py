"""The PostgreSQL backend, for any number of replicas, which exchange change notifications by LISTEN and NOTIFY."""

import asyncio
from collections.abc import Callable
from typing import Any

import asyncpg
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.pool import ConnectionPoolEntry

from outgate_review.db.database import ALL_TOPICS, TIMEOUT_SECONDS, Database, Transaction

_CHANNEL = "outgate_review"
_PING_INTERVAL_SECONDS = 0.25
# Releases the row locks of a replica that fails during a transaction.
_SETTINGS = {"idle_in_transaction_session_timeout": f"{TIMEOUT_SECONDS}s"}


class PostgresDatabase(Database):
    def __init__(self, get_url: Callable[[], str]) -> None:
        super().__init__()
        self._get_url = get_url
        self._error_types += (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
        self._writer = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=self._connect,
            pool_size=12,
            max_overflow=0,
            pool_timeout=TIMEOUT_SECONDS,
        )
        self._reader = self._writer.execution_options(isolation_level="AUTOCOMMIT")
        sa.event.listen(self._writer.sync_engine, "checkout", _set_deadline)
        sa.event.listen(self._writer.sync_engine, "checkin", lambda _, entry: _cancel_deadline(entry.record_info))

    async def _connect(self) -> Any:
        return await asyncpg.connect(self._get_url(), timeout=TIMEOUT_SECONDS / 2, server_settings=_SETTINGS)

    async def _notify_replicas(self, transaction: Transaction) -> None:
        if transaction.topics:
            notify = sa.text("SELECT pg_notify(:channel, topic) FROM unnest(CAST(:topics AS text[])) AS topic")
            await transaction.execute(notify, {"channel": _CHANNEL, "topics": list(transaction.topics)})

    async def _prepare_to_migrate(self, transaction: Transaction) -> None:
        _cancel_deadline((await transaction.connection.get_raw_connection()).record_info)
        await transaction.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(_CHANNEL))))

    async def _listen(self) -> None:
        connection = await self._connect()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await connection.add_listener(
                    _CHANNEL, lambda _from, _pid, _channel, topic: self._notify_subscribers([topic])
                )
            self._notify_subscribers([ALL_TOPICS])
            while True:
                await asyncio.sleep(_PING_INTERVAL_SECONDS)
                await self._ping(connection)
        finally:
            connection.terminate()

    async def _ping(self, connection: Any) -> None:
        """A half-open connection would miss a lock, so invalidate all topics while a ping is late."""
        ping = asyncio.ensure_future(connection.execute("SELECT 1", timeout=TIMEOUT_SECONDS / 2))
        try:
            while not (await asyncio.wait([ping], timeout=_PING_INTERVAL_SECONDS))[0]:
                self._notify_subscribers([ALL_TOPICS])
            ping.result()
        finally:
            ping.cancel()


def _set_deadline(_connection: object, entry: ConnectionPoolEntry, _proxy: object) -> None:
    """Terminate the connection at a deadline. On its own timeout, asyncpg waits indefinitely for the cancellation."""
    assert entry.driver_connection
    assert entry.record_info is not None
    entry.record_info["deadline"] = asyncio.get_running_loop().call_later(
        TIMEOUT_SECONDS, entry.driver_connection.terminate
    )


def _cancel_deadline(info: dict[str, Any] | None) -> None:
    if deadline := info and info.pop("deadline", None):
        deadline.cancel()
