"""A response, from the upstream's stream through the action's context to the agent's stream."""

import asyncio
import re
from collections import deque
from collections.abc import Iterator

import msgspec

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import ActionContext, Deliverable, ResponseStream, convert_to_refusal
from outgate_sidecar.http.pagination import rewrite_pagination_links
from outgate_sidecar.http.phases import MessagePhase
from outgate_sidecar.http.request_body import RequestBodyReader
from outgate_sidecar.http.scrubbing import OpaqueBody, Scrubber, select_scrubber
from outgate_sidecar.http.scrubbing.downloads import is_stored_file
from outgate_sidecar.http.scrubbing.resources import ScrubberResources
from outgate_sidecar.http.streams import (
    EARLY_HINTS,
    HOP_BY_HOP,
    AgentStream,
    HeaderBlock,
    Headers,
    UpstreamStream,
    format_header_block,
    parse_header_block,
)

# How many chunks a scrubber may produce before the event loop serves other connections.
CHUNKS_PER_ITERATION = 16
MAX_WITHHOLD_SECONDS = 1.0
"""Limit: Time for which a compressed response is withheld until it is known to contain no secret. Beyond it, the
response is streamed, and a secret ends it if it has a Content-Length."""

# An upstream may not direct the agent to a port that bypasses the sidecar, or set the sidecar's own headers.
_DROPPED_NAMES = HOP_BY_HOP | {b"content-length", b"te", b"alt-svc", b"outgate-reason", b"outgate-approval"}
_CONTENT_FIELD = re.compile(rb"\r\n(content-(?:length|type|encoding)|transfer-encoding|grpc-encoding):[ \t]*+([^\r]*+)")


def _compile_field_pattern(names: frozenset[bytes]) -> re.Pattern[bytes]:
    initials = bytes({name[0] for name in names})
    return re.compile(rb"\r\n(?=[%b])(?:%b):[^\r]*+" % (initials, b"|".join(sorted(names))), re.IGNORECASE)


_DROPPED_FIELDS = _compile_field_pattern(_DROPPED_NAMES)
# A cookie that was obtained with a credential is a credential.
_DROPPED_FIELDS_WITH_CREDENTIAL = _compile_field_pattern(_DROPPED_NAMES | {b"set-cookie"})


def _parse_content_fields(headers: HeaderBlock) -> dict[bytes, bytes]:
    """Return the fields that describe the body, in lower case. The values of a repeated field are joined."""
    matches = _CONTENT_FIELD.findall(headers.lower())
    fields = dict(matches)
    if len(fields) < len(matches):
        return {name: b",".join(value for match_name, value in matches if match_name == name) for name in fields}
    return fields


