"""A deferred request outlives its pod. The sidecars are real, and each is a pod of its own."""

import asyncio
import json
import math
import signal
import sys
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from outgate.pod import ServiceEndpoint
from outgate.task import Task
from outgate.trace import LabelSource
from outgate_review.sidecars import draft_dispatcher
from outgate_sidecar.credentials.backend_factories import create_file_backend
from tests.support.prerequisites import wait_until
from tests.support.review_replica import on_both_databases
from tests.support.sidecar import ProxySidecar
from tests.support.upstream import UpstreamServer


class Deployment:
    def __init__(self, install, review, upstream, directory):
        self.install, self.review, self.upstream, self.directory = install, review, upstream, directory
        self.url = f"http://api.test:{upstream.port}"
        rule = {"hosts": [self.url], "methods": ["POST"], "class": "write", "effect": "approve", "deferred": True}
        self.spec = {"http": [{"name": "refund", **rule}]}

    def register_pod(self, name, namespace="agents"):
        self.install.auth.register_pod(name, namespace, "test")
        (token_file := self.directory / f"{name}.token").write_text(name)
        return str(token_file)

    async def start_pod(self, name, namespace="agents", task=None, **spec):
        link = SimpleNamespace(link=ServiceEndpoint(self.review.url, self.register_pod(name, namespace)))
        pod = ProxySidecar(self.directory / name, link, create_file_backend(b"{}"), {}, task=task or Task())
        await pod.start(self.spec | spec)
        self.install.push_async_callback(pod.stop)
        return pod

    async def start_process(self, name, *kill_point):
        arguments = str(self.directory / name), self.review.url, self.register_pod(name), json.dumps(self.spec)
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            "tests.support.killable_sidecar",
            *arguments,
            *kill_point,
            stdout=asyncio.subprocess.PIPE,
        )
        self.install.push_async_callback(process.wait)
        self.install.callback(lambda: process.returncode is None and process.kill())
        return process

    async def list_card_ids(self):
        return [card["id"] for card in await self.review.call_ok("GET", "/v1/approvals")]

    async def defer_refund(self, pod):
        return (await pod.client.post(self.url, json={"order": "A-17"})).headers["outgate-approval"]

    async def wait_for_state(self, approval_id, state):
        async def has_state():
            return ((await self.review.get_card(approval_id))["fate"] or {}).get("state") == state

        await wait_until(has_state)


@pytest.fixture
async def deployment(install, tmp_path, monkeypatch):
    monkeypatch.setattr(draft_dispatcher, "OWN_POD_SECONDS", 0)
    monkeypatch.setattr(draft_dispatcher, "POLL_INTERVAL_SECONDS", 0.02)
    async with UpstreamServer() as upstream:
        yield Deployment(install, await install.start_replica(), upstream, tmp_path)


async def test_draft_waits_for_a_pod_of_its_workload_and_a_repeat_there_gets_the_response(deployment):
    old_pod = await deployment.start_pod("old")
    approval_id = await deployment.defer_refund(old_pod)
    await old_pod.stop()
    await deployment.start_pod("stranger", "other-namespace")
    await deployment.review.submit_vote(approval_id)
    await deployment.wait_for_state(approval_id, "waiting")
    new_pod = await deployment.start_pod("new")
    await deployment.wait_for_state(approval_id, "finished")
    assert (await new_pod.client.post(deployment.url, json={"order": "A-17"})).text == "ok"
    assert [request.body for request in deployment.upstream.requests] == [b'{"order":"A-17"}']


