"""Requests of a `deferred` rule, saved to disk and sent by the sidecar once they are approved.

Reference: Approvals / Deferred requests

A repeat joins the card from any pod with the same policy, service account and task. Once the request has been sent, a
repeat gets the saved response with its labels, and sends nothing. Review stores that response encrypted.

Another sidecar evaluates the request with the labels and task that it was held under. If none is running, the card says
so. A sidecar claims the request in review just before it sends it, and only the first claim succeeds. If that pod then
dies, the outcome is unknown, and the request is not sent again. If the client has closed its MCP session by the time of
the approval, the sidecar opens a new one for the call.
"""

import asyncio
import logging
import math
import os
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from time import monotonic

import msgspec

from outgate import events
from outgate.events import ApprovalStatus
from outgate.model.base import parse_duration
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.tool_results import parse_tool_call
from outgate.reasons import ActionRefusedError, Reason
from outgate.wire.drafts import SEND_TIMEOUT_SECONDS, DraftQuery, DraftResult
from outgate_sidecar.atomic_write import write_atomically
from outgate_sidecar.event_loop import supervise_task
from outgate_sidecar.gate.approval_refusals import check_approved
from outgate_sidecar.gate.client import ActionClient, DraftOrigin
from outgate_sidecar.http.deferred_replies import build_saved_reply
from outgate_sidecar.http.draft_results import DraftFollower, UnknownOutcome, decode_result, encode_result
from outgate_sidecar.http.mcp_sessions import ensure_mcp_session
from outgate_sidecar.http.quotas import BufferQuotas
from outgate_sidecar.http.replies import Reply
from outgate_sidecar.http.request_body import CHUNK_BYTES, RequestBodyBuffer
from outgate_sidecar.http.streams import RequestHead
from outgate_sidecar.http.subrequest import SubrequestResult
from outgate_sidecar.links.drafts import DraftClient
from outgate_sidecar.session.session import Session

log = logging.getLogger(__name__)

RETRY_DELAY_SECONDS = 2.0
MAX_RESULTS = 64
"""Limit: Responses of deferred requests in a pod. Beyond it, the oldest is kept only in review, until it expires."""

_TRANSIENT_REASONS = frozenset(reason.encode() for reason in Reason if reason.status in (429, 503))

SendRequest = Callable[
    [HttpAction, RequestHead, Iterable[bytes], float, str | None, DraftOrigin | None], Awaitable[SubrequestResult]
]


class _DeferredRequest(msgspec.Struct):
    action: HttpAction
    header_case: dict[bytes, bytes] = msgspec.field(name="spellings")
    size: int
    origin: DraftOrigin | None = None


