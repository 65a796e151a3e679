"""Scrubbers that transform complete JSON documents, in one body or an event stream, or delimit a text."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.event_loop import garbage_meter
from outgate_sidecar.http.scrubbing.resources import UNRESERVED_BYTES, ScrubberResources
from outgate_sidecar.http.scrubbing.scrubber import DIGEST_HEADERS, Scrubber, remove_headers
from outgate_sidecar.http.streams import Headers
from outgate_sidecar.masking.registry import SecretRegistry
from outgate_sidecar.workers import MAX_INLINE_BYTES, run_in_worker

MAX_DOCUMENT_BYTES = 16 * 2**20
"""Limit: A response or event to redact, vouch from or wrap as MCP. Beyond it, it is refused, or vouches for nothing."""

_SLICE_BYTES = 128 * 1024
JSON_LINES = b"application/jsonl"
_LINE_END = re.compile(rb"\n")
_EVENT_END = re.compile(rb"(?>\r\n|\n|\r){2}")


class WorkerTransform(NamedTuple):
    """A transform without side effects, which may run in a worker. See `run_in_worker` for `shared_object`.

    `function` returns the document, and the updates of the session that the event loop is to apply.
    """

    function: Callable[[bytes], tuple[bytes, Sequence[Callable[[], None]]]]
    shared_object: object


type Transform = Callable[[bytes], bytes] | WorkerTransform


class DocumentScrubber(Scrubber):
    """Applies `transforms` to each document. A transform that changes nothing returns its argument itself.

    A document over `MAX_DOCUMENT_BYTES` is refused if `strict`, and is otherwise only masked.
    """

    def __init__(
        self, masks: SecretRegistry, media_type: bytes, transforms: Sequence[Transform], *, strict: bool
    ) -> None:
        super().__init__(masks)
        self._masks = masks
        self._transforms = transforms
        self._strict = strict
        self._resources: ScrubberResources | None = None
        self._max_bytes = MAX_DOCUMENT_BYTES
        self._is_line_stream = media_type == JSON_LINES
        self._is_event_stream = self._is_line_stream or media_type.lower().startswith(b"text/event-stream")
        self._event_end = _LINE_END if self._is_line_stream else _EVENT_END
        self._buffer: bytearray | None = bytearray()
        self._is_transformed = self._is_event_stream
        self.withholds_head = not self._is_event_stream

    @property
    def has_changed(self) -> bool:
        return self._is_transformed or self._masker.has_masked

    def set_resources(self, resources: ScrubberResources, length: int | None) -> None:
        self._resources, self._max_bytes = resources, min(length or MAX_DOCUMENT_BYTES, MAX_DOCUMENT_BYTES)

    def rewrite_head(self, headers: Headers, length: int | None) -> tuple[Headers, int | None]:
        return (remove_headers(headers, DIGEST_HEADERS), None) if self.has_changed else (headers, length)

    def feed(self, data: bytes) -> Iterator[bytes]:
        buffer = self._buffer
        if buffer is None:
            yield self._masker.feed(data)
            return
        search_start = max(0, len(buffer) - 3)
        buffer += data
        while self._is_event_stream and (end := self._event_end.search(buffer, search_start)):
            event, search_start = bytes(buffer[: end.end()]), 0
            del buffer[: len(event)]
            yield from self._mask_slices((yield from self._transform_event(event)))
        if len(buffer) > MAX_DOCUMENT_BYTES:
            if self._strict:
                raise ActionRefusedError(
                    Reason.UNREDACTABLE,
                    f"The rule must read this response, which is over {MAX_DOCUMENT_BYTES >> 20} MiB.",
                )
            yield from self._mask_slices(self._take_buffer())
        if self._resources and len(buffer) > UNRESERVED_BYTES:
            yield from self._resources.reserve(self._max_bytes)
        elif self._resources:
            self._resources.release()

    def finish(self) -> Iterator[bytes]:
        """Discard an unterminated event, as a client would, so that it is never forwarded untransformed."""
        if self._buffer and not self._is_event_stream:
            yield from self._mask_slices((yield from self._transform_document(self._take_buffer())))
        yield self._masker.finish()

    def _take_buffer(self) -> bytes:
        buffer, self._buffer = self._buffer or bytearray(), None
        data = bytes(buffer)
        buffer.clear()
        return data

    def _mask_slices(self, data: bytes) -> Iterator[bytes]:
        """Slices keep the agent's write buffer small."""
        for offset in range(0, len(data), _SLICE_BYTES):
            yield self._masker.feed(data[offset : offset + _SLICE_BYTES])

    def _transform_document(self, original: bytes) -> Generator[bytes, None, bytes]:
        document = self._masks.mask(original)
        for transform in self._transforms:
            if isinstance(transform, WorkerTransform):
                document = yield from self._apply_worker_transform(transform, document)
            else:
                document = transform(document)
        garbage_meter.add_document(len(original))
        self._is_transformed |= document is not original
        return document

    def _apply_worker_transform(self, transform: WorkerTransform, document: bytes) -> Generator[bytes, None, bytes]:
        if self._resources is None or len(document) <= MAX_INLINE_BYTES:
            document, updates = transform.function(document)
        else:
            shared_objects = document, transform.shared_object
            future = run_in_worker(partial(transform.function, document), len(document), shared_objects)
            document, updates = yield from self._resources.wait_for(future)
        for index, update in enumerate(updates):
            if index:
                yield b""  # The forwarder returns to the event loop after a few chunks.
            update()
        return document

    def _transform_event(self, event: bytes) -> Generator[bytes, None, bytes]:
        if self._is_line_stream:
            return (yield from self._transform_document(event)).rstrip(b"\n") + b"\n"
        lines = [line for line in event.removeprefix(b"\xef\xbb\xbf").splitlines() if line]
        document = b"\n".join(line[5:] for line in lines if line.startswith(b"data:"))
        if document.strip() in (b"", b"[DONE]"):
            return event
        if (transformed := (yield from self._transform_document(document))) is document:
            return event
        other_lines = [line for line in lines if not line.startswith(b"data:")]
        return b"\n".join([*other_lines, *(b"data: " + line for line in transformed.splitlines()), b"", b""])


class DelimiterScrubber(Scrubber):
    """Adds an opening and a closing delimiter line to a text body."""

    def __init__(self, masks: SecretRegistry, delimiters: tuple[str, str]) -> None:
        super().__init__(masks)
        self._opening, self._closing = (line.encode() for line in delimiters)

    def rewrite_head(self, headers: Headers, length: int | None) -> tuple[Headers, int | None]:
        return remove_headers(headers, DIGEST_HEADERS), None

    def feed(self, data: bytes) -> Iterator[bytes]:
        opening, self._opening = self._opening, b""
        yield opening + self._masker.feed(data)

    def finish(self) -> Iterator[bytes]:
        yield self._opening + self._masker.finish() + self._closing
