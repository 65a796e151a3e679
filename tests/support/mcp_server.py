"""Serves an application of the official MCP SDK on loopback."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn

from tests.support.prerequisites import wait_until


@asynccontextmanager
async def serve_mcp_application(application: Any, host: str) -> AsyncIterator[str]:
    """Yield the server's URL under `host`, without a path."""
    server = uvicorn.Server(uvicorn.Config(application, log_config=None, timeout_graceful_shutdown=2))
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        task = asyncio.create_task(server._serve([server_socket]))
        await wait_until(lambda: server.started)
        try:
            yield f"http://{host}:{server_socket.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task
