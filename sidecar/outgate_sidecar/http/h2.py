"""HTTP/2 streams and flow control, which are the same on both legs. This is the only module that imports jh2."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jh2 import events
from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.errors import ErrorCodes
from jh2.exceptions import H2Error
from jh2.settings import SettingCodes, Settings

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.connection import HttpConnection
from outgate_sidecar.http.phases import Http2ConnectionPhase, MessagePhase
from outgate_sidecar.http.streams import MAX_HEAD_BYTES, Headers, NoResponseError, StreamReceiver

MAX_STREAMS = 128
"""Limit: Concurrent streams on one HTTP/2 connection. Beyond it, the connection is closed."""
MAX_OVERHEAD_FRAMES = 2000
"""Limit: HTTP/2 resets, pings, settings, priorities and empty frames in 10 s. Beyond it, the connection is closed."""

_OVERHEAD_WINDOW_SECONDS = 10
_STREAM_WINDOW_BYTES = 256 * 1024
_CONNECTION_WINDOW_BYTES = 16 * 2**20
_HIGH_WATER_BYTES = 256 * 1024
_DECODE_SLICE_BYTES = 32768
# The minimum that RFC 9113 recommends, assumed until the server states its own limit.
_ASSUMED_PEER_STREAMS = 100
_LAST_STREAM_ID = 2**31 - 2**10


class _Codec(H2Connection):  # type: ignore[misc]
    def _receive_goaway_frame(self, frame: Any) -> Any:
        """Open streams continue after GOAWAY (RFC 9113, 6.8), but jh2 closes the connection and drops its output."""
        state, output = self.state_machine.state, bytearray(self.data_to_send())
        result = super()._receive_goaway_frame(frame)
        self.state_machine.state, self._data_to_send = state, output
        return result


class Http2Stream:
    def __init__(self, connection: Http2Connection[Any], stream_id: int = 0) -> None:
        self.id = stream_id
        self.read_phase = self.write_phase = MessagePhase.HEAD
        self.receiver: StreamReceiver | None = None
        self.queued_bytes = 0
        self._connection = connection
        self._unsent_head: Headers | None = None
        self._unsent_body: deque[memoryview] = deque()
        self._unsent_trailers: Headers = []
        self._reading = self._writable = True
        self._unacknowledged_bytes = 0

    def send_body(self, data: bytes) -> None:
        if data:
            self._unsent_body.append(memoryview(data))
            self.queued_bytes += len(data)

    def send_end(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None:
        if self.write_phase is not MessagePhase.COMPLETE:  # A bodiless request ends with its head.
            self.write_phase = self.write_phase.advance(MessagePhase.DRAINING)
            self._unsent_trailers = [(name.lower(), value) for name, value in trailers]
        self.flush()

    def flush(self) -> None:
        self.emit_frames()
        self._connection.schedule_write()

    def emit_frames(self) -> None:
        """Frame as much of the queued message as the peer's windows and the socket allow."""
        if self.write_phase not in (MessagePhase.BODY, MessagePhase.DRAINING):
            return
        connection, body = self._connection, self._unsent_body
        codec = connection.codec
        ends_with_body = self.write_phase is MessagePhase.DRAINING and not self._unsent_trailers
        ended = False
        try:
            if self._unsent_head is not None:
                ended = ends_with_body and not body
                codec.send_headers(self.id, self._unsent_head, end_stream=ended)
                self._unsent_head = None
            while body and connection.writable:
                size = min(codec.local_flow_control_window(self.id), codec.max_outbound_frame_size)
                if size <= 0:
                    break
                chunk = body.popleft()
                if len(chunk) > size:
                    body.appendleft(chunk[size:])
                    chunk = chunk[:size]
                self.queued_bytes -= len(chunk)
                ended = ends_with_body and not body
                codec.send_data(self.id, bytes(chunk), end_stream=ended)
            if self.write_phase is MessagePhase.DRAINING and not body and not ended:
                ended = True
                if self._unsent_trailers:
                    codec.send_headers(self.id, self._unsent_trailers, end_stream=True)
                else:
                    codec.end_stream(self.id)
        except H2Error:
            self.fail(ActionRefusedError(Reason.UPSTREAM_FAILED, "The message cannot be sent in HTTP/2."))
            return
        if ended:
            self.write_phase = self.write_phase.advance(MessagePhase.COMPLETE)
            self.close_if_complete()
        elif self.receiver is not None and self._writable != (self.queued_bytes < _HIGH_WATER_BYTES):
            self._writable = not self._writable
            self.receiver.on_writable(self._writable)

    def receive_data(self, data: bytes, flow_controlled_bytes: int) -> None:
        self._unacknowledged_bytes += flow_controlled_bytes
        if self.receiver is not None:
            self.receiver.on_body(data)

    def update_window(self) -> None:
        receiving = self._reading and self.read_phase is MessagePhase.BODY
        if receiving and self._unacknowledged_bytes >= _STREAM_WINDOW_BYTES // 4:
            with suppress(H2Error, KeyError):
                self._connection.codec.increment_flow_control_window(self._unacknowledged_bytes, self.id)
            self._unacknowledged_bytes = 0

    def set_reading(self, reading: bool) -> None:
        self._reading = reading
        self.update_window()
        self._connection.schedule_write()

    def close_if_complete(self) -> None:
        if self.read_phase is self.write_phase is MessagePhase.COMPLETE:
            self.abort()

    def abort(self) -> None:
        """Remove the stream from its connection, and reset it unless both directions are complete."""
        connection, complete = self._connection, self.read_phase is self.write_phase is MessagePhase.COMPLETE
        self.read_phase = self.write_phase = MessagePhase.CLOSED
        self.receiver = None
        self._unsent_body.clear()
        if connection.streams.pop(self.id, None) is not None:
            if not complete:
                code = ErrorCodes.CANCEL if connection.is_client else ErrorCodes.INTERNAL_ERROR
                with suppress(H2Error):
                    connection.codec.reset_stream(self.id, code)
                connection.schedule_write()
            connection.on_stream_closed()

    def fail(self, error: ActionRefusedError) -> None:
        receiver = self.receiver
        self.abort()
        if receiver is not None:
            receiver.on_lost(error)


