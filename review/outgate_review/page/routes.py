"""The page's routes, its login check and its error pages. No GET request changes state."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import parse_qsl

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from outgate_review.api.operations import UserOperations
from outgate_review.authorization import Caller, record_refusals
from outgate_review.context import ReviewContext
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.page import cards, locks, records, sessions, stores
from outgate_review.page.login import CALLBACK_PATH, LoginHandler, create_redirect, get_referring_path
from outgate_review.page.rendering import REFRESH_HEADER, PageRequest, render_template

type View = Callable[[PageRequest], Awaitable[web.Response]]

_ERROR_HEADING = "That did not work"
_UNKNOWN_PATH_DETAIL = "there is no page at this address"


class PageRouter:
    def __init__(self, context: ReviewContext, http: aiohttp.ClientSession) -> None:
        self._context = context
        self._login = LoginHandler(context, http)

    def add_routes(self, app: web.Application) -> None:
        views: dict[str, View] = {
            "GET /": cards.show_queue,
            "GET /approvals/{id}": cards.show_card,
            "POST /approvals/{id}": cards.cast_vote,
            "POST /approvals/{id}/deny-cards": cards.deny_cards,
            "GET /approvals/{id}/body": cards.show_body,
            "GET /history": cards.show_history,
            "GET /activity": cards.show_activity,
            "GET /sessions": sessions.show_sessions,
            "GET /sessions/{id}": sessions.show_session,
            "GET /sessions/{id}/timeline": records.show_timeline,
            "GET /records": records.show_search,
            "POST /sessions/{id}/revoke": sessions.revoke_session,
            "GET /stores": stores.show_stores,
            "GET /stores/{namespace}/{name}": stores.show_store,
            "POST /stores/{namespace}/{name}": stores.review_writes,
            "GET /overview": stores.show_overview,
            "GET /locks": locks.show_locks,
            "POST /lock": locks.create_lock,
            "GET /unlock": locks.confirm_unlock,
            "POST /unlock": locks.delete_lock,
            "GET /status": lambda page: page.render("status"),
            "POST /logout": lambda page: self._login.log_out(page.request),
        }
        for route, view in views.items():
            method, path = route.split()
            app.router.add_route(method, path, _render_errors(self._require_login(view)))
        app.router.add_get(CALLBACK_PATH, _render_errors(self._login.finish_login))
        app.router.add_get("/logged-out", _show_logged_out)
        app.router.add_static("/static", Path(__file__).with_name("static"))
        app.router.add_route("GET", "/{path:(?!v1/|static/).*}", _render_errors(self._reject_unknown_path))

    async def _reject_unknown_path(self, request: web.Request) -> web.StreamResponse:
        """Start no login, since a browser requests paths such as /favicon.ico by itself."""
        if not await self._login.get_user(request):
            raise RequestError(ErrorReason.NOT_FOUND, _UNKNOWN_PATH_DETAIL)
        error = RequestError(ErrorReason.NOT_FOUND, _UNKNOWN_PATH_DETAIL)
        return await self._require_login(lambda page: _show_error(page, error))(request)

    def _require_login(self, view: View) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            if not (user := await self._login.get_user(request)):
                if request.method == "GET" and REFRESH_HEADER not in request.headers:
                    return await self._login.start_login(request)
                return await _show_ended_login(request)
            caller, fields = Caller(user, "the page", ignores_repeats=True), await _read_form(request)
            page = PageRequest(
                request, UserOperations(self._context, caller), self._login.get_csrf_token(request), fields
            )
            try:
                if request.method == "POST":
                    async with record_refusals(self._context, caller.create_history_entry("send a form")):
                        self._login.check_csrf(request, fields.get("token", ""))
                return await view(page)
            except RequestError as error:
                return await _show_error(page, error)

        return handle


async def _read_form(request: web.Request) -> dict[str, str]:
    pairs = parse_qsl((await request.read()).decode(errors="replace"), keep_blank_values=True)
    return {name: text.replace("\r\n", "\n") for name, text in pairs}


async def _show_error(page: PageRequest, error: RequestError) -> web.Response:
    """Show `error` with the navigation. That needs the database, so an outage is left to `_render_errors`."""
    if error.reason is ErrorReason.UNAVAILABLE:
        raise error
    link = ("Go back", get_referring_path(page.request)) if page.request.method == "POST" else None
    return await page.render("message", error.reason.status, heading=_ERROR_HEADING, text=error.detail, link=link)


async def _show_ended_login(request: web.Request) -> web.Response:
    if request.path == "/logout":
        return create_redirect("/logged-out")
    return render_template(
        "message",
        ErrorReason.UNAUTHENTICATED.status,
        heading="Your login has ended",
        text="nothing was changed",
        link=("Log in and go back", get_referring_path(request)),
        comment=(await _read_form(request)).get("comment", ""),
    )


def _render_errors(handler: Handler) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except RequestError as error:
            return render_template("message", error.reason.status, heading=_ERROR_HEADING, text=error.detail)

    return handle


async def _show_logged_out(_: web.Request) -> web.Response:
    return render_template("message", heading="Logged out", text="you are logged out of Outgate on this device")
