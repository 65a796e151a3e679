"""Claude Code and Codex, with stock settings and their providers' own hosts, under the coding agent's example.

With OUTGATE_TEST_THOROUGH, each then runs again under a spent budget.
"""

import pytest
import yaml

from outgate import events
from tests.agents.model_server import FINAL_ANSWER, ScriptedModel
from tests.agents.test_approvals import THOROUGH, build_command
from tests.support.pod import run_pod
from tests.support.prerequisites import ROOT


@pytest.mark.parametrize(
    ("client", "arguments", "provider"),
    [
        ("claude-code", ["-p"], "anthropic"),
        ("codex", ["exec", "--skip-git-repo-check", "-canalytics.enabled=false"], "openai"),
    ],
)
async def test_agent_answers_and_shows_a_spent_budget_without_retries(client, arguments, provider):
    program = build_command(client, "")[0]
    if not program.exists():
        pytest.skip(f"needs {client}, which tests/run.sh installs")
    example = yaml.safe_load((ROOT / "examples/coding-agent.yaml").read_text())["spec"]
    [rule] = [rule for rule in example["http"] if rule["name"] == provider]
    credential_name = rule.pop("credential")
    keys = {item["env"]: "placeholder" for item in example["credentials"] if item["name"] == credential_name}
    keys["DISABLE_TELEMETRY"] = "1"
    model, host = ScriptedModel(), f"api.{provider}.com"
    model.steps.put_nowait(None)
    async with run_pod({"http": [rule], "budget": example["budget"]}) as pod:
        pod.external.extra_hosts.add(host)
        await pod.external.serve(443, model.handle_request, pod.pki.create_server_context(host))
        assert FINAL_ANSWER in await pod.check_output(program, *arguments, "Say that you are done.", env=keys)
        refused_targets = [event.target for event in await pod.get_events(events.Refused)]
        # Codex tries one WebSocket.
        assert sum(target.endswith(("/responses", "/messages")) for target in refused_targets) <= (client == "codex")
        usages = [event.usage for event in await pod.get_events(events.Outcome) if event.usage]
        assert usages and all(usage.microdollars and not usage.estimated for usage in usages)
        if not THOROUGH:
            return

        await pod.apply_policy({"http": [rule], "budget": {"cost": "0.000001"}})
        result = await pod.run(program, *arguments, "Say that you are done.", env=keys)
        assert result.status and "budget of $0.000001" in result.stdout + result.stderr
        assert "Reconnecting" not in result.stderr
