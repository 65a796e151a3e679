"""The entry point of an operator replica: the admission server under kopf, the feed, and their background tasks."""

import asyncio
import logging
import math
import os
import signal
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import aiohttp
import kopf
import msgspec
from aiohttp import web

from outgate.model.base import parse_duration
from outgate_operator import metrics
from outgate_operator.admission import AdmissionWebhooks
from outgate_operator.api import InClusterClient
from outgate_operator.binding_owner import maintain_binding_owner
from outgate_operator.certificate_rotation import CertificateRotator
from outgate_operator.config import OperatorConfig
from outgate_operator.confinement import ConfinementMonitor
from outgate_operator.feed import FeedServer
from outgate_operator.http_server import create_health_application, serve_application
from outgate_operator.policy_cache import PolicyCache
from outgate_operator.status import reconcile_policies
from outgate_operator.watcher import watch_resources

# An AdmissionReview contains `object` and `oldObject`, each up to 3 MiB.
MAX_REVIEW_BYTES = 7 * 2**20
"""Limit: An AdmissionReview. A larger one gets 413, and the API server refuses the object."""


class _Resource(msgspec.Struct):
    group: str
    version: str
    resource: str


class _AdmissionRequest(msgspec.Struct, rename="camel"):
    resource: _Resource
    user_info: dict[str, Any]
    object: dict[str, Any]
    old_object: dict[str, Any] | None = None


class _AdmissionReview(msgspec.Struct):
    """The fields that kopf reads without checking them. Any error after this check is the operator's own."""

    request: _AdmissionRequest


def create_admission_application(dispatch: kopf.WebhookFn, hooks: Collection[str]) -> web.Application:
    """Create the webhook application. A path that is not in `hooks` gets 404, where kopf's server would admit."""

    async def handle_review(request: web.Request) -> web.Response:
        if (hook := request.match_info["hook"]) not in hooks:
            raise web.HTTPNotFound(text="no such webhook; the chart and the image differ in version")
        with metrics.ADMISSION_SECONDS.labels(hook).time():
            try:
                review = msgspec.json.decode(await request.read())
                msgspec.convert(review, _AdmissionReview)
            except (ValueError, RecursionError) as error:
                raise web.HTTPBadRequest(text=f"this is not an AdmissionReview: {error}") from None
            response = await dispatch(review, webhook=hook)
        metrics.ADMISSIONS.labels(hook, "admitted" if response["response"]["allowed"] else "refused").inc()
        return web.Response(body=msgspec.json.encode(response), content_type="application/json")

    application = web.Application(client_max_size=MAX_REVIEW_BYTES)
    application.router.add_post("/{hook}", handle_review)
    return application


class OperatorReplica:
    def __init__(self, config: OperatorConfig, account_dir: Path) -> None:
        self._config = config
        self._resync_seconds = max(1, math.ceil(parse_duration(config.resync)))
        # A separate connection pool prevents the watches from queueing behind a burst of TokenReviews.
        self._api, self._watch_api = InClusterClient(account_dir), InClusterClient(account_dir)
        self._cache = PolicyCache(ttl_seconds=3 * self._resync_seconds)
        self._rotator = CertificateRotator(self._api, config, self._resync_seconds, self._cache.notify_all)
        self._registry = kopf.OperatorRegistry()
        self._hooks = AdmissionWebhooks(self._api, self._cache, self._rotator, config.install).register(self._registry)
        self._is_admitting = False

    async def run(self) -> None:
        """Run until SIGTERM or SIGINT. An exception in any task ends the process, and the kubelet restarts it."""
        stop = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        health = create_health_application(lambda: self._is_admitting and self._cache.is_fresh, metrics.REGISTRY)
        try:
            async with (
                serve_application(health, self._config.listen, self._config.ports.metrics),
                asyncio.TaskGroup() as group,
            ):
                tasks = [
                    group.create_task(watch_resources(self._watch_api, self._cache, self._resync_seconds)),
                    group.create_task(reconcile_policies(self._api, self._cache)),
                    group.create_task(self._rotator.run()),
                    group.create_task(ConfinementMonitor(self._api, self._cache, self._resync_seconds).run()),
                    group.create_task(maintain_binding_owner(self._api, self._resync_seconds)),
                ]
                # kopf discovers API resources only at startup, so wait until the CRDs are served.
                while not (stop.is_set() or (self._cache.is_fresh and self._rotator.is_ready)):
                    await asyncio.sleep(0.05)
                if not stop.is_set():
                    async with self._listen_for_sidecars():
                        await self._run_kopf()
                for task in tasks:
                    task.cancel()
        finally:
            await self._api.close()
            await self._watch_api.close()

    def _listen_for_sidecars(self) -> AbstractAsyncContextManager[None]:
        config, rotation = self._config, self._rotator
        feed = FeedServer(
            self._api, self._cache, parse_duration(config.lease), lambda: rotation.ca_bundle, config.proxy_login_dir
        )
        return serve_application(feed.create_application(), config.listen, config.ports.feed, rotation.tls_context)

    async def _run_kopf(self) -> None:
        @kopf.on.login(registry=self._registry)
        async def login(**_: Any) -> kopf.AiohttpSession:
            # kopf's own session would verify the cluster's CA in strict mode.
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=self._api.tls_context),
                headers={"Authorization": f"Bearer {self._api.read_token()}"},
            )
            return kopf.AiohttpSession(server=self._api.url, aiohttp_session=session)

        settings = kopf.OperatorSettings()
        settings.scanning.disabled = True
        settings.posting.enabled = False
        settings.admission.server = self._serve_admission
        # Without POD_ID kopf looks up the user name, which fails for a uid that has no passwd entry.
        os.environ.setdefault("POD_ID", "outgate-operator")
        await kopf.operator(registry=self._registry, settings=settings, standalone=True, clusterwide=True)

    async def _serve_admission(self, fn: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        """Serve the webhooks. kopf's server would restart its listener for each new certificate, and this does not."""
        application = create_admission_application(fn, self._hooks)
        async with serve_application(
            application, self._config.listen, self._config.ports.admission, self._rotator.tls_context
        ):
            self._is_admitting = True
            yield {}
            await asyncio.Event().wait()


async def run_operator(config: OperatorConfig, account_dir: Path) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    await OperatorReplica(config, account_dir).run()
