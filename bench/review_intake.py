"""The new sessions and the cards that one review replica takes in a second.

Run from the checkout: python -m bench.review_intake [--postgres URL]

Review runs in a subprocess and serves TLS. Its event loop uses one core, so the rate that its CPU time permits is
printed beside the rate by the clock, which also depends on the clients in this process and on the machine's load.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from itertools import batched
from pathlib import Path

import uvloop

from bench.proxies.process_stats import get_cpu_seconds
from bench.review_process import create_parser, run_in_subprocess
from bench.review_records import CONNECT_BATCH_SIZE, start_review
from tests.support.pki import Pki
from tests.support.review_sidecar import FakeSidecar, make_card

CARDS_PER_SESSION = 3


@contextmanager
def print_rate(name: str, count: int, pid: int) -> Iterator[None]:
    start, cpu_before = time.monotonic(), get_cpu_seconds(pid)
    yield
    cpu_rate, clock_rate = count / (get_cpu_seconds(pid) - cpu_before), count / (time.monotonic() - start)
    print(f"{count:,} {name}: {cpu_rate:,.0f} a second of review's CPU, {clock_rate:,.0f} a second by the clock")


async def main(options: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pki = Pki(directory / "pki")
        certificate, tls = pki.issue_certificate("127.0.0.1"), pki.create_client_context()
        review = run_in_subprocess(options.postgres, directory, start_review, certificate, options.sessions)
        pid, url = await stack.enter_async_context(review)
        sidecars: list[FakeSidecar] = []
        with print_rate("new sessions", options.sessions, pid):
            for numbers in batched(range(options.sessions), CONNECT_BATCH_SIZE, strict=False):
                sidecars += await asyncio.gather(*(FakeSidecar().connect(url, f"pod-{n}", ssl=tls) for n in numbers))
        for sidecar in sidecars:
            stack.push_async_callback(sidecar.close)
        with print_rate("cards", len(sidecars) * CARDS_PER_SESSION, pid):
            for _ in range(CARDS_PER_SESSION):
                await asyncio.gather(*(sidecar.submit_card(make_card(body=b"x" * 1024)) for sidecar in sidecars))


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    uvloop.run(main(parser.parse_args()))
