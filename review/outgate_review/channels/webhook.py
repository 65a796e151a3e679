"""Standard Webhooks, outgoing and incoming, signed with one shared secret.

Reference: Approvals / Webhook events

- `approval.pending`, `approval.approved`, `approval.denied` and `approval.expired`: `approval` is the card, with the
  influence trace in `approval.trace`. `title`, `sections`, `standing` and `cut` are its text, ready to show. Each
  section has a `title` and `facts` (`label`, `text`, and `quoted` for text from a body). `url` is the card's page, and
  `decisionUrl` takes the answer.
- `flood.started`, `flood.updated` and `flood.ended`: `session`, `workload`, `title`, `url`, `decisionUrl`, in
  `approvals` the pending cards' ids, and in `cards` each one's `id`, `digest`, `title` and `sections`. A flood is one
  session's cards beyond the channel's `floodAfter`.

`webhook-id` is the same in every retry. Redirects are not followed, and a notification that gets 410 is not retried. A
decision is `approve`, `deny`, `stop` or `withdraw`, with optional `groups`, `comment`, `uses` and the card's `digest`.
The response is the card's current state, or a refusal.
"""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal

import aiohttp
import msgspec
import standardwebhooks
from aiohttp import web
from msgspec import Meta

from outgate.events import ApprovalStatus
from outgate.tls import create_client_context
from outgate_review.approvals import formatting, voting
from outgate_review.authorization import Caller
from outgate_review.channels.channel import CALLBACK_PATH, Notification, check_status
from outgate_review.config import WebhookConfig, read_secret
from outgate_review.context import ReviewContext
from outgate_review.errors import ErrorReason, RequestError, StartupError
from outgate_review.schemas import ApiModel, ApprovalInfo, User, VoteRequest, Workload
from outgate_review.web import create_json_response, parse_json

# Base64 of at least 24 bytes, as the specification requires.
_SECRET = re.compile(r"(whsec_)?([A-Za-z0-9+/]{4}){8,}([A-Za-z0-9+/]{2,3}=*)?")


MAX_CONCURRENT_DELIVERIES = 16
"""Limit: Concurrent notifications from each replica to a webhook. Further ones wait."""


class CardPayload(ApiModel, frozen=True):
    """A card. `sections`, `standing` and `cut` are formatted for display."""

    approval: ApprovalInfo
    title: str
    standing: str
    sections: list[formatting.CardSection]
    cut: str
    url: str | None
    decision_url: str | None


class CardEvent(ApiModel, frozen=True):
    type: Annotated[str, Meta(pattern=f"^approval[.]({'|'.join(ApprovalStatus)})$")]
    timestamp: datetime
    data: CardPayload


class FloodCard(ApiModel, frozen=True):
    """One pending card of a flood."""

    id: str
    digest: str
    title: str
    sections: list[formatting.CardSection]
    cut: str
    url: str | None


class FloodPayload(ApiModel, frozen=True):
    session: str
    workload: Workload
    title: str
    approvals: list[str]
    url: str | None
    cards: list[FloodCard] = []  # noqa: RUF012
    decision_url: str | None = None


class FloodEvent(ApiModel, frozen=True):
    type: Literal["flood.started", "flood.updated", "flood.ended"]
    timestamp: datetime
    data: FloodPayload


class VotePayload(VoteRequest, frozen=True, kw_only=True):
    """The holder of the channel's secret vouches for `approver` and `groups`."""

    approval: str
    approver: Annotated[str, Meta(pattern=r"\S", max_length=256)]
    groups: tuple[str, ...] = ()


class VoteEvent(ApiModel, frozen=True):
    type: Literal["approval.decision"]
    data: VotePayload


