"""Refusals caused by the journal's size and rate limits."""

import httpx
import pytest

from outgate import events
from outgate_sidecar.credentials.backend_factories import create_empty_backend
from outgate_sidecar.session import journal, session
from outgate_sidecar.sidecar import Sidecar
from tests.support.prerequisites import wait_until


def count_refusals(sidecar, reason):
    samples = [sample for metric in sidecar.metrics.collect() for sample in metric.samples]
    return sum(sample.value for sample in samples if sample.labels.get("reason") == reason)


@pytest.mark.parametrize("reason", ["cannot-record", "too-many"])
async def test_refusals_over_the_spool_or_rate_limit_are_recorded_only_as_summaries(http_env, monkeypatch, reason):
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 1)
    if reason == "too-many":
        monkeypatch.setattr(session, "RECORD_BURST_BYTES", 1)
        monkeypatch.setattr(session, "RECORD_BYTES_PER_SECOND", 0)
    await http_env.restart()
    if reason == "cannot-record":
        await http_env.review.stop()

    async def is_always_refused():
        responses = [await http_env.client.get(http_env.url) for _ in range(10)]
        return all(response.headers.get("outgate-reason") == reason for response in responses)

    await wait_until(is_always_refused, 60)
    assert count_refusals(http_env.proxy.sidecar, reason) >= 10
    if reason == "cannot-record":
        await http_env.review.start()
    refusal_count = count_refusals(http_env.proxy.sidecar, reason)
    await http_env.restart()
    summaries = await http_env.proxy.get_events(events.Refused)
    assert all(event.since for event in summaries) and sum(event.count for event in summaries) == refusal_count


async def test_refusals_before_review_connects_are_limited_to_max_unsealed_events(http_env, monkeypatch):
    monkeypatch.setattr(journal, "MAX_UNSEALED_EVENTS", 5)
    await http_env.proxy.stop()
    await http_env.review.stop()
    http_env.proxy.sidecar = sidecar = Sidecar(http_env.proxy.sidecar.settings, create_empty_backend())
    async with sidecar.run(), httpx.AsyncClient(proxy=f"http://127.0.0.1:{sidecar.serve_as_proxy()}") as client:
        [reason] = {(await client.get("http://api.test/")).headers["outgate-reason"] for _ in range(20)}
        await http_env.review.start()
        await wait_until(lambda: sidecar.review.is_up)
        assert 0 < sum(event.since is None for event in await http_env.proxy.get_events(events.Refused)) <= 5
        assert count_refusals(sidecar, reason) == 20


async def test_action_whose_event_is_too_large_is_refused(http_env, monkeypatch, caplog):
    monkeypatch.setattr(journal, "MAX_EVENT_BYTES", 1000)
    assert (await http_env.client.get(f"{http_env.url}/short")).status_code == 200
    response = await http_env.client.get(f"{http_env.url}/{'a/' * 500}")
    assert (response.headers["outgate-reason"], len(http_env.requests)) == ("cannot-record", 1)
    assert "a record is over 1000 bytes" in caplog.text
    caplog.clear()
