"""The dashboards' queries, evaluated by a real Prometheus that scrapes real sidecars."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
from aiohttp import web
from prometheus_client import generate_latest

from tests.support.monitoring import get_panel_queries
from tests.support.prerequisites import require_program, reserve_port, wait_until
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer


@asynccontextmanager
async def run_prometheus(directory, port, namespaces):
    """Scrape `/NAMESPACE` on `port` for each of `namespaces`. Yield a function that evaluates a panel's query."""
    targets = [
        {
            "targets": [f"127.0.0.1:{port}"],
            "labels": {"namespace": name, "pod": "agent", "__metrics_path__": f"/{name}"},
        }
        for name in namespaces
    ]
    job = {"job_name": "outgate-sidecar", "scrape_interval": "200ms", "static_configs": targets}
    (directory / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{reserve_port()}"
    options = [f"--config.file={directory}/prometheus.yaml", f"--storage.tsdb.path={directory}/data"]
    process = await asyncio.create_subprocess_exec(
        require_program("prometheus"), *options, f"--web.listen-address={address}", "--log.level=error"
    )

    async def query_panel(title, *label_names, **variables):
        expression = dict(get_panel_queries(**variables))[f"teams: {title} (A)"]
        try:
            async with aiohttp.request(
                "POST", f"http://{address}/api/v1/query", data={"query": expression}
            ) as response:
                series = (await response.json())["data"]["result"]
        except aiohttp.ClientError:  # It is still starting.
            return {}
        return {"/".join(item["metric"][name] for name in label_names): float(item["value"][1]) for item in series}

    try:
        yield query_panel
    finally:
        process.kill()
        await process.wait()


async def test_dashboard_shows_a_burst_each_namespace_audit_mode_and_edits(tmp_path):
    async with AsyncExitStack() as stack:
        upstream = await stack.enter_async_context(UpstreamServer())
        url = f"http://api.test:{upstream.port}"
        spec = {"http": [{"name": "read", "hosts": [url], "paths": ["/read"]}]}
        proxies = {}
        for namespace, mode in (("team-a", "enforce"), ("team-b", "audit")):
            proxy = proxies[namespace] = await stack.enter_async_context(
                start_sidecar(tmp_path / namespace, spec | {"mode": mode})
            )
            # All requests precede the first scrape, so each series starts at its final value.
            for path in ["/read", *["/other"] * (40 if mode == "enforce" else 3)]:
                await proxy.client.get(url + path)

            async def serve_metrics(request, metrics=proxy.sidecar.metrics):
                return web.Response(body=generate_latest(metrics), content_type="text/plain")

            upstream.routes[f"/{namespace}"] = serve_metrics
        query_panel = await stack.enter_async_context(run_prometheus(tmp_path, upstream.port, proxies))

        async def wait_for_versions(expected):
            async def has_versions():
                return (await query_panel("Policy versions", "namespace", "generation")).keys() >= expected

            await wait_until(has_versions, 60)

        await wait_for_versions({"team-a/1", "team-b/1"})
        assert await query_panel("Refusals by reason", "reason") == {"no-rule": 40}
        assert await query_panel("Refusals by policy", "namespace", "policy") == {"team-a/test": 40}
        assert await query_panel("Decisions by effect", "effect") == {"allow": 2, "deny": 40, "would deny": 3}
        assert await query_panel("Decisions by rule", "namespace", "rule") == {"team-a/read": 1, "team-b/read": 1}
        assert await query_panel("Mode of each policy", "namespace", "mode") == {"team-a/enforce": 1, "team-b/audit": 1}
        assert await query_panel("Audit mode would deny", "namespace") == {"team-a": 0, "team-b": 3}
        assert await query_panel("Audit mode would deny", "namespace", namespace="team-a") == {"team-a": 0}
        proxies["team-a"].apply_policy({})
        await wait_for_versions({"team-a/2"})
