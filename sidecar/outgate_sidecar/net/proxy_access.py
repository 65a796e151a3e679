"""Who may use the loopback ports of `outgate run`, which every user of the machine can connect to.

The port in `HTTPS_PROXY` requires the run's password. Java sends no proxy password unless the program itself provides
one, ssh's would be visible in `ps`, and a forwarded port has no place for one. Their ports accept only sockets of the
run's own user, who can read the password from the command's environment anyway.
"""

import asyncio
import base64
import hmac
import os
import re
import socket
import sys
from pathlib import Path

from outgate.secret import Secret
from outgate_sidecar.net.sockets import peek_bytes

PROXY_USER = "outgate"
MAX_PEEKED_HEAD_BYTES = 65536
"""Limit: The part of a request's head in which `outgate run` looks for its password. Beyond it, the answer is 407."""

_AUTHORIZATION = re.compile(rb"\r\nproxy-authorization:[ \t]*basic +([^\s]+)", re.IGNORECASE)
_IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"


async def peek_head(connection: socket.socket) -> bytes:
    """Return the head of the first HTTP request, or its start if it is too long, without consuming it."""
    delay_seconds = 0.001
    while True:
        data = await peek_bytes(connection, MAX_PEEKED_HEAD_BYTES)
        head, end, _ = data.partition(b"\r\n\r\n")
        if end or len(data) in (0, MAX_PEEKED_HEAD_BYTES):
            return head + end
        await asyncio.sleep(delay_seconds := min(2 * delay_seconds, 0.5))


def has_password(head: bytes, password: Secret) -> bool:
    expected = base64.b64encode(b"%b:%b" % (PROXY_USER.encode(), password.reveal()))
    return (match := _AUTHORIZATION.search(head)) is not None and hmac.compare_digest(match[1], expected)


def is_own_user(connection: socket.socket) -> bool:
    """Return whether the other end of a connection on IPv4 loopback is an open socket of this process's user."""
    endpoints = connection.getpeername(), connection.getsockname()
    # Java's sockets are IPv6 ones. A table is not read atomically and can omit a row, so each is read twice.
    for table, prefix in (("tcp", b""), ("tcp6", _IPV4_MAPPED_PREFIX)) * 2:
        key = " ".join(_format_endpoint(prefix + socket.inet_aton(host), port) for host, port in endpoints)
        path = Path("/proc/net", table)
        for row in path.read_text().splitlines() if path.exists() else ():
            # A socket that its process has closed has inode 0, and is listed with uid 0.
            if key in row and (fields := row.split())[9] != "0":
                return int(fields[7]) == os.geteuid()
    return False


def _format_endpoint(address: bytes, port: int) -> str:
    words = (int.from_bytes(address[index : index + 4], sys.byteorder) for index in range(0, len(address), 4))
    return f"{''.join(f'{word:08X}' for word in words)}:{port:04X}"
