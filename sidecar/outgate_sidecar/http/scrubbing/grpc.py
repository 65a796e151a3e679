"""Masks gRPC messages. Each is forwarded uncompressed, and none of it is withheld once it is complete."""

import struct
from collections.abc import Iterator

from outgate.content_codings import ContentDecoder
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.scrubbing.scrubber import Scrubber
from outgate_sidecar.http.streams import Headers
from outgate_sidecar.masking.registry import SecretRegistry

MAX_DECOMPRESSED_MESSAGE_BYTES = 32 * 2**20
"""Limit: A compressed gRPC message in a response, once decompressed. Beyond it, the stream is aborted."""

_PREFIX = struct.Struct("!BI")
_COMPRESSED_FLAG = 1


class GrpcScrubber(Scrubber):
    def __init__(self, masks: SecretRegistry, coding: bytes) -> None:
        super().__init__(masks)
        self._coding = coding
        self._prefix = b""
        self._flags = self._remaining_bytes = 0
        self._decoder: ContentDecoder | None = None
        self._decoded = bytearray()

    def rewrite_head(self, headers: Headers, length: int | None) -> tuple[Headers, int | None]:
        return headers, None

    def feed(self, data: bytes) -> Iterator[bytes]:
        output: list[bytes] = []
        offset = 0
        while offset < len(data):
            if not self._remaining_bytes:
                missing_bytes = _PREFIX.size - len(self._prefix)
                self._prefix += data[offset : offset + missing_bytes]
                offset += missing_bytes
                if len(self._prefix) < _PREFIX.size:
                    break
                self._flags, self._remaining_bytes = _PREFIX.unpack(self._prefix)
                self._decoder = ContentDecoder(self._coding) if self._flags & _COMPRESSED_FLAG else None
                if self._decoder is None:
                    output.append(self._masker.feed(self._prefix, boundary=True))
                self._prefix = b""
            chunk = data[offset : offset + self._remaining_bytes]
            offset += len(chunk)
            self._remaining_bytes -= len(chunk)
            if self._decoder is None:
                output.append(self._masker.feed(chunk, boundary=not self._remaining_bytes))
            else:
                yield b"".join(output)
                output = []
                yield from self._decompress_chunk(self._decoder, chunk)
        yield b"".join(output)

    def _decompress_chunk(self, decoder: ContentDecoder, chunk: bytes) -> Iterator[bytes]:
        for decoded in decoder.feed(chunk):
            self._decoded += decoded
            if len(self._decoded) > MAX_DECOMPRESSED_MESSAGE_BYTES:
                detail = f"A gRPC message decompresses to over {MAX_DECOMPRESSED_MESSAGE_BYTES >> 20} MiB."
                raise ActionRefusedError(Reason.UPSTREAM_FAILED, detail)
            yield b""
        if not self._remaining_bytes:
            message, self._decoded = bytes(self._decoded), bytearray()
            yield self._masker.feed(_PREFIX.pack(self._flags ^ _COMPRESSED_FLAG, len(message)) + message, boundary=True)
