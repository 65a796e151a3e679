"""The CPU time of a coding session, beside Squid and nono: `bench/run.sh session [--runs N] [--seed N]`.

Each run measures a sample of each kind of work on each proxy in turn. The session is their sum, weighted by
`Work.session_count`. curl sends one request at a time, and the size and status of every response are checked.
"""

import argparse
import asyncio
import gzip
import platform
import random
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from aiohttp import web

from bench.proxies import session_content
from bench.proxies.chart import render_bar_chart
from bench.proxies.environment import REGISTRY_HOST, BenchEnvironment, make_policy, start_environment
from bench.proxies.peers import BARE, HOST, NONO
from bench.proxies.process_stats import format_spread, get_cpu_seconds

EVENT_INTERVAL_SECONDS = 0.002
SESSION = "A coding session"
PROXIES = ("Outgate", "Squid", NONO, BARE)
# The maximum ratio of Outgate's CPU time to a peer's, for the session.
TARGETS = {NONO: 0.5, "Squid": 0.75}


class Work(NamedTuple):
    title: str
    path: str
    session_count: int
    sample_count: int
    options: tuple[str, ...] = ()


_POST_PROMPT = ("--data-binary", "@prompt.json", "-H", "Content-Type: application/json", "-H", "Expect:")
WORK = {
    "model": Work("A model call: 416 KB up, 300 events back", "/v1/messages", 30, 3, _POST_PROMPT),
    "read": Work("An API read of 21 KB", "/files/listing", 200, 100),
    "index": Work("A package index, 790 KB in gzip", "/npm/widget", 300, 40, ("-H", "Accept-Encoding: gzip")),
    "connection": Work(
        "A read on a new connection", "/files/listing", 30, 30, ("--no-sessionid", "-H", "Connection: close")
    ),
}


async def prepare_session(environment: BenchEnvironment, seed: int) -> dict[str, int]:
    """Publish the content, apply the policy, and return the size of each path's response."""
    events = session_content.make_events(seed)
    files = {
        "/files/listing": session_content.make_listing(seed, 21_000),
        "/npm/widget.gz": gzip.compress(session_content.make_listing(seed, 790_000)),
    }
    for path, content in files.items():
        file = environment.upstream_root / path[1:]
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    (environment.pod.home / "prompt.json").write_bytes(session_content.make_prompt(seed))

    async def stream_events(request: web.BaseRequest) -> web.StreamResponse:
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            await response.write(event)
            await asyncio.sleep(EVENT_INTERVAL_SECONDS)
        return response

    await environment.start_model_server(stream_events)
    policy = make_policy()
    policy["http"] += (
        {"name": "model", "preset": "anthropic", "hosts": [HOST], "credential": "api"},
        {"name": "packages", "preset": "npm", "hosts": [REGISTRY_HOST], "with": {"basePath": "/npm"}},
    )
    await environment.pod.apply_policy(policy)
    sizes = {path.removesuffix(".gz"): len(content) for path, content in files.items()}
    return sizes | {"/v1/messages": sum(map(len, events))}


async def measure_work(environment: BenchEnvironment, proxy_name: str, work: Work, count: int, size: int) -> float:
    """Return the proxy's CPU milliseconds per request."""
    proxy = environment.outgate if proxy_name == "Outgate" else environment.peers[proxy_name]
    host = REGISTRY_HOST if proxy_name == "Outgate" and work is WORK["index"] else HOST
    targets = [argument for _ in range(count) for argument in ("-o", "/dev/null", f"https://{host}{work.path}")]
    options = ("-sS", "--http1.1", "-w", "%{http_code} %{size_download}\n", *proxy.curl_options, *work.options)
    cpu_before = get_cpu_seconds(proxy.pid)
    report = await environment.pod.check_output("curl", *options, *targets)
    await asyncio.sleep(0.3 if proxy_name == "Outgate" else 0.02)  # Includes the upload of the last record batch.
    cpu_used = get_cpu_seconds(proxy.pid) - cpu_before
    assert report.splitlines() == [f"200 {size}"] * count, f"{proxy_name} failed {work.title!r}: {report[:200]}"
    return cpu_used / count * 1e3


def print_report(figures: dict[tuple[str, str], list[float]], titles: list[str]) -> None:
    peers = PROXIES[1:]
    print(
        f"| CPU ms | {' | '.join([*PROXIES, *(f'Outgate / {peer}' for peer in peers)])} |\n|{'---|' * 2 * len(PROXIES)}"
    )
    ratios = {}
    for title in titles:
        ratios = {
            peer: median(a / b for a, b in zip(figures[title, "Outgate"], figures[title, peer], strict=True))
            for peer in peers
        }
        cells = [*(format_spread(figures[title, name]) for name in PROXIES), *map("{:.2f}".format, ratios.values())]
        print(f"| {title} | {' | '.join(cells)} |")
    for peer, maximum in TARGETS.items():
        print(f"The target is {maximum} of {peer}'s CPU time: {'met' if ratios[peer] <= maximum else 'MISSED'}")


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="selects the text; default: random")
    parser.add_argument("--chart", type=Path, help="write a chart of the session here")
    arguments = parser.parse_args()
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    async with start_environment(PROXIES[1:]) as environment:
        sizes = await prepare_session(environment, arguments.seed)
        for run in range(arguments.runs + 1):  # The first is a short warm-up.
            for work in WORK.values():
                for name in PROXIES:
                    cost = await measure_work(
                        environment, name, work, work.sample_count if run else 1, sizes[work.path]
                    )
                    figures[work.title, name] += [cost] if run else []
            for name in PROXIES if run else ():
                figures[SESSION, name].append(sum(figures[w.title, name][-1] * w.session_count for w in WORK.values()))
    print(f"Python {platform.python_version()}, seed {arguments.seed}\n")
    print_report(figures, [*(work.title for work in WORK.values()), SESSION])
    if arguments.chart:
        costs = {name: median(figures[SESSION, name]) for name in PROXIES}
        arguments.chart.write_text(render_bar_chart("CPU milliseconds for a coding session", costs))


if __name__ == "__main__":
    asyncio.run(main())
