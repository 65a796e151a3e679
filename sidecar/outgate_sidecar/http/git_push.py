"""The inspection of a git push over HTTP."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol

from outgate.decide import decide
from outgate.git.push import parse_push
from outgate.git.report import PushReport, has_pack
from outgate.model.base import Effect
from outgate.policy.decision import Decision
from outgate.protocols.http.action import AUTHENTICATION_HEADERS, HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate.task import TOKEN_HEADER
from outgate_sidecar.event_loop import AsyncCondition
from outgate_sidecar.gate.client import ActionClient
from outgate_sidecar.gate.gate import Gate
from outgate_sidecar.git.inspector import PushInspector, check_fetch_allowed, create_size_error
from outgate_sidecar.git.spool import PackSpool
from outgate_sidecar.http.request_body import RequestBodyReader
from outgate_sidecar.http.response_sink import ResponseSink
from outgate_sidecar.http.streams import AgentStream, HeaderBlock, Headers, RequestHead
from outgate_sidecar.session.session import Session

_COPIED_HEADERS = AUTHENTICATION_HEADERS | {TOKEN_HEADER, b"host", b"user-agent", b"proxy-authorization"}


class _Exchange(Protocol):
    def start(self) -> None: ...
    def on_body(self, data: bytes) -> None: ...
    def on_end(self, trailers: Headers) -> None: ...
    def abandon(self) -> None: ...


type _ExchangeFactory = Callable[[AgentStream, HttpAction, RequestHead], _Exchange]


class _SpoolingStream(ResponseSink):
    """An `AgentStream` that writes a response to a spool. `succeeded` is None until the response ends."""

    def __init__(self, spool: PackSpool) -> None:
        self.succeeded: bool | None = None
        self.changed = AsyncCondition()
        self._spool, self._status = spool, 0

    def send_head(self, status: int, reason: bytes, headers: HeaderBlock, length: int | None) -> None:
        self._status = status

    def send_body(self, data: bytes) -> None:
        try:
            self._spool.append(data)
        except ActionRefusedError:
            self.abort()

    def send_end(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None:
        self.succeeded = self._status == 200 and self.succeeded is None
        self.changed.notify_all()

    def abort(self) -> None:
        self.succeeded = False
        self.changed.notify_all()


async def inspect_push(
    gate: Gate, client: ActionClient, action: HttpAction, body: RequestBodyReader, create_exchange: _ExchangeFactory
) -> None:
    """If the rules permit the push, spool its body and set `action.push_report`."""
    session = gate.session
    try:
        while (decision := decide(session.policy, session.state, action, monotonic())).reason is Reason.BODY_NEEDED:
            await client.read_more_body()
        if decision.effect is not Effect.DENY and has_pack(decision.parts):
            await _read_push(session, action, decision, body, create_exchange)
    except ActionRefusedError as refusal:
        gate.record_refusal("http", str(action.destination), refusal, action)
        raise


async def _read_push(
    session: Session, action: HttpAction, decision: Decision, body: RequestBodyReader, create_exchange: _ExchangeFactory
) -> None:
    async def upload_pack(request: bytes | None, spool: PackSpool) -> None:
        fetch, stream = _build_fetch(action, request), _SpoolingStream(spool)
        check_fetch_allowed(session, fetch)
        head = RequestHead({name: name.title() for name in fetch.headers}, len(fetch.body), request is None, False)
        exchange = create_exchange(stream, fetch, head)
        try:
            if request:
                exchange.on_body(request)
            exchange.on_end([])
            exchange.start()
            await stream.changed.wait_until(lambda: stream.succeeded is not None)
        finally:
            exchange.abandon()
        if not stream.succeeded:
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The fetch failed.")

    if action.headers.get(b"content-encoding", b"identity") != b"identity":
        await body.spool_content(lambda: None)
        action.push_report = PushReport(error="its request is compressed")
        return
    with PushInspector(session, action, decision, upload_pack) as inspector:
        await _inspect_arriving_pack(inspector, body, parse_push(action.body, complete=action.complete).pack_offset)
        await inspector.attach_report()


async def _inspect_arriving_pack(inspector: PushInspector, body: RequestBodyReader, pack_offset: int) -> None:
    """Read the pack in a thread while the event loop spools it."""
    buffer, progress = body.buffer, AsyncCondition()
    readable_bytes, has_ended = 0, False

    def report_progress() -> None:
        nonlocal readable_bytes
        readable_bytes = buffer.spooled_bytes
        progress.notify_all()

    def read_at(offset: int, size: int) -> bytes:
        if offset >= readable_bytes:
            inspector.call_from_thread(progress.wait_until(lambda: offset < readable_bytes or has_ended))
        if offset >= readable_bytes and buffer.size > readable_bytes:
            raise create_size_error(readable_bytes)
        return buffer.read_at(offset, min(size, max(0, readable_bytes - offset)))

    reading = asyncio.ensure_future(inspector.read_pack(read_at, pack_offset))
    try:
        await body.spool_content(report_progress)
        has_ended = True
        progress.notify_all()
        if await reading not in (buffer.size, None) or (reading.result() and not buffer.complete):
            raise ActionRefusedError(Reason.MALFORMED, "The push has data after its pack.")
    finally:
        reading.cancel()


def _build_fetch(push: HttpAction, request: bytes | None) -> HttpAction:
    repository_path = push.target.rstrip("/").rpartition("/")[0]
    headers = {name: value for name, value in push.headers.items() if name in _COPIED_HEADERS}
    headers[b"git-protocol"] = b"version=2"
    if request is None:
        target = f"{repository_path}/info/refs?service=git-upload-pack"
        return HttpAction(push.destination, "GET", target, headers, is_inspection=True)
    headers[b"content-type"] = b"application/x-git-upload-pack-request"
    headers[b"content-length"] = b"%d" % len(request)
    target = f"{repository_path}/git-upload-pack"
    return HttpAction(push.destination, "POST", target, headers, request, is_inspection=True)
