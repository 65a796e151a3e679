"""Commits the small writes of many connections in one transaction, since a commit costs more than a row."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from outgate_review.db import database as database_module
from outgate_review.db.database import Database, Transaction
from outgate_review.errors import ErrorReason, RequestError


class GroupCommit[Item, Result]:
    """`write` returns one result for each item. If it or the commit fails, each item gets `create_failure()`.

    Each connection waits for its result, which bounds the queue. Run `commit_queue` whenever `wakeup` is set.
    """

    def __init__(
        self,
        database: Database,
        write: Callable[[Transaction, Sequence[Item]], Awaitable[Sequence[Result]]],
        create_failure: Callable[[], Result],
        max_items: int,
    ) -> None:
        self.wakeup = asyncio.Event()
        self._database = database
        self._write = write
        self._create_failure = create_failure
        self._max_items = max_items
        self._queue: list[tuple[Item, asyncio.Future[Result]]] = []

    async def submit(self, item: Item) -> Result:
        """Return the result of `item`. After `QUEUE_TIMEOUT_SECONDS`, raise `RequestError`: it may still be written."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._queue.append((item, future))
        self.wakeup.set()
        try:
            return await asyncio.wait_for(future, database_module.QUEUE_TIMEOUT_SECONDS)
        except TimeoutError:
            self._queue = [entry for entry in self._queue if not entry[1].done()]
            raise RequestError(ErrorReason.UNAVAILABLE, "review's database is too slow; try again") from None

    async def commit_queue(self) -> float:
        while group := self._queue[: self._max_items]:
            del self._queue[: self._max_items]
            try:
                async with self._database.write() as tx:
                    results = await self._write(tx, [item for item, _ in group])
            except BaseException:
                results = [self._create_failure() for _ in group]
                raise
            finally:
                for (_, future), result in zip(group, results, strict=True):
                    if not future.done():
                        future.set_result(result)
        return 3600
