"""Queries for the shared state of tasks. `outgate.wire.task_state` describes the protocol."""

import time
from collections.abc import Collection

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from outgate.task import TaskStatus
from outgate.wire.task_state import TASK_LEASE_SECONDS, TaskEntry, TaskSnapshot, TaskSync, merge_entries
from outgate_review.db.database import Transaction
from outgate_review.db.tables import TaskRecord, budgets, draft_keys, model_usage, task_leases, tasks

# Review keeps a lease this much longer than the sidecar does, for clock differences between review's replicas.
_LEASE_MARGIN_SECONDS = 1.0
# An expired task is retained this long, for nodes whose clock is behind review's.
_CLOCK_SKEW_SECONDS = 600
_ROWS_PER_DELETE = 500
TOPIC_PREFIX = "task "

# Statements on the path of an action are built once: building one takes longer than SQLite takes to run it.
_HAS_ID = tasks.c.id == sa.bindparam("task_id")
_SELECT_RECORD = (
    sa.select(tasks.c.workload, tasks.c.record, tasks.c.drop_at, tasks.c.entries.is_not(None))
    .where(_HAS_ID)
    .with_for_update()
)
_SELECT_ENTRIES = sa.select(tasks.c.entries).where(_HAS_ID)
_UPDATE_TASK = tasks.update().where(_HAS_ID)
_SELECT_LIVE_HOLDERS = sa.select(task_leases.c.id).where(
    task_leases.c.id.in_(sa.bindparam("holders", expanding=True)), task_leases.c.drop_at > sa.bindparam("now")
)
_decode_entries = msgspec.msgpack.Decoder(tuple[TaskEntry, ...]).decode


async def renew_lease(tx: Transaction, holder: str) -> None:
    drop_at = time.time() + TASK_LEASE_SECONDS + _LEASE_MARGIN_SECONDS
    if not (await tx.execute(task_leases.update().filter_by(id=holder).values(drop_at=drop_at))).rowcount:
        await tx.insert_if_absent(task_leases, id=holder, drop_at=drop_at)


async def release_lease(tx: Transaction, holder: str) -> None:
    await tx.execute(task_leases.delete().filter_by(id=holder))


async def insert_task(tx: Transaction, id: str, workload: str, expires: float) -> None:
    await tx.insert_if_absent(
        tasks, id=id, workload=workload, record=TaskRecord(), drop_at=expires + _CLOCK_SKEW_SECONDS
    )


async def get_workload(tx: Transaction, id: str) -> str | None:
    return await tx.fetch_scalar(str, sa.select(tasks.c.workload).filter_by(id=id))


