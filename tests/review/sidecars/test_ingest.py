"""A session's record ingestion is not blocked by other sessions."""

import asyncio

import pytest

from outgate import events
from outgate.wire import review as wire
from outgate_review.db import approvals, chains
from tests.support.prerequisites import wait_until
from tests.support.records import export_and_verify, make_read_intent
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import LinkClosedError, make_card

on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)
# Below the transaction timeout, after which PostgreSQL would release the locks.
TIMEOUT_SECONDS = 8


@on_postgres
async def test_a_session_whose_row_is_locked_delays_only_itself(review):
    locked, other = await review.connect_sidecar(), await review.connect_sidecar()
    async with review.database.write() as tx, asyncio.timeout(TIMEOUT_SECONDS):
        await chains.lock_session(tx, locked.session)
        await locked.send(locked.seal_events(make_read_intent()))
        for _ in range(3):
            await other.record_events(make_read_intent())
        assert not locked.list_unread(wire.RecordsAck)
    await locked.receive_message(wire.RecordsAck, seq=1)
    assert (await export_and_verify(review)).records == 4


@on_postgres
async def test_a_record_that_waits_for_its_card_delays_only_itself(review):
    waiting, other = await review.connect_sidecar(), await review.connect_sidecar()
    id = await waiting.submit_card(make_card())
    async with review.database.write() as tx, asyncio.timeout(TIMEOUT_SECONDS):
        await approvals.get_approval(tx, id, lock=True)
        await waiting.send(waiting.seal_events(events.Dropped(id)))
        for _ in range(3):
            await other.record_events(make_read_intent())
        assert not waiting.list_unread(wire.RecordsAck)
    await waiting.receive_message(wire.RecordsAck, seq=1)
    assert (await review.get_card(id))["status"] == "expired"


@on_both_databases
async def test_a_batch_that_fails_in_the_database_fails_alone(review):
    bad, *good = [await review.connect_sidecar() for _ in range(5)]
    id = await bad.submit_card(make_card())
    async with review.database.write() as tx:
        await tx.connection.exec_driver_sql("ALTER TABLE notices RENAME TO broken")
    await asyncio.gather(
        good[0].record_events(make_read_intent()),
        bad.send(bad.seal_events(events.Dropped(id))),
        *(s.record_events(make_read_intent()) for s in good[1:]),
    )
    with pytest.raises(LinkClosedError, match="could not store"):
        await bad.receive_message(wire.RecordsAck)
    assert (await export_and_verify(review)).records == 4


@on_both_databases
async def test_records_and_locks_do_not_queue_behind_new_sessions(review, monkeypatch):
    running, opened, lock_ledger = await review.connect_sidecar("first"), [], chains.lock_ledger
    delay_seconds = 0.2

    async def lock_ledger_slowly(tx):
        ledger = await lock_ledger(tx)
        await asyncio.sleep(delay_seconds)
        opened.append(ledger)
        return ledger

    monkeypatch.setattr(chains, "lock_ledger", lock_ledger_slowly)
    connections = asyncio.gather(*(review.connect_sidecar() for _ in range(40)))
    await wait_until(lambda: opened)
    await asyncio.gather(running.record_events(make_read_intent()), review.lock("first"))
    opened_count, delay_seconds = len(opened), 0
    await connections
    assert opened_count < 25


@on_both_databases
async def test_two_links_of_one_session_can_share_a_commit(review):
    first, second = await review.connect_sidecar(pod="one"), await review.connect_sidecar(pod="one")
    early, late = first.seal_events(make_read_intent()), first.seal_events(make_read_intent())
    both = wire.Records(early.start, early.frames + late.frames, late.end, late.signature)
    await asyncio.gather(first.send(early), second.send(both))
    await second.receive_message(wire.RecordsAck, seq=2)
    assert (
        [session["records"] for session in await review.list_sessions()]
        == [(await export_and_verify(review)).records]
        == [2]
    )
