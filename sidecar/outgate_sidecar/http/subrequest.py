"""A request that the sidecar makes for the agent, through the same gate: a deferred request or an MCP tool call."""

import asyncio
from collections.abc import Iterable, Sequence

import msgspec

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate.trace import LabelSource
from outgate_sidecar.event_loop import AsyncCondition
from outgate_sidecar.gate.action_context import OutcomeFault
from outgate_sidecar.gate.client import DraftOrigin
from outgate_sidecar.http.exchange import Exchange, HttpServices
from outgate_sidecar.http.phases import ExchangePhase
from outgate_sidecar.http.response_sink import ResponseSink
from outgate_sidecar.http.streams import HeaderBlock, Headers, RequestHead, parse_header_block

MAX_RESULT_BYTES = 2**20
"""Limit: A response body in a tool's or a deferred request's result. Beyond it, it is truncated and `cut` is true."""


class SubrequestResult(msgspec.Struct):
    """`cut` is true if `body` is truncated. It is the field's name on disk and in the agent's API.

    `labels` are those that the response added to the session. An isolated task has its labels on every pod.
    """

    status: int = 0
    headers: Headers = []
    body: bytes = b""
    cut: bool = False
    labels: dict[str, LabelSource] = {}


class _CollectingStream(ResponseSink):
    """An `AgentStream` that collects the response."""

    def __init__(self) -> None:
        self.result = SubrequestResult()
        self.body = bytearray()
        self.complete = False
        self.reading = True
        self.changed = AsyncCondition()

    def send_head(self, status: int, reason: bytes, headers: HeaderBlock, length: int | None) -> None:
        self.result = SubrequestResult(status, parse_header_block(headers))

    def send_body(self, data: bytes) -> None:
        self.body += data[: MAX_RESULT_BYTES + 1 - len(self.body)]
        if len(self.body) > MAX_RESULT_BYTES:
            self.abort()

    def send_end(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None:
        self.complete = True
        self.changed.notify_all()

    def abort(self) -> None:
        self.result.cut = True
        self.send_end()

    def set_reading(self, reading: bool) -> None:
        self.reading = reading
        self.changed.notify_all()


class _ReportingExchange(Exchange):
    """`refusal` is set if a refusal was sent in place of the response."""

    refusal: ActionRefusedError | None = None
    session_labels: dict[str, LabelSource] | None = None

    def abort_action(self, refusal: ActionRefusedError) -> None:
        if self.phase is not ExchangePhase.CLOSED and not (self._forwarder and self._forwarder.head_sent):
            self.refusal = refusal
        super().abort_action(refusal)

    def _close(self, cause: OutcomeFault | Reason | None) -> bool:
        if self._context and not self._context.decision.isolated_task:
            self.session_labels = self._context.get_response_labels()
        return super()._close(cause)


async def run_subrequest(
    services: HttpServices,
    action: HttpAction,
    head: RequestHead,
    body: Iterable[bytes],
    timeout_seconds: float,
    approval: str | None = None,
    origin: DraftOrigin | None = None,
) -> SubrequestResult:
    """Return the response, which may be a refusal. With `approval`, only that approval can admit the request."""
    agent = _CollectingStream()
    exchange = _ReportingExchange(services, agent, action, head, approval)
    exchange.origin = origin
    return await _collect_result(exchange, agent, body, timeout_seconds)


async def send_subrequest(
    services: HttpServices, action: HttpAction, head: RequestHead, body: Iterable[bytes], timeout_seconds: float
) -> SubrequestResult:
    """Like `run_subrequest`, but raise `ActionRefusedError` for a refusal before the response begins."""
    agent = _CollectingStream()
    exchange = _ReportingExchange(services, agent, action, head)
    result = await _collect_result(exchange, agent, body, timeout_seconds)
    if exchange.refusal:
        raise exchange.refusal
    return result


async def _collect_result(
    exchange: _ReportingExchange, agent: _CollectingStream, body: Iterable[bytes], timeout_seconds: float
) -> SubrequestResult:
    exchange.start()
    try:
        async with asyncio.timeout(timeout_seconds):
            for chunk in body:
                await agent.changed.wait_until(lambda: agent.reading or agent.complete)
                exchange.on_body(chunk)
                exchange.on_flush()
            exchange.on_end([])
            exchange.on_flush()
            await agent.changed.wait_until(lambda: agent.complete)
    except TimeoutError:
        agent.result.cut = True
    finally:
        exchange.abandon()
    agent.result.body = bytes(agent.body[:MAX_RESULT_BYTES])
    agent.result.labels = exchange.session_labels or {}
    return agent.result
