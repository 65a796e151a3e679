"""The cost of sealing records, and the throughput of export, verification and search.

Run from the checkout: python -m bench.records [--records N] [--sessions N] [--postgres URL]

Sealing and verification are compared with a baseline from the same run: the minimum work for the same input.
"""

import argparse
import asyncio
import hashlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import uvloop
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from outgate import events
from outgate.model.base import Class
from outgate.records.frames import START
from outgate_review.audit import search_index
from outgate_sidecar.session.journal import Journal
from tests.support.review_replica import ReviewInstallation, ReviewReplica, create_database

# Runs the CLI and prints its peak memory at exit. The child's rusage would include the parent's memory.
MEASURED_SCRIPT = """
import atexit, outgate_cli.main
atexit.register(lambda: print(open("/proc/self/status").read()))
outgate_cli.main.main()
"""
SEARCHES = {
    "a rare word": "text=needle",
    "a word in none": "text=nowhere",
    "a word in all": "text=widget",
    "a field's name": "text=status",
    "the sessions' journal": "journal=sessions&limit=1000",
    "two fields that never meet": "rule=read-issues&credential=model",
}


def make_request_events(seq: int, path: str = "") -> tuple[events.Event, events.Event]:
    """Return the intent and outcome of a read whose intent is record `seq`."""
    rule, credential = ("read-issues", "github") if seq % 3 else ("model", "model")
    target = f"GET https://api.example.test/repos/acme/widget/issues/{path or seq}/comments"
    return events.Intent(target, rule, Class.READ, credential), events.Outcome(seq, 200, 0, 1024)


def measure_cpu_seconds(operation: Callable[[], object]) -> float:
    start = time.process_time()
    operation()
    return time.process_time() - start


def measure_sealing(directory: Path, reads: int = 50_000) -> None:
    journal, pairs = Journal(directory / "journal"), [make_request_events(2 * number + 1) for number in range(reads)]
    journal.resume(START, [X25519PrivateKey.generate().public_key().public_bytes_raw()])

    def write_sealed() -> None:
        stored = journal.seq
        for intent, outcome in pairs:
            journal.append(intent)
            journal.append(outcome)
        while stored < journal.seq:
            batch = journal.read_records(stored)
            msgspec.json.encode(batch)
            journal.release_records(stored := batch.end.seq)

    def write_plain() -> None:
        encode = msgspec.json.Encoder().encode
        with (directory / "plain").open("wb") as file:
            for intent, outcome in pairs:
                file.write(encode(intent))
                file.write(encode(outcome))

    sealed_cost, baseline = (
        min(measure_cpu_seconds(operation) for _ in range(5)) / reads * 1e6 for operation in (write_sealed, write_plain)
    )
    print(
        f"a read's two records, sealed, spooled and batched: {sealed_cost:.1f} µs; "
        f"as plain JSON to a file: {baseline:.1f} µs"
    )


async def store_records(review: ReviewReplica, records: int, sessions: int) -> int:
    stored = 0
    for number in range(sessions):
        sidecar = await review.connect_sidecar()
        await sidecar.record_events(*make_request_events(1, "needle" if number == 0 else ""))
        while (remaining := records // sessions - sidecar.seq) > 1:
            intents = range(sidecar.seq + 1, sidecar.seq + min(remaining, 400), 2)
            await sidecar.record_events(*(event for seq in intents for event in make_request_events(seq)))
        stored += await sidecar.record_events(events.Closed())
        await sidecar.close()
    return stored


async def measure_search(review: ReviewReplica, records: int) -> None:
    start = time.monotonic()
    await search_index.update_index(review.context)
    print(f"indexing what the background had left: {time.monotonic() - start:.1f} s")
    for name, query in SEARCHES.items():
        start = time.monotonic()
        result = await review.call_ok("GET", f"/v1/records?{query}")
        print(
            f"search {records:,} records for {name}: {time.monotonic() - start:.2f} s, {len(result['entries'])} found"
        )


def measure_verification(export: Path, key: Path, records: int) -> None:
    start = time.monotonic()
    command = [sys.executable, "-c", MEASURED_SCRIPT, "audit", "verify", export, "--key", key]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds, peak = time.monotonic() - start, int(re.findall(r"VmHWM:\s+(\d+)", output)[0])
    with export.open("rb") as file:
        baseline = measure_cpu_seconds(
            lambda: sum(len(hashlib.sha256(line).digest()) + len(msgspec.json.decode(line)) for line in file)
        )
    print(
        f"verify {records:,} records: {records / seconds:,.0f} a second, start-up included, in {peak / 1024:.0f} MB;"
        f" parsing and hashing each line alone: {records / baseline:,.0f} a second"
    )


async def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        measure_sealing(directory)
        async with ReviewInstallation(
            await create_database(options.postgres) if options.postgres else directory / "db"
        ) as install:
            review = await install.start_replica()
            (directory / "key").write_bytes(await review.call_ok("GET", "/v1/audit-key"))
            records = 0
            # Verify a tenth of the records first, to compare peak memory at two sizes.
            for tenths in (1, 9):
                records += await store_records(
                    review, options.records * tenths // 10, max(1, options.sessions * tenths // 10)
                )
                start = time.monotonic()
                (directory / "export").write_bytes(await review.fetch_export())
                size = (directory / "export").stat().st_size / records
                print(f"export: {records / (time.monotonic() - start):,.0f} records a second, {size:.0f} bytes each")
                await asyncio.to_thread(measure_verification, directory / "export", directory / "key", records)
            await measure_search(review, records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--postgres", metavar="URL", help="postgresql://USER@HOST/postgres; a database is made there")
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--sessions", type=int, default=1000)
    uvloop.run(main(parser.parse_args()))
