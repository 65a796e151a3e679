"""HTTP/1.1 framing and flow control, which are the same on both legs. A connection is one stream at a time."""

from collections.abc import Callable, Sequence

from outgate_sidecar.event_loop import log_error
from outgate_sidecar.http.connection import HttpConnection
from outgate_sidecar.http.phases import WritePhase
from outgate_sidecar.http.streams import format_header_block

# This much body is written at once, not batched, so that a slow reader pauses the other leg before its next read.
_IMMEDIATE_WRITE_BYTES = 16384
_MAX_BATCHED_READ_BYTES = 4096


class Http1Connection(HttpConnection):
    """Each leg sets `batches_next_read` when it expects a head. A stream's events are never batched."""

    __slots__ = ("_batched_input", "_output", "_reading", "_unwritten_bytes", "batches_next_read", "write_phase")

    def __init__(self) -> None:
        super().__init__()
        self.write_phase = WritePhase.IDLE
        self.batches_next_read = False
        self._batched_input = b""
        self._output: list[bytes] = []
        self._unwritten_bytes = 0
        self._reading = True

    def data_received(self, data: bytes) -> None:
        if self._batched_input:
            self.process_batched_input()
        if self.batches_next_read and len(data) < _MAX_BATCHED_READ_BYTES:
            self._batched_input, self.batches_next_read = data, False
            self._batch.add_step(self.process_batched_input)
            return
        self.batches_next_read = False
        try:  # `call_guarded` would add a call to each event of a stream.
            self.process_input(data)
        except Exception as error:
            self._handle_bug(error)

    def process_batched_input(self) -> None:
        """Call this before handling any later event of the transport."""
        if data := self._batched_input:
            self._batched_input = b""
            self.call_guarded(self.process_input, data)

    def call_guarded[*Arguments](self, function: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        try:
            function(*arguments)
        except Exception as error:
            self._handle_bug(error)

    def _handle_bug(self, error: Exception) -> None:
        log_error("a connection failed", error)
        self.abort_after_bug()

    def process_input(self, data: bytes) -> None:
        raise NotImplementedError

    def abort_after_bug(self) -> None:
        self.abort_transport()

    def send_body(self, data: bytes) -> None:
        self._unwritten_bytes += len(data)
        if self.write_phase is not WritePhase.CHUNKED_BODY:
            self._output.append(data)
        elif data:
            self._output += (b"%x\r\n" % len(data), data, b"\r\n")

    def send_end(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None:
        if self.write_phase is WritePhase.CHUNKED_BODY:
            self._output.append(b"0%b\r\n\r\n" % format_header_block(trailers))
        self.write_phase = self.write_phase.advance(WritePhase.IDLE)
        self.flush()

    def flush(self) -> None:
        if self._unwritten_bytes < _IMMEDIATE_WRITE_BYTES:
            self.schedule_write()
        else:
            self.write_output()

    def take_output(self) -> bytes:
        output, self._output, self._unwritten_bytes = self._output, [], 0
        return b"".join(output)

    def set_reading(self, reading: bool) -> None:
        if reading != self._reading and not self.transport.is_closing():
            self._reading = reading
            if reading:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()
