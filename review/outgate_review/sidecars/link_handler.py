"""The WebSocket endpoint for sidecars. The session is identified by the bearer token, never by a message."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web
from msgspec.structs import replace

from outgate.card import Card, CardId
from outgate.errors import describe_error
from outgate.escaping import escape_control_characters
from outgate.events import ApprovalStatus
from outgate.wire import (
    HEARTBEAT_SECONDS,
    KEEPALIVE_HEADER,
    KEEPALIVE_SECONDS,
    MAX_MESSAGE_BYTES,
    drafts,
    shared_state,
    task_state,
)
from outgate.wire.policies import PolicyUpload
from outgate.wire.review import ApprovalAnswer, FromSidecar, Hello, HoldAck, HoldRequest, Records, RecordsAck
from outgate_review import metrics
from outgate_review.approvals import submission
from outgate_review.audit.policy_versions import store_document
from outgate_review.auth import AuthenticatedPod
from outgate_review.context import ReviewContext
from outgate_review.db import sessions
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.sidecars.connection import PingFrame, SidecarConnection
from outgate_review.sidecars.draft_dispatcher import DraftDispatcher
from outgate_review.sidecars.draft_tracker import handle_draft_message
from outgate_review.sidecars.ingest import RecordIngester
from outgate_review.sidecars.quota import StorageQuota
from outgate_review.sidecars.registration import SessionRegistrar
from outgate_review.sidecars.shared_state import SharedStatePublisher
from outgate_review.sidecars.status_publisher import StatusPublisher

log = logging.getLogger(__name__)

QUOTA_BACKOFF_SECONDS = 5.0
_DECODE_ERRORS = msgspec.DecodeError, UnicodeError, RecursionError
_Message = FromSidecar | drafts.FromSidecar | shared_state.FromSidecar | task_state.FromSidecar
_decode = msgspec.json.Decoder(_Message).decode


class _CardId(msgspec.Struct):
    id: CardId


class _InvalidHold(msgspec.Struct):
    """A `HoldRequest` whose card fails validation. It is denied, or its sidecar would resend it indefinitely."""

    type: Literal["hold"]
    card: _CardId
    error: str = ""


class LinkHandler:
    def __init__(self, context: ReviewContext) -> None:
        self._context = context
        self.quota = StorageQuota(context)
        self.status_publisher = StatusPublisher(context, self.quota)
        self.shared_state = SharedStatePublisher(context)
        self.draft_dispatcher = DraftDispatcher(context, self.status_publisher.list_connections)
        self.registrar = SessionRegistrar(context)
        self.submitter = submission.CardSubmitter(context)
        self.ingester = RecordIngester(context)
        self._sockets: set[web.WebSocketResponse] = set()

    async def serve(self, request: web.Request) -> web.StreamResponse:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise RequestError(ErrorReason.UNAUTHENTICATED, "a sidecar sends its token as `Authorization: Bearer`")
        pod = await self._context.auth.authenticate_pod(token)
        socket = web.WebSocketResponse(
            max_msg_size=MAX_MESSAGE_BYTES, compress=False, heartbeat=3 * HEARTBEAT_SECONDS, timeout=1, autoping=False
        )
        await socket.prepare(request)
        self._sockets.add(socket)
        try:
            with metrics.LINKS.track_inprogress():
                async with asyncio.TaskGroup() as tasks:
                    if KEEPALIVE_HEADER in request.headers:
                        tasks.create_task(_send_keepalives(socket))
                    await self._run_connection(socket, pod, tasks)
        except ExceptionGroup as errors:
            await _close_after_error(socket, pod, errors.exceptions[0])
        finally:
            self._sockets.remove(socket)
        return socket

    async def close(self, _: web.Application) -> None:
        await asyncio.gather(*(socket.close(code=WSCloseCode.GOING_AWAY) for socket in self._sockets))

    async def _run_connection(
        self, socket: web.WebSocketResponse, pod: AuthenticatedPod, tasks: asyncio.TaskGroup
    ) -> NoReturn:
        """Always raises, which cancels the connection's other `tasks`."""
        hello = None
        with suppress(TimeoutError):
            async with asyncio.timeout(3 * HEARTBEAT_SECONDS):
                hello = await _receive_message(socket, lambda payload: None)
        if not isinstance(hello, Hello):
            raise RequestError(ErrorReason.MALFORMED, "the first message must be Hello")
        connection = await self.registrar.register_session(pod, hello)
        connection.accepts_drafts = hello.accepts_drafts
        async with self.shared_state.track_connection(connection):
            tasks.create_task(_send_messages(socket, connection))
            tasks.create_task(self._poll_images(connection))
            await self._dispatch_messages(socket, connection)
        raise ConnectionResetError

    async def _dispatch_messages(self, socket: web.WebSocketResponse, connection: SidecarConnection) -> None:
        self.status_publisher.add(connection)
        try:
            while message := await _receive_message(socket, partial(self.status_publisher.handle_pong, connection)):
                await _wait_for_first_status(connection)
                match message:
                    case Records():
                        await self._handle_records(connection, message)
                    case HoldRequest():
                        await self._handle_hold(connection, message.card)
                    case PolicyUpload():
                        await self._require_quota(connection)
                        await store_document(self._context.database, connection.workload, message.document)
                    case _InvalidHold():
                        _deny_card(connection, message.card.id, message.error)
                    case drafts.DraftQuery() | drafts.DraftClaim() | drafts.DraftResult():
                        await handle_draft_message(self._context.database, connection, message)
                    case Hello():
                        connection.sent_status = None
                        self.status_publisher.invalidate(connection.cursor.session)
                    case _:
                        await self.shared_state.handle_message(connection, message)
        finally:
            self.status_publisher.remove(connection)

    async def _handle_records(self, connection: SidecarConnection, message: Records) -> None:
        cursor = connection.cursor
        await self._require_quota(connection)
        await self.ingester.store_batch(cursor, message)
        connection.send(RecordsAck(cursor.stored.seq))
        if self.quota.should_stop(cursor.chain.stored_bytes) != connection.is_over_quota:
            self.status_publisher.invalidate(cursor.session)

    async def _require_quota(self, connection: SidecarConnection) -> None:
        """Raise if the session is over quota, after a delay that throttles reconnection. Status is sent meanwhile."""
        if self.quota.should_refuse(connection.cursor.chain.stored_bytes):
            self.status_publisher.invalidate(connection.cursor.session)
            await asyncio.sleep(QUOTA_BACKOFF_SECONDS)
            raise RequestError(
                ErrorReason.UNAVAILABLE, "review's storage is nearly full, and this session is over its quota"
            )

    async def _handle_hold(self, connection: SidecarConnection, card: Card) -> None:
        await self._require_quota(connection)
        session = connection.cursor.session
        await self._refresh_images(connection)
        try:
            granted = await self.submitter.submit_card(session, connection.workload, connection.task, card)
        except submission.InvalidCardError as invalid_card:
            _deny_card(connection, card.id, str(invalid_card))
        except submission.DuplicateCardError:
            connection.send(ApprovalAnswer(card.id, ApprovalStatus.EXPIRED, comment=drafts.DUPLICATE_COMMENT))
            connection.send(HoldAck(card.id))
        except RequestError:
            raise
        except Exception as error:
            _deny_card(connection, card.id, f"storing it failed with {describe_error(error)}")
        else:
            if granted:  # Before the acknowledgement, so that it is never seen pending.
                connection.send(ApprovalAnswer(card.id, granted.status, granted.approvers))
            connection.send(HoldAck(card.id))
            connection.pending_approvals.add(card.id)
            self.status_publisher.invalidate(session)

    async def _refresh_images(self, connection: SidecarConnection) -> None:
        """Fetch missing image digests. They are unknown until the agent's containers start, after the sidecar."""
        workload = connection.workload
        if all("@" in image for image in workload.images):
            return
        with suppress(RequestError, TimeoutError):
            async with asyncio.timeout(1):
                images = await self._context.auth.get_images(connection.cursor.session, workload)
            if images != workload.images:
                async with self._context.database.write() as tx:
                    await sessions.update_workload(tx, connection.cursor.session, replace(workload, images=images))
                connection.workload = replace(workload, images=images)
                connection.cursor.chain.images = images

    async def _poll_images(self, connection: SidecarConnection) -> None:
        for delay in (5, 30, 300):
            await asyncio.sleep(delay)
            await self._refresh_images(connection)


