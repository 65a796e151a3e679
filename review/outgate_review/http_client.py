"""The HTTP client for channels and the identity provider, in which one peer's fault affects no other."""

import asyncio
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from outgate.tls import create_client_context

MAX_RESPONSE_BYTES = 2**20
"""Limit: A response from a channel or the identity provider, decompressed. Beyond it, the request fails."""
# aiohttp resolves each host once at a time, and the pool starts threads on demand, so each hung host costs one thread.
_MAX_RESOLVER_THREADS = 1024


class ResponseTooLargeError(aiohttp.ClientError):
    """The response's body exceeds `MAX_RESPONSE_BYTES`."""


class _BoundedResponse(aiohttp.ClientResponse):
    """`text` and `json` call `read`, so the limit also applies to client libraries."""

    async def read(self) -> bytes:
        if self._body is None:
            body = bytearray()
            async for chunk in self.content.iter_any():
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    self.close()
                    raise ResponseTooLargeError(f"the response is over {MAX_RESPONSE_BYTES} bytes")
            self._body = bytes(body)
        return self._body


class _IsolatedResolver(AbstractResolver):
    """Resolves in its own threads. The event loop's pool has so few that a few hung lookups would block all others."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_MAX_RESOLVER_THREADS, "resolver")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        addresses = await asyncio.get_running_loop().run_in_executor(
            self._executor, socket.getaddrinfo, host, port, family, socket.SOCK_STREAM
        )
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host, host=str(address[0]), port=port, family=address_family, proto=proto, flags=flags
            )
            for address_family, _, proto, _, address in addresses
        ]

    async def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


@asynccontextmanager
async def open_http_client(timeout_seconds: float) -> AsyncIterator[aiohttp.ClientSession]:
    """The connection pool has no limit, which hung peers could exhaust. Each channel limits its own concurrency."""
    resolver = _IsolatedResolver()
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=create_client_context(), limit=0, resolver=resolver),
            timeout=aiohttp.ClientTimeout(total=timeout_seconds),
            trust_env=True,
            cookie_jar=aiohttp.DummyCookieJar(),
            response_class=_BoundedResponse,
        ) as http:
            yield http
    finally:
        await resolver.close()
