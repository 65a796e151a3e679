"""Timeouts, rate limits, retries and size limits of notifications."""

import asyncio
import re
from itertools import pairwise

import pytest
from aiohttp import web

from outgate.trace import Trace, ValueProvenance
from outgate_review.channels import channel, outbox
from outgate_review.db import history
from tests.support.prerequisites import wait_until
from tests.support.review_channels import FakePagerDuty, FakeSlack, WebhookReceiver, get_slack_text, post_to_channel
from tests.support.review_sidecar import make_card

ON_CALL = {"channel": "on-call"}


class BlockingReceiver(WebhookReceiver):
    """Blocks every response until `released` is set."""

    def __init__(self, directory):
        super().__init__(directory)
        self.released = asyncio.Event()

    async def _handle_request(self, request):
        await request.read()
        await self.released.wait()
        return await super()._handle_request(request)


@pytest.fixture
async def blocking_receiver(tmp_path):
    async with BlockingReceiver(tmp_path) as receiver:
        yield receiver
        receiver.released.set()


async def submit_cards(install, server, cards, **config):
    review = await install.start_replica(channels=[{"name": "on-call", "floodAfter": 100, **server.settings}], **config)
    sidecar = await review.connect_sidecar()
    return review, [await sidecar.submit_card(card) for card in cards]


def get_attempt_intervals(server):
    return [later - earlier for earlier, later in pairwise(server.attempts)]


async def test_channel_timeout_is_reported_on_the_card(install, blocking_receiver, monkeypatch):
    monkeypatch.setattr(outbox, "SEND_TIMEOUT_SECONDS", 0.1)
    review, [id] = await submit_cards(install, blocking_receiver, [make_card(ON_CALL)])

    async def get_warnings():
        return (await review.get_card(id))["warnings"]

    assert "did not answer within 0.1 s" in (await wait_until(get_warnings))[0]


async def test_retry_backoff_grows_and_is_capped(install, receiver, monkeypatch):
    receiver.failures = [web.Response(status=503) for _ in range(14)]
    receiver.failures[-1].headers["Retry-After"] = "86400"
    await submit_cards(install, receiver, [make_card(ON_CALL)])
    await wait_until(lambda: len(receiver.attempts) >= 3)
    monkeypatch.setattr(outbox, "_MAX_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(channel, "MAX_PAUSE_SECONDS", 0.3)
    await wait_until(lambda: receiver.events, 40)
    first, second, *_, last = get_attempt_intervals(receiver)
    assert (first >= 0.39, second >= 0.79, last >= 0.29) == (True, True, True)


@pytest.mark.parametrize(
    ("retry_seconds", "is_delivered"), [(3600, True), (-3600, False)], ids=["within a day", "after it"]
)
async def test_result_notification_is_retried_only_within_the_retry_window(
    install, receiver, monkeypatch, retry_seconds, is_delivered
):
    monkeypatch.setattr(outbox, "_RETRY_AFTER_EXPIRY_SECONDS", retry_seconds)
    monkeypatch.setattr(outbox, "_MAX_BACKOFF_SECONDS", 0.01)
    receiver.failures = [web.Response(status=503)]
    review, [id] = await submit_cards(install, receiver, [make_card(ON_CALL)])
    await wait_until(lambda: receiver.events)
    receiver.failures = [web.Response(status=503)]
    await review.submit_vote(id, "deny")
    await wait_until(lambda: not receiver.failures)
    await (wait_until(lambda: len(receiver.events) == 2) if is_delivered else asyncio.sleep(0.5))
    assert ("approval.denied" in receiver.get_event_types()) == is_delivered


async def test_second_replica_resends_notification_after_claim_expires(install, blocking_receiver, monkeypatch):
    monkeypatch.setattr(outbox, "_CLAIM_TTL_SECONDS", 3)
    first, _ = await submit_cards(install, blocking_receiver, [make_card(ON_CALL)])
    await wait_until(lambda: blocking_receiver.attempts)
    await first.stop()
    sent = len(blocking_receiver.attempts)
    await submit_cards(install, blocking_receiver, [])
    await wait_until(lambda: len(blocking_receiver.attempts) > sent)


async def test_webhook_concurrency_is_limited(install, blocking_receiver, monkeypatch):
    monkeypatch.setattr(outbox, "SEND_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr("outgate_review.service.SEND_TIMEOUT_SECONDS", 60)
    await submit_cards(install, blocking_receiver, [make_card(ON_CALL) for _ in range(18)])
    await wait_until(lambda: len(blocking_receiver.attempts) >= 16)
    await asyncio.sleep(0.3)
    assert len(blocking_receiver.attempts) == 16
    blocking_receiver.released.set()
    await wait_until(lambda: len(blocking_receiver.events) >= 18)


async def test_pagerduty_rate_is_limited_to_two_per_second(install, tmp_path):
    async with FakePagerDuty(tmp_path) as pager:
        await submit_cards(install, pager, [make_card(ON_CALL) for _ in range(3)])
        await wait_until(lambda: len(pager.alerts) == 3)
    assert min(get_attempt_intervals(pager)) >= 0.49


async def test_nonce_expires_after_its_ttl(install, receiver, monkeypatch):
    review, [id] = await submit_cards(install, receiver, [make_card(ON_CALL | {"quorum": 3})], bodyRetention="1ms")
    retained, short_lived = receiver.sign_vote(id), receiver.sign_vote(id, approver="bob")
    assert (await post_to_channel(review.url, "on-call", retained))[0] == 200
    monkeypatch.setattr(history, "_NONCE_TTL_SECONDS", 0)
    assert (await post_to_channel(review.url, "on-call", short_lived))[0] == 200

    async def is_nonce_expired(message):
        return (await post_to_channel(review.url, "on-call", message))[1].get("reason") != "replayed"

    await wait_until(lambda: is_nonce_expired(short_lived))
    assert not await is_nonce_expired(retained)


def make_oversized_card():
    """Build a card in which each field repeats a different letter."""
    trace = Trace(values=(ValueProvenance(value="v", sentence="S" * 4000),) * 8)
    texts = {"target": "T" * 4000, "justification": "J" * 4000, "details": (("a", "D" * 4000),), "body": b"B" * 4000}
    return make_card(ON_CALL, trace=trace, **texts)


def is_truncated(text, letter, limit):
    return limit - 40 < max(map(len, re.findall(f"{letter}+", text))) <= limit


async def test_slack_fields_are_truncated_to_their_limits(install, tmp_path):
    async with FakeSlack(tmp_path) as slack:
        await submit_cards(install, slack, [make_oversized_card()])
        text = get_slack_text((await wait_until(lambda: slack.messages))[0])
    # Together the fields exceed the limit of a whole message, so each is shortened below its own limit.
    for letter, limit in (("T", 1000), ("D", 1000), ("B", 2500), ("J", 700), ("S", 700)):
        assert limit // 10 < max(map(len, re.findall(f"{letter}+", text))) <= limit, letter
    assert len(text) < 10_000
    assert sum(map(len, re.findall("SS+", text))) <= 2800 and "The whole card has more" in text


async def test_pagerduty_fields_are_truncated_to_their_limits(install, tmp_path):
    async with FakePagerDuty(tmp_path) as pager:
        await submit_cards(install, pager, [make_oversized_card()])
        text = str(await wait_until(lambda: pager.alerts))
    assert [is_truncated(text, *case) for case in (("T", 3000), ("D", 3000), ("B", 3000), ("S", 600))] == [True] * 4
