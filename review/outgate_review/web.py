"""JSON requests and responses for aiohttp, and the middleware that converts errors to responses."""

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from outgate.escaping import escape_control_characters
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import ProblemDetails

MAX_REQUEST_BYTES = 2**20
"""Limit: The body of a request to review. Beyond it, review answers `413`."""


def parse_json[T](data: bytes | str, model: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=model)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(ErrorReason.MALFORMED, escape_control_characters(str(error)[:500])) from None


def parse_fields[T](fields: object, model: type[T]) -> T:
    """Convert the fields of a query or form, in which every value is a string, to `model`."""
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=model, strict=False)
    except (msgspec.ValidationError, UnicodeError, TypeError) as error:
        raise RequestError(ErrorReason.MALFORMED, escape_control_characters(str(error)[:500])) from None


def create_json_response(value: object, status: int = 200, content_type: str = "application/json") -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type=content_type)


def create_download_response(body: bytes) -> web.Response:
    return web.Response(
        body=body, content_type="application/octet-stream", headers={"Content-Disposition": "attachment"}
    )


@web.middleware
async def handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        problem = ProblemDetails(status=error.reason.status, reason=error.reason, detail=error.detail)
    except web.HTTPClientError as http_error:
        if http_error.status == 405:
            raise
        reason = ErrorReason.NOT_FOUND if http_error.status == 404 else ErrorReason.MALFORMED
        problem = ProblemDetails(status=http_error.status, reason=reason, detail=http_error.text or http_error.reason)
    return create_json_response(problem, problem.status, "application/problem+json")


async def add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.setdefault("Cache-Control", "no-store")
    response.headers.update(
        {
            "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
            "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
            "Cross-Origin-Opener-Policy": "same-origin",
            "Referrer-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
        }
    )
    response.headers.pop("Server", None)
