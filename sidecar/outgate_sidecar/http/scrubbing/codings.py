"""Masks a body that has a Content-Encoding, and delivers its original bytes if nothing in it changes.

Clients verify a stored object's checksum against its compressed bytes, and a secret can be replaced only in the decoded
ones. Which to send is known only at the end of the body, so the response is withheld until then. One that is too large
or too slow for that takes a default. If it has no length, and the agent offered its coding, it is sent decoded.
Otherwise it may be a stored object, so it is sent as it is, and a secret in it ends the response.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from zlib_ng import zlib_ng as zlib

from outgate.content_codings import ContentDecoder
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.scrubbing.resources import ScrubberResources
from outgate_sidecar.http.scrubbing.scrubber import DIGEST_HEADERS, Scrubber, remove_headers
from outgate_sidecar.http.streams import Headers
from outgate_sidecar.masking.registry import SecretRegistry

MAX_CODINGS = 2
"""Limit: Content codings of one response. Beyond it, the response is refused with `upstream-failed`."""
MAX_WITHHELD_BYTES = 8 * 2**20
"""Limit: A compressed response that is withheld until it is known to contain no secret. Beyond it, the response is
streamed, and a secret ends it if it has a Content-Length."""

# S3 returns labels that were stored with an object, which say nothing of its bytes.
_IDENTITY_CODINGS = (b"", b"identity", b"aws-chunked", b"utf-8", b"utf8", b"none", b"binary")


def parse_codings(content_encoding: bytes) -> list[bytes]:
    codings = content_encoding.lower().replace(b" ", b"").split(b",")
    return [coding for coding in codings if coding not in _IDENTITY_CODINGS]


def _create_decoders(codings: list[bytes]) -> list[ContentDecoder]:
    return [ContentDecoder(coding) for coding in reversed(codings)]


def _decode_chunk(decoders: list[ContentDecoder], data: bytes) -> Iterator[bytes]:
    if not decoders:
        yield data
        return
    for chunk in decoders[0].feed(data):
        yield from _decode_chunk(decoders[1:], chunk)
        if decoders[1:]:
            yield b""


class _Output(Enum):
    UNDECIDED = auto()
    ORIGINAL = auto()
    REWRITTEN = auto()


class CodingScrubber(Scrubber):
    """`inner` scrubs the decoded body, and `on_text` receives its output. Only `set_resources` enables withholding."""

    is_encoded = True

    def __init__(
        self,
        masks: SecretRegistry,
        codings: list[bytes],
        *,
        accept_encoding: bytes = b"",
        inner: Scrubber | None = None,
        on_text: Callable[[bytes], object] = len,
    ) -> None:
        if len(codings) > MAX_CODINGS:
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, f"The response has over {MAX_CODINGS} content codings.")
        super().__init__(masks)
        self._codings, self._decoders = codings, _create_decoders(codings)
        self._only_masks, self._inner = inner is None, inner or Scrubber(masks)
        self._on_text = on_text
        self._resources: ScrubberResources | None = None
        self._is_offered = b"*" in accept_encoding or all(coding in accept_encoding.lower() for coding in codings)
        self._output = self._default_output = _Output.ORIGINAL if self._only_masks else _Output.REWRITTEN
        self._withheld = bytearray()
        # How much of the decoded body `inner` returned unchanged while the output was undecided.
        self._unchanged_bytes = 0
        self._compressor: Any = None

    def set_resources(self, resources: ScrubberResources, length: int | None) -> None:
        self._inner.set_resources(resources, None)
        if length is None and self._is_offered:
            self._default_output = _Output.REWRITTEN
        self._resources, self._output, self.withholds_head = resources, _Output.UNDECIDED, True

    def rewrite_head(self, headers: Headers, length: int | None) -> tuple[Headers, int | None]:
        if self._output is not _Output.REWRITTEN:
            return headers, length
        removed_names = DIGEST_HEADERS if self._compressor else DIGEST_HEADERS | {b"content-encoding"}
        return self._inner.rewrite_head(remove_headers(headers, removed_names), None)

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._output is not _Output.REWRITTEN:
            self._withheld += data
        for chunk in _decode_chunk(self._decoders, data):
            yield from self._process_text(self._inner.feed(chunk))
        size = len(self._withheld)
        if self._output is _Output.ORIGINAL:
            yield from self._release_original()
        elif size > MAX_WITHHELD_BYTES or (self._resources and not self._resources.try_reserve(size)):
            yield from self.stop_withholding()

    def finish(self) -> Iterator[bytes]:
        is_truncated = not all(decoder.ended for decoder in self._decoders)
        if is_truncated and (self._output is _Output.REWRITTEN or not self._only_masks):
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The upstream's compressed response ended early.")
        yield from self._process_text(self._inner.finish())
        if self._output is not _Output.REWRITTEN:
            self._output = _Output.ORIGINAL
            yield self._masker.finish(self._take_withheld())
        elif self._compressor:
            yield self._compressor.flush()

    def stop_withholding(self) -> Iterator[bytes]:
        if self._output is _Output.UNDECIDED:
            self._output = self._default_output
            self.withholds_head = self._inner.withholds_head
            yield from self._release_original() if self._output is _Output.ORIGINAL else self._start_rewriting()

    def _process_text(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for text in chunks:
            if self._output is not _Output.REWRITTEN and self._inner.has_changed:
                is_readable = self._is_offered or not self._only_masks or self._codings == [b"gzip"]
                if self._output is _Output.ORIGINAL or not is_readable:
                    raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The compressed response holds a secret.")
                yield from self._start_rewriting()
            self._on_text(text)
            self._unchanged_bytes += len(text)
            yield self._encode_text(text) if self._output is _Output.REWRITTEN else b""

    def _start_rewriting(self) -> Iterator[bytes]:
        """Decode the unchanged part again, since retaining it could take a thousand times the memory."""
        self._output, remaining_bytes = _Output.REWRITTEN, self._unchanged_bytes
        if self._only_masks and not self._is_offered:
            self._compressor = zlib.compressobj(wbits=zlib.MAX_WBITS | 16)
        for text in _decode_chunk(_create_decoders(self._codings), self._take_withheld()):
            if remaining_bytes <= 0:
                break
            yield self._encode_text(text[:remaining_bytes])
            remaining_bytes -= len(text)
        if self._resources:
            self._resources.try_reserve(0)

    def _encode_text(self, text: bytes) -> bytes:
        return self._compressor.compress(text) if self._compressor else text

    def _release_original(self) -> Iterator[bytes]:
        """Compressed bytes wait while their text may end in the start of a secret."""
        if not self._inner.withheld_bytes or len(self._withheld) > MAX_WITHHELD_BYTES:
            yield self._masker.feed(self._take_withheld())
            if self._resources:
                self._resources.try_reserve(0)

    def _take_withheld(self) -> bytes:
        withheld, self._withheld = bytes(self._withheld), bytearray()
        return withheld
