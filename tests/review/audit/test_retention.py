"""Retention that is interrupted, overlaps a reader, meets a connected sidecar, or runs on a full volume."""

import io
import subprocess
import time

import pytest
import sqlalchemy as sa

from outgate import events
from outgate.records.export_format import TrustedKeys
from outgate.records.keys import parse_review_keys
from outgate.records.verifier import VerificationError, VerificationErrorKind, Verifier
from outgate.wire import review as wire
from outgate_review.audit import exporter, retention
from outgate_review.db import records, tables
from outgate_review.db import retention as retention_queries
from outgate_review.keyring import get_time_micros
from outgate_review.sidecars import link_handler
from tests.support.prerequisites import require_root, wait_until
from tests.support.records import export_and_verify, make_read_intent, verify_export
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import LinkClosedError

RETENTION = {"retention": "1d"}


@pytest.fixture
async def review(install):
    return await install.start_replica(audit=RETENTION)


@pytest.fixture
def apply_retention(monkeypatch):
    async def apply_after_days(review, days):
        with monkeypatch.context() as patch:
            patch.setattr(retention, "get_time_micros", lambda: get_time_micros() + int(days * 86400e6))
            await retention.apply_retention(review.context)

    return apply_after_days


async def create_ended_session(review, pod):
    sidecar = await review.connect_sidecar(pod=pod)
    for event in (make_read_intent(), make_read_intent(), events.Closed()):
        await sidecar.record_events(event)
    await sidecar.close()
    await wait_until(lambda: pod not in review.context.linked_sessions)


async def get_usage(review):
    """Return the number of stored ranges, and the bytes that count towards the quota."""
    async with review.database.read() as tx:
        range_count = await tx.fetch_scalar(int, sa.select(sa.func.count()).select_from(tables.records))
        return range_count, await tx.fetch_scalar(int, sa.select(sa.func.sum(tables.sessions.c.bytes)))


@on_both_databases
async def test_next_pass_finishes_interrupted_pruning(install, review, apply_retention, monkeypatch):
    await create_ended_session(review, "one")
    monkeypatch.setattr(retention_queries, "_ROWS_PER_DELETE", 1)
    delete_batch, calls = retention_queries.delete_pruned_batch, []

    async def fail_second_batch(tx, session):
        calls.append(session)
        if len(calls) == 2:
            raise InterruptedError
        return await delete_batch(tx, session)

    monkeypatch.setattr(retention_queries, "delete_pruned_batch", fail_second_batch)
    with pytest.raises(Exception, match="cannot use its database"):
        await apply_retention(review, 1.5)
    range_count, stored_bytes = await get_usage(review)
    assert (range_count, stored_bytes > 0) == (2, True)
    await review.stop()
    review = await install.start_replica(audit=RETENTION)
    await apply_retention(review, 0)
    assert await get_usage(review) == (0, 0)


@on_both_databases
@pytest.mark.parametrize(("days", "chain_count"), [(1.5, 3), (2.5, 1)])
async def test_export_that_overlaps_pruning_verifies(review, apply_retention, monkeypatch, days, chain_count):
    for pod in ("one", "two", "three"):
        await create_ended_session(review, pod)
    monkeypatch.setattr(exporter, "PAGE_BYTES", 1)
    queries = ("", "session=one")
    first_pages = [await review.call_ok("GET", f"/v1/export?{query}") for query in queries]
    await apply_retention(review, days)
    pem = await review.call_ok("GET", "/v1/audit-key")
    for page, expected_count in zip(first_pages, (chain_count, 1), strict=True):
        export = page["lines"].encode() + await review.fetch_export(f"cursor={page['cursor']}")
        report = verify_export(export, pem)
        assert (report.chains, report.pruned, report.records, report.unclosed) == (expected_count, expected_count, 1, 0)
        lines = export.splitlines(keepends=True)
        for index in range(len(lines)):
            assert isinstance(verify_export(b"".join(lines[:index] + lines[index + 1 :]), pem), VerificationError)


async def test_timeline_that_overlaps_pruning_reports_no_damage(review, apply_retention, monkeypatch):
    await create_ended_session(review, "one")
    list_ranges = records.list_session_ranges

    async def prune_then_list(*arguments):
        await apply_retention(review, 1.5)
        return await list_ranges(*arguments)

    monkeypatch.setattr(records, "list_session_ranges", prune_then_list)
    [entry] = (await review.call_ok("GET", "/v1/sessions/one/timeline"))["entries"]
    assert entry["event"]["pruned"] == 3


async def test_includes_names_retention_when_the_opening_was_dropped(review, apply_retention):
    hashes = []
    for pod in ("one", "two"):
        await create_ended_session(review, pod)
        hashes.append((await export_and_verify(review)).ledger)
    await apply_retention(review, 2.5)
    export = await review.fetch_export()
    keys = TrustedKeys(parse_review_keys(await review.call_ok("GET", "/v1/audit-key")))
    assert Verifier(io.BytesIO(export), keys).verify(hashes[1]).whole
    with pytest.raises(VerificationError, match="retention has dropped the first 2") as error:
        Verifier(io.BytesIO(export), keys).verify(hashes[0])
    assert error.value.kind is VerificationErrorKind.UNDECIDABLE


@on_both_databases
async def test_idle_connected_session_stays_listed_readable_and_revocable(
    install, review, apply_retention, monkeypatch
):
    other_replica = await install.start_replica(audit=RETENTION)
    sidecar = await review.connect_sidecar(pod="idle")
    await sidecar.record_events(make_read_intent("/before"))
    for replica in (review, other_replica):
        await apply_retention(replica, 2.5)
    assert [session["id"] for session in await other_replica.list_sessions()] == ["idle"]
    later = time.time_ns() + 3 * 86400 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    await sidecar.record_events(make_read_intent("/after"))
    [entry] = (await review.call_ok("GET", "/v1/records?rule=read"))["entries"]
    assert entry["event"]["target"].endswith("/after")
    await other_replica.revoke_session("idle")
    await sidecar.receive_message(wire.SessionStatus, revoked=True)


@pytest.fixture
def small_volume(tmp_path):
    require_root()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", tmp_path], check=True)
    yield
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_reserve_keeps_lock_revoke_startup_and_pruning_working(
    small_volume, install, apply_retention, monkeypatch
):
    monkeypatch.setattr(link_handler, "QUOTA_BACKOFF_SECONDS", 0)
    review = await install.start_replica(audit=RETENTION)
    await create_ended_session(review, "first")

    async def fill_volume(size):
        while True:
            sidecar = await review.connect_sidecar()
            await sidecar.record_events(make_read_intent("/" + "x" * size))
            await sidecar.close()

    for size in (100_000, 0):
        with pytest.raises(LinkClosedError, match=r"storage is|could not store"):
            await fill_volume(size)
    await review.stop()
    review = await install.start_replica(audit=RETENTION)
    sidecar = await review.connect_sidecar(pod="first")
    for _ in range(10):
        await review.lock()
        await review.unlock()
    await review.revoke_session("first")
    await sidecar.receive_message(wire.SessionStatus, revoked=True)
    await review.call_ok("GET", "/v1/records?limit=1")
    await apply_retention(review, 1.5)
    assert await get_usage(review) == (0, 0)
    await (await review.connect_sidecar()).record_events(make_read_intent("/" + "x" * 100_000))
