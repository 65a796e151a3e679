"""The CPU time of `report`, `suggest` and `replay`, as a ratio to that of `audit export` on the same records.

Run from the checkout: python -m bench.authoring [--records N] [--targets N]

Each command reads a state directory, so its process includes review's share of the work. The three read the search
index, which a running review keeps current. The first `report` has to build it, and is printed separately.
"""

import argparse
import os
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import uvloop

from bench.records import make_request_events
from outgate import events
from outgate_review import local
from outgate_review.keys import RootKey, load_or_create_key
from tests.support.prerequisites import OUTGATE
from tests.support.review_replica import ReviewInstallation

RECORDS_PER_SESSION = 10_000
RECORDS_PER_BATCH = 400
POLICY = """
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: ci-fixer}
spec:
  http:
    - {name: read-issues, hosts: [api.example.test], methods: [GET], paths: [/repos/acme/widget/issues/**]}
"""


async def store_records(directory: Path, record_count: int, target_count: int) -> None:
    async with ReviewInstallation(directory / local.DATABASE_FILE) as install:
        install.keys = RootKey(load_or_create_key(directory / local.KEY_FILE))
        review = await install.start_replica()
        for _ in range(record_count // RECORDS_PER_SESSION):
            sidecar = await review.connect_sidecar()
            await sidecar.record_events(events.Opened("ci-fixer", "1", 1, time.time(), None))
            while sidecar.seq < RECORDS_PER_SESSION:
                seqs = range(sidecar.seq + 1, sidecar.seq + RECORDS_PER_BATCH, 2)
                await sidecar.record_events(
                    *(event for seq in seqs for event in make_request_events(seq, str(seq // 2 % target_count)))
                )
            await sidecar.close()


def measure_cpu_seconds(*arguments: str | Path, exit_status: int = 0) -> float:
    before = os.times()
    assert subprocess.run([OUTGATE, *arguments], stdout=subprocess.DEVNULL).returncode == exit_status
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "policy.yaml").write_text(POLICY)
        uvloop.run(store_records(directory, options.records, options.targets))
        baseline = measure_cpu_seconds("audit", "export", "--state", directory)
        print(f"audit export of {options.records:,} records, with {options.targets:,} targets: {baseline:.1f} s of CPU")
        with closing(sqlite3.connect(directory / local.DATABASE_FILE)) as database, database:
            database.execute("UPDATE sessions SET indexed = 0")
        for name, command in {
            "report, building the index": ["report"],
            "report (target 1)": ["report"],
            "suggest (target 2)": ["suggest"],
            "replay (target 2)": ["replay", "-f", str(directory / "policy.yaml")],
        }.items():
            seconds = measure_cpu_seconds(*command, "--state", directory)
            print(f"{name}: {seconds:.1f} s, {seconds / baseline:.1f} times that")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=200_000)
    parser.add_argument("--targets", type=int, default=1000, help="distinct URLs among the actions")
    main(parser.parse_args())
