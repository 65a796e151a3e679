"""A real sidecar with two review replicas on PostgreSQL."""

import asyncio
from types import SimpleNamespace

import pytest

from outgate.pod import ServiceEndpoint
from outgate_sidecar.credentials.backend_factories import create_empty_backend
from tests.support.prerequisites import reserve_port, wait_until
from tests.support.review_channels import post_to_channel
from tests.support.sidecar import ProxySidecar
from tests.support.upstream import UpstreamServer

pytestmark = pytest.mark.parametrize("database", ["postgres"], indirect=True)


@pytest.fixture
async def deployment(install, receiver, tmp_path):
    """The sidecar connects to `first_replica`, which `restart` replaces."""
    port, channels = reserve_port(), [{"name": "on-call", **receiver.settings}]
    deployment = SimpleNamespace(second_replica=await install.start_replica(channels=channels))
    deployment.first_replica = await install.start_replica(port, channels=channels)
    install.auth.register_pod("pod", "agents", "test")
    (tmp_path / "token").write_text("pod")

    async def restart():
        await deployment.first_replica.stop()
        deployment.first_replica = await install.start_replica(port, channels=channels)

    async with UpstreamServer() as deployment.upstream:
        url = f"http://127.0.0.1:{deployment.upstream.port}"
        rule = {"name": "comment", "hosts": [url], "methods": ["POST"], "class": "disclose", "effect": "approve"}
        proxy = ProxySidecar(
            tmp_path,
            SimpleNamespace(link=ServiceEndpoint(deployment.first_replica.url, str(tmp_path / "token"))),
            create_empty_backend(),
            {},
        )
        await proxy.start({"http": [rule], "approvals": {"channel": "on-call", "hold": "60s", "quorum": 2}})
        deployment.send = lambda: asyncio.create_task(proxy.client.post(url, content=b"Fixed."))
        deployment.restart, deployment.proxy = restart, proxy
        yield deployment
        await proxy.stop()


async def wait_for_response_status(deployment, id):
    async def status():
        return ((await deployment.second_replica.get_card(id))["fate"] or {}).get("status")

    return await wait_until(status)


async def test_concurrent_retries_and_votes_send_the_action_once(deployment, receiver):
    retries = [deployment.send() for _ in range(8)]
    id = (await deployment.second_replica.wait_for_card())["id"]
    decisions = [
        (replica, name)
        for name in ("alice", "bob", "carol")
        for replica in (deployment.first_replica, deployment.second_replica)
    ]
    results = await asyncio.gather(
        *(post_to_channel(r.url, "on-call", receiver.sign_vote(id, approver=n)) for r, n in decisions)
    )
    assert [status for status, _ in results].count(200) == 2
    assert await wait_for_response_status(deployment, id) == 200
    # A retry that came after the approval was used is a new action, and waits.
    await deployment.second_replica.revoke_session()
    assert [response.status_code for response in await asyncio.gather(*retries)].count(200) == 1
    assert [request.body for request in deployment.upstream.requests] == [b"Fixed."]


async def test_an_action_is_sent_once_though_review_restarts_after_each_step(deployment):
    request = deployment.send()
    id = (await deployment.second_replica.wait_for_card())["id"]
    for user in ("alice", "bob"):
        await deployment.restart()
        await deployment.second_replica.submit_vote(id, user=user)
    assert (await request).status_code == 200
    await deployment.restart()
    assert await wait_for_response_status(deployment, id) == 200
    assert (len(deployment.upstream.requests), await deployment.second_replica.list_pending()) == (1, [])
