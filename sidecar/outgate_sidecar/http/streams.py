"""The stream interfaces that HTTP/1.1 and HTTP/2 both implement, and the header types that they use."""

import re
from collections.abc import Iterable, Sequence
from typing import Protocol

import msgspec

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason

Headers = list[tuple[bytes, bytes]]
# A response's headers in HTTP/1.1 syntax, each preceded by CRLF. Most blocks are forwarded without being parsed.
HeaderBlock = bytes

MAX_HEAD_BYTES = 65536
"""Limit: A request's head. Beyond it, the request is refused with `head-too-large`."""
MAX_HEADERS = 256
"""Limit: Headers in a request. Beyond it, the request is refused with `head-too-large`."""

EARLY_HINTS = 103

_FIELD = re.compile(rb"\r\n([^:\r]*+):([^\r]*+)")

# These describe one connection, so neither leg passes them to the other.
HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate "
    b"transfer-encoding upgrade http2-settings".split()
)


def format_header_block(headers: Iterable[tuple[bytes, bytes]]) -> HeaderBlock:
    return b"".join([b"\r\n%b: %b" % field for field in headers])


def parse_header_block(block: HeaderBlock) -> Headers:
    return [(name, value.strip()) for name, value in _FIELD.findall(block)]


class NoResponseError(ActionRefusedError):
    """The connection or stream ended before the first byte of the response."""

    def __init__(self) -> None:
        super().__init__(Reason.UPSTREAM_FAILED, "The upstream closed the connection without a response.")


class Http2RequiredError(ActionRefusedError):
    """The upstream supports only HTTP/2, so it has not acted on the request."""

    def __init__(self) -> None:
        super().__init__(Reason.UPSTREAM_FAILED, "The upstream supports only HTTP/2.")


class StreamReceiver(Protocol):
    """Receives a stream's events. None follows once the stream is lost, aborted or complete in both directions."""

    def on_body(self, data: bytes) -> None: ...

    def on_end(self, trailers: Headers) -> None: ...

    def on_flush(self) -> None:
        """The current read has been processed."""

    def on_lost(self, error: ActionRefusedError) -> None: ...

    def on_writable(self, writable: bool) -> None:
        """Flow control: `writable` is false while the peer's write buffer is full."""


class ResponseReceiver(StreamReceiver, Protocol):
    def on_head(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        """Called for each `EARLY_HINTS` response, and then for the final one."""


class HttpStream(Protocol):
    """What is sent may be buffered until `flush` or `send_end`."""

    def send_body(self, data: bytes) -> None: ...

    def send_end(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None: ...

    def flush(self) -> None: ...

    def set_reading(self, reading: bool) -> None: ...

    def abort(self) -> None:
        """End the stream so that the peer sees that the message is incomplete."""


class AgentStream(HttpStream, Protocol):
    """After `send_end`, the stream discards the rest of the request."""

    def send_head(self, status: int, reason: bytes, headers: HeaderBlock, length: int | None) -> None: ...

    def send_interim(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        """Send a 1xx response, which `send_head` follows."""

    def send_continue(self) -> None:
        """Send a 100, if the agent is waiting for one."""


class UpstreamStream(HttpStream, Protocol):
    """Once the response has ended, the stream must not be used."""

    def send_head(self, request: HttpAction, head: RequestHead, receiver: ResponseReceiver) -> None: ...


class RequestHead(msgspec.Struct, gc=False):
    """The framing and other properties of a request that the policy does not evaluate.

    `length` is None if the body's size is not declared. `header_case` maps each lowercase name to its original case.
    """

    header_case: dict[bytes, bytes]
    length: int | None
    bodiless: bool
    http2: bool
    expects_continue: bool = False
    justification: str = ""
    # The fields of an HTTP/2 request that repeats a header, if they may be sent separately.
    original_fields: Headers | None = None
