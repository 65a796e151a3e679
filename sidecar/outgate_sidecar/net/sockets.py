"""Inspects a raw socket without consuming data that belongs to the protocol handler."""

import asyncio
import socket
import struct

MAX_CONNECT_HEAD_BYTES = 16384
"""Limit: Head of a CONNECT request or response. Beyond it, the connection is closed."""

# From linux/netfilter_ipv4.h. IPv6 has the same number.
_SO_ORIGINAL_DST = 80


async def peek_bytes(connection: socket.socket, size: int) -> bytes:
    """Wait for data and return up to `size` bytes without consuming them. Return b"" at EOF."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            return connection.recv(size, socket.MSG_PEEK)
        except BlockingIOError:
            readable = asyncio.Event()
            loop.add_reader(connection.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(connection.fileno())


async def read_head(connection: socket.socket) -> bytes:
    """Read an HTTP head, and consume none of the tunnel data that follows it."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        available = await peek_bytes(connection, MAX_CONNECT_HEAD_BYTES)
        if not available or len(head) > MAX_CONNECT_HEAD_BYTES:
            raise ConnectionError("no complete HTTP head arrived")
        before, end, _ = (head + available).partition(b"\r\n\r\n")
        head += connection.recv(len(before) + len(end) - len(head))
    return head


def get_original_destination(connection: socket.socket) -> tuple[str, int]:
    if connection.family == socket.AF_INET:
        port, address = struct.unpack("!2xH4s8x", connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16))
    else:
        port, address = struct.unpack("!2xH4x16s4x", connection.getsockopt(socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28))
    return socket.inet_ntop(connection.family, address), port
