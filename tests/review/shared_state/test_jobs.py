import asyncio
import time

from prometheus_client import REGISTRY

from outgate.trace import LabelSource
from outgate.wire.shared_state import JobState, UsageReport
from outgate_review.sidecars import job_tracker
from tests.support.prerequisites import wait_until
from tests.support.review_replica import on_both_databases

MAIL = {"to": "someone@example.test"}


def get_labels(pod):
    return set(pod.sidecar.session.state.labels)


@on_both_databases
async def test_pods_of_a_job_inherit_its_labels_and_start_time(team):
    first, sibling = (
        await team.start_pod("first", job="fix"),
        await team.start_pod("beside", team.second_replica, job="fix"),
    )
    unrelated = await team.start_pod("stranger", job="other")
    await first.client.get("/tickets/91")
    await wait_until(lambda: get_labels(sibling) == {"untrusted"})
    await first.stop()
    team.install.auth.ended.add("first")

    later = await team.start_pod("later", team.second_replica, job="fix")
    assert (get_labels(later), get_labels(unrelated)) == ({"untrusted"}, set())
    assert (
        later.sidecar.session.state.started
        == (await team.second_replica.call_ok("GET", "/v1/sessions/first"))["started"]
    )
    assert (await later.client.post("/mail", json=MAIL)).status_code == 428
    origin = (await team.first_replica.wait_for_card())["trace"]["labels"]["untrusted"]
    assert (origin["source"], origin["session"]) == (f"the response to GET {team.url}/tickets/91", "first")


async def test_next_pod_gets_the_remaining_budget(team):
    budget = {"budget": {"write": 3, "requests": 5}}
    first = await team.start_pod("first", job="fix", **budget)
    for method, path in (("POST", "/log"), ("POST", "/log"), ("GET", "/tickets/91")):
        assert (await first.client.request(method, path)).status_code == 200
    await first.stop()
    later = await team.start_pod("later", job="fix", **budget)
    requests = [("POST", "/log"), ("POST", "/log"), ("GET", "/tickets/91"), ("GET", "/tickets/91")]
    reasons = [(await later.client.request(*request)).headers.get("Outgate-Reason") for request in requests]
    assert reasons == [None, "budget-spent", None, "budget-spent"]


@on_both_databases
async def test_concurrent_pods_never_exceed_a_budget(team):
    replicas = (team.first_replica, team.second_replica, team.second_replica)
    pods = [
        await team.start_pod(f"pod-{n}", replica, job="fix", budget={"write": 7}) for n, replica in enumerate(replicas)
    ]

    async def exhaust_budget(pod):
        while (response := await pod.client.post("/log")).status_code == 200:
            pass
        return response.headers["Outgate-Reason"]

    assert await asyncio.gather(*map(exhaust_budget, pods)) == ["budget-spent"] * 3
    # Concurrent requests for the last units of the budget may all be refused.
    assert 7 - len(pods) < team.count_posts("/log") <= 7


async def test_terminated_unclosed_pod_adds_all_labels_and_disconnected_pod_adds_none(team):
    await (await team.start_pod("first", job="fix")).stop_without_closing_record()
    assert get_labels(await team.start_pod("beside", job="fix")) == set()
    team.install.auth.ended.add("first")
    later = await team.start_pod("later", job="fix")
    assert get_labels(later) == {"sensitive", "untrusted"}
    assert (await later.client.post("/log")).status_code == 428
    assert (
        "ended with its records unclosed"
        in (await team.first_replica.wait_for_card())["trace"]["labels"]["sensitive"]["source"]
    )


async def test_running_pod_is_notified_of_terminated_unclosed_pod(install, monkeypatch):
    monkeypatch.setattr(job_tracker, "POLL_INTERVAL_SECONDS", 0.02)
    review = await install.start_replica()
    first, sibling = await review.connect_sidecar(job="fix"), await review.connect_sidecar(job="fix")
    await first.close()
    install.auth.ended.add(first.session)
    assert (await sibling.receive_message(JobState, unclosed=True)).job


@on_both_databases
async def test_duplicate_or_reordered_usage_report_counts_once_and_expired_counts_are_dropped(review):
    one, other, expiry = (
        await review.connect_sidecar(job="fix"),
        await review.connect_sidecar(job="fix"),
        int(time.time()) + 60,
    )
    labels = {"untrusted": LabelSource("a page")}
    for count in (2, 5, 5, 3):
        await one.send(UsageReport(ask=1, labels=labels, spent={"write": {0: count}, "rule/a": {1: 9, expiry: 1}}))
        job_state = await one.receive_message(JobState, ask=1)
        assert (job_state.labels, job_state.spent) == ({}, {})
    await other.send(UsageReport(ask=1, labels={}, spent={"write": {0: 1}}))
    job_state = await other.receive_message(JobState, ask=1)
    assert (job_state.labels, job_state.spent) == (labels, {"write": {0: 5}, "rule/a": {expiry: 1}})
    await one.receive_message(JobState, ask=0, spent={"write": {0: 1}})


async def test_a_tainted_session_is_counted_while_it_is_linked(team):
    def count_tainted_sessions():
        series = {"agent_namespace": "counted", "label": "untrusted"}
        return REGISTRY.get_sample_value("outgate_review_tainted_sessions", series)

    pod = await team.start_pod("pod", namespace="counted")
    await pod.client.get("/tickets/91")
    await wait_until(lambda: count_tainted_sessions() == 1)
    await pod.stop()
    await wait_until(lambda: count_tainted_sessions() == 0)
