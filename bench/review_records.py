"""The record throughput of one review replica, and each process's CPU time per message.

Run from the checkout: python -m bench.review_records [--postgres URL]

Review runs in a subprocess and serves TLS. Each sidecar sends a pre-sealed batch and waits for its acknowledgement.
Review's background indexing runs concurrently, as in production. PostgreSQL must be on this machine.
"""

import argparse
import asyncio
import gc
import os
import ssl
import tempfile
import time
import timeit
from contextlib import AsyncExitStack
from pathlib import Path

import asyncpg
import uvloop
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from bench.proxies.process_stats import get_cpu_seconds, get_memory_megabytes
from bench.review_process import create_parser, run_in_subprocess
from outgate import events
from outgate.records import frames
from outgate.wire import review as wire
from outgate_review.cluster import create_tls_context
from tests.support.pki import Pki
from tests.support.review_replica import ReviewInstallation
from tests.support.review_sidecar import FakeSidecar

REQUEST = (
    events.Intent("GET https://api.example.test/repos/acme/widget/issues/7", "read-issues", None, "github"),
    events.Outcome(1, 200, 0, 1024),
)
# (sidecar count, records per message, messages per sidecar)
LOADS = ((2000, 1, 30), (2000, 2, 30), (100, 2, 300), (100, 100, 30))
CONNECT_BATCH_SIZE = 500


async def start_review(install: ReviewInstallation, certificate: Path, sessions: int) -> str:
    tls = create_tls_context()
    tls.load_cert_chain(certificate)
    for number in range(sessions):
        install.auth.register_pod(f"pod-{number}", "agents", "ci-fixer")
    return (await install.start_replica(tls=tls)).url


def measure_signature_baseline() -> float:
    """Return the seconds to verify one checkpoint and sign one receipt, which every message requires."""
    key = Ed25519PrivateKey.generate()
    public, signature = key.public_key().public_bytes_raw(), frames.sign_checkpoint(key, frames.START)

    def verify_and_sign() -> None:
        frames.is_valid_checkpoint(public, frames.START, signature)
        key.sign(bytes(400))

    return min(timeit.repeat(verify_and_sign, number=200, repeat=10)) / 200


async def get_postmaster_pid(url: str) -> int:
    connection = await asyncpg.connect(url)
    status = Path(f"/proc/{connection.get_server_pid()}/stat").read_text()
    await connection.close()
    return int(status.rpartition(")")[2].split()[1])


async def connect_sidecars(stack: AsyncExitStack, url: str, tls: ssl.SSLContext, sessions: int) -> list[FakeSidecar]:
    """Connect `sessions` sidecars in batches of `CONNECT_BATCH_SIZE`, while measuring the first one's write latency."""
    sidecars, latencies = [], []

    async def connect(number: int) -> None:
        sidecars.append(await FakeSidecar().connect(url, f"pod-{number}", ssl=tls))
        stack.push_async_callback(sidecars[-1].close)

    await connect(0)
    start = time.monotonic()
    for first in range(1, sessions, CONNECT_BATCH_SIZE):
        batch = asyncio.gather(*map(connect, range(first, min(first + CONNECT_BATCH_SIZE, sessions))))
        while not batch.done():
            sent = time.monotonic()
            await sidecars[0].record_events(*REQUEST)
            latencies.append(time.monotonic() - sent)
            await asyncio.sleep(0.1)
        batch.result()
    print(f"New sessions, {CONNECT_BATCH_SIZE} at once: {sessions / (time.monotonic() - start):.0f} a second")
    print(f"A running session's longest wait meanwhile: {max(latencies) * 1000:.0f} ms")
    return sidecars


async def measure_throughput(sidecars: list[FakeSidecar], size: int, rounds: int, processes: list[int]) -> None:
    batch_events, latencies = (REQUEST * size)[:size], []
    batches = {sidecar: [sidecar.seal_events(*batch_events) for _ in range(rounds)] for sidecar in sidecars}

    async def send(sidecar: FakeSidecar) -> None:
        for batch in batches[sidecar]:
            sent = time.monotonic()
            await sidecar.send(batch)
            await sidecar.receive_message(wire.RecordsAck, seq=batch.end.seq)
            latencies.append(time.monotonic() - sent)

    gc.freeze()
    start, before = time.monotonic(), list(map(get_cpu_seconds, processes))
    await asyncio.gather(*map(send, sidecars))
    rate = len(latencies) * size / (time.monotonic() - start)
    cpu_used = [get_cpu_seconds(pid) - previous for pid, previous in zip(processes, before, strict=True)]
    cpu_used[1] -= cpu_used[0]  # Review is a child of this process.
    costs = [f"{seconds / len(latencies) * 1e6:.0f}" for seconds in cpu_used]
    cells = [f"{len(sidecars):,}", str(size), f"{rate:,.0f}", f"{max(latencies) * 1000:.0f}", *costs]
    print(f"| {' | '.join(cells)} |", flush=True)


async def main(options: argparse.Namespace) -> None:
    loads = [(sessions // options.shrink, size, rounds) for sessions, size, rounds in LOADS]
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pki, sessions = Pki(directory / "pki"), max(loads)[0]
        review = run_in_subprocess(
            options.postgres, directory, start_review, pki.issue_certificate("127.0.0.1"), sessions
        )
        pid, url = await stack.enter_async_context(review)
        sidecars = await connect_sidecars(stack, url, pki.create_client_context(), sessions)
        print(f"Ed25519 alone, one check and one signature: {measure_signature_baseline() * 1e6:.0f} µs a message\n")
        processes = {"review": pid, "these sidecars": os.getpid()}
        if options.postgres:
            processes["PostgreSQL"] = await get_postmaster_pid(options.postgres)
        titles = ["Sidecars", "Records to a message", "Records a second", "Longest wait, ms"]
        titles += [f"CPU µs a message: {name}" for name in processes]
        print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
        for count, size, rounds in loads:
            await measure_throughput(sidecars[:count], size, rounds, list(processes.values()))
        print(f"\nReview's peak memory, with {sessions:,} sidecars: {get_memory_megabytes(pid, 'VmHWM'):.0f} MB")


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divides the number of sidecars")
    uvloop.run(main(parser.parse_args()))
