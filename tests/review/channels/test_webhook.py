import json
from pathlib import Path

import jsonschema_rs
import pytest

from outgate.events import ApprovalStatus
from outgate.task import Task
from outgate.wire import review as wire
from outgate_review import service
from tests.support.prerequisites import wait_until
from tests.support.review_channels import WebhookReceiver, post_to_channel
from tests.support.review_replica import IMAGE, on_both_databases
from tests.support.review_sidecar import make_card

ON_CALL = {"channel": "on-call"}


@pytest.fixture
async def review(install, receiver):
    channels = [{"name": name, **receiver.settings} for name in ("on-call", "other")]
    return await install.start_replica(url="https://review.example.test", channels=channels)


async def test_signed_card_is_delivered_and_signed_vote_is_accepted(review, receiver):
    sidecar = await review.connect_sidecar(job="fix-7", task=Task("Fix the build", "carol"))
    card = make_card(ON_CALL | {"approvers": {"groups": ["sre"]}}, body=b"x" * 20000, justification="Trust me")
    await sidecar.submit_card(card)
    [event] = await wait_until(lambda: receiver.events)
    data = event["data"]
    assert (event["type"], data["approval"]["target"]) == ("approval.pending", card.target)
    assert {field["label"]: field["text"] for section in data["sections"] for field in section["facts"]} == {
        "Asked by": "agents/ci-fixer asks to send something that others will see",
        "Target": card.target,
        "Body": "x" * 16384,
        "Class": "disclose",
        "Held because": 'The rule "comment" needs approval.',
        "Credential": "github",
        "Task": "Fix the build",
        "Principal": "carol",
        "Agent's reason (unverified)": "Trust me",
        "Pod": f"agents/{sidecar.session}",
        "Service account": "ci-fixer",
        "Owner": "Job/fix-7",
        "Image": IMAGE,
        "Policy": "ci-fixer, generation 1",
        "Rule": "comment",
        "Approvers": "group sre",
    }
    assert data["title"] == f"{card.target}, for carol"
    assert data["cut"] == f"Cut: the body has 20,000 bytes. All of it: outgate approvals show {card.id} --body"
    assert data["decisionUrl"] == "https://review.example.test/v1/channels/on-call"
    components = (await review.call_ok("GET", "/v1/openapi.json"))["components"]
    jsonschema_rs.validate({"$ref": "#/components/schemas/Announcement", "components": components}, event)

    assert (
        await post_to_channel(review.url, "on-call", receiver.sign_vote(card.id, groups=["sre"], digest=card.digest))
    )[0] == 200
    assert await sidecar.wait_for_answer(card.id) == wire.ApprovalAnswer(card.id, ApprovalStatus.APPROVED, ("alice",))
    await wait_until(lambda: receiver.get_event_types() == ["approval.pending", "approval.approved"])


async def test_a_forged_decision_is_refused_and_recorded(review, receiver, tmp_path):
    id = await (await review.connect_sidecar()).submit_card(make_card(ON_CALL))
    denial = receiver.sign_vote(id, "deny")
    forgeries = [
        {"data": receiver.sign_vote(id)["data"]},
        denial | {"data": denial["data"].replace("deny", "approve")},
        denial | {"headers": denial["headers"] | {"webhook-timestamp": "nan"}},
        WebhookReceiver(tmp_path).sign_vote(id),
        receiver.sign_vote(id, age=400),
        receiver.sign_vote(id, age=-400),
    ]
    assert [(await post_to_channel(review.url, "on-call", message))[0] for message in forgeries] == [401] * 6
    assert [reason for _, reason in await review.list_refusals()] == ["forged"] * 6
    assert (await review.get_card(id))["status"] == "pending"


async def test_forgeries_cannot_fill_the_database(review, monkeypatch):
    monkeypatch.setattr(service, "MAX_RECORDED_FORGERIES_PER_MINUTE", 2)
    for _ in range(8):
        await post_to_channel(review.url, "on-call", {"data": "{}"})
    assert 2 <= len(await review.list_refusals()) <= 4


@on_both_databases
async def test_a_replayed_decision_is_refused_even_if_it_came_too_early_before(review, receiver):
    sidecar, card = await review.connect_sidecar(), make_card(ON_CALL | {"quorum": 2})
    early, counted = receiver.sign_vote(card.id, approver="bob"), receiver.sign_vote(card.id)
    assert (await post_to_channel(review.url, "on-call", early))[0] == 404
    await sidecar.submit_card(card)
    assert [(await post_to_channel(review.url, "on-call", message))[0] for message in (counted, counted, early)] == [
        200,
        409,
        409,
    ]
    assert await review.list_refusals() == [("bob", "not-found"), ("alice", "replayed"), ("bob", "replayed")]


async def test_channel_can_vote_only_on_its_own_cards_and_only_by_post(review, receiver):
    id = await (await review.connect_sidecar()).submit_card(make_card(ON_CALL))
    assert (await post_to_channel(review.url, "other", receiver.sign_vote(id)))[0] == 404
    assert (await review.call_api("GET", "/v1/channels/on-call", json.loads(receiver.sign_vote(id)["data"])))[0] == 405
    assert (await post_to_channel(review.url, "on-call", receiver.sign_vote(id, approver=" ")))[0] == 400
    assert (await review.get_card(id))["status"] == "pending"


async def test_both_secrets_are_accepted_during_rotation(review, receiver, tmp_path):
    newer = WebhookReceiver(tmp_path)
    Path(receiver.secret_file).write_text(f"{newer.secret}\r\n{receiver.secret}\r\n")
    id = await (await review.connect_sidecar()).submit_card(make_card(ON_CALL | {"quorum": 2}))
    await wait_until(lambda: receiver.events)
    await post_to_channel(review.url, "on-call", receiver.sign_vote(id))
    assert (await post_to_channel(review.url, "on-call", newer.sign_vote(id, approver="bob")))[1][
        "status"
    ] == "approved"


async def test_each_card_of_a_flood_is_announced_and_can_be_answered(install, receiver):
    review = await install.start_replica(channels=[{"name": "on-call", "floodAfter": 1, **receiver.settings}])
    sidecar = await review.connect_sidecar()
    await sidecar.submit_card(make_card(ON_CALL))
    for event_type in ("flood.started", "flood.updated"):
        id = await sidecar.submit_card(make_card(ON_CALL, headline=event_type, body=b"refund 40"))
        await wait_until(lambda: event_type in receiver.get_event_types())  # noqa: B023
        card = receiver.events[receiver.get_event_types().index(event_type)]["data"]["cards"][-1]
        assert (card["id"], card["title"]) == (id, event_type) and "refund 40" in str(card["sections"])
    assert (await post_to_channel(review.url, "on-call", receiver.sign_vote(id, digest=card["digest"])))[0] == 200
    assert (await sidecar.wait_for_answer(id)).status is ApprovalStatus.APPROVED
