"""Queries for the tokens and cost that sidecars report, by session, hour and model."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from outgate.model_usage import UsageTotals
from outgate.wire.shared_state import ModelUsageRow
from outgate_review.db.database import Transaction
from outgate_review.db.sessions import filter_namespaces
from outgate_review.db.tables import model_usage
from outgate_review.schemas import Workload

MODEL_USAGE_RETENTION_SECONDS = 400 * 86400
"""Limit: Age of the model usage that review shows. Beyond it, only the records have it."""


async def store_rows(tx: Transaction, session: str, workload: Workload, rows: Sequence[ModelUsageRow]) -> None:
    """A row is cumulative, so it replaces one with fewer calls."""
    for row in sorted(rows, key=lambda row: (row.run, row.hour, row.model)):
        id, totals = f"{session} {row.run} {row.hour} {row.model}", msgspec.structs.asdict(row.totals)
        update = model_usage.update().where(model_usage.c.id == id, model_usage.c.calls <= row.totals.calls)
        if not (await tx.execute(update.values(totals))).rowcount:
            await tx.insert_if_absent(
                model_usage,
                id=id,
                session=session,
                namespace=workload.namespace,
                policy=workload.policy,
                hour=row.hour,
                model=row.model,
                drop_at=row.hour + MODEL_USAGE_RETENTION_SECONDS,
                **totals,
            )


async def sum_session_usage(tx: Transaction, session: str) -> dict[str, UsageTotals]:
    """Return the totals of each model."""
    return await _sum_groups(tx, model_usage.c.model, model_usage.c.session == session)


async def sum_period_usage(
    tx: Transaction, namespaces: Collection[str] | None, start: int, step: int
) -> tuple[dict[int, UsageTotals], dict[str, UsageTotals], dict[str, UsageTotals]]:
    """Return the totals since `start` by step index, by policy and by model."""
    columns = model_usage.c
    condition = filter_namespaces(columns.namespace, namespaces) & (columns.hour >= start)
    return (
        await _sum_groups(tx, (columns.hour - start) // step, condition),
        await _sum_groups(tx, columns.namespace + "/" + columns.policy, condition),
        await _sum_groups(tx, columns.model, condition),
    )


async def _sum_groups(
    tx: Transaction, key: sa.ColumnElement[Any], condition: sa.ColumnElement[bool]
) -> dict[Any, UsageTotals]:
    """The result is in descending order of cost, and then of tokens."""
    names = UsageTotals.__struct_fields__
    columns = sa.select(key.label("key"), *(model_usage.c[name] for name in names)).where(condition).subquery().c
    query = sa.select(columns["key"], *(sa.func.sum(columns[name]) for name in names)).group_by(columns["key"])
    groups = [(row[0], UsageTotals(*map(int, row[1:]))) for row in await tx.fetch_rows(query)]
    return dict(sorted(groups, key=lambda group: (-group[1].microdollars, -group[1].input - group[1].output)))
