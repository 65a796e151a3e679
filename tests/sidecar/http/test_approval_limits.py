"""The limits on approvals and on deferred requests."""

from outgate.card import MAX_CARD_BODY_BYTES
from outgate_sidecar.gate import approval_waiter
from outgate_sidecar.http import deferred
from tests.support.upstream import wait_forever


async def hold_request(http_env, path="/", **request):
    return (await http_env.client.post(http_env.url + path, **request)).headers["outgate-approval"]


async def approve_request(http_env, path="/"):
    await http_env.review.submit_vote(approval_id := await hold_request(http_env, path))
    return approval_id, await get_status(http_env, approval_id)


async def get_status(http_env, approval_id):
    return (await http_env.client.get(f"http://outgate.internal/approvals/{approval_id}?wait")).json()


async def test_unused_approvals_count_against_the_tracked_limit(http_env, monkeypatch):
    monkeypatch.setattr(approval_waiter, "MAX_TRACKED_APPROVALS", 2)
    http_env.apply_rules(http_env.make_rule(effect="approve", hold="0s"))
    for path in ("/a", "/b"):
        await approve_request(http_env, path)
    assert [(await http_env.client.post(http_env.url + path)).status_code for path in ("/c", "/a", "/c")] == [
        429,
        200,
        428,
    ]


async def test_card_truncates_a_long_justification_and_a_large_body(http_env):
    http_env.apply_rules(http_env.make_rule(effect="approve", hold="0s"))
    headers = {"Outgate-Justification": "j" * (approval_waiter.MAX_JUSTIFICATION_LENGTH + 1)}
    card = await http_env.review.get_card(
        approval_id := await hold_request(http_env, content=b"x" * (MAX_CARD_BODY_BYTES + 1), headers=headers)
    )
    assert (card["justification"], card["bodySize"]) == (
        "j" * approval_waiter.MAX_JUSTIFICATION_LENGTH,
        MAX_CARD_BODY_BYTES + 1,
    )
    assert len(await http_env.review.call_ok("GET", f"/v1/approvals/{approval_id}/body")) == MAX_CARD_BODY_BYTES


async def test_deferred_request_that_times_out_is_not_resent(http_env, monkeypatch):
    monkeypatch.setattr(deferred, "SEND_TIMEOUT_SECONDS", 0.3)
    http_env.apply_rules(http_env.make_rule(effect="approve", deferred=True))
    http_env.routes["/"] = wait_forever
    _, result = await approve_request(http_env)
    assert (result["response"]["status"], result["response"]["cut"]) == (0, True)
    assert len(http_env.requests) <= 1


async def test_oldest_deferred_result_is_deleted_over_max_results(http_env, monkeypatch):
    monkeypatch.setattr(deferred, "MAX_RESULTS", 2)
    http_env.apply_rules(http_env.make_rule(effect="approve", deferred=True))
    approval_ids = [(await approve_request(http_env, f"/{number}"))[0] for number in range(3)]
    assert [(await get_status(http_env, approval_id))["status"] for approval_id in approval_ids] == ["sent"] * 3
    queue = http_env.proxy.sidecar._deferred_queue
    assert [queue.get_result(approval_id) is not None for approval_id in approval_ids] == [False, True, True]
