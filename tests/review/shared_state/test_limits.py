"""Limits on stores, and on API server queries for a Job."""

import pytest

from outgate.trace import LabelSource, ValueProvenance
from outgate.wire.shared_state import StoreSubscription, StoreWrite, StoreWriteList
from outgate_review.sidecars import job_tracker, store_tracker
from tests.support.prerequisites import wait_until
from tests.support.review_sidecar import LinkClosedError


async def test_only_the_first_eight_values_of_a_write_are_stored(review):
    values = tuple(ValueProvenance(value=f"value-{number}", sentence="From a page.") for number in range(9))
    sidecar, write = (
        await review.connect_sidecar(),
        StoreWrite(target="POST /", labels={"a": LabelSource("a page")}, values=values),
    )
    await sidecar.send(StoreSubscription(ask=1, store="notes", mark=write))
    [stored_write] = (await sidecar.receive_message(StoreWriteList, ask=1)).marks
    assert stored_write.values == values[:8]


async def test_exceeding_store_limit_closes_the_link(review, monkeypatch):
    monkeypatch.setattr(store_tracker, "MAX_STORES", 2)
    sidecar = await review.connect_sidecar()
    for store in "aba":
        await sidecar.send(StoreSubscription(ask=1, store=store))
        await sidecar.receive_message(StoreWriteList, store=store)
    await sidecar.send(StoreSubscription(ask=1, store="c"))
    with pytest.raises(LinkClosedError, match="at most 2 stores"):
        await sidecar.receive_message(StoreWriteList)


async def test_sidecar_reconnects_after_exceeding_store_limit(team, monkeypatch):
    monkeypatch.setattr(store_tracker, "MAX_STORES", 2)
    monkeypatch.setattr("outgate_sidecar.links.shared_state.LATE_WRITE_SECONDS", 0)
    team.rules = {name: {"paths": [f"/{name}"], "store": name} for name in "abc"}
    pod = await team.start_pod("reader")

    async def can_read(name):
        return (await pod.client.get(f"/{name}")).status_code == 200

    assert await can_read("a") and await can_read("b")
    await wait_until(lambda: can_read("c"), 60)


async def test_api_server_is_queried_only_for_disconnected_pods_of_the_job(install, monkeypatch):
    monkeypatch.setattr(job_tracker, "POLL_INTERVAL_SECONDS", 0.02)
    review, queried_sessions = await install.start_replica(), []

    async def is_pod_gone(session, workload):
        queried_sessions.append(session)
        return False

    monkeypatch.setattr(install.auth, "is_pod_terminated", is_pod_gone)
    disconnected, _, other = [await review.connect_sidecar(job=job) for job in ("fix", "fix", "other")]
    await other.close()
    await disconnected.close()
    await wait_until(lambda: queried_sessions.count(disconnected.session) >= 3)
    # A pod may have been queried while it was connecting.
    queried_sessions.clear()
    await wait_until(lambda: len(queried_sessions) >= 5)
    assert set(queried_sessions) == {disconnected.session}
