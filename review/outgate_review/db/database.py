"""Transactions and change notifications for SQLite and PostgreSQL."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from enum import Enum, auto
from typing import Any, NamedTuple, cast

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from outgate.wire import HEARTBEAT_SECONDS
from outgate_review.db.tables import REVISION
from outgate_review.errors import ErrorReason, RequestError, StartupError
from outgate_review.keys import RootKeyring

log = logging.getLogger(__name__)


# A topic is a session id, the result of a query module's `get_topic`, or one of these.
ALL_TOPICS = "*"
OUTBOX_TOPIC = "outbox"

TIMEOUT_SECONDS = 10
"""Limit: The duration of a transaction on PostgreSQL. After it, review answers `503`."""
QUEUE_TIMEOUT_SECONDS = 3 * HEARTBEAT_SECONDS
"""Limit: The wait in review's queue of new sessions, cards or large batches. Then the link is closed and reopened."""


class WriteCategory(Enum):
    """A kind of write that thousands of sidecars can request at once.

    Each category has its own semaphore, so only a few of its writes compete for the database. A burst in one category
    therefore cannot starve another, the shared commit of records, or a user's request.
    """

    REGISTRATION = auto()
    CARD = auto()
    RECORDS = auto()


# The sum is below the size of a replica's PostgreSQL connection pool.
_MAX_CONCURRENT_WRITES = {WriteCategory.REGISTRATION: 4, WriteCategory.CARD: 2, WriteCategory.RECORDS: 3}


class DiskUsage(NamedTuple):
    """The size and free space of a storage volume, in bytes."""

    size: float
    free: float


