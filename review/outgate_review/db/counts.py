"""Aggregate queries for the overview, which use the indexes on time columns."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from outgate.events import ApprovalStatus
from outgate_review.db.database import Transaction
from outgate_review.db.sessions import filter_namespaces
from outgate_review.db.tables import approvals, contains_field, sessions

Namespaces = Collection[str] | None


async def count_cards(tx: Transaction, namespaces: Namespaces, start: float, step: int) -> dict[Any, int]:
    """Return counts keyed by step index and status."""
    keys = sa.func.floor((approvals.c.created - start) / step), approvals.c.status
    return await _count_groups(tx, sa.select(*_label_columns(keys)).where(_filter_cards(namespaces, start)))


async def count_started_sessions(tx: Transaction, namespaces: Namespaces, start: float, step: int) -> dict[Any, int]:
    """Return counts keyed by step index and by whether the session now has a label."""
    kind = sa.case((sa.cast(sessions.c.labels, sa.Text) == "{}", "clean"), else_="labelled")
    query = sa.select(*_label_columns((sa.func.floor((sessions.c.started - start) / step), kind)))
    return await _count_groups(
        tx, query.where(filter_namespaces(sessions.c.namespace, namespaces), sessions.c.started >= start)
    )


async def count_answer_times(
    tx: Transaction, namespaces: Namespaces, start: float, bounds: Sequence[int]
) -> dict[int, int]:
    """Return counts keyed by the index of the first of `bounds` that exceeds the time to answer."""
    answer_seconds = approvals.c.settled - approvals.c.created
    bucket = sa.case(*((answer_seconds < bound, index) for index, bound in enumerate(bounds)), else_=len(bounds))
    # A revocation denies a card with no vote against it, and a grant approves one with a copy of earlier votes.
    votes = approvals.c.votes
    is_approved = (approvals.c.status == ApprovalStatus.APPROVED.value) & ~sa.cast(votes, sa.Text).contains('"grant":')
    answered = is_approved | contains_field(votes, decision="deny") | contains_field(votes, decision="stop")
    counts = await _count_groups(
        tx, sa.select(*_label_columns([bucket])).where(_filter_cards(namespaces, start), answered)
    )
    return {index: count for (index,), count in counts.items()}


async def count_cards_by_policy(tx: Transaction, namespaces: Namespaces, start: float, limit: int) -> dict[str, int]:
    query = sa.select(sessions.c.namespace, sessions.c.policy).join(approvals, approvals.c.session == sessions.c.id)
    counts = await _count_groups(tx, query.where(_filter_cards(namespaces, start)))
    return {"/".join(key): counts[key] for key in sorted(counts, key=lambda key: (-counts[key], key))[:limit]}


def _filter_cards(namespaces: Namespaces, start: float) -> sa.ColumnElement[bool]:
    return filter_namespaces(approvals.c.namespace, namespaces) & (approvals.c.created >= start)


def _label_columns(keys: Sequence[Any]) -> list[Any]:
    return [key.label(f"key{index}") for index, key in enumerate(keys)]


async def _count_groups(tx: Transaction, keys: sa.Select[Any]) -> dict[Any, int]:
    columns = keys.subquery().c
    rows = await tx.fetch_rows(sa.select(*columns, sa.func.count()).group_by(*columns))
    return {tuple(row[:-1]): row[-1] for row in rows}
