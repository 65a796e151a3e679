"""The interface of a notification channel, and the handling of HTTP errors that channels share."""

import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Protocol

import msgspec
from aiohttp import web

from outgate.events import ApprovalStatus
from outgate_review.schemas import ApprovalInfo

CALLBACK_PATH = "/v1/channels/{name}"
MAX_PAUSE_SECONDS = 3600
"""Limit: The pause that a channel can request with `Retry-After`. A longer one is shortened."""
_THROTTLED_PAUSE_SECONDS = 30


class Notification(msgspec.Struct, frozen=True):
    """The current state of `approval`, or, if `flood` is set, the pending approvals of its flood.

    `receipt` is the result of the previous `send` of this notification.
    """

    approval: ApprovalInfo
    flood: list[ApprovalInfo] | None
    receipt: str | None

    @property
    def is_pending(self) -> bool:
        return self.approval.status is ApprovalStatus.PENDING if self.flood is None else bool(self.flood)

    @property
    def page_path(self) -> str:
        return f"/approvals/{self.approval.id}" if self.flood is None else f"/sessions/{self.approval.session}"

    @property
    def flood_title(self) -> str:
        workload = self.approval.workload
        count = len(self.flood or ()) or "no"
        return f"{workload.namespace}/{workload.policy} has {count} more approvals waiting, all from one session"


class DeliveryError(Exception):
    """A failed delivery. The message is displayed on the card, so it must not contain a secret.

    `pause_seconds` suspends the whole channel. `is_permanent` means that a retry would fail too.
    """

    def __init__(self, message: str, pause_seconds: float = 0, *, is_permanent: bool = False) -> None:
        super().__init__(message)
        self.pause_seconds = pause_seconds
        self.is_permanent = is_permanent


class NotificationChannel(Protocol):
    # The service's rate limit: concurrent deliveries, and the minimum delay after each.
    max_concurrency: int
    interval_seconds: float

    async def send(self, notification: Notification) -> str | None:
        """Deliver `notification`. Return a receipt, or None if nothing needed to be sent."""

    async def receive(self, request: web.Request) -> web.Response:
        """Handle a callback request that carries a vote."""


def check_status(status: int, headers: Mapping[str, str], *, permanent_status: int | None = None) -> None:
    """Raise `DeliveryError` unless `status` is 2xx. The error is permanent if it equals `permanent_status`."""
    if not 200 <= status < 300:
        pause_seconds = _parse_retry_after(headers, _THROTTLED_PAUSE_SECONDS if status == 429 else 0)
        raise DeliveryError(f"it answered with status {status}", pause_seconds, is_permanent=status == permanent_status)


def _parse_retry_after(headers: Mapping[str, str], default: float) -> float:
    value = headers.get("Retry-After", "")
    try:
        return min(
            MAX_PAUSE_SECONDS, int(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
        )
    except ValueError:
        return default
