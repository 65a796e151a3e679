"""Queries for the budget counters that pods share. A charge is checked and applied under the counters' row locks."""

import time

import sqlalchemy as sa

from outgate.wire.task_state import JOB_COUNTER_PREFIX, ChargeReply, ChargeRequest
from outgate_review.db.database import Transaction
from outgate_review.db.tables import budgets


async def apply_charges(tx: Transaction, namespace: str, policy: str, job: str, request: ChargeRequest) -> ChargeReply:
    """A task's counter applies under every policy in `namespace`, a Job's in `job`, and others in `policy`."""
    now = time.time()
    scopes = {"task/": "", JOB_COUNTER_PREFIX: f"job {job}"}
    ids = [
        f"{namespace}/{scopes.get(charge.name.partition('/')[0] + '/', policy)}/{charge.name}"
        for charge in request.charges
    ]
    counts_by_id: dict[str, dict[int, int]] = {}
    for id in sorted(set(ids)):  # A fixed locking order prevents deadlock.
        query = sa.select(budgets.c.counts).filter_by(id=id).with_for_update()
        while (counts := await tx.fetch_scalar(dict[int, int], query)) is None:
            await tx.insert_if_absent(budgets, id=id, counts={}, drop_at=now)
        counts_by_id[id] = {expires_at: count for expires_at, count in counts.items() if expires_at > now}
    charges = list(zip(ids, request.charges, strict=True))
    remaining = tuple(charge.limit - sum(counts_by_id[id].values()) for id, charge in charges)
    if request.mode != "force":
        for index, charge in enumerate(request.charges):
            if remaining[index] < max(charge.amount, 1):
                return ChargeReply(ask=request.ask, remaining=remaining, exceeded=index)
    for id, charge in charges if request.mode != "check" else ():
        if charge.amount:
            counts = counts_by_id[id]
            counts[charge.expires_at] = counts.get(charge.expires_at, 0) + charge.amount
            await tx.execute(budgets.update().filter_by(id=id).values(counts=counts, drop_at=max(counts)))
    return ChargeReply(ask=request.ask, remaining=remaining)
