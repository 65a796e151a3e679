"""The pages of locks. Lifting one has a page of its own, so that a second click cannot lift another."""

from collections.abc import Mapping

from aiohttp import web

from outgate_review.auth import Permission
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.page.fields import parse_values
from outgate_review.page.login import create_redirect
from outgate_review.page.rendering import PageRequest
from outgate_review.schemas import Lock, UnlockRequest


async def show_locks(page: PageRequest, error: RequestError | None = None) -> web.Response:
    operations = page.operations
    lockable_namespaces = await operations.get_permitted_namespaces(Permission.LOCK)
    return await page.render(
        "locks",
        error.reason.status if error else 200,
        lockable_namespaces=lockable_namespaces,
        unlockable_namespaces=await operations.get_permitted_namespaces(Permission.UNLOCK),
        error=error,
        fields=page.fields,
    )


async def create_lock(page: PageRequest) -> web.Response:
    try:
        request = _parse_request(page.fields)
        await page.operations.create_lock(request, request.comment)
    except RequestError as error:
        return await show_locks(page, error)
    return create_redirect("/locks")


async def confirm_unlock(page: PageRequest) -> web.Response:
    return await _render_confirmation(page, _parse_request(page.request.query), None)


async def delete_lock(page: PageRequest) -> web.Response:
    request = _parse_request(page.fields)
    try:
        if not request.comment.strip():
            raise RequestError(ErrorReason.MALFORMED, "give the reason for unlocking")
        await page.operations.delete_lock(request, request.comment, request.by)
    except RequestError as error:
        return await _render_confirmation(page, request, error)
    return create_redirect("/locks")


async def _render_confirmation(page: PageRequest, request: UnlockRequest, error: RequestError | None) -> web.Response:
    """Redirect to the list if the lock has been lifted already, such as by an earlier click."""
    locks = await page.operations.list_locks()
    lock = next((lock for lock in locks if (str(lock.scope), lock.order.by) == (str(request), request.by)), None)
    if lock is None:
        return create_redirect("/locks")
    return await page.render(
        "unlock",
        error.reason.status if error else 200,
        lock=lock,
        remaining=[other for other in locks if other is not lock and _is_overlapping(lock, other)],
        can_unlock=await page.operations.has_permission(Permission.UNLOCK, lock.rights_namespace),
        error=error,
    )


def _is_overlapping(first: Lock, second: Lock) -> bool:
    return any(
        outer.matches_policy(inner.namespace, inner.policy)
        for outer, inner in ((first.scope, second.scope), (second.scope, first.scope))
    )


def _parse_request(fields: Mapping[str, str]) -> UnlockRequest:
    """A phone adds capitals and spaces. A name of only spaces is left invalid, since an empty one widens the scope."""
    names = {name: fields[name].strip().lower() or fields[name] for name in ("namespace", "policy") if name in fields}
    return parse_values({**fields, **names}, UnlockRequest)
