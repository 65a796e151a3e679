"""The latency of review's pages, with a small database and a large one.

Run from the checkout: python -m bench.review_page [--postgres URL]

Review runs in a subprocess. Latency is from the request to the last byte of HTML, for a logged-in user with every
permission. The large database is populated through review's own code, and is indexed before it is read.
"""

import argparse
import asyncio
import secrets
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

from bench.review import APPROVAL_SETTINGS, BODY
from bench.review_process import create_parser, run_in_subprocess
from bench.review_records import REQUEST
from outgate_review.audit import search_index
from outgate_review.db import history
from outgate_review.schemas import User
from tests.support.prerequisites import reserve_port
from tests.support.review_replica import ReviewInstallation
from tests.support.review_sidecar import TRACE, make_card

# Sessions, cards pending in each, and records in each. The first session has half of all the records.
SMALL, LARGE = (2, 5, 50), (500, 20, 1000)
ROUNDS = 20


async def start_review(
    install: ReviewInstallation, sessions: int, cards: int, records: int
) -> tuple[str, str, dict[str, str]]:
    """Start and populate review. Return its URL, a session cookie, and the path of each page."""
    port, cookie = reserve_port(), secrets.token_hex()
    url = f"http://127.0.0.1:{port}"
    # The login is inserted into the database, so the provider is never called and any file works as its secret.
    oidc = {"issuer": url, "clientId": "bench", "clientSecretFile": __file__}
    review = await install.start_replica(port, url=url, oidc=oidc)
    async with review.database.write() as tx:
        await history.insert_login(tx, cookie, User(name="alice"), 3600)

    async def populate_session(number: int) -> str:
        sidecar = await review.connect_sidecar(f"team-{number % 20}", pod=f"pod-{number}")
        for _ in range(1 if number else sessions):
            await sidecar.record_events(*REQUEST * (records // 2))
        for _ in range(cards):
            held = make_card(APPROVAL_SETTINGS, body=BODY, trace=TRACE)
            await sidecar.submit_card(held)
        await sidecar.close()
        return held.id

    for first in range(0, sessions, 4):
        ids = await asyncio.gather(*map(populate_session, range(first, min(first + 4, sessions))))
    await search_index.update_index(review.context)
    pages = {
        "The queue": "/",
        "A card": f"/approvals/{ids[0]}",
        "The overview": "/overview",
        "The sessions": "/sessions",
        "A session": "/sessions/pod-0",
        "Its first records": "/sessions/pod-0/timeline?block=0",
        "Its last records": f"/sessions/pod-0/timeline?block={sessions * records // 1024}",
        "A search that matches much": "/records?rule=read-issues",
        "A search that matches nothing": "/records?rule=none",
    }
    return url, cookie, pages


async def measure_pages(postgres: str | None, size: tuple[int, int, int]) -> dict[str, str]:
    cells = {}
    with tempfile.TemporaryDirectory() as directory:
        async with (
            run_in_subprocess(postgres, Path(directory), start_review, *size) as (_, (url, cookie, pages)),
            aiohttp.ClientSession(url, headers={"Cookie": f"outgate={cookie}"}) as browser,
        ):
            for name, path in pages.items():
                times = []
                for _ in range(1 + ROUNDS):
                    start = time.monotonic()
                    async with browser.get(path, allow_redirects=False) as response:
                        html = await response.read()
                    assert response.status == 200, (path, html)
                    times.append((time.monotonic() - start) * 1000)
                del times[0]
                cells[name] = f"{statistics.median(times):.0f} ms (most {max(times):.0f}), {len(html) / 1000:.0f} kB"
    return cells


async def main(options: argparse.Namespace) -> None:
    sizes = SMALL, (LARGE[0] // options.shrink, *LARGE[1:])
    small, large = [await measure_pages(options.postgres, size) for size in sizes]
    titles = [f"{count * cards:,} pending, {(2 * count - 1) * records:,} records" for count, cards, records in sizes]
    print(f"| Page | {' | '.join(titles)} |\n|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]} | {large[name]} |")


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divides the large store")
    uvloop.run(main(parser.parse_args()))
