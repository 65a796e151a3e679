"""Grants and `defaultEffect: approve`, and attempts to widen either."""

import asyncio

import pytest
import yaml

from outgate import events
from outgate.policy import addresses
from outgate.trace import LabelSource
from tests.support.prerequisites import wait_until
from tests.support.review import run_outgate
from tests.support.upstream import UpstreamServer

GRANT = {"maxUses": 20, "ttl": "1h"}


def hold_comments(http_env, *rules, **fields):
    fields = {"effect": "approve", "class_": "disclose", "hold": "0s", "approvalGrant": GRANT} | fields
    http_env.apply_rules(*rules, http_env.make_rule(**fields))


async def post_comment(http_env, text="again", path="/issues/7", to="carol", **options):
    return await http_env.client.post(http_env.url + path, json={"to": to, "text": text}, **options)


async def submit_vote(http_env, approval_id, decision="approve", user="alice", **fields):
    body = {"decision": decision, **fields}
    return await http_env.review.call_api("POST", f"/v1/approvals/{approval_id}/decisions", body, user=user)


async def grant_uses(http_env, uses):
    approval_id = (await post_comment(http_env, "first")).headers["outgate-approval"]
    assert (await submit_vote(http_env, approval_id, uses=uses))[0] == 200
    await http_env.client.get(f"http://outgate.internal/approvals/{approval_id}?wait")
    assert (await post_comment(http_env, "first")).status_code == 200
    return approval_id


async def test_grant_covers_exactly_its_uses_and_records_the_approver(http_env):
    hold_comments(http_env)
    approval_id = await grant_uses(http_env, 3)
    responses = await asyncio.gather(*(post_comment(http_env, f"comment {index}") for index in range(8)))
    assert sorted(response.status_code for response in responses) == [200] * 3 + [428] * 5
    assert [intent.approvers for intent in await http_env.proxy.get_events(events.Intent)] == [("alice",)] * 4
    assert (await http_env.review.get_card(approval_id))["grant"]["used"] == 3


async def test_grant_covers_no_other_target_value_method_or_signal(http_env):
    hold_comments(http_env, guard=["$.to"])
    await grant_uses(http_env, 20)
    for change in (
        {"path": "/issues/8"},
        {"path": "/issues/7?notify=all"},
        {"to": "mallory"},
        {"headers": {"X-HTTP-Method-Override": "DELETE"}},
        {"text": "ghp_" + "a1B2c3" * 6},
    ):
        assert (await post_comment(http_env, **change)).status_code == 428, change
    assert (await post_comment(http_env)).status_code == 200


@pytest.mark.parametrize("ending", ["label", "withdrawal", "policy", "ttl"])
async def test_grant_ends(http_env, ending):
    hold_comments(http_env, approvalGrant=GRANT | ({"ttl": "1ms"} if ending == "ttl" else {}))
    approval_id = await grant_uses(http_env, 20)
    if ending == "label":
        http_env.proxy.sidecar.session.add_labels({"pii": LabelSource("a response")})
    elif ending == "withdrawal":
        _, output, _ = await run_outgate("approvals", "withdraw", approval_id, "--state", http_env.review.state)
        assert "withdrawn by" in output
    elif ending == "policy":
        hold_comments(http_env)
    assert (await post_comment(http_env)).status_code == 428


@pytest.mark.parametrize(("fields", "uses"), [({"approvalGrant": None}, 1), ({}, 21)])
async def test_approver_cannot_exceed_the_rule(http_env, fields, uses):
    hold_comments(http_env, **fields)
    approval_id = (await post_comment(http_env)).headers["outgate-approval"]
    assert (await submit_vote(http_env, approval_id, uses=uses))[0] == 400
    assert (await submit_vote(http_env, approval_id))[1]["grant"] is None


@pytest.fixture
def public_loopback(monkeypatch):
    """Only a public address is reached without a rule, and the upstream of a test is on loopback."""
    classify = addresses._classify_address
    monkeypatch.setattr(addresses, "_classify_address", lambda address: classify(address)._replace(is_public=True))


def ask_for_missing_rules(http_env, *rules, hold="20s", **spec):
    http_env.proxy.apply_policy({"defaultEffect": "approve", "http": rules, "approvals": {"hold": hold}, **spec})


async def test_host_without_a_rule_gets_one_card_that_allows_only_reads(http_env, public_loopback):
    async with UpstreamServer() as upstream:
        url = f"http://docs.test:{upstream.port}"
        ask_for_missing_rules(http_env)
        reads = [asyncio.create_task(http_env.client.get(f"{url}/{index}")) for index in range(5)]
        await wait_until(lambda: http_env.proxy.sidecar.gate._approval_waiter._waiter_counts.total() == 5)
        card = await http_env.review.wait_for_card()
        assert len(await http_env.review.list_pending()) == 1
        await http_env.review.submit_vote(card["id"])
        assert [response.status_code for response in await asyncio.gather(*reads)] == [200] * 5
        assert not any("authorization" in request.headers for request in upstream.requests)

        # The rule on the card is valid, and permits the reads.
        ask_for_missing_rules(http_env, *yaml.safe_load(card["evidence"][0]["text"]), hold="0s")
        assert (await http_env.client.get(url)).status_code == 200
        assert (await http_env.client.post(url)).status_code == 428
        rules = yaml.safe_load((await http_env.review.wait_for_card())["evidence"][0]["text"])
        ask_for_missing_rules(http_env, *rules)


async def test_allowed_host_is_still_subject_to_deny_rules_and_flows(http_env, public_loopback):
    async with UpstreamServer() as upstream:
        url, client = f"http://docs.test:{upstream.port}", http_env.client
        ask_for_missing_rules(
            http_env, {"name": "no", "hosts": [url], "paths": ["/admin"], "effect": "deny"}, hold="0s"
        )
        await http_env.review.submit_vote(approval_id := (await client.get(url)).headers["outgate-approval"])
        await client.get(f"http://outgate.internal/approvals/{approval_id}?wait")
        responses = [
            await client.get(f"{url}/page"),
            await client.get(f"{url}/admin"),
            await client.post(url),
            await client.request("GET", url, content=b"data"),
            await client.get(url, headers={"X-HTTP-Method-Override": "DELETE"}),
            await client.get(f"http://other.test:{upstream.port}"),
        ]
        http_env.proxy.sidecar.session.add_labels({"sensitive": LabelSource("a response")})
        assert [response.status_code for response in responses] == [200, 403, 428, 428, 428, 428]
        assert (await client.get(f"{url}/later")).status_code != 200
        assert len(upstream.requests) == 1


async def test_host_without_a_rule_reaches_no_private_address_and_a_denial_covers_its_reads(http_env):
    ask_for_missing_rules(http_env)
    for url, decision, reason in ((http_env.url, "approve", "private-address"), ("https://b.test", "deny", "denied")):
        read = asyncio.create_task(http_env.client.get(url))
        await http_env.review.submit_vote((await http_env.review.wait_for_card())["id"], decision)
        assert reason in (await read).headers["outgate-reason"]
        assert reason in (await http_env.client.get(f"{url}/other")).headers["outgate-reason"]
    assert http_env.requests == []
