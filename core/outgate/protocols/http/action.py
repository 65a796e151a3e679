"""An HTTP request as an action, and the headers that approvals and scans treat specially."""

import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, cast

import msgspec

from outgate.action import UNINSPECTED_STREAM_NOTE, Action
from outgate.git.report import PushReport
from outgate.model.base import Class
from outgate.secret import Secret
from outgate.task import TOKEN_HEADER

# An approval remains valid for a retry that changes only these. The retry is sent with the card's values.
VOLATILE_HEADERS = frozenset(
    b"date x-amz-date amz-sdk-invocation-id amz-sdk-request traceparent tracestate sentry-trace b3 "
    b"x-b3-traceid x-b3-spanid x-b3-parentspanid x-amzn-trace-id x-request-id x-correlation-id request-id "
    b"x-stainless-retry-count grpc-timeout grpc-previous-rpc-attempts user-agent".split()
)
# A volatile header of up to this length is treated as a generated identifier. A longer one is scanned as content.
_MAX_IDENTIFIER_BYTES = 128

# A client generates these for each process or call. Like the volatile headers they may differ in a retry, but signals
# scan them as content.
_GENERATED_HEADER = re.compile(
    rb"x-(?:stainless|stripe-client|datadog|b3|codex)-.*|(?:x-)?idempotency-key|kubectl-(?:session|command)|newrelic"
    rb"|x-(?:claude-code-session-id|(?:ms-)?client-request-id|cloud-trace-context|goog-api-client)|session[_-]id"
)
# The protocol or the client's library chooses these values, so a card never traces them.
_PROTOCOL_HEADER = re.compile(rb"accept.*|content-.*|mcp-.*|.*-version|anthropic-beta|te")

# The client checks the server's reply against its own key, so a retry must be sent with that key (RFC 6455, 4.1).
WEBSOCKET_KEY = b"sec-websocket-key"
_WEBSOCKET_NONCE = re.compile(rb"[A-Za-z0-9+/]{22}==")

# Removed from a request whose rule has a credential.
AUTHENTICATION_HEADERS = frozenset(
    variant
    for name in b"authorization cookie api-key apikey x-api-key x-api-token x-auth-token x-auth-key x-auth-email "
    b"x-access-token x-goog-api-key x-goog-iam-authorization-token x-amz-security-token x-vault-token private-token "
    b"job-token deploy-token dd-api-key dd-application-key ocp-apim-subscription-key x-functions-key".split()
    for variant in (name, name.replace(b"-", b"_"))
)


