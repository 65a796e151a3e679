"""The effect of locks, policy edits and outages on open and later requests."""

import asyncio
import time

import httpx
import msgspec
import pytest
from aiohttp import web

from outgate import events
from outgate.wire.feed import Envelope
from outgate_cli.local_deployment import build_local_envelope
from outgate_sidecar.links import review
from tests.support.prerequisites import wait_until


async def stream_forever(request):
    response = web.StreamResponse()
    await response.prepare(request)
    while True:
        await response.write(b"tick\n")
        await asyncio.sleep(0.02)


async def get_reason(http_env, method="GET"):
    return (await http_env.client.request(method, http_env.url)).headers.get("outgate-reason")


@pytest.mark.parametrize("class_", ["read", "write"])
async def test_lock_between_commit_and_send_stops_the_request(http_env, client, monkeypatch, class_):
    http_env.apply_rules(http_env.make_rule(class_=class_))
    assert (await client.get(http_env.url)).status_code == 200
    relay = http_env.proxy.sidecar.http_services
    admit = relay.gate.admit

    async def admit_then_lock(*arguments):
        context = await admit(*arguments)
        http_env.apply_rules(locked=True)
        return context

    monkeypatch.setattr(relay.gate, "admit", admit_then_lock)
    assert (await client.get(http_env.url)).headers["outgate-reason"] == "locked"
    await asyncio.sleep(0.1)
    assert len(http_env.requests) == 1


@pytest.mark.parametrize("trigger", ["edit", "lock", "review lock", "revocation"])
async def test_open_download_is_aborted_when_no_longer_permitted(http_env, client, trigger):
    http_env.routes["/"] = stream_forever
    async with client.stream("GET", http_env.url) as response:
        lines = response.aiter_lines()
        await anext(lines)
        match trigger:
            case "edit":
                http_env.apply_rules(http_env.make_rule(paths=["/other"]))
            case "lock":
                http_env.apply_rules(locked=True)
            case "review lock":
                await http_env.review.lock()
            case "revocation":
                await http_env.review.revoke_session()
        with pytest.raises(httpx.TransportError):
            async for _ in lines:
                pass
    expected = {"edit": "no-rule", "revocation": "revoked"}.get(trigger, "locked")
    assert await get_reason(http_env) == (await http_env.proxy.get_events(events.Outcome))[0].fault == expected


async def test_edit_that_still_permits_a_stream_leaves_it_open(http_env):
    http_env.routes["/"] = stream_forever
    async with http_env.client.stream("GET", http_env.url) as response:
        lines = response.aiter_lines()
        await anext(lines)
        http_env.apply_rules(http_env.make_rule("renamed"))
        assert [await anext(lines) for _ in range(3)] == ["tick"] * 3


async def test_lock_ends_a_wait_for_approval(http_env):
    http_env.apply_rules(http_env.make_rule(effect="approve"))
    request = asyncio.create_task(get_reason(http_env))
    await http_env.review.wait_for_card()
    http_env.apply_rules(locked=True)
    assert await request == "locked"


async def test_response_labels_apply_to_later_conditions(http_env):
    clean = "!('sensitive' in labels)"
    http_env.apply_rules(
        http_env.make_rule("crm", paths=["/crm"], labels=["sensitive"], when=clean),
        http_env.make_rule(paths=["/"], when=clean),
    )
    assert await get_reason(http_env) is None
    assert (await http_env.client.get(f"{http_env.url}/crm")).text == "ok"
    assert await get_reason(http_env) == "no-rule"


async def test_restart_preserves_the_ca_labels_and_revocation(http_env):
    await http_env.client.get(http_env.url)
    await http_env.review.revoke_session()
    await wait_until(lambda: http_env.proxy.sidecar.session.state.revoked)
    bundle = http_env.proxy.ca_file.read_bytes()
    await http_env.proxy.stop_without_closing_record()
    await http_env.proxy.start(http_env.make_spec())
    http_env.client = http_env.proxy.client
    assert (await get_reason(http_env), http_env.proxy.ca_file.read_bytes()) == ("revoked", bundle)
    assert http_env.proxy.sidecar.session.state.labels == {"untrusted"}


async def test_without_review_reads_succeed_and_writes_get_503(http_env, monkeypatch):
    monkeypatch.setattr(review, "REVIEW_TIMEOUT_SECONDS", 0.1)
    http_env.apply_rules(http_env.make_rule("read", methods=["GET"]), http_env.make_rule("write", class_="write"))
    await http_env.review.stop()
    await wait_until(lambda: not http_env.proxy.sidecar.review.is_up)
    assert (await get_reason(http_env), await get_reason(http_env, "POST")) == (None, "review-unavailable")
    assert [request.method for request in http_env.requests] == ["GET"]
    monkeypatch.undo()
    await http_env.review.start()
    assert await get_reason(http_env, "POST") is None
    assert [intent.rule for intent in await http_env.proxy.get_events(events.Intent)] == ["read", "write"]


async def test_full_spool_refuses_requests_until_review_drains_it(http_env):
    journal = http_env.proxy.sidecar.session.journal
    await http_env.review.stop()
    journal._max_segments = 2
    while not journal.is_full:
        journal.append(events.Transcribed(1, "output", "x" * 60_000))
    assert (await get_reason(http_env), http_env.requests) == ("cannot-record", [])
    await http_env.review.start()
    await wait_until(lambda: not journal.is_full)
    assert await get_reason(http_env) is None


async def test_session_over_the_record_rate_is_refused_until_it_recovers(http_env):
    session = http_env.proxy.sidecar.session
    session._record_quota_bytes = 0
    while not session.journal.written_bytes:
        session.record_with_retry(events.Transcribed(1, "output", "x" * 60_000))
    session.advance_time()
    assert (await get_reason(http_env), http_env.requests) == ("too-many", [])
    await wait_until(lambda: not session.is_rate_limited)
    assert await get_reason(http_env) is None


async def test_expired_lease_refuses_requests_and_aborts_open_streams(http_env):
    http_env.routes["/"] = stream_forever
    sidecar = http_env.proxy.sidecar
    async with http_env.client.stream("GET", http_env.url) as response:
        sidecar.session.renew_lease(events.Leased(policy=time.monotonic() + 0.1))
        with pytest.raises(httpx.TransportError):
            await response.aread()
    response = await http_env.client.get(http_env.url)
    assert (response.status_code, response.json()["reason"]) == (503, "lease-lapsed")


async def test_lagging_replica_cannot_undo_a_lock(http_env):
    sidecar = http_env.proxy.sidecar
    old = build_local_envelope(sidecar.session.policy.spec, 5)
    assert sidecar.feed.apply_envelope(Envelope(uid="local", generation=6, revision=6, locked=True, lease=60))
    assert not sidecar.feed.apply_envelope(old)
    assert await get_reason(http_env) == "locked"


@pytest.mark.parametrize("changes", [{"version": 2}, {"requires": ("later",)}, {"manifest": '{"later": true}'}])
async def test_unsupported_policy_locks_the_sidecar(http_env, changes, caplog):
    sidecar = http_env.proxy.sidecar
    sidecar.feed.apply_envelope(
        msgspec.structs.replace(build_local_envelope(sidecar.session.policy.spec, 9), **changes)
    )
    assert await get_reason(http_env) == "locked"
    assert "restart the pod" in caplog.text
    caplog.clear()
