import asyncio

import msgspec
import pytest

from outgate.events import ApprovalStatus
from outgate.model.approvals import Approvals
from outgate.task import Task
from outgate.wire import review as wire
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import make_card


async def test_denial_comment_reaches_sidecar_and_session_stays_open(review):
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card())
    await review.submit_vote(id, "deny", "Use the staging repository.")
    assert await sidecar.wait_for_answer(id) == wire.ApprovalAnswer(
        id, ApprovalStatus.DENIED, ("alice",), "Use the staging repository."
    )
    assert (await review.list_sessions())[0]["state"] == "open"


@pytest.mark.parametrize(("terms", "decision"), [({}, "stop"), ({"onDeny": "endSession"}, "deny")])
async def test_stop_revokes_session_before_the_denial_and_denies_its_other_cards(review, terms, decision):
    sidecar = await review.connect_sidecar()
    id, other = await sidecar.submit_card(make_card(terms)), await sidecar.submit_card(make_card())
    await review.submit_vote(id, decision, "Hijacked.")
    assert (await sidecar.wait_for_answer(id)).status is ApprovalStatus.DENIED
    assert sidecar.list_unread(wire.SessionStatus)[-1].revoked
    assert (await sidecar.wait_for_answer(other)).status is ApprovalStatus.DENIED
    assert (await review.list_sessions())[0]["revoked"]["comment"] == "Hijacked."


@on_both_databases
async def test_quorum_requires_distinct_users(install):
    review = await install.start_replica(people=[{"name": "alice@example.test", "aliases": ["alice"]}])
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card({"quorum": 2}))
    assert (await review.submit_vote(id))["status"] == "pending"
    aliases = ["alice", "ALICE ", "alice@example.test"]
    assert [await review.submit_rejected_vote(id, user=name) for name in aliases] == ["repeated"] * 3
    await review.submit_vote(id, user="bob")
    assert await sidecar.wait_for_answer(id) == wire.ApprovalAnswer(id, ApprovalStatus.APPROVED, ("alice", "bob"))
    assert await review.list_refusals() == [(name, "repeated") for name in aliases]


@pytest.mark.parametrize("denier", ["alice", "bob"])
async def test_one_denial_overrides_an_incomplete_quorum(review, denier):
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card({"quorum": 2}))
    await review.submit_vote(id)
    await review.submit_vote(id, "deny", user=denier)
    assert await sidecar.wait_for_answer(id) == wire.ApprovalAnswer(id, ApprovalStatus.DENIED, (denier,))


async def test_only_the_policys_approvers_answer(install):
    review = await install.start_replica(people=[{"name": "dave", "groups": ["sre"]}])
    id = await (await review.connect_sidecar()).submit_card(
        make_card({"approvers": {"users": ["bob"], "groups": ["sre"]}, "quorum": 3})
    )
    for decision in ("approve", "deny", "stop"):
        assert await review.submit_rejected_vote(id, decision, user="eve", groups=["dev"]) == "not-approver"
    await review.submit_vote(id, user="bob")
    await review.submit_vote(id, user="carol", groups=["sre"])
    assert (await review.submit_vote(id, user="dave"))["status"] == "approved"
    assert await review.list_refusals() == [("eve", "not-approver")] * 3


async def test_excluded_principal_can_deny_but_not_approve(review):
    sidecar = await review.connect_sidecar(task=Task(principal="Alice"))
    id = await sidecar.submit_card(make_card({"excludePrincipal": True}))
    assert await review.submit_rejected_vote(id) == "own-task"
    assert (await review.submit_vote(id, "deny"))["status"] == "denied"
    assert (await review.submit_vote(await sidecar.submit_card(make_card())))["status"] == "approved"


async def test_agent_cannot_vote_on_its_own_card(review):
    id = await (await review.connect_sidecar()).submit_card(make_card())
    assert await review.submit_rejected_vote(id, user="system:serviceaccount:agents:ci-fixer") == "not-approver"


