"""Accepts the agent's connections, determines each one's original destination, and passes it to the dispatcher."""

import asyncio
import logging
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import httptools

from outgate.action import Destination
from outgate.pod import CAPTURE_PROBE_ADDRESS
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate_sidecar.dispatcher import FIRST_BYTES_TIMEOUT_SECONDS, ProtocolDispatcher
from outgate_sidecar.event_loop import log_error, supervise_task
from outgate_sidecar.gate.gate import Gate
from outgate_sidecar.http.requests import parse_destination
from outgate_sidecar.net.loopback import relay_to_loopback
from outgate_sidecar.net.proxy_access import MAX_PEEKED_HEAD_BYTES, has_password, is_own_user, peek_head
from outgate_sidecar.net.sockets import get_original_destination, peek_bytes, read_head
from outgate_sidecar.net.synthetic_addresses import SyntheticAddressMap, remove_address_prefix

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048
"""Limit: The agent's open connections. Beyond it, a new connection is closed."""

_PASSWORD_REQUIRED = (
    b'HTTP/1.1 407 Proxy Authentication Required\r\nProxy-Authenticate: Basic realm="outgate run"\r\n'
    b"Connection: close\r\nContent-Length: 0\r\n\r\n"
)
_PROXY_REQUEST_LINE = re.compile(rb"CONNECT (\S+) |\S+ http://([^/?#\s]+)")


