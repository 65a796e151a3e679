"""The operations of one authenticated user on approvals, sessions and locks."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from outgate.escaping import escape_control_characters
from outgate.events import ApprovalStatus
from outgate_review.approvals import voting
from outgate_review.approvals.bodies import load_body, load_excerpts
from outgate_review.approvals.unsent import add_unsent_causes
from outgate_review.auth import Permission
from outgate_review.authorization import Caller, create_not_found_error, record_refusals, require_permission
from outgate_review.context import ReviewContext
from outgate_review.db import acknowledgements, approvals, history, model_usage, notifications, sessions
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import (
    PAGE_SIZE,
    ApprovalInfo,
    HistoryEntry,
    Lock,
    LockScope,
    SessionInfo,
    VoteRequest,
)

ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 2.0
"""Limit: The wait for sidecars to acknowledge a lock or revocation. Beyond it, they are named as not reached."""


class UserOperations:
    def __init__(self, context: ReviewContext, caller: Caller) -> None:
        self.context = context
        self.caller = caller
        self._database = context.database

    async def list_approvals(
        self,
        statuses: Collection[ApprovalStatus],
        *,
        namespace: str = "",
        session: str | None = None,
        before: float = math.inf,
        limit: int = PAGE_SIZE,
        time_field: Literal["created", "settled"] = "created",
    ) -> list[ApprovalInfo]:
        namespaces = await self.get_permitted_namespaces(Permission.GET_APPROVALS, namespace)
        async with self._database.read() as tx:
            listed = await approvals.list_approvals(tx, namespaces, statuses, session, before, limit, time_field)
            return await add_unsent_causes(tx, listed)

    async def count_pending(self) -> int:
        namespaces = await self.get_permitted_namespaces(Permission.GET_APPROVALS)
        async with self._database.read() as tx:
            return sum(
                count
                for name, (count, _) in (await approvals.get_backlog(tx)).items()
                if namespaces is None or name in namespaces
            )

    async def get_approval(self, id: str) -> ApprovalInfo:
        approval = await load_excerpts(self.context, await self._get_visible_approval(id))
        async with self._database.read() as tx:
            [approval] = await add_unsent_causes(tx, [approval])
            delivery_warnings = [
                f'The channel "{name}" could not be told: {error}'
                for name, error in await notifications.list_errors(tx, id)
            ]
        return replace(approval, warnings=(*approval.warnings, *delivery_warnings))

    async def get_body(self, id: str) -> bytes:
        approval = await self._get_visible_approval(id)
        body = await load_body(self.context, approval)
        if body is None and approval.body_size:
            raise RequestError(ErrorReason.GONE, "the body is no longer stored")
        return body or b""

    async def cast_vote(self, id: str, request: VoteRequest) -> ApprovalInfo:
        return await voting.cast_vote(self.context, self.caller, id, request)

    async def list_sessions(
        self, *, namespace: str = "", before: float = math.inf, limit: int = PAGE_SIZE
    ) -> list[SessionInfo]:
        namespaces = await self.get_permitted_namespaces(Permission.GET_SESSIONS, namespace)
        async with self._database.read() as tx:
            return await sessions.list_sessions(tx, namespaces, before, limit)

    async def get_session(self, id: str) -> SessionInfo:
        async with self._database.read() as tx:
            session = await sessions.get_session(tx, id) if id.isprintable() else None
        if not session or not await self.has_permission(Permission.GET_SESSIONS, session.workload.namespace):
            raise create_not_found_error("session", id)
        async with self._database.read() as tx:
            session = replace(session, model_usage=await model_usage.sum_session_usage(tx, id))
        if session.state not in ("locked", "revoked"):
            return session
        async with self._database.read() as tx:
            unreached = await acknowledgements.find_unreached_in_job(tx, await sessions.list_locks(tx), id)
        return replace(session, unreached=unreached)

    async def revoke_session(self, id: str, comment: str) -> SessionInfo:
        namespace = (await self.get_session(id)).workload.namespace
        entry = replace(self.caller.create_history_entry("revoke", comment), namespace=namespace, session=id)
        await self.authorize(Permission.REVOKE, entry)
        async with self._database.write() as tx:
            if await sessions.insert_revocation(tx, id, entry.to_attribution()) or not self.caller.ignores_repeats:
                await history.insert_entry(tx, entry)
        await voting.deny_pending_in_job(self.context, id)
        return await poll_until(
            lambda: self.get_session(id), lambda session: not (session.unreached and session.unreached.count)
        )

    async def list_locks(self) -> list[Lock]:
        """List the locks in the user's namespaces, and any cluster-wide lock."""
        namespaces = await self.get_permitted_namespaces(Permission.GET_LOCKS)
        async with self._database.read() as tx:
            locks = await sessions.list_locks(tx)
            visible_locks = [
                replace(
                    lock,
                    sessions=await sessions.count_unclosed(tx, lock.scope, namespaces),
                    unreached=await acknowledgements.find_unreached_in_scope(tx, locks, lock.scope, namespaces),
                )
                for lock in locks
                if namespaces is None or (namespaces and lock.scope.namespace in ("", *namespaces))
            ]
        unconfined = [
            pods
            for pods in (await self.context.auth.list_unconfined_pods() if visible_locks else ())
            if namespaces is None or pods.namespace in namespaces
        ]
        return [
            replace(
                lock,
                unconfined=tuple(pods for pods in unconfined if lock.scope.matches_policy(pods.namespace, pods.policy)),
            )
            for lock in visible_locks
        ]

    async def create_lock(self, scope: LockScope, comment: str) -> list[Lock]:
        entry = replace(self.caller.create_history_entry(f"lock {scope}", comment), namespace=scope.namespace)
        await self.authorize(Permission.LOCK, entry)
        rights_namespace = ""
        # If the wider check cannot be made, the lock is still set, and takes the wider rights to lift.
        with suppress(RequestError):
            rights_namespace = "" if await self.has_permission(Permission.LOCK, "") else scope.namespace
        async with self._database.write() as tx:
            if await sessions.insert_lock(tx, scope, entry.to_attribution(), rights_namespace):
                await history.insert_entry(tx, entry)

        def is_acknowledged(locks: list[Lock]) -> bool:
            return not any(lock.unreached.count for lock in locks if str(lock.scope) == str(scope))

        return await poll_until(self.list_locks, is_acknowledged)

    async def delete_lock(self, scope: LockScope, comment: str, holder: str = "") -> list[Lock]:
        entry = replace(self.caller.create_history_entry(f"unlock {scope}", comment), namespace=scope.namespace)
        await self.authorize(Permission.UNLOCK, entry)
        selected = await self._select_locks(scope, holder, entry.by)
        async with record_refusals(self.context, entry):
            for lock in selected:
                if not await self.has_permission(Permission.UNLOCK, lock.rights_namespace):
                    raise RequestError(
                        ErrorReason.FORBIDDEN,
                        f"{lock.order.by} locked {scope} with cluster-wide rights, so lifting it takes the verb unlock "
                        "on locks.outgate.dev across the cluster; ask them, or a cluster admin",
                    )
        async with self._database.write() as tx:
            if not any([await sessions.delete_lock(tx, lock) for lock in selected]):
                owner = f" by {escape_control_characters(holder[:253])}" if holder else ""
                raise RequestError(
                    ErrorReason.NOT_FOUND,
                    f"there is no lock on {scope}{owner}; `outgate lock --list` shows those in force",
                )
            await history.insert_entry(tx, entry)
        return await self.list_locks()

    async def _select_locks(self, scope: LockScope, holder: str, caller_name: str) -> list[Lock]:
        """Return the lock of `holder` on `scope`. Without a `holder`, return the caller's own, or else all of them."""
        async with self._database.read() as tx:
            locks = [lock for lock in await sessions.list_locks(tx) if str(lock.scope) == str(scope)]
        named = [lock for lock in locks if lock.order.by == (holder or caller_name)]
        return named if named or holder else locks

    async def list_history(
        self, *, approval: str | None = None, before: float = math.inf, limit: int = PAGE_SIZE
    ) -> list[HistoryEntry]:
        namespaces = await self.get_permitted_namespaces(Permission.GET_APPROVALS)
        async with self._database.read() as tx:
            return await history.list_entries(tx, namespaces, approval, before, limit)

    async def has_permission(self, permission: Permission, namespace: str) -> bool:
        return await self.context.auth.has_permission(self.caller.user, permission, namespace)

    async def _get_visible_approval(self, id: str) -> ApprovalInfo:
        async with self._database.read() as tx:
            approval = await approvals.get_approval(tx, id) if id.isprintable() else None
        if not approval or not await self.has_permission(Permission.GET_APPROVALS, approval.workload.namespace):
            raise create_not_found_error("approval", id)
        return approval

    async def authorize(self, permission: Permission, entry: HistoryEntry) -> None:
        async with record_refusals(self.context, entry):
            await require_permission(self.context, self.caller.user, permission, entry.namespace)

    async def get_permitted_namespaces(self, permission: Permission, namespace: str = "") -> list[str] | None:
        """Return the namespaces in which the user has `permission`, or None for all. `namespace` selects just one."""
        if not namespace.isprintable():
            raise RequestError(ErrorReason.MALFORMED, f"namespace {namespace!r} contains a non-printable character")
        if namespace:
            await require_permission(self.context, self.caller.user, permission, namespace)
            return [namespace]
        if await self.has_permission(permission, ""):
            return None
        async with self._database.read() as tx:
            names = sorted(await sessions.list_namespaces(tx))
        allowed = await asyncio.gather(*(self.has_permission(permission, name) for name in names))
        return [name for name, is_allowed in zip(names, allowed, strict=True) if is_allowed]


async def poll_until[T](read: Callable[[], Awaitable[T]], is_acknowledged: Callable[[T], bool]) -> T:
    """Poll the database, because a sidecar may be linked to any replica. Return the last result."""
    deadline, interval = time.monotonic() + ACKNOWLEDGEMENT_TIMEOUT_SECONDS, 0.02
    while not is_acknowledged(result := await read()) and (remaining := deadline - time.monotonic()) > 0:
        await asyncio.sleep(min(interval, remaining))
        interval *= 2
    return result
