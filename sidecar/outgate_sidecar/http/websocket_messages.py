"""Edits the messages that the agent sends on a WebSocket, however they are divided into frames."""

from collections.abc import Callable, Iterator

from wsproto.frame_protocol import FrameProtocol, Opcode, ParseFailed

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.streams import UpstreamStream

MAX_EDITED_MESSAGE_BYTES = 2**20
"""Limit: A WebSocket message from the agent, under a `message` credential. Beyond it, the connection is closed."""


class MessageEditingSink:
    def __init__(self, upstream: UpstreamStream, edit_message: Callable[[bytes], bytes]) -> None:
        self._upstream, self._edit_message = upstream, edit_message
        self._reader = FrameProtocol(client=False, extensions=[])
        self._writer = FrameProtocol(client=True, extensions=[])
        self._message = bytearray()

    def send_body(self, data: bytes) -> None:
        self._reader.receive_bytes(data)
        try:
            self._upstream.send_body(b"".join(self._edit_frames()))
        except ParseFailed:
            raise ActionRefusedError(Reason.MALFORMED, "The agent sent a malformed WebSocket frame.") from None

    def _edit_frames(self) -> Iterator[bytes | bytearray]:
        writer = self._writer
        for frame in self._reader.received_frames():
            payload = frame.payload
            if isinstance(payload, tuple):
                yield writer.close(payload[0], payload[1] or None)
                continue
            data = payload.encode() if isinstance(payload, str) else bytes(payload)
            if frame.opcode in (Opcode.PING, Opcode.PONG):
                yield (writer.ping if frame.opcode is Opcode.PING else writer.pong)(data)
                continue
            self._message += data
            if len(self._message) > MAX_EDITED_MESSAGE_BYTES:
                detail = f"A WebSocket message is over {MAX_EDITED_MESSAGE_BYTES >> 20} MiB."
                raise ActionRefusedError(Reason.UNINSPECTABLE, detail)
            if frame.message_finished:
                message, self._message = self._edit_message(bytes(self._message)), bytearray()
                yield writer.send_data(message.decode() if isinstance(payload, str) else message)

    def flush(self) -> None:
        self._upstream.flush()

    def send_end(self, trailers: object = ()) -> None:
        self._upstream.send_end()
