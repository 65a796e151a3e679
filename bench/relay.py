"""The relay compared with peer proxies, in interleaved runs: `bench/run.sh relay [--all] [--only NAME ...]`.

By default it measures a small request on one connection and on 32. `--all` runs every load on every peer, which takes
many minutes.
"""

import argparse
import asyncio
import json
import platform
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.proxies import clients
from bench.proxies.chart import render_bar_chart
from bench.proxies.environment import (
    MIB,
    RECIPIENT,
    RELEASE,
    STREAM_PORT,
    BenchEnvironment,
    make_headers,
    make_json,
    make_policy,
    start_environment,
)
from bench.proxies.peers import BARE, HOST, PEERS
from bench.proxies.process_stats import format_spread, get_cpu_seconds
from tests.support.pod_network import EXTERNAL_ADDRESS

ALL_PROXIES = ("Outgate", *(name for name in PEERS if name != BARE))
SMALL_REQUEST_PROXIES = (*ALL_PROXIES, RELEASE, BARE)
H1 = ("--h1", "-c32")
HEADER_OPTIONS = tuple(f"--header={name}: {value}" for name, value in make_headers(12))
MAIL = json.dumps({"to": RECIPIENT, "text": make_json(900).decode()}).encode()
CALL = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search"}}).encode()


class Load(NamedTuple):
    """A workload. The result is MB per CPU-second if `megabytes` is set, otherwise CPU microseconds per request."""

    title: str
    path: str
    count: int
    options: tuple[str, ...] = H1
    body: bytes = b""
    megabytes: float = 0
    proxies: tuple[str, ...] = ALL_PROXIES
    rules: int = 50


LOADS = {
    "single": Load(
        "HTTP/1.1, 1 KiB, one connection", "/files/1k", 2500, ("--h1", "-c1"), proxies=SMALL_REQUEST_PROXIES
    ),
    "small": Load("The same, on 32 connections", "/files/1k", 8000, proxies=SMALL_REQUEST_PROXIES),
    "paths": Load("The same, to 4,000 different paths", "", 40_000),
    "headers": Load("1 KiB, with 14 headers out and 28 back", "/files/headed", 20_000, (*H1, *HEADER_OPTIONS)),
    "medium": Load("HTTP/1.1, 64 KiB", "/files/64k", 8000),
    "post": Load("POST of 1 KiB", "/post", 20_000, body=MAIL),
    "h2": Load("HTTP/2, 1 KiB", "/files/1k", 16_000, ("-c4", "-m8"), proxies=tuple(set(ALL_PROXIES) - {"Squid"})),
    "tls": Load("A new TLS connection each time", "/files/1k", 1600, ("--h1", "-c8", "-H", "Connection: close")),
    "gzip": Load("64 KiB, gzip", "/files/packed", 4000, (*H1, "-H", "Accept-Encoding: gzip")),
    "download": Load("Download", "/files/100m", 6, ("--h1", "-c2"), megabytes=100 * MIB / 1e6),
    "upload": Load("Upload", "/sink", 20, ("--h1", "-c2"), make_json(4 * MIB) * 5, 20 * MIB / 1e6),
    "rules": Load("1 KiB, with 5,000 rules", "", 40_000, proxies=("Outgate",), rules=5000),
    "when": Load("POST under a rule with `when`", "/when", 20_000, body=MAIL, proxies=("Outgate",)),
    "mcp": Load("An MCP tool call", "/mcp", 20_000, body=CALL, proxies=("Outgate",)),
    "write": Load("A write, durable in review first", "/write", 6000, body=MAIL, proxies=("Outgate",)),
    "guard": Load("A guarded disclosure, with signals", "/mail", 4000, body=MAIL, proxies=("Outgate",)),
}
# (numerator, denominator, minimum ratio, maximum ratio)
TARGETS = [
    (("single", "Outgate"), ("single", RELEASE), 0, 1.1),
    (("small", "Outgate"), ("small", RELEASE), 0, 1.1),
    (("small", "Outgate"), ("small", "Squid"), 0, 1 / 2),
    (("small", "Outgate"), ("small", "Traefik"), 0, 1 / 3),
    (("small", "Outgate"), ("small", "mitmproxy"), 0, 1 / 20),
    (("latency", "Outgate"), ("latency", "Squid"), 0, 1),
    (("download", "Outgate"), ("download", "Squid"), 1.5, None),
    (("h2", "Outgate"), ("h2", "mitmproxy"), 0, 1 / 5),
    (("tls", "Outgate"), ("tls", "mitmproxy"), 0, 1 / 5),
    (("rules", "Outgate"), ("paths", "Outgate"), 0, 1.2),
    (("when", "Outgate"), ("post", "Outgate"), 0, 1.5),
]

Figures = dict[tuple[str, str], list[float]]


def prepare_load(environment: BenchEnvironment, load: Load) -> list[str]:
    if not load.path:
        (environment.pod.home / "paths").write_text("".join(f"/files/1k/{number}/a\n" for number in range(4000)))
        return [*load.options, "-i", str(environment.pod.home / "paths")]
    if not load.body:
        return list(load.options)
    (environment.pod.home / "body").write_bytes(load.body)
    return [*load.options, "-d", str(environment.pod.home / "body"), "-H", "Content-Type: application/json"]