@on_both_databases
async def test_racing_pods_send_each_draft_once(deployment):
    """The draft's own pod races too, since it has no head start here."""
    pods = [await deployment.start_pod(f"pod-{index}") for index in range(3)]
    responses = [await pods[0].client.post(deployment.url, json={"order": index}) for index in range(6)]
    ids = [response.headers["outgate-approval"] for response in responses]
    await asyncio.gather(*map(deployment.review.submit_vote, ids[:3]))
    await pods[0].stop()
    await asyncio.gather(*map(deployment.review.submit_vote, ids[3:]))
    await pods[0].start(deployment.spec)
    states = [(await get_status(pods[2], approval_id))["status"] for approval_id in ids]
    bodies = [request.body for request in deployment.upstream.requests]
    # The stop can interrupt a request that its pod has claimed.
    assert (len(bodies), states[3:]) == (len(set(bodies)), ["sent"] * 3)
    assert {b'{"order":%d}' % index for index in range(3, 6)} <= set(bodies)


async def get_status(pod, approval_id):
    return (await pod.client.get(f"http://outgate.internal/approvals/{approval_id}?wait")).json()


@on_both_databases
async def test_racing_repeats_on_several_pods_share_one_card_and_its_labelled_response(deployment):
    deployment.spec["http"][0]["labels"] = ["sensitive"]
    pods = [await deployment.start_pod(f"pod-{index}") for index in range(3)]
    [approval_id] = set(await asyncio.gather(*map(deployment.defer_refund, pods * 2)))
    assert await deployment.list_card_ids() == [approval_id]
    await deployment.review.submit_vote(approval_id)
    await deployment.wait_for_state(approval_id, "finished")
    for pod in pods:
        assert (await pod.client.post(deployment.url, json={"order": "A-17"})).text == "ok"
        assert "sensitive" in pod.sidecar.session.state.labels
    assert (len(deployment.upstream.requests), await deployment.list_card_ids()) == (1, [])


async def test_repeat_on_another_pod_reads_the_denial_and_other_tasks_get_their_own_cards(deployment):
    old_pod, new_pod = await deployment.start_pod("old"), await deployment.start_pod("new")
    approval_id = await deployment.defer_refund(old_pod)
    for pod in (
        await deployment.start_pod("other-task", task=Task(principal="bob")),
        await deployment.start_pod("stranger", "other-namespace"),
    ):
        assert await deployment.defer_refund(pod) != approval_id
        assert (await get_status(pod, approval_id))["reason"] == "not-found"
    await deployment.review.call_ok(
        "POST", f"/v1/approvals/{approval_id}/decisions", {"decision": "deny", "comment": "Wrong order."}
    )
    assert "Wrong order." in (await new_pod.client.post(deployment.url, json={"order": "A-17"})).text
    assert (await get_status(new_pod, approval_id))["status"] == "denied"


async def test_draft_that_its_pod_has_refused_is_sent_by_no_other(deployment):
    flows = [{"name": "stop", "after": ["untrusted"], "effect": "deny"}]
    pod, other_pod = [await deployment.start_pod(name, flows=flows) for name in ("first", "second")]
    await other_pod.stop()
    approval_id = await deployment.defer_refund(pod)
    pod.sidecar.session.add_labels({"untrusted": LabelSource("a ticket")})
    await deployment.review.submit_vote(approval_id)
    assert (await get_status(pod, approval_id))["response"]["status"] == 403
    await pod.stop()
    await other_pod.start(deployment.spec)
    assert (await get_status(other_pod, approval_id))["response"]["status"] == 403
    assert deployment.upstream.requests == []


QUEUE = "outgate_sidecar.http.deferred:DeferredRequestQueue"
WAITER = "outgate_sidecar.gate.approval_waiter:ApprovalWaiter"
# Each step, with the number of requests that the upstream gets in the end and the status that the agent reads.
KILL_POINTS = {
    "submitted": (("before", f"{QUEUE}.save_request"), 1, "sent"),
    "saved": (("after", f"{QUEUE}.save_request"), 1, "sent"),
    "answered": (("before", f"{WAITER}.handle_answer"), 1, "sent"),
    "approved": (("before", f"{QUEUE}._get_sender"), 1, "sent"),
    "committed": (("before", "outgate_sidecar.gate.gate:Gate._confirm_commit"), 1, "sent"),
    "recorded": (("before", f"{WAITER}.claim_draft"), 1, "sent"),
    "claimed": (("after", f"{WAITER}.claim_draft"), 0, "unknown"),
    "sent": (("before", f"{QUEUE}._save_result"), 1, "unknown"),
}


