"""Passes a command's connections to its own servers under `outgate run`, as capture leaves loopback free in a pod.

`NO_PROXY` cannot do this: clients disagree on ports in it, and a rule may name another port of localhost.
"""

import asyncio
import re
import socket
from contextlib import suppress

from outgate.policy.hosts import parse_address
from outgate.policy.policy import Policy
from outgate_sidecar.net.sockets import read_head

_CHUNK_BYTES = 65536
_CONNECTION_HEADERS = re.compile(rb"\r\n(?:connection|keep-alive):[^\r]*", re.IGNORECASE)
_PROXY_HEADERS = re.compile(rb"\r\nproxy-(?:authorization|connection):[^\r]*", re.IGNORECASE)
_ORIGIN = re.compile(rb"\A(\S+ )http://[^/?\s]*/?", re.IGNORECASE)


def is_loopback(host: str) -> bool:
    if (address := parse_address(host)) is not None:
        return address.is_loopback or address.is_unspecified
    return f".{host}".endswith(".localhost")


def has_loopback_rule(policy: Policy, port: int) -> bool:
    """Return whether a rule names `port` on loopback. It counts for every spelling of the host, so none avoids it."""
    return any(
        is_loopback(str(pattern.network[-1]) if pattern.network else pattern.host)
        for rules in policy.rules.values()
        for rule in rules
        for pattern in rule.hosts
        if pattern.port in (None, port)
    )


async def relay_to_loopback(client: socket.socket, host: str, port: int) -> None:
    """Serve the proxy request that is unread on `client`: a CONNECT, or one cleartext request."""
    loop = asyncio.get_running_loop()
    head = await read_head(client)
    try:
        server = await asyncio.to_thread(socket.create_connection, (host if parse_address(host) else "localhost", port))
    except OSError as error:
        body = f"Cannot connect to port {port} on loopback: {error.strerror}.\n".encode()
        fields = b"Connection: close\r\nContent-Length: %d" % len(body)
        await loop.sock_sendall(client, b"HTTP/1.1 502 Bad Gateway\r\n%b\r\n\r\n%b" % (fields, body))
        return
    with server:
        server.setblocking(False)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if is_tunnel := head.startswith(b"CONNECT "):
            await loop.sock_sendall(client, b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            await loop.sock_sendall(server, _disable_keep_alive(_ORIGIN.sub(rb"\1/", _PROXY_HEADERS.sub(b"", head))))
        upload = asyncio.create_task(_copy_stream(client, server))
        try:
            while not is_tunnel:
                head = await read_head(server)
                await loop.sock_sendall(client, _disable_keep_alive(head))
                is_tunnel = head[9:10] != b"1" or head[9:12] == b"101"
            await _copy_stream(server, client)
            await upload
        finally:
            upload.cancel()
            await asyncio.wait([upload])


def _disable_keep_alive(head: bytes) -> bytes:
    """A client would send its next request on the same proxy connection, whatever host that request is for."""
    if b"\r\nupgrade:" in head.lower() or re.match(rb"HTTP/1\.. 1", head):
        return head
    return _CONNECTION_HEADERS.sub(b"", head).removesuffix(b"\r\n") + b"Connection: close\r\n\r\n"


async def _copy_stream(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while chunk := await loop.sock_recv(source, _CHUNK_BYTES):
            await loop.sock_sendall(sink, chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
