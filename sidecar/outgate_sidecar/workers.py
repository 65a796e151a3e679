"""Processes a document while the event loop serves other connections.

A thread is enough for a document of ordinary size. A parser or a CEL evaluation holds the GIL until it returns, though,
which for 32 MB takes most of a second. So a large document is processed in a forked child. The child sees the sidecar's
memory as it was, changes none of it, and returns all that it allocated when it exits.

There is one child at a time, which bounds the memory. Ordinary documents have their own thread, and wait for no child.
The child uses no lock of the sidecar's. If it inherits a library's lock from another thread, its timeout ends it.
"""

import asyncio
import gc
import os
import pickle
import signal
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, cast

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.event_loop import trim_heap

# A larger document could occupy the event loop for over 10 ms.
MAX_INLINE_BYTES = 32 * 1024
MAX_THREAD_BYTES = 2**20
CHILD_TIMEOUT_SECONDS = 120
"""Limit: Evaluating or filtering one body of over 1 MiB. Beyond it, the action is refused with `too-large`."""

_thread_executor, _child_executor = ThreadPoolExecutor(1, "worker"), ThreadPoolExecutor(1, "child")


def run_in_worker[Result](
    function: Callable[[], Result], document_bytes: int, shared_objects: Iterable[object] = ()
) -> asyncio.Future[Result]:
    """`function` must have no side effect. Its result may be a copy, in which only `shared_objects` are identical."""
    loop = asyncio.get_running_loop()
    if document_bytes <= MAX_THREAD_BYTES:
        return loop.run_in_executor(_thread_executor, function)
    return loop.run_in_executor(_child_executor, _call_in_child, function, {id(item): item for item in shared_objects})


def _call_in_child[Result](function: Callable[[], Result], objects_by_id: dict[int, object]) -> Result:
    trim_heap()
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as pipe:
        try:
            if (pid := os.fork()) == 0:
                _run_child(function, objects_by_id, write_descriptor)
        finally:
            os.close(write_descriptor)
        unpickler, outcome = pickle.Unpickler(pipe), None
        unpickler.persistent_load = objects_by_id.__getitem__  # type: ignore[method-assign]
        with suppress(Exception):  # The child failed, or its result cannot be copied.
            outcome = unpickler.load()
    _, status = os.waitpid(pid, 0)
    if os.WIFSIGNALED(status):
        raise ActionRefusedError(Reason.TOO_LARGE, "Processing this body exceeded the sidecar's time or memory.")
    if outcome is None:
        return function()  # If this is a bug, it recurs here with its traceback.
    result, refusal_arguments = outcome
    if refusal_arguments:
        raise ActionRefusedError(*refusal_arguments)
    return cast(Result, result)


def _run_child(function: Callable[[], object], objects_by_id: dict[int, object], descriptor: int) -> NoReturn:
    try:
        # An inherited socket would stay open after the sidecar has closed it.
        os.closerange(3, descriptor)
        os.closerange(descriptor + 1, os.sysconf("SC_OPEN_MAX"))
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(CHILD_TIMEOUT_SECONDS)
        gc.freeze()  # A collection would copy every inherited page, and run the sidecar's finalizers.
        outcome: tuple[Any, Any]
        try:
            outcome = function(), None
        except ActionRefusedError as refusal:
            outcome = None, (refusal.reason, refusal.detail, refusal.rule)
        with os.fdopen(descriptor, "wb") as pipe:
            pickler = pickle.Pickler(pipe)
            pickler.persistent_id = lambda item: id(item) if id(item) in objects_by_id else None  # type: ignore[method-assign]
            pickler.dump(outcome)
    finally:
        os._exit(0)