async def measure_load(environment: BenchEnvironment, name: str, runs: int, figures: Figures) -> None:
    """Measure the load `name` on each proxy. The first run is a warm-up and is discarded."""
    load = LOADS[name]
    options = prepare_load(environment, load)
    await environment.pod.apply_policy(make_policy(load.rules))
    proxies = {"Outgate": environment.outgate, **environment.peers}
    if environment.release:
        proxies[RELEASE] = environment.release.outgate
    for run in range(runs + 1):
        for proxy_name, proxy in proxies.items():
            if proxy_name in load.proxies:
                count = load.count // (8 if proxy_name == "mitmproxy" and not load.megabytes else 1)
                count = count if run or load.megabytes else max(32, count // 8)
                review_cpu_before = get_cpu_seconds(environment.pod.review.process.pid)
                client_environment = environment.release if proxy_name == RELEASE else environment
                cpu_used = await client_environment.run_load(proxy, load.path, count, *options)
                if proxy_name in ("Outgate", RELEASE) and not load.megabytes:
                    cpu_used = await _add_record_upload_cost(client_environment, cpu_used)
                if proxy_name == "Outgate" and not load.megabytes:
                    review_cpu_used = get_cpu_seconds(environment.pod.review.process.pid) - review_cpu_before
                    if run:
                        figures[name, "its review"].append(review_cpu_used / count * 1e6)
                if run:
                    result = count * load.megabytes / cpu_used if load.megabytes else cpu_used / count * 1e6
                    figures[name, proxy_name].append(result)


async def _add_record_upload_cost(environment: BenchEnvironment, cpu_used: float) -> float:
    """Add the CPU time of uploading the last record batch, which follows the last response."""
    before = get_cpu_seconds(environment.outgate.pid)
    await asyncio.sleep(0.4)
    return cpu_used + get_cpu_seconds(environment.outgate.pid) - before


async def measure_latency(environment: BenchEnvironment, runs: int, figures: Figures) -> None:
    ports = {proxy_name: proxy.port for proxy_name, proxy in environment.peers.items() if proxy_name != "mitmproxy"}
    routes = {
        "Outgate": (443, EXTERNAL_ADDRESS),
        **{proxy_name: (port, "127.0.0.1") for proxy_name, port in ports.items()},
    }
    for _ in range(runs):
        direct = await asyncio.to_thread(
            clients.measure_latencies,
            environment,
            clients.open_socket(environment, 443, EXTERNAL_ADDRESS, direct=True),
            3,
        )
        for proxy_name, route in routes.items():
            times = await asyncio.to_thread(
                clients.measure_latencies, environment, clients.open_socket(environment, *route), 3
            )
            figures["latency", proxy_name].append(clients.get_percentile(times, 99) - median(direct))
            figures["median latency", proxy_name].append(median(times) - median(direct))


async def measure_streams(environment: BenchEnvironment, runs: int) -> None:
    await environment.pod.external.serve(
        STREAM_PORT, clients.handle_stream, environment.pod.pki.create_server_context(HOST)
    )
    for title, client in {
        "event": clients.measure_event_delays,
        "WebSocket round trip": clients.measure_websocket_round_trips,
    }.items():
        added = []
        for _ in range(runs):
            through, direct = [
                median(await asyncio.to_thread(client, environment, direct=is_direct)) for is_direct in (False, True)
            ]
            added.append(through - direct)
        print(f"Added to each {title}, median: {format_spread(added)} us")
    dns_medians = [median(clients.measure_dns_lookups(environment)) for _ in range(runs)]
    print(f"A DNS answer, median: {format_spread(dns_medians)} us")


def print_report(figures: Figures) -> None:
    units = {name: f"{load.title}, {'MB a CPU-second' if load.megabytes else 'CPU us'}" for name, load in LOADS.items()}
    units |= {"median latency": "Added at 1,000 a second, median us", "latency": "Added at 1,000 a second, p99 us"}
    columns = ["Outgate", "its review", *(name for name in (RELEASE, *PEERS) if any(key[1] == name for key in figures))]
    print(f"\nPython {platform.python_version()}\n\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, title in units.items():
        cells = [
            format_spread(figures[name, proxy_name]) if figures.get((name, proxy_name)) else ""
            for proxy_name in columns
        ]
        if any(cells):
            print(f"| {title} | {' | '.join(cells)} |")
    print()
    for numerator, denominator, minimum, maximum in TARGETS:
        if figures.get(numerator) and figures.get(denominator):
            ratio = median(a / b for a, b in zip(figures[numerator], figures[denominator], strict=True))
            result = "met" if minimum <= ratio <= (maximum or ratio) else "MISSED"
            print(
                f"{' '.join(numerator)} / {' '.join(denominator)} = {ratio:.3f}; "
                f"the target is {maximum or minimum:.3f}: {result}"
            )


async def main() -> None:
    parser = argparse.ArgumentParser()
    all_loads, all_peers = [*LOADS, "latency", "streams"], [RELEASE, *PEERS]
    parser.add_argument("--all", action="store_true", help="every load and every peer")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=all_loads, default=["single", "small"])
    parser.add_argument("--peers", nargs="*", choices=all_peers, default=[RELEASE, "Squid", BARE])
    parser.add_argument("--chart", type=Path, help="write a chart of the first figure here")
    arguments = parser.parse_args()
    if arguments.all:
        arguments.only, arguments.peers = all_loads, all_peers
    figures: Figures = defaultdict(list)
    async with start_environment(arguments.peers) as environment:
        for name in arguments.only:
            print(f"Measuring {name}", file=sys.stderr)
            if name == "latency":
                await measure_latency(environment, arguments.runs, figures)
            elif name == "streams":
                await measure_streams(environment, arguments.runs)
            else:
                await measure_load(environment, name, arguments.runs, figures)
    print_report(figures)
    if arguments.chart:
        costs = {proxy_name: median(figures["small", proxy_name]) for proxy_name in ("Outgate", *arguments.peers)}
        arguments.chart.write_text(
            render_bar_chart("CPU microseconds for each request: 1 KiB, TLS on both legs", costs)
        )


if __name__ == "__main__":
    asyncio.run(main())
