"""The pool of upstream connections. Each is reused only under the rule for which its address was checked."""

import asyncio
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import msgspec

from outgate.action import Destination
from outgate.policy.rules import Rule
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate_sidecar.http.h1_upstream import Http1Upstream
from outgate_sidecar.http.streams import Http2RequiredError, UpstreamStream
from outgate_sidecar.net.dialer import Dialer
from outgate_sidecar.net.tls import ProtocolSelector, UpstreamTlsContexts, attach_protocol

if TYPE_CHECKING:
    from outgate_sidecar.http.h2_upstream import Http2Upstream

MAX_IDLE_CONNECTIONS = 256
"""Limit: Idle upstream connections. Beyond it, the oldest are closed."""
IDLE_TIMEOUT_SECONDS = 60.0
"""Limit: Idle time of an upstream connection. Beyond it, the connection is closed."""
# No server is expected to close a connection that has been idle for less than this.
_MIN_KEEP_ALIVE_SECONDS = 0.5


class PoolKey(msgspec.Struct, frozen=True, gc=False):
    """`http2` offers HTTP/2, which is otherwise used only if the server supports no other version."""

    destination: Destination
    rule: Rule | None
    certificate: Secret | None
    http2: bool
    upgrade: bool


class _PoolEntry:
    """The connections of one key. `longest_idle_seconds` is the longest that one was seen to stay open while idle."""

    def __init__(self) -> None:
        self.idle: list[Http1Upstream] = []
        self.shared: list[Http2Upstream] = []
        self.dialling: asyncio.Event | None = None
        self.http1_only = False
        self.longest_idle_seconds = 0.0


class ConnectionPool:
    """`get_default_ca` returns the PEM that verifies a host with no rule, or None for the public CAs."""

    def __init__(self, dialer: Dialer, trust: UpstreamTlsContexts, get_default_ca: Callable[[str], str | None]) -> None:
        self._get_default_ca = get_default_ca
        self._dialer = dialer
        self._trust = trust
        self._entries: dict[PoolKey, _PoolEntry] = {}

    def acquire(self, key: PoolKey, retryable: bool) -> UpstreamStream | None:
        """Return a pooled stream. A request that is not `retryable` never gets one that the server may soon close."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        idle = entry.idle
        while idle and idle[-1].closed:
            idle.pop()
        candidate = idle[-1] if idle else next((shared for shared in entry.shared if shared.has_capacity), None)
        if candidate is None:
            return None
        if not retryable:
            idle_seconds = time.monotonic() - candidate.idle_since
            if idle_seconds > max(_MIN_KEEP_ALIVE_SECONDS, 0.75 * entry.longest_idle_seconds):
                entry.longest_idle_seconds = max(entry.longest_idle_seconds, idle_seconds)
                return None
        return idle.pop() if isinstance(candidate, Http1Upstream) else candidate.create_stream()

    def _release(self, key: PoolKey, connection: Http1Upstream) -> None:
        entry = self._entries.get(key) or self._entries.setdefault(key, _PoolEntry())
        entry.idle.append(connection)

    async def dial(self, key: PoolKey, *, ca_rule: Rule | None = None) -> UpstreamStream:
        """Requests that may share one HTTP/2 connection wait for the first of them to open it."""
        entry = self._entries.setdefault(key, _PoolEntry())
        if not key.http2 or entry.http1_only:
            return await self._open_connection(key, entry, ca_rule)
        if entry.dialling is not None:
            await entry.dialling.wait()
            return self.acquire(key, retryable=False) or await self._open_connection(key, entry)
        dialling = entry.dialling = asyncio.Event()
        try:
            return await self._open_connection(key, entry)
        finally:
            entry.dialling = None
            dialling.set()

    async def _open_connection(self, key: PoolKey, entry: _PoolEntry, ca_rule: Rule | None = None) -> UpstreamStream:
        target, rule = key.destination, key.rule
        context = None
        if target.scheme == "https":
            ca_rule = ca_rule or rule
            ca = ca_rule.spec.upstream_ca if isinstance(ca_rule, CompiledHttpRule) else None
            ca_pem = (ca.pem if ca else None) if rule else self._get_default_ca(target.host)
            context = self._trust.get_context(ca_pem, key.certificate, key.http2, self._dialer.get_additional_cas())
        tunnel = context is not None or key.http2 or key.upgrade
        at_proxy = not tunnel and self._dialer.is_proxied(target)
        connection = Http1Upstream(partial(self._release, key), self._dialer.proxy_headers if at_proxy else None)
        socket = await self._dialer.connect(rule, target, tunnel=tunnel)

        def select_protocol(http2: bool) -> asyncio.Protocol:
            if http2 or (key.http2 and context is None):
                from outgate_sidecar.http.h2_upstream import Http2Upstream

                return Http2Upstream()
            return connection

        selector = ProtocolSelector(select_protocol)
        try:
            await attach_protocol(socket, selector, context, target.host)
        except ssl.SSLCertVerificationError as error:
            reason = getattr(error, "verify_message", None) or "it is not trusted"
            cure = "A private CA goes in the upstreamCA of the rule, the policy or the chart."
            detail = f"The certificate of {target} was refused: {reason}. {cure}"
            raise ActionRefusedError(Reason.UPSTREAM_UNTRUSTED, detail) from None
        except OSError as error:
            if "no application protocol" in str(error).lower().replace("_", " ") and not key.http2:
                raise Http2RequiredError from None
            raise ActionRefusedError(
                Reason.UPSTREAM_FAILED, f"The TLS handshake with {target} failed: {error}."
            ) from None
        entry = self._entries.setdefault(key, entry)
        if selector.selected_protocol is connection:
            entry.http1_only = True
            if connection.closed:
                raise ActionRefusedError(Reason.UPSTREAM_FAILED, f"{target} closed the connection immediately.")
            return connection
        entry.shared.insert(0, cast("Http2Upstream", selector.selected_protocol))
        return entry.shared[0].create_stream()

    def close_idle(self, *, close_all: bool = False) -> None:
        """Close the connections that exceed `IDLE_TIMEOUT_SECONDS` or `MAX_IDLE_CONNECTIONS`, or all if `close_all`."""
        connections: list[Http1Upstream | Http2Upstream] = []
        for entry in self._entries.values():
            connections += entry.idle
            connections += entry.shared
        connections.sort(key=lambda connection: -connection.idle_since)
        now = time.monotonic()
        for index, connection in enumerate(connections):
            idle_seconds = now - connection.idle_since
            if (
                close_all
                or idle_seconds > IDLE_TIMEOUT_SECONDS
                or (index >= MAX_IDLE_CONNECTIONS and idle_seconds > _MIN_KEEP_ALIVE_SECONDS)
            ):
                connection.abort()
        for key, entry in list(self._entries.items()):
            entry.idle[:] = [connection for connection in entry.idle if not connection.closed]
            entry.shared[:] = [connection for connection in entry.shared if not connection.closed]
            if not (entry.idle or entry.shared or entry.dialling):
                del self._entries[key]
