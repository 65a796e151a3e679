"""Requests to review about tasks, budgets and drafts, and the lease under which cached task state is valid."""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import msgspec
from msgspec.structs import replace

from outgate.reasons import ActionRefusedError
from outgate.wire import CorrelatedMessage, drafts
from outgate.wire import task_state as wire
from outgate_sidecar.links.review import ReviewLink

RENEWAL_INTERVAL_SECONDS = 1.0
# Review serves a link's requests in order, so this bounds how long a burst can delay the lease's renewal.
_MAX_CONCURRENT_REQUESTS = 8

_decode = msgspec.json.Decoder(wire.FromReview | drafts.DraftStatus).decode


class TaskLink:
    """Each uninterrupted lease has its own holder id, so a copy loaded under an earlier one is never current."""

    def __init__(self, review: ReviewLink) -> None:
        self.on_changed: Callable[[str], None] = lambda task_id: None
        self._review = review
        self._request_ids = itertools.count(1)
        self._replies: dict[int, CorrelatedMessage | None] = {}
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._acquisition: asyncio.Task[None] | None = None
        self._holder = ""
        self._valid_until = 0.0

    def get_holder(self) -> str:
        """Return the holder id of the lease, or an empty string if there is no valid lease."""
        return self._holder if monotonic() < self._valid_until else ""

    async def acquire_lease(self) -> str:
        """Return the holder id of a valid lease. Raise `ActionRefusedError` if review is unavailable."""
        while not (holder := self.get_holder()):
            if self._acquisition is None or self._acquisition.done():
                self._acquisition = asyncio.create_task(self._start_lease())
            await asyncio.shield(self._acquisition)
        return holder

    async def _start_lease(self) -> None:
        await self._review.wait_until_up()
        released, holder = self._holder, secrets.token_hex(16)
        self._holder, sent_at = holder, monotonic()
        await self._exchange(wire.LeaseRequest(holder=holder, released=released), wire.LeaseAck)
        self._valid_until = sent_at + wire.TASK_LEASE_SECONDS

    async def renew_lease(self) -> None:
        """A reply that arrives after the lease has expired does not extend it: review may have passed over it."""
        if holder := self.get_holder():
            sent_at = monotonic()
            with suppress(ActionRefusedError):
                await self._exchange(wire.LeaseRequest(holder=holder), wire.LeaseAck)
                if holder == self.get_holder():
                    self._valid_until = sent_at + wire.TASK_LEASE_SECONDS

    def invalidate_lease(self) -> None:
        self._valid_until = 0.0

    def release_lease(self) -> None:
        """Give up the lease, so that other pods do not wait for it to expire."""
        self.invalidate_lease()
        if self._holder:
            self._review.send_message(wire.LeaseRequest(released=self._holder))

    def release_task(self, task_id: str) -> None:
        """Report that this pod has no copy of the task."""
        self._review.send_message(wire.TaskSync(task=task_id, holder=self._holder, mode="release"))

    def send_notification(self, message: CorrelatedMessage) -> None:
        """Send `message` at most once, and ignore the reply."""
        self._review.send_message(message)

    async def send_request[Reply](self, request: CorrelatedMessage, reply_type: type[Reply]) -> Reply:
        """Raise `ActionRefusedError` if review does not reply in time."""
        await self._review.wait_until_up()
        async with self._semaphore:
            return await self._exchange(request, reply_type)

    async def _exchange[Reply](self, request: CorrelatedMessage, reply_type: type[Reply]) -> Reply:
        request_id = next(self._request_ids)
        self._replies[request_id] = None
        try:
            self._review.send_message(replace(request, ask=request_id))
            await self._review.wait_until(lambda: self._replies[request_id] is not None or not self._review.is_up)
        finally:
            reply = self._replies.pop(request_id)
        if not isinstance(reply, reply_type):
            raise self._review.create_unavailable_refusal()
        return reply

    def handle_message(self, frame: bytes | str) -> None:
        message = _decode(frame)
        if isinstance(message, wire.TaskChanged):
            self.on_changed(message.task)
        elif message.ask in self._replies:
            self._replies[message.ask] = message
