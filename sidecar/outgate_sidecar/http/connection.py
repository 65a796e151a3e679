"""The base class of HTTP connections, in both versions and on both legs: a transport with batched writes."""

import asyncio
from typing import cast

from outgate_sidecar.event_loop import get_batch


class HttpConnection(asyncio.Protocol):
    """Small writes are batched, so a head and its body, or the frames of several streams, share one system call."""

    __slots__ = ("_batch", "_loop", "_write_scheduled", "transport")

    def __init__(self) -> None:
        self.transport = cast(asyncio.Transport, None)
        self._loop = asyncio.get_running_loop()
        self._batch = get_batch(self._loop)
        self._write_scheduled = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def take_output(self) -> bytes:
        """Remove and return the buffered output."""
        raise NotImplementedError

    def schedule_write(self) -> None:
        if not self._write_scheduled:
            self._write_scheduled = True
            self._batch.add_step(self.write_output)

    def write_output(self) -> None:
        self._write_scheduled = False
        if (data := self.take_output()) and not self.transport.is_closing():
            self.transport.write(data)

    def abort_transport(self) -> None:
        """aiofastnet keeps reading after an abort from inside `data_received`, unless reading is paused."""
        if not self.transport.is_closing():
            self.transport.pause_reading()
        self.transport.abort()
