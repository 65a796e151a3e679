"""A large document is processed in a child, and a worker's decision is used only while it is current."""

import asyncio
import os
import signal
import threading

import pytest
from msgspec.structs import replace

from outgate.action import Destination
from outgate.loader.compiler import compile_policy
from outgate.loader.documents import load_spec
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State
from outgate_sidecar.gate.worker_decisions import decide_in_worker, needs_worker
from outgate_sidecar.workers import MAX_THREAD_BYTES, run_in_worker

LARGE_BYTES = MAX_THREAD_BYTES + 1
RULE = {"name": "api", "hosts": ["api.test"], "methods": ["POST"], "class": "read", "when": "body.ok"}
SPEC = load_spec({"http": [RULE | {"limit": {"requests": 1, "per": "1h"}}]}).spec


async def test_large_document_is_processed_in_a_child_that_keeps_shared_objects_identical():
    shared, copied = [1], [2]
    pid, first, second = await run_in_worker(lambda: (os.getpid(), shared, copied), LARGE_BYTES, [shared])
    assert (pid != os.getpid(), first is shared, second is copied, second) == (True, True, False, [2])


async def test_child_s_refusal_is_raised():
    def refuse():
        raise ActionRefusedError(Reason.UNREDACTABLE, f"from {os.getpid()}", "api")

    with pytest.raises(ActionRefusedError) as raised:
        await run_in_worker(refuse, LARGE_BYTES)
    assert (raised.value.reason, raised.value.rule) == (Reason.UNREDACTABLE, "api")
    assert raised.value.detail != f"from {os.getpid()}"


async def test_killed_child_is_a_refusal():
    parent_pid = os.getpid()
    with pytest.raises(ActionRefusedError, match="time or memory"):
        await run_in_worker(lambda: os.getpid() != parent_pid and signal.raise_signal(signal.SIGKILL), LARGE_BYTES)


async def test_result_that_cannot_be_copied_is_computed_in_the_thread():
    lock = threading.Lock()
    assert await run_in_worker(lambda: lock, LARGE_BYTES) is lock


@pytest.mark.parametrize("padding_bytes", [100_000, LARGE_BYTES])
async def test_decision_is_confirmed_only_for_the_same_policy_and_state(padding_bytes):
    policy, state = compile_policy(SPEC), State()
    body = b'{"ok": true, "text": "%b"}' % (b"x" * padding_bytes)
    headers = {b"content-type": b"application/json"}
    action = HttpAction(Destination("https", "api.test", 443), "POST", "/", headers, body)
    assert needs_worker(action)
    result = await asyncio.wait_for(decide_in_worker(policy, state, action), 30)

    decision = result.confirm(policy, replace(state, spent={"other": {0: 1}}, task_revision=1), action)
    assert (decision.reason, decision.rule) == (Reason.RULE_ALLOWS, policy.rules_by_name["api"])
    assert result.confirm(policy, replace(state, locked=True), action).reason is Reason.LOCKED
    assert result.confirm(policy, replace(state, session_lease=0), action).reason is Reason.LEASE_LAPSED
    assert result.confirm(policy, replace(state, labels=frozenset({"untrusted"})), action) is None
    assert result.confirm(policy, replace(state, spent={decision.counters[0].name: {0: 1}}), action) is None
    assert result.confirm(compile_policy(SPEC), state, action) is None
