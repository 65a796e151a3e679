"""The link to review survives an invalid card and an exception."""

import pytest
from msgspec.structs import replace

from outgate.task import MAX_PARAMS, MAX_SUMMARY_LENGTH, Task
from outgate.wire import MAX_MESSAGE_BYTES
from outgate_review.approvals import submission
from outgate_review.sidecars import ingest
from outgate_sidecar import event_loop
from outgate_sidecar.gate import approval_waiter
from tests.support.sidecar import start_sidecar

SPEC = {
    "http": [
        {
            "name": "post",
            "hosts": ["api.test"],
            "methods": ["POST"],
            "class": "write",
            "effect": "approve",
            "hold": "0s",
        }
    ]
}


@pytest.mark.parametrize("summary_length", [4200, MAX_SUMMARY_LENGTH])
async def test_card_shows_both_tasks_in_full(tmp_path, summary_length):
    pod_task = Task("p" * summary_length, params={f"p{index}": index for index in range(MAX_PARAMS)})
    token_task = {"summary": "t" * 4200, "params": {f"t{index}": index for index in range(MAX_PARAMS)}}
    async with start_sidecar(tmp_path, SPEC, task=pod_task) as proxy:
        request = {"workload": proxy.sidecar.session.state.workload, "task": token_task}
        token = (await proxy.review.call_ok("POST", "/v1/tasks", request))["token"]
        for _ in range(2):
            narrowed = await proxy.client.post(
                "http://outgate.internal/tasks", headers={"Outgate-Task": token}, json={}
            )
            token = narrowed.json()["token"]
        assert (await proxy.client.post("https://api.test/", headers={"Outgate-Task": token})).status_code == 428
        card = await proxy.review.wait_for_card()
        assert card["task"]["summary"] == f"{pod_task.summary}\n{token_task['summary']}"
        assert (len(card["task"]["params"]), len(card["taskIds"])) == (2 * MAX_PARAMS, 3)
        assert await proxy.get_events()


@pytest.mark.parametrize("defect", ["invalid-field", "too-large", "bug-in-review"])
async def test_card_that_review_rejects_is_denied_and_recording_continues(http_env, monkeypatch, defect):
    changes = {"invalid-field": {"generation": "one"}, "too-large": {"why": "x" * MAX_MESSAGE_BYTES}}.get(defect, {})
    create_card = approval_waiter.ApprovalWaiter._create_card
    monkeypatch.setattr(
        approval_waiter.ApprovalWaiter, "_create_card", lambda *arguments: replace(create_card(*arguments), **changes)
    )
    if not changes:
        monkeypatch.setattr(submission.CardSubmitter, "submit_card", None)
    http_env.apply_rules(
        http_env.make_rule("write", methods=["PUT"], class_="write"), http_env.make_rule(effect="approve")
    )
    assert (await http_env.client.post(http_env.url)).headers["Outgate-Reason"] == "approval-denied"
    assert (await http_env.client.put(http_env.url)).status_code == 200


@pytest.mark.parametrize("side", ["sidecar", "review"])
async def test_exception_on_the_link_is_logged_without_its_text_and_the_link_recovers(
    http_env, monkeypatch, caplog, side
):
    owner, name = (
        (http_env.proxy.sidecar.session.journal, "read_records")
        if side == "sidecar"
        else (ingest.ChainCursor, "extract_approval_notes")
    )
    original = getattr(owner, name)

    def fail_once(*arguments):
        monkeypatch.setattr(owner, name, original)
        raise RuntimeError("a secret")

    monkeypatch.setattr(event_loop, "RESTART_DELAY_SECONDS", 0)
    monkeypatch.setattr(owner, name, fail_once)
    http_env.apply_rules(http_env.make_rule(class_="write"))
    assert (await http_env.client.post(http_env.url)).status_code == 200
    assert ("RuntimeError at" in caplog.text, "a secret" in caplog.text) == (True, False)
    caplog.clear()
