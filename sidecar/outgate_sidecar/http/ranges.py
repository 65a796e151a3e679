"""Masks a secret that a byte range covers only in part (RFC 9110, section 14).

The agent could otherwise read a secret in slices that are each too short to recognize. The upstream is asked for one
range that covers the agent's, widened by the longest secret on both sides. Its response is masked, then trimmed. No
state is kept between requests, so their order and concurrency do not matter.

Two cases need a second request. A range of a compressed object can be checked only by decoding from its first byte.
And an upstream rejects a widened range if the agent signed it with a key of its own; it is then sent unchanged.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import ActionContext, convert_to_refusal
from outgate_sidecar.http.byte_ranges import (
    RANGE_HEADERS,
    ByteRange,
    RangeSlicer,
    format_covering_range,
    is_range_request,
    parse_range_header,
    resolve_ranges,
)
from outgate_sidecar.http.scrubbing.downloads import is_stored_file
from outgate_sidecar.http.scrubbing.scrubber import DIGEST_HEADERS, Scrubber, remove_headers
from outgate_sidecar.http.streams import (
    HeaderBlock,
    Headers,
    ResponseReceiver,
    UpstreamStream,
    format_header_block,
    parse_header_block,
)

MAX_RANGE_DECODE_BYTES = 256 * 2**20
"""Limit: Decoded size of one chunk of a compressed range. Beyond it, the response ends with `upstream-failed`."""

# A decoder may emit nothing until a block is complete, and zstd's are up to 128 KiB long.
_CODED_MARGIN_BYTES = 256 * 1024
_DECODED_CHUNK_BYTES = 65536
_CONTENT_RANGE = re.compile(rb"bytes[ =](\d{1,20})-(\d{1,20})/(?:(\d{1,20})|\*)", re.IGNORECASE)
_SIGNED_RANGE = re.compile(rb'SignedHeaders=[^&, ]{0,1024}range|\ASharedKey|"range"|headers="[^"]{0,1024}range')
# These request a digest of the range, which would be that of the widened range.
_DIGEST_REQUESTS = (b"x-ms-range-get-content-md5", b"x-ms-range-get-content-crc64")
_REWRITTEN_HEADERS = DIGEST_HEADERS | {b"content-range", b"content-length", b"transfer-encoding", b"x-ms-content-crc64"}


class RangeRetryError(ActionRefusedError):
    """The response was discarded. `RangeRequest.build_request` now returns the request to send instead."""

    def __init__(self) -> None:
        super().__init__(Reason.UPSTREAM_FAILED, "This range cannot be masked. Request it with GET, or omit Range.")


class _Strategy(Enum):
    WIDEN = auto()
    DECODE_FROM_START = auto()
    SEND_AS_SIGNED = auto()


class RangeRequest:
    """A request with a range header, through each attempt to send it."""

    def __init__(self, action: HttpAction, context: ActionContext) -> None:
        self.masks, self.method = context.masks, action.method
        self.strategy = _Strategy.WIDEN
        self.ranges = parse_range_header(next(action.headers[name] for name in RANGE_HEADERS if name in action.headers))
        signatures = (action.target.encode(), *map(action.headers.get, (b"authorization", b"signature-input")))
        self.signed_by_agent = context.grant is None and any(_SIGNED_RANGE.search(text or b"") for text in signatures)
        self._secret_margin = self.masks.max_span_bytes

    @classmethod
    def from_action(cls, action: HttpAction, context: ActionContext) -> RangeRequest | None:
        """Return None if `action` requests no range, or there is nothing to mask."""
        return cls(action, context) if is_range_request(action) and context.masks.max_span_bytes else None

    @property
    def margin(self) -> int:
        return self._secret_margin + (_CODED_MARGIN_BYTES if self.strategy is _Strategy.DECODE_FROM_START else 0)

    def build_request(self, request: HttpAction) -> HttpAction:
        """Return `request` with its range widened. No credential that the sidecar attaches signs these headers."""
        if self.strategy is _Strategy.SEND_AS_SIGNED:
            return request
        headers = request.headers.copy()
        names = [name for name in RANGE_HEADERS if name in headers]
        if self.ranges is not None:
            from_start = self.strategy is _Strategy.DECODE_FROM_START
            headers |= dict.fromkeys(names, format_covering_range(self.ranges, self.margin, from_start=from_start))
            headers[b"accept-encoding"] = b"identity"
            names = list(_DIGEST_REQUESTS)
        else:
            # A server may ignore a range, and the client must then accept the complete content.
            names = [name for name in names if b"bytes" in headers[name].lower()]
        for name in names:
            headers.pop(name, None)
        return HttpAction(request.destination, request.method, request.target, headers, b"", True, request.upgrade)

    def wrap_receiver(self, receiver: ResponseReceiver, upstream: UpstreamStream) -> ResponseReceiver:
        return receiver if self.strategy is _Strategy.SEND_AS_SIGNED else _RangeReceiver(self, receiver, upstream)


class _RangeReceiver:
    """Converts the response to a widened range into the response that the agent requested."""

    def __init__(self, request: RangeRequest, receiver: ResponseReceiver, upstream: UpstreamStream) -> None:
        self._request, self._receiver, self._upstream = request, receiver, upstream
        self.on_lost, self.on_writable = receiver.on_lost, receiver.on_writable
        self._scrubber = Scrubber(request.masks)
        self._slicer: RangeSlicer | None = None
        # The end of the output waits for the upstream's, so that the agent never has a response that later fails.
        self._output = bytearray()
        self._delay_bytes = 1
        self._failed = self._ended = False

    def on_head(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        request = self._request
        try:
            if status in (400, 401, 403) and request.signed_by_agent:
                request.strategy = _Strategy.SEND_AS_SIGNED
                raise RangeRetryError
            if status == 206:
                request.masks.token_formats &= not is_stored_file(request.method, headers)
                status, reason, headers = self._rewrite_head(reason, parse_header_block(headers))
        except Exception as error:
            self._fail(error)
        else:
            self._receiver.on_head(status, reason, headers)

    def _rewrite_head(self, reason: bytes, headers: Headers) -> tuple[int, bytes, HeaderBlock]:
        request, fields = self._request, {name.lower(): value for name, value in headers}
        content_range = fields.get(b"content-range", b"bytes")
        if request.ranges is None and not content_range.lower().startswith(b"bytes"):
            return 206, reason, format_header_block(headers)  # Another unit, such as rows.
        if request.ranges is None or not (match := _CONTENT_RANGE.fullmatch(content_range)):
            raise ActionRefusedError(
                Reason.UPSTREAM_FAILED, "The upstream's 206 is not the one byte range that was requested."
            )
        received = ByteRange(int(match[1]), int(match[2]) + 1)
        total = int(match[3]) if match[3] else None
        codings = [value for name, value in headers if name.lower() == b"content-encoding"]
        self._select_scrubber(b",".join(codings), received)
        parts = resolve_ranges(request.ranges, received, total, request.margin)
        self._slicer = slicer = RangeSlicer(parts, received.start, total, fields.get(b"content-type"))
        if parts != [received]:
            headers = [(name, value) for name, value in headers if not name.lower().startswith(b"x-amz-checksum-")]
        head = slicer.build_headers()
        headers = remove_headers(headers, _REWRITTEN_HEADERS | {name.lower() for name, _ in head}) + head
        return (
            (206, reason, format_header_block(headers))
            if parts
            else (416, b"Range Not Satisfiable", format_header_block(head))
        )

    def _select_scrubber(self, content_encoding: bytes, received: ByteRange) -> None:
        if not content_encoding:
            return
        from outgate_sidecar.http.scrubbing.codings import CodingScrubber, parse_codings

        request = self._request
        if codings := parse_codings(content_encoding):
            if request.strategy is _Strategy.WIDEN:
                request.strategy = _Strategy.DECODE_FROM_START
                raise RangeRetryError
            if received.start:
                raise ActionRefusedError(
                    Reason.UPSTREAM_FAILED, "The upstream did not send the compressed object from byte 0."
                )
            self._scrubber, self._delay_bytes = CodingScrubber(request.masks, codings), request.margin

    def on_body(self, data: bytes) -> None:
        if self._slicer is not None:
            self._forward_chunks(self._slicer, self._scrubber.feed(data))
        elif not self._failed:
            self._receiver.on_body(data)

    def on_flush(self) -> None:
        if not self._failed:
            self._receiver.on_flush()

    def on_end(self, trailers: Headers) -> None:
        self._ended = True
        if self._slicer is not None:
            self._forward_chunks(self._slicer, self._scrubber.finish())
        if not self._failed:
            self._receiver.on_end(trailers)

    def _forward_chunks(self, slicer: RangeSlicer, chunks: Iterator[bytes]) -> None:
        try:
            for count, chunk in enumerate(chunks):
                if count * _DECODED_CHUNK_BYTES > MAX_RANGE_DECODE_BYTES:
                    raise ActionRefusedError(
                        Reason.UPSTREAM_FAILED, "The compressed range expands too much to be checked."
                    )
                self._output += slicer.slice_chunk(chunk)
            if self._ended and not slicer.complete:
                raise ActionRefusedError(
                    Reason.UPSTREAM_FAILED, "The upstream's 206 is shorter than its Content-Range."
                )
        except Exception as error:
            self._fail(error)
            return
        if (length := len(self._output) - (0 if self._ended else self._delay_bytes)) > 0:
            data = bytes(self._output[:length])
            del self._output[:length]
            self._receiver.on_body(data)

    def _fail(self, error: Exception) -> None:
        self._failed, self._slicer = True, None
        if not self._ended:  # Otherwise the connection is back in the pool.
            self._upstream.abort()
        self._receiver.on_lost(convert_to_refusal(error))
