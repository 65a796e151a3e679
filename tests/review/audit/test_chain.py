"""Validation and storage of records, and detection of changes to review's database."""

import asyncio

import msgspec
import pytest
import sqlalchemy as sa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from outgate import events
from outgate.records import frames
from outgate.records.verifier import VerificationError, VerificationErrorKind
from outgate.wire import review as wire
from outgate_review.audit import exporter, retention
from outgate_review.db import tables
from outgate_review.keyring import get_time_micros
from tests.support.records import export_and_verify, make_read_intent
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import LinkClosedError, make_card

DAY_MICROSECONDS = 86400 * 10**6


async def execute_sql(review, *statements):
    async with review.database.write() as tx:
        return [
            await tx.execute(sa.text(statement) if isinstance(statement, str) else statement)
            for statement in statements
        ][-1]


async def create_closed_sessions(review, *names, namespace="agents", job=""):
    for name in names:
        sidecar = await review.connect_sidecar(namespace, pod=name, job=job)
        await sidecar.record_events(make_read_intent("/a"), make_read_intent("/b"))
        await sidecar.record_events(make_read_intent("/c"), events.Closed())


@on_both_databases
async def test_records_that_overlap_are_stored_once(review):
    sidecar = await review.connect_sidecar(pod="one")
    sealed = frames.split_frames(sidecar.seal_events(*[make_read_intent()] * 5, events.Closed()).frames)
    for start, end in ((0, 3), (1, 5), (0, 2), (5, 6)):
        await sidecar.send(sidecar.sign_frames(frames.advance_chain(frames.START, sealed[:start]), sealed[start:end]))
    assert [(await sidecar.receive_message(wire.RecordsAck)).seq for _ in range(4)] == [3, 5, 5, 6]
    assert (await review.connect_sidecar(pod="one")).status.stored == frames.advance_chain(frames.START, sealed)
    report = await export_and_verify(review)
    assert (report.chains, report.records, report.unclosed) == (1, 6, 0)


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda sidecar, valid: sidecar.seal_events(make_read_intent()), "leave a gap after 1"),
        (lambda sidecar, valid: replace(valid, frames=b""), "record 2 is not a whole frame"),
        (lambda sidecar, valid: replace(valid, frames=valid.frames + b"cut"), "record 3 is not a whole frame"),
        (lambda sidecar, valid: replace(valid, frames=valid.frames[:-4] + b"edit"), "do not hash to their checkpoint"),
        (lambda sidecar, valid: replace(valid, signature=b"x"), "not signed by the chain's key"),
        (
            lambda sidecar, valid: sidecar.sign_frames(frames.Position(1, bytes(32)), [valid.frames]),
            "do not continue the hash chain",
        ),
        (
            lambda sidecar, valid: sidecar.sign_frames(frames.START, [valid.frames] * 2),
            "do not continue the hash chain",
        ),
        (
            lambda sidecar, valid: sidecar.sign_frames(valid.start, [frames.encode_frame(1, b"{", b"", bytes(16))]),
            "note that cannot",
        ),
    ],
)
async def test_bad_records_close_the_link_with_the_reason_and_change_nothing(review, corrupt, reason):
    sidecar = await review.connect_sidecar()
    await sidecar.record_events(make_read_intent())
    await sidecar.send(corrupt(sidecar, sidecar.seal_events(make_read_intent())))
    with pytest.raises(LinkClosedError, match=reason):
        await sidecar.receive_message(wire.RecordsAck)
    assert (await export_and_verify(review)).records == 1


@on_both_databases
async def test_sessions_that_open_together_on_two_replicas_make_one_ledger(install):
    replicas = [await install.start_replica(), await install.start_replica()]
    await asyncio.gather(*(create_closed_sessions(replicas[number % 2], f"pod-{number}") for number in range(12)))
    report = await export_and_verify(replicas[0])
    assert (report.whole, report.chains, report.records, report.unclosed) == (True, 12, 48, 0)


@on_both_databases
async def test_paginated_export_is_complete_under_concurrent_writes(review, monkeypatch):
    monkeypatch.setattr(exporter, "PAGE_BYTES", 1000)
    monkeypatch.setattr(exporter, "_CHAINS_PER_PAGE", 2)
    await create_closed_sessions(review, "one", "two", "three", "four")
    busy = await review.connect_sidecar()
    for _ in range(5):
        await busy.record_events(*[make_read_intent()] * 500)

    async def append_records():
        for number in range(20):
            await busy.record_events(make_read_intent())
            await create_closed_sessions(review, f"later-{number}")

    report, _ = await asyncio.gather(export_and_verify(review), append_records())
    assert report.whole and report.records >= 2516


