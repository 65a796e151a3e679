"""Tracks which sessions have acknowledged the lock or revocation that stops them.

An *order* is a lock or revocation, identified by its time. A session's effective order is its revocation, or else the
latest lock that covers it. Times are compared for equality only, so clock skew between replicas cannot make an old
acknowledgement count.
"""

from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from outgate_review.db import bulk
from outgate_review.db.database import Transaction
from outgate_review.db.tables import revocations, sessions
from outgate_review.schemas import PAGE_SIZE, Lock, LockScope, UnreachedSession, UnreachedSessions

_ACKNOWLEDGE = bulk.BulkUpdate(sessions, "acknowledged_order")
_COLUMNS = "id", "namespace", "policy", "workload", "last_active", "acknowledged_order"
_UNCLOSED = (
    sa.select(*(sessions.c[name] for name in _COLUMNS), revocations.c.given)
    .outerjoin(revocations, revocations.c.family == sessions.c.family)
    .where(~sessions.c.closed)
    .order_by(sessions.c.last_active.desc())
)


def get_lock_time(locks: Iterable[Lock], namespace: str, policy: str) -> float | None:
    """Return the time of the latest lock that covers this policy, or None if there is none."""
    return max((lock.order.time for lock in locks if lock.scope.matches_policy(namespace, policy)), default=None)


async def get_revocation_times(tx: Transaction, session_ids: list[str]) -> dict[str, float]:
    query = sa.select(sessions.c.id, revocations.c.given).join(revocations, revocations.c.family == sessions.c.family)
    return {
        row.id: row.given.time
        for row in await tx.fetch_rows(query.where(bulk.build_in_clause(tx, sessions.c.id, session_ids)))
    }


async def save_acknowledgements(tx: Transaction, order_times: Mapping[str, float]) -> None:
    await _ACKNOWLEDGE.run(tx, [(order_time, session) for session, order_time in sorted(order_times.items())])


async def find_unreached_in_scope(
    tx: Transaction, locks: list[Lock], scope: LockScope, namespaces: list[str] | None
) -> UnreachedSessions:
    """Only sessions in `namespaces` count, unless that is None."""
    fields = ((sessions.c.namespace, scope.namespace), (sessions.c.policy, scope.policy))
    conditions = [column == name for column, name in fields if name]
    if namespaces is not None:
        conditions.append(sessions.c.namespace.in_(namespaces))
    return await _find_unreached(tx, locks, *conditions)


async def find_unreached_in_job(tx: Transaction, locks: list[Lock], session: str) -> UnreachedSessions:
    job = sa.select(sessions.c.family).filter_by(id=session).correlate(None).scalar_subquery()
    return await _find_unreached(tx, locks, sessions.c.family == job)


async def _find_unreached(tx: Transaction, locks: list[Lock], *conditions: sa.ColumnElement[bool]) -> UnreachedSessions:
    unreached = []
    for row in await tx.fetch_rows(_UNCLOSED.where(*conditions)):
        order_time = row.given.time if row.given else get_lock_time(locks, row.namespace, row.policy)
        if order_time not in (None, row.acknowledged_order):
            unreached.append(
                UnreachedSession(id=row.id, namespace=row.namespace, pod=row.workload.pod, last_active=row.last_active)
            )
    return UnreachedSessions(count=len(unreached), sessions=tuple(unreached[:PAGE_SIZE]))
