"""One request, from the gate to its outcome. `Exchange._run` is the whole sequence.

Reference: HTTP / What the relay changes

- HTTP/1.1 and HTTP/2 work on either leg. HTTP/2 is offered upstream if the agent used it, for gRPC, or if the server
  has nothing else.
- Upstream connections are pooled by rule and destination. Only an unapproved `GET`, `HEAD` or `OPTIONS` of class `read`
  is retried, once, when a pooled connection closes before any response. Redirects are never followed.
- A repeated request header is joined, except between HTTP/2 peers if nothing evaluates it. Request trailers
  other than checksums are dropped, as are hop-by-hop headers, and `Host` is made canonical.
- `Alt-Svc` is dropped from responses, and on a rule with a credential so is `Set-Cookie`. Bare LF, folded lines, a
  space before a colon and redundant lengths are normalized, and that connection is not reused.
- WebSocket compression is disabled, so that messages can be masked. No other upgrade passes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from urllib.parse import unquote

from msgspec.structs import replace

from outgate.headline import Evidence
from outgate.model.base import Class
from outgate.pod import INTERNAL_HOST
from outgate.policy.decision import Decision
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import KUBERNETES_PROTOBUF
from outgate.protocols.http.matchers.kubernetes_requests import KubernetesRequest
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.protocols.http.tool_results import is_from_mcp_client, parse_tool_call
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import ActionContext, OutcomeFault, convert_to_refusal
from outgate_sidecar.gate.client import ActionClient, HeldBody
from outgate_sidecar.gate.gate import Gate
from outgate_sidecar.http.kubernetes import collect_diff, verify_operation
from outgate_sidecar.http.kubernetes_lookups import ObjectClient
from outgate_sidecar.http.model_calls import MAX_ABANDONED_CALL_SECONDS, DiscardingStream, convert_to_provider_error
from outgate_sidecar.http.outgoing import OutgoingRequest, build_outgoing_request
from outgate_sidecar.http.phases import ExchangePhase
from outgate_sidecar.http.pool import ConnectionPool, PoolKey
from outgate_sidecar.http.quotas import STALLED_STREAM_BYTES, BufferQuotas, Reservation
from outgate_sidecar.http.ranges import RangeRequest, RangeRetryError
from outgate_sidecar.http.replies import Reply, build_refusal_reply
from outgate_sidecar.http.request_body import CHUNK_BYTES, RequestBodyBuffer, RequestBodyReader
from outgate_sidecar.http.request_trailers import MAX_REQUEST_TRAILERS
from outgate_sidecar.http.requests import evaluates_headers
from outgate_sidecar.http.response_body import ResponseForwarder
from outgate_sidecar.http.streams import (
    AgentStream,
    Headers,
    Http2RequiredError,
    NoResponseError,
    RequestHead,
    UpstreamStream,
)
from outgate_sidecar.http.task_binding import bind_task, may_name_task
from outgate_sidecar.http.tool_calls import (
    CallKey,
    ProgressStream,
    get_call_key,
    parse_cancelled_key,
    select_tool_hold_seconds,
)
from outgate_sidecar.masking.registry import SecretRegistry

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})


@dataclass(frozen=True)
class HttpServices:
    """Dependencies of every exchange. `serve_internal` serves outgate.internal.

    `defer_request` saves a request, or returns its response if it was sent. `held_calls` are the waiting tool calls.
    """

    gate: Gate
    pool: ConnectionPool
    masks: SecretRegistry
    quotas: BufferQuotas
    serve_internal: Callable[[HttpAction], Awaitable[Reply]]
    defer_request: Callable[[str, HttpAction, RequestHead, RequestBodyBuffer, ActionClient], Awaitable[Reply | None]]
    held_calls: dict[CallKey, Exchange] = field(default_factory=dict)


class Exchange(ActionClient):
    """The receiver of the agent's stream, and the gate's client. With `approval`, only that approval can admit it.

    `_run` is an eager task: it runs inside `start` up to its first real wait. A request that needs no approval, new
    credential or new connection is therefore decided, recorded and written in the callback that read it, and any
    `await` on the way is still an ordinary one.

    A lock or the agent's disconnect must take effect at once, and cancelling a task does not. So an exchange ends
    only in `_close`, which is synchronous, and the task has nothing to clean up.
    """

    def __init__(
        self,
        services: HttpServices,
        agent: AgentStream,
        action: HttpAction,
        head: RequestHead,
        approval: str | None = None,
    ) -> None:
        self.phase = ExchangePhase.QUEUED
        self.action, self.head = action, head
        self.approval, self.justification = approval, head.justification
        self._services, self._agent = services, agent
        buffer = RequestBodyBuffer(services.quotas, action.upgrade)
        self._body = RequestBodyReader(agent, action, buffer, Reservation(services.quotas.buffers))
        self._stall_reservation = Reservation(services.quotas.buffers)
        self._task: asyncio.Task[object] | None = None
        self._context: ActionContext | None = None
        self._forwarder: ResponseForwarder | None = None
        self._held_call_key: CallKey | None = None

    def start(self) -> None:
        self.phase = self.phase.advance(ExchangePhase.ADMITTING)
        buffer = self._body.buffer
        if buffer.size:
            self.action.body = buffer.read_prefix(buffer.size)
        self.action.complete = buffer.complete
        asyncio.Task(self._run(), loop=asyncio.get_running_loop(), eager_start=True)
        if self.phase is not ExchangePhase.FORWARDING:
            self._call_guarded(self._body.reserve_buffers)

    async def _run(self) -> None:
        self._task = asyncio.current_task()
        try:
            if may_name_task(self._services.gate.session, self.action):
                await self._bind_task()
            if self.action.destination.host == INTERNAL_HOST:
                while not self.action.complete:
                    await self.read_more_body()
                self._send_reply(await self._services.serve_internal(self.action))
                return
            context = await self._admit_request()
            trailers = await self._forward_request(context)
            self._task = None
            if self._close(None):
                self._agent.send_end(trailers)
        except Exception as error:
            refusal = convert_to_refusal(error)
            if refusal is not error and self.phase is ExchangePhase.ADMITTING:  # A bug that the gate has not recorded.
                self._services.gate.record_refusal("http", str(self.action.destination), refusal, self.action)
            self.abort_action(refusal)

    async def _bind_task(self) -> None:
        gate, action = self._services.gate, self.action
        try:
            body = await bind_task(gate.session, action, self.read_more_body)
        except ActionRefusedError as refusal:
            gate.record_refusal("http", str(action.destination), refusal, action)
            raise
        if body is not None:
            self.replace_body(body)
            if b"content-length" in action.headers:
                action.headers[b"content-length"] = b"%d" % len(body)

    async def _admit_request(self) -> ActionContext:
        gate, started_at = self._services.gate, monotonic()
        try:
            if self.action.method == "POST" and "receive-pack" in unquote(self.action.target).lower():
                from outgate_sidecar.http.git_push import inspect_push

                await inspect_push(gate, self, self.action, self._body, partial(Exchange, self._services))
            context = await gate.admit(self.action, self)
        except ActionRefusedError as refusal:
            if refusal.reason is Reason.APPROVAL_DEFERRED and refusal.approval:
                request = self.action, self.head, self._body.buffer
                if reply := await self._services.defer_request(refusal.approval, *request, self):
                    self._send_reply(reply)
                    raise
            await self._read_refused_call()
            # git hangs if it receives a response before its upload ends.
            if not self._body.buffer.complete and self.waits_until_expiry:
                await self._body.discard_remainder()
            raise
        context.check_open()
        self._context = context
        if context.containment.redact and KUBERNETES_PROTOBUF in self.action.headers.get(b"accept", b""):
            # Only JSON can be redacted. Kubernetes clients decode whichever they receive.
            accept = self.action.headers[b"accept"]
            self.action.headers[b"accept"] = accept.replace(KUBERNETES_PROTOBUF, b"application/json")
        if self._services.held_calls:
            self._end_cancelled_call()
        if self.head.original_fields and (context.approved or evaluates_headers(context.policy, self.action)):
            self.head.original_fields = None  # The joined values were shown or evaluated, so they are sent.
        if context.approved:  # A card does not show the case of header names, which could carry data.
            self.head.header_case = {name: name.title() for name in self.action.headers}
        else:
            gate.metrics.observe_latency(monotonic() - started_at)
        return context

    async def _read_refused_call(self) -> None:
        """Read an MCP request that was refused by its head alone, because the reply needs its id."""
        if b"mcp-protocol-version" in self.action.headers and is_from_mcp_client(self.action):
            with suppress(ActionRefusedError):
                while not self.action.complete and len(self.action.body) < CHUNK_BYTES:
                    await self.read_more_body()

    def _end_cancelled_call(self) -> None:
        """If this request cancels a held call, stop that one, or it would use its approval with nobody to read it."""
        key = parse_cancelled_key(self.action)
        if key and (held := self._services.held_calls.get(key)) and held.phase is ExchangePhase.ADMITTING:
            held.abort_action(ActionRefusedError(Reason.APPROVAL_PENDING, "The client cancelled the call."))

    async def _forward_request(self, context: ActionContext) -> Headers:
        """Send the request and forward the response. Return its trailers.

        A request is sent again only if it cannot have had an effect: the upstream supports only HTTP/2, or a pooled
        connection ended with no response to a read. Each can happen once, since a retry uses a new connection.
        A read of a range is also sent again if `RangeRequest` needs a different range.
        """
        pool, head, decision = self._services.pool, self.head, context.decision
        self.phase = self.phase.advance(ExchangePhase.CONNECTING)
        outgoing = await build_outgoing_request(self.action, head, context, self)
        request, certificate = outgoing.request, outgoing.certificate
        if head.length is None and self._body.buffer.complete and not self._body.select_trailers(context):
            head.length = self._body.buffer.size
        is_read = head.bodiless and request.method in _SAFE_METHODS and decision.class_ is Class.READ
        retryable = is_read and not context.approved
        ranges = RangeRequest.from_action(self.action, context)
        while True:
            pool_key = PoolKey(request.destination, decision.rule, certificate, head.http2, request.upgrade)
            pooled = pool.acquire(pool_key, retryable) if self._forwarder is None else None
            try:
                return await self._send_request(outgoing, context, pooled or await pool.dial(pool_key), ranges)
            except Http2RequiredError:
                if head.http2 or (self._forwarder and not self._body.replayable):
                    raise
                head.http2 = True
            except RangeRetryError:
                if not (is_read and self._body.replayable):
                    raise
            except NoResponseError:
                if not (retryable and pooled and self._body.replayable):
                    raise
            if self.phase is ExchangePhase.FORWARDING:
                self.phase = self.phase.advance(ExchangePhase.CONNECTING)
                context.reset_sent_count()

    async def _send_request(
        self, outgoing: OutgoingRequest, context: ActionContext, upstream: UpstreamStream, ranges: RangeRequest | None
    ) -> Headers:
        self.phase = self.phase.advance(ExchangePhase.FORWARDING)
        agent_writable, future = not self._stall_reservation.size, asyncio.get_running_loop().create_future()
        self._forwarder = ResponseForwarder(
            self.action, context, self._agent, upstream, self._body, agent_writable, future
        )
        if ranges is None:
            upstream.send_head(outgoing.request, self.head, self._forwarder)
        else:
            upstream.send_head(
                ranges.build_request(outgoing.request), self.head, ranges.wrap_receiver(self._forwarder, upstream)
            )
        await self._body.send_to(outgoing.create_body_sink(upstream), context)
        result: Headers | ActionRefusedError = await future
        if isinstance(result, ActionRefusedError):
            raise result
        return result

    # The gate's client.

    @property
    def waits_until_expiry(self) -> bool:  # type: ignore[override]
        from outgate.protocols.http.git_requests import is_git_request

        return is_git_request(self.action)

    async def read_more_body(self) -> None:
        if not self.action.complete:
            await self._body.extend_action_body()
        elif not await verify_operation(self._services.gate.session, self._create_object_client, self.action):
            await super().read_more_body()

    async def _collect_kubernetes_diff(self, decision: Decision) -> Sequence[Evidence]:
        body = await self.read_held_body()
        action = replace(self.action, body=body.prefix, complete=True)
        return await collect_diff(self._create_object_client, action, decision) if len(body.prefix) == body.size else ()

    def _create_object_client(self, rule: CompiledHttpRule, action: HttpAction) -> ObjectClient:
        return ObjectClient(self._services.gate, self._services.pool, self.origin, rule, action)

    async def read_held_body(self) -> HeldBody:
        if self.action.push_report:
            return self._body.buffer.get_spooled_content()
        content = await self._body.read_content()
        if len(content.prefix) == content.size and is_from_mcp_client(self.action):
            self.action.body, self.action.complete = content.prefix, True
        return content

    async def collect_evidence(self, decision: Decision) -> Sequence[Evidence]:
        if any(isinstance(part, KubernetesRequest) and part.has_diff for part in decision.parts):
            return await self._collect_kubernetes_diff(decision)
        return self.action.push_report.evidence if self.action.push_report else ()

    def select_hold_seconds(self, hold_seconds: float) -> float | None:
        call = parse_tool_call(self.action)
        return select_tool_hold_seconds(call, hold_seconds) if call else super().select_hold_seconds(hold_seconds)

    def notify_held(self, approval: str) -> None:
        if self._held_call_key is None and (call := parse_tool_call(self.action)):
            self._held_call_key = get_call_key(self.action, call.id)
            self._services.held_calls[self._held_call_key] = self
            if call.progress_token is not None:
                self._agent = ProgressStream(self._agent, call, approval)

    def replace_body(self, body: bytes) -> None:
        self._body.replace_content(body)
        self.head.length = len(body)

    def abort_action(self, refusal: ActionRefusedError) -> None:
        """Respond with `refusal`, or abort the agent's stream if the response has begun."""
        if self._forwarder is not None and self._forwarder.head_sent:
            if self._close(refusal.reason):
                self._agent.abort()
            return
        if self._context is not None and refusal.rule is None and self._context.decision.rule:
            refusal.rule = self._context.decision.rule.name
        reply = build_refusal_reply(self.action, refusal)
        self._send_reply(convert_to_provider_error(reply, refusal, self._services.gate.session.policy), refusal.reason)

    # The receiver of the agent's stream.

    def on_body(self, data: bytes) -> None:
        self._call_guarded(self._body.receive_chunk, data)

    def on_end(self, trailers: Headers) -> None:
        if trailers:
            self._body.trailers = trailers[:MAX_REQUEST_TRAILERS]
        self._call_guarded(self._body.receive_end, self.head.length)

    def on_flush(self) -> None:
        self._call_guarded(self._body.flush)

    def on_writable(self, writable: bool) -> None:
        self._call_guarded(self._stall_reservation.resize, 0 if writable else STALLED_STREAM_BYTES)
        if self._forwarder is not None:
            self._forwarder.set_agent_writable(writable)

    def on_lost(self, error: ActionRefusedError) -> None:
        self.abandon()

    def _call_guarded[*Arguments](self, function: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Do nothing once the exchange is closed. An error ends this exchange, not the connection that called it."""
        if self.phase is not ExchangePhase.CLOSED:
            try:
                function(*arguments)
            except Exception as error:
                self.abort_action(convert_to_refusal(error))

    # Termination.

    def abandon(self) -> None:
        """Under a budget, a model call that was sent is read to its end, since only that has its usage."""
        context = self._context
        if not (context and context.decision.model_counters and self._forwarder and not context.is_sending):
            self._close(OutcomeFault.AGENT_GONE)
        elif not context.is_abandoned:
            context.is_abandoned, self._agent = True, DiscardingStream()
            self._forwarder.replace_agent(self._agent)
            loop = asyncio.get_running_loop()
            timer = loop.call_later(MAX_ABANDONED_CALL_SECONDS, self._close, OutcomeFault.AGENT_GONE)
            self._forwarder.result.add_done_callback(lambda _: timer.cancel())

    def _send_reply(self, reply: Reply, cause: Reason | None = None) -> None:
        if self._close(cause):
            reply.send(self._agent, with_body=self.action.method != "HEAD")

    def _close(self, cause: OutcomeFault | Reason | None) -> bool:
        """Record the outcome, and release all but the agent's stream. Return False if that was already done."""
        if self.phase is ExchangePhase.CLOSED:
            return False
        self.phase = ExchangePhase.CLOSED
        if self._task is not None:
            self._task.cancel()
        if self._forwarder is not None:
            self._forwarder.close()
        if self._context is not None:
            self._context.close(cause)
        if self._held_call_key is not None:
            if self._services.held_calls.get(self._held_call_key) is self:
                del self._services.held_calls[self._held_call_key]
            if isinstance(self._agent, ProgressStream):
                self._agent.stop_progress()
        self._body.close()
        self._stall_reservation.resize(0)
        self._task = self._forwarder = self._context = None
        return True
