"""Three real Raft nodes behind a load balancer that, like Vault's default Service, includes sealed nodes."""

import asyncio
import json
import random
from contextlib import AsyncExitStack

import httpx
import pytest

from outgate.secret import Secret
from outgate_sidecar.credentials import backend
from outgate_sidecar.credentials.vault import seal_detection
from outgate_sidecar.credentials.vault.api import VaultApi
from outgate_sidecar.credentials.vault.seal_detection import NodeState, SealDetector
from tests.support.pod_network import relay_connection
from tests.support.prerequisites import require_program, reserve_port, wait_until


class RaftCluster:
    def __init__(self, directory, stack):
        self._directory, self._stack = directory, stack
        self._ports = [reserve_port() for _ in range(3)]
        self._random = random.Random(1)
        self.connection_count = 0

    async def start(self):
        self._client = await self._stack.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=60))
        await asyncio.gather(*map(self._start_node, range(3)))
        keys = await self.call(0, "POST", "sys/init", secret_shares=1, secret_threshold=1)
        self.token, self._key = Secret(keys["root_token"].encode()), keys["keys"][0]
        self._client.headers["X-Vault-Token"] = keys["root_token"]
        await self.unseal(0)
        await wait_until(self.find_active_node)
        for index in (1, 2):
            await self.call(index, "POST", "sys/storage/raft/join", leader_api_addr=self._get_address(0))
            await self.unseal(index)
        await wait_until(self._has_three_voters, 40)
        balancer = await asyncio.start_server(self._balance_connection, "127.0.0.1", 0)
        self._stack.callback(balancer.abort_clients)
        self._stack.callback(balancer.close)
        self.address = f"http://127.0.0.1:{balancer.sockets[0].getsockname()[1]}"

    def _get_address(self, index):
        return f"http://127.0.0.1:{self._ports[index]}"

    async def _start_node(self, index):
        (directory := self._directory / str(index)).mkdir()
        cluster_address = f"127.0.0.1:{reserve_port()}"
        raft = {"path": str(directory), "node_id": str(index), "performance_multiplier": "1"}
        raft |= {"autopilot_reconcile_interval": "200ms", "autopilot_update_interval": "200ms"}
        listener = {"address": f"127.0.0.1:{self._ports[index]}", "cluster_address": cluster_address}
        config = {
            "storage": {"raft": raft},
            "listener": {"tcp": listener | {"tls_disable": True}},
            "api_addr": self._get_address(index),
            "cluster_addr": f"https://{cluster_address}",
            "disable_mlock": True,
        }
        (directory / "config.json").write_text(json.dumps(config))
        with (directory / "log").open("w") as log:
            process = await asyncio.create_subprocess_exec(
                require_program("vault"), "server", f"-config={directory}/config.json", stdout=log, stderr=log, env={}
            )
        self._stack.push_async_callback(process.wait)
        self._stack.callback(process.kill)
        await wait_until(lambda: "server started" in (directory / "log").read_text(), 60)

    async def _balance_connection(self, reader, writer):
        self.connection_count += 1
        await relay_connection(reader, writer, self._random.choice(self._ports))

    async def call(self, index, method, path, **body):
        response = await self._client.request(method, f"{self._get_address(index)}/v1/{path}", json=body or None)
        return response.json() if response.content else {}

    async def unseal(self, index):
        await self.call(index, "POST", "sys/unseal", key=self._key)

    async def _has_three_voters(self):
        await self.call(0, "POST", "sys/storage/raft/autopilot/configuration", server_stabilization_time="1s")
        response = await self.call(0, "GET", "sys/storage/raft/configuration")
        await asyncio.sleep(0.2)
        return [server["voter"] for server in response["data"]["config"]["servers"]] == [True] * 3

    async def find_active_node(self):
        """Return a list with the index of the active node, or an empty one."""
        await asyncio.sleep(0.1)
        return [index for index in range(3) if not (await self.call(index, "GET", "sys/health"))["standby"]]

    async def seal_active_node(self):
        (index,) = await wait_until(self.find_active_node)
        await self.call(index, "POST", "sys/seal")
        return index


@pytest.mark.lengthy
@pytest.mark.timeout(180)
async def test_only_a_cluster_without_an_active_node_counts_as_sealed(tmp_path):
    async with AsyncExitStack() as stack:
        await (cluster := RaftCluster(tmp_path, stack)).start()
        first_index = await cluster.seal_active_node()
        await wait_until(cluster.find_active_node)
        apis = [VaultApi(cluster.address, None) for _ in range(12)]
        for api in apis:
            stack.callback(api.close)
            await api.check_seal()
            response = await api.call("lookup-token", lambda client: client.auth.token.lookup_self(), cluster.token)
            assert response.data["policies"] == ["root"]
        for api in apis * 5:
            await api.check_seal()
        connection_count = cluster.connection_count
        for api in apis:
            await api.check_seal()
        assert cluster.connection_count <= connection_count + 3

        # The last node has no quorum. It stays unsealed, and cannot be sealed through the API.
        second_index = await cluster.seal_active_node()
        assert not (await cluster.call(3 - first_index - second_index, "GET", "sys/health"))["sealed"]
        results = await asyncio.gather(*(api.check_seal() for api in apis[:4]), return_exceptions=True)
        assert [type(result) for result in results] == [backend.VaultSealedError] * 4

        await cluster.unseal(second_index)
        await wait_until(cluster.find_active_node, 40)

        async def is_unsealed():
            return await asyncio.gather(apis[0].check_seal(), return_exceptions=True) == [None]

        await wait_until(is_unsealed)


@pytest.mark.parametrize(
    ("nodes", "expected_sealed"),
    [
        ("ACTIVE", False),
        ("STANDBY", False),
        ("SEALED", True),
        ("SEALED STANDBY ACTIVE", False),
        ("SEALED SEALED STANDBY STANDBY ACTIVE", False),
        ("SEALED SEALED STANDBY", True),
    ],
)
async def test_seal_is_decided_for_the_cluster(monkeypatch, nodes, expected_sealed):
    monkeypatch.setattr(seal_detection, "_SAMPLE_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(seal_detection, "ACTIVE_NODE_TIMEOUT_SECONDS", 0.1 if expected_sealed else 30)
    generator = random.Random(1)

    async def read_node_state():
        return NodeState[generator.choice(nodes.split())]

    detector = SealDetector(read_node_state)
    results = [(await asyncio.gather(detector.check_seal(), return_exceptions=True))[0] for _ in range(50)]
    assert {isinstance(result, backend.VaultSealedError) for result in results} == {expected_sealed}
