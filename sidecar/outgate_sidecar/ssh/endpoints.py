"""Adapters from asyncssh's channel callbacks to awaitable reads and writes, with bounded buffers."""

import asyncio
from collections import deque
from typing import Any

import asyncssh

from outgate_sidecar.event_loop import AsyncCondition

STDERR = asyncssh.EXTENDED_DATA_STDERR
MAX_QUEUED_BYTES = 256 * 1024
MAX_UNSENT_BYTES = 4 * 2**20

# The terminal type, size and modes.
TerminalSettings = tuple[str, tuple[int, int, int, int], dict[int, int]]


class ChannelEndpoint:
    channel: Any = None

    def __init__(self) -> None:
        self.changed = AsyncCondition()
        self.at_eof = False
        self.closed = False
        self._chunks: deque[tuple[int | None, bytearray]] = deque()
        self._queued_bytes = 0
        self._writable = True
        self._resuming = False
        self._connection: Any = None

    def connection_made(self, chan: Any) -> None:
        self.channel = chan
        self._connection = chan.get_connection()
        chan.set_write_buffer_limits(MAX_QUEUED_BYTES)
        self.changed.notify_all()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if not self._chunks or self._chunks[-1][0] != datatype:
            self._chunks.append((datatype, bytearray()))
        self._chunks[-1][1].extend(data)
        self._queued_bytes += len(data)
        if self._queued_bytes >= MAX_QUEUED_BYTES and not self._resuming:
            self.channel.pause_reading()
        self.changed.notify_all()

    def eof_received(self) -> bool:
        self.at_eof = True
        self.changed.notify_all()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.at_eof = self.closed = True
        self.changed.notify_all()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self.changed.notify_all()

    @property
    def has_data(self) -> bool:
        return bool(self._chunks)

    async def wait_readable(self, timeout_seconds: float | None = None) -> bool:
        """Wait for data or EOF. Return False if `timeout_seconds` elapses first."""
        return await self.changed.wait_until(lambda: self._chunks or self.at_eof, timeout_seconds)

    async def read(self) -> tuple[bytes, int | None]:
        """Return the next chunk and its stream (None or `STDERR`). The chunk is empty at EOF."""
        await self.wait_readable()
        if not self._chunks:
            return b"", None
        stream, data = self._chunks.popleft()
        self._queued_bytes -= len(data)
        if self._queued_bytes < MAX_QUEUED_BYTES:
            self._resume_reading()
        return bytes(data), stream

    def _resume_reading(self) -> None:
        """Drain asyncssh's receive buffer completely. It reopens the full window, so any remainder would accumulate."""
        self._resuming = True
        try:
            self.channel.resume_reading()
        finally:
            self._resuming = False
        if self._queued_bytes >= MAX_QUEUED_BYTES:
            self.channel.pause_reading()

    def write(self, data: bytes, stream: int | None = None) -> None:
        """Write `data` without waiting. Discard it if the channel is closing."""
        if not self.channel.is_closing():
            self.channel.write(data, stream)

    async def send(self, data: bytes, stream: int | None = None) -> None:
        self.write(data, stream)
        # asyncssh reports a close only after all earlier data has been read, so also poll `is_closing`.
        while not await self.changed.wait_until(lambda: self._writable or self.channel.is_closing(), 1):
            pass
        # A peer may grant a large window and not read. asyncssh then buffers without calling `pause_writing`.
        while self._connection._deferred_bytes > MAX_UNSENT_BYTES and not self.closed:
            await asyncio.sleep(0.01)


class UpstreamEndpoint(ChannelEndpoint, asyncssh.SSHClientSession[bytes], asyncssh.SSHTCPSession[bytes]):
    # Set when closing the channel would give the command an EOF that the agent did not send.
    keep_open = False

    async def wait_closed(self) -> None:
        await self.changed.wait_until(lambda: self.closed)


class ForwardEndpoint(ChannelEndpoint, asyncssh.SSHTCPSession[bytes]):
    pass


class SessionEndpoint(ChannelEndpoint, asyncssh.SSHServerSession[bytes]):
    """The agent-side endpoint of a session. Requests are accepted here, and evaluated together when it starts."""

    def __init__(self) -> None:
        super().__init__()
        self.started = False
        self.terminal: TerminalSettings | None = None
        self.upstream: UpstreamEndpoint | None = None

    def connection_made(self, chan: Any) -> None:
        super().connection_made(chan)
        chan._process_eow_at_openssh_dot_com_request = self._relay_end_of_write

    def _relay_end_of_write(self, packet: object) -> bool:
        """The client's stdout has closed, as in `ssh host CMD | head`. The server then closes the command's."""
        if self.upstream and not self.upstream.closed:
            self.upstream.channel._send_request(b"eow@openssh.com")
        return True

    def pty_requested(self, term_type: str, term_size: tuple[int, int, int, int], term_modes: Any) -> bool:
        if not self.started:
            self.terminal = term_type, term_size, dict(term_modes)
        return not self.started

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return True

    def session_started(self) -> None:
        self.started = True
        self.changed.notify_all()

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        if self.terminal:
            self.terminal = self.terminal[0], (width, height, pixwidth, pixheight), self.terminal[2]
            if self.upstream and not self.upstream.closed:
                self.upstream.channel.change_terminal_size(*self.terminal[1])

    def signal_received(self, signal: str) -> None:
        if self.upstream and not self.upstream.closed and signal in _SIGNALS:
            self.upstream.channel.send_signal(signal)


# RFC 4254, section 6.10.
_SIGNALS = ("ABRT", "ALRM", "FPE", "HUP", "ILL", "INT", "KILL", "PIPE", "QUIT", "SEGV", "TERM", "USR1", "USR2")
