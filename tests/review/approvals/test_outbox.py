import pytest
from aiohttp import web

from tests.support.prerequisites import wait_until
from tests.support.review_channels import WebhookReceiver, post_to_channel
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import make_card

ON_CALL = {"channel": "on-call"}


@pytest.fixture
async def second(tmp_path):
    async with WebhookReceiver(tmp_path) as receiver:
        yield receiver


@pytest.fixture
def channels(receiver, second):
    return [{"name": "on-call", "namespaces": ["agents*"], **receiver.settings}, {"name": "boss", **second.settings}]


@on_both_databases
async def test_two_replicas_deliver_each_notification_once(install, channels, receiver):
    replicas = [await install.start_replica(channels=channels) for _ in range(2)]
    ids = [await (await replica.connect_sidecar()).submit_card(make_card(ON_CALL)) for replica in replicas * 5]
    await wait_until(lambda: len(receiver.events) >= 10)
    for id in ids:
        await replicas[0].submit_vote(id)
    await wait_until(lambda: receiver.get_event_types().count("approval.approved") >= 10)
    assert len({event["id"] for event in receiver.events}) == len(receiver.events) == 20


async def test_a_failed_delivery_shows_on_the_card_and_is_retried_after_a_restart(install, channels, receiver):
    receiver.failures = [web.Response(status=503) for _ in range(50)]
    review = await install.start_replica(channels=channels)
    id = await (await review.connect_sidecar()).submit_card(make_card(ON_CALL))

    async def get_warnings():
        return (await review.get_card(id))["warnings"]

    assert await wait_until(get_warnings) == ['The channel "on-call" could not be told: it answered with status 503']
    await review.stop()
    receiver.failures.clear()
    review = await install.start_replica(channels=channels)
    await wait_until(lambda: receiver.events)

    async def has_no_warnings():
        return not await get_warnings()

    await wait_until(has_no_warnings)


async def test_retry_after_pauses_the_channel(install, channels, receiver):
    receiver.failures = [web.Response(status=429, headers={"Retry-After": "1"})]
    review = await install.start_replica(channels=channels)
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card(ON_CALL))

    async def is_throttled():
        return receiver.events or (await review.get_card(id))["warnings"]

    await wait_until(is_throttled)
    await sidecar.submit_card(make_card(ON_CALL))
    await wait_until(lambda: len(receiver.events) == 2)
    assert receiver.attempts[1] - receiver.attempts[0] >= 0.99


async def test_a_redirect_is_not_followed(install, channels, receiver, second):
    receiver.failures = [web.Response(status=307, headers={"Location": second.url})]
    await (await (await install.start_replica(channels=channels)).connect_sidecar()).submit_card(make_card(ON_CALL))
    await wait_until(lambda: receiver.events)
    assert second.attempts == []


@on_both_databases
async def test_escalation_channel_is_notified_and_can_vote_only_after_the_delay(install, channels, receiver, second):
    review = await install.start_replica(channels=channels)
    sidecar = await review.connect_sidecar()
    slow = await sidecar.submit_card(make_card(ON_CALL | {"escalation": {"channel": "boss", "after": "10m"}}))
    assert (await post_to_channel(review.url, "boss", second.sign_vote(slow)))[0] == 404
    await review.submit_vote(slow)
    id = await sidecar.submit_card(make_card(ON_CALL | {"escalation": {"channel": "boss", "after": "300ms"}}))
    [event] = await wait_until(lambda: second.events)
    assert event["data"]["approval"]["id"] == id
    assert (await post_to_channel(review.url, "boss", second.sign_vote(id)))[0] == 200
    await wait_until(lambda: f"msg_{id}_approval_approved" in [event["id"] for event in receiver.events])
    assert {event["data"]["approval"]["id"] for event in second.events} == {id}


@pytest.mark.parametrize(
    ("namespace", "terms", "warned"),
    [("agents", {}, False), ("agents", {"channel": "typo"}, True), ("other", ON_CALL, True)],
)
async def test_a_card_with_no_usable_channel_goes_to_the_default_one(
    install, channels, second, namespace, terms, warned
):
    review = await install.start_replica(channels=channels, defaultChannel="boss")
    await (await review.connect_sidecar(namespace)).submit_card(make_card(terms))
    [event] = await wait_until(lambda: second.events)
    assert bool(event["data"]["approval"]["warnings"]) == warned


async def test_card_without_a_channel_stays_pending_with_a_warning(install, channels, caplog):
    review = await install.start_replica(channels=channels)
    id = await (await review.connect_sidecar()).submit_card(make_card({"channel": "typo"}))
    named, silent = (await review.wait_for_card())["warnings"]
    assert '"typo"' in named
    assert "No channel was told" in silent
    assert id in caplog.text
    assert (await review.submit_vote(id))["status"] == "approved"


@on_both_databases
async def test_a_flood_from_one_session_is_one_notification_and_hides_no_other_session(install, channels, receiver):
    review = await install.start_replica(channels=channels)
    flooding = await review.connect_sidecar()
    ids = [await flooding.submit_card(make_card(ON_CALL)) for _ in range(20)]
    await (await review.connect_sidecar()).submit_card(make_card(ON_CALL))

    def list_events():
        """How many times a flood is updated depends on how its cards are batched."""
        return sorted(name for name in receiver.get_event_types() if name != "flood.updated")

    await wait_until(lambda: len(list_events()) >= 5)
    await flooding.submit_card(make_card(ON_CALL))
    assert (await post_to_channel(review.url, "on-call", receiver.sign_vote(ids[-1], "stop")))[0] == 200
    await wait_until(lambda: "flood.ended" in list_events() and len(list_events()) >= 9)
    expected = ["approval.denied"] * 3 + ["approval.pending"] * 4 + ["flood.ended", "flood.started"]
    assert list_events() == expected