async def synchronize_task(tx: Transaction, id: str, workload: str, session: str, sync: TaskSync) -> TaskSnapshot:
    """Merge `sync` under the row's lock, and return the result. A task of another workload is reported as revoked."""
    row = (await tx.execute(_SELECT_RECORD, {"task_id": id})).first()
    stored_workload, stored_record, drop_at, has_entries = row or (workload, TaskRecord(), 0.0, False)
    if stored_workload != workload:
        return TaskSnapshot(ask=sync.ask, status="revoked")
    record: TaskRecord = stored_record
    is_unused = record.status == "active" and not (record.labels or record.holders)
    labels = sync.initial_labels | sync.labels if is_unused else sync.labels
    holders = await _filter_live_holders(tx, record.holders, sync.holder)
    if sync.starts_barrier:
        holders = {holder: holder == sync.holder and is_current for holder, is_current in holders.items()}
    if sync.mode == "load":
        holders[sync.holder] = True
    elif sync.mode == "release":
        holders.pop(sync.holder, None)
    reporters = {label: session if record.reporters.get(label, session) == session else "" for label in labels}
    record = replace(
        record,
        owner=record.owner or sync.owner,
        labels=labels | record.labels,
        reporters=record.reporters | reporters,
        holders=holders,
    )
    changes = {"record": record, "drop_at": max(drop_at, sync.expires + _CLOCK_SKEW_SECONDS)}
    entries: tuple[TaskEntry, ...] = ()
    if record.status == "active" and (sync.entries or sync.needs_entries):
        entries = await _load_entries(tx, id) if has_entries else ()
        if sync.entries:
            await tx.require_capacity()
            entries = merge_entries(*entries, *sync.entries)
            changes["entries"] = tx.root_keys.encrypt(f"task {id}", msgspec.msgpack.encode(entries))
    if row is None:
        await tx.require_capacity()
        if not await tx.insert_if_absent(tasks, id=id, workload=workload, **changes):  # Another replica was first.
            return await synchronize_task(tx, id, workload, session, sync)
    elif changes != {"record": stored_record, "drop_at": drop_at}:
        await tx.execute(_UPDATE_TASK, {"task_id": id, **changes})
    stale_holders = [holder for holder, is_current in holders.items() if not is_current and holder != sync.holder]
    # Each poll of a barrier notifies again, so a lost notification only delays it.
    _notify_holders(tx, stale_holders, sync.task)
    return TaskSnapshot(
        ask=sync.ask,
        labels=record.labels,
        own_labels=tuple(label for label, reporter in record.reporters.items() if reporter == session),
        entries=entries if sync.needs_entries else (),
        owner=record.owner,
        status=record.status,
        is_settled=not stale_holders,
        has_initial_labels=is_unused and bool(sync.initial_labels),
    )


async def stop_task(tx: Transaction, id: str, status: TaskStatus) -> None:
    """End or revoke the task, delete its entries and notify its holders. A revoked task stays revoked."""
    if row := (await tx.execute(_SELECT_RECORD, {"task_id": id})).first():
        record = replace(
            row.record,
            status="revoked" if row.record.status == "revoked" else status,
            holders=dict.fromkeys(row.record.holders, False),
        )
        await tx.execute(_UPDATE_TASK, {"task_id": id, "record": record, "entries": None})
        _notify_holders(tx, record.holders, id)


async def get_status(tx: Transaction, id: str) -> tuple[TaskStatus, int]:
    """Return the task's status, and the number of sidecars whose copy of it is valid but out of date."""
    record = await tx.fetch_scalar(TaskRecord, sa.select(tasks.c.record).filter_by(id=id)) or TaskRecord()
    holders = await _filter_live_holders(tx, record.holders, "")
    return record.status, sum(not is_current for is_current in holders.values())


async def delete_expired(tx: Transaction) -> int:
    """Delete a batch of expired tasks, leases, budgets and draft keys, and return its size."""
    deleted_count = 0
    for table in (tasks, task_leases, budgets, model_usage, draft_keys):
        is_expired = table.c.drop_at <= time.time()
        batch = sa.select(table.c.id).where(is_expired).limit(_ROWS_PER_DELETE)
        deleted_count += (await tx.execute(table.delete().where(table.c.id.in_(batch), is_expired))).rowcount
    return deleted_count


async def _filter_live_holders(tx: Transaction, holders: dict[str, bool], sender: str) -> dict[str, bool]:
    live_holders = {sender}
    if others := list(holders.keys() - live_holders):
        live_holders.update((await tx.execute(_SELECT_LIVE_HOLDERS, {"holders": others, "now": time.time()})).scalars())
    return {holder: is_current for holder, is_current in holders.items() if holder in live_holders}


async def _load_entries(tx: Transaction, id: str) -> tuple[TaskEntry, ...]:
    """Entries under a discarded root key are lost."""
    ciphertext = (await tx.execute(_SELECT_ENTRIES, {"task_id": id})).scalar()
    plaintext = ciphertext and tx.root_keys.decrypt(f"task {id}", ciphertext)
    return _decode_entries(plaintext) if plaintext else ()


def _notify_holders(tx: Transaction, holders: Collection[str], task: str) -> None:
    tx.topics.update(f"{TOPIC_PREFIX}{holder} {task}" for holder in holders)
