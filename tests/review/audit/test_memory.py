"""Large records, in a review process with the chart's memory limit. OUTGATE_TEST_THOROUGH multiplies them by ten."""

import asyncio
import os
import secrets
from pathlib import Path

import pytest

from bench.proxies.process_stats import get_memory_megabytes
from outgate import events
from outgate.reasons import Reason
from outgate.records import entries
from outgate_review.db import approvals
from tests.support.memory_cgroup import create_memory_cgroup
from tests.support.prerequisites import wait_until
from tests.support.records import make_read_intent
from tests.support.review import ReviewProcess, run_outgate
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import FakeSidecar, make_card

SCALE = 10 if os.environ.get("OUTGATE_TEST_THOROUGH") else 1
MAX_PEAK_MEGABYTES = 300


@pytest.fixture
async def limited_review(tmp_path):
    with create_memory_cgroup(512 * 2**20) as cgroup:
        async with ReviewProcess(tmp_path) as review:
            cgroup.add_process(review.process.pid)
            review.sidecar = await FakeSidecar().connect(review.url, Path(review.link.token_file).read_text().strip())
            yield review
            await review.sidecar.close()
            peak_megabytes = get_memory_megabytes(review.process.pid, "VmHWM")
    (tmp_path / "review.db").unlink()
    print(f"Review's peak memory: {peak_megabytes:.0f} MB")
    assert peak_megabytes < MAX_PEAK_MEGABYTES


def make_text(length, batch_index):
    """Most batches compress well, which is cheap to store and expands most in memory. The others barely compress."""
    return "x" * length if batch_index % (4 * SCALE) else secrets.token_hex(length // 2)


async def search_when_indexed(review, query):
    async def get_complete_result():
        result = await review.call_ok("GET", f"/v1/records?{query}")
        return not result["behind"] and result

    return await wait_until(get_complete_result, 120 * SCALE)


@pytest.mark.timeout(180 * SCALE)
async def test_large_refused_batches_are_indexed_searched_and_shown(limited_review):
    review = limited_review
    for batch_index in range(56 * SCALE):
        facts = {"mcp": [["tools/call", make_text(408, batch_index)] for _ in range(1000)]}
        refusal = events.Refused("POST https://mcp.example.test/", Reason.NO_RULE, "No rule matches.", facts=facts)
        await review.sidecar.record_events(*[refusal] * 10)
    result = await search_when_indexed(review, "decision=refused&limit=1000")
    assert (result["entries"][0]["seq"], result["truncated"]) == (560 * SCALE, True)
    path = f"/v1/sessions/{review.sidecar.session}/timeline"
    assert all(page["cursor"] for page in await asyncio.gather(*(review.call_ok("GET", path) for _ in range(8))))


@pytest.mark.timeout(180 * SCALE)
async def test_search_of_reads_with_long_queries(limited_review):
    review = limited_review
    for batch_index in range(140 * SCALE):
        targets = [f"/?q={make_text(15_000, batch_index)}" for _ in range(100)]
        await review.sidecar.record_events(*map(make_read_intent, targets))
    [entry] = (await search_when_indexed(review, "limit=1"))["entries"]
    assert entry["seq"] == 14_000 * SCALE


@on_both_databases
async def test_pages_of_a_block_omit_and_repeat_nothing(review, monkeypatch):
    monkeypatch.setattr(entries, "PAGE_BYTES", 1000)
    sidecar = await review.connect_sidecar(pod="one")
    for batch_size in (1, 1, 20, 3, 20, 970, 20, 20, 1):
        await sidecar.record_events(*[make_read_intent()] * batch_size)
        result = await review.call_ok("GET", "/v1/records?rule=read&limit=1000")
        assert [entry["seq"] for entry in result["entries"]] == list(range(sidecar.seq, 0, -1))[:1000]


async def test_show_follows_the_pages_of_a_large_block(tmp_path):
    async with ReviewProcess(tmp_path) as review:
        sidecar = await FakeSidecar().connect(review.url, Path(review.link.token_file).read_text().strip())
        for number in range(6):
            await sidecar.record_events(make_read_intent(f"/record-{number}/" + "x" * 2**20))
        await sidecar.close()
    _, output, _ = await run_outgate("audit", "show", "--json", "--state", tmp_path)
    assert [output.count(f"/record-{number}/") for number in range(6)] == [1] * 6


async def test_list_abbreviates_large_cards_past_its_byte_limit(review, monkeypatch):
    monkeypatch.setattr(approvals, "MAX_LISTED_BYTES", 1)
    sidecar = await review.connect_sidecar()
    for _ in range(2):
        await sidecar.submit_card(make_card(details=(("Query", "x" * 20_000),)))
    older, newer = await review.list_pending()
    assert (older["details"], len(newer["details"])) == ([], 1)
    assert "abbreviates" in older["warnings"][0]
    assert (await review.get_card(older["id"]))["details"] == newer["details"]
