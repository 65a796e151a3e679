"""One approved action, and a real sidecar that gets SIGKILL after each of its steps."""

import asyncio
import json
import signal

from aiohttp import web

from outgate import events
from tests.support.pod import run_pod
from tests.support.prerequisites import wait_until

RULE = {"name": "pay", "hosts": ["http://api.test"], "methods": ["POST"], "class": "write", "effect": "approve"}
PAY_COMMAND = ("curl", "-s", "-d", "amount=5", "http://api.test/pay")


async def test_no_approval_is_lost_and_no_action_repeated():
    request_bodies, released = [], asyncio.Event()

    async def upstream(request):
        request_bodies.append(await request.text())
        await released.wait()
        return web.Response(text="paid")

    async def restart_sidecar():
        await pod.stop_sidecar(signal.SIGKILL)
        await pod.start_sidecar()

    async def request_approval():
        refusal = json.loads(await pod.check_output(*PAY_COMMAND))
        assert refusal["reason"] == "approval-pending"
        [card] = await pod.review.list_pending()
        assert card["id"] in refusal["detail"]
        return card["id"]

    async def wait_for_approval(approval_id):
        response = await pod.check_output("curl", "-s", f"http://outgate.internal/approvals/{approval_id}?wait")
        assert json.loads(response)["status"] == "approved"

    async def wait_for_execution_state(approval_id, state):
        async def has_state():
            return ((await pod.review.get_card(approval_id))["fate"] or {}).get("state") == state

        await wait_until(has_state)

    async with run_pod({"http": [RULE], "approvals": {"hold": "10ms"}}) as pod:
        await pod.external.serve(80, upstream)
        first_id = await request_approval()
        await restart_sidecar()
        assert await request_approval() == first_id, "held"

        await pod.stop_sidecar(signal.SIGKILL)
        await pod.review.submit_vote(first_id)
        await pod.start_sidecar()
        await wait_for_approval(first_id)
        await restart_sidecar()
        curl_process = await pod.spawn(*PAY_COMMAND)
        await wait_until(lambda: request_bodies)

        await restart_sidecar()
        released.set()
        assert await curl_process.wait() != 0
        await wait_for_execution_state(first_id, "unknown")
        second_id = await request_approval()
        assert (second_id != first_id, len(request_bodies)) == (True, 1), (
            "an action that may have had its effect needs a new approval"
        )

        await pod.review.submit_vote(second_id)
        await wait_for_approval(second_id)
        assert await pod.check_output(*PAY_COMMAND) == "paid"
        await restart_sidecar()
        await wait_for_execution_state(second_id, "finished")
        assert await request_approval() not in (first_id, second_id)
        assert request_bodies == ["amount=5"] * 2
        assert [intent.approval for intent in await pod.get_events(events.Intent)] == [first_id, second_id]
