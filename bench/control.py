"""Admission and feed latency of a real operator on a real API server: `bench/run.sh control [SIDECARS]`."""

import asyncio
import base64
import os
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from statistics import median

import aiohttp
import jsonpatch
import msgspec
import uvloop
import yaml

from bench.proxies.clients import get_percentile
from bench.proxies.environment import make_policy
from bench.proxies.process_stats import format_spread, get_cpu_seconds, get_memory_megabytes
from outgate.pod import POLICY_LABEL
from outgate.wire.feed import PATH, Envelope
from tests.operator.conftest import OperatorFixture
from tests.support.prerequisites import OUTGATE, wait_until

POLICIES = "/apis/outgate.dev/v1alpha1/namespaces/default/agentpolicies"
PODS_PER_SECOND = 50
DURATION_SECONDS = 10


def make_admission_review(pod: dict) -> dict:
    kind, resource = {"group": "", "version": "v1", "kind": "Pod"}, {"group": "", "version": "v1", "resource": "pods"}
    request = {"uid": str(uuid.uuid4()), "kind": kind, "resource": resource, "namespace": "default", "object": pod}
    request |= {"operation": "CREATE", "userInfo": {"username": "bench", "uid": "", "groups": []}, "dryRun": False}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}


async def measure_admission(operator: OperatorFixture, client: aiohttp.ClientSession, pid: int) -> None:
    """Call both webhooks for each pod, as the API server does. Latency is measured from the scheduled start time."""
    tls_options = operator.get_tls_options()
    metadata = {"name": "agent", "namespace": "default", "labels": {POLICY_LABEL: "bench"}}
    containers = [{"name": name, "image": "agent", "env": [{"name": "A", "value": "b"}]} for name in ("agent", "tools")]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
    pod["spec"] = {"serviceAccountName": "agent", "containers": containers}

    async def call(hook: str, pod_manifest: dict) -> dict:
        url = f"https://127.0.0.1:{operator.ports['admission']}/{hook}"
        async with client.post(url, json=make_admission_review(pod_manifest), **tls_options) as response:
            result = (await response.json())["response"]
        assert result["allowed"], result
        return result

    injected = jsonpatch.apply_patch(
        pod, msgspec.json.decode(base64.b64decode((await call("inject-pod", pod))["patch"]))
    )

    async def admit(due: float) -> float:
        await asyncio.sleep(due - time.perf_counter())
        await call("inject-pod", pod)
        await call("check-pod", injected)
        return (time.perf_counter() - due) * 1000

    start, before, count = time.perf_counter() + 0.2, get_cpu_seconds(pid), PODS_PER_SECOND * DURATION_SECONDS
    times = await asyncio.gather(*(admit(start + number / PODS_PER_SECOND) for number in range(count)))
    print(
        f"Admission at {PODS_PER_SECOND} pods a second: "
        f"median {median(times):.1f} ms, p99 {get_percentile(times, 99):.1f} ms"
    )
    print(f"  The target is 20. Each pod costs {(get_cpu_seconds(pid) - before) / count * 1000:.1f} ms of CPU")


async def measure_feed(operator: OperatorFixture, client: aiohttp.ClientSession, pid: int, count: int) -> None:
    """Simulate `count` sidecars, each a TLS WebSocket whose pod token the API server verifies."""
    tls_options, headers = operator.get_tls_options(), {"Authorization": f"Bearer {operator.create_token('bench')}"}
    url = f"https://127.0.0.1:{operator.ports['feed']}{PATH.format(policy='bench')}"
    decode, semaphore = msgspec.json.Decoder(Envelope).decode, asyncio.Semaphore(32)

    async def connect() -> aiohttp.ClientWebSocketResponse:
        async with semaphore:
            return await client.ws_connect(url, headers=headers, **tls_options)

    async def wait_for_generation(link: aiohttp.ClientWebSocketResponse, generation: int) -> None:
        while decode((await link.receive()).data).generation < generation:
            pass

    idle = get_memory_megabytes(pid)
    links = await asyncio.gather(*(connect() for _ in range(count)))
    await asyncio.gather(*(wait_for_generation(link, 1) for link in links))
    print(f"{count:,} sidecars add {get_memory_megabytes(pid) - idle:.0f} MB to the operator's {idle:.0f} MB")
    durations: dict[str, list[float]] = {"An edit": [], "A lock": []}
    for generation in range(2, 12):
        locked = generation % 2 == 0
        receivers = asyncio.gather(*(wait_for_generation(link, generation) for link in links))
        await asyncio.sleep(0.5)
        start = time.perf_counter()
        await asyncio.to_thread(operator.call, "PATCH", f"{POLICIES}/bench", {"spec": {"locked": locked}})
        await receivers
        durations["A lock" if locked else "An edit"].append((time.perf_counter() - start) * 1000)
    for title, times in durations.items():
        print(f"{title} reaches all of them in {format_spread(times)} ms; the target is 1,000")
    before = get_cpu_seconds(pid)
    await asyncio.sleep(20)
    print(f"Idle, they cost the operator {(get_cpu_seconds(pid) - before) / 20:.3f} of a core")


async def main(sidecars: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        operator = OperatorFixture(directory)
        config = {"install": {"namespace": "default"}, "listen": "127.0.0.1", "ports": operator.ports}
        (directory / "config.yaml").write_text(yaml.safe_dump(config))
        address = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(operator.api_port)}
        command = [OUTGATE, "operator", "--config", directory / "config.yaml", "--account", directory]
        with subprocess.Popen(command, env=os.environ | address, stderr=subprocess.DEVNULL) as process:
            try:
                await wait_until(operator.is_ready, 60)
                envelope = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "bench"}}
                operator.call("POST", POLICIES, envelope | {"spec": make_policy() | {"serviceAccounts": ["agent"]}})
                async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
                    await measure_admission(operator, client, process.pid)
                    await measure_feed(operator, client, process.pid, sidecars)
            finally:
                process.kill()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]) if sys.argv[1:] else 5000))
