"""Masks the messages that a WebSocket server sends, however they are fragmented."""

import codecs
from collections.abc import Iterator

from wsproto.frame_protocol import Frame, FrameProtocol, Opcode, ParseFailed

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.scrubbing.scrubber import Scrubber
from outgate_sidecar.masking.registry import SecretRegistry

_BAD_GATEWAY = 1014


class _FrameReader(FrameProtocol):
    """Accepts the close code 1014, which IANA registers and wsproto rejects."""

    def _process_close(self, frame: Frame) -> Frame:
        if isinstance(frame.payload, bytes | bytearray) and frame.payload[:2] == _BAD_GATEWAY.to_bytes(2):
            return Frame(frame.opcode, (_BAD_GATEWAY, frame.payload[2:].decode(errors="replace")), True, True)
        return super()._process_close(frame)


class WebSocketScrubber(Scrubber):
    def __init__(self, masks: SecretRegistry) -> None:
        super().__init__(masks)
        self._masks = masks
        self._reader = _FrameReader(client=True, extensions=[])
        self._writer = FrameProtocol(client=False, extensions=[])
        self._text_decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._reader.receive_bytes(data)
        try:
            yield from map(bytes, self._mask_frames())
        except ParseFailed:
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The upstream sent a malformed WebSocket frame.") from None

    def _mask_frames(self) -> Iterator[bytes | bytearray]:
        writer, mask = self._writer, self._masks.mask
        for frame in self._reader.received_frames():
            payload, is_final = frame.payload, frame.message_finished
            if isinstance(payload, tuple):
                yield writer.close(payload[0], mask(payload[1].encode()).decode(errors="replace") or None)
            elif isinstance(payload, str):
                masked = self._masker.feed(payload.encode(), boundary=is_final)
                yield writer.send_data(self._text_decoder.decode(masked, is_final), is_final)
            elif frame.opcode is Opcode.PING:
                yield writer.ping(mask(bytes(payload)))
            elif frame.opcode is Opcode.PONG:
                yield writer.pong(mask(bytes(payload)))
            else:
                yield writer.send_data(self._masker.feed(bytes(payload), boundary=is_final), is_final)

    def finish(self) -> Iterator[bytes]:
        yield from ()
