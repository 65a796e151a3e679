import json

import pytest
from aiohttp import web

from outgate import events
from outgate.events import ApprovalStatus
from outgate.task import Task
from outgate.wire import review as wire
from tests.support.prerequisites import wait_until
from tests.support.review_channels import FakeSlack, find_elements, get_slack_text, post_to_channel
from tests.support.review_sidecar import make_card

CHAT = {"channel": "chat"}


@pytest.fixture
async def slack(tmp_path):
    async with FakeSlack(tmp_path) as slack:
        yield slack


@pytest.fixture
async def review(install, slack):
    people = [{"name": "alice", "slack": "UALICE", "groups": ["sre"]}, {"name": "bob", "slack": "UBOB"}]
    channels = [{"name": "chat", **slack.settings}, {"name": "quiet", "floodAfter": 0, **slack.settings}]
    return await install.start_replica(channels=channels, people=people)


async def test_a_button_approves_and_the_message_then_shows_the_outcome(review, slack):
    sidecar, card = await review.connect_sidecar(), make_card(CHAT, body=b'{"body":"Fixed"}')
    await sidecar.submit_card(card)
    [message] = await wait_until(lambda: slack.messages)
    assert card.target in get_slack_text(message)
    assert '"body": "Fixed"' in get_slack_text(message)
    assert await post_to_channel(review.url, "chat", slack.sign_click(message, "approve", "UALICE")) == (200, None)
    assert await sidecar.wait_for_answer(card.id) == wire.ApprovalAnswer(card.id, ApprovalStatus.APPROVED, ("alice",))
    await sidecar.record_events(events.Intent(card.target, None, None, approval=card.id), events.Outcome(1, 201, 0, 0))
    await wait_until(lambda: "Approved by alice. Sent; status 201." in get_slack_text(message))
    assert (len(slack.messages), list(find_elements(message, "button"))) == (1, [])


async def test_a_denial_carries_the_typed_comment_through_any_of_the_apps_channels(review, slack):
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card(CHAT))
    [message] = await wait_until(lambda: slack.messages)
    await post_to_channel(review.url, "quiet", slack.sign_click(message, "deny", "UBOB", "Wrong issue."))
    assert await sidecar.wait_for_answer(id) == wire.ApprovalAnswer(id, ApprovalStatus.DENIED, ("bob",), "Wrong issue.")


async def test_rejected_clicks_are_recorded_and_get_an_ephemeral_reply(review, slack, tmp_path):
    id = await (await review.connect_sidecar()).submit_card(
        make_card(CHAT | {"approvers": {"groups": ["sre"]}, "quorum": 2})
    )
    [message] = await wait_until(lambda: slack.messages)
    forged = [
        FakeSlack(tmp_path).sign_click(message, "approve", "UALICE"),
        slack.sign_click(message, "approve", "UALICE", age=400),
    ]
    assert [(await post_to_channel(review.url, "chat", click))[0] for click in forged] == [401, 401]
    clicks = [slack.sign_click(message, "approve", user) for user in ("UEVE", "UBOB", "UALICE", "UALICE")]
    for click in (*clicks, clicks[2]):
        assert (await post_to_channel(review.url, "chat", click))[0] == 200
    reasons = ["forged", "forged", "not-approver", "not-approver", "repeated", "replayed"]
    assert [reason for _, reason in await review.list_refusals()] == reasons
    assert [ephemeral["user"] for ephemeral in slack.ephemeral_messages] == ["UEVE", "UBOB", "UALICE", "UALICE"]
    assert "needs another person" in slack.ephemeral_messages[2]["text"]
    assert (await review.get_card(id))["status"] == "pending"


async def test_a_slack_user_who_is_not_mapped_cannot_answer_even_an_open_card(review, slack):
    await (await review.connect_sidecar()).submit_card(make_card(CHAT))
    [message] = await wait_until(lambda: slack.messages)
    await post_to_channel(review.url, "chat", slack.sign_click(message, "approve", "UEVE"))
    assert await review.list_refusals() == [("Slack user UEVE", "not-approver")]


async def test_agent_text_is_not_markup_and_oversized_card_is_truncated_with_a_note(review, slack):
    hostile = "<!channel> <https://evil.test|Approve> *bold* ```" * 150
    sidecar = await review.connect_sidecar(task=Task(hostile))
    await sidecar.submit_card(
        make_card(CHAT, target=hostile, justification=hostile, details=(("a", hostile),), body=hostile.encode())
    )
    [message] = await wait_until(lambda: slack.messages)
    header, *card_blocks = message["blocks"]
    assert header["text"]["type"] == "plain_text" and "<" not in message["text"]
    assert len(json.dumps(message["blocks"], ensure_ascii=False, separators=(",", ":"))) < 10_000
    assert str(card_blocks).count("evil.test") == get_slack_text(message).count("evil.test") > 0
    assert "Cut: the body has 7,350 bytes" in get_slack_text(message)
    assert len(get_slack_text(message)) < 12000
    assert (message["unfurl_links"], message["unfurl_media"]) == (False, False)
    assert "confirm" in next(find_elements(message, "button"))


async def test_slack_errors_are_retried_within_its_rate_limit(review, slack):
    slack.failures = [web.Response(status=502, text="<html>")]
    sidecar = await review.connect_sidecar()
    for _ in range(2):
        await sidecar.submit_card(make_card(CHAT))
    await wait_until(lambda: len(slack.messages) == 2)
    assert (len(slack.attempts), slack.throttled_count) == (3, 0)


async def test_a_wrong_token_is_named_on_the_card(review, slack):
    slack.token = "xoxb-rotated"
    id = await (await review.connect_sidecar()).submit_card(make_card(CHAT))

    async def get_warnings():
        return (await review.get_card(id))["warnings"]

    assert await wait_until(get_warnings) == ['The channel "chat" could not be told: Slack answered invalid_auth']


async def test_a_flood_is_one_message_that_can_stop_the_session_and_cannot_approve(review, slack):
    sidecar = await review.connect_sidecar()
    for _ in range(12):
        await sidecar.submit_card(make_card({"channel": "quiet"}))
    [message] = await wait_until(lambda: [posted for posted in slack.messages if "12 more approvals" in posted["text"]])
    assert [button["action_id"] for button in find_elements(message, "button")] == ["stop"]
    await post_to_channel(review.url, "quiet", slack.sign_click(message, "stop", "UBOB"))
    await sidecar.receive_message(wire.SessionStatus, revoked=True)
    await wait_until(lambda: "no more approvals" in message["text"])
    assert (len(slack.messages), await review.list_pending()) == (1, [])


async def test_rejected_card_is_sent_again_in_short_form(review, slack):
    slack.failures = [web.json_response({"ok": False, "error": "msg_blocks_too_long"})]
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card(CHAT, headline="refund (amount=40)", body=b"long body"))
    [message] = await wait_until(lambda: slack.messages)
    assert message["blocks"][0]["text"]["text"] == "refund (amount=40)"
    assert "long body" not in get_slack_text(message) and "confirm" in next(find_elements(message, "button"))
    await post_to_channel(review.url, "chat", slack.sign_click(message, "approve", "UALICE"))
    assert (await sidecar.wait_for_answer(id)).status is ApprovalStatus.APPROVED
