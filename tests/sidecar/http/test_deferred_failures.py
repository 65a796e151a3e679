"""The status of a deferred request after a failure in the sidecar."""

import errno
import os
import threading

import pytest

from outgate_sidecar import event_loop
from outgate_sidecar.http import deferred
from tests.support.prerequisites import wait_until
from tests.support.upstream import wait_forever


@pytest.fixture
def rule(http_env):
    http_env.apply_rules(rule := http_env.make_rule(effect="approve", deferred=True))
    return rule


async def defer_and_approve(http_env):
    approval = (await http_env.client.post(http_env.url, content=b"body")).headers["Outgate-Approval"]
    await http_env.review.submit_vote(approval)
    return approval


async def get_status(http_env, approval):
    return (await http_env.client.get(f"http://outgate.internal/approvals/{approval}?wait")).json()


async def test_stop_while_sending_gives_unknown_outcome_after_each_restart(http_env, rule):
    http_env.routes["/"] = wait_forever
    approval = await defer_and_approve(http_env)
    await wait_until(lambda: http_env.requests)
    await http_env.proxy.stop_without_closing_record()
    for _ in range(2):
        await http_env.restart(rule)
        status = await get_status(http_env, approval)
        assert (status["status"], "The outcome is unknown" in status["next"]) == ("unknown", True)
    assert len(http_env.requests) == 1


async def test_full_disk_keeps_result_in_memory_and_restart_makes_it_unknown(http_env, rule, monkeypatch):
    def write_unless_result(path, data, write=deferred.write_atomically):
        if path.suffix == ".result":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, data)

    monkeypatch.setattr(deferred, "write_atomically", write_unless_result)
    approval = await defer_and_approve(http_env)
    assert (await get_status(http_env, approval))["response"]["status"] == 200
    await http_env.restart(rule)
    assert ((await get_status(http_env, approval))["status"], len(http_env.requests)) == ("unknown", 1)


async def test_exception_before_sending_is_logged_without_its_text_and_retried(http_env, rule, monkeypatch, caplog):
    errors, send = [RuntimeError("a secret")], deferred.DeferredRequestQueue._send_when_approved

    async def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return await send(*arguments)

    monkeypatch.setattr(event_loop, "RESTART_DELAY_SECONDS", 0)
    monkeypatch.setattr(deferred.DeferredRequestQueue, "_send_when_approved", fail_once)
    assert (await get_status(http_env, await defer_and_approve(http_env)))["status"] == "sent"
    assert ("RuntimeError at" in caplog.text, "a secret" in caplog.text) == (True, False)
    caplog.clear()


async def test_body_is_synced_off_the_event_loop(http_env, rule, monkeypatch):
    threads = {}
    monkeypatch.setattr(os, "fsync", lambda fd: threads.update({os.fstat(fd).st_size: threading.current_thread()}))
    assert (await http_env.client.post(http_env.url, content=bytes(600_000))).status_code == 202
    assert threads[600_000] is not threading.current_thread()
