"""Review's notification, approval and lock latency, with many pending approvals.

Run from the checkout: python -m bench.review [--postgres URL]

Review runs in a subprocess with a fake API server. The agent, the real sidecar, the upstream and the webhook receiver
run in this process, so all timestamps come from one clock.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import uvloop
from aiohttp import web

from bench.review_process import create_parser, run_in_subprocess
from outgate.pod import ServiceEndpoint
from outgate.wire import review as wire
from outgate_review.keys import RootKey
from outgate_sidecar.credentials.backend_factories import create_empty_backend
from tests.support.prerequisites import wait_until
from tests.support.review import ReviewApiClient
from tests.support.review_channels import WebhookReceiver, post_to_channel
from tests.support.review_replica import ReviewInstallation
from tests.support.review_sidecar import FakeSidecar, make_card
from tests.support.sidecar import ProxySidecar
from tests.support.upstream import UpstreamServer

APPROVAL_SETTINGS = {"channel": "on-call", "expiresAfter": "1h"}
BODY = b"x" * 1024


async def start_review(install: ReviewInstallation, channel: dict, sessions: int) -> tuple[str, RootKey]:
    install.auth.register_pod("agent", "measured", "test")
    for number in range(sessions):
        install.auth.register_pod(f"pod-{number}", "backlog", "ci-fixer")
    replica = await install.start_replica(channels=[{"name": "on-call", **channel}])
    return replica.url, replica.keys


async def create_pending_approvals(sidecars: list[FakeSidecar], pending: int, receiver: WebhookReceiver) -> None:
    async def submit_cards(sidecar: FakeSidecar) -> None:
        for _ in range(pending // len(sidecars)):
            await sidecar.submit_card(make_card(APPROVAL_SETTINGS, body=BODY))

    start_time = time.monotonic()
    for start in range(0, len(sidecars), 8):
        await asyncio.gather(*map(submit_cards, sidecars[start : start + 8]))
    print(f"{pending:,} cards held, at {pending / (time.monotonic() - start_time):.0f} a second", flush=True)
    while time.monotonic() - receiver.attempts[-1] < 2:
        await asyncio.sleep(0.5)


async def measure_approvals(
    review: ReviewApiClient, receiver: WebhookReceiver, directory: Path, rounds: int
) -> dict[str, list[float]]:
    times, arrivals = defaultdict(list), []

    async def record_arrival(_: web.Request) -> web.Response:
        arrivals.append(time.monotonic())
        return web.Response()

    (directory / "token").write_text("agent")
    proxy = ProxySidecar(
        directory,
        SimpleNamespace(link=ServiceEndpoint(review.url, str(directory / "token"))),
        create_empty_backend(),
        {},
    )
    async with UpstreamServer() as upstream:
        upstream.routes["/"] = record_arrival
        url = f"http://127.0.0.1:{upstream.port}"
        rule = {"name": "comment", "hosts": [url], "methods": ["POST"], "class": "disclose", "effect": "approve"}
        await proxy.start({"http": [rule], "approvals": APPROVAL_SETTINGS})
        for _ in range(rounds):
            receiver.events.clear()
            request_time = time.monotonic()
            request = asyncio.create_task(proxy.client.post(url, content=BODY))
            [event] = await wait_until(lambda: [e for e in receiver.events if e["type"] == "approval.pending"])
            decision = receiver.sign_vote(event["data"]["approval"]["id"])
            decision_time = time.monotonic()
            await post_to_channel(review.url, "on-call", decision)
            (await request).raise_for_status()
            times["agent's request to webhook received"].append(event["arrived"] - request_time)
            times["decision sent to request upstream"].append(arrivals.pop() - decision_time)
        await proxy.stop()
    return times


async def measure_locks(review: ReviewApiClient, sidecars: list[FakeSidecar], rounds: int) -> dict[str, list[float]]:
    times = defaultdict(list)
    for _ in range(rounds):
        for locked, send_command in ((True, review.lock), (False, review.unlock)):
            # Discard queued heartbeats, which could be mistaken for the result of this command.
            for sidecar in sidecars:
                for _ in sidecar.list_unread(wire.SessionStatus):
                    await sidecar.receive_message(wire.SessionStatus)
            start = time.monotonic()
            await send_command()
            for sidecar in sidecars:
                await sidecar.receive_message(wire.SessionStatus, locked=locked)
            times[f"lock or unlock to all {len(sidecars)} sidecars"].append(time.monotonic() - start)
        start = time.monotonic()
        await review.call_ok("GET", "/v1/approvals")
        times["first 100 of the queue"].append(time.monotonic() - start)
    return times


async def main(options: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        receiver = await stack.enter_async_context(WebhookReceiver(directory))
        review = ReviewApiClient()
        process = run_in_subprocess(options.postgres, directory, start_review, receiver.settings, options.sessions)
        _, (review.url, review.keys) = await stack.enter_async_context(process)
        sidecars = [await FakeSidecar().connect(review.url, f"pod-{number}") for number in range(options.sessions)]
        for sidecar in sidecars:
            stack.push_async_callback(sidecar.close)
        await create_pending_approvals(sidecars, options.pending, receiver)
        times = await measure_approvals(review, receiver, directory, options.rounds)
        times |= await measure_locks(review, sidecars, max(2, options.rounds // 10))
        print(f"{'PostgreSQL' if options.postgres else 'SQLite'}, {options.pending:,} approvals pending")
        for name, seconds in times.items():
            quantiles = statistics.quantiles(seconds, n=100, method="inclusive")
            print(
                f"{name:40} p50 {quantiles[49] * 1000:6.1f} ms   p99 {quantiles[98] * 1000:6.1f} ms   n={len(seconds)}"
            )


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--pending", type=int, default=10_000)
    parser.add_argument("--sessions", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=200)
    uvloop.run(main(parser.parse_args()))
