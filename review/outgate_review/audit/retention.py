"""Applies `audit.retention`. A pruned chain keeps its opening and a `pruned` receipt for a second retention period.

Age comes from review's signed receipts, so that write access to the database cannot cause records to be pruned.

A session is pruned in two steps: one transaction signs its receipts and marks it, then small ones delete its data. The
mark is removed last, so the next pass finishes what a killed one began. A connected session keeps its opening and its
row, so that it stays listed and revocable: each replica marks its own connections at the start of every pass.

Reference: Records / Pruning

A session is pruned once it, and every other pod of its Job, has written nothing for `audit.retention`. Its records and
cards are deleted, and review signs a receipt that keeps the rest verifiable. After twice that time its opening is
deleted too, oldest first, unless it is still connected. The history of what people did is kept for the same period.
Locks and revocations stay. Interrupted pruning resumes at the next start, and an export that pruning overtakes still
verifies.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import batched

from msgspec.structs import replace

from outgate.model.base import parse_duration
from outgate.records import export_format
from outgate_review.context import ReviewContext
from outgate_review.db import chains, policies, retention
from outgate_review.db.database import Transaction
from outgate_review.keyring import get_time_micros

_BATCH_SIZE = 200


async def apply_retention(context: ReviewContext) -> float:
    """Prune expired sessions, openings and history. Return the delay in seconds before the next run."""
    if not context.config.audit.retention:
        return 3600
    period = parse_duration(context.config.audit.retention)
    now = get_time_micros() / 1e6
    cutoff, after = now - period, ""
    for linked in batched(list(context.linked_sessions), _BATCH_SIZE, strict=False):
        async with context.database.write() as tx:
            await retention.mark_linked(tx, linked, now)
    async with context.database.read() as tx:
        interrupted = await retention.list_partly_pruned(tx)
    for session in interrupted:
        await _delete_in_batches(context, partial(retention.delete_pruned_batch, session=session))
    while True:
        async with context.database.read() as tx:
            idle = await retention.list_idle_sessions(tx, cutoff, after, _BATCH_SIZE)
        if not idle:
            break
        for after in idle:
            await _prune_session(context, after, cutoff)
    while await _delete_openings(context, cutoff - period):
        pass
    await _delete_in_batches(context, partial(retention.delete_history, cutoff=cutoff))
    async with context.database.write() as tx:
        await policies.delete_unreferenced_versions(tx, cutoff)
    return min(3600, period / 2)


async def _prune_session(context: ReviewContext, session: str, cutoff: float) -> None:
    keyring, receipts = context.keyring, {}
    async with context.database.write() as tx:
        _, _, rows = await chains.lock_session(tx, session)
        for row in rows:
            chain = keyring.verify_chain(row.opening, row.receipt)
            if not chain or chain[0].session != session or (receipt := chain[1]).time / 1e6 >= cutoff:
                return
            receipts[row.number] = keyring.sign(replace(receipt, after=receipt.seq, base=receipt.hash, pruned=True))
        if not receipts:
            return
        await chains.set_receipts(tx, receipts, pruned=True)
        await retention.start_pruning(tx, session)
    await _delete_in_batches(context, partial(retention.delete_pruned_batch, session=session))


async def _delete_in_batches(context: ReviewContext, delete_batch: Callable[[Transaction], Awaitable[bool]]) -> None:
    """Use a transaction for each batch, so that a long deletion blocks neither records nor a user's lock."""
    has_more = True
    while has_more:
        async with context.database.write() as tx:
            has_more = await delete_batch(tx)


async def _delete_openings(context: ReviewContext, cutoff: float) -> bool:
    """Delete a batch of openings from the start of the ledger, leaving no gap. Return whether any was deleted."""
    keyring = context.keyring
    async with context.database.write() as tx:
        line, newest = await chains.lock_ledger(tx)
        if not (original := keyring.trusted_keys.parse_verified(line, export_format.Ledger)):
            return False
        ledger = original
        for row in await chains.list_chains(tx, "", "", ledger.after, newest, _BATCH_SIZE):
            if not (chain := keyring.verify_chain(row.opening, row.receipt)):
                break
            opening, receipt = chain
            is_empty = receipt.pruned and receipt.after == receipt.seq and receipt.time / 1e6 < cutoff
            if not is_empty or opening.number != ledger.after + 1 or not await retention.delete_chain(tx, row, cutoff):
                break
            ledger = replace(ledger, time=get_time_micros(), after=opening.number, base=receipt.opening)
        if ledger is not original:
            await chains.set_ledger(tx, keyring.sign(ledger))
    return ledger is not original
