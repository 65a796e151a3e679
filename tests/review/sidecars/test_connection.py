import asyncio
import time

import aiohttp
import asyncpg
import pytest

from outgate import events
from outgate.card import MAX_CARD_BODY_BYTES
from outgate.events import ApprovalStatus
from outgate.task import Task
from outgate.wire import review as wire
from outgate_review.approvals import submission
from tests.support.prerequisites import wait_until
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import FakeSidecar, LinkClosedError, make_card

READ = events.Intent("GET https://api.example.test/", "read", None)


def make_approved_intent(approval):
    return events.Intent("POST https://api.example.test/", "comment", None, approval=approval)


async def test_a_sidecar_needs_a_known_token_and_its_own_policy(review):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
        await FakeSidecar().connect(review.url, "unknown")
    assert refused.value.status == 401
    await review.connect_sidecar(pod="one")
    with pytest.raises(LinkClosedError, match='bound to the policy "ci-fixer", not "admin"'):
        await FakeSidecar().connect(review.url, "one", "admin")


async def test_a_sidecar_that_reconnects_cannot_change_its_task(review):
    await review.connect_sidecar(pod="one", task=Task(principal="alice"))
    await review.connect_sidecar(pod="one", task=Task(principal="nobody"))
    assert [session["task"] for session in await review.list_sessions()] == [{"principal": "alice"}]


@pytest.mark.parametrize(
    ("message", "reason"),
    [({"type": "hold", "card": {"id": "../x"}}, "card.id"), ({"type": "answer"}, "Invalid value")],
)
async def test_a_bad_message_closes_the_link_with_the_reason(review, message, reason):
    sidecar = await review.connect_sidecar()
    await sidecar.send(message)
    with pytest.raises(LinkClosedError, match=reason):
        await sidecar.receive_message(wire.RecordsAck)


async def test_one_sidecars_gap_does_not_fail_the_others_in_its_commit(review):
    bad, *good = [await review.connect_sidecar() for _ in range(5)]
    bad.seal_events(READ)
    await asyncio.gather(bad.send(bad.seal_events(READ)), *(sidecar.record_events(READ, READ) for sidecar in good))
    assert sorted(session["records"] for session in await review.list_sessions()) == [0, 2, 2, 2, 2]


@on_both_databases
async def test_card_survives_restart_and_its_result_is_resent(install):
    review, card = await install.start_replica(), make_card(body=b"hello")
    await (await review.connect_sidecar(pod="one")).submit_card(card)
    await review.stop()
    review = await install.start_replica()
    assert (await review.wait_for_card())["body"]["text"] == "hello"
    await review.submit_vote(card.id)
    for _ in range(2):
        sidecar = await review.connect_sidecar(pod="one")
        await sidecar.submit_card(card)
        assert await sidecar.wait_for_answer(card.id) == wire.ApprovalAnswer(
            card.id, ApprovalStatus.APPROVED, ("alice",)
        )
    assert await review.list_pending() == []


async def test_an_approval_is_not_given_to_another_session_or_another_action(review):
    owner, other, card = await review.connect_sidecar(), await review.connect_sidecar(), make_card()
    await review.submit_vote(await owner.submit_card(card))
    assert (await owner.wait_for_answer(card.id)).status is ApprovalStatus.APPROVED
    for sidecar, forged in ((other, card), (owner, make_card(id=card.id))):
        assert (await sidecar.wait_for_answer(await sidecar.submit_card(forged))).status is ApprovalStatus.DENIED
    await other.record_events(make_approved_intent(card.id))
    assert (await review.get_card(card.id))["fate"] is None


@pytest.mark.parametrize(
    "fields",
    [
        {"target": "x" * submission.MAX_CARD_TEXT_LENGTH},
        {"details": (("", ""),) * (submission.MAX_DETAILS + 1)},
        {"body": bytes(MAX_CARD_BODY_BYTES + 1)},
    ],
)
async def test_card_over_a_limit_is_denied_instead_of_truncated(review, fields):
    sidecar = await review.connect_sidecar()
    answer = await sidecar.wait_for_answer(await sidecar.submit_card(make_card(**fields)))
    assert answer.status is ApprovalStatus.DENIED
    assert "the card has over" in answer.comment
    assert await review.list_pending() == []


async def test_pending_cards_are_capped_for_each_session(review, monkeypatch):
    monkeypatch.setattr(submission, "MAX_PENDING_PER_SESSION", 2)
    sidecar = await review.connect_sidecar()
    ids = [await sidecar.submit_card(make_card()) for _ in range(3)]
    assert "already has 2" in (await sidecar.wait_for_answer(ids[2])).comment
    await (await review.connect_sidecar()).submit_card(make_card())
    assert len(await review.list_pending()) == 3


async def test_card_expiry_is_capped_by_expires_after(review):
    await (await review.connect_sidecar()).submit_card(make_card({"expiresAfter": "1m"}, expires=1e300))
    assert (await review.wait_for_card())["expires"] <= time.time() + 60


