"""Detects each connection's protocol and dispatches the connection to that protocol's front end."""

import asyncio
import re
import socket
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, assert_never

from outgate.action import Destination, Scheme
from outgate.policy.audit_mode import get_relayed_table
from outgate.policy.policy import Policy
from outgate.protocols.base import Protocol
from outgate.protocols.registry import PROTOCOLS
from outgate_sidecar.frontend import Frontend, FrontendServices
from outgate_sidecar.http.frontend import HttpFrontend
from outgate_sidecar.net.sockets import peek_bytes
from outgate_sidecar.tcp import TcpFrontend

if TYPE_CHECKING:
    from outgate_sidecar.postgres.frontend import PostgresFrontend
    from outgate_sidecar.ssh.server import SshFrontend

FIRST_BYTES_TIMEOUT_SECONDS = 60.0
"""Limit: Time until the first byte of an HTTP or TLS connection. Beyond it, the connection is closed."""
# On a port with no rule, a client that sends nothing for this long is assumed to be waiting for a server banner.
BANNER_TIMEOUT_SECONDS = 0.5

_TLS_HANDSHAKE = b"\x16"
_REQUEST_LINE = re.compile(rb"[A-Za-z-]+( |\Z)")
# A length, then protocol version 3 or the code of a TLS, GSS or cancel request.
_POSTGRES_STARTUP = re.compile(rb"\0\0..(\0\x03|\x04\xd2)", re.DOTALL)


class ProtocolDispatcher:
    def __init__(self, services: FrontendServices, http: HttpFrontend, host_key_file: Path) -> None:
        self.http = http
        self._services = services
        self._host_key_file = host_key_file
        self._loaded: list[Frontend] = [http]
        # A proxy's error page may quote the Proxy-Authorization header.
        if services.dialer.proxy_login is not None:
            services.masks.add("(upstream proxy)", services.dialer.proxy_login)

    @cached_property
    def ssh(self) -> SshFrontend:
        from outgate_sidecar.ssh.server import SshFrontend

        self._loaded.append(frontend := SshFrontend(self._services, self._host_key_file))
        return frontend

    @cached_property
    def postgres(self) -> PostgresFrontend:
        from outgate_sidecar.postgres.frontend import PostgresFrontend

        self._loaded.append(frontend := PostgresFrontend(self._services, self.http.ca))
        return frontend

    def _get_frontend(self, scheme: Scheme) -> Frontend:
        """The table of front ends. A scheme with no case here fails the type check."""
        match scheme:
            case "https" | "http":
                return self.http
            case "ssh":
                return self.ssh
            case "postgres":
                return self.postgres
            case "tcp":
                return TcpFrontend(self._services)
            case _:
                assert_never(scheme)

    async def close(self) -> None:
        for frontend in self._loaded:
            await frontend.close()

    async def serve(self, connection: socket.socket, host: str, port: int) -> None:
        """Return when `connection` has closed. `host` is the requested name if known, otherwise the address."""
        if scheme := await self._detect_scheme(connection, host, port):
            policy = self._services.gate.session.policy
            if scheme == "ssh" and get_relayed_table(policy, Destination(scheme, host, port)):
                scheme = "tcp"
            await self._get_frontend(scheme).serve(connection, Destination(scheme, host, port))

    async def _detect_scheme(self, connection: socket.socket, host: str, port: int) -> Scheme | None:
        """Select the scheme from the policy's rules for this destination or, if they are ambiguous, the first bytes."""
        policy = self._services.gate.session.policy
        ranks = _rank_protocols(policy, host, port)
        best_protocol, *tied = (protocol for protocol, rank in ranks.items() if rank == max(ranks.values()))
        if not tied and not best_protocol.client_sends_host:
            return best_protocol.schemes[0]
        # A tcp rule for the same port must not bypass the statement rules.
        if ranks[PROTOCOLS["postgres"]] == ranks[best_protocol] > 0:
            return "postgres"
        expects_client_first = port in (80, 443) or any(
            rank and protocol.client_sends_host for protocol, rank in ranks.items()
        )
        try:
            async with asyncio.timeout(FIRST_BYTES_TIMEOUT_SECONDS if expects_client_first else BANNER_TIMEOUT_SECONDS):
                first_bytes = await peek_bytes(connection, 16)
        except TimeoutError:
            return "ssh" if port == 22 else None if expects_client_first else "tcp"
        if first_bytes.startswith(b"SSH-"):
            return "ssh"
        if first_bytes.startswith(_TLS_HANDSHAKE):
            return "https"
        # Audit mode would otherwise relay a connection that a `postgres` rule denies.
        if _POSTGRES_STARTUP.match(first_bytes) and policy.get_rules(Destination("postgres", host, port)):
            return "postgres"
        return "http" if _REQUEST_LINE.match(first_bytes) else "tcp" if first_bytes else None


@lru_cache(maxsize=64)
def _rank_protocols(policy: Policy, host: str, port: int) -> Mapping[Protocol[Any, Any], int]:
    return {
        protocol: max(_rank_destination(policy, Destination(scheme, host, port)) for scheme in protocol.schemes)
        for protocol in PROTOCOLS.values()
    }


def _rank_destination(policy: Policy, destination: Destination) -> int:
    """Return 2 if a rule permits `destination` by exact host, 1 if only by wildcard, and 0 if none does."""
    patterns = [pattern for rule in policy.get_rules(destination) if not rule.denies for pattern in rule.hosts]
    return max((1 if pattern.wildcard else 2 for pattern in patterns if pattern.matches(destination)), default=0)
