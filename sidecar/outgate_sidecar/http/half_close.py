"""Lets an agent that has finished sending still read its response, as `socat` and `nc -N` expect.

A half-close and a close both arrive as FIN. Only a closed socket answers data with a reset, so the response's first
byte is sent early as a probe. A TLS transport closes as soon as it reads FIN or a `close_notify`, so it is paused
while the response is awaited, and the socket is watched in its place.
"""

import asyncio
import socket
from collections.abc import Callable

_RESET_POLL_SECONDS = 0.1
_TLS_ALERT = b"\x15"
# TLS 1.3 hides a record's type. An alert is a header, two bytes, the type and a tag.
_ENCRYPTED_ALERT_HEADER = b"\x17\x03\x03\x00\x13"


def abort_on_reset(transport: asyncio.Transport, abort: Callable[[], None]) -> None:
    if not transport.is_closing():
        if transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            abort()
        else:
            asyncio.get_running_loop().call_later(_RESET_POLL_SECONDS, abort_on_reset, transport, abort)


class TlsInputWatcher:
    """Calls `on_input` once, with whether the next input of a paused transport ends it. Always call `close`."""

    def __init__(self, transport: asyncio.Transport, on_input: Callable[[bool], None]) -> None:
        self._socket: socket.socket = transport.get_extra_info("socket").dup()
        self._loop, self._on_input = asyncio.get_running_loop(), on_input
        self._loop.add_reader(self._socket.fileno(), self._peek_input)

    def _peek_input(self) -> None:
        try:
            header = self._socket.recv(len(_ENCRYPTED_ALERT_HEADER), socket.MSG_PEEK | socket.MSG_DONTWAIT)
            is_end = header in (b"", _ENCRYPTED_ALERT_HEADER) or header.startswith(_TLS_ALERT)
        except OSError:
            is_end = False  # The transport finds the error itself.
        self.close()
        self._on_input(is_end)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
