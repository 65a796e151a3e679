"""A flood of refusals takes little storage, and every refusal is counted."""

import msgspec
import pytest

from outgate import events
from outgate.authoring.comparison import compare_results
from outgate.authoring.replay import replay_entries
from outgate.authoring.suggestions import RecordedUsage
from outgate.loader.documents import load_spec
from outgate.reasons import ActionRefusedError, Reason
from outgate.records.entries import RecordEntry
from outgate.records.formatting import format_entry
from tests.support.policies import build_http_request
from tests.support.prerequisites import wait_until

FLOOD_SIZE = 2000


async def get_entries(http_env):
    documents = (msgspec.json.decode(msgspec.json.encode(event)) for event in await http_env.proxy.get_events())
    return [RecordEntry("session", seq, 2e9, document) for seq, document in enumerate(documents, 1)]


async def count_refusals(http_env):
    return sum(event.count for event in await http_env.proxy.get_events(events.Refused))


@pytest.mark.parametrize(
    ("url_template", "max_bytes"),
    [
        ("https://denied.test/a", 20_000),
        ("https://denied.test/a?q={index}{padding}", 150_000),
        ("https://host{index}.test/a?q={padding}", 1_100_000),
    ],
)
async def test_flood_is_bounded_in_bytes_and_counted_in_full(http_env, url_template, max_bytes):
    for index in range(FLOOD_SIZE):
        action = build_http_request("GET " + url_template.format(index=index, padding="-" * 2000))
        http_env.proxy.sidecar.gate.record_refusal("http", "", ActionRefusedError(Reason.NO_RULE, "No rule."), action)
    await http_env.restart()
    assert await count_refusals(http_env) == FLOOD_SIZE
    assert len(msgspec.json.encode(await http_env.proxy.get_events(events.Refused))) < max_bytes

    entries, usage = await get_entries(http_env), RecordedUsage()
    usage.add_entries(entries, unmatched_only=False, include_refusals=False)
    comparison = compare_results(replay_entries(load_spec({}), entries))
    assert usage.refused_count == comparison.same + comparison.unjudged == FLOOD_SIZE


async def test_identical_refusals_are_summarized_while_the_sidecar_runs_and_hide_no_other(http_env):
    for _ in range(60):
        assert (await http_env.client.get("http://denied.test/a")).status_code == 403
    await http_env.client.get("http://denied.test/b")

    async def is_counted():
        return await count_refusals(http_env) == 61

    await wait_until(is_counted)
    refusals = await http_env.proxy.get_events(events.Refused)
    assert len(refusals) < 50 and not any(event.abridged for event in refusals)
    assert [event.since for event in refusals if event.target.endswith("/b")] == [None]

    entries = await get_entries(http_env)
    summary = next(entry for entry in entries if "since" in entry.event)
    assert format_entry(summary).headline == f"{summary.event.get('count', 1)} times: GET http://denied.test/a"
    rule = {"name": "read", "hosts": ["http://denied.test"], "methods": ["GET"], "trusted": True}
    comparison = compare_results(replay_entries(load_spec({"http": [rule]}), entries))
    assert sorted(group.count for group in comparison.changes) == [1, 60]
