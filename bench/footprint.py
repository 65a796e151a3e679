"""The sidecar's memory and start-up: `bench/run.sh footprint`."""

import asyncio
import socket
import ssl
import subprocess
import sys
import time
from contextlib import AsyncExitStack

from bench.proxies import clients
from bench.proxies.environment import STREAM_PORT, BenchEnvironment, Proxy, make_policy, start_environment
from bench.proxies.peers import BARE, HOST
from bench.proxies.process_stats import count_descriptors, format_spread, get_memory_megabytes, reset_peak_memory
from outgate.pod import METRICS_PORT
from tests.support.pod_network import EXTERNAL_ADDRESS, POD_ADDRESS

STREAM_COUNT = 1000
LIBRARIES = "aiohttp.web, cryptography.x509, hvac, prometheus_client"


async def measure_startup(environment: BenchEnvironment) -> float:
    """Return the seconds from the sidecar's start until its startup probe would pass."""
    await environment.pod.stop_sidecar()
    start = time.perf_counter()
    starting = asyncio.create_task(environment.pod.start_sidecar())
    with environment.pod.external.create_socket(socket.socket) as probe:
        while probe.connect_ex((POD_ADDRESS, METRICS_PORT)):
            await asyncio.sleep(0.005)
    assert (await environment.pod.fetch_status_page("/ready")).endswith("ready\n")
    duration = time.perf_counter() - start
    await starting
    return duration


def format_memory(pid: int) -> str:
    """Format the total and anonymous resident memory. The difference is libraries, shared by a node's sidecars."""
    return f"{get_memory_megabytes(pid):.0f} MB, {get_memory_megabytes(pid, 'RssAnon'):.0f} of them its own"


async def measure_idle_memory(environment: BenchEnvironment) -> str:
    """Return the idle memory after one request with a credential."""
    await environment.run_load(environment.outgate, "/files/1k", 1, "--h1")
    await asyncio.sleep(3)
    return format_memory(environment.outgate.pid)


async def measure_stream_memory(
    environment: BenchEnvironment, proxy: Proxy, tls_context: ssl.SSLContext, port: int, address: str
) -> str:
    async with AsyncExitStack() as stack:
        for _ in range(STREAM_COUNT):
            plain = clients.open_socket(environment, port, address)
            reader, writer = await asyncio.open_connection(sock=plain, ssl=tls_context, server_hostname=HOST)
            stack.callback(lambda writer=writer: writer.transport.abort())
            writer.write(f"GET /open HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
            assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
        assert count_descriptors(proxy.pid) > 2 * STREAM_COUNT
        usage = format_memory(proxy.pid)
    await asyncio.sleep(1)  # Let the upstream's handlers detect the closed connections.
    return usage


def measure_import_memory() -> str:
    code = f"import {LIBRARIES}; print(flush=True); open(0).read()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        return format_memory(process.pid)


async def measure_memory_growth(environment: BenchEnvironment, *arguments: object) -> float:
    reset_peak_memory(environment.outgate.pid)
    before = get_memory_megabytes(environment.outgate.pid)
    await environment.pod.check_output("curl", "-sSf", "--http1.1", "-o", "/dev/null", *arguments)
    return get_memory_megabytes(environment.outgate.pid, "VmHWM") - before


async def main() -> None:
    async with start_environment() as environment:
        await environment.pod.external.serve(
            STREAM_PORT, clients.handle_stream, environment.pod.pki.create_server_context(HOST)
        )
        print(f"Idle, with `when`, `mcp` and a guard: {await measure_idle_memory(environment)}")
        plain = [rule for rule in make_policy()["http"] if not rule.keys() & {"when", "mcp", "guard"}]
        await environment.pod.apply_policy(make_policy() | {"http": plain})
        startup_times = [await measure_startup(environment) * 1000 for _ in range(7)]
        print(f"Start to ready: {format_spread(startup_times)} ms; the target is 500")
        print(f"Idle, with plain rules: {await measure_idle_memory(environment)}; the target is 50")
        huge = environment.pod.directory / "upstream/files/2g"
        down = await measure_memory_growth(environment, f"https://{HOST}/files/2g")
        up = await measure_memory_growth(environment, "-X", "POST", "-T", huge, f"https://{HOST}/sink")
        print(f"A body of 2 GiB adds {down:.1f} MB down and {up:.1f} MB up; the target is 20")
        streaming = await measure_stream_memory(
            environment, environment.outgate, environment.create_tls_context(), STREAM_PORT, EXTERNAL_ADDRESS
        )
        print(f"With {STREAM_COUNT:,} open streams: {streaming}; the target is 100")
        await environment.start_peer(BARE, upstream_port=STREAM_PORT)
        baseline = environment.peers[BARE]
        streaming = await measure_stream_memory(
            environment, baseline, environment.pod.pki.create_client_context(), baseline.port, "127.0.0.1"
        )
        print(f"The same streams through a bare relay: {streaming}")
    print(f"Only importing {LIBRARIES}: {measure_import_memory()}")


if __name__ == "__main__":
    asyncio.run(main())