async def _wait_for_first_status(connection: SidecarConnection) -> None:
    """Wait until the session's status is queued, since it must precede any reply."""
    if not connection.first_status_sent.is_set():
        try:
            await asyncio.wait_for(connection.first_status_sent.wait(), HEARTBEAT_SECONDS)
        except TimeoutError:
            raise RequestError(ErrorReason.UNAVAILABLE, "review cannot read the session's status") from None


def _deny_card(connection: SidecarConnection, approval: str, reason: str) -> None:
    log.warning("refused approval %s of session %s: %s", approval, connection.cursor.session, reason)
    connection.send(HoldAck(approval))
    connection.send(ApprovalAnswer(approval, ApprovalStatus.DENIED, comment=f"Review refused the card: {reason}."))


async def _close_after_error(socket: web.WebSocketResponse, pod: AuthenticatedPod, error: Exception) -> None:
    """The sidecar reconnects, and resends whatever was not acknowledged."""
    name = f"{pod.workload.namespace}/{pod.workload.pod}"
    if isinstance(error, RequestError):
        log.warning("closed the link of %s: %s", name, escape_control_characters(error.detail))
        code = WSCloseCode.TRY_AGAIN_LATER if error.reason is ErrorReason.UNAVAILABLE else WSCloseCode.POLICY_VIOLATION
        await socket.close(code=code, message=error.detail.encode("ascii", "replace")[:123])
    elif not isinstance(error, ConnectionError):
        log.error("the link of %s failed: %s", name, describe_error(error))
        await socket.close(code=WSCloseCode.INTERNAL_ERROR)