@on_both_databases
async def test_database_modification_or_deletion_is_detected(review):
    await create_closed_sessions(review, "one", "two", "three")
    audit_tables = (tables.records, tables.chains, tables.ledger)
    async with review.database.read() as tx:
        saved = {table: [row._asdict() for row in await tx.fetch_rows(table.select())] for table in audit_tables}
    record_range = next(row for row in saved[tables.records] if (row["session"], row["last"]) == ("two", 2))
    edit = tables.records.update().filter_by(session="two", last=2).values(frames=record_range["frames"][:-4] + b"edit")
    for change, expected, shown_damaged in (
        (edit, (VerificationErrorKind.FORGED, "two", 1), True),
        ("DELETE FROM records WHERE session = 'two' AND last = 4", (VerificationErrorKind.MISSING, "two", 3), True),
        ("DELETE FROM records WHERE session = 'two' AND last = 2", (VerificationErrorKind.MISSING, "two", 1), True),
        (
            "UPDATE chains SET receipt = (SELECT receipt FROM chains WHERE number = 1)",
            (VerificationErrorKind.MISPLACED, "two", None),
            True,
        ),
        ("DELETE FROM chains WHERE session = 'two'", (VerificationErrorKind.MISSING, None, None), False),
        ("DELETE FROM chains WHERE session = 'three'", (VerificationErrorKind.MISSING, None, None), False),
        ("DELETE FROM ledger", (VerificationErrorKind.MISPLACED, None, None), False),
    ):
        await execute_sql(review, change)
        error = await export_and_verify(review)
        assert (error.kind, error.session, error.seq) == expected
        entries = (await review.call_ok("GET", "/v1/sessions/two/timeline"))["entries"]
        assert any(entry["event"]["event"] == "damaged" for entry in entries) == shown_damaged
        await execute_sql(
            review, *(step for table in audit_tables for step in (table.delete(), table.insert().values(saved[table])))
        )
        assert (await export_and_verify(review)).records == 12


async def test_review_does_not_sign_over_a_forged_ledger(review):
    await create_closed_sessions(review, "one")
    line = (await execute_sql(review, tables.ledger.select())).one().line
    await create_closed_sessions(review, "two")
    forged = line.replace(b'"time":1', b'"time":2')
    await execute_sql(review, "DELETE FROM chains WHERE number = 2", tables.ledger.update().values(line=forged))
    await create_closed_sessions(review, "three")
    assert "ledger not signed by itself" in (await export_and_verify(review)).detail


async def test_a_sidecar_with_a_new_key_starts_a_second_chain_and_the_first_stays_unclosed(review, monkeypatch):
    first = await review.connect_sidecar(pod="one")
    await first.record_events(make_read_intent())
    monkeypatch.setattr(Ed25519PrivateKey, "from_private_bytes", lambda _: Ed25519PrivateKey.generate())
    second = await review.connect_sidecar(pod="one")
    assert await second.record_events(events.Closed()) == 2
    with pytest.raises(LinkClosedError, match="no longer the session's"):
        await first.record_events(make_read_intent())
    assert (await export_and_verify(review)).notes == ["session one: no closing record after record 1"]


@on_both_databases
async def test_retention_prunes_old_sessions_and_leaves_the_rest_verifiable(install, monkeypatch):
    review = await install.start_replica(audit={"retention": "10d"})

    def set_clock(days_ago):
        for module in ("chain_writer", "retention"):
            monkeypatch.setattr(
                f"outgate_review.audit.{module}.get_time_micros",
                lambda: get_time_micros() - days_ago * DAY_MICROSECONDS,
            )

    async def create_aged_sessions(days, *names, **options):
        set_clock(days)
        await create_closed_sessions(review, *names, **options)
        idle = tables.sessions.c.id.in_(names)
        await execute_sql(
            review,
            tables.sessions.update()
            .where(idle)
            .values(last_active=(get_time_micros() - days * DAY_MICROSECONDS) / 1e6),
        )

    await create_aged_sessions(30, "ancient")
    await create_aged_sessions(15, "old")
    await create_aged_sessions(15, "earlier-pod", job="long")
    await create_aged_sessions(0, "later-pod", job="long")
    await create_aged_sessions(0, "framed", "recent")
    await execute_sql(review, "UPDATE sessions SET last_active = 0 WHERE id = 'framed'")
    # The restart disconnects the sidecars. Retention would keep a connected session's opening.
    await review.stop()
    review = await install.start_replica(audit={"retention": "10d"})
    await retention.apply_retention(review.context)
    report = await export_and_verify(review)
    assert (report.whole, report.chains, report.pruned, report.records, report.unclosed) == (True, 5, 1, 16, 0)
    retained = {"earlier-pod", "later-pod", "framed", "recent"}
    assert {row.session for row in await execute_sql(review, "SELECT session FROM records")} == retained
    assert {session["id"] for session in await review.list_sessions()} == retained | {"old"}
    assert {entry["session"] for entry in (await review.call_ok("GET", "/v1/records?rule=read"))["entries"]} == retained
    [started] = (await review.call_ok("GET", "/v1/sessions/old/timeline"))["entries"]
    assert started["event"]["pruned"] == 4

    await create_closed_sessions(review, "old")
    assert (await export_and_verify(review)).records == 20
    await execute_sql(review, "DELETE FROM chains WHERE number = 2")
    assert isinstance(await export_and_verify(review), VerificationError)


async def test_retention_deletes_cards_of_pruned_sessions(install, monkeypatch):
    review = await install.start_replica(audit={"retention": "1d"})
    sidecar = await review.connect_sidecar()
    await review.submit_vote(id := await sidecar.submit_card(make_card()))
    await sidecar.record_events(events.Closed())
    monkeypatch.setattr(retention, "get_time_micros", lambda: get_time_micros() + 3 * DAY_MICROSECONDS // 2)
    await retention.apply_retention(review.context)
    assert (await review.call_api("GET", f"/v1/approvals/{id}"))[0] == 404


@pytest.mark.parametrize(
    ("audit", "cause"),
    [
        ({"retention": "5m"}, "minimum is 1h"),
        ({"auditors": ["x"]}, "keygen"),
        ({"reviewReads": False}, "at least one auditor"),
    ],
)
async def test_settings_that_would_lose_evidence_are_refused(install, audit, cause):
    with pytest.raises(msgspec.ValidationError, match=cause):
        await install.start_replica(audit=audit)
