"""The upstream's leg in HTTP/1.1: writes a request, parses its response, and decides if the connection is reusable."""

import re
import select
import time
from collections.abc import Callable

import httptools

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.h1 import Http1Connection
from outgate_sidecar.http.phases import UpstreamReadPhase, WritePhase
from outgate_sidecar.http.response_heads import HEAD_END, normalize_head
from outgate_sidecar.http.streams import (
    EARLY_HINTS,
    MAX_HEAD_BYTES,
    HeaderBlock,
    Http2RequiredError,
    NoResponseError,
    RequestHead,
    ResponseReceiver,
)

MAX_RESPONSE_HEAD_BYTES = 2 * MAX_HEAD_BYTES
"""Limit: The head of an HTTP/1.1 response. Beyond it, the request fails with `upstream-failed`."""

_BODILESS_METHODS = frozenset({"GET", "HEAD", "DELETE", "OPTIONS"})
_DEFAULT_HEADER_CASE = {b"host": b"Host", b"authorization": b"Authorization"}
_STATUS_LINE = re.compile(rb"\s*+HTTP/1\.[01] \d{3}")
_FRAMING_HEADER = re.compile(rb"\r\n(?:content-length|transfer-encoding):", re.IGNORECASE)


class Http1Upstream(Http1Connection):
    """`proxy_headers` is set if the connection ends at a forward proxy, which needs absolute URLs.

    llhttp's callbacks, the methods named `on_*`, only accumulate. The receiver is called once a whole read is parsed,
    because only then is it known that nothing follows the response, and so that the connection can be reused.
    """

    __slots__ = (
        "_body_chunks",
        "_head_buffer",
        "_head_offset",
        "_is_head_irregular",
        "_keep_alive",
        "_on_idle",
        "_parsed_heads",
        "_parser",
        "_proxy_headers",
        "_receiver",
        "_request",
        "_trailers",
        "_unparsed_bytes",
        "idle_since",
        "on_body",
        "on_header",
        "read_phase",
    )  # fmt: skip

    def __init__(self, on_idle: Callable[[Http1Upstream], None], proxy_headers: bytes | None = None) -> None:
        super().__init__()
        self.read_phase = UpstreamReadPhase.IDLE
        self.idle_since = time.monotonic()
        self._on_idle = on_idle
        self._proxy_headers = proxy_headers
        self._request: HttpAction | None = None
        self._receiver: ResponseReceiver | None = None
        self._head_buffer = b""
        self._head_offset = self._unparsed_bytes = 0
        self._parsed_heads: list[tuple[int, bytes, HeaderBlock]] = []
        self._is_head_irregular = False
        self._body_chunks: list[bytes] = []
        self._trailers: dict[bytes, bytes] = {}
        self._keep_alive = False
        self.on_body = self._body_chunks.append
        # The head is forwarded as the bytes that llhttp has validated, so fields are collected only for trailers.
        self.on_header = self._trailers.__setitem__
        self._parser = httptools.HttpResponseParser(self)

    @property
    def closed(self) -> bool:
        return self.read_phase is UpstreamReadPhase.CLOSED

    # Writing the request.

    def send_head(self, request: HttpAction, head: RequestHead, receiver: ResponseReceiver) -> None:
        self.read_phase = self.read_phase.advance(
            UpstreamReadPhase.UNSENT if self._keep_alive else UpstreamReadPhase.AWAITING
        )
        body_phase = WritePhase.CHUNKED_BODY if head.length is None else WritePhase.BODY
        self.write_phase = self.write_phase.advance(WritePhase.HEAD).advance(body_phase)
        self._request, self._receiver, self.batches_next_read = request, receiver, True
        headers, get_case = request.headers, (_DEFAULT_HEADER_CASE | head.header_case).get
        lines = b"".join([get_case(name, name) + b": " + value + b"\r\n" for name, value in headers.items()])
        if head.length is None:
            lines += b"Transfer-Encoding: chunked\r\n"
        elif b"content-length" not in headers and (head.length or request.method not in _BODILESS_METHODS):
            lines += b"Content-Length: %d\r\n" % head.length
        if request.upgrade:
            lines += b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        target = request.target
        if self._proxy_headers is not None:
            target = f"{request.destination}{target}"
            lines += self._proxy_headers
        self._output.append(b"%b HTTP/1.1\r\n%b\r\n" % (f"{request.method} {target}".encode("latin-1"), lines))

    def write_output(self) -> None:
        """Read an early response first. Its server may have closed, and a failed write would discard the response."""
        if self._batched_input:
            self._batch.add_step(self.write_output)
            return
        if self._unwritten_bytes and self.read_phase is UpstreamReadPhase.AWAITING:
            connection = self.transport.get_extra_info("socket")
            if connection is not None and self._reading and not self.transport.is_closing():
                poller = select.poll()
                poller.register(connection, select.POLLIN)
                if poller.poll(0):
                    self._write_scheduled = True
                    self._loop.call_soon(self.write_output)
                    return
        super().write_output()

    def take_output(self) -> bytes:
        if self.read_phase is UpstreamReadPhase.UNSENT:
            self.read_phase = self.read_phase.advance(UpstreamReadPhase.AWAITING)
        return super().take_output()

    def pause_writing(self) -> None:
        if self._receiver is not None:
            self._receiver.on_writable(False)

    def resume_writing(self) -> None:
        if self._receiver is not None:
            self._receiver.on_writable(True)

    # Reading the response.

    def process_input(self, data: bytes) -> None:
        receiver, phase, error = self._receiver, self.read_phase, None
        if receiver is None or phase is UpstreamReadPhase.UNSENT:
            self._fail_response(NoResponseError())
            return
        self._unparsed_bytes += len(data)
        if phase is UpstreamReadPhase.BODY:
            error = self._parse_data(data, False)
        elif phase is UpstreamReadPhase.TUNNEL:
            self._body_chunks.append(data)
        else:
            error = self._feed_parser(data)
        # Any call of the receiver may abort this connection.
        while self._parsed_heads and self._receiver is not None:
            receiver.on_head(*self._parsed_heads.pop(0))
        if self._body_chunks and self._request is not None:
            body = b"".join(self._body_chunks)
            self._body_chunks.clear()
            if self._request.method == "HEAD":
                self._keep_alive = False
            else:
                receiver.on_body(body)
        if self.read_phase is UpstreamReadPhase.COMPLETE:
            self._end_response(receiver)
        elif error is not None:
            self._fail_response(error)
        elif self._receiver is not None:
            receiver.on_flush()

    def _feed_parser(self, data: bytes) -> ActionRefusedError | None:
        """Return the error in `data`, if any. What precedes the error is still delivered."""
        is_first_read = self.read_phase is UpstreamReadPhase.AWAITING
        if is_first_read:
            self.read_phase = self.read_phase.advance(UpstreamReadPhase.HEAD)
        if self.read_phase is UpstreamReadPhase.HEAD:
            self._head_buffer += data
        if self._is_head_irregular and self.read_phase is UpstreamReadPhase.HEAD:
            return self._parse_irregular_head(len(data))
        return self._parse_data(data, is_first_read)

    def _parse_irregular_head(self, new_bytes: int) -> ActionRefusedError | None:
        """Parse the head again once it is complete, normalized. The connection is not reused."""
        buffer = self._head_buffer
        start = buffer.find(b"HTTP/", self._head_offset)
        if not (end := HEAD_END.search(buffer, max(start, len(buffer) - new_bytes - 2))):
            return _make_size_refusal() if len(buffer) > 2 * MAX_HEAD_BYTES else None
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
        head = normalize_head(buffer[start : end.start()])
        self._head_buffer, self._head_offset = head, 0
        error = self._parse_data(head, False)
        if self.read_phase is UpstreamReadPhase.HEAD and not error:
            return _make_refusal("an interim response is malformed")
        return error or self._parse_data(buffer[end.end() :], False)

    def _parse_data(self, data: bytes, is_first_read: bool) -> ActionRefusedError | None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._body_chunks.append(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._keep_alive = False
            if isinstance(error.__context__, ActionRefusedError):
                return error.__context__
            if isinstance(error, httptools.HttpParserCallbackError):
                raise
            has_status_line = _STATUS_LINE.match(self._head_buffer, self._head_offset)
            if has_status_line and not self._is_head_irregular and self.read_phase is UpstreamReadPhase.HEAD:
                self._is_head_irregular = True
                return self._parse_irregular_head(len(self._head_buffer))
            is_settings_frame = is_first_read and data[:1] == b"\0" and data[3:4] == b"\4"
            return Http2RequiredError() if is_settings_frame else _make_refusal(str(error))
        if self._body_chunks:
            self._unparsed_bytes = 0
        return _make_size_refusal() if self._unparsed_bytes > MAX_RESPONSE_HEAD_BYTES else None

    def on_message_begin(self) -> None:
        if self.read_phase is UpstreamReadPhase.COMPLETE:
            raise _make_refusal("surplus data follows it")

    def on_headers_complete(self) -> None:
        self._trailers.clear()
        buffer, parser, request = self._head_buffer, self._parser, self._request
        assert request is not None
        status = parser.get_status_code()
        start = buffer.find(b"HTTP/", self._head_offset)
        end = buffer.find(b"\r\n\r\n", start)
        if end > MAX_RESPONSE_HEAD_BYTES:
            raise _make_size_refusal()
        status_line_end = buffer.find(b"\r\n", start)
        headers = buffer[status_line_end:end]
        head = status, buffer[start + 13 : status_line_end], headers
        if status < 200 and status != 101:
            self._parsed_heads += [head] if status == EARLY_HINTS and start >= 0 and headers else []
            self._head_offset = end
            return
        if start < 0:
            raise _make_refusal("it has no status line")
        if (status == 101) != parser.should_upgrade() or (status == 101 and not request.upgrade):
            raise _make_refusal("it switches protocols without an upgrade request")
        self._parsed_heads.append(head)
        self._head_buffer, self._head_offset, self._unparsed_bytes = b"", 0, 0
        self._keep_alive = parser.should_keep_alive() and not request.upgrade and not self._is_head_irregular
        if status == 101:
            phase = UpstreamReadPhase.TUNNEL
        elif request.method == "HEAD":
            phase = UpstreamReadPhase.COMPLETE
        elif self._keep_alive or _FRAMING_HEADER.search(headers):
            phase = UpstreamReadPhase.BODY
        else:
            phase = UpstreamReadPhase.BODY_UNTIL_CLOSE
        self.read_phase = self.read_phase.advance(phase)

    def on_message_complete(self) -> None:
        if self.read_phase in (UpstreamReadPhase.BODY, UpstreamReadPhase.BODY_UNTIL_CLOSE):
            self.read_phase = self.read_phase.advance(UpstreamReadPhase.COMPLETE)
            self._unparsed_bytes = 0

    def _end_response(self, receiver: ResponseReceiver) -> None:
        trailers = list(self._trailers.items()) if self._trailers else []
        request, self._request, self._receiver = self._request, None, None
        if self._keep_alive and self.write_phase is WritePhase.IDLE and not self._output:
            if request is not None and request.method == "HEAD":  # llhttp still expects the body.
                self._parser = httptools.HttpResponseParser(self)
            if not self._reading:
                self.set_reading(True)
            self.read_phase = self.read_phase.advance(UpstreamReadPhase.IDLE)
            self.idle_since = time.monotonic()
            self._on_idle(self)
        else:
            self.abort()
        receiver.on_end(trailers)

    # Closing.

    def abort(self) -> None:
        self.read_phase, self.write_phase = UpstreamReadPhase.CLOSED, WritePhase.CLOSED
        self._request = self._receiver = None
        self.abort_transport()

    def abort_after_bug(self) -> None:
        self._fail_response(ActionRefusedError(Reason.INTERNAL, "The sidecar could not handle the response."))

    def _fail_response(self, error: ActionRefusedError) -> None:
        receiver = self._receiver
        self.abort()
        if receiver is not None:
            receiver.on_lost(error)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.process_batched_input()
        self._parser = httptools.HttpResponseParser(None)  # Breaks a reference cycle.
        phase, receiver = self.read_phase, self._receiver
        if receiver and exc is None and phase in (UpstreamReadPhase.BODY_UNTIL_CLOSE, UpstreamReadPhase.TUNNEL):
            self._end_response(receiver)
        elif phase in (UpstreamReadPhase.UNSENT, UpstreamReadPhase.AWAITING):
            self._fail_response(NoResponseError())
        else:
            self._fail_response(_make_refusal("it is truncated"))


def _make_refusal(reason: str) -> ActionRefusedError:
    return ActionRefusedError(Reason.UPSTREAM_FAILED, f"The upstream's response is not valid HTTP: {reason}.")


def _make_size_refusal() -> ActionRefusedError:
    return _make_refusal(f"its head is over {MAX_RESPONSE_HEAD_BYTES} bytes")
