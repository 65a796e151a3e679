"""Slack: posts and updates one message per card, and receives button clicks as signed requests."""

import asyncio
import hashlib
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import parse_qs

import aiohttp
import msgspec
from aiohttp import web
from slack_sdk.errors import SlackApiError
from slack_sdk.signature import SignatureVerifier
from slack_sdk.web.async_client import AsyncWebClient

from outgate_review.approvals import voting
from outgate_review.authorization import Caller
from outgate_review.channels.channel import DeliveryError, Notification, check_status
from outgate_review.channels.slack_message import COMMENT_BLOCK_ID, build_message, escape_mrkdwn
from outgate_review.config import SlackConfig, read_secret
from outgate_review.context import ReviewContext
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import Comment, User, VoteRequest, VoteType
from outgate_review.web import parse_json

# Slack allows one message per second in a channel, and about 50 updates per minute.
INTERVAL_SECONDS = 1.2
"""Limit: The interval between each replica's messages to a Slack channel. Further notifications wait."""

_CONTENT_ERRORS = ("invalid_blocks", "invalid_blocks_format", "msg_too_long", "msg_blocks_too_long")
_PERMANENT_ERRORS = (*_CONTENT_ERRORS, "cant_update_message")


class _Identified(msgspec.Struct):
    id: str


class _Button(msgspec.Struct):
    action_id: Annotated[str, msgspec.Meta(pattern=rf"^({'|'.join(VoteType)}|[0-9]{{1,7}})$(?!\n)")]
    value: str


class _Field(msgspec.Struct):
    value: Comment | None = None


class _State(msgspec.Struct):
    values: dict[str, dict[str, _Field]] = {}


class _BlockActions(msgspec.Struct):
    """A `block_actions` payload."""

    user: _Identified
    channel: _Identified
    actions: Annotated[list[_Button], msgspec.Meta(min_length=1)]
    state: _State = msgspec.field(default_factory=_State)


class SlackChannel:
    max_concurrency = 1
    interval_seconds = INTERVAL_SECONDS

    def __init__(self, context: ReviewContext, name: str, settings: SlackConfig, http: aiohttp.ClientSession) -> None:
        self._context = context
        self._name = name
        self._settings = settings
        self._http = http
        for file in (settings.token_file, settings.signing_secret_file):
            read_secret(file)

    async def send(self, notification: Notification, *, is_short: bool = False) -> str | None:
        """The receipt is the message's channel and timestamp, and a digest of its blocks."""
        text, blocks = build_message(notification, self._name, self._context.config, is_short=is_short)
        digest = hashlib.sha256(msgspec.json.encode(blocks)).hexdigest()[:16]
        client = self._create_client(self._settings)
        try:
            if notification.receipt:
                channel, ts, previous_digest = notification.receipt.split()
                if previous_digest != digest:
                    await client.chat_update(channel=channel, ts=ts, text=text, blocks=blocks, parse="none")
            elif notification.is_pending:
                options: dict[str, Any] = {"unfurl_links": False, "unfurl_media": False, "mrkdwn": False}
                posted = await client.chat_postMessage(
                    channel=self._settings.channel, text=text, blocks=blocks, **options
                )
                channel, ts = posted["channel"], posted["ts"]
            else:
                return None
        except SlackApiError as error:
            # If the reply is not JSON, `response` is aiohttp's response instead of a `SlackResponse`.
            reply = error.response
            check_status(getattr(reply, "status_code", None) or reply.status, reply.headers)
            error_code = reply.get("error") if isinstance(getattr(reply, "data", None), dict) else "no JSON"
            if error_code == "message_not_found":
                return await self.send(msgspec.structs.replace(notification, receipt=None))
            if error_code in _CONTENT_ERRORS and not is_short:
                return await self.send(notification, is_short=True)
            raise DeliveryError(f"Slack answered {error_code}", is_permanent=error_code in _PERMANENT_ERRORS) from None
        return f"{channel} {ts} {digest}"

    async def receive(self, request: web.Request) -> web.Response:
        """A Slack app has one request URL for all channels, so each button's value includes its channel's name."""
        body = await request.read()
        channels = self._context.config.channels
        signed = {
            channel.name: channel.slack
            for channel in channels
            if channel.slack and _has_valid_signature(channel.slack, body, request)
        }
        if not signed:
            raise RequestError(
                ErrorReason.FORGED, "the signature is missing or wrong, or its time is over five minutes off"
            )
        form = parse_qs(body.decode())
        if "ssl_check" in form:
            return web.Response()
        payload = parse_json(form.get("payload", [""])[0], _BlockActions)
        name, _, approval = payload.actions[0].value.partition(" ")
        if name not in signed:
            raise RequestError(ErrorReason.FORGED, "the button is not from a channel of the app that signed")
        try:
            await self._cast_vote(name, approval, payload, request.headers["X-Slack-Signature"])
        except RequestError as error:
            await self._post_ephemeral(signed[name], payload, f"Not counted: {error.detail}.")
        return web.Response()

    async def _cast_vote(self, channel: str, approval: str, payload: _BlockActions, signature: str) -> None:
        configured = next(
            (candidate for candidate in self._context.config.people if candidate.slack == payload.user.id), None
        )
        user = (
            User(name=configured.name, groups=configured.groups)
            if configured
            else User(name=f"Slack user {payload.user.id}")
        )
        caller = Caller(user, f"Slack {channel}", channel, f"slack {signature}", is_unknown_user=not configured)
        comment = payload.state.values.get(COMMENT_BLOCK_ID, {}).get(COMMENT_BLOCK_ID, _Field()).value
        action_id = payload.actions[0].action_id
        decision, uses = (VoteType.APPROVE, int(action_id)) if action_id.isdigit() else (VoteType(action_id), None)
        vote = VoteRequest(decision=decision, comment=comment or "", uses=uses)
        await voting.cast_vote(self._context, caller, approval, vote)

    async def _post_ephemeral(self, settings: SlackConfig, payload: _BlockActions, text: str) -> None:
        """Send `text` to the clicking user only. Slack requires a response to its request within three seconds."""
        with suppress(SlackApiError, aiohttp.ClientError, OSError):
            async with asyncio.timeout(2):
                await self._create_client(settings).chat_postEphemeral(
                    channel=payload.channel.id, user=payload.user.id, text=escape_mrkdwn(text)
                )

    def _create_client(self, settings: SlackConfig) -> AsyncWebClient:
        return AsyncWebClient(
            read_secret(settings.token_file), base_url=settings.api_url, session=self._http, retry_handlers=[]
        )


def _has_valid_signature(settings: SlackConfig, body: bytes, request: web.Request) -> bool:
    with suppress(OverflowError):
        return SignatureVerifier(read_secret(settings.signing_secret_file)).is_valid_request(body, request.headers)
    return False
