"""Queries for the labels and usage of sessions, and each job's totals, which are updated under a row lock."""

import time
from collections.abc import Collection

import msgspec
import sqlalchemy as sa

from outgate.events import UsageCounts
from outgate.trace import LabelSource
from outgate_review.db.database import Transaction
from outgate_review.db.tables import families, sessions
from outgate_review.schemas import Workload

# Expired counts are retained this long, for nodes whose clock is behind review's.
_CLOCK_SKEW_SECONDS = 600


class JobTotals(msgspec.Struct, frozen=True):
    """A job's labels and usage, and the share that `session` contributed."""

    session: str
    started: float
    unclosed: bool
    labels: dict[str, LabelSource]
    spent: UsageCounts
    own_labels: dict[str, LabelSource]
    own_spent: UsageCounts


def get_topic(job: str) -> str:
    return f"family {job}"


async def register_job(tx: Transaction, session: str) -> str | None:
    """Create the totals of the session's job and return its id, or None if the pod does not belong to a Job."""
    [row] = await tx.fetch_rows(sa.select(sessions.c.family, sessions.c.started).filter_by(id=session))
    if row.family == session:
        return None
    await insert_jobs(tx, {row.family: row.started})
    return str(row.family)


async def insert_jobs(tx: Transaction, start_times: dict[str, float]) -> None:
    await tx.insert_absent_rows(families, [{"id": job, "started": started} for job, started in start_times.items()])


async def add_usage(
    tx: Transaction, session: str, job: str | None, labels: dict[str, LabelSource], spent: UsageCounts
) -> None:
    """Merge a cumulative report. The first source of a label and the larger count win, so reports may be replayed."""
    job_rows = await tx.fetch_rows(sa.select(families).filter_by(id=job).with_for_update()) if job else []
    [session_row] = await tx.fetch_rows(
        sa.select(sessions.c.labels, sessions.c.spent).filter_by(id=session).with_for_update()
    )
    increase = combine_spending(spent, session_row.spent, -1)
    if not increase and labels.keys() <= session_row.labels.keys():
        return
    for table, id, row in [
        (sessions, session, session_row),
        *((families, job_row.id, job_row) for job_row in job_rows),
    ]:
        changes = {"labels": labels | row.labels, "spent": combine_spending(row.spent, increase, 1)}
        await tx.execute(table.update().filter_by(id=id).values(changes))
    tx.topics.update(get_topic(job_row.id) for job_row in job_rows)


def combine_spending(first: UsageCounts, second: UsageCounts, sign: int) -> UsageCounts:
    """Return `first + sign * second`, without expired or non-positive counts."""
    cutoff, result = time.time() - _CLOCK_SKEW_SECONDS, {}
    for counter in first.keys() | second.keys():
        first_counts, second_counts = first.get(counter, {}), second.get(counter, {})
        counts = {
            expiry: first_counts.get(expiry, 0) + sign * second_counts.get(expiry, 0)
            for expiry in first_counts.keys() | second_counts.keys()
        }
        if unexpired := {expiry: count for expiry, count in counts.items() if count > 0 and not 0 < expiry < cutoff}:
            result[counter] = unexpired
    return result


async def get_job_totals(tx: Transaction, ids: Collection[str]) -> dict[str, JobTotals]:
    """Return the job's totals and the session's own share, from one snapshot, for each session that has a job."""
    session_columns = (
        sessions.c.id.label("session"),
        sessions.c.labels.label("own_labels"),
        sessions.c.spent.label("own_spent"),
    )
    query = sa.select(families, *session_columns).join(sessions, sessions.c.family == families.c.id)
    return {row.session: row for row in await tx.fetch_structs(JobTotals, query.where(sessions.c.id.in_(ids)))}


async def list_unclosed_sessions(tx: Transaction, job: str) -> dict[str, Workload]:
    """Return the job's sessions that have no closing record, or none if the job is already marked unclosed."""
    query = sa.select(sessions.c.id, sessions.c.workload).filter_by(family=job, closed=False)
    return dict(
        await tx.fetch_rows(query.join(families, families.c.id == sessions.c.family).where(~families.c.unclosed))
    )


async def mark_unclosed(tx: Transaction, job: str, session: str) -> None:
    """Mark the job as having a session that terminated unclosed, unless its closing record has since arrived."""
    unclosed = sa.exists().where(sessions.c.id == session, ~sessions.c.closed)
    await tx.execute(families.update().where(families.c.id == job, unclosed).values(unclosed=True))
    tx.topics.add(get_topic(job))
