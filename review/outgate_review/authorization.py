"""The authenticated caller, permission checks, and the recording of refused attempts in the history."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
from msgspec.structs import replace

from outgate.escaping import escape_control_characters
from outgate_review import metrics
from outgate_review.auth import Permission
from outgate_review.context import ReviewContext
from outgate_review.db import history
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import HistoryEntry, User


class Caller(msgspec.Struct, frozen=True):
    """An authenticated user. If `channel` is set, that channel vouches for the user. Otherwise RBAC authorizes.

    `nonce` identifies the signed message that carried the request. `is_unknown_user` means that the channel's user has
    no entry in `people`. With `ignores_repeats`, repeating what the user has already done succeeds and changes nothing.
    """

    user: User
    via: str
    channel: str | None = None
    nonce: str | None = None
    is_unknown_user: bool = False
    ignores_repeats: bool = False

    def create_history_entry(self, action: str, comment: str = "") -> HistoryEntry:
        by = escape_control_characters(self.user.name)
        return HistoryEntry(
            time=time.time(), by=by, via=self.via, did=action, comment=escape_control_characters(comment, keep="\n")
        )


async def require_permission(context: ReviewContext, user: User, permission: Permission, namespace: str) -> None:
    if not await context.auth.has_permission(user, permission, namespace):
        verb, resource = permission.value
        role = {"tasks": "dispatcher", "records": "auditor"}.get(resource, "approver")
        scope = f"in the namespace {namespace}" if namespace else "across the cluster"
        raise RequestError(
            ErrorReason.FORBIDDEN,
            f"{escape_control_characters(user.name)} may not {verb} {resource}.outgate.dev {scope}; "
            f"ask for a binding to the ClusterRole outgate-{role}",
        )


def create_not_found_error(kind: str, id: str) -> RequestError:
    """Return the same error for a missing object and for one that the user may not see, so that ids do not leak."""
    return RequestError(
        ErrorReason.NOT_FOUND, f'there is no {kind} "{escape_control_characters(id[:64])}" that you may see'
    )


@asynccontextmanager
async def record_refusals(context: ReviewContext, entry: HistoryEntry, nonce: str | None = None) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        if error.reason is not ErrorReason.UNAVAILABLE:
            await record_refusal(context, entry, error.reason, nonce)
        raise


async def record_refusal(
    context: ReviewContext, entry: HistoryEntry, reason: ErrorReason, nonce: str | None = None
) -> None:
    """Count the refusal and add it to the history. Consume `nonce`, so that the message cannot be replayed later."""
    metrics.REFUSED.labels(reason).inc()
    with suppress(RequestError):
        async with context.database.write() as tx:
            await history.insert_entry(tx, replace(entry, refused=reason))
            if nonce:
                await history.consume_nonce(tx, nonce)
