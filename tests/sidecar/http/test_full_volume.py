"""State and records that the sidecar cannot write. tests/conformance has the cases that depend on the protocol."""

import asyncio
import errno
import logging
import os
from contextlib import contextmanager

import pytest
from aiohttp import web

from outgate import events
from outgate_sidecar.session import state_file
from tests.support.prerequisites import wait_until


@pytest.fixture
def fail_writes(monkeypatch, caplog):
    @contextmanager
    def patch_with_no_space(owner=state_file, name="write_atomically"):
        def raise_no_space(*_arguments):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch, caplog.at_level(logging.CRITICAL, "outgate_sidecar.session.session"):
            patch.setattr(owner, name, raise_no_space)
            yield

    return patch_with_no_space


async def get_reason(http_env, method="GET", **options):
    return (await http_env.proxy.client.request(method, http_env.url, **options)).headers.get("outgate-reason")


async def hold_request(http_env):
    """Return the identifier of a pending approval for a GET."""
    http_env.apply_rules(http_env.make_rule(effect="approve", hold="0s"))
    return (await http_env.client.get(http_env.url)).json()["approval"]


async def wait_until_answered(http_env, approval):
    await wait_until(
        lambda: http_env.proxy.sidecar.session.state.get_approval(approval).status is not events.ApprovalStatus.PENDING
    )


@pytest.mark.parametrize("failing_write", ["state", "journal"])
async def test_failed_commit_does_not_consume_the_approval(http_env, fail_writes, failing_write):
    approval = await hold_request(http_env)
    await http_env.review.submit_vote(approval)
    await wait_until_answered(http_env, approval)
    with fail_writes() if failing_write == "state" else fail_writes(http_env.proxy.sidecar.session.journal, "append"):
        assert (await get_reason(http_env), http_env.requests) == ("cannot-record", [])
    assert [await get_reason(http_env), await get_reason(http_env)] == [None, "approval-pending"]
    assert [intent.approval for intent in await http_env.proxy.get_events(events.Intent)] == [approval]


async def test_hold_that_cannot_be_recorded_creates_no_card(http_env, fail_writes):
    http_env.apply_rules(http_env.make_rule(effect="approve", hold="0s"))
    with fail_writes():
        assert await get_reason(http_env) == "cannot-record"
    approval = await hold_request(http_env)
    assert [card["id"] for card in await http_env.review.list_pending()] == [approval]


async def test_unsaved_denial_is_received_again_after_a_restart(http_env, fail_writes):
    approval = await hold_request(http_env)
    with fail_writes():
        await http_env.review.submit_vote(approval, "deny")
        await wait_until_answered(http_env, approval)
        await http_env.proxy.stop_without_closing_record()
    await http_env.proxy.start(http_env.make_spec(http_env.make_rule(effect="approve")))
    assert await get_reason(http_env) == "approval-denied"


async def test_unsaved_revocation_applies_at_once_and_is_saved_when_space_returns(http_env, fail_writes):
    session = http_env.proxy.sidecar.session
    with fail_writes():
        await http_env.review.revoke_session()
        await wait_until(lambda: session.state.revoked)
        assert await get_reason(http_env) == "revoked"
    await wait_until(lambda: session.state_file.load().revoked)


async def test_budget_that_cannot_be_saved_sends_nothing(http_env, fail_writes):
    http_env.apply_rules(budget={"requests": 5})
    with fail_writes(state_file.os, "pwrite"):
        assert (await get_reason(http_env), http_env.requests) == ("cannot-record", [])


async def test_short_write_of_the_budget_sends_nothing(http_env, monkeypatch):
    http_env.apply_rules(budget={"requests": 5})
    monkeypatch.setattr(state_file.os, "pwrite", lambda *_arguments: 1)
    assert (await get_reason(http_env), http_env.requests) == ("cannot-record", [])


async def test_outcome_that_cannot_be_appended_is_recorded_when_space_returns(http_env, fail_writes):
    release = asyncio.Event()

    async def respond_when_released(_request):
        await release.wait()
        return web.Response()

    http_env.apply_rules(http_env.make_rule(trusted=True))
    http_env.routes["/"] = respond_when_released
    request = asyncio.create_task(get_reason(http_env))
    await wait_until(lambda: http_env.requests)
    with fail_writes(http_env.proxy.sidecar.session.journal, "append"):
        release.set()
        assert await request is None
        assert await get_reason(http_env) == "cannot-record"
    (outcome,) = await wait_until(lambda: http_env.proxy.get_events(events.Outcome))
    assert (outcome.status, len(http_env.requests)) == (200, 1)
