"""The memory use and latency of containment: `python -m bench.containment [--quick]`.

It passes 10 GB of responses to one session's response history, as the relay does, and then fills every index with
entries of the maximum size. Memory is the growth of the resident set. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from outgate.authoring import actions
from outgate.authoring.simulation import Simulation
from outgate.containment import provenance, response_history
from outgate.containment.response_history import ResponseSource
from outgate.loader.documents import load_spec
from outgate.task import Task

MAX_MEGABYTES, MAX_MICROSECONDS = 32, 1000
CHUNK = b"09:12:00 INFO compiling a module of the project ... done, with no warnings\n" * 875
RULES = [
    {"name": "crm", "hosts": ["crm.test"], "labels": ["sensitive"], "vouches": ["$.email"]},
    {
        "name": "mail",
        "hosts": ["mail.test"],
        "methods": ["POST"],
        "class": "disclose",
        "guard": ["$.to[*]", "$.cc[*]"],
        "accepts": ["sensitive"],
    },
]


def get_resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def make_address(number: int) -> str:
    return f"customer-{number}@example.com"


def read_customer(session: Simulation, number: int) -> None:
    """Record a small, sensitive response that vouches for one address, with a source name of the maximum length."""
    action = actions.build_request("GET", f"https://crm.test/{number:0179}")
    record = json.dumps({"email": make_address(number), "notes": "Nothing to report. " * 20}).encode()
    session.apply_response(action, session.evaluate_action(action), record)


def read_log(session: Simulation, number: int) -> int:
    source = ResponseSource(f"GET https://logs.test/{number}", 0, frozenset({"untrusted"}))
    for _ in range(16):
        session.history.add_chunk(source, CHUNK)
    return source.received_bytes


def measure_microseconds(operation: Callable[[int], object], repeat_count: int) -> tuple[float, float]:
    """Return the median and 99th percentile duration of `operation`."""
    durations = []
    for number in range(repeat_count):
        start = time.perf_counter()
        operation(number)
        durations.append((time.perf_counter() - start) * 1e6)
    return statistics.median(durations), statistics.quantiles(durations, n=100)[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="feed 100 MB")
    quick = parser.parse_args().quick
    policy = load_spec({"http": RULES})
    task = Task(summary="Answer the open tickets, and tell ops@example.com of anything odd. " * 15)
    read_customer(Simulation(policy), 0)

    session, before, total_bytes = Simulation(policy, task), get_resident_megabytes(), 0
    while total_bytes < (10**8 if quick else 10**10):
        total_bytes += read_log(session, total_bytes)
    customers = response_history.MAX_VOUCHED_VALUES * (1 if quick else 3)
    for number in range(customers):
        read_customer(session, number)
    for number in range(2000):
        session.history.find_first_occurrence(b"%0256d" % number)
    growth_megabytes = get_resident_megabytes() - before
    print(
        f"{growth_megabytes:.1f} MB after {total_bytes / 1e9:.1f} GB and {customers:,} vouched values "
        f"(target: {MAX_MEGABYTES})"
    )

    def make_mail(to: str, number: int) -> actions.HttpAction:
        body = {"to": [to], "cc": ["ops@example.com"], "text": f"Ticket {number}: we are looking into it. " * 28}
        return actions.build_request("POST", "https://mail.test/send", (), json.dumps(body).encode())

    repeat_count, slowest = 200 if quick else 2000, 0.0
    for name, effect, to in (
        ("vouched", "allow", lambda n: make_address(customers - 1 - n)),
        ("unvouched", "approve", "x{}@a.example".format),
    ):
        mails = [make_mail(to(number), number) for number in range(repeat_count)]
        decisions = [session.evaluate_action(item) for item in mails]
        assert {item.effect for item in decisions} == {effect}
        median, tail = measure_microseconds(lambda n, mails=mails: session.evaluate_action(mails[n]), repeat_count)
        slowest = max(slowest, median)
        print(f"a guarded decision on 1 KB, {name}: {median:.0f} us, p99 {tail:.0f} (target: {MAX_MICROSECONDS})")

        def build_trace(
            n: int, mails: list = mails, decisions: list = decisions, held: bool = effect == "approve"
        ) -> None:
            provenance.build_trace(session.state, decisions[n], mails[n].body, "", {}, thorough=held)

        print(
            "  its trace, for the record or the card: {:.0f} us, p99 {:.0f}".format(
                *measure_microseconds(build_trace, repeat_count)
            )
        )
    return int(growth_megabytes > MAX_MEGABYTES or slowest > MAX_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
