"""The dependencies that all of review's components share, and the supervisor of its background jobs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property

import msgspec

from outgate.errors import describe_error
from outgate_review.auth import AuthProvider
from outgate_review.config import ReviewConfig
from outgate_review.db import chains
from outgate_review.db.database import Database, Transaction
from outgate_review.errors import RequestError
from outgate_review.keyring import AuditKeyring
from outgate_review.keys import RootKey

log = logging.getLogger(__name__)

MAX_CONCURRENT_PAGES = 2
"""Limit: Pages of records that a replica reads, exports or searches at once. Further ones wait."""


class ReviewContext(msgspec.Struct, frozen=True, dict=True):
    config: ReviewConfig
    database: Database
    root_key: RootKey
    auth: AuthProvider
    linked_sessions: set[str] = set()
    indexing_sessions: set[str] = set()
    page_semaphore: asyncio.Semaphore = msgspec.field(default_factory=lambda: asyncio.Semaphore(MAX_CONCURRENT_PAGES))

    def __post_init__(self) -> None:
        self.database.root_keys = self.keyring.root_keys

    @cached_property
    def keyring(self) -> AuditKeyring:
        return AuditKeyring(self.root_key, self.config.audit)

    async def open_database(self) -> None:
        """Migrate the database. With a wrong root key, raise `StartupError` and change nothing."""

        async def check_root_key(tx: Transaction) -> None:
            line, _ = await chains.get_ledger(tx)
            self.keyring.check_ledger_key(line)

        await self.database.migrate(check_root_key)


async def run_periodically(step: Callable[[], Awaitable[float]], wakeup: asyncio.Event | None = None) -> None:
    """Run `step` repeatedly until cancelled, and log any exception that it raises.

    `step` returns the delay in seconds before its next run. Setting `wakeup` starts that run immediately.
    """
    wakeup = wakeup or asyncio.Event()
    while True:
        wakeup.clear()
        try:
            delay_seconds = await step()
        except RequestError:
            await asyncio.sleep(0.25)
        except Exception as error:
            name = getattr(step, "func", step).__qualname__
            log.error("%s failed, and will run again: %s", name, describe_error(error))
            await asyncio.sleep(1)
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_seconds):
                    await wakeup.wait()