class ResponseForwarder(msgspec.Struct, eq=False):
    """The receiver of the upstream's stream, and its owner until the response ends.

    Chunks are forwarded from the transport's callbacks, because waking a task for each would add to every event of a
    model's stream. The exchange only awaits `result`: the trailers once the whole body is forwarded, or else the error.
    The exchange, not this object, ends the agent's stream.
    """

    _action: HttpAction
    _context: ActionContext
    _agent: AgentStream
    _upstream: UpstreamStream | None
    _request_body: RequestBodyReader
    _agent_writable: bool
    result: asyncio.Future[Headers | ActionRefusedError]
    phase: MessagePhase = MessagePhase.HEAD
    head_sent: bool = False
    _unsent_head: tuple[int, bytes, HeaderBlock, int | None] | None = None
    _remaining_bytes: int | None = None
    _stream: ResponseStream | None = None
    _is_opaque: bool = False
    _scrubber: Scrubber | None = None
    _resources: ScrubberResources | None = None
    _withhold_timer: asyncio.TimerHandle | None = None
    _backlog: deque[Iterator[Deliverable]] | None = None
    _trailers: Headers = []

    def on_head(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        try:
            self._forward_head(status, reason, headers)
        except Exception as error:
            self._finish(convert_to_refusal(error))

    def _forward_head(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        if status == EARLY_HINTS:
            hints = self._context.deliver_metadata(_DROPPED_FIELDS_WITH_CREDENTIAL.sub(b"", headers))
            if not self._context.containment.store:  # Hints are optional, so they do not wait for other pods.
                self._agent.send_interim(status, b"Early Hints", hints)
            return
        self.phase = self.phase.advance(MessagePhase.BODY)
        context = self._context
        context.status = status
        if status == 401 and context.grant is not None:
            context.grant.report_rejection()
        content_fields = _parse_content_fields(headers)
        headers = (_DROPPED_FIELDS if context.grant is None else _DROPPED_FIELDS_WITH_CREDENTIAL).sub(b"", headers)
        masked = context.deliver_metadata(reason + headers)
        reason, headers = masked[: len(reason)], rewrite_pagination_links(self._action.target, masked[len(reason) :])
        if context.masks.token_formats and is_stored_file(self._action.method, headers):
            context.masks.token_formats = False
        length = None
        if b"transfer-encoding" not in content_fields:
            declared = content_fields.get(b"content-length", b"").rstrip()
            self._remaining_bytes = length = int(declared) if declared.isdigit() and status != 101 else None
        elif content_fields[b"transfer-encoding"].rstrip() != b"chunked":
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The upstream used a transfer coding other than chunked.")
        if length != 0 and status not in (204, 304) and self._action.method != "HEAD":
            scrubber = select_scrubber(self._action, context, status, content_fields, context.masks)
            if isinstance(scrubber, OpaqueBody):
                self._is_opaque = True
            else:
                self._scrubber = scrubber
        if self._scrubber is not None:
            self._start_scrubbing(self._scrubber, length, b"event-stream" in content_fields.get(b"content-type", b""))
        self._unsent_head = status, reason, headers, length
        if context.containment.store and self._withhold_until_shared(context.deliver_metadata(b"")):
            return
        # While the head is withheld, a body that cannot be scrubbed can still be replaced by a refusal.
        if self._scrubber is None or not self._scrubber.withholds_head:
            self._send_head()

    def _start_scrubbing(self, scrubber: Scrubber, length: int | None, is_event_stream: bool) -> None:
        self._backlog, self._resources = deque(), ScrubberResources(self._request_body.buffer.quotas.memory)
        scrubber.set_resources(self._resources, length)
        if scrubber.is_encoded and scrubber.withholds_head:
            delay_seconds = 0 if is_event_stream else MAX_WITHHOLD_SECONDS
            self._withhold_timer = asyncio.get_running_loop().call_later(
                delay_seconds, self._stop_withholding, scrubber
            )

    def _stop_withholding(self, scrubber: Scrubber) -> None:
        if self.phase is MessagePhase.BODY:
            self._enqueue_chunks(scrubber.stop_withholding())
            self._drain_backlog()

    def _enqueue_chunks(self, chunks: Iterator[bytes]) -> None:
        if self._scrubber is not None and self._backlog is not None:
            self._backlog.append(self._context.deliver_scrubbed(chunks, is_encoded=self._scrubber.is_encoded))

    def _send_head(self) -> None:
        if self._unsent_head is not None:
            status, reason, headers, length = self._unsent_head
            if self._scrubber is not None:
                fields, length = self._scrubber.rewrite_head(parse_header_block(headers), length)
                headers = format_header_block(fields)
            self._unsent_head, self.head_sent = None, True
            self._agent.send_head(status, reason, headers, length)

    def _send_chunk(self, chunk: Deliverable) -> None:
        if self._unsent_head is not None:
            self._send_head()
        self._agent.send_body(chunk)

    def _forward_chunk(self, chunk: Deliverable) -> None:
        if self._backlog:
            self._backlog.append(iter((chunk,)))
        elif not (self._context.containment.store and self._withhold_until_shared(chunk)):
            self._send_chunk(chunk)

    def _withhold_until_shared(self, chunk: Deliverable) -> bool:
        """Return whether `chunk` must wait, at the front of the backlog, until other pods have its labels."""
        if (step := self._context.find_state_sharing()) is None:
            return False
        if self._backlog is None or self._resources is None:
            self._backlog, self._resources = deque(), ScrubberResources(self._request_body.buffer.quotas.memory)
        self._backlog.appendleft(iter((chunk,)))
        self._resources.pending = pending = asyncio.ensure_future(step)
        pending.add_done_callback(lambda _: self._drain_backlog())
        if self._upstream is not None:
            self._upstream.set_reading(False)
        return True

    def on_body(self, data: bytes) -> None:
        if self._remaining_bytes is not None:
            self._remaining_bytes -= len(data)
        context = self._context
        try:
            if self._scrubber is not None and self._backlog is not None:
                self._enqueue_chunks(self._scrubber.feed(data))
                return
            if self._is_opaque:
                chunk = context.deliver_opaque(data)
            elif self._remaining_bytes == 0:
                chunk = self._stream.finish(data) if self._stream else context.deliver(data)
            else:
                self._stream = self._stream or ResponseStream(context)
                chunk = self._stream.deliver(data)
            self._forward_chunk(chunk)
        except Exception as error:
            self._finish(convert_to_refusal(error))

    def on_flush(self) -> None:
        if self._backlog:
            self._drain_backlog()
        elif self.head_sent:
            self._agent.flush()

    def on_end(self, trailers: Headers) -> None:
        self._detach_upstream()
        try:
            self._forward_end(trailers)
        except Exception as error:
            self._finish(convert_to_refusal(error))

    def _forward_end(self, trailers: Headers) -> None:
        self.phase = self.phase.advance(MessagePhase.DRAINING)
        if trailers:
            block = _DROPPED_FIELDS_WITH_CREDENTIAL.sub(b"", format_header_block(trailers))
            self._trailers = parse_header_block(self._context.deliver_metadata(block))
        if self._scrubber is not None and self._backlog is not None:
            self._enqueue_chunks(self._scrubber.finish())
            self._drain_backlog()
            return
        if self._stream and self._stream.withheld_bytes:
            self._forward_chunk(self._stream.finish())
        if self._backlog:
            self._drain_backlog()
        else:
            self._finish(self._trailers)

    def on_lost(self, error: ActionRefusedError) -> None:
        self._detach_upstream()
        # An HTTP/2 server can refuse a stream whose response has begun, which must not cause a retry.
        self._finish(error if self.phase is MessagePhase.HEAD else ActionRefusedError(error.reason, error.detail))

    def on_writable(self, writable: bool) -> None:
        try:
            self._request_body.set_upstream_writable(writable)
        except ActionRefusedError as refusal:
            self._finish(refusal)

    def replace_agent(self, agent: AgentStream) -> None:
        self._agent = agent
        self.set_agent_writable(True)

    def set_agent_writable(self, writable: bool) -> None:
        self._agent_writable = writable
        if writable and self._backlog:
            asyncio.get_running_loop().call_soon(self._drain_backlog)
        elif self._upstream is not None:
            self._upstream.set_reading(writable)

    def _drain_backlog(self) -> None:
        """A few bytes can decode to gigabytes, so chunks are produced only as fast as the agent reads them."""
        backlog, resources, chunk_count = self._backlog, self._resources, 0
        if resources is None or resources.is_waiting:
            return
        try:
            while backlog and chunk_count < CHUNKS_PER_ITERATION and self._agent_writable and not resources.is_waiting:
                chunk = next(backlog[0], None)
                if chunk is None:
                    backlog.popleft()
                else:
                    chunk_count += 1
                    if chunk and not self._withhold_until_shared(chunk):
                        self._send_chunk(chunk)
                backlog = self._backlog
        except Exception as error:
            self._finish(convert_to_refusal(error))
        if self.phase is MessagePhase.DRAINING and not backlog:
            self._send_head()
            self._finish(self._trailers)
        elif self.phase is not MessagePhase.CLOSED:
            if self._scrubber is None or not self._scrubber.withholds_head:
                self._send_head()
            self._agent.flush()
            if self._upstream is not None:
                self._upstream.set_reading(self._agent_writable and not backlog)
            if resources.pending is not None and resources.is_waiting:
                resources.pending.add_done_callback(lambda _: self._drain_backlog())
            elif backlog and self._agent_writable:
                asyncio.get_running_loop().call_soon(self._drain_backlog)

    def _detach_upstream(self) -> None:
        self._upstream = None
        self._request_body.detach_upstream()

    def _finish(self, result: Headers | ActionRefusedError) -> None:
        self.close()
        if not self.result.done():
            self.result.set_result(result)

    def close(self) -> None:
        """Forward nothing more, and abort the upstream's stream if the response is incomplete."""
        self.phase, self._backlog = MessagePhase.CLOSED, None
        if self._resources is not None:
            self._resources.close()
            self._scrubber = self._resources = None
        if self._withhold_timer is not None:
            self._withhold_timer.cancel()
        if (upstream := self._upstream) is not None:
            self._detach_upstream()
            upstream.abort()
