"""The upstream's leg in HTTP/2: a connection that many exchanges share."""

import time

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.h2 import Http2Connection, Http2Stream
from outgate_sidecar.http.phases import Http2ConnectionPhase, MessagePhase
from outgate_sidecar.http.requests import check_syntax, split_repeated_headers
from outgate_sidecar.http.streams import (
    EARLY_HINTS,
    Headers,
    NoResponseError,
    RequestHead,
    ResponseReceiver,
    format_header_block,
)


class _UpstreamStream(Http2Stream):
    receiver: ResponseReceiver | None
    response_trailers: Headers = []  # noqa: RUF012

    def send_head(self, request: HttpAction, head: RequestHead, receiver: ResponseReceiver) -> None:
        headers = request.headers.copy()
        fields = [
            (b":method", request.method.encode()),
            (b":scheme", request.destination.scheme.encode()),
            (b":authority", headers.pop(b"host")),
            (b":path", request.target.encode("latin-1")),
            *split_repeated_headers(headers, head),
        ]
        if head.length and b"content-length" not in headers:
            fields.append((b"content-length", b"%d" % head.length))
        self._connection.open_stream(self, fields, end_stream=head.bodiless)
        self.write_phase = self.write_phase.advance(MessagePhase.COMPLETE if head.bodiless else MessagePhase.BODY)
        self.receiver = receiver


class Http2Upstream(Http2Connection[_UpstreamStream]):
    def __init__(self) -> None:
        super().__init__(is_client=True)
        self._last_used = time.monotonic()

    @property
    def idle_since(self) -> float:
        return time.monotonic() if self.streams else self._last_used

    def create_stream(self) -> _UpstreamStream:
        return _UpstreamStream(self)

    def on_fields(self, stream: _UpstreamStream, fields: Headers) -> None:
        regular_fields = [(name, value) for name, value in fields if not name.startswith(b":")]
        try:
            for name, value in regular_fields:
                check_syntax(b"GET", {name: value})
            status = int(fields[0][1]) if stream.read_phase is MessagePhase.HEAD else None
        except ActionRefusedError, ValueError:
            stream.fail(ActionRefusedError(Reason.UPSTREAM_FAILED, "The upstream's response has a malformed header."))
            return
        if status is None:
            stream.response_trailers = regular_fields
        elif stream.receiver is not None and (status >= 200 or status == EARLY_HINTS):
            if status != EARLY_HINTS:
                stream.read_phase = stream.read_phase.advance(MessagePhase.BODY)
            stream.receiver.on_head(status, b"", format_header_block(regular_fields))

    def on_stream_end(self, stream: _UpstreamStream) -> None:
        """The response is complete, so what remains of the request is cancelled."""
        receiver = stream.receiver
        stream.abort()
        if receiver is not None:
            receiver.on_end(stream.response_trailers)

    def on_goaway(self, last_stream_id: int) -> None:
        for stream in list(self.streams.values()):
            if stream.id > last_stream_id:
                stream.fail(NoResponseError())
        self.on_stream_closed()

    def on_stream_closed(self) -> None:
        self._last_used = time.monotonic()
        if self.phase is Http2ConnectionPhase.DRAINING and not self.streams:
            self.abort()

    def abort(self) -> None:
        self.phase = Http2ConnectionPhase.CLOSED
        self.abort_transport()

    def connection_lost(self, exc: Exception | None) -> None:
        self.phase = Http2ConnectionPhase.CLOSED
        for stream in list(self.streams.values()):
            truncated = ActionRefusedError(Reason.UPSTREAM_FAILED, "The upstream's response is truncated.")
            stream.fail(NoResponseError() if stream.read_phase is MessagePhase.HEAD else truncated)
