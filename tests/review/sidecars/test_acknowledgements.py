"""A lock or a revocation names the sessions that did not acknowledge it."""

import asyncio

import pytest

from outgate import events
from outgate_review.api import operations
from tests.support.prerequisites import wait_until
from tests.support.review import run_outgate
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import FakeSidecar
from tests.support.sidecar import EmbeddedReview


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setattr(operations, "ACKNOWLEDGEMENT_TIMEOUT_SECONDS", 0.1)


async def stop_reading(sidecar):
    """Leave the connection open, but stop responding."""
    sidecar._reader_task.cancel()
    await asyncio.wait([sidecar._reader_task])


async def wait_for_unreached(review, expected_ids, **identity):
    async def matches():
        [lock] = await review.call_ok("GET", "/v1/locks", **identity)
        return sorted(session["id"] for session in lock["unreached"]["sessions"]) == expected_ids

    await wait_until(matches)


@on_both_databases
async def test_lock_names_silent_and_disconnected_sessions_of_any_replica(install):
    first_replica, second_replica = await install.start_replica(), await install.start_replica()
    sidecars = {
        pod: await second_replica.connect_sidecar(pod=pod) for pod in ("live", "silent", "disconnected", "ended")
    }
    await stop_reading(await second_replica.connect_sidecar("other", pod="out-of-scope"))
    await stop_reading(sidecars["silent"])
    await sidecars["ended"].record_events(events.Closed())
    for pod in ("disconnected", "ended"):
        await sidecars[pod].close()

    [lock] = await first_replica.call_ok("POST", "/v1/lock", {"namespace": "agents"})
    assert {"disconnected", "silent"} <= {session["pod"] for session in lock["unreached"]["sessions"]}
    await wait_for_unreached(first_replica, ["disconnected", "silent"])
    await first_replica.connect_sidecar(pod="disconnected")
    await wait_for_unreached(first_replica, ["silent"])


async def test_lock_waits_for_acknowledgement_and_does_not_reuse_an_earlier_one(review, monkeypatch):
    sidecar = await review.connect_sidecar(pod="agent")
    with monkeypatch.context() as patch:
        patch.setattr(operations, "ACKNOWLEDGEMENT_TIMEOUT_SECONDS", 30)
        [lock] = await review.call_ok("POST", "/v1/lock", {"namespace": ""})
    assert lock["unreached"] == {"count": 0, "sessions": []}
    await review.unlock()
    await stop_reading(sidecar)
    [lock] = await review.call_ok("POST", "/v1/lock", {"namespace": ""})
    assert lock["unreached"]["count"] == 1


async def test_global_lock_hides_sessions_of_other_teams(install, review):
    install.auth.teams["bob"] = ["team-b"]
    for namespace in ("team-a", "team-b"):
        await stop_reading(await review.connect_sidecar(namespace, pod=namespace))
    await review.lock()
    await wait_for_unreached(review, ["team-b"], user="bob")


async def test_revocation_names_silent_pod_of_the_same_job(review):
    await review.connect_sidecar(pod="first", job="job")
    await stop_reading(await review.connect_sidecar(pod="second", job="job"))
    await review.revoke_session("first")

    async def names_only_second():
        unreached = (await review.call_ok("GET", "/v1/sessions/first"))["unreached"]
        return [session["id"] for session in unreached["sessions"]] == ["second"]

    await wait_until(names_only_second)


async def test_commands_print_unreached_session(tmp_path):
    async with EmbeddedReview(tmp_path) as review:
        sidecar = await FakeSidecar().connect(review.url, (tmp_path / "sidecar.token").read_text().strip())
        await sidecar.close()
        for command in (["lock"], ["sessions", "revoke", sidecar.session]):
            status, output, _ = await run_outgate(*command, "--state", tmp_path)
            assert status == 0
            assert f"{sidecar.session} (pod local/" in output.lower().partition("not reached")[2]
