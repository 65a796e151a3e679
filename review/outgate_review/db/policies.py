"""Queries for the versions of policies. A version is addressed by its hash, so it needs no other authentication."""

import time
from collections.abc import Collection
from itertools import accumulate

import sqlalchemy as sa

from outgate_review.db.database import Transaction
from outgate_review.db.sessions import filter_namespaces
from outgate_review.db.tables import policy_versions, sessions
from outgate_review.schemas import PolicyVersion

MAX_POLICY_HISTORY_BYTES = 64 * 2**20
"""Limit: The compressed versions of one policy that review keeps. Beyond it, the oldest are deleted."""

_COLUMNS = policy_versions.c
_SUMMARY = sa.select(_COLUMNS.namespace, _COLUMNS.policy, _COLUMNS.sha256, _COLUMNS.stored)


async def has_version(tx: Transaction, namespace: str, sha256: str) -> bool:
    return bool(await tx.fetch_rows(sa.select(_COLUMNS.stored).filter_by(namespace=namespace, sha256=sha256)))


async def insert_version(tx: Transaction, namespace: str, policy: str, sha256: str, packed: bytes) -> None:
    await tx.require_capacity()
    key = {"namespace": namespace, "policy": policy}
    await tx.insert_if_absent(policy_versions, **key, sha256=sha256, stored=time.time(), packed=packed)
    query = sa.select(_COLUMNS.stored, sa.func.length(_COLUMNS.packed)).filter_by(**key)
    rows = await tx.fetch_rows(query.order_by(_COLUMNS.stored.desc()))
    for (stored, _), total_bytes in zip(rows, accumulate(size for _, size in rows), strict=True):
        if total_bytes > MAX_POLICY_HISTORY_BYTES:
            await tx.execute(policy_versions.delete().filter_by(**key).where(_COLUMNS.stored <= stored))
            break


async def list_versions(
    tx: Transaction, namespaces: Collection[str] | None, hash_prefix: str, before: float, limit: int
) -> list[PolicyVersion]:
    query = _SUMMARY.where(filter_namespaces(_COLUMNS.namespace, namespaces), _COLUMNS.stored < before)
    query = query.where(_COLUMNS.sha256.startswith(hash_prefix)).order_by(_COLUMNS.stored.desc()).limit(limit)
    return [PolicyVersion(**row._mapping) for row in await tx.fetch_rows(query)]


async def get_packed_document(tx: Transaction, namespace: str, sha256: str) -> bytes | None:
    return await tx.fetch_scalar(bytes, sa.select(_COLUMNS.packed).filter_by(namespace=namespace, sha256=sha256))


async def delete_unreferenced_versions(tx: Transaction, cutoff: float) -> None:
    """Delete the old versions of each policy whose sessions retention has all deleted."""
    referenced = sa.select(sessions.c.namespace, sessions.c.policy).distinct()
    is_unreferenced = sa.tuple_(_COLUMNS.namespace, _COLUMNS.policy).not_in(referenced)
    await tx.execute(policy_versions.delete().where(_COLUMNS.stored < cutoff, is_unreferenced))