class DeferredRequestQueue:
    """A request is stored as `ID.head` and `ID.body` until it is resolved, and its response as `ID.result`.

    The head is deleted only after the result is saved, here and in review. So a head whose approval is gone means an
    unknown outcome if this session has claimed the request. Otherwise `follower` reports what another pod does with it.
    """

    def __init__(
        self, directory: Path, session: Session, quotas: BufferQuotas, drafts: DraftClient, send: SendRequest
    ) -> None:
        directory.mkdir(exist_ok=True)
        self._directory = directory
        self._session = session
        self._quotas = quotas
        self._send = send
        self._drafts = drafts
        self.follower = DraftFollower(session, drafts)
        self._tasks: set[asyncio.Task[None]] = set()
        self._unresolved_ids: set[str] = set()
        self._unsaved_results: dict[str, SubrequestResult | UnknownOutcome] = {}
        self._save_lock = asyncio.Lock()

    def resume(self) -> None:
        for path in self._directory.glob("*.head"):
            request = msgspec.msgpack.decode(path.read_bytes(), type=_DeferredRequest)
            self._quotas.disk.acquire(request.size)
            self._start_task(path.stem, request)

    async def handle_request(
        self, approval_id: str, action: HttpAction, head: RequestHead, body: RequestBodyBuffer, client: ActionClient
    ) -> Reply | None:
        """Save the request. Return its response if it has been sent, and None while it has not.

        A repeated tool call is how a model asks for the result, so it waits for the answer as a held call does.
        """
        session = self._session
        is_repeat = self.is_unresolved(approval_id)
        await self.save_request(approval_id, action, head, body)
        approval = session.state.get_approval(approval_id)
        if approval and approval.status is ApprovalStatus.PENDING and not (is_repeat and parse_tool_call(action)):
            return None
        hold_seconds = client.select_hold_seconds(parse_duration(session.policy.spec.approvals.hold))
        deadline = monotonic() + (math.inf if hold_seconds is None else hold_seconds)
        if is_held := self.is_unresolved(approval_id):
            client.notify_held(approval_id)
            await session.changed.wait_until(
                lambda: not self.is_unresolved(approval_id) or session.get_halt_decision(), hold_seconds
            )
        if halt_decision := session.get_halt_decision():
            raise halt_decision.to_error()
        if self.is_unresolved(approval_id):
            return None
        result, approval = self.get_result(approval_id), session.state.get_approval(approval_id)
        if result is None and approval:
            check_approved(session, approval_id)
        elif result is None:
            status = await self.follower.wait_for_status(approval_id, 0)
            if status.is_unresolved and (status.status is ApprovalStatus.APPROVED or parse_tool_call(action)):
                if not is_held:
                    client.notify_held(approval_id)
                status = await self.follower.wait_for_status(approval_id, deadline)
            if status.is_unresolved:
                return None
            result = self.follower.accept_result(approval_id, status)
        return build_saved_reply(action, approval_id, result if isinstance(result, SubrequestResult) else None)

    async def save_request(
        self,
        approval_id: str,
        action: HttpAction,
        head: RequestHead,
        body: RequestBodyBuffer,
        origin: DraftOrigin | None = None,
    ) -> None:
        """Return once the request is durable. An identical request waits for the lock, and finds it saved."""
        async with self._save_lock:
            if self.is_unresolved(approval_id) or self._session.state.get_approval(approval_id) is None:
                return
            request = _DeferredRequest(
                msgspec.structs.replace(action, body=b"", complete=False), head.header_case, body.size, origin
            )
            self._quotas.disk.acquire(request.size)
            try:
                await _write_body(self._get_path(approval_id, "body"), chain(body.read_spooled(), body.chunks))
                write_atomically(self._get_path(approval_id, "head"), msgspec.msgpack.encode(request))
            except BaseException as error:
                self._quotas.disk.release(request.size)
                self._get_path(approval_id, "body").unlink(missing_ok=True)
                if isinstance(error, OSError):
                    detail = f"The sidecar cannot save the deferred request: {error.strerror}."
                    raise ActionRefusedError(Reason.CANNOT_RECORD, detail) from None
                raise
            self._start_task(approval_id, request)

    def is_unresolved(self, approval_id: str) -> bool:
        return approval_id in self._unresolved_ids

    def get_result(self, approval_id: str) -> SubrequestResult | UnknownOutcome | None:
        path = self._get_path(approval_id, "result")
        if not path.exists():
            return self._unsaved_results.get(approval_id)
        return decode_result(path.read_bytes())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start_task(self, approval_id: str, request: _DeferredRequest) -> None:
        self._unresolved_ids.add(approval_id)
        task = asyncio.create_task(supervise_task(partial(self._resolve_request, approval_id, request)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _resolve_request(self, approval_id: str, request: _DeferredRequest) -> None:
        """Safe to run again after a crash or an exception, since the request is sent only on its unused approval."""
        result = await self._obtain_result(approval_id, request)
        self._get_path(approval_id, "body").unlink(missing_ok=True)
        is_saved = True
        try:
            if result is not None:
                self._save_result(approval_id, result)
        except OSError as error:
            log.warning(
                "cannot save the result of approval %s, so it is kept in memory: %s", approval_id, error.strerror
            )
            self._unsaved_results[approval_id], is_saved = result or UnknownOutcome(), False
            for old_id in list(self._unsaved_results)[:-MAX_RESULTS]:
                del self._unsaved_results[old_id]
        self._quotas.disk.release(request.size)
        self._drafts.claimed_ids.discard(approval_id)
        self._unresolved_ids.discard(approval_id)
        self._session.changed.notify_all()
        if result is not None:
            await self._drafts.send_with_retry(DraftResult(approval=approval_id, result=encode_result(result)))
        if is_saved and not self.is_unresolved(approval_id):
            self._get_path(approval_id, "head").unlink(missing_ok=True)

    async def _obtain_result(
        self, approval_id: str, request: _DeferredRequest
    ) -> SubrequestResult | UnknownOutcome | None:
        """Return None if the request was not approved, or if its result is, or will be, another attempt's."""
        session = self._session
        if session.state.get_approval(approval_id) is None:
            if saved_result := self.get_result(approval_id):
                return saved_result
            return UnknownOutcome() if await self._get_sender(approval_id) == "self" else None
        result = await self._send_when_approved(approval_id, request)
        if approval_id in self._drafts.claimed_ids:
            return result
        is_used = session.state.get_approval(approval_id) is None and any(
            approval.id == approval_id for approval in session.state.used_approvals
        )
        # The agent is told of a refusal only once no other pod can send the request.
        if result and not is_used and (await self._drafts.claim_draft(approval_id)).sender != "other":
            return result
        if (approval := session.state.get_approval(approval_id)) and approval.status is ApprovalStatus.APPROVED:
            session.record_with_retry(events.Dropped(approval_id))
        return None

    async def _get_sender(self, approval_id: str) -> str:
        return (await self._drafts.send_with_retry(DraftQuery(approval=approval_id))).sender

    async def _send_when_approved(self, approval_id: str, request: _DeferredRequest) -> SubrequestResult | None:
        """An outage before the commit leaves the approval unused, so trying again cannot repeat the request."""
        session = self._session

        def get_status() -> ApprovalStatus | None:
            approval = session.state.get_approval(approval_id)
            return approval.status if approval else None

        await session.changed.wait_until(lambda: get_status() is not ApprovalStatus.PENDING)
        result = None
        while get_status() is ApprovalStatus.APPROVED:
            if await self._get_sender(approval_id) == "other":
                return None
            with self._get_path(approval_id, "body").open("rb") as file:
                action = msgspec.structs.replace(request.action, headers=request.action.headers.copy())
                head = RequestHead(request.header_case, request.size, request.size == 0, False)
                async with ensure_mcp_session(session, action, self._send):
                    result = await self._send(
                        action,
                        head,
                        iter(partial(file.read, CHUNK_BYTES), b""),
                        SEND_TIMEOUT_SECONDS,
                        approval_id,
                        request.origin,
                    )
            if dict(result.headers).get(b"Outgate-Reason") not in _TRANSIENT_REASONS:
                break
            await session.changed.wait_until(lambda: get_status() is not ApprovalStatus.APPROVED, RETRY_DELAY_SECONDS)
        return result

    def _save_result(self, approval_id: str, result: SubrequestResult | UnknownOutcome) -> None:
        write_atomically(self._get_path(approval_id, "result"), encode_result(result))
        for expired_path in sorted(self._directory.glob("*.result"), key=os.path.getmtime)[:-MAX_RESULTS]:
            expired_path.unlink()

    def _get_path(self, approval_id: str, suffix: str) -> Path:
        return self._directory / f"{approval_id}.{suffix}"


async def _write_body(path: Path, chunks: Iterable[bytes]) -> None:
    """Write in a thread: the event loop must stay free to abort streams within a second of a lock."""
    with path.open("wb") as file:
        for chunk in chunks:
            await asyncio.to_thread(file.write, chunk)
        file.flush()
        await asyncio.to_thread(os.fsync, file.fileno())
