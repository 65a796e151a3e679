"""Login sessions and CSRF protection for the page."""

import hashlib
import hmac
import secrets

import aiohttp
from aiohttp import web
from yarl import URL

from outgate.escaping import escape_control_characters
from outgate.model.base import parse_duration
from outgate_review.context import ReviewContext
from outgate_review.db import history
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.page.oidc import LoginState, OidcClient
from outgate_review.schemas import User

CALLBACK_PATH = "/login/callback"
_LOGIN_STATE_TTL_SECONDS = 900
MAX_DESTINATION_LENGTH = 1000
"""Limit: Characters of a link's path and query that survive a login, in a cookie. A longer query is dropped."""


class LoginHandler:
    def __init__(self, context: ReviewContext, http: aiohttp.ClientSession) -> None:
        config = context.config
        assert config.oidc
        assert config.url
        self._context = context
        self._origin = URL(config.url).origin()
        self._provider = OidcClient(config.oidc, str(self._origin.with_path(CALLBACK_PATH)), http)
        self._ttl_seconds = int(parse_duration(config.oidc.login_lasts))
        self._secure = self._origin.scheme == "https"
        self._cookie_name = "__Host-outgate" if self._secure else "outgate"

    async def get_user(self, request: web.Request) -> User | None:
        if self._cookie_name not in request.cookies:
            return None
        async with self._context.database.read() as tx:
            return await history.get_login_user(tx, request.cookies[self._cookie_name])

    def get_csrf_token(self, request: web.Request) -> str:
        return hashlib.sha256(f"form {request.cookies.get(self._cookie_name)}".encode(errors="replace")).hexdigest()

    def check_csrf(self, request: web.Request, token: str) -> None:
        is_same_origin = request.headers.get("Origin", str(self._origin)) == str(self._origin)
        if not is_same_origin or not hmac.compare_digest(
            token.encode(errors="replace"), self.get_csrf_token(request).encode()
        ):
            raise RequestError(ErrorReason.FORGED, "the form did not come from this page; reload it and try again")

    async def start_login(self, request: web.Request) -> web.Response:
        login_state = LoginState(_format_local_path(request.rel_url))
        response = create_redirect(str(await self._provider.build_login_url(login_state)))
        self._set_cookie(
            response,
            self._get_state_cookie_name(login_state.state),
            self._context.root_key.issue_token(login_state),
            _LOGIN_STATE_TTL_SECONDS,
        )
        return response

    async def finish_login(self, request: web.Request) -> web.Response:
        state = request.query.get("state", "")
        login_state = self._context.root_key.verify_token(
            request.cookies.get(self._get_state_cookie_name(state), ""), LoginState, _LOGIN_STATE_TTL_SECONDS
        )
        if not login_state or login_state.state != state:
            raise RequestError(ErrorReason.UNAUTHENTICATED, "this login began in another browser, or too long ago")
        if "code" not in request.query:
            description = request.query.get("error_description") or request.query.get("error", "")
            raise RequestError(
                ErrorReason.UNAUTHENTICATED,
                f"the identity provider refused: {escape_control_characters(description[:200])}",
            )
        user = await self._provider.authenticate_user(login_state, request.query["code"])
        cookie = secrets.token_urlsafe()
        async with self._context.database.write() as tx:
            await history.insert_login(tx, cookie, user, self._ttl_seconds)
        response = create_redirect(login_state.destination)
        self._set_cookie(response, self._cookie_name, cookie, self._ttl_seconds)
        self._set_cookie(response, self._get_state_cookie_name(state), "", 0)
        return response

    async def log_out(self, request: web.Request) -> web.Response:
        async with self._context.database.write() as tx:
            await history.delete_login(tx, request.cookies[self._cookie_name])
        response = create_redirect("/logged-out")
        self._set_cookie(response, self._cookie_name, "", 0)
        return response

    def _get_state_cookie_name(self, state: str) -> str:
        """Return one of 16 names, so that concurrent logins rarely collide and abandoned ones cannot accumulate."""
        return f"{self._cookie_name}-attempt-{state[:1]}"

    def _set_cookie(self, response: web.Response, name: str, value: str, ttl_seconds: int) -> None:
        response.set_cookie(name, value, max_age=ttl_seconds, httponly=True, secure=self._secure, samesite="Lax")


def get_referring_path(request: web.Request) -> str:
    """Return the path and query of the page that submitted `request`."""
    try:
        return _format_local_path(URL(request.headers.get("Referer", "/")))
    except ValueError:
        return "/"


def _format_local_path(url: URL) -> str:
    """Return an address with one leading slash, which a browser cannot take for another host."""
    address = url.raw_path_qs if len(url.raw_path_qs) <= MAX_DESTINATION_LENGTH else url.raw_path
    return "/" + address.lstrip("/\\")[:MAX_DESTINATION_LENGTH]


def create_redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})