class WebhookChannel:
    max_concurrency = MAX_CONCURRENT_DELIVERIES
    interval_seconds = 0.0

    def __init__(self, context: ReviewContext, name: str, settings: WebhookConfig, http: aiohttp.ClientSession) -> None:
        self._context = context
        self._name = name
        self._settings = settings
        self._http = http
        self._tls = create_client_context(ca_file=settings.ca_file)
        self._load_signers()

    async def send(self, notification: Notification) -> str | None:
        """Send an event for each change of status, and when a flood grows. Retries have the same `webhook-id`."""
        now = datetime.now(UTC)
        event = (
            self._build_card_event(notification, now)
            if notification.flood is None
            else self._build_flood_event(notification, now)
        )
        receipt = f"flood {notification.flood[-1].created:.6f}" if notification.flood else event.type
        # A flood's receipt has the creation time of its newest card, so answering a card sends no event.
        if receipt == notification.receipt or (
            event.type == "flood.updated" and receipt < (notification.receipt or "")
        ):
            return notification.receipt
        id = f"msg_{notification.approval.id}_{event.type.replace('.', '_')}"
        if notification.flood:
            id += f"_{notification.flood[-1].id}"
        body = msgspec.json.encode(event)
        headers = {
            "content-type": "application/json",
            "webhook-id": id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(id, now, body) for signer in self._load_signers()),
        }
        url = self._settings.url
        async with self._http.post(url, data=body, headers=headers, ssl=self._tls, allow_redirects=False) as response:
            check_status(response.status, response.headers, permanent_status=410)
        return receipt

    async def receive(self, request: web.Request) -> web.Response:
        body = await request.read()
        if not any(_has_valid_signature(signer, body, request) for signer in self._load_signers()):
            raise RequestError(
                ErrorReason.FORGED, "the signature is missing or wrong, or its time is over five minutes off"
            )
        data = parse_json(body, VoteEvent).data
        user = User(name=data.approver, groups=data.groups)
        caller = Caller(
            user, f"webhook {self._name}", self._name, f"webhook {request.headers['webhook-id']} {self._name}"
        )
        return create_json_response(await voting.cast_vote(self._context, caller, data.approval, data))

    def _build_card_event(self, notification: Notification, now: datetime) -> CardEvent:
        approval, config = notification.approval, self._context.config
        data = CardPayload(
            approval=approval,
            title=formatting.format_title(approval),
            standing=formatting.format_status(approval),
            sections=_build_sections(approval),
            cut=formatting.format_truncation_note(
                approval, True, config.get_page_url(f"{notification.page_path}/body")
            ),
            url=config.get_page_url(notification.page_path),
            decision_url=self._get_decision_url(),
        )
        return CardEvent(type=f"approval.{approval.status}", timestamp=now, data=data)

    def _build_flood_event(self, notification: Notification, now: datetime) -> FloodEvent:
        config = self._context.config
        data = FloodPayload(
            session=notification.approval.session,
            workload=notification.approval.workload,
            title=notification.flood_title,
            approvals=[approval.id for approval in notification.flood or ()],
            url=config.get_page_url(notification.page_path),
            cards=[
                FloodCard(
                    approval.id,
                    approval.digest,
                    formatting.format_title(approval),
                    _build_sections(approval),
                    formatting.format_truncation_note(
                        approval, True, config.get_page_url(f"/approvals/{approval.id}/body")
                    ),
                    config.get_page_url(f"/approvals/{approval.id}"),
                )
                for approval in notification.flood or ()
            ],
            decision_url=self._get_decision_url(),
        )
        if not notification.is_pending:
            return FloodEvent("flood.ended", now, data)
        return FloodEvent(
            "flood.updated" if (notification.receipt or "").startswith("flood ") else "flood.started", now, data
        )

    def _get_decision_url(self) -> str | None:
        url = self._context.config.url or self._context.config.service_url
        return url and url.rstrip("/") + CALLBACK_PATH.format(name=self._name)

    def _load_signers(self) -> list[standardwebhooks.Webhook]:
        """Return a signer for each secret in the file, which contains two during a rotation."""
        file = self._settings.secret_file
        secrets = read_secret(file).split()
        if not all(map(_SECRET.fullmatch, secrets)):
            raise StartupError(f"{file} is not a webhook secret; make one with `echo whsec_$(openssl rand -base64 32)`")
        return [standardwebhooks.Webhook(value) for value in secrets]


def _build_sections(approval: ApprovalInfo) -> list[formatting.CardSection]:
    return [formatting.build_request_section(approval), *formatting.build_sections(approval)]


def _has_valid_signature(signer: standardwebhooks.Webhook, body: bytes, request: web.Request) -> bool:
    try:
        signer.verify(body, dict(request.headers), json_parse=False)
    except standardwebhooks.WebhookVerificationError, UnicodeError:
        return False
    return True
