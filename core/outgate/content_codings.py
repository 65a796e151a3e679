"""Decompresses a stream in chunks of bounded size."""

from collections.abc import Callable, Iterator
from typing import Any

from zlib_ng import zlib_ng as zlib

from outgate.reasons import ActionRefusedError, Reason

DECODED_CHUNK_BYTES = 65536
# RFC 9659 lets an HTTP body use a window of up to 8 MiB.
_ZSTD_WINDOW_LOG = 23


class ContentDecoder:
    """Raises `ActionRefusedError` for an unsupported coding or invalid data."""

    def __init__(self, coding: bytes) -> None:
        if coding not in _DECODE_FUNCTIONS:
            raise ActionRefusedError(
                Reason.UPSTREAM_FAILED, "The response has an unsupported coding, so it cannot be masked."
            )
        self._decode = _DECODE_FUNCTIONS[coding]
        self._coding = coding
        self._decompressor: Any = None
        self.ended = True
        # Concatenated gzip members and zstd frames each count.
        self.stream_count = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            yield from self._decode(self, data)
        except Exception:
            detail = f"The response is not valid {self._coding.decode()}, so secrets cannot be masked in it."
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, detail) from None

    def _decode_zlib(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self.ended:
                # Some servers send deflate without its zlib wrapper, whose first byte has 8 in its low nibble.
                self.stream_count += 1
                is_raw = self._coding == b"deflate" and data[0] & 0x0F != 8
                self._decompressor = zlib.decompressobj(-zlib.MAX_WBITS if is_raw else zlib.MAX_WBITS | 32)
            decompressor = self._decompressor
            yield (chunk := decompressor.decompress(data, DECODED_CHUNK_BYTES))
            while not decompressor.eof and (decompressor.unconsumed_tail or len(chunk) == DECODED_CHUNK_BYTES):
                yield (chunk := decompressor.decompress(decompressor.unconsumed_tail, DECODED_CHUNK_BYTES))
            self.ended = decompressor.eof
            data = decompressor.unused_data

    def _decode_brotli(self, data: bytes) -> Iterator[bytes]:
        import brotli

        decompressor = self._decompressor = self._decompressor or brotli.Decompressor()
        yield (chunk := decompressor.process(data, output_buffer_limit=DECODED_CHUNK_BYTES))
        while not decompressor.is_finished() and (chunk or not decompressor.can_accept_more_data()):
            yield (chunk := decompressor.process(b"", output_buffer_limit=DECODED_CHUNK_BYTES))
        self.ended = decompressor.is_finished()

    def _decode_zstd(self, data: bytes) -> Iterator[bytes]:
        from compression import zstd

        while data:
            if self.ended:
                self.stream_count += 1
                limits = {int(zstd.DecompressionParameter.window_log_max): _ZSTD_WINDOW_LOG}
                self._decompressor = zstd.ZstdDecompressor(options=limits)
            decompressor = self._decompressor
            yield decompressor.decompress(data, DECODED_CHUNK_BYTES)
            while not decompressor.eof and not decompressor.needs_input:
                yield decompressor.decompress(b"", DECODED_CHUNK_BYTES)
            self.ended = decompressor.eof
            data = decompressor.unused_data


_DECODE_FUNCTIONS: dict[bytes, Callable[[ContentDecoder, bytes], Iterator[bytes]]] = {
    b"gzip": ContentDecoder._decode_zlib,
    b"x-gzip": ContentDecoder._decode_zlib,
    b"deflate": ContentDecoder._decode_zlib,
    b"br": ContentDecoder._decode_brotli,
    b"zstd": ContentDecoder._decode_zstd,
}
SUPPORTED_CODINGS = frozenset(_DECODE_FUNCTIONS)
