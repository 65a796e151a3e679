import asyncio
import hashlib
import os

import pytest

from outgate import events
from outgate_sidecar.gate import approval_waiter
from tests.support.prerequisites import wait_until
from tests.support.sidecar import SECRET


def require_approval(http_env, hold="10s", *, approvals=None, **fields):
    spec = http_env.make_spec(
        http_env.make_rule(effect="approve", class_="disclose", hold=hold, **fields), approvals=approvals or {}
    )
    http_env.proxy.apply_policy(spec)
    return spec


def start_post(http_env, client=None, path="/", content=b"draft", **headers):
    return asyncio.create_task((client or http_env.client).post(http_env.url + path, content=content, headers=headers))


async def wait_for_status(http_env, approval_id):
    return (await http_env.client.get(f"http://outgate.internal/approvals/{approval_id}?wait")).json()


async def test_held_request_is_sent_on_approval(http_env, client):
    require_approval(http_env)
    request = start_post(http_env, client, "/a?b=1", **{"Outgate-Justification": "asked to"})
    card = await http_env.review.wait_for_card()
    assert http_env.requests == []
    assert f"POST {http_env.url}/a?b=1" in str(card) and "asked to" in str(card) and SECRET not in str(card)
    await http_env.review.submit_vote(card["id"])
    assert (await request).text == "ok"
    (recorded,) = http_env.requests
    assert (recorded.body, recorded.headers["Authorization"]) == (b"draft", f"Bearer {SECRET}")
    assert "Outgate-Justification" not in recorded.headers
    assert (await http_env.proxy.get_events(events.Intent))[0].approval == card["id"]


async def test_retry_after_the_hold_timeout_uses_the_approval_once(http_env):
    require_approval(http_env, "10ms")
    first = await start_post(http_env, traceparent="1")
    approval_id = first.headers["outgate-approval"]
    assert (first.status_code, first.headers["retry-after"]) == (428, "5")
    assert f"http://outgate.internal/approvals/{approval_id}?wait" in first.json()["detail"]
    assert (await start_post(http_env)).headers["outgate-approval"] == approval_id
    waiting = asyncio.create_task(wait_for_status(http_env, approval_id))
    await http_env.review.submit_vote(approval_id)
    assert (await waiting)["status"] == "approved"
    assert http_env.requests == []
    assert (await start_post(http_env, traceparent="2")).status_code == 200
    repeated = await start_post(http_env)
    assert (repeated.status_code, len(http_env.requests)) == (428, 1) and repeated.headers[
        "outgate-approval"
    ] != approval_id


@pytest.mark.parametrize("change", [{"content": b"other"}, {"path": "/?a"}, {"path": "/b"}, {"X-Forward-To": "x"}])
async def test_approval_covers_no_other_request(http_env, change):
    require_approval(http_env, "10ms")
    approval_id = (await start_post(http_env)).headers["outgate-approval"]
    await http_env.review.submit_vote(approval_id)
    await wait_for_status(http_env, approval_id)
    assert (await start_post(http_env, **change)).status_code == 428
    assert http_env.requests == []


async def test_approval_is_invalid_after_the_credential_changes(http_env):
    spec = require_approval(http_env)
    request = start_post(http_env)
    card = await http_env.review.wait_for_card()
    spec["credentials"][0]["vault"]["path"] = "stronger"
    http_env.proxy.apply_policy(spec)
    await http_env.review.submit_vote(card["id"])
    second = await wait_until(http_env.review.list_pending)
    assert http_env.requests == []
    await http_env.review.submit_vote(second[0]["id"], "deny")
    assert (await request).status_code == 403


async def test_exactly_one_of_concurrent_identical_requests_is_sent(http_env):
    require_approval(http_env)
    requests = [start_post(http_env) for _ in range(10)]
    await wait_until(lambda: http_env.proxy.sidecar.gate._approval_waiter._waiter_counts.total() == 10)
    card = await http_env.review.wait_for_card()
    assert len(await http_env.review.list_pending()) == 1
    await http_env.review.submit_vote(card["id"])
    assert sorted(response.status_code for response in await asyncio.gather(*requests)) == [200] + [409] * 9
    assert len(http_env.requests) == 1


async def test_denial_returns_its_comment_and_a_retry_creates_no_card(http_env):
    require_approval(http_env)
    request = start_post(http_env)
    await http_env.review.submit_vote((await http_env.review.wait_for_card())["id"], "deny", "wrong customer")
    for response in (await request, await start_post(http_env)):
        assert response.json()["reason"] == "approval-denied" and "wrong customer" in response.json()["detail"]
    assert (http_env.requests, await http_env.review.list_pending()) == ([], [])


async def test_pending_approval_expires_and_a_retry_creates_another(http_env):
    require_approval(http_env, approvals={"expiresAfter": "1s"})
    responses = await asyncio.gather(start_post(http_env), start_post(http_env))
    assert [response.json()["reason"] for response in responses] == ["approval-expired"] * 2
    require_approval(http_env, "10ms")
    assert (await start_post(http_env)).headers["outgate-approval"] != responses[0].headers["outgate-approval"]