@on_both_databases
async def test_expiry_is_a_denial_and_a_late_or_second_answer_is_refused_and_recorded(review):
    sidecar = await review.connect_sidecar()
    late, answered = (
        await sidecar.submit_card(make_card({"expiresAfter": "50ms"})),
        await sidecar.submit_card(make_card()),
    )
    assert (await sidecar.wait_for_answer(late)).status is ApprovalStatus.EXPIRED
    assert await review.submit_rejected_vote(late) == "late"
    await review.submit_vote(answered, "deny")
    assert await review.submit_rejected_vote(answered, user="bob") == "settled"
    assert await review.list_refusals() == [("alice", "late"), ("bob", "settled")]


async def test_a_decision_for_another_digest_is_refused(review):
    id = await (await review.connect_sidecar()).submit_card(make_card())
    status, _ = await review.call_api(
        "POST", f"/v1/approvals/{id}/decisions", {"decision": "approve", "digest": "v1:0"}
    )
    assert (status, (await review.get_card(id))["status"]) == (400, "pending")


@on_both_databases
async def test_user_access_is_limited_to_their_namespaces(install, review):
    install.auth.teams["bob"] = ["blue"]
    blue, red = await review.connect_sidecar("blue"), await review.connect_sidecar("red")
    own_id, other_id = await blue.submit_card(make_card()), await red.submit_card(make_card(body=b"red's own"))
    await review.lock("red")

    async def status(method, path, body=None):
        return (await review.call_api(method, path, body, user="bob"))[0]

    assert [approval["id"] for approval in await review.call_ok("GET", "/v1/approvals?status=all", user="bob")] == [
        own_id
    ]
    assert [session["id"] for session in await review.call_ok("GET", "/v1/sessions", user="bob")] == [blue.session]
    for path in ("locks", "history", f"approvals?session={red.session}"):
        assert await review.call_ok("GET", f"/v1/{path}", user="bob") == []
    for path in (f"approvals/{other_id}", f"approvals/{other_id}/body", f"sessions/{red.session}/timeline"):
        assert await status("GET", f"/v1/{path}") == 404
    assert await status("GET", "/v1/approvals?namespace=red") == 403
    assert await review.submit_rejected_vote(other_id, user="bob") == "not-found"
    assert await status("POST", f"/v1/sessions/{red.session}/revocation", {}) == 404
    for verb, namespace, expected in (("unlock", "red", 403), ("lock", "", 403), ("lock", "blue", 200)):
        assert await status("POST", f"/v1/{verb}", {"namespace": namespace}) == expected
    assert (await review.submit_vote(own_id, user="bob"))["status"] == "approved"


async def test_viewer_has_read_only_access(install, review):
    install.auth.viewers.add("vic")
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card())
    await review.call_ok("GET", f"/v1/approvals/{id}", user="vic")
    assert await review.submit_rejected_vote(id, user="vic") == "forbidden"
    assert (await review.call_api("POST", f"/v1/sessions/{sidecar.session}/revocation", {}, user="vic"))[0] == 403
    assert await review.list_refusals() == [("vic", "forbidden")] * 2


@on_both_databases
async def test_concurrent_votes_on_two_replicas_count_exactly_the_quorum(install):
    replicas = [await install.start_replica(), await install.start_replica()]
    sidecars = [await replica.connect_sidecar(pod="one") for replica in replicas]
    for quorum, decisions in ((1, ("approve", "deny")), (2, ("approve",)), (3, ("approve",))):
        card = make_card({"quorum": quorum})
        await asyncio.gather(*(sidecar.submit_card(card) for sidecar in sidecars))
        results = await asyncio.gather(
            *(
                replica.call_api("POST", f"/v1/approvals/{card.id}/decisions", {"decision": decision}, user=user)
                for user in ("alice", "bob", "carol", "dave")
                for decision in decisions
                for replica in replicas
            )
        )
        statuses = [status for status, _ in results]
        assert (statuses.count(200), statuses.count(409)) == (quorum, len(statuses) - quorum)
        first, second = [await sidecar.wait_for_answer(card.id) for sidecar in sidecars]
        assert first == second
        assert len(set(first.approvers)) == quorum


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"approvers": {}}, "names nobody"),
        ({"approvers": {"users": ["a", "a"]}, "quorum": 2}, "can never be met"),
        ({"escalation": {"channel": "pager", "after": "15m"}}, "never asked"),
    ],
)
def test_unsatisfiable_approval_settings_are_rejected(terms, expected):
    with pytest.raises(msgspec.ValidationError, match=expected):
        msgspec.convert(terms, Approvals)