class Listener:
    def __init__(self, gate: Gate, dispatcher: ProtocolDispatcher) -> None:
        self._gate = gate
        self._dispatcher = dispatcher
        self._accept_tasks: list[asyncio.Task[None]] = []
        self.connections: set[asyncio.Task[None]] = set()
        self.capture_verified = asyncio.Event()

    def accept_captured(self, server_socket: socket.socket, address_map: SyntheticAddressMap) -> None:
        """Accept connections that the capture rules redirect to `server_socket`."""

        async def serve(connection: socket.socket) -> None:
            address, port = get_original_destination(connection)
            if (address := remove_address_prefix(address)) == CAPTURE_PROBE_ADDRESS:
                self.capture_verified.set()
            else:
                await self._dispatcher.serve(connection, address_map.get_host(address, self._gate.session.policy), port)

        self._start_accepting(server_socket, serve)

    def accept_proxied(self, server_socket: socket.socket) -> None:
        """Accept connections from clients that use `server_socket` as an explicit HTTP proxy."""
        self._start_accepting(server_socket, self._serve_as_proxy)

    def accept_from_command(
        self, server_socket: socket.socket, password: Secret | None, is_free: Callable[[Destination], bool]
    ) -> None:
        """Like `accept_proxied`, for clients that have `password` or, if it is None, run as this process's user.

        A connection to a destination for which `is_free` returns True is relayed without a decision.
        """

        async def serve(connection: socket.socket) -> None:
            async with asyncio.timeout(FIRST_BYTES_TIMEOUT_SECONDS):
                head = await peek_head(connection)
            if not (has_password(head, password) if password else is_own_user(connection)):
                # Closing with unread data would reset the connection before the client reads the response.
                connection.recv(MAX_PEEKED_HEAD_BYTES)
                await asyncio.get_running_loop().sock_sendall(connection, _PASSWORD_REQUIRED)
            elif (target := _find_proxy_target(head)) and is_free(target):
                await relay_to_loopback(connection, target.host, target.port)
            else:
                # The next cleartext request may be for a free destination, so it needs a connection of its own.
                await self._serve_as_proxy(connection, keep_alive=False)

        self._start_accepting(server_socket, serve)

    def forward_port(self, local_port: int, host: str, port: int) -> int:
        """Treat connections to `local_port` as made to `host` and `port`. Return `local_port`, or a free one for 0."""

        async def serve(connection: socket.socket) -> None:
            if is_own_user(connection):
                await self._dispatcher.serve(connection, host, port)

        server_socket = socket.create_server(("127.0.0.1", local_port), backlog=1024)
        self._start_accepting(server_socket, serve)
        return int(server_socket.getsockname()[1])

    async def close(self) -> None:
        tasks = [*self._accept_tasks, *self.connections]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start_accepting(self, server_socket: socket.socket, serve: Callable[[socket.socket], Awaitable[None]]) -> None:
        async def accept_until_cancelled() -> None:
            with server_socket:
                await supervise_task(lambda: self._accept_connections(server_socket, serve))

        server_socket.setblocking(False)
        self._accept_tasks.append(asyncio.create_task(accept_until_cancelled()))

    async def _accept_connections(
        self, server_socket: socket.socket, serve: Callable[[socket.socket], Awaitable[None]]
    ) -> None:
        """`loop.sock_accept` would register the socket again for each connection, which takes eight system calls."""
        loop, has_failed = asyncio.get_running_loop(), asyncio.Event()
        while True:
            loop.add_reader(server_socket.fileno(), self._accept_connection, server_socket, serve, has_failed)
            try:
                await has_failed.wait()
            finally:
                loop.remove_reader(server_socket.fileno())
            has_failed.clear()
            await asyncio.sleep(0.5)

    def _accept_connection(
        self, server_socket: socket.socket, serve: Callable[[socket.socket], Awaitable[None]], has_failed: asyncio.Event
    ) -> None:
        try:
            connection, _ = server_socket.accept()
        except BlockingIOError:
            return
        except OSError as error:
            log.warning("cannot accept a connection: %s", error.strerror)
            has_failed.set()
            return
        if len(self.connections) >= MAX_CONNECTIONS:
            connection.close()
            self._gate.metrics.count_refused("tcp", ActionRefusedError(Reason.TOO_MANY, ""))
        else:
            connection.setblocking(False)
            task = asyncio.create_task(self._serve_connection(serve, connection))
            self.connections.add(task)
            task.add_done_callback(self.connections.discard)

    async def _serve_connection(
        self, serve: Callable[[socket.socket], Awaitable[None]], connection: socket.socket
    ) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await serve(connection)
        except OSError:
            pass
        except Exception as error:
            log_error("a connection failed", error)
        finally:
            # A closing transport unregisters the socket in the next loop iteration, so close the socket after that.
            asyncio.get_running_loop().call_soon(connection.close)

    async def _serve_as_proxy(self, connection: socket.socket, *, keep_alive: bool = True) -> None:
        async with asyncio.timeout(FIRST_BYTES_TIMEOUT_SECONDS):
            head = await read_head(connection) if await peek_bytes(connection, 3) == b"CON" else None
        if head is None:
            await self._dispatcher.http.serve_target(connection, None, keep_alive=keep_alive)
            return
        send = asyncio.get_running_loop().sock_sendall
        try:
            target = parse_destination("tcp", _ConnectParser(head).authority)
        except ActionRefusedError as refusal:
            self._gate.record_refusal("http", "(unreadable request)", refusal)
            await send(
                connection, b"HTTP/1.1 400 Bad Request\r\nOutgate-Reason: malformed\r\nContent-Length: 0\r\n\r\n"
            )
            return
        await send(connection, b"HTTP/1.1 200 OK\r\n\r\n")
        await self._dispatcher.serve(connection, target.host, target.port)


def _find_proxy_target(head: bytes) -> Destination | None:
    if match := _PROXY_REQUEST_LINE.match(head):
        with suppress(ActionRefusedError):
            return parse_destination("tcp" if match[1] else "http", (match[1] or match[2]).decode("latin-1"))
    return None


class _ConnectParser:
    def __init__(self, head: bytes) -> None:
        self.authority = ""
        with suppress(httptools.HttpParserUpgrade, httptools.HttpParserError):
            httptools.HttpRequestParser(self).feed_data(head)

    def on_url(self, url: bytes) -> None:
        self.authority = url.decode("latin-1")