class HttpAction(Action):
    """An HTTP request. Header names are lower-case, and the values of a repeated header are joined by commas.

    `target` is the path and query as sent, decoded as Latin-1. `body` is the data read so far, and `complete` is true
    if that is the entire body. Once sent, it may be a read-only memory map, which `with_parse_cache` loads.
    `streamed_parameters` are those found in the remainder while it was forwarded.
    """

    protocol: ClassVar[str] = "http"

    method: str
    target: str
    headers: dict[bytes, bytes]
    body: bytes = b""
    complete: bool = True
    upgrade: bool = False
    streamed_parameters: tuple[tuple[str, str | None], ...] = ()
    parse_cache: dict[object, Any] | None = None
    # The Kubernetes operation that a comparison with the live object found, as its name and value.
    live_operation: tuple[str, int] | None = None
    # The body to send for such an operation, with the values that were redacted when the agent read them.
    restored_body: Secret | None = None
    # Set on the sidecar's own Kubernetes read or dry run, to the rule of the agent's request that needs it.
    lookup_rule: str = ""
    push_report: PushReport | None = None
    is_inspection: bool = False
    """Whether this is the sidecar's own git fetch, which reads a push."""

    def with_parse_cache(self) -> HttpAction:
        """Return a copy with an empty cache. A parsed body is many times its size, so it is kept for one decision."""
        return msgspec.structs.replace(self, body=bytes(self.body), parse_cache={}) if self.body else self

    def parse_once[Result](self, parse: Callable[[HttpAction], Result]) -> Result:
        """Return the cached `parse(self)`. `parse` must not depend on the method, and callers must not mutate it."""
        if self.parse_cache is None:
            return parse(self)
        if parse not in self.parse_cache:
            self.parse_cache[parse] = parse(self)
        return cast(Result, self.parse_cache[parse])

    def format_summary(self) -> str:
        return f"{self.method} {self.destination}{self.target.partition('?')[0]}"

    def format_full_target(self) -> str:
        return f"{self.method} {self.destination}{self.target}"

    def get_details(self) -> list[tuple[str, str]]:
        headers = [
            (f"header {name.decode('latin-1')}", value.decode(errors="backslashreplace"))
            for name, value in self.headers.items()
            if name != TOKEN_HEADER
        ]
        return [("WebSocket", UNINSPECTED_STREAM_NOTE), *headers] if self.upgrade else headers

    def get_identity_fields(self) -> Iterator[bytes]:
        yield self.format_full_target().encode()
        yield b"upgrade" if self.upgrade else b""
        for name in sorted(self.headers.keys() - VOLATILE_HEADERS):
            if not _GENERATED_HEADER.fullmatch(name):
                yield name
                yield b"" if name == WEBSOCKET_KEY and self.has_websocket_nonce() else self.headers[name]

    def has_websocket_nonce(self) -> bool:
        """Whether this is an upgrade whose `Sec-WebSocket-Key` is 16 bytes of base64."""
        return self.upgrade and bool(_WEBSOCKET_NONCE.fullmatch(self.headers.get(WEBSOCKET_KEY, b"").strip()))

    def strip_authentication(self) -> HttpAction:
        headers = {name: value for name, value in self.headers.items() if name not in AUTHENTICATION_HEADERS}
        return msgspec.structs.replace(self, headers=headers)

    def get_default_class(self) -> Class:
        return Class.READ if self.method in ("GET", "HEAD") and not self.upgrade else Class.WRITE

    @property
    def token(self) -> str:
        return self.headers[TOKEN_HEADER].strip().decode("latin-1") if TOKEN_HEADER in self.headers else ""

    @property
    def duplex(self) -> bool:
        return self.upgrade

    def get_outbound_text(self) -> bytes:
        header_names = self.headers.keys() - AUTHENTICATION_HEADERS - {TOKEN_HEADER, b"host"}
        values = (self.headers[name] for name in sorted(header_names) if not self._is_identifier(name))
        return b"\n".join([self.target.encode("latin-1"), *values])

    def get_traced_text(self) -> bytes:
        headers = {name: value for name, value in self.headers.items() if not _PROTOCOL_HEADER.fullmatch(name)}
        return msgspec.structs.replace(self, headers=headers).get_outbound_text()

    def get_metadata_text(self, *, with_authentication: bool) -> bytes:
        """Return the text outside the body and `get_outbound_text`: the method, header names and identifiers."""
        values = (
            value
            for name, value in self.headers.items()
            if self._is_identifier(name) or (with_authentication and name in AUTHENTICATION_HEADERS)
        )
        return b"\n".join([self.method.encode(), *self.headers, *values])

    def _is_identifier(self, name: bytes) -> bool:
        return (name in VOLATILE_HEADERS or name == WEBSOCKET_KEY) and len(self.headers[name]) <= _MAX_IDENTIFIER_BYTES

    def get_declared_bytes(self) -> int:
        length = self.headers.get(b"content-length", b"").strip()
        return int(length) if length.isdigit() and len(length) < 20 else 0

    def get_size_bytes(self) -> int:
        header_bytes = sum(len(name) + len(value) for name, value in self.headers.items() if name != TOKEN_HEADER)
        return len(self.target) + header_bytes + self.get_declared_bytes()
