"""`outgate report`, `audit policy` and `replay --since`, on the records of a real sidecar and review."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest
import yaml
from click.testing import CliRunner
from msgspec.structs import replace

from outgate import events
from outgate_cli.local_deployment import build_local_envelope
from outgate_cli.main import main
from outgate_operator.policy_cache import PolicyEntry
from outgate_operator.resource_cache import CeilingEntry
from tests.support.policies import POLICY_HEADER
from tests.support.prerequisites import wait_until
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer


def make_spec(url):
    credentials = [
        {"name": name, "vault": {"mount": "kv", "path": name, "key": "k"}, "inject": {"bearer": {}}}
        for name in ("token", "spare")
    ]
    rules = [
        {"name": "read", "hosts": [url], "credential": "token"},
        {"name": "post", "hosts": [url], "methods": ["POST"], "class": "write", "effect": "approve"},
        {"name": "idle", "hosts": ["idle.test"], "credential": "spare"},
        {"name": "packages", "preset": "npm", "hosts": ["npm.test"]},
    ]
    return {"vault": {"role": "bot"}, "credentials": credentials, "http": rules}


def serve_policy(proxy, spec, generation, revision, **ceilings):
    """Give the sidecar what the operator would send for `spec` under `ceilings`."""
    entries = tuple(
        CeilingEntry.parse({"metadata": {"name": name}, "spec": limits}) for name, limits in ceilings.items()
    )
    entry = PolicyEntry.compile({"metadata": {"namespace": "local", "name": "test"}, "spec": spec})
    entry = entry.with_ceilings(entries).with_config_maps({})
    envelope = build_local_envelope(entry.spec, generation, entry.source)
    proxy.sidecar.feed.apply_envelope(
        replace(envelope, manifest=entry.manifest, metering=entry.metering, revision=revision)
    )


async def run_command(proxy, *arguments):
    await proxy.get_events()
    arguments = [*map(str, arguments), "--state", str(proxy.review.state)]
    return await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)


@pytest.fixture
async def proxy(tmp_path):
    async with UpstreamServer() as upstream, start_sidecar(tmp_path, {}) as proxy:
        proxy.upstream_port = upstream.port
        proxy.api_url = f"http://api.test:{upstream.port}"
        proxy.spec = make_spec(proxy.api_url)
        serve_policy(proxy, proxy.spec, 2, 2, base={})
        yield proxy


async def test_report_answers_each_question(proxy):
    assert (await proxy.client.get(proxy.api_url)).status_code == 200
    await proxy.client.get("http://other.test/")
    held = asyncio.create_task(proxy.client.post(proxy.api_url))
    await proxy.review.submit_vote((await proxy.review.wait_for_card())["id"])
    assert (await held).status_code == 200
    serve_policy(proxy, proxy.spec, 2, 3, base={"deniedHosts": ["api.test"]})
    for _ in range(40):
        await proxy.client.get(proxy.api_url)
    serve_policy(proxy, proxy.spec | {"mode": "audit"}, 3, 4, base={"deniedHosts": ["api.test"]})
    audited_host = f"new.test:{proxy.upstream_port}"
    assert (await proxy.client.get(f"http://{audited_host}/x")).status_code == 200

    report = json.loads((await run_command(proxy, "report", "--json")).stdout)
    assert [(row["host"].partition(":")[0], row["reason"], row["count"]) for row in report["refusals"]] == [
        ("api.test", "rule-denies", 40),
        ("other.test", "no-rule", 1),
    ]
    assert [(row["change"], row["allowed"], row["refused"]) for row in report["edits"][:3]] == [
        ("policy: generation 3", 1, 0),
        ("ceiling base: edited", 0, 40),
        ("policy: generation 2; ceiling base: added", 2, 1),
    ]
    assert [(row["kind"], row["name"]) for row in report["unused"]] == [
        ("rule", "idle"),
        ("rule", "packages"),
        ("credential", "spare"),
    ]
    (approvals,) = report["approvals"]
    assert (approvals["rule"], approvals["asked"], approvals["approved"]) == ("post", 1, 1)
    assert approvals["medianSeconds"] > 0
    assert report["audit"] == [
        {"policy": "local/test", "host": audited_host, "count": 1, "example": f"GET http://{audited_host}/x"}
    ]
    assert "ceiling base: edited" in (await run_command(proxy, "report")).stdout
    later = json.loads((await run_command(proxy, "report", "--json", "--since", "2999-01-01")).stdout)
    assert (later["refusals"], later["unused"]) == ([], [{"policy": "local/test", "kind": "policy", "name": ""}])


async def test_each_decision_names_a_policy_that_can_be_printed(proxy):
    await proxy.client.get(proxy.api_url)
    await proxy.review.stop()
    await wait_until(lambda: not proxy.sidecar.review.is_up)
    ceiling = {"deniedHosts": ["api.test"]}
    serve_policy(proxy, proxy.spec, 2, 3, base=ceiling)
    await proxy.client.get(proxy.api_url)
    serve_policy(proxy, proxy.spec, 4, 4, base={})
    await proxy.client.get(proxy.api_url)
    await proxy.review.start()

    first, refused, reverted = (event.policy_hash for event in await proxy.get_events(events.Intent | events.Refused))
    assert first == reverted != refused
    assert len(json.loads((await run_command(proxy, "audit", "policy", "--json")).stdout)) == 3
    printed = yaml.safe_load_all((await run_command(proxy, "audit", "policy", refused, "--ceilings")).stdout)
    assert [(item["metadata"]["name"], item["spec"]) for item in printed] == [("test", proxy.spec), ("base", ceiling)]
    assert "ceiling.base" in (await run_command(proxy, "audit", "policy", refused, "--effective")).stdout
    text = (await run_command(proxy, "audit", "policy", first)).stdout
    assert CliRunner().invoke(main, ["check", "-"], input=text).exit_code == 0

    with closing(sqlite3.connect(proxy.review.state / "review.db")) as database, database:
        query = "UPDATE policy_versions SET packed = (SELECT packed FROM policy_versions WHERE sha256 LIKE ?)"
        database.execute(query, [f"{refused}%"])
    assert "does not match its hash" in (await run_command(proxy, "audit", "policy", first)).stderr


async def test_replay_since_counts_later_actions_with_the_usage_of_earlier_ones(proxy, tmp_path):
    await proxy.client.get(f"{proxy.api_url}/earlier")
    since = datetime.fromtimestamp(time.time(), UTC).isoformat()
    await proxy.client.get(f"{proxy.api_url}/later")
    spec = proxy.spec | {"budget": {"requests": 1}}
    (tmp_path / "new.yaml").write_text(POLICY_HEADER + f"  {json.dumps(spec)}")
    result = json.loads(
        (await run_command(proxy, "replay", "-f", tmp_path / "new.yaml", "--since", since, "--json")).stdout
    )
    assert (result["same"], [change["target"] for change in result["changes"]]) == (0, [f"GET {proxy.api_url}/later"])
