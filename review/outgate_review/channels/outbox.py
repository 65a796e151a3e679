"""Delivers one channel's notifications, at least once each, within the channel's rate limit."""

import asyncio
import logging
import random
import time

import aiohttp

from outgate.errors import describe_error
from outgate.escaping import escape_control_characters
from outgate_review import metrics
from outgate_review.approvals.bodies import load_excerpts
from outgate_review.channels.channel import DeliveryError, Notification, NotificationChannel
from outgate_review.context import ReviewContext, run_periodically
from outgate_review.db import approvals, notifications
from outgate_review.db.database import ALL_TOPICS, OUTBOX_TOPIC
from outgate_review.errors import RequestError, StartupError
from outgate_review.http_client import ResponseTooLargeError

log = logging.getLogger(__name__)

SEND_TIMEOUT_SECONDS = 10
"""Limit: The time for a channel to respond. After it, the notification is retried."""
_CLAIM_TTL_SECONDS = SEND_TIMEOUT_SECONDS + 5
"""Limit: The delay when a replica is killed while notifying. Another then takes over, so a duplicate is possible."""
_MAX_BACKOFF_SECONDS = 60
"""Limit: The delay between retries of a notification. It doubles from 0.5 s up to this, with 20% jitter."""
_RETRY_AFTER_EXPIRY_SECONDS = 86400
"""Limit: Retries of the notification of an answer, after the card's expiry time. Then it is abandoned."""


class Outbox:
    def __init__(self, context: ReviewContext, name: str, channel: NotificationChannel) -> None:
        self._context = context
        self._name = name
        self._channel = channel
        self._wakeup = asyncio.Event()
        self._deliveries: set[asyncio.Task[None]] = set()
        self._paused_until = 0.0
        context.database.subscribers.append(self._on_change)

    async def run(self) -> None:
        try:
            await run_periodically(self._start_deliveries, self._wakeup)
        finally:
            # Let deliveries finish: a cancelled one keeps its claim, which delays the retry.
            if self._deliveries:
                await asyncio.wait(self._deliveries, timeout=2)
            for task in self._deliveries:
                task.cancel()
            await asyncio.gather(*self._deliveries, return_exceptions=True)

    def _on_change(self, topic: str) -> None:
        if topic in (OUTBOX_TOPIC, ALL_TOPICS):
            self._wakeup.set()

    async def _start_deliveries(self) -> float:
        capacity = self._channel.max_concurrency - len(self._deliveries)
        if not capacity:
            return SEND_TIMEOUT_SECONDS
        if self._paused_until > time.monotonic():
            return self._paused_until - time.monotonic()
        async with self._context.database.read() as tx:
            due = await notifications.get_next_due(tx, self._name)
        if due is None or due > time.time():
            return min(2, 2 if due is None else due - time.time())
        async with self._context.database.write() as tx:
            claims = await notifications.claim_due(tx, self._name, capacity, _CLAIM_TTL_SECONDS)
        for claim in claims:
            task = asyncio.create_task(self._deliver_claim(claim))
            self._deliveries.add(task)
            task.add_done_callback(self._on_delivery_done)
        return 0.05

    def _on_delivery_done(self, task: asyncio.Task[None]) -> None:
        self._deliveries.remove(task)
        self._wakeup.set()
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, RequestError):
            log.error("channel %s failed, and will be retried: %s", self._name, describe_error(error))

    async def _deliver_claim(self, claim: notifications.NotificationClaim) -> None:
        notification = await self._load_notification(claim)
        try:
            # Skip the update if the channel was never notified of the card.
            receipt = await self._send_notification(notification) if notification.is_pending or claim.tried else None
        except DeliveryError as error:
            log.warning("channel %s failed to accept approval %s: %s", self._name, claim.approval, error)
            metrics.DELIVERIES.labels(self._name, "failed").inc()
            self._pause_channel(error.pause_seconds)
            backoff = min(_MAX_BACKOFF_SECONDS, 0.5 * 2 ** min(claim.failures, 10)) * random.uniform(0.8, 1.2)
            retry_at = time.time() + max(backoff, error.pause_seconds)
            should_retry = not error.is_permanent and (
                notification.is_pending or retry_at < notification.approval.expires + _RETRY_AFTER_EXPIRY_SECONDS
            )
            async with self._context.database.write() as tx:
                await notifications.mark_failed(
                    tx, claim, escape_control_characters(str(error)[:300]), retry_at if should_retry else None
                )
        else:
            metrics.DELIVERIES.labels(self._name, "delivered").inc()
            async with self._context.database.write() as tx:
                await notifications.mark_delivered(tx, claim, receipt)

    async def _load_notification(self, claim: notifications.NotificationClaim) -> Notification:
        async with self._context.database.read() as tx:
            approval = await approvals.get_approval(tx, claim.approval)
            flood = await approvals.list_pending_in_flood(tx, claim.flood, self._name) if claim.flood else None
        assert approval
        flood = flood and [await load_excerpts(self._context, member) for member in flood]
        return Notification(await load_excerpts(self._context, approval), flood, claim.receipt)

    async def _send_notification(self, notification: Notification) -> str | None:
        """Raise `DeliveryError` on failure, without library messages that could quote a URL containing a secret."""
        try:
            async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                return await self._channel.send(notification)
        except TimeoutError:
            raise DeliveryError(f"it did not answer within {SEND_TIMEOUT_SECONDS} s") from None
        except (aiohttp.ClientConnectorError, ResponseTooLargeError, StartupError, FileNotFoundError) as error:
            raise DeliveryError(str(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise DeliveryError(type(error).__name__) from None
        finally:
            self._pause_channel(self._channel.interval_seconds)

    def _pause_channel(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
