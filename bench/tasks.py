"""The cost of tasks in a captured pod: `bench/run.sh tasks [--tasks COUNT]`.

It compares the sidecar's CPU time for a read with and without a cached task, measures what a task's first action adds
(a signature check and one round trip to review), and then uses many tasks to find the peak memory.
The exit status is 1 if a target is missed.
"""

import asyncio
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import uvloop
from aiohttp import web

from bench.proxies.process_stats import format_spread, get_cpu_seconds, get_memory_megabytes
from bench.review_process import create_parser, run_in_subprocess
from outgate.containment.task_tokens import issue_token
from outgate.pod import ServiceEndpoint
from outgate.task import Task
from tests.support.pod import Pod
from tests.support.pod_network import EXTERNAL_ADDRESS
from tests.support.review_replica import ReviewInstallation

MAX_CPU_RATIO, MAX_FIRST_ACTION_MILLISECONDS, MAX_MEGABYTES = 1.3, 20, 512 * 2**20 / 1e6
READ_COUNT, ROUND_COUNT, FIRST_ACTION_COUNT, CLIENT_COUNT = 500, 5, 300, 8
RULES = [{"name": "read", "hosts": [f"http://{EXTERNAL_ADDRESS}"]}]
RESPONSE = b'{"text": "%b"}' % (b"word " * 200)


async def start_review(install: ReviewInstallation) -> tuple[str, bytes]:
    install.auth.register_pod("pod", "agents", "test", "")
    replica = await install.start_replica()
    return replica.url, replica.context.root_key.derive_task_seed()


async def serve_response(_: web.BaseRequest) -> web.Response:
    return web.Response(body=RESPONSE, content_type="application/json")


async def send_reads(http: aiohttp.ClientSession, tokens: Iterable[str]) -> list[float]:
    """Send one read for each token, and return the latencies in milliseconds. An empty token means no task."""
    latencies = []
    for token in tokens:
        headers = {"baggage": f"outgate.task={token}"} if token else {}
        start = time.perf_counter()
        async with http.get(f"http://{EXTERNAL_ADDRESS}/read", headers=headers, raise_for_status=True) as response:
            await response.read()
        latencies.append(1000 * (time.perf_counter() - start))
    return latencies


async def measure_cpu_ratios(pod: Pod, http: aiohttp.ClientSession, token: str) -> list[float]:
    async def measure_cpu_seconds(isolation: str, token: str) -> float:
        await pod.apply_policy({"http": RULES, "session": {"isolation": isolation}})
        await send_reads(http, [token])
        start = get_cpu_seconds(pod.sidecar.pid)
        await send_reads(http, [token] * READ_COUNT)
        return get_cpu_seconds(pod.sidecar.pid) - start

    return [
        1 / await measure_cpu_seconds("session", "") * await measure_cpu_seconds("perTask", token)
        for _ in range(ROUND_COUNT)
    ]


async def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("--tasks", type=int, default=5_000, help="How many tasks to use. The target is for 100000")
    arguments = parser.parse_args()
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outgate-pod-")))
        directory.chmod(0o755)
        (directory / "token").write_text("pod")
        review_pid, (url, seed) = await stack.enter_async_context(
            run_in_subprocess(arguments.postgres, directory, start_review)
        )
        pod = Pod(stack, directory, SimpleNamespace(link=ServiceEndpoint(url, str(directory / "token"))))
        await pod.start({"http": RULES}, None, {})
        await pod.external.serve(80, serve_response)
        connector = aiohttp.TCPConnector(socket_factory=lambda _: pod.network.create_socket(socket.socket))
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))

        def generate_tokens(count: int) -> Iterable[str]:
            task = Task("Answer ticket 91, and write to customer-7@example.com.", "carol", expires_after="1d")
            return (issue_token(seed, "agents/test", task, time.time()) for _ in range(count))

        [token] = generate_tokens(1)
        await pod.apply_policy({"http": RULES, "session": {"isolation": "perTask"}})
        baseline = statistics.median(await send_reads(http, [token] * READ_COUNT))
        pids = pod.sidecar.pid, review_pid
        start_seconds = sum(map(get_cpu_seconds, pids))
        first_latencies = await send_reads(http, generate_tokens(FIRST_ACTION_COUNT))
        cpu_milliseconds = 1000 * (sum(map(get_cpu_seconds, pids)) - start_seconds) / FIRST_ACTION_COUNT
        median, p99 = (statistics.quantiles(first_latencies, n=100)[index] - baseline for index in (49, 98))
        print(f"A task's first action adds {median:.1f} ms, and {p99:.1f} ms at p99", flush=True)
        print(f"CPU time of a first action, in the sidecar and review: {cpu_milliseconds:.1f} ms", flush=True)

        ratios = await measure_cpu_ratios(pod, http, token)
        print(f"CPU time of a read in a cached task, to a plain one: {format_spread(ratios)}", flush=True)

        tokens = generate_tokens(arguments.tasks)
        await asyncio.gather(*(send_reads(http, tokens) for _ in range(CLIENT_COUNT)))
        megabytes = get_memory_megabytes(pod.sidecar.pid, "VmHWM")
        print(f"Peak memory with {arguments.tasks:,} live tasks: {megabytes:.0f} MB")
    return int(
        statistics.median(ratios) >= MAX_CPU_RATIO or p99 >= MAX_FIRST_ACTION_MILLISECONDS or megabytes >= MAX_MEGABYTES
    )


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
