"""`suggest` and `replay` read the CAs of the policy that review stored."""

import json

import yaml

from tests.cli.test_report import run_command, serve_policy
from tests.support.pki import Pki
from tests.support.policies import POLICY_HEADER
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer


async def test_suggest_keeps_the_recorded_ca_and_replay_reports_its_change(tmp_path):
    company, other = (Pki(tmp_path / name, strict=True) for name in ("company", "other"))
    policy_file = tmp_path / "changed.yaml"
    async with (
        UpstreamServer(company.create_server_context("trusted.test")) as trusted,
        UpstreamServer(other.create_server_context("refused.test")) as refused,
        start_sidecar(tmp_path, {}) as proxy,
    ):
        serve_policy(proxy, {"mode": "audit", "upstreamCA": {"pem": company.pem}}, 2, 2)
        urls = f"https://trusted.test:{trusted.port}/", f"https://refused.test:{refused.port}/"
        assert [(await proxy.client.get(url)).status_code for url in urls * 2] == [200, 502] * 2

        async def replay_spec(spec):
            policy_file.write_text(yaml.safe_dump(yaml.safe_load(POLICY_HEADER) | {"spec": spec}))
            result = await run_command(proxy, "replay", "-f", policy_file, "--strict", "--json")
            doubts = json.loads(result.stdout)["doubts"]
            assert result.exit_code == bool(doubts)
            assert all("upstreamCA changed" in group["why"] and group["count"] == 2 for group in doubts)
            return [group["target"].removeprefix("GET ") for group in doubts]

        suggested = yaml.safe_load((await run_command(proxy, "suggest")).stdout)["spec"]
        assert suggested["upstreamCA"] == {"pem": company.pem}
        assert await replay_spec(suggested) == []
        assert await replay_spec({"http": suggested["http"]}) == [urls[0]]
        assert await replay_spec(suggested | {"upstreamCA": {"pem": other.pem + company.pem}}) == [urls[1]]
        pinned_rules = [rule | {"upstreamCA": {"pem": other.pem}} for rule in suggested["http"]]
        assert await replay_spec(suggested | {"http": pinned_rules}) == list(urls)
