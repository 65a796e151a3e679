"""A task's approvals on several pods, and stopping one task."""

import asyncio
from collections import Counter

from outgate_sidecar.gate import approval_waiter
from tests.review.shared_state.test_task_state import both_databases, read_ticket, start_pods
from tests.review.shared_state.test_tasks import build_task_header, get_refusal_reason, issue_token
from tests.support.prerequisites import wait_until
from tests.support.upstream import wait_forever


async def send_mail(pod, token, address="a@example.test"):
    return await get_refusal_reason(pod, token, path="/mail", json={"to": address})


async def wait_for_answer(pod, card):
    await wait_until(lambda: pod.sidecar.session.state.get_approval(card["id"]).status != "pending")


@both_databases
async def test_one_card_serves_every_pod_and_its_approval_is_used_once(team):
    pods, review = await start_pods(team), team.first_replica
    token = await issue_token(review)
    assert [await send_mail(pod, token) for pod in pods] == ["approval-pending"] * 2
    [card] = await review.call_ok("GET", "/v1/approvals")
    await review.submit_vote(card["id"])
    for pod in pods:
        await wait_for_answer(pod, card)
    reasons = await asyncio.gather(*(send_mail(pod, token) for pod in pods))
    assert (Counter(reasons)[None], team.count_posts("/mail")) == (1, 1)
    assert [await send_mail(pod, token) for pod in pods] == ["approval-pending"] * 2


async def test_pending_card_survives_a_rollout(team):
    (old_pod, new_pod), review = await start_pods(team), team.first_replica
    token = await issue_token(review)
    assert await send_mail(old_pod, token) == "approval-pending"
    await old_pod.stop()
    [card] = await review.call_ok("GET", "/v1/approvals")
    await review.submit_vote(card["id"])
    await read_ticket(new_pod, token)
    await wait_for_answer(new_pod, card)
    assert await send_mail(new_pod, token) is None
    assert (await review.call_ok("GET", f"/v1/approvals/{card['id']}"))["fate"]["state"] in ("sent", "finished")


async def test_flood_uses_only_the_slots_of_its_task_and_stop_revokes_only_that_task(team, monkeypatch):
    monkeypatch.setattr(approval_waiter, "MAX_PENDING_APPROVALS", 2)
    (first, second), review = await start_pods(team), team.first_replica
    flooder, neighbour = [await issue_token(review) for _ in range(2)]
    reasons = [await send_mail(first, flooder, f"{index}@example.test") for index in range(3)]
    assert (reasons[-1], await send_mail(first, neighbour)) == ("too-many", "approval-pending")
    cards = await review.call_ok("GET", "/v1/approvals")
    await review.submit_vote(cards[-1]["id"], "stop")
    assert await read_ticket(second, flooder) == "revoked"
    await wait_until(lambda: first.sidecar.session.state.isolated[flooder["id"]].status == "revoked")
    assert [await read_ticket(pod, neighbour) for pod in (first, second)] == [None, None]
    assert [card["isolatedTask"] for card in await review.call_ok("GET", "/v1/approvals")] == [neighbour["id"]]


async def test_revocation_aborts_the_open_actions_of_one_task(team):
    (first, second), review = await start_pods(team), team.first_replica
    token, ended, neighbour = [await issue_token(review) for _ in range(3)]
    team.upstream.routes["/tickets/1"] = wait_forever
    request = asyncio.create_task(first.client.get("/tickets/1", headers=build_task_header(token)))
    await wait_until(lambda: team.upstream.requests)
    team.install.auth.teams["mallory"] = ["billing"]
    assert (await review.call_api("POST", f"/v1/tasks/{token['id']}/revocation", {}, user="mallory"))[0] == 403
    assert (await review.call_api("POST", "/v1/tasks/unknown/revocation", {}))[0] == 404
    assert (await review.call_ok("POST", f"/v1/tasks/{token['id']}/revocation", {}))["status"] == "revoked"
    assert (await request).headers["Outgate-Reason"] == "revoked"
    await review.call_ok("POST", f"/v1/tasks/{ended['id']}/end", {})
    assert [await read_ticket(second, task) for task in (token, ended, neighbour)] == ["revoked", "task-expired", None]
