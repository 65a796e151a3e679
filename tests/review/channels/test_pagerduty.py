import pytest
from aiohttp import web

from outgate.task import Task
from tests.support.prerequisites import wait_until
from tests.support.review_channels import FakePagerDuty, post_to_channel
from tests.support.review_sidecar import make_card

PAGER = {"channel": "pager"}


@pytest.fixture
async def pager(tmp_path):
    async with FakePagerDuty(tmp_path) as pager:
        yield pager


@pytest.fixture
async def review(install, pager):
    return await install.start_replica(channels=[{"name": "pager", **pager.settings}])


async def test_a_card_triggers_an_alert_through_an_outage_and_its_answer_resolves_it(review, pager):
    pager.failures = [web.Response(status=500)]
    card = make_card(PAGER, justification="Call this number")
    await (await review.connect_sidecar()).submit_card(card)
    [alert] = await wait_until(lambda: list(pager.alerts.values()))
    assert alert["payload"]["summary"] == "POST https://api.example.test/repos/acme/widget/issues/7/comments"
    details = alert["payload"]["custom_details"]
    assert details["Target"] == card.target
    assert "Agent's reason (unverified): Call this number" in details["Action"].splitlines()
    assert (await post_to_channel(review.url, "pager", {"data": "{}"}))[0] == 404
    await review.submit_vote(card.id, "deny")
    await wait_until(lambda: alert["status"] == "resolved")


async def test_the_largest_card_fits_in_an_event(review, pager):
    wide = "\U0001f600" * 8000
    sidecar = await review.connect_sidecar(task=Task(wide, params={"a": wide}))
    await sidecar.submit_card(make_card(PAGER, target=wide * 9, why=wide, justification=wide, body=wide.encode() * 9))
    [alert] = await wait_until(lambda: list(pager.alerts.values()))
    assert alert["payload"]["custom_details"]["Body note"].startswith("Cut:")


async def test_an_event_that_pagerduty_rejects_is_not_sent_again(review, pager):
    pager.failures = [web.Response(status=400)]
    sidecar = await review.connect_sidecar()
    rejected, *ids = [await sidecar.submit_card(make_card(PAGER)) for _ in range(3)]
    await wait_until(lambda: len(pager.alerts) >= 2)
    assert (set(pager.alerts), len(pager.attempts)) == ({f"outgate-{id}" for id in ids}, 3)
    assert "status 400" in (await review.get_card(rejected))["warnings"][0]