class Transaction:
    """`topics` are published and `commit_callbacks` are called after the commit, and never after a rollback."""

    def __init__(self, connection: AsyncConnection, database: Database) -> None:
        self.connection = connection
        self.root_keys = database.root_keys
        self._database = database
        self.execute = connection.execute
        self.is_sqlite = connection.dialect.name == "sqlite"
        self.topics: set[str] = set()
        self.commit_callbacks: list[Callable[[], None]] = []

    async def has_capacity(self) -> bool:
        return await self._database.has_capacity(self)

    async def require_capacity(self) -> None:
        """Raise if only the reserve is free. Every query that adds data at an agent's request calls this first."""
        if not await self.has_capacity():
            raise RequestError(ErrorReason.UNAVAILABLE, "review's storage is full; enlarge it, or set audit.retention")

    async def fetch_rows(self, query: sa.Executable) -> list[Any]:
        return list(await self.execute(query))

    async def fetch_structs[T: msgspec.Struct](self, row_type: type[T], query: sa.Executable) -> list[T]:
        """Return each row as a `row_type`, whose fields name the columns to take."""
        rows = (await self.execute(query)).mappings()
        return [row_type(*(row[name] for name in row_type.__struct_fields__)) for row in rows]

    async def fetch_scalar[T](self, result_type: type[T], query: sa.Executable) -> T | None:
        """Return the first column of the first row, or None if there is no row."""
        return cast(T | None, await self.connection.scalar(query))

    async def insert_if_absent(self, table: sa.Table, **values: Any) -> bool:
        """Insert a row. Return False, changing nothing, if its primary key exists."""
        return (await self.execute(self._build_insert(table), values)).rowcount > 0

    async def insert_rows(self, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
        """Insert the rows whose primary key is new. All must have the same columns."""
        if rows:
            await self.execute(self._build_insert(table), rows)

    async def insert_absent_rows(self, table: sa.Table, rows: Sequence[dict[str, Any]]) -> set[str]:
        """Insert the rows whose `id` is new, and return those ids. Sorting prevents a deadlock between replicas."""
        if not rows:
            return set()
        statement = self._build_insert(table).returning(table.c.id)
        return set((await self.execute(statement, sorted(rows, key=lambda row: row["id"]))).scalars())

    def _build_insert(self, table: sa.Table) -> sa.Insert:
        insert = sqlite.insert if self.is_sqlite else postgresql.insert
        return insert(table).on_conflict_do_nothing()


class Database:
    """After a commit, `subscribers` in every process are called with each changed topic, at least once."""

    _writer: AsyncEngine
    _reader: AsyncEngine
    _write_lock: AbstractAsyncContextManager[Any] = nullcontext()
    _error_types: tuple[type[Exception], ...] = (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError)

    def __init__(self) -> None:
        self.subscribers: list[Callable[[str], None]] = []
        self.root_keys = RootKeyring()
        self._semaphores = {category: asyncio.Semaphore(count) for category, count in _MAX_CONCURRENT_WRITES.items()}

    @asynccontextmanager
    async def read(self) -> AsyncIterator[Transaction]:
        async with self._translate_errors(), self._reader.connect() as connection:
            yield Transaction(connection, self)

    @asynccontextmanager
    async def write(self, category: WriteCategory | None = None) -> AsyncIterator[Transaction]:
        async with (
            self._translate_errors(),
            self._limit_concurrency(category),
            self._write_lock,
            self._writer.begin() as connection,
        ):
            transaction = Transaction(connection, self)
            await self._begin(transaction)
            yield transaction
            await self._notify_replicas(transaction)
        self._notify_subscribers(transaction.topics)
        for callback in transaction.commit_callbacks:
            callback()

    async def migrate(self, validate: Callable[[Transaction], Awaitable[None]] | None = None) -> None:
        """Upgrade the schema. If `validate` raises, the upgrade is rolled back."""
        try:
            async with self.write() as transaction:
                await self._prepare_to_migrate(transaction)
                await transaction.connection.run_sync(_upgrade_schema, self.root_keys)
                if validate:
                    await validate(transaction)
        except RequestError as error:
            raise StartupError(f"cannot open the database: {_describe_cause(error.__cause__)}") from None

    async def watch_changes(self) -> float:
        """Receive the other processes' notifications until that fails. Return the seconds until the next attempt."""
        try:
            with suppress(RequestError):
                async with self._translate_errors():
                    await self._listen()
        finally:
            self._notify_subscribers([ALL_TOPICS])
        return 0.25

    async def get_disk_usage(self) -> DiskUsage | None:
        """Return the usage of the database's volume, or None if it cannot be measured."""
        return None

    async def has_capacity(self, transaction: Transaction) -> bool:
        """Return whether more is free than the reserve for locks, revocations, logins, start-up and pruning."""
        return True

    async def aclose(self) -> None:
        await self._reader.dispose()
        await self._writer.dispose()

    def _notify_subscribers(self, topics: Iterable[str]) -> None:
        for topic in topics:
            for subscriber in self.subscribers:
                subscriber(topic)

    @asynccontextmanager
    async def _limit_concurrency(self, category: WriteCategory | None) -> AsyncIterator[None]:
        """Acquire the semaphore of `category`. Raise `TimeoutError` after `QUEUE_TIMEOUT_SECONDS`."""
        if category is None:
            yield
            return
        async with asyncio.timeout(QUEUE_TIMEOUT_SECONDS):
            await self._semaphores[category].acquire()
        try:
            yield
        finally:
            self._semaphores[category].release()

    @asynccontextmanager
    async def _translate_errors(self) -> AsyncIterator[None]:
        try:
            yield
        except self._error_types as error:
            log.warning("the database failed: %s", _describe_cause(error))
            raise RequestError(ErrorReason.UNAVAILABLE, "review cannot use its database; try again") from error

    async def _begin(self, transaction: Transaction) -> None: ...
    async def _notify_replicas(self, transaction: Transaction) -> None: ...
    async def _prepare_to_migrate(self, transaction: Transaction) -> None: ...
    async def _listen(self) -> None:
        raise NotImplementedError


def _describe_cause(error: BaseException | None) -> str:
    """Return the driver's message. SQLAlchemy's would include the statement's parameters."""
    return str(getattr(error, "orig", error)) or type(error).__name__


def _upgrade_schema(connection: sa.Connection, root_keys: RootKeyring) -> None:
    """Apply pending migrations. Alembic is imported only if there are any."""
    if sa.inspect(connection).has_table("alembic_version"):
        revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar_one()
        if revision > REVISION:
            raise StartupError(
                f"the database has schema {revision}, from a newer Outgate; upgrade, or restore a backup"
            )
        if revision == REVISION:
            return
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection, "root_keys": root_keys})
    settings.set_main_option("script_location", "outgate_review.db:migrations")
    command.upgrade(settings, REVISION)
