"""Queries for sessions, locks and revocations."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from outgate.task import Task
from outgate_review.auth import AuthenticatedPod
from outgate_review.db import bulk
from outgate_review.db.database import ALL_TOPICS, Transaction
from outgate_review.db.tables import locks, revocations, sessions, stores
from outgate_review.schemas import Attribution, Lock, LockScope, SessionInfo, Workload

_SESSIONS = sa.select(sessions, revocations.c.given).outerjoin(revocations, revocations.c.family == sessions.c.family)
_ADD_BYTES = (
    sessions.update().filter_by(id=sa.bindparam("session")).values(bytes=sessions.c.bytes + sa.bindparam("count"))
)


async def insert_sessions(tx: Transaction, pods: Sequence[tuple[AuthenticatedPod, Task]]) -> list[SessionInfo]:
    """Insert the sessions that are new, and return them. A sidecar that reconnects cannot change its job or task."""
    rows = [
        {
            "id": pod.session,
            "family": pod.job,
            "namespace": pod.workload.namespace,
            "policy": pod.workload.policy,
            "workload": pod.workload,
            "task": task,
            **dict.fromkeys(("started", "last_active"), time.time()),
        }
        for pod, task in pods
    ]
    created_ids = await tx.insert_absent_rows(sessions, rows)
    query = _SESSIONS.where(bulk.build_in_clause(tx, sessions.c.id, created_ids)).order_by(sessions.c.started)
    return await _load_sessions(tx, query) if created_ids else []


async def update_workload(tx: Transaction, id: str, workload: Workload) -> None:
    await tx.execute(sessions.update().where(sessions.c.id == id).values(workload=workload))


async def add_bytes(tx: Transaction, counts: dict[str, int]) -> None:
    await tx.execute(_ADD_BYTES, [{"session": id, "count": count} for id, count in sorted(counts.items())])


async def get_total_bytes(tx: Transaction) -> int:
    return int(await tx.fetch_scalar(int, sa.select(sa.func.sum(sessions.c.bytes))) or 0)


async def get_session(tx: Transaction, id: str) -> SessionInfo | None:
    return next(iter(await _load_sessions(tx, _SESSIONS.where(sessions.c.id == id))), None)


async def get_sessions(tx: Transaction, ids: Collection[str]) -> dict[str, SessionInfo]:
    query = _SESSIONS.where(bulk.build_in_clause(tx, sessions.c.id, ids))
    return {session.id: session for session in await _load_sessions(tx, query)}


async def list_sessions(
    tx: Transaction, namespaces: Collection[str] | None, before: float, limit: int, *conditions: sa.ColumnElement[bool]
) -> list[SessionInfo]:
    query = _SESSIONS.where(filter_namespaces(sessions.c.namespace, namespaces), sessions.c.started < before)
    return await _load_sessions(tx, query.where(*conditions).order_by(sessions.c.started.desc()).limit(limit))


async def list_namespaces(tx: Transaction) -> set[str]:
    """Return all known namespaces. A loose index scan makes the cost independent of the number of sessions."""
    first = sa.select(sa.func.min(sessions.c.namespace).label("namespace"))
    distinct = first.cte(recursive=True)
    next_namespace = first.where(sessions.c.namespace > distinct.c.namespace).scalar_subquery()
    distinct = distinct.union_all(sa.select(next_namespace).where(distinct.c.namespace.is_not(None)))
    query = sa.union(sa.select(distinct.c.namespace), sa.select(locks.c.namespace), sa.select(stores.c.namespace))
    return {row.namespace for row in await tx.fetch_rows(query) if row.namespace}


async def count_unclosed(tx: Transaction, scope: LockScope, namespaces: Collection[str] | None) -> int:
    filters = {field: name for field, name in (("namespace", scope.namespace), ("policy", scope.policy)) if name}
    query = sa.select(sa.func.count()).select_from(sessions).filter_by(closed=False, **filters)
    return await tx.fetch_scalar(int, query.where(filter_namespaces(sessions.c.namespace, namespaces))) or 0


def filter_namespaces(column: sa.Column[str], namespaces: Collection[str] | None) -> sa.ColumnElement[bool]:
    """Return a condition that `column` is in `namespaces`. None matches every namespace."""
    return sa.true() if namespaces is None else column.in_(namespaces)


async def find_revoked(tx: Transaction, ids: Collection[str]) -> set[str]:
    query = sa.select(sessions.c.id).join(revocations, revocations.c.family == sessions.c.family)
    return {row.id for row in await tx.fetch_rows(query.where(bulk.build_in_clause(tx, sessions.c.id, ids)))}


async def insert_revocation(tx: Transaction, id: str, attribution: Attribution) -> bool:
    """Return False if the session's job was already revoked."""
    job = await tx.fetch_scalar(str, sa.select(sessions.c.family).where(sessions.c.id == id))
    # Notify all topics: the job's current sessions would not include one that is registering concurrently.
    tx.topics.add(ALL_TOPICS)
    return await tx.insert_if_absent(revocations, family=job, given=attribution)


async def insert_lock(tx: Transaction, scope: LockScope, attribution: Attribution, rights_namespace: str) -> bool:
    """Store the user's lock, or give it a new comment or wider rights. Return False if that changes nothing."""
    key = {"namespace": scope.namespace, "policy": scope.policy, "holder": attribution.by}
    if not await tx.insert_if_absent(locks, **key, given=attribution, rights_namespace=rights_namespace):
        changes: dict[str, Any] = {}
        for row in await tx.fetch_rows(sa.select(locks).filter_by(**key)):
            if attribution.comment not in ("", row.given.comment):
                changes["given"] = attribution
            if row.rights_namespace and not rights_namespace:
                changes["rights_namespace"] = ""
        if not changes:
            return False
        await tx.execute(locks.update().filter_by(**key).values(changes))
    tx.topics.add(ALL_TOPICS)
    return True


async def delete_lock(tx: Transaction, lock: Lock) -> bool:
    tx.topics.add(ALL_TOPICS)
    key = {"namespace": lock.scope.namespace, "policy": lock.scope.policy, "holder": lock.order.by}
    removed = await tx.execute(locks.delete().filter_by(**key, rights_namespace=lock.rights_namespace))
    return removed.rowcount > 0


async def list_locks(tx: Transaction) -> list[Lock]:
    return [
        Lock(
            id=f"{row.namespace or '*'}/{row.policy or '*'}",
            scope=LockScope(namespace=row.namespace, policy=row.policy),
            order=row.given,
            rights_namespace=row.rights_namespace,
        )
        for row in await tx.fetch_rows(sa.select(locks).order_by(*locks.primary_key))
    ]


async def _load_sessions(tx: Transaction, query: sa.Executable) -> list[SessionInfo]:
    active_locks = await list_locks(tx)
    return [_build_session(row, active_locks) for row in await tx.fetch_rows(query)]


def _build_session(row: Any, active_locks: list[Lock]) -> SessionInfo:
    locked = any(lock.scope.matches_workload(row.workload) for lock in active_locks)
    return SessionInfo(
        id=row.id,
        state="revoked" if row.given else "ended" if row.closed else "locked" if locked else "open",
        workload=row.workload,
        task=row.task,
        started=row.started,
        last_active=row.last_active,
        records=row.stored,
        revoked=row.given,
        labels=row.labels,
    )