@on_both_databases
async def test_a_card_shows_whether_its_action_was_sent(review):
    sidecar = await review.connect_sidecar(pod="one")
    completed, failed, crashed, expired, unused, admitted = ids = [
        await sidecar.submit_card(make_card()) for _ in range(6)
    ]
    for id in ids:
        await review.submit_vote(id)
    waiting = await sidecar.submit_card(make_card())

    async def get_execution_status(id):
        execution = (await review.get_card(id))["fate"]
        return execution and (execution["state"], execution["status"], execution["fault"])

    intent = await sidecar.record_events(READ, make_approved_intent(completed))
    assert await get_execution_status(completed) == ("sent", None, None)
    sealer, sidecar = sidecar.sealer, await review.connect_sidecar(pod="one")
    sidecar.sealer = sealer
    await sidecar.record_events(events.Outcome(intent - 1, 200, 0, 0), events.Outcome(intent, 201, 0, 0))
    await sidecar.record_events(
        make_approved_intent(failed),
        events.Outcome(sidecar.seq + 1, None, 0, 0, "reset"),
        make_approved_intent(crashed),
    )
    await sidecar.record_events(events.Opened("ci-fixer", "1", 1), events.Dropped(expired), events.Admitted(admitted))
    assert await get_execution_status(unused) is None
    await sidecar.record_events(events.Closed())
    assert [await get_execution_status(id) for id in ids] == [
        ("finished", 201, None),
        ("finished", None, "reset"),
        ("unknown", None, None),
        ("unused", None, None),
        ("unused", None, None),
        ("admitted", None, None),
    ]
    assert (await review.get_card(waiting))["comment"] == "The session ended."
    assert (await review.list_sessions())[0]["state"] == "ended"


async def test_a_sidecars_record_cannot_approve_a_card(review):
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card())
    await sidecar.record_events(events.Answered(id, ApprovalStatus.APPROVED, time.time(), ("alice",)))
    assert (await review.get_card(id))["status"] == "expired"


async def test_heartbeats_renew_the_lease(install):
    sidecar = await (await install.start_replica(lease="300ms")).connect_sidecar()
    assert [(await sidecar.receive_message(wire.SessionStatus)).lease for _ in range(2)] == [0.3, 0.3]


@on_both_databases
async def test_lock_applies_only_to_its_scope_on_every_replica(install):
    first_replica, second_replica = await install.start_replica(), await install.start_replica()
    sidecars = [await second_replica.connect_sidecar(*scope) for scope in (("a", "x"), ("a", "y"), ("b", "x"))]
    for count, scope in enumerate((("a", "x"), ("a",), ()), 1):
        await first_replica.lock(*scope)
        for sidecar in sidecars[:count]:
            await sidecar.receive_message(wire.SessionStatus, locked=True)
        assert [lock["sessions"] for lock in await second_replica.call_ok("GET", "/v1/locks")] == [count]
        assert [session["state"] for session in await second_replica.list_sessions()].count("locked") == count
        assert (await second_replica.connect_sidecar("a", "x", pod=sidecars[0].session)).status.locked
        await first_replica.unlock(*scope)
        for sidecar in sidecars[:count]:
            await sidecar.receive_message(wire.SessionStatus, locked=False)
    for sidecar in sidecars:
        await sidecar.record_events(READ)
        assert not any(status.locked for status in sidecar.list_unread(wire.SessionStatus))


async def test_unlock_leaves_a_wider_lock_in_effect(review):
    await review.lock("agents")
    await review.lock("agents", "ci-fixer")
    await review.unlock("agents", "ci-fixer")
    assert (await review.connect_sidecar()).status.locked
    assert (await review.call_api("POST", "/v1/unlock", {"namespace": ""}))[0] == 404


@on_both_databases
async def test_a_revocation_covers_the_jobs_other_and_later_pods_on_every_replica(install):
    first_replica, second_replica = await install.start_replica(), await install.start_replica()
    first, second, unrelated = (
        await second_replica.connect_sidecar(job="fix"),
        await second_replica.connect_sidecar(job="fix"),
        await second_replica.connect_sidecar(job="other"),
    )
    id = await second.submit_card(make_card())
    await first_replica.revoke_session(first.session)
    await first.receive_message(wire.SessionStatus, revoked=True)
    await second.receive_message(wire.SessionStatus, revoked=True)
    assert (await second.wait_for_answer(id)).status is ApprovalStatus.DENIED
    later = await first_replica.connect_sidecar(job="fix")
    assert later.status.revoked
    assert (await later.wait_for_answer(await later.submit_card(make_card()))).status is ApprovalStatus.DENIED
    assert not (await first_replica.connect_sidecar(pod=unrelated.session)).status.revoked


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_replica_receives_lock_after_database_drops_its_connections(install):
    review = await install.start_replica()
    sidecar = await review.connect_sidecar()
    admin = await asyncpg.connect(install.database)
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
    await admin.execute(f"SELECT pg_terminate_backend(pid, 5000) {others}")
    await admin.close()
    await (await install.start_replica()).lock()
    await sidecar.receive_message(wire.SessionStatus, locked=True)

    async def is_serving():
        return (await review.call_api("GET", "/v1/locks"))[0] == 200

    await wait_until(is_serving)
