"""Removes from a Chat Completions stream the usage event that the sidecar, not the agent, asked for.

That event has no choices, and a program that did not ask for it reads `choices[0]` of every event.
"""

import re
from collections.abc import Callable, Iterator

from outgate.spend.response_reader import MAX_USAGE_DOCUMENT_BYTES, decode_document
from outgate_sidecar.http.scrubbing.resources import ScrubberResources
from outgate_sidecar.http.scrubbing.scrubber import Scrubber
from outgate_sidecar.http.streams import Headers
from outgate_sidecar.masking.registry import SecretRegistry

_USAGE_OBJECT = re.compile(rb'"usage": ?\{')
_DATA_LINE = re.compile(rb"^data:([^\n]*+)\n(?:\r?\n)?", re.MULTILINE)


class UsageEventScrubber(Scrubber):
    """`on_removed` receives each removed event, and `inner` scrubs the rest."""

    def __init__(self, masks: SecretRegistry, inner: Scrubber | None, on_removed: Callable[[bytes], None]) -> None:
        super().__init__(masks)
        self._inner, self._on_removed = inner or Scrubber(masks), on_removed
        self._partial_line = bytearray()

    def set_resources(self, resources: ScrubberResources, length: int | None) -> None:
        self._inner.set_resources(resources, None)

    def rewrite_head(self, headers: Headers, length: int | None) -> tuple[Headers, int | None]:
        return self._inner.rewrite_head(headers, None)

    def feed(self, data: bytes) -> Iterator[bytes]:
        end = data.rfind(b"\n") + 1
        if end < len(data) or self._partial_line:
            if not end and len(self._partial_line) < MAX_USAGE_DOCUMENT_BYTES:
                self._partial_line += data
                return
            data, self._partial_line = (
                bytes(self._partial_line) + data[: end or None],
                bytearray(data[end or len(data) :]),
            )
        if _USAGE_OBJECT.search(data) is None:
            yield from self._inner.feed(data)
            return
        # What precedes an event is delivered first, so that the meter sees whole lines in their order.
        start = 0
        for line in _DATA_LINE.finditer(data):
            event = decode_document(line[1]) if _USAGE_OBJECT.search(line[1]) else None
            if isinstance(event, dict) and event.get("usage") and not event.get("choices"):
                yield from self._inner.feed(data[start : line.start()])
                self._on_removed(b"\n" + line[0])
                start = line.end()
        yield from self._inner.feed(data[start:])

    def finish(self) -> Iterator[bytes]:
        yield from self._inner.feed(bytes(self._partial_line))
        yield from self._inner.finish()