async def _receive_message(
    socket: web.WebSocketResponse, on_pong: Callable[[bytes], None]
) -> _Message | _InvalidHold | None:
    while (frame := await socket.receive()).type in (WSMsgType.PING, WSMsgType.PONG):
        if frame.type is WSMsgType.PING:
            await socket.pong(frame.data)
        else:
            on_pong(frame.data)
    if frame.type not in (WSMsgType.BINARY, WSMsgType.TEXT):
        return None
    try:
        message: _Message = _decode(frame.data)
    except _DECODE_ERRORS as error:
        with suppress(*_DECODE_ERRORS):
            return replace(
                msgspec.json.decode(frame.data, type=_InvalidHold), error=escape_control_characters(str(error)[:300])
            )
        raise RequestError(ErrorReason.MALFORMED, str(error)) from None
    return message


async def _send_messages(socket: web.WebSocketResponse, connection: SidecarConnection) -> None:
    """After a `ConnectionError` the receiving task ends the connection, once it has stored what already arrived."""
    with suppress(ConnectionError):
        while message := await connection.send_queue.get():
            if isinstance(message, PingFrame):
                await socket.ping(message.payload)
            else:
                await socket.send_bytes(msgspec.json.encode(message))
        await socket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=b"the sidecar reads too slowly")


async def _send_keepalives(socket: web.WebSocketResponse) -> None:
    with suppress(ConnectionError):
        while True:
            await socket.pong()
            await asyncio.sleep(KEEPALIVE_SECONDS)
