"""The baseline for a Python relay: Outgate's event loop and TLS, one added header, and no parsing, policy or records.

It has no flow control. Arguments: PORT IDENTITY UPSTREAM UPSTREAM_PORT NAME CA SECRET.
"""

import asyncio
import socket
import ssl
import sys

import uvloop

from outgate_sidecar.net.tls import attach_protocol


class RelayProtocol(asyncio.Protocol):
    other: RelayProtocol

    def __init__(self, line_end: bytes = b"\r\n") -> None:
        self._line_end = line_end

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        is_head = data.startswith((b"GET /", b"POST /"))
        self.other.transport.write(data.replace(b"\r\n", self._line_end, 1) if is_head else data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.other.transport.close()


async def main(port: str, identity: str, upstream: str, upstream_port: str, name: str, ca: str, secret: str) -> None:
    server_context, client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context(cafile=ca)
    server_context.load_cert_chain(identity)
    listener = socket.create_server(("127.0.0.1", int(port)), backlog=1024)
    listener.setblocking(False)
    while True:
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        downstream_protocol, upstream_protocol = (
            RelayProtocol(f"\r\nAuthorization: Bearer {secret}\r\n".encode()),
            RelayProtocol(),
        )
        downstream_protocol.other, upstream_protocol.other = upstream_protocol, downstream_protocol
        await attach_protocol(
            socket.create_connection((upstream, int(upstream_port))), upstream_protocol, client_context, name
        )
        await attach_protocol(connection, downstream_protocol, server_context)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
