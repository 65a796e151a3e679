"""The health endpoints and the HTTP listener that the operator and the node agent share."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler


def create_health_application(is_ready: Callable[[], bool], registry: CollectorRegistry) -> web.Application:
    def create_probe_handler(predicate: Callable[[], bool]) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle_probe(_: web.Request) -> web.Response:
            return web.Response(status=200 if predicate() else 503)

        return handle_probe

    application = web.Application()
    application.router.add_get("/live", create_probe_handler(lambda: True))
    application.router.add_get("/ready", create_probe_handler(is_ready))
    application.router.add_get("/metrics", make_aiohttp_handler(registry))
    return application


@asynccontextmanager
async def serve_application(
    application: web.Application, address: str | None, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        await web.TCPSite(runner, address, port, ssl_context=tls, backlog=4096).start()
        yield
    finally:
        await runner.cleanup()
