"""The agent's leg in HTTP/2: runs an exchange for each stream."""

from collections.abc import Callable, Sequence

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.exchange import Exchange, HttpServices
from outgate_sidecar.http.h2 import Http2Connection, Http2Stream
from outgate_sidecar.http.phases import ExchangePhase, Http2ConnectionPhase, MessagePhase
from outgate_sidecar.http.quotas import Reservation
from outgate_sidecar.http.replies import build_problem_reply
from outgate_sidecar.http.requests import ConnectionTarget, add_header, check_syntax, parse_request
from outgate_sidecar.http.streams import MAX_HEADERS, HeaderBlock, Headers, RequestHead, parse_header_block

_CONNECTION_BYTES = 65536
_STREAM_BYTES = 4096
# jh2 rejects a header block after 64 frames.
_MAX_UNDECODED_BYTES = 2**20


def _build_fields(status: int, headers: HeaderBlock) -> Headers:
    return [(b":status", b"%d" % status)] + [(name.lower(), value) for name, value in parse_header_block(headers)]


class _AgentStream(Http2Stream):
    receiver: Exchange | None
    expects_continue = False
    trailers: Headers | None = None

    def send_head(self, status: int, reason: bytes, headers: HeaderBlock, length: int | None) -> None:
        self.write_phase = self.write_phase.advance(MessagePhase.BODY)
        fields = _build_fields(status, headers)
        self._unsent_head = fields if length is None else [*fields, (b"content-length", b"%d" % length)]

    def send_continue(self) -> None:
        if self.expects_continue and self.read_phase is MessagePhase.BODY:
            self.expects_continue = False
            self.send_interim(100, b"", b"")

    def send_interim(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        self._connection.codec.send_headers(self.id, _build_fields(status, headers))
        self._connection.schedule_write()

    def send_end(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None:
        """The rest of the request is read and discarded: a reset would make some clients discard the response."""
        self.receiver = None
        self.set_reading(True)
        super().send_end(trailers)


class Http2Agent(Http2Connection[_AgentStream]):
    def __init__(
        self, services: HttpServices, connection_target: ConnectionTarget, on_closed: Callable[[], None]
    ) -> None:
        super().__init__(is_client=False)
        self._services = services
        self._connection_target = connection_target
        self._on_closed = on_closed
        self._reservation = Reservation(services.quotas.buffers)
        self._undecoded_bytes = 0

    def data_received(self, data: bytes) -> None:
        """An incomplete header block, and responses that wait for a window, count against the buffer quota."""
        self._undecoded_bytes = min(self._undecoded_bytes + len(data), _MAX_UNDECODED_BYTES)
        super().data_received(data)
        queued = sum(stream.queued_bytes + _STREAM_BYTES for stream in self.streams.values() if stream.receiver is None)
        try:
            self._reservation.resize(0 if self.closed else self._undecoded_bytes + queued + _CONNECTION_BYTES)
        except ActionRefusedError as refusal:
            self.fail(refusal.detail)

    def on_request(self, stream_id: int, fields: Headers, bodiless: bool) -> _AgentStream:
        self._undecoded_bytes = 0
        stream = self.streams[stream_id] = _AgentStream(self, stream_id)
        stream.read_phase = stream.read_phase.advance(MessagePhase.BODY)
        try:
            stream.receiver = self._create_exchange(stream, fields, bodiless)
            stream.expects_continue = stream.receiver.head.expects_continue
        except ActionRefusedError as refusal:
            self._services.gate.record_refusal("http", "(unreadable request)", refusal)
            build_problem_reply(refusal).send(stream)
        return stream

    def _create_exchange(self, stream: _AgentStream, fields: Headers, bodiless: bool) -> Exchange:
        if len(fields) > MAX_HEADERS:
            raise ActionRefusedError(Reason.HEAD_TOO_LARGE, f"The request has over {MAX_HEADERS} headers.")
        headers: dict[bytes, bytes] = {}
        for name, value in fields:
            add_header(headers, name, value)
        method, path = headers.pop(b":method"), headers.pop(b":path", b"")
        if headers.pop(b":scheme", b"") != self._connection_target.scheme.encode() or not path.startswith(b"/"):
            raise ActionRefusedError(
                Reason.MALFORMED, f"The request needs a path, and the scheme {self._connection_target.scheme}."
            )
        if b":authority" in headers:
            headers = {b"host": headers.pop(b":authority"), **headers}
        check_syntax(method, headers)
        declared = headers.get(b"content-length", b"0" if bodiless else None)
        # The next leg may be HTTP/1.1, where a wrong length would start another request.
        if declared is not None and (not declared.isdigit() or len(declared) > 18 or (bodiless and int(declared))):
            raise ActionRefusedError(Reason.MALFORMED, "The request's Content-Length is not the size of its body.")
        head = RequestHead({}, None if declared is None else int(declared), bodiless, True)
        if len(fields) > len(headers) + 3:
            head.original_fields = fields
        action = parse_request(self._connection_target, method.decode(), path.decode("latin-1"), headers, head)
        return Exchange(self._services, stream, action, head)

    def on_fields(self, stream: _AgentStream, fields: Headers) -> None:
        stream.trailers = fields[:MAX_HEADERS]

    def on_stream_end(self, stream: _AgentStream) -> None:
        if stream.receiver is not None:
            trailers, stream.trailers = stream.trailers, None
            stream.receiver.on_end(trailers or [])
        stream.close_if_complete()

    def on_read_complete(self, stream: _AgentStream) -> None:
        """An exchange starts after the whole read, so that a stream that was reset in it costs nothing."""
        self._undecoded_bytes = 0
        if stream.receiver is not None and stream.receiver.phase is ExchangePhase.QUEUED:
            stream.receiver.start()
        super().on_read_complete(stream)

    def on_goaway(self, last_stream_id: int) -> None:
        self.on_stream_closed()

    def on_stream_closed(self) -> None:
        if self.phase is Http2ConnectionPhase.DRAINING and not self.streams:
            self._loop.call_soon(super().fail, "the agent sent GOAWAY")

    def fail(self, reason: str) -> None:
        refusal = ActionRefusedError(Reason.MALFORMED, f"The agent's HTTP/2 connection was closed: {reason}.")
        self._services.gate.record_refusal("http", "(unreadable request)", refusal)
        super().fail(reason)

    def pause_writing(self) -> None:
        """An agent that does not read may not make the sidecar queue responses for it."""
        super().pause_writing()
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self.transport.resume_reading()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail_streams(ActionRefusedError(Reason.UPSTREAM_FAILED, "The agent closed the connection."))
        self._reservation.resize(0)
        self._on_closed()
