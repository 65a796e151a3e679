"""Each bounded input at its usual size, at ten and a hundred times that, at its limit and past it.

python -m bench.limits [--quick] [WORD]

Each workload runs in a process of its own, under a cap on memory and on CPU time. Growth is the CPU time at ten times
the size over that at the size, so 10 is linear and 100 quadratic. Exits with 1 if any workload fails.
"""

import argparse
import gc
import multiprocessing
import resource
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tests.support.workloads import WORKLOADS, Workload

EXTRA_MEMORY_BYTES = 512 * 2**20
CPU_SECONDS = 60
MAX_GROWTH = 40
NOISE_SECONDS = 0.0002
MAX_REFUSAL_SECONDS = 5


class Cost(NamedTuple):
    seconds: float
    mebibytes: int
    refusal: str | None


def read_memory_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def measure_cost(workload: Workload, size: int, runs: int = 1) -> Cost:
    """Return the minimum CPU time and the memory beyond the input. Each run's input differs, to avoid cache hits."""
    # Under RLIMIT_CPU the process clock has only tick resolution, so use the thread clock.
    times = []
    for run in range(runs):
        input_value = workload.generate_input(size - run)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak: see proc(5).
        before, started = read_memory_bytes("VmRSS"), time.thread_time()
        refusal = workload.process_input(input_value)
        times.append(time.thread_time() - started)
    return Cost(min(times), (read_memory_bytes("VmHWM") - before) >> 20, refusal)


def measure_workload(name: str, quick: bool) -> None:
    workload, failures = WORKLOADS[name], []
    cap = read_memory_bytes("VmSize") + EXTRA_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    limit = workload.limit
    sizes = [workload.typical_size * 10**power for power in range(2 if quick else 3)]
    costs = [measure_cost(workload, size, 3 if quick else 5) for size in sizes if not limit or size <= limit]
    growth = max(later.seconds / max(earlier.seconds, NOISE_SECONDS) for earlier, later in pairwise(costs))
    line = f"{name:32} {costs[0].seconds * 1e3:9.2f} {growth:7.1f}"
    if growth > MAX_GROWTH:
        failures.append("grows faster than its input")
    failures += [f"refuses a usual input: {item.refusal}" for item in costs[:2] if item.refusal]
    for size in (limit + 1,) if quick and limit else (limit, limit + 1, 4 * limit) if limit else ():
        costs.append(measure_cost(workload, size))
        seconds, _, refusal = costs[-1]
        line += f" {seconds * 1e3:9.1f}"
        if size == limit and refusal:
            failures.append(f"refuses at its limit: {refusal}")
        elif size > limit and (not refusal or workload.refusal not in refusal or seconds > MAX_REFUSAL_SECONDS):
            failures.append(f"has no quick refusal at {size}: {refusal}")
    print(
        f"{line:80} {max(item.mebibytes for item in costs):7}",
        *(f"\n  FAILED: it {failure[:200]}" for failure in failures),
        flush=True,
    )
    sys.exit(bool(failures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--quick", action="store_true", help="only the usual size, ten times it, and one past the limit"
    )
    parser.add_argument("word", nargs="?", default="", help="only workloads with this in their name")
    options = parser.parse_args()
    columns = ("past it",) if options.quick else ("limit", "past it", "4 times")
    print(
        f"{'CPU ms':32} {'usual':>9} {'growth':>7}{''.join(f' {item:>9}' for item in columns):30} {'MiB':>7}",
        flush=True,
    )
    gc.freeze()
    failed = []
    for name in WORKLOADS:
        if options.word in name:
            process = multiprocessing.get_context("fork").Process(target=measure_workload, args=(name, options.quick))
            process.start()
            process.join()
            if process.exitcode:
                failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