async def test_approved_request_is_not_sent_after_the_client_disconnects(http_env):
    require_approval(http_env)
    _, writer = await http_env.connect()
    writer.write(b"POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\n\r\nx")
    card = await http_env.review.wait_for_card()
    writer.transport.abort()
    await wait_until(lambda: not http_env.proxy.sidecar.listener.connections)
    await http_env.review.submit_vote(card["id"])
    assert (await wait_for_status(http_env, card["id"]))["status"] == "approved"
    assert (http_env.requests, await http_env.proxy.get_events(events.Intent)) == ([], [])


async def test_large_held_body_is_spooled_and_arrives_intact(http_env, client):
    require_approval(http_env)
    body = os.urandom(9 * 2**20)
    request = start_post(http_env, client, content=body)
    await http_env.review.submit_vote((await http_env.review.wait_for_card())["id"])
    assert (await request).status_code == 200
    assert hashlib.sha256(http_env.requests[0].body).digest() == hashlib.sha256(body).digest()


async def test_request_over_the_pending_approval_limit_gets_429(http_env):
    require_approval(http_env, "0s")
    statuses = [
        (await start_post(http_env, path=f"/{index}")).status_code
        for index in range(approval_waiter.MAX_PENDING_APPROVALS + 1)
    ]
    assert statuses == [428] * approval_waiter.MAX_PENDING_APPROVALS + [429]


async def test_every_use_credential_requires_approval(http_env):
    spec = http_env.make_spec(http_env.make_rule(hold="10ms"))
    spec["credentials"][0]["approval"] = "everyUse"
    http_env.proxy.apply_policy(spec)
    assert (await http_env.client.get(http_env.url)).status_code == 428
    assert "token" in str(await http_env.review.wait_for_card())


async def test_session_approval_is_requested_once(http_env):
    http_env.apply_rules(session={"approval": "required"})
    requests = [start_post(http_env, path=path) for path in ("/a", "/b")]
    await http_env.review.submit_vote((await http_env.review.wait_for_card())["id"])
    assert [response.status_code for response in await asyncio.gather(*requests, start_post(http_env))] == [200] * 3
    assert len(await http_env.proxy.get_events(events.Held)) == 1


async def test_session_approval_approves_no_action_even_if_only_its_answer_was_recorded(http_env):
    http_env.apply_rules(http_env.make_rule(effect="approve", hold="10ms"), session={"approval": "required"})
    admission = (await start_post(http_env)).headers["outgate-approval"]
    http_env.proxy.sidecar.session.record_with_retry(
        events.Answered(admission, events.ApprovalStatus.APPROVED, 2.0**40)
    )
    response = await start_post(http_env)
    assert (response.status_code, http_env.requests) == (428, []) and response.headers["outgate-approval"] != admission


async def test_deferred_request_is_sent_once_on_approval_across_restarts(http_env):
    spec = require_approval(http_env, deferred=True)
    body = os.urandom(600_000)
    first, repeat = await start_post(http_env, content=body), await start_post(http_env, content=body)
    approval_id = first.headers["outgate-approval"]
    assert (first.status_code, repeat.status_code, repeat.headers["outgate-approval"]) == (202, 202, approval_id)
    await http_env.proxy.stop_without_closing_record()
    await http_env.review.submit_vote(approval_id)
    await http_env.proxy.start(spec)
    http_env.client = http_env.proxy.client
    result = await wait_for_status(http_env, approval_id)
    assert (result["status"], result["response"]["status"], result["response"]["body"]) == ("sent", 200, "ok")
    await http_env.proxy.stop_without_closing_record()
    await http_env.proxy.start(spec)
    await http_env.proxy.get_events()
    assert [(recorded.body, recorded.headers["Authorization"]) for recorded in http_env.requests] == [
        (body, f"Bearer {SECRET}")
    ]


async def test_denied_deferred_request_is_never_sent(http_env):
    require_approval(http_env, deferred=True)
    approval_id = (await start_post(http_env)).headers["outgate-approval"]
    await http_env.review.submit_vote(approval_id, "deny")
    assert ((await wait_for_status(http_env, approval_id))["status"], http_env.requests) == ("denied", [])


async def test_pending_approval_survives_a_restart_of_either_side(http_env):
    spec = require_approval(http_env, "10ms")
    approval_id = (await start_post(http_env)).headers["outgate-approval"]
    await http_env.proxy.stop_without_closing_record()
    await http_env.review.stop()
    await http_env.review.start()
    await http_env.proxy.start(spec)
    http_env.client = http_env.proxy.client
    await http_env.review.submit_vote(approval_id)
    await wait_for_status(http_env, approval_id)
    assert (await start_post(http_env)).status_code == 200
