"""Budgets of tokens and cost on several pods, and the usage that review shows."""

import asyncio
from collections import Counter

import msgspec
import pytest

from outgate.model.containment import Budget
from outgate.task import Task
from outgate_review.approvals.formatting import build_session_fields
from outgate_review.schemas import SessionInfo
from outgate_sidecar.gate import model_budgets
from tests.review.shared_state.test_tasks import build_task_header, issue_token
from tests.support.model_apis import TOKEN_COUNT, ModelApiServer
from tests.support.prerequisites import wait_until
from tests.support.review_replica import on_both_databases

CALL = {"model": "claude-sonnet-4-6", "max_tokens": 2000, "stream": True, "messages": []}
# 400 tokens at $3 a million, 600 at $0.30 and 200 at $15.
CALL_MICRODOLLARS = 4380


@pytest.fixture
def model(team, monkeypatch):
    monkeypatch.setattr(model_budgets, "_POLL_INTERVAL_SECONDS", 0.1)
    server = ModelApiServer()
    team.upstream.routes |= server.get_routes("/v1/messages")
    team.rules = {"model": {"preset": "anthropic"}}
    return server


async def call_model(pod, headers=None, **fields):
    return (await pod.client.post("/v1/messages", json=CALL | fields, headers=headers)).headers.get("Outgate-Reason")


@pytest.mark.parametrize(
    ("options", "token_fields"),
    [
        ({"job": "fix", "budget": {"tokens": 10 * TOKEN_COUNT - 1}}, None),
        ({"job": "fix", "task": Task(budget=Budget(cost="0.04"))}, None),
        ({"budgets": [{"for": "policy", "per": "1h", "cost": "0.04"}]}, None),
        ({"budgets": [{"for": "principal", "per": "1h", "cost": 0.04}]}, {"principal": "ann"}),
        ({}, {"budget": {"cost": "0.04"}}),
    ],
    ids=["job", "job-task", "policy", "principal", "token"],
)
async def test_fifty_parallel_calls_on_two_pods_pass_a_budget_by_less_than_one_call(team, model, options, token_fields):
    pods = [await team.start_pod(name, **options) for name in ("first", "second")]
    headers = token_fields and build_task_header(await issue_token(team.first_replica, **token_fields))
    reasons = await asyncio.gather(*(call_model(pod, headers) for pod in pods * 25))
    assert (Counter(reasons), len(model.bodies)) == ({None: 10, "budget-spent": 40}, 10)


async def test_each_job_has_its_own_budget(team, model):
    pods = [await team.start_pod(name, job=name, budget={"tokens": 1}) for name in ("first", "second")]
    assert [await call_model(pod) for pod in pods * 2] == [None, None, "budget-spent", "budget-spent"]


@pytest.mark.parametrize("job", ["", "fix"])
async def test_one_approval_adds_the_budget_once_for_all_waiting_calls(team, model, job):
    review = team.first_replica
    pod = await team.start_pod("first", job=job, budget={"tokens": 2 * TOKEN_COUNT, "whenSpent": "approve"})
    assert [await call_model(pod) for _ in range(2)] == [None, None]
    calls = asyncio.gather(*(call_model(pod, system=str(index)) for index in range(3)))
    card = await review.wait_for_card()
    assert (card["reason"], len(model.bodies)) == ("budget-needs-approval", 2)
    assert "budget of 2,400 tokens" in card["headline"]
    await review.submit_vote(card["id"])
    await review.submit_vote((await review.wait_for_card())["id"], "deny")
    assert Counter(await calls) == {None: 2, "approval-denied": 1}
    assert not pod.sidecar.session.state.admitted


async def test_person_is_asked_when_reservations_outlast_the_wait(team, model, monkeypatch):
    monkeypatch.setattr(model_budgets, "MAX_RESERVATION_WAIT_SECONDS", 0)
    pod = await team.start_pod("first", job="fix", budget={"tokens": 2000, "whenSpent": "approve"})
    model.resume.clear()
    calls = asyncio.gather(call_model(pod), call_model(pod))
    await team.first_replica.submit_vote((await team.first_replica.wait_for_card())["id"])
    await wait_until(lambda: len(model.bodies) == 2)
    model.resume.set()
    assert await calls == [None, None]


@on_both_databases
async def test_review_shows_usage_across_a_restart_to_those_who_may_see_the_session(team, model):
    review, pod = team.first_replica, await team.start_pod("first")
    await call_model(pod)
    await pod.stop()
    await pod.start({"http": [{"name": "model", "preset": "anthropic", "hosts": [team.url]}]})
    pod.client.base_url = team.url
    await call_model(pod)
    await call_model(pod, model="<b>invented</b>")
    await pod.stop()

    async def get_overview():
        overview = await review.call_ok("GET", "/v1/overview?period=24h")
        return overview if sum(step["calls"] for step in overview["modelUsage"]) == 3 else None

    overview = await wait_until(get_overview)
    assert overview["usageByPolicy"]["agents/test"]["microdollars"] == 2 * CALL_MICRODOLLARS
    assert list(overview["usageByModel"]) == ["claude-sonnet-4-6", "other"]
    session = msgspec.convert(await review.call_ok("GET", f"/v1/sessions/{pod.sidecar.session.id}"), SessionInfo)
    assert {field.label: field.text for field in build_session_fields(session)}["Model usage"].splitlines() == [
        "claude-sonnet-4-6: $0.00876 for 2 calls, 2,000 tokens in (1,200 cached), 400 out (100 reasoning)",
        "other: no price for 1 call, 1,000 tokens in (600 cached), 200 out (50 reasoning)",
    ]
    team.install.auth.teams["alice"] = ["billing"]
    assert (await review.call_ok("GET", "/v1/overview?period=24h"))["usageByModel"] == {}