def create_kill_case(step, role, successor):
    is_quick = (step, role, successor) in (("recorded", "owner", "new pod"), ("sent", "adopter", "restart"))
    return pytest.param(step, role, successor, marks=() if is_quick else pytest.mark.lengthy)


@pytest.mark.parametrize(
    ("step", "role", "successor"),
    [
        create_kill_case(step, role, successor)
        for step in KILL_POINTS
        for role, successor in (
            ("owner", "new pod"),
            ("owner", "restart"),
            ("adopter", "new pod"),
            ("adopter", "restart"),
        )
    ],
)
async def test_sigkill_loses_no_unclaimed_draft_and_never_causes_a_second_effect(
    deployment, monkeypatch, step, role, successor
):
    """The killed sidecar is the one that held the request (`owner`), or one that took it over (`adopter`)."""
    kill_point, expected_count, expected_status = KILL_POINTS[step]
    if role == "adopter":
        await deployment.defer_refund(owner := await deployment.start_pod("owner"))
        await owner.stop()
    process = await deployment.start_process("killed", *kill_point)
    port = int(await process.stdout.readline())
    if role == "owner":
        with suppress(httpx.TransportError):
            async with httpx.AsyncClient(proxy=f"http://127.0.0.1:{port}", trust_env=False) as client:
                await client.post(deployment.url, json={"order": "A-17"})
    [approval_id] = await deployment.list_card_ids()
    await deployment.review.submit_vote(approval_id)
    assert await process.wait() == -signal.SIGKILL
    if successor == "new pod" and expected_status == "unknown":
        monkeypatch.setattr("outgate_review.sidecars.draft_tracker._RESULT_DELAY_SECONDS", -math.inf)
    for name in ["killed"] if successor == "restart" else ["new", "killed"]:
        pod = await deployment.start_pod(name)
        assert (await get_status(pod, approval_id))["status"] == expected_status
        await wait_until(lambda pod=pod: all(held.status != "pending" for held in pod.sidecar.session.state.approvals))
        repeat = await pod.client.post(deployment.url, json={"order": "A-17"})
        assert repeat.headers.get("Outgate-Reason") == (None if expected_status == "sent" else "approval-used")
    assert (len(deployment.upstream.requests), await deployment.list_card_ids()) == (expected_count, [])


@pytest.mark.parametrize("labelled_pod", ["old", "new"])
async def test_draft_is_judged_with_the_labels_that_it_was_held_under(deployment, labelled_pod):
    old_pod = await deployment.start_pod("old")
    new_pod = await deployment.start_pod("new", flows=[{"name": "stop", "after": ["untrusted"], "effect": "deny"}])
    {"old": old_pod, "new": new_pod}[labelled_pod].sidecar.session.add_labels({"untrusted": LabelSource("a ticket")})
    approval_id = await deployment.defer_refund(old_pod)
    await old_pod.stop()
    await deployment.review.submit_vote(approval_id)
    result = await wait_until(lambda: new_pod.sidecar._deferred_queue.get_result(approval_id))
    assert (result.status, len(deployment.upstream.requests)) == ((403, 0) if labelled_pod == "old" else (200, 1))


async def test_draft_of_a_revoked_session_is_never_sent(deployment):
    old_pod = await deployment.start_pod("old")
    approval_id = await deployment.defer_refund(old_pod)
    await old_pod.stop()
    await deployment.review.submit_vote(approval_id)
    await deployment.review.revoke_session("old")
    await deployment.start_pod("new")
    await deployment.wait_for_state(approval_id, "unused")
    assert deployment.upstream.requests == []
