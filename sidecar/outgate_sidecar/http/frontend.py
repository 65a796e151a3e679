"""Terminates the agent's TLS, and attaches the HTTP/1.1 or HTTP/2 protocol to the connection."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from outgate.action import Destination
from outgate.policy.hosts import normalize_host
from outgate_sidecar.frontend import Frontend
from outgate_sidecar.http.exchange import HttpServices
from outgate_sidecar.http.h1_agent import Http1Agent
from outgate_sidecar.http.requests import ConnectionTarget
from outgate_sidecar.net.ca import CertificateAuthority
from outgate_sidecar.net.sockets import peek_bytes
from outgate_sidecar.net.tls import ProtocolSelector, SniReader, attach_protocol, diagnose_handshake_error


class HttpFrontend(Frontend):
    def __init__(self, services: HttpServices, ca: CertificateAuthority) -> None:
        self._services = services
        self.ca = ca
        self._sni_reader = SniReader()

    async def serve(self, connection: socket.socket, destination: Destination) -> None:
        scheme, host, port = destination
        if scheme == "http":
            await self.serve_target(connection, ConnectionTarget(scheme, None, port))
            return
        server_name = await self._sni_reader.read_server_name(connection)
        with suppress(ValueError):
            host = normalize_host(server_name or host)
        await self.serve_target(connection, ConnectionTarget("https", host, port), host)

    async def serve_target(
        self,
        connection: socket.socket,
        target: ConnectionTarget | None,
        tls_name: str | None = None,
        *,
        keep_alive: bool = True,
    ) -> None:
        """Serve `connection` until it closes. `target` is None if the agent uses the sidecar as an explicit proxy."""
        closed = asyncio.Event()
        cleartext_http2 = target is not None and tls_name is None and await peek_bytes(connection, 4) == b"PRI "
        selector = ProtocolSelector(
            lambda http2: self._create_protocol(target, http2 or cleartext_http2, closed.set, keep_alive)
        )
        try:
            await attach_protocol(connection, selector, self.ca.get_server_context(tls_name) if tls_name else None)
        except (ssl.SSLError, ConnectionError) as error:
            if target is not None and tls_name:
                description = f"TLS {Destination('https', tls_name, target.port)}"
                self._services.gate.record_refusal("http", description, diagnose_handshake_error(error))
            raise
        try:
            await closed.wait()
        finally:
            selector.abort()

    def _create_protocol(
        self, target: ConnectionTarget | None, http2: bool, on_closed: Callable[[], None], keep_alive: bool
    ) -> asyncio.Protocol:
        if http2 and target is not None:
            from outgate_sidecar.http.h2_agent import Http2Agent

            return Http2Agent(self._services, target, on_closed)
        return Http1Agent(self._services, target, on_closed, keep_alive)
