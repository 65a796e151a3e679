"""Deduplication of concurrent operations: callers with the same key share one task and its result or error."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from outgate.reasons import ActionRefusedError
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.event_loop import log_error

RETRY_SECONDS = 1.0
"""Limit: Interval between attempts to fetch one credential after a failure. Within it, the error is repeated."""


class SingleFlight[Result]:
    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[Result]] = {}
        self._closed = False

    def start(self, key: Hashable, operation: Callable[[], Coroutine[Any, Any, Result]]) -> asyncio.Task[Result]:
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(operation())
            self._tasks[key].add_done_callback(lambda task: self._handle_completion(key, task))
        return self._tasks[key]

    async def join(self, key: Hashable, operation: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """Return the result of the task for `key`. Cancelling the caller does not cancel the task."""
        task = None if self._closed else self.start(key, operation)
        if task:
            await asyncio.wait([task])
        if task is None or task.cancelled():
            raise CredentialError("The session has ended.")
        if error := task.exception():
            raise error.with_traceback(None)
        return task.result()

    def _handle_completion(self, key: Hashable, task: asyncio.Task[Result]) -> None:
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, CredentialError | ActionRefusedError):
                log_error("a credential operation failed", error)
            task.get_loop().call_later(RETRY_SECONDS, self._tasks.pop, key)
        else:
            del self._tasks[key]

    async def close(self) -> None:
        """Reject further `join` calls and wait for the pending tasks. Cancelling this call cancels them."""
        self._closed = True
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
