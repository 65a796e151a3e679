"""Runs review in a cluster, with a TLS port for sidecars, a plain port for an Ingress, and a port for probes."""

import asyncio
import gc
import logging
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from outgate_review import metrics, service
from outgate_review.config import ReviewConfig, TlsConfig, read_secret
from outgate_review.context import ReviewContext, run_periodically
from outgate_review.db import approvals, notifications
from outgate_review.db.database import Database
from outgate_review.db.postgres import PostgresDatabase
from outgate_review.db.sqlite import SqliteDatabase
from outgate_review.errors import RequestError, StartupError
from outgate_review.keys import RootKey
from outgate_review.kubernetes_auth import KubernetesAuthProvider
from outgate_review.web import handle_errors

log = logging.getLogger(__name__)


def tune_gc() -> None:
    """Make garbage collection less frequent.

    With the default thresholds, objects that live only until their commit reach the oldest generation, and repeatedly
    trigger full collections, which traverse every connection.
    """
    gc.freeze()
    gc.set_threshold(20_000, 2, 2)


@asynccontextmanager
async def serve(config: ReviewConfig) -> AsyncIterator[None]:
    if not config.tls:
        raise StartupError("tls: a cluster needs certFile and keyFile; for a local run, pass --state DIR")
    tune_gc()
    certificate = _ReloadingCertificate(config.tls)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        kubernetes = await enter(aclosing(KubernetesAuthProvider(config.kubernetes)))
        keys = RootKey(await _load_root_key(config, kubernetes))
        url_file = config.database.url_file
        database = await enter(
            aclosing(
                PostgresDatabase(lambda: read_secret(url_file))
                if url_file
                else SqliteDatabase(Path(config.database.path))
            )
        )
        context = ReviewContext(config, database, keys, kubernetes)
        await context.open_database()
        review = await enter(service.run_service(context))
        for port, app, tls in (
            (config.listen.https, review.create_app(sidecars=True), certificate.context),
            (config.listen.http, review.create_app(sidecars=False), None),
            (config.listen.metrics, _create_health_app(database), None),
        ):
            if port is not None:
                runner = await enter(service.run_app(app))
                await web.TCPSite(runner, config.listen.host, port, ssl_context=tls, backlog=2048).start()
        stack.callback(asyncio.create_task(run_periodically(certificate.reload)).cancel)
        log.info("serving on port %s, with %s", config.listen.https, type(database).__name__)
        yield


async def _load_root_key(config: ReviewConfig, kubernetes: KubernetesAuthProvider) -> str:
    if config.key_file:
        return read_secret(config.key_file)
    if not config.key_secret:
        raise StartupError("a cluster needs keySecret or keyFile, for the key that encrypts held bodies")
    try:
        return await kubernetes.load_root_key(config.key_secret)
    except RequestError:
        raise StartupError("cannot get the key from keySecret; the line above has the API server's reason") from None


def create_tls_context() -> ssl.SSLContext:
    """Sidecars never resume a TLS session, so no handshake pays for tickets."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    return context


class _ReloadingCertificate:
    """A TLS context that uses a renewed certificate for new handshakes, without affecting open connections."""

    def __init__(self, files: TlsConfig) -> None:
        self._files = Path(files.cert_file), Path(files.key_file)
        self._contents = [file.read_bytes() for file in self._files]
        self.context = self._load()
        self._current = self.context
        self.context.sni_callback = lambda connection, _name, _context: setattr(connection, "context", self._current)

    async def reload(self) -> float:
        try:
            if (contents := [file.read_bytes() for file in self._files]) != self._contents:
                self._contents = contents
                self._current = self._load()
                log.info("serving a new certificate")
        except (OSError, StartupError) as error:
            log.warning("keeping the old certificate: %s", error)
        return 1

    def _load(self) -> ssl.SSLContext:
        context = create_tls_context()
        try:
            context.load_cert_chain(*self._files)
        except ssl.SSLError as error:
            raise StartupError(
                f"tls: {self._files[0]} and {self._files[1]} are not a certificate and its key ({error})"
            ) from None
        return context


def _create_health_app(database: Database) -> web.Application:
    metrics_handler = make_aiohttp_handler()

    async def serve_liveness(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def serve_readiness(request: web.Request) -> web.Response:
        async with database.read() as tx:
            await approvals.get_next_expiry(tx)
        return await serve_liveness(request)

    async def serve_metrics(request: web.Request) -> web.StreamResponse:
        """Serve the metrics. The database's gauges are omitted while it is unavailable."""
        pending, due = {}, {}
        with suppress(RequestError):
            async with database.read() as tx:
                pending, due = await approvals.get_backlog(tx), await notifications.get_backlog(tx)
        for gauge in (metrics.PENDING, metrics.OLDEST_PENDING, metrics.OUTBOX_DUE):
            gauge.clear()
        for namespace, (count, oldest_created) in pending.items():
            metrics.PENDING.labels(namespace).set(count)
            metrics.OLDEST_PENDING.labels(namespace).set(time.time() - oldest_created)
        for channel, count in due.items():
            metrics.OUTBOX_DUE.labels(channel).set(count)
        response: web.StreamResponse = await metrics_handler(request)
        return response

    app = web.Application(middlewares=[handle_errors])
    app.add_routes(
        [web.get("/live", serve_liveness), web.get("/ready", serve_readiness), web.get("/metrics", serve_metrics)]
    )
    return app
