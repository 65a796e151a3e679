"""TLS for agent and upstream connections: transports, ALPN, client contexts and SNI."""

import asyncio
import logging
import os
import socket
import ssl
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, BinaryIO, cast

import aiofastnet

from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate.tls import create_client_context
from outgate_sidecar.net.sockets import peek_bytes

log = logging.getLogger(__name__)

HANDSHAKE_TIMEOUT_SECONDS = 15.0
"""Limit: Wait for a TLS ClientHello, and again for the rest of the handshake. Beyond it, the connection is closed."""
_MAX_HELLO_BYTES = 32768
"""Limit: A TLS ClientHello. Beyond it, SNI is ignored and the host that the agent connected to is used."""
# Each connection has two of these, so the library's default of 256 KiB would cost 1,000 streams a gigabyte.
_BIO_BUFFER_BYTES = 4 * (16384 + 64)


class ProtocolSelector(asyncio.Protocol):
    """Replaces itself after the handshake with `select_protocol(is_http2)`, where `is_http2` comes from ALPN."""

    def __init__(self, select_protocol: Callable[[bool], asyncio.Protocol]) -> None:
        self._select_protocol = select_protocol
        self.selected_protocol: asyncio.Protocol | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        tls = transport.get_extra_info("ssl_object")
        self._transport = cast(asyncio.Transport, transport)
        self.selected_protocol = self._select_protocol(tls is not None and tls.selected_alpn_protocol() == "h2")
        transport.set_protocol(self.selected_protocol)
        self.selected_protocol.connection_made(transport)

    def abort(self) -> None:
        self._transport.abort()


async def attach_protocol(
    connection: socket.socket,
    protocol: asyncio.Protocol,
    context: ssl.SSLContext | None,
    server_hostname: str | None = None,
) -> None:
    """Run `protocol` on a connected socket: as a TLS client if `server_hostname` is set, otherwise as a server."""
    loop = asyncio.get_running_loop()
    options: dict[str, Any] = {}
    if context is not None:
        options = {
            "ssl": context,
            "ssl_incoming_bio_size": _BIO_BUFFER_BYTES,
            "ssl_outgoing_bio_size": _BIO_BUFFER_BYTES,
        }
    async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
        if server_hostname is not None and context is not None:
            await aiofastnet.create_connection(
                loop, lambda: protocol, sock=connection, server_hostname=server_hostname, **options
            )
        else:
            await aiofastnet.connect_accepted_socket(loop, lambda: protocol, connection, **options)


def diagnose_handshake_error(error: OSError) -> ActionRefusedError:
    """Return the refusal to record for a handshake that the agent's client ended, which it often reports to nobody."""
    cause = str(getattr(error, "reason", None) or "it closed the connection").lower().replace("_", " ")
    detail = (
        f"The client ended the TLS handshake ({cause}), most likely because it has a CA list of its own. Give it "
        "the file in $SSL_CERT_FILE. If it pins its server's certificate, permit the host with a tcp rule. "
        'For Playwright, launch with channel "chromium", since its headless shell cannot be given a CA file.'
    )
    _warn_once(detail)
    return ActionRefusedError(Reason.HANDSHAKE_REFUSED, detail)


@cache
def _warn_once(message: str) -> None:
    """The decision log has each refusal without its detail. Messages vary only by OpenSSL's fixed set of reasons."""
    log.warning("%s", message)


def load_certificate_chain(context: ssl.SSLContext, pem: bytes) -> None:
    """The ssl module reads keys only from files. Pipes keep this one off the disk."""
    with _open_pipe(pem) as certificates, _open_pipe(pem) as key:
        context.load_cert_chain(f"/dev/fd/{certificates.fileno()}", f"/dev/fd/{key.fileno()}")


def _open_pipe(data: bytes) -> BinaryIO:
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    os.write(write_descriptor, data)
    os.close(write_descriptor)
    return os.fdopen(read_descriptor, "rb")


class UpstreamTlsContexts:
    def __init__(self) -> None:
        self._get_cached_context = lru_cache(maxsize=64)(self._create_context)

    def get_context(
        self, ca: str | None, certificate: Secret | None, http2: bool, additional_cas: str
    ) -> ssl.SSLContext:
        """Without `ca`, the public CAs and `additional_cas` are trusted."""
        return self._get_cached_context(ca, certificate, http2, additional_cas)

    def _create_context(
        self, ca: str | None, certificate: Secret | None, http2: bool, additional_cas: str
    ) -> ssl.SSLContext:
        try:
            context = create_client_context(ca_pem=ca, additional_pem=additional_cas)
            if certificate is not None:
                load_certificate_chain(context, certificate.reveal())
        except ssl.SSLError:
            raise ActionRefusedError(
                Reason.UPSTREAM_FAILED, "An upstreamCA or the client certificate cannot be used."
            ) from None
        context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
        return context


class SniReader:
    """Parses a copy of the ClientHello with OpenSSL, because aiofastnet cannot switch certificates mid-handshake."""

    def __init__(self) -> None:
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.sni_callback = self._save_server_name
        self._name: str | None = None

    def _save_server_name(self, connection: object, name: str | None, context: object) -> int:
        self._name = name
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED

    async def read_server_name(self, connection: socket.socket) -> str | None:
        """Return the SNI name, or None if there is none. The ClientHello is not consumed."""
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
            return await self._parse_client_hello(connection)

    async def _parse_client_hello(self, connection: socket.socket) -> str | None:
        delay = 0.001
        while 0 < len(hello := await peek_bytes(connection, _MAX_HELLO_BYTES)) < _MAX_HELLO_BYTES:
            incoming = ssl.MemoryBIO()
            incoming.write(hello)
            self._name = None
            try:
                self._context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
            except ssl.SSLWantReadError:
                await asyncio.sleep(delay := min(2 * delay, 0.5))
            except ssl.SSLError:
                return self._name
        return None
