"""The SQLite backend: one file, with one writer at a time."""

import asyncio
import fcntl
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from outgate_review.db.database import ALL_TOPICS, TIMEOUT_SECONDS, Database, DiskUsage, Transaction
from outgate_review.errors import StartupError

MAX_RESERVE_BYTES = 64 * 2**20
"""Limit: The reserve on SQLite's volume, or a tenth of a smaller one. It takes no session, record or card."""
_SELECT_USED_BYTES = sa.text(
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)
_SELECT_FREE_BYTES = sa.text("SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size")


class SqliteDatabase(Database):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._error_types += (sqlite3.Error,)
        self._path = path
        self._directory = path.parent
        path.touch(0o600)
        _enable_wal(path)
        url = sa.URL.create("sqlite+aiosqlite", database=str(path))
        options: dict[str, Any] = {
            "connect_args": {"timeout": TIMEOUT_SECONDS, "isolation_level": None},
            "max_overflow": 0,
        }
        self._writer = create_async_engine(url, pool_size=1, **options)
        self._reader = create_async_engine(url, pool_size=4, pool_reset_on_return=None, **options)
        self._write_lock = asyncio.Lock()
        sa.event.listen(self._writer.sync_engine, "connect", self._set_pragmas)

    async def get_disk_usage(self) -> DiskUsage:
        """The file never shrinks, so its unused pages count as free. Blocks reserved for root are excluded."""
        async with self.read() as tx:
            free_page_bytes = await tx.fetch_scalar(int, _SELECT_FREE_BYTES)
        disk = shutil.disk_usage(self._directory)
        return DiskUsage(disk.used + disk.free, disk.free + (free_page_bytes or 0))

    async def has_capacity(self, transaction: Transaction) -> bool:
        """Pages that are only in the write-ahead log count as used, since a checkpoint will add them to the file."""
        disk = shutil.disk_usage(self._directory)
        if disk.free > 4 * MAX_RESERVE_BYTES:
            return True
        unused_bytes = self._path.stat().st_size - (await transaction.fetch_scalar(int, _SELECT_USED_BYTES) or 0)
        return disk.free + unused_bytes > min(MAX_RESERVE_BYTES, (disk.used + disk.free) / 10)

    @staticmethod
    def _set_pragmas(connection: Any, _: object) -> None:
        for pragma in ("synchronous=FULL", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    async def _begin(self, transaction: Transaction) -> None:
        await transaction.connection.exec_driver_sql("BEGIN IMMEDIATE")

    async def _listen(self) -> None:
        # On the only writing connection, `data_version` changes only when another process commits.
        last_version = None
        while True:
            async with self._write_lock, self._writer.connect() as connection:
                version = (await connection.exec_driver_sql("PRAGMA data_version")).scalar()
            if version != last_version:
                last_version = version
                self._notify_subscribers([ALL_TOPICS])
            await asyncio.sleep(0.1)


def _enable_wal(path: Path) -> None:
    """Enable WAL mode under a file lock. If two processes do so at once, SQLite fails one without waiting."""
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        with closing(sqlite3.connect(path, timeout=TIMEOUT_SECONDS)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
    except sqlite3.Error as error:
        raise StartupError(f"cannot open the database {path}: {error}") from None
    finally:
        os.close(directory)
