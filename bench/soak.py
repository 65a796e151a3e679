"""Mixed traffic at a constant rate, to detect memory and descriptor leaks: `bench/run.sh soak [MINUTES]`."""

import asyncio
import sys
import time

from bench.proxies.environment import BenchEnvironment, make_policy, start_environment
from bench.proxies.peers import HOST
from bench.proxies.process_stats import count_descriptors, get_memory_megabytes
from bench.relay import LOADS, prepare_load
from outgate_sidecar.net.ca import MAX_CACHED_HOSTS

ROUND_SECONDS = 10
# Requests per round. A round also has a policy edit, a refused request to a new host, and an aborted download.
MIX = {"small": 1500, "h2": 128, "tls": 32, "gzip": 64, "when": 64, "mcp": 64, "write": 64, "guard": 32}


async def run_round(environment: BenchEnvironment, number: int) -> None:
    await environment.pod.apply_policy(make_policy(50 + number % 2))
    for name, count in MIX.items():
        await environment.run_load(
            environment.outgate, LOADS[name].path, count, *prepare_load(environment, LOADS[name])
        )
    refused = await environment.pod.check_output("curl", "-s", f"https://host-{number}.test/{number}")
    assert "no-rule" in refused
    await environment.pod.run("sh", "-c", f"curl -s https://{HOST}/files/2g | head -c 1000000 >/dev/null")


async def main(minutes: float) -> None:
    print("minute, sidecar MB, its descriptors, review MB, its descriptors")
    async with start_environment() as environment:
        # Prefill the certificate cache: one new host per round would not fill it during the run.
        await environment.pod.check_output("curl", "-s", f"https://earlier-[1-{MAX_CACHED_HOSTS}].test/")
        start = time.monotonic()
        rounds = int(minutes * 60 / ROUND_SECONDS)
        for number in range(1, rounds + 1):
            await run_round(environment, number)
            await asyncio.sleep(start + number * ROUND_SECONDS - time.monotonic())
            if number % max(1, rounds // 15) == 0:
                usage = [
                    (get_memory_megabytes(pid), count_descriptors(pid))
                    for pid in (environment.outgate.pid, environment.pod.review.process.pid)
                ]
                print(
                    f"{(time.monotonic() - start) / 60:.0f}",
                    *(f"{size:.1f}, {count}" for size, count in usage),
                    sep=", ",
                    flush=True,
                )


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]) if sys.argv[1:] else 30))
