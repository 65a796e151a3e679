"""Upstream servers for tests of the sidecar."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from aiohttp import web
from multidict import CIMultiDictProxy

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass
class RecordedRequest:
    method: str
    target: str
    headers: CIMultiDictProxy[str]
    body: bytes
    peer_port: int


class UpstreamServer:
    """Responds "ok", and appends each request to `requests`. A handler in `routes` gets the body unread."""

    port: int

    def __init__(self, context: ssl.SSLContext | None = None, address: str = "127.0.0.1") -> None:
        self.requests: list[RecordedRequest] = []
        self.routes: dict[str, Handler] = {}
        self._context = context
        self._address = address

    async def _handle_request(self, request: web.Request) -> web.StreamResponse:
        handler = self.routes.get(request.path)
        body = b"" if handler else await request.content.read()
        port = request.transport.get_extra_info("peername")[1]
        self.requests.append(RecordedRequest(request.method, request.raw_path, request.headers, body, port))
        try:
            return await handler(request) if handler else web.Response(text="ok")
        except ConnectionResetError:
            # A handler is cancelled when its peer disconnects, but may attempt one more write first.
            raise asyncio.CancelledError from None

    async def __aenter__(self) -> UpstreamServer:
        application = web.Application(client_max_size=2**30)
        application.router.add_route("*", "/{tail:(?s:.*)}", self._handle_request)
        self._runner = web.AppRunner(application, shutdown_timeout=0.05, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._address, 0, ssl_context=self._context).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()


@asynccontextmanager
async def serve_script(
    script: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]],
    context: ssl.SSLContext | None = None,
) -> AsyncIterator[int]:
    """Run `script` on the raw streams of each connection. Yield the server's port."""
    tasks = set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.add(asyncio.current_task())
        with suppress(OSError, EOFError, asyncio.CancelledError):
            await script(reader, writer)
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in tasks:
            task.cancel()


async def wait_forever(*_: object) -> None:
    """A script, or a handler, that never responds."""
    await asyncio.Event().wait()


async def read_until_closed(reader: asyncio.StreamReader, timeout_seconds: float = 20) -> bytes:
    """Return the bytes received before the peer closes the connection or resets it."""
    data = b""
    async with asyncio.timeout(timeout_seconds):
        with suppress(ConnectionResetError):
            while chunk := await reader.read(2**20):
                data += chunk
    return data