class Http2Connection[StreamKind: Http2Stream](HttpConnection):
    """Translates jh2's events into the methods named `on_*`, which each leg implements.

    The connection's window is reopened at once, so a stream that is not being read stalls no other.
    """

    def __init__(self, *, is_client: bool) -> None:
        super().__init__()
        # A response's headers were validated on the other leg, and are sent in lower case.
        config = H2Configuration(is_client, validate_outbound_headers=is_client, normalize_outbound_headers=is_client)
        config.normalize_inbound_headers = False
        self.codec: Any = _Codec(config)
        limits = {
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD_BYTES,
            SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW_BYTES,
            SettingCodes.ENABLE_PUSH: 0,
        }
        self.codec.local_settings = Settings(client=is_client, initial_values=limits)
        self.is_client = is_client
        self.phase = Http2ConnectionPhase.OPEN
        self.streams: dict[int, StreamKind] = {}
        self.writable = True
        self._unacknowledged_bytes = self._overhead_frame_count = 0
        self._counted_since = time.monotonic()

    @property
    def closed(self) -> bool:
        return self.phase is Http2ConnectionPhase.CLOSED

    @property
    def has_capacity(self) -> bool:
        """Whether this side can open another stream."""
        peer_limit = self.codec.remote_settings.get(SettingCodes.MAX_CONCURRENT_STREAMS, _ASSUMED_PEER_STREAMS)
        usable = self.phase is Http2ConnectionPhase.OPEN and self.codec.highest_outbound_stream_id <= _LAST_STREAM_ID
        return usable and len(self.streams) < min(peer_limit, MAX_STREAMS)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.codec.initiate_connection()
        self.codec.increment_flow_control_window(_CONNECTION_WINDOW_BYTES)
        self.schedule_write()

    def take_output(self) -> bytes:
        output: bytes = self.codec.data_to_send()
        return output

    def open_stream(self, stream: StreamKind, fields: Headers, *, end_stream: bool) -> None:
        """Frame a request's head at once, since a stream's id must be used before the next is allocated."""
        try:
            stream.id = self.codec.get_next_available_stream_id()
            self.codec.send_headers(stream.id, fields, end_stream=end_stream)
        except H2Error:
            raise ActionRefusedError(
                Reason.UPSTREAM_FAILED, "The upstream's HTTP/2 connection accepts no more streams."
            ) from None
        self.streams[stream.id] = stream

    def data_received(self, data: bytes) -> None:
        updated_streams: dict[StreamKind, None] = {}
        try:
            # In slices, so that a flood is stopped before all of one read has been decoded.
            for offset in range(0, len(data), _DECODE_SLICE_BYTES):
                for event in self.codec.receive_data(data[offset : offset + _DECODE_SLICE_BYTES]):
                    if stream := self._dispatch_event(event):
                        updated_streams[stream] = None
                if self._is_flooded():
                    self.codec.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
                    self.fail(f"over {MAX_OVERHEAD_FRAMES} frames without payload in {_OVERHEAD_WINDOW_SECONDS} s")
                    return
        except H2Error as error:
            self.fail(type(error).__name__)
            return
        for stream in updated_streams:
            self.on_read_complete(stream)
            stream.update_window()
        if self._unacknowledged_bytes > _CONNECTION_WINDOW_BYTES // 4 and not self.closed:
            with suppress(H2Error):
                self.codec.increment_flow_control_window(self._unacknowledged_bytes)
            self._unacknowledged_bytes = 0
        self.schedule_write()

    def _dispatch_event(self, event: Any) -> StreamKind | None:
        """Return the stream that received part of a message, if one did."""
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.DataReceived():
                self._unacknowledged_bytes += event.flow_controlled_length
                self._overhead_frame_count += not (event.data or event.stream_ended)
                if stream is not None:
                    stream.receive_data(event.data, event.flow_controlled_length)
            case events.RequestReceived():
                return self.on_request(event.stream_id, event.headers, event.stream_ended is not None)
            case events.ResponseReceived() | events.TrailersReceived() if stream is not None:
                self.on_fields(stream, event.headers)
            case events.InformationalResponseReceived() if stream is not None:
                self._overhead_frame_count += 1
                self.on_fields(stream, event.headers)
            case events.StreamEnded() if stream is not None:
                stream.read_phase = stream.read_phase.advance(MessagePhase.COMPLETE)
                self.on_stream_end(stream)
            case events.WindowUpdated() | events.RemoteSettingsChanged():
                self._overhead_frame_count += isinstance(event, events.RemoteSettingsChanged)
                for unblocked in [stream] if stream else list(self.streams.values()):
                    unblocked.emit_frames()
                return None
            case events.StreamReset():
                self._overhead_frame_count += 1
                if stream is not None:
                    detail = f"The HTTP/2 stream was reset with code {int(event.error_code)}."
                    refused = event.error_code == ErrorCodes.REFUSED_STREAM
                    stream.fail(NoResponseError() if refused else ActionRefusedError(Reason.UPSTREAM_FAILED, detail))
            case events.PingReceived() | events.PriorityUpdated() | events.UnknownFrameReceived():
                self._overhead_frame_count += 1
                return None
            case events.ConnectionTerminated():
                self.phase = self.phase.advance(Http2ConnectionPhase.DRAINING)
                self.on_goaway(event.last_stream_id or 0)
        return stream

    def _is_flooded(self) -> bool:
        now = time.monotonic()
        flooded = self._overhead_frame_count > MAX_OVERHEAD_FRAMES
        if now - self._counted_since > _OVERHEAD_WINDOW_SECONDS:
            self._counted_since, self._overhead_frame_count = now, 0
        return flooded

    def on_request(self, stream_id: int, fields: Headers, bodiless: bool) -> StreamKind:
        raise NotImplementedError

    def on_fields(self, stream: StreamKind, fields: Headers) -> None:
        """A response's head or a message's trailers arrived."""

    def on_stream_end(self, stream: StreamKind) -> None:
        raise NotImplementedError

    def on_goaway(self, last_stream_id: int) -> None:
        raise NotImplementedError

    def on_read_complete(self, stream: StreamKind) -> None:
        if stream.receiver is not None:
            stream.receiver.on_flush()

    def on_stream_closed(self) -> None:
        pass

    def fail(self, reason: str) -> None:
        self.write_output()
        self.transport.close()
        self.fail_streams(ActionRefusedError(Reason.UPSTREAM_FAILED, f"The HTTP/2 connection failed: {reason}."))

    def fail_streams(self, error: ActionRefusedError) -> None:
        self.phase = Http2ConnectionPhase.CLOSED
        for stream in list(self.streams.values()):
            stream.fail(error)

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        for stream in list(self.streams.values()):
            stream.flush()
