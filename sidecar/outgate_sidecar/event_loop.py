"""Event loop set-up, task supervision, error logging, batching and a condition variable."""

import asyncio
import gc
import logging
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any
from weakref import WeakKeyDictionary

import uvloop

from outgate.errors import describe_error

GC_INTERVAL_SECONDS = 60.0
_GC_THRESHOLD_BYTES = 24 * 2**20
RESTART_DELAY_SECONDS = 1.0

log = logging.getLogger(__name__)


class AsyncCondition:
    """A condition variable for a single event loop. It has no lock, so `notify_all` is synchronous."""

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def notify_all(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait_until(self, predicate: Callable[[], object], timeout_seconds: float | None = None) -> bool:
        """Return False if `predicate` is still false after `timeout_seconds`."""
        if predicate():
            return True
        try:
            async with asyncio.timeout(timeout_seconds):
                while not predicate():
                    self._event = self._event or asyncio.Event()
                    await self._event.wait()
        except TimeoutError:
            return False
        return True


class StepBatch:
    """Runs the same step of all ready connections together: every parse, then every admission, then every write.

    It is like `loop.call_soon`, but a step that another adds runs in the same iteration of the event loop. A request
    executes more code than the processor's caches and branch predictors hold, and one step repeated for each connection
    fits. With 32 connections fetching 1 KiB over TLS, batching the writes saves 13% of a request's CPU time, and
    batching the parsing and the admission saves another 13%. With one connection it saves nothing.
    """

    __slots__ = ("_steps",)

    def __init__(self) -> None:
        self._steps: list[Callable[[], None]] = []

    def add_step(self, step: Callable[[], None]) -> None:
        if not self._steps:
            asyncio.get_running_loop().call_soon(self._run_steps)
        self._steps.append(step)

    def _run_steps(self) -> None:
        for step in self._steps:
            try:
                step()
            except Exception as error:
                log_error("a connection failed", error)
        self._steps.clear()


_batches: WeakKeyDictionary[asyncio.AbstractEventLoop, StepBatch] = WeakKeyDictionary()


def get_batch(loop: asyncio.AbstractEventLoop) -> StepBatch:
    return _batches.get(loop) or _batches.setdefault(loop, StepBatch())


class GarbageMeter:
    """Collects garbage by the size of parsed documents, where Python collects by the number of objects.

    JSONPath's matches form reference cycles, and a few of them can retain a document of many megabytes.
    """

    def __init__(self) -> None:
        self._uncollected_bytes = 0

    def add_document(self, size: int) -> None:
        self._uncollected_bytes += size
        if self._uncollected_bytes > _GC_THRESHOLD_BYTES:
            self._uncollected_bytes = 0
            gc.collect()
            trim_heap()


garbage_meter = GarbageMeter()


def trim_heap() -> None:
    """Return freed buffers to the system. glibc otherwise retains them."""
    import ctypes

    ctypes.CDLL(None).malloc_trim(0)


def run_event_loop[Result](main: Coroutine[Any, Any, Result]) -> Result:
    async def run_main() -> Result:
        asyncio.get_running_loop().set_exception_handler(_handle_loop_exception)
        # Imported objects are permanent and requests create few reference cycles, so automatic collection can be rare.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        # While the worker computes, the loop waits this long for the GIL after each system call.
        sys.setswitchinterval(0.0005)
        gc_task = asyncio.create_task(supervise_task(_collect_garbage))
        try:
            return await main
        finally:
            gc_task.cancel()

    return uvloop.run(run_main())


async def _collect_garbage() -> None:
    """Run full collections. With the raised thresholds, old policies and connections would otherwise never be freed."""
    while True:
        await asyncio.sleep(GC_INTERVAL_SECONDS)
        gc.collect()


async def supervise_task(work: Callable[[], Awaitable[None]]) -> None:
    """Run `work` until it returns. Log each exception, and restart `work` after `RESTART_DELAY_SECONDS`."""
    while True:
        try:
            return await work()
        except Exception as error:
            log_error("background work failed", error)
        await asyncio.sleep(RESTART_DELAY_SECONDS)


def log_error(message: str, error: BaseException | None) -> None:
    log.error("%s: %s", message, describe_error(error))


def _handle_loop_exception(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    # The TLS transport reports a reset during a handshake as an exception class, not an instance.
    if not issubclass(error if isinstance(error, type) else type(error), OSError):
        log_error(context["message"], error)
