"""The agent's leg in HTTP/1.1: parses requests, and runs their exchanges one at a time, in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import httptools
import msgspec

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.exchange import Exchange, HttpServices
from outgate_sidecar.http.h1 import Http1Connection
from outgate_sidecar.http.half_close import TlsInputWatcher, abort_on_reset
from outgate_sidecar.http.phases import AgentReadPhase, WritePhase
from outgate_sidecar.http.quotas import Reservation
from outgate_sidecar.http.replies import build_problem_reply
from outgate_sidecar.http.requests import ConnectionTarget, add_header, parse_request
from outgate_sidecar.http.streams import MAX_HEAD_BYTES, MAX_HEADERS, HeaderBlock, RequestHead

HEAD_TIMEOUT_SECONDS = 60.0
"""Limit: Time for the head of an HTTP/1.1 request to arrive. Beyond it, the request is refused with `too-slow`."""
MAX_PIPELINED_REQUESTS = 128
"""Limit: Pipelined requests on one connection. Beyond it, the next is refused with `too-many`."""

# How long an agent that is still sending has to read the response before its connection is closed.
_LINGER_SECONDS = 5.0
_QUEUED_REQUEST_BYTES = 2048


class _Request(msgspec.Struct, eq=False):
    """`expects_continue` is true while the agent waits for a 100 before it sends the body."""

    exchange: Exchange
    keep_alive: bool
    http10: bool
    expects_continue: bool


class Http1Agent(Http1Connection):
    """`_queue` holds the requests whose responses are not complete.

    Its last entry is `_incoming` while that request's body arrives. Its first is `_active` while that request's
    exchange runs. An exchange starts only after a whole read is parsed, so it sees as much of the body as has arrived.
    The methods named `on_*` are llhttp's callbacks.
    """

    __slots__ = (
        "_active",
        "_body_bytes",
        "_connection_target",
        "_early_data",
        "_exchange_reading",
        "_has_sent_probe",
        "_head_bytes",
        "_head_timer",
        "_header_case",
        "_headers",
        "_incoming",
        "_is_first_request",
        "_keep_alive", "_on_closed",
        "_parser",
        "_queue",
        "_rejection",
        "_reservation",
        "_services",
        "_target",
        "_tls_watcher",
        "_unparsed_bytes",
        "_writable",
        "read_phase",
    )  # fmt: skip

    def __init__(
        self,
        services: HttpServices,
        connection_target: ConnectionTarget | None,
        on_closed: Callable[[], None],
        keep_alive: bool = True,
    ) -> None:
        super().__init__()
        self._keep_alive = keep_alive
        self.read_phase = AgentReadPhase.HEAD
        self._services = services
        self._connection_target = connection_target
        self._on_closed = on_closed
        self._reservation = Reservation(services.quotas.buffers)
        self._parser = httptools.HttpRequestParser(self)
        self._target = self._early_data = b""
        self._headers: dict[bytes, bytes] = {}
        self._header_case: dict[bytes, bytes] = {}
        self._head_bytes = self._unparsed_bytes = self._body_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None
        self._queue: deque[_Request] = deque()
        self._incoming: _Request | None = None
        self._active: _Request | None = None
        self._rejection: ActionRefusedError | None = None
        self._writable = self._exchange_reading = True
        self._has_sent_probe, self._is_first_request = False, True
        self._tls_watcher: TlsInputWatcher | None = None

    # Reading requests.

    def process_input(self, data: bytes) -> None:
        phase = self.read_phase
        if phase is AgentReadPhase.HEAD or phase is AgentReadPhase.BODY:
            self._read_requests(data)
        elif phase is AgentReadPhase.TUNNEL and self._active is not None:
            exchange = self._active.exchange
            exchange.on_body(data)
            exchange.on_flush()
        elif phase is AgentReadPhase.UPGRADING:
            if len(self._early_data) < MAX_HEAD_BYTES:
                self._early_data += data
            else:
                self.abort()

    def _read_requests(self, data: bytes) -> None:
        self._unparsed_bytes += len(data)
        self._body_bytes = 0
        try:
            self._feed_parser(data)
            if self._unparsed_bytes > 2 * MAX_HEAD_BYTES:
                raise _make_size_refusal()
            if self._target or self._incoming or len(self._queue) > 1 or self._reservation.size:
                self._reserve_buffers(len(data))
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, ActionRefusedError):
                raise
            self._reject_input(error.__context__)
        except httptools.HttpParserError as error:
            self._reject_input(ActionRefusedError(Reason.MALFORMED, f"The request is not valid HTTP/1.1: {error}."))
        except ActionRefusedError as refusal:
            self._reject_input(refusal)
        if self._target and self._head_timer is None:
            self._head_timer = self._loop.call_later(HEAD_TIMEOUT_SECONDS, self._on_head_timeout)
        if self._active is None and self._incoming is None and self.read_phase is AgentReadPhase.HEAD:
            self._batch.add_step(partial(self.call_guarded, self._start_next_exchange))
        elif self._active is None:
            self._start_next_exchange()
        else:
            self._active.exchange.on_flush()
            self._update_reading()

    def _reserve_buffers(self, read_bytes: int) -> None:
        """Reserve what an incomplete head or trailer, and queued requests, may retain of this read."""
        partial = self._unparsed_bytes + read_bytes - self._body_bytes if self._target or self._incoming else 0
        queued = read_bytes + _QUEUED_REQUEST_BYTES * len(self._queue) if len(self._queue) > 1 else 0
        self._reservation.resize(partial + queued)

    def _feed_parser(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            remainder = data[upgrade.args[0] :]
            assert self._incoming is not None
            exchange = self._incoming.exchange
            self._parser = httptools.HttpRequestParser(self)
            if exchange.action.upgrade:
                self.read_phase = self.read_phase.advance(AgentReadPhase.UPGRADING)
                self._early_data = remainder
            else:
                # llhttp stops at an offer of h2c, so a synthetic head makes it read the body that follows.
                length = exchange.head.length
                framing = b"transfer-encoding: chunked" if length is None else b"content-length: %d" % length
                self._feed_parser(b"POST / HTTP/1.1\r\n%b\r\n\r\n%b" % (framing, remainder))

    def on_url(self, fragment: bytes) -> None:
        self._target += fragment

    def on_header(self, name: bytes, value: bytes) -> None:
        """Also called for trailers."""
        lowercase_name = name.lower()
        self._head_bytes += len(name) + len(value)
        if lowercase_name in self._headers:
            self._head_bytes += 256
            if self._head_bytes > MAX_HEAD_BYTES:
                raise _make_size_refusal()
            add_header(self._headers, lowercase_name, value)
        else:
            self._headers[lowercase_name] = value
            self._header_case[lowercase_name] = name

    def on_headers_complete(self) -> None:
        target, headers, header_case, head_bytes = self._target, self._headers, self._header_case, self._head_bytes
        self._reset_head()
        self._unparsed_bytes = 0
        if self._incoming is not None:  # The synthetic head from `_feed_parser`.
            return
        if head_bytes > MAX_HEAD_BYTES or len(headers) > MAX_HEADERS:
            raise _make_size_refusal()
        if len(self._queue) >= MAX_PIPELINED_REQUESTS:
            raise ActionRefusedError(Reason.TOO_MANY, f"At most {MAX_PIPELINED_REQUESTS} requests may be pipelined.")
        parser = self._parser
        http10 = parser.get_http_version() != "1.1"
        length: int | None = int(headers.get(b"content-length", 0))
        if (coding := headers.get(b"transfer-encoding")) is not None:
            if http10 or coding.strip().lower() != b"chunked":
                raise ActionRefusedError(
                    Reason.MALFORMED, "The only supported transfer coding is chunked, in HTTP/1.1."
                )
            length = None
        head = RequestHead(header_case, length, length == 0, False)
        action = parse_request(
            self._connection_target, parser.get_method().decode(), target.decode("latin-1"), headers, head
        )
        exchange = Exchange(self._services, self, action, head)
        self._incoming = _Request(
            exchange, self._keep_alive and parser.should_keep_alive(), http10, head.expects_continue and not http10
        )
        self._queue.append(self._incoming)
        self.read_phase = self.read_phase.advance(AgentReadPhase.BODY)

    def on_body(self, data: bytes) -> None:
        assert self._incoming is not None
        self._unparsed_bytes = 0
        self._body_bytes += len(data)
        self._incoming.expects_continue = False
        self._incoming.exchange.on_body(data)

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        request, self._incoming = self._incoming, None
        assert request is not None
        self.read_phase = self.read_phase.advance(AgentReadPhase.HEAD)
        trailers = []
        if self._headers:
            trailers = list(self._headers.items())
            self._reset_head()
        request.expects_continue = False
        if (self._is_first_request or not request.keep_alive) and self._queue and self._queue[0] is request:
            self._watch_tls_input()
        request.exchange.on_end(trailers)

    def _reset_head(self) -> None:
        self._target, self._headers, self._header_case, self._head_bytes = b"", {}, {}, 0
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def _on_head_timeout(self) -> None:
        self._reject_input(
            ActionRefusedError(Reason.TOO_SLOW, f"The request's head took over {HEAD_TIMEOUT_SECONDS:.0f} s.")
        )
        self._start_next_exchange()

    def _reject_input(self, refusal: ActionRefusedError) -> None:
        """Stop parsing. Requests that were complete before the invalid one are answered first, then `refusal`."""
        self._rejection = refusal
        self._release_parser()
        self._services.gate.record_refusal("http", "(unreadable request)", refusal)
        invalid = self._incoming
        if invalid is None or invalid not in self._queue:
            return
        if invalid is self._active:
            if self.write_phase is not WritePhase.HEAD:
                self.abort()
                return
            self._active = None
            self.write_phase = self.write_phase.advance(WritePhase.IDLE)
        self._queue.remove(invalid)
        invalid.exchange.on_lost(refusal)

    def _release_parser(self) -> None:
        """The parser and this object refer to each other, and would retain a partial head until a collection."""
        self.read_phase = AgentReadPhase.CLOSED
        self._parser = httptools.HttpRequestParser(None)
        self._reset_head()
        self._reservation.resize(0)

    # Writing responses.

    def _start_next_exchange(self) -> None:
        if self.write_phase is not WritePhase.IDLE:
            return
        if self._queue and self._writable:
            self.write_phase = self.write_phase.advance(WritePhase.HEAD)
            self._active = self._queue[0]
            self._active.exchange.start()
        elif self._rejection is not None and not self._queue:
            self.write_phase = self.write_phase.advance(WritePhase.HEAD)
            build_problem_reply(self._rejection).send(self)
        if len(self._queue) > 1 or not self._reading or not self._writable:
            self._update_reading()

    def send_continue(self) -> None:
        if self._active is not None and self._active.expects_continue:
            self._active.expects_continue = False
            self.send_interim(100, b"Continue", b"")

    def send_interim(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        if self._active is not None and not self._active.http10:
            self._queue_head(status, reason, headers)
            self.flush()

    def send_head(self, status: int, reason: bytes, headers: HeaderBlock, length: int | None) -> None:
        request = self._active
        framing, phase = b"", WritePhase.BODY
        if status == 101:
            framing = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        elif length is not None:
            framing = b"Content-Length: %d\r\n" % length
        elif request is not None and request.exchange.action.method != "HEAD" and status not in (204, 304):
            if request.http10:
                request.keep_alive = False
            else:
                framing, phase = b"Transfer-Encoding: chunked\r\n", WritePhase.CHUNKED_BODY
        # An agent that got no 100 may send its body or not, so the bytes that follow would be ambiguous.
        if request is not None and (request.expects_continue or self.read_phase is AgentReadPhase.UPGRADING):
            request.keep_alive = False
        if request is None or not request.keep_alive:
            framing += b"" if status == 101 else b"Connection: close\r\n"
        elif request.http10:
            framing += b"Connection: keep-alive\r\n"
        self.write_phase = self.write_phase.advance(phase)
        self._queue_head(status, reason, headers, framing)
        if status == 101 and self.read_phase is AgentReadPhase.UPGRADING:
            self.read_phase = self.read_phase.advance(AgentReadPhase.TUNNEL)
            early_data, self._early_data = self._early_data, b""
            if early_data:
                self.process_input(early_data)

    def flush(self) -> None:
        """A stream's event is written at once: batching would add an iteration of the event loop to each."""
        if self.write_phase is WritePhase.CHUNKED_BODY:
            self.write_output()
        else:
            super().flush()

    def send_end(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None:
        request, self._active = self._active, None
        if request is not None:
            self._queue.popleft()
        self._exchange_reading = self.batches_next_read = True
        super().send_end(trailers)
        if request is None or not request.keep_alive:
            self._close_after(request)
        elif self._queue or self._rejection is not None:
            self._loop.call_soon(self._start_next_exchange)
        if self._tls_watcher and self.write_phase is not WritePhase.CLOSED:
            self._stop_watching()
        if not self._reading:
            self._update_reading()

    def _close_after(self, request: _Request | None) -> None:
        """Closing a socket with unread input resets it, which can discard the response, so input is drained first."""
        still_sending = request is None or (request is self._incoming and self.read_phase is AgentReadPhase.BODY)
        self.read_phase, self.write_phase = AgentReadPhase.CLOSED, WritePhase.CLOSED
        self.write_output()
        # A TLS transport that reads the end of its input discards what it has not written.
        if self._tls_watcher and not self.transport.get_write_buffer_size():
            self._stop_watching()
        if still_sending:
            self._loop.call_later(_LINGER_SECONDS if self._incoming else 0.05, self.transport.close)
        else:
            self.transport.close()

    def abort(self) -> None:
        self.read_phase, self.write_phase = AgentReadPhase.CLOSED, WritePhase.CLOSED
        self.write_output()
        self.abort_transport()

    def eof_received(self) -> bool:
        """Return True to keep the connection open for an agent that has half-closed it and awaits its response."""
        self.process_batched_input()
        self._start_next_exchange()
        self.write_output()
        return not self.transport.get_extra_info("ssl_object") and self._send_probe()

    def _send_probe(self) -> bool:
        """Return False if no complete request awaits the head of its response."""
        request, has_socket = self._active, self.transport.get_extra_info("socket") is not None
        if request is None or self._incoming or self.write_phase is not WritePhase.HEAD or not has_socket:
            return False
        request.keep_alive = False
        self.transport.write(b"H")
        self._has_sent_probe = True
        abort_on_reset(self.transport, self.abort)
        return True

    def _watch_tls_input(self) -> None:
        """This takes a dozen system calls, so it is done only for a connection's first and last request."""
        self._is_first_request = False
        if (
            self._tls_watcher is None
            and self.transport.get_extra_info("ssl_object")
            and not self.transport.is_closing()
        ):
            self._tls_watcher = TlsInputWatcher(self.transport, self._handle_tls_input)
            self._update_reading()

    def _handle_tls_input(self, is_end: bool) -> None:
        self.write_output()
        if self.transport.is_closing() and not self.transport.get_write_buffer_size():
            self.transport.abort()  # It cannot be resumed to complete its shutdown.
        elif not (is_end and self._send_probe()):
            self._stop_watching()

    def _stop_watching(self) -> None:
        if self._tls_watcher is not None:
            self._tls_watcher.close()
            self._tls_watcher = None
            self._update_reading()

    def _queue_head(self, status: int, reason: bytes, headers: HeaderBlock, framing: bytes = b"") -> None:
        head = b"HTTP/1.1 %d %b%b\r\n%b\r\n" % (status, reason, headers, framing)
        self._output.append(head[1:] if self._has_sent_probe else head)
        self._has_sent_probe = False

    def connection_lost(self, exc: Exception | None) -> None:
        self.write_phase = WritePhase.CLOSED
        self._release_parser()
        self._stop_watching()
        for request in self._queue:
            request.exchange.abandon()
        self._queue.clear()
        self._active = self._incoming = None
        self._on_closed()

    # Flow control.

    def set_reading(self, reading: bool) -> None:
        self._exchange_reading = reading
        self._update_reading()

    def _update_reading(self) -> None:
        has_waiting_request = len(self._queue) > (self._active is not None)
        closing = self.write_phase is WritePhase.CLOSED
        super().set_reading(not self._tls_watcher and (closing or (self._exchange_reading and not has_waiting_request)))

    def pause_writing(self) -> None:
        self._writable = False
        if self._active is not None:
            self._active.exchange.on_writable(False)

    def resume_writing(self) -> None:
        self._writable = True
        if self._active is not None:
            self._active.exchange.on_writable(True)
        else:
            self._start_next_exchange()


def _make_size_refusal() -> ActionRefusedError:
    return ActionRefusedError(
        Reason.HEAD_TOO_LARGE, f"The request has over {MAX_HEADERS} headers or {MAX_HEAD_BYTES} bytes."
    )
