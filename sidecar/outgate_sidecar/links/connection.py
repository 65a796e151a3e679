"""Maintains one authenticated WebSocket: reconnection with backoff, and silence detection."""

import asyncio
import errno
import logging
import random
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from outgate.pod import ServiceEndpoint
from outgate.tls import create_client_context
from outgate.wire import HEARTBEAT_SECONDS, KEEPALIVE_HEADER, MAX_MESSAGE_BYTES
from outgate_sidecar.links.lease import LinkLease

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 5.0
MAX_BACKOFF_SECONDS = 1.0

SILENCE_TIMEOUT_SECONDS = 2.7
"""Limit: Silence on a link to review or the operator. Beyond it, new actions wait while the sidecar reconnects."""

_SILENCE_CHECKS = 9


class _NoMessageError(OSError):
    """The server sends no messages, though it may send keepalives. A replica that has lost its database does this."""


class LinkConnection:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse[bool]) -> None:
        self._socket = socket
        self._has_keepalives = False
        self._checks_since_frame = self._checks_since_message = 0

    async def send(self, data: bytes) -> None:
        await self._socket.send_bytes(data)

    async def receive_messages(self) -> AsyncIterator[bytes | str]:
        """A Ping is answered only after the caller has handled every earlier message. Review relies on that order."""
        async for frame in self._socket:
            self._checks_since_frame = 0
            if frame.type is aiohttp.WSMsgType.PING:
                await self._socket.pong(frame.data)
            elif frame.type is aiohttp.WSMsgType.PONG:
                self._has_keepalives = True
            elif frame.type in (aiohttp.WSMsgType.BINARY, aiohttp.WSMsgType.TEXT):
                self._checks_since_message = 0
                yield frame.data
            else:
                return

    async def detect_silence(self) -> None:
        """Raise once the server is silent. This counts checks, so a stall of this process counts as only one."""
        interval = SILENCE_TIMEOUT_SECONDS / _SILENCE_CHECKS
        while True:
            await asyncio.sleep(interval)
            self._checks_since_frame += 1
            self._checks_since_message += 1
            if self._has_keepalives and self._checks_since_frame >= _SILENCE_CHECKS:
                raise TimeoutError
            if self._checks_since_message * interval >= 3 * HEARTBEAT_SECONDS:
                raise _NoMessageError(f"no message received for {3 * HEARTBEAT_SECONDS:.0f} s")


type ConnectionHandler = Callable[[LinkConnection], Coroutine[Any, Any, None]]


async def maintain_connection(
    name: str, link: ServiceEndpoint, path: str, lease: LinkLease, *handlers: ConnectionHandler
) -> None:
    """Run `handlers` together on each new connection, until cancelled. When one ends, the connection does."""
    backoff = 0.0
    logged_reason = ""
    async with aiohttp.ClientSession() as client:
        while True:
            try:
                close_code = await _run_connection(await _connect(client, link, path), handlers)
                reason, is_silent = f"the server closed the connection ({close_code})", False
                backoff = min(backoff, MAX_BACKOFF_SECONDS / 4)
            except* (aiohttp.ClientError, OSError, msgspec.MsgspecError) as errors:
                reason, is_silent = _describe_failure(errors.exceptions[0]), _is_silence(errors.exceptions[0])
            if is_silent:
                lease.mark_silent()
            else:
                lease.mark_down()
            if reason != logged_reason:
                log.warning("no link to %s: %s", name, reason)
                logged_reason = reason
            backoff = min(MAX_BACKOFF_SECONDS, backoff * 2 + 0.05)
            await asyncio.sleep(backoff * random.uniform(0.5, 1))


async def _connect(
    client: aiohttp.ClientSession, link: ServiceEndpoint, path: str
) -> aiohttp.ClientWebSocketResponse[bool]:
    async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
        return await client.ws_connect(
            link.url.rstrip("/") + path,
            headers={"Authorization": f"Bearer {Path(link.token_file).read_text().strip()}", KEEPALIVE_HEADER: "1"},
            ssl=create_link_context(link),
            max_msg_size=MAX_MESSAGE_BYTES,
            autoping=False,
        )


async def _run_connection(
    socket: aiohttp.ClientWebSocketResponse[bool], handlers: tuple[ConnectionHandler, ...]
) -> int | None:
    """Return the close code."""
    connection = LinkConnection(socket)
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(handler(connection)) for handler in (*handlers, LinkConnection.detect_silence)]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
    finally:
        with suppress(TimeoutError):
            async with asyncio.timeout(0.1):
                await socket.close()
    return socket.close_code


def _is_silence(error: BaseException) -> bool:
    """Whether `error` leaves it unknown if the server is up."""
    is_unroutable = isinstance(error, OSError) and error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
    return is_unroutable or isinstance(error, TimeoutError | aiohttp.ClientConnectorDNSError)


def _describe_failure(error: BaseException) -> str:
    if isinstance(error, aiohttp.WSServerHandshakeError):
        return f"the handshake got status {error.status}"
    return str(error) or "timed out"


def create_link_context(link: ServiceEndpoint) -> ssl.SSLContext | bool:
    if not link.url.startswith(("https:", "wss:")):
        return True
    ca = Path(link.ca_file).read_text() if link.ca_file and Path(link.ca_file).exists() else link.ca
    return create_client_context(ca_pem=ca)
