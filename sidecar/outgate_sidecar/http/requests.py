"""Converts a request's head to an `HttpAction`, and refuses a head that is ambiguous."""

import re
from collections.abc import Iterable

from outgate.action import Destination, Scheme
from outgate.policy import hosts
from outgate.policy.policy import Policy
from outgate.protocols.http.action import AUTHENTICATION_HEADERS, HttpAction
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.protocols.http.variants import OVERRIDES
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.streams import HOP_BY_HOP, RequestHead

MAX_TARGET_BYTES = 16384
"""Limit: A request's target. Beyond it, the request is refused with `head-too-large`."""

_ORIGIN_FORM = re.compile(r"/[\x21\x22\x24-\x7e\x80-\xff]*")
_ABSOLUTE_FORM = re.compile(r"(https?)://([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_INTERPRETED_PREFIXES = tuple(
    b"accept content- git- grpc- if-range impersonate- last-event-id mcp- range signature user-agent x-ms-range".split()
)
_SINGLE_HOP_HEADERS = HOP_BY_HOP | {b"expect", b"te", b"outgate-justification"}


class ConnectionTarget:
    """The destination that a connection is bound to. Its SNI, or else its first request, determines the host."""

    def __init__(self, scheme: Scheme, host: str | None, port: int) -> None:
        self.scheme = scheme
        self._host = host
        self.port = port
        self._cached: tuple[bytes, Destination, bytes] | None = None

    def resolve(self, authority: bytes) -> tuple[Destination, bytes]:
        """Return the destination that the Host header `authority` names, and the header's canonical form."""
        cached = self._cached
        if cached is None or cached[0] != authority:
            text = authority.strip().decode("latin-1")
            requested = parse_destination(self.scheme, text if re.search(r":\d+\Z", text) else f"{text}:{self.port}")
            bound = Destination(self.scheme, self._host or requested.host, self.port)
            if requested != bound:
                raise ActionRefusedError(
                    Reason.MISDIRECTED, f"This connection is for {bound}. Open another for {requested}."
                )
            self._host = requested.host
            cached = self._cached = authority, requested, requested.authority.encode()
        return cached[1], cached[2]


def parse_destination(scheme: Scheme, authority: str) -> Destination:
    try:
        return hosts.parse_destination(scheme, authority)
    except ValueError as error:
        raise ActionRefusedError(Reason.MALFORMED, f"The request's host is malformed: {error}.") from None


def add_header(headers: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    """Join a repeated header (RFC 9110, 5.3), so that the server receives only the value that was evaluated."""
    if name in headers:
        value = headers[name] + (b"; " if name == b"cookie" else b", ") + value
    headers[name] = value


def evaluates_headers(policy: Policy, action: HttpAction) -> bool:
    """Whether a `when` for the action's destination may read a header."""
    rules = policy.get_rules(action.destination)
    return any(isinstance(rule, CompiledHttpRule) and "headers" in (rule.spec.when or "") for rule in rules)


def split_repeated_headers(headers: dict[bytes, bytes], head: RequestHead) -> Iterable[tuple[bytes, bytes]]:
    """Undo `add_header` for the headers that the sidecar neither interprets, changes nor signs."""
    if head.original_fields is None or headers.get(b"authorization", b"").startswith(b"AWS4"):
        return headers.items()
    values: dict[bytes, list[bytes]] = {}
    for name, value in head.original_fields:
        if not (name.startswith(_INTERPRETED_PREFIXES) or name in OVERRIDES or name in AUTHENTICATION_HEADERS):
            values.setdefault(name, []).append(value)
    return [
        (name, value)
        for name, joined in headers.items()
        for value in (values[name] if name in values and b", ".join(values[name]) == joined else [joined])
    ]


def check_syntax(method: bytes, headers: dict[bytes, bytes]) -> None:
    """Validate the characters of a head that llhttp has not parsed."""
    if not all(map(_TOKEN.fullmatch, [method, *headers])) or any(map(_CONTROL_CHARACTER.search, headers.values())):
        raise ActionRefusedError(Reason.MALFORMED, "The method or a header has a character that HTTP does not permit.")
    if not method.isupper():
        raise ActionRefusedError(Reason.MALFORMED, "The method must be in upper case.")


def parse_request(
    connection_target: ConnectionTarget | None, method: str, target: str, headers: dict[bytes, bytes], head: RequestHead
) -> HttpAction:
    """Return the action, or raise `ActionRefusedError`. Without `connection_target`, `target` must be absolute."""
    if len(target) > MAX_TARGET_BYTES:
        raise ActionRefusedError(Reason.HEAD_TOO_LARGE, f"The request's target is over {MAX_TARGET_BYTES} bytes.")
    upgrade = not _SINGLE_HOP_HEADERS.isdisjoint(headers) and _strip_hop_headers(method, headers, head)
    host = headers.get(b"host")
    if absolute := not target.startswith("/") and _ABSOLUTE_FORM.fullmatch(target):
        url_destination = parse_destination("https" if len(absolute[1]) == 5 else "http", absolute[2])
        connection_target = connection_target or ConnectionTarget(*url_destination)
        if connection_target.resolve(url_destination._replace(scheme="tcp").authority.encode())[0] != url_destination:
            raise ActionRefusedError(Reason.MISDIRECTED, f"This connection is not for {url_destination}.")
        host = host or url_destination.authority.encode()
        target = absolute[3] if absolute[3].startswith("/") else f"/{absolute[3]}"
    if connection_target is None or host is None:
        raise ActionRefusedError(
            Reason.MALFORMED,
            "The request has no Host header." if connection_target else "A proxy needs an absolute URL.",
        )
    if method in ("CONNECT", "TRACE") or not _ORIGIN_FORM.fullmatch(target):
        raise ActionRefusedError(
            Reason.MALFORMED, "The target must be a path with no fragment, and the method not CONNECT or TRACE."
        )
    resolved, headers[b"host"] = connection_target.resolve(host)
    return HttpAction(resolved, method, target, headers, b"", head.bodiless, upgrade)


def _strip_hop_headers(method: str, headers: dict[bytes, bytes], head: RequestHead) -> bool:
    """Remove the hop-by-hop headers from `headers`. Return whether they request a WebSocket upgrade."""
    options = {option.strip() for option in headers.get(b"connection", b"").lower().split(b",")}
    protocol = headers.get(b"upgrade", b"").strip().lower() if b"upgrade" in options else b""
    # After any refusal of a WebSocket, kubectl retries with SPDY and prints only the second answer. So that request
    # is evaluated too, without its upgrade.
    if protocol == b"spdy/3.1" and b"x-stream-protocol-version" in headers:
        protocol = b""
    # An h2c upgrade is optional: clients continue in HTTP/1.1 when it is ignored.
    if protocol not in (b"", b"h2c") and (protocol != b"websocket" or method != "GET" or not head.bodiless):
        raise ActionRefusedError(Reason.MALFORMED, "The only supported upgrade is a GET for a WebSocket.")
    trailers = b"trailers" in headers.pop(b"te", b"").lower()
    head.expects_continue = headers.pop(b"expect", b"").strip().lower() == b"100-continue"
    head.justification = headers.pop(b"outgate-justification", b"").decode(errors="replace")
    for name in (HOP_BY_HOP | options) & headers.keys():
        del headers[name]
    if trailers:
        headers[b"te"] = b"trailers"
        head.http2 |= headers.get(b"content-type", b"").startswith(b"application/grpc")
    if protocol == b"websocket":
        # Compressed messages could not be masked.
        headers.pop(b"sec-websocket-extensions", None)
    return protocol == b"websocket"
