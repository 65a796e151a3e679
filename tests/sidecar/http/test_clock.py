"""Setting the wall clock back does not undo an expiry."""

import time

import pytest

from outgate.task import Task
from outgate_sidecar.session.clock import SessionClock
from tests.support.sidecar import start_sidecar


def advance_then_reset_clock(monkeypatch, proxy, seconds):
    real_time = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real_time() + seconds)
        proxy.sidecar.session.advance_time()
    proxy.sidecar.session.advance_time()


@pytest.mark.parametrize("expected", ["session-expired", "task-expired", "token"])
async def test_expiry_survives_clock_reset_and_restart(tmp_path, monkeypatch, expected):
    spec = {"session": {"expiresAfter": "1h"}} if expected == "session-expired" else {}
    task = Task(expires_after="1h" if expected == "task-expired" else None)
    async with start_sidecar(tmp_path, spec, task=task) as proxy:
        headers = {}
        if expected == "token":
            request = {"workload": proxy.sidecar.session.state.workload, "task": {"expiresAfter": "1h"}}
            headers["Outgate-Task"] = (await proxy.review.call_ok("POST", "/v1/tasks", request))["token"]
            expected = "task-expired"

        async def get_reason():
            return (await proxy.client.get("http://api.test/", headers=headers)).headers["Outgate-Reason"]

        assert await get_reason() == "no-rule"
        advance_then_reset_clock(monkeypatch, proxy, 7200)
        assert await get_reason() == expected
        await proxy.stop_without_closing_record()
        await proxy.start(spec)
        assert await get_reason() == expected


async def test_approval_expires_and_budget_window_advances_after_clock_reset(http_env, monkeypatch):
    limited = http_env.make_rule("limited", methods=["GET"], limit={"requests": 1, "per": "1h"})
    http_env.apply_rules(limited, http_env.make_rule(effect="approve", hold="0s"))
    assert [(await http_env.client.get(http_env.url)).is_success for _ in range(2)] == [True, False]
    approval = (await http_env.client.post(http_env.url)).headers["Outgate-Approval"]
    advance_then_reset_clock(monkeypatch, http_env.proxy, 7200)
    assert (await http_env.client.get(f"http://outgate.internal/approvals/{approval}?wait")).json()[
        "status"
    ] == "expired"
    assert [(await http_env.client.get(http_env.url)).is_success for _ in range(2)] == [True, False]


@pytest.mark.parametrize(("monotonic_after_restart", "expected"), [(530, 10_030), (20, 10_000)])
def test_clock_counts_downtime_in_the_same_boot_and_holds_after_reboot(
    tmp_path, monkeypatch, monotonic_after_restart, expected
):
    with monkeypatch.context() as patch:
        for wall_time, monotonic in ((10_000, 500), (1, monotonic_after_restart)):
            patch.setattr(time, "time", lambda value=wall_time: value)
            patch.setattr(time, "monotonic", lambda value=monotonic: value)
            actual = SessionClock(tmp_path / "clock").advance()
    assert actual == expected
