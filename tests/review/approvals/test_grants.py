"""Grants across replicas and channels."""

import asyncio

from outgate.card import GrantOffer
from outgate.events import ApprovalStatus
from tests.support.prerequisites import wait_until
from tests.support.review_channels import FakeSlack, get_slack_text, post_to_channel
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import make_card

OFFER = GrantOffer("a" * 64, "comments", 20, 3600)


async def is_covered(review, sidecar, **fields):
    id = await sidecar.submit_card(make_card(grant_offer=OFFER, **fields))
    return (await review.get_card(id))["status"] == ApprovalStatus.APPROVED


async def approve_with_uses(review, id, uses, user="alice"):
    await review.call_ok("POST", f"/v1/approvals/{id}/decisions", {"decision": "approve", "uses": uses}, user=user)


@on_both_databases
async def test_pods_of_one_task_share_the_uses_that_the_whole_quorum_gave(install):
    review = await install.start_replica()
    pods = [await review.connect_sidecar() for _ in range(4)]
    id = await pods[0].submit_card(make_card({"quorum": 2}, grant_offer=OFFER, task_ids=("task-1",)))
    await approve_with_uses(review, id, 20)
    assert not await is_covered(review, pods[0], task_ids=("task-1",))
    await approve_with_uses(review, id, 3, "bob")
    assert not await is_covered(review, pods[0], task_ids=("task-2",))
    assert not await is_covered(review, pods[0])
    assert not await is_covered(review, await review.connect_sidecar(policy="other"), task_ids=("task-1",))
    # The card that was submitted between the two votes has taken one of the three uses.
    assert sum(await asyncio.gather(*(is_covered(review, pod, task_ids=("task-1",)) for pod in pods * 2))) == 2


async def test_webhook_grants_uses_to_one_session(install, receiver):
    review = await install.start_replica(channels=[{"name": "on-call", **receiver.settings}])
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card({"channel": "on-call"}, grant_offer=OFFER))
    assert (await post_to_channel(review.url, "on-call", receiver.sign_vote(id, uses=2)))[1]["grant"]["uses"] == 2
    assert not await is_covered(review, await review.connect_sidecar())
    assert await is_covered(review, sidecar)


async def test_slack_buttons_grant_and_withdraw(install, tmp_path):
    async with FakeSlack(tmp_path) as slack:
        people = [{"name": "alice", "slack": "UALICE"}]
        review = await install.start_replica(channels=[{"name": "chat", **slack.settings}], people=people)
        sidecar = await review.connect_sidecar()
        await sidecar.submit_card(make_card({"channel": "chat"}, grant_offer=OFFER))
        [message] = await wait_until(lambda: slack.messages)
        await post_to_channel(review.url, "chat", slack.sign_click(message, "5", "UALICE"))
        assert await is_covered(review, sidecar)
        await wait_until(lambda: "1 of 5 further uses" in get_slack_text(message))
        await post_to_channel(review.url, "chat", slack.sign_click(message, "withdraw", "UALICE"))
        assert not await is_covered(review, sidecar)


@on_both_databases
async def test_grant_covers_the_oldest_matching_cards_that_are_already_pending(install):
    review = await install.start_replica()
    sidecar, other_sidecar = await review.connect_sidecar(), await review.connect_sidecar()
    unrelated_ids = [
        await other_sidecar.submit_card(make_card(grant_offer=OFFER)),
        await sidecar.submit_card(make_card(grant_offer=GrantOffer("b" * 64, "labels", 20, 3600))),
        await sidecar.submit_card(make_card()),
    ]
    ids = [await sidecar.submit_card(make_card(grant_offer=OFFER)) for _ in range(4)]
    await approve_with_uses(review, ids[1], 2)
    statuses = [(await review.get_card(id))["status"] for id in (*ids, *unrelated_ids)]
    assert statuses == ["approved"] * 3 + ["pending"] * 4
    assert (await review.get_card(ids[1]))["grant"]["used"] == 2
