"""Assembles review's HTTP routes and background jobs."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp
from aiohttp import web

from outgate.model.base import parse_duration
from outgate.wire import review as wire
from outgate_review import metrics
from outgate_review.api import routes
from outgate_review.audit import retention, search_index
from outgate_review.authorization import create_not_found_error, record_refusal
from outgate_review.channels import create_channel
from outgate_review.channels.channel import CALLBACK_PATH
from outgate_review.channels.outbox import SEND_TIMEOUT_SECONDS, Outbox
from outgate_review.context import ReviewContext, run_periodically
from outgate_review.db import approvals, history, store_writes, tasks
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.http_client import open_http_client
from outgate_review.schemas import HistoryEntry
from outgate_review.sidecars.link_handler import LinkHandler
from outgate_review.web import MAX_REQUEST_BYTES, add_security_headers, create_json_response, handle_errors

MAX_RECORDED_FORGERIES_PER_MINUTE = 60
"""Limit: Forged decisions that each replica writes to the history in a minute. Further ones are only counted."""
# Large, because a ticket contains all of a user's groups.
_MAX_HEADER_BYTES = 2**16
"""Limit: A header of a request to review. Beyond it, review answers `400`."""


class ReviewService:
    def __init__(self, context: ReviewContext, http: aiohttp.ClientSession) -> None:
        self._context = context
        self._http = http
        self._link_handler = LinkHandler(context)
        self._channels = {channel.name: create_channel(context, channel, http) for channel in context.config.channels}
        self._forgeries = (0, 0)

    def create_app(self, *, sidecars: bool) -> web.Application:
        app = create_api_app(self._context)
        app.router.add_post(CALLBACK_PATH, self._handle_channel_request)
        app.router.add_get("/v1/openapi.json", _serve_openapi)
        if sidecars:
            app.router.add_get(wire.PATH, self._link_handler.serve)
            app.on_shutdown.append(self._link_handler.close)
        if self._context.config.oidc:
            from outgate_review.page.routes import PageRouter

            PageRouter(self._context, self._http).add_routes(app)
        return app

    def create_background_jobs(self) -> list[Coroutine[Any, Any, None]]:
        outboxes = [Outbox(self._context, name, channel).run() for name, channel in self._channels.items()]
        links = [
            self._link_handler.status_publisher.run(),
            self._link_handler.ingester.run(),
            self._link_handler.submitter.run(),
            self._link_handler.registrar.run(),
            run_periodically(self._link_handler.draft_dispatcher.dispatch_drafts),
            run_periodically(self._link_handler.quota.measure_usage),
        ]
        links += [
            self._link_handler.shared_state.run(),
            run_periodically(self._link_handler.shared_state.jobs.poll_pods),
        ]
        audit = [
            run_periodically(partial(step, self._context))
            for step in (search_index.update_index, retention.apply_retention)
        ]
        return [
            *map(
                run_periodically, (self._context.database.watch_changes, self._expire_approvals, self._delete_expired)
            ),
            *links,
            *audit,
            *outboxes,
        ]

    async def _handle_channel_request(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in self._channels:
            raise create_not_found_error("channel", name)
        try:
            return await self._channels[name].receive(request)
        except RequestError as error:
            if error.reason is ErrorReason.FORGED:
                await self._record_forgery(name, request)
            raise

    async def _record_forgery(self, channel: str, request: web.Request) -> None:
        minute = int(time.monotonic() // 60)
        self._forgeries = minute, (self._forgeries[1] if self._forgeries[0] == minute else 0) + 1
        if self._forgeries[1] > MAX_RECORDED_FORGERIES_PER_MINUTE:
            metrics.REFUSED.labels(ErrorReason.FORGED).inc()
            return
        entry = HistoryEntry(
            time=time.time(), by=f"someone at {request.remote}", via=f"channel {channel}", did="answer"
        )
        await record_refusal(self._context, entry, ErrorReason.FORGED)

    async def _expire_approvals(self) -> float:
        async with self._context.database.read() as tx:
            remaining_seconds = (await approvals.get_next_expiry(tx) or float("inf")) - time.time()
        if remaining_seconds > 0:
            return min(remaining_seconds, 1)
        async with self._context.database.write() as tx:
            await approvals.expire_approvals(tx)
        return 0.02

    async def _delete_expired(self) -> float:
        async with self._context.database.write() as tx:
            await history.delete_expired(tx)
            deleted_count = await approvals.delete_expired_bodies(tx) + await tasks.delete_expired(tx)
            deleted_count += await store_writes.delete_expired_texts(tx)
        return 0.02 if deleted_count else min(60, max(1, parse_duration(self._context.config.body_retention)))


def create_api_app(context: ReviewContext) -> web.Application:
    """Return an application with only the API's routes."""
    app = web.Application(middlewares=[handle_errors], client_max_size=MAX_REQUEST_BYTES)
    app.on_response_prepare.append(add_security_headers)
    app.add_routes(routes.create_routes(context))
    return app


@asynccontextmanager
async def run_service(context: ReviewContext) -> AsyncIterator[ReviewService]:
    async with open_http_client(SEND_TIMEOUT_SECONDS) as http:
        service = ReviewService(context, http)
        tasks = [asyncio.create_task(job) for job in service.create_background_jobs()]
        try:
            yield service
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=5)


@asynccontextmanager
async def run_app(app: web.Application) -> AsyncIterator[web.AppRunner]:
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=2, max_field_size=_MAX_HEADER_BYTES, max_line_size=_MAX_HEADER_BYTES
    )
    await runner.setup()
    try:
        yield runner
    finally:
        await runner.cleanup()


async def _serve_openapi(_: web.Request) -> web.Response:
    from outgate_review.api.openapi import build_openapi_document

    return create_json_response(build_openapi_document())
