"""A task's labels and budgets on several pods."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web

from outgate.wire import task_state
from outgate_sidecar.links import review as review_link
from outgate_sidecar.links import task_cache
from tests.review.shared_state.test_tasks import build_task_header, get_refusal_reason, issue_token
from tests.support.prerequisites import wait_until

ISOLATED = {"isolation": "perTask", "task": "required"}
NO_LEAK = [{"name": "sensitive-then-sink", "effect": "deny"}]
both_databases = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)


async def start_pods(team, **spec):
    spec = {"session": ISOLATED, "flows": NO_LEAK, **spec}
    return await team.start_pod("first", **spec), await team.start_pod("second", team.second_replica, **spec)


async def read_ticket(pod, token):
    return await get_refusal_reason(pod, token, "GET", "/tickets/91")


@both_databases
async def test_label_reaches_every_cached_copy_before_its_data_is_requested(team):
    first, second = await start_pods(team)
    token, neighbour = [await issue_token(team.first_replica) for _ in range(2)]
    assert await read_ticket(second, token) is None

    async def serve_customer(_):
        return web.json_response([await read_ticket(second, token), await get_refusal_reason(second, token)])

    team.upstream.routes["/customers/7"] = serve_customer
    response = await first.client.get("/customers/7", headers=build_task_header(token))
    assert response.json() == ["flow-denies", "flow-denies"]
    assert [await get_refusal_reason(pod, neighbour) for pod in (first, second)] == [None, None]


async def test_action_is_not_held_by_the_label_of_its_own_response(team):
    del team.rules["mail"]["trusted"], team.rules["mail"]["guard"]
    first, second = await start_pods(team)
    token = await issue_token(team.first_replica)
    assert await get_refusal_reason(second, token) is None
    assert await get_refusal_reason(first, token, path="/mail") is None
    assert [await get_refusal_reason(pod, token, path="/mail") for pod in (first, second)] == ["approval-pending"] * 2


async def test_vouched_value_reaches_other_pods_and_a_written_value_never_does(team):
    async def serve_customer(request):
        return web.json_response({"email": f"{request.path[-1]}@example.test"})

    team.rules["customers"] = {"paths": ["/customers/*"], "vouches": ["$.email"], "vouchesAlways": True}
    team.upstream.routes |= {"/customers/7": serve_customer, "/customers/8": serve_customer}
    first, second = await start_pods(team)
    token, neighbour = [await issue_token(team.first_replica) for _ in range(2)]
    await read_ticket(second, token)
    await get_refusal_reason(first, token, json={"email": "8@example.test"})
    await get_refusal_reason(first, token, "GET", "/customers/7")
    assert await get_refusal_reason(second, token, path="/mail", json={"to": "7@example.test"}) is None
    await get_refusal_reason(second, token, "GET", "/customers/8")
    for task, address in ((token, "8@example.test"), (neighbour, "7@example.test")):
        assert await get_refusal_reason(second, task, path="/mail", json={"to": address}) == "approval-pending"


def test_restrictions_are_never_displaced_and_their_overflow_is_marked(monkeypatch):
    monkeypatch.setattr(task_state, "MAX_TASK_ENTRIES", 1)
    monkeypatch.setattr(task_state, "MAX_TASK_RESTRICTIONS", 1)
    restriction, other = (task_state.TaskEntry(task_state.RESTRICTION_KIND, key, b"") for key in (b"1", b"2"))
    old, new = (task_state.TaskEntry("vouched", key, b"") for key in (b"1", b"2"))
    assert set(task_state.merge_entries(restriction, old, new)) == {restriction, new}
    overflowed = task_state.merge_entries(restriction, other)
    assert task_state.OVERFLOW_KIND in [entry.kind for entry in task_state.merge_entries(*overflowed, old, new)]


async def test_cached_read_makes_no_request_to_review(team, monkeypatch):
    pod, token = await team.start_pod("server", session=ISOLATED), await issue_token(team.first_replica)
    await read_ticket(pod, token)
    messages, send_message = [], pod.sidecar.review.send_message
    monkeypatch.setattr(pod.sidecar.review, "send_message", lambda sent: (messages.append(sent), send_message(sent)))
    assert [await read_ticket(pod, token) for _ in range(5)] == [None] * 5
    assert not [message for message in messages if isinstance(message, task_state.TaskSync)]


async def test_label_survives_eviction_a_new_pod_and_a_new_review(team, monkeypatch):
    monkeypatch.setattr(task_cache, "MAX_CACHED_TASKS", 0)
    first, token = await team.start_pod("first", session=ISOLATED, flows=NO_LEAK), await issue_token(team.first_replica)
    await get_refusal_reason(first, token, "GET", "/customers/7")
    await wait_until(lambda: not first.sidecar.session.state.isolated)
    assert await get_refusal_reason(first, token) == "flow-denies"
    await first.stop()
    await team.first_replica.stop()
    second = await team.start_pod("second", await team.install.start_replica(), session=ISOLATED, flows=NO_LEAK)
    assert await get_refusal_reason(second, token) == "flow-denies"


async def test_unresponsive_holder_loses_its_copy_before_a_label_is_taken(team, monkeypatch):
    monkeypatch.setattr(task_state, "TASK_LEASE_SECONDS", 1.5)
    first, second = await start_pods(team)
    token = await issue_token(team.first_replica)
    assert await read_ticket(second, token) is None
    with monkeypatch.context() as patch:
        patch.setattr(second.sidecar.review, "send_message", lambda message: None)
        patch.setattr(second.sidecar._task_link, "on_changed", lambda task_id: None)
        assert await get_refusal_reason(first, token, "GET", "/customers/7") is None
        assert not second.sidecar.task_cache.is_current(token["id"])
    assert await read_ticket(second, token) == "flow-denies"


async def test_unknown_task_is_refused_while_review_is_down(team, monkeypatch):
    pod, token = await team.start_pod("server", session=ISOLATED), await issue_token(team.first_replica)
    monkeypatch.setattr(review_link, "REVIEW_TIMEOUT_SECONDS", 0.1)
    await team.first_replica.stop()
    assert (await read_ticket(pod, token), team.upstream.requests) == ("review-unavailable", [])


@both_databases
async def test_token_budget_is_spent_once_by_concurrent_pods(team):
    pods, token = await start_pods(team), await issue_token(team.first_replica, budget={"requests": 5})
    reasons = await asyncio.gather(*(read_ticket(pod, token) for pod in pods * 6))
    assert (Counter(reasons), len(team.upstream.requests)) == ({None: 5, "budget-spent": 7}, 5)


async def test_budgets_of_a_task_a_principal_and_a_policy(team):
    budgets = [
        {"for": name, "per": "1h", "write": count} for name, count in (("task", 2), ("principal", 3), ("policy", 4))
    ]
    first, second = await start_pods(team, budgets=budgets)
    one, two, other = [await issue_token(team.first_replica, principal=name) for name in ("ann", "ann", "bob")]
    for token, permitted_count, subject in ((one, 2, "task"), (two, 1, "principal"), (other, 1, "policy")):
        assert [await get_refusal_reason(first, token) for _ in range(permitted_count)] == [None] * permitted_count
        refused = await second.client.post("/log", headers=build_task_header(token))
        assert f"the {subject}'s budget" in refused.json()["detail"]
    assert first.sidecar.session.state.spent == {}


async def test_budget_is_restored_after_its_period(team):
    pod = await team.start_pod("server", budgets=[{"for": "policy", "per": "1s", "write": 1}])
    assert (await pod.client.post("/log")).status_code == 200
    while (response := await pod.client.post("/log")).status_code != 200:
        assert response.headers["Outgate-Reason"] == "budget-spent"
        await asyncio.sleep(0.2)
    assert team.count_posts("/log") == 2


async def test_parallel_pods_of_a_job_have_a_label_before_its_data_is_requested(team):
    first, second = await start_pods(team, job="batch", session={})
    assert (await second.client.get("/tickets/91")).status_code == 200

    async def serve_customer(_):
        return web.Response(text=(await second.client.get("/tickets/91")).headers.get("Outgate-Reason"))

    team.upstream.routes["/customers/7"] = serve_customer
    assert (await first.client.get("/customers/7")).text == "flow-denies"


async def test_parallel_pods_of_a_job_cannot_overdraw_a_budget_with_reads(team):
    pods = await start_pods(team, job="batch", session={}, budget={"requests": 4})
    for pod in pods * 4:
        await pod.client.get("/tickets/91")
    assert len(team.upstream.requests) == 4


async def test_label_of_a_task_does_not_spill_over_to_other_pods_of_its_job(team):
    first, second = await start_pods(team, job="batch", budget={"write": 9})
    token, neighbour = [await issue_token(team.first_replica) for _ in range(2)]
    await get_refusal_reason(first, token, "GET", "/customers/7")
    assert [await get_refusal_reason(pod, neighbour) for pod in (first, second, second)] == [None] * 3


async def test_streamed_bytes_count_against_a_shared_budget(team):
    async def generate_chunks():
        for _ in range(3):
            yield bytes(1000)

    first, second = await start_pods(team)
    token = await issue_token(team.first_replica, budget={"bytesOut": 5000})
    assert await get_refusal_reason(first, token, content=generate_chunks()) is None
    await first.stop()
    assert await get_refusal_reason(second, token, content=generate_chunks()) == "budget-spent"
