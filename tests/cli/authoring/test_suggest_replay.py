"""`suggest` and `replay` on the records of real pip, npm and git runs in audit mode."""

import asyncio
import json
import os
import sys
from types import SimpleNamespace

import pytest
import yaml
from click.testing import CliRunner

from outgate_cli.main import main
from tests.support.git_server import ENVIRONMENT
from tests.support.pki import Pki
from tests.support.pod_mirror import GREETING, PackageMirror
from tests.support.policies import POLICY_HEADER, load_documents
from tests.support.prerequisites import require_program
from tests.support.upstream import UpstreamServer

HOSTS = ("python.test", "npm.test", "git.test", "api.test", "other.test")
# The MCP request's body is sent 0.1 s after its head, as some clients do.
MCP_CLIENT = """
import json, sys, time, urllib.request as u
body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": sys.argv[2]}}).encode()
def stream_body():
    time.sleep(0.1)
    yield body
headers = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
response = u.urlopen(u.Request(sys.argv[1], stream_body(), headers | {"content-length": len(body)}))
sys.exit(b"outgate.dev/refusal" in response.read())
"""
WORKLOAD_SCRIPT = """set -e
$PYTHON -m pip install -q --disable-pip-version-check -i https://python.test:$PORT/simple -t . greeting
npm install --no-audit --no-update-notifier --prefix . --registry https://npm.test:$PORT/npm @acme/greeting >&2
git clone -q https://git.test:$PORT/git/acme/widget.git
git -C widget switch -q agent/fix 2>/dev/null || true
git -C widget commit -q --allow-empty -m "$ROUND"
git -C widget push -q origin HEAD:refs/heads/agent/fix
curl -fsS https://api.test:$PORT/tickets/$ROUND -o /dev/null
curl -fsS https://api.test:$PORT/tickets/$ROUND/notes -d note -o /dev/null
$PYTHON -c "$CALLER" https://api.test:$PORT/mcp search
cat greeting.py node_modules/@acme/greeting/index.js widget/README
"""
FORBIDDEN_SCRIPT = """
for url in other.test:$PORT/tickets/1 api.test:$PORT/admin
do curl -s -o /dev/null -w ' %{http_code}' https://$url; done
git -C widget push -q origin HEAD:main || printf ' main'
$PYTHON -c "$CALLER" https://api.test:$PORT/mcp delete_all || printf ' tool'
"""


class RoutingUpstream(UpstreamServer):
    async def _handle_request(self, request):
        if request.host.startswith(("api.", "other.")):
            return await super()._handle_request(request)
        return await self.mirrors[request.host.partition(":")[0]].handle(request)


def invoke_outgate(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


async def run_script(directory, port, policy, run_id, script):
    (home := directory / run_id).mkdir()
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "SSL_CERT_FILE": str(directory / "pki/ca.pem")}
    variables |= ENVIRONMENT | {"PYTHON": sys.executable, "PORT": str(port), "ROUND": run_id, "CALLER": MCP_CLIENT}
    options = [
        "-f",
        policy,
        "--state",
        directory / f"state{run_id}",
        *(f"--resolve={host}=127.0.0.1" for host in HOSTS),
    ]
    arguments = [sys.executable, "-m", "outgate_cli", "run", *options, "--", "sh", "-c", script]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*arguments, cwd=home, env=variables, stdout=pipe, stderr=pipe)
    out, err = await process.communicate()
    assert process.returncode == 0, err.decode()
    return out.decode()


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    for name in ("npm", "git", "curl"):
        require_program(name)
    directory = tmp_path_factory.mktemp("work")
    (directory / "audit.yaml").write_text(f"{POLICY_HEADER}  mode: audit\n")
    policy = directory / "suggested.yaml"

    async def record_and_enforce():
        async with RoutingUpstream(Pki(directory / "pki").create_server_context(*HOSTS)) as services:
            services.mirrors = {
                host: PackageMirror(f"https://{host}:{services.port}", directory / host) for host in HOSTS[:3]
            }
            recorded = await run_script(directory, services.port, directory / "audit.yaml", "41", WORKLOAD_SCRIPT)
            suggested = await asyncio.to_thread(invoke_outgate, "suggest", "--state", directory / "state41")
            policy.write_text(suggested.stdout)
            enforced = await run_script(directory, services.port, policy, "42", WORKLOAD_SCRIPT + FORBIDDEN_SCRIPT)
            return SimpleNamespace(recorded=recorded, enforced=enforced, requests=services.requests, port=services.port)

    return SimpleNamespace(
        directory=directory,
        policy=policy,
        state=("--state", directory / "state41"),
        **vars(asyncio.run(record_and_enforce())),
    )


def test_suggested_policy_allows_recorded_workload_and_refuses_other_actions(workload):
    assert workload.recorded.count(GREETING) == 3
    assert workload.enforced == f"{workload.recorded} 403 403 main tool"
    assert not [
        request
        for request in workload.requests
        if "other.test" in request.headers["host"] or b"delete_all" in request.body
    ]
    [document], _ = load_documents(workload.policy.read_text())
    assert document.policy.spec.mode == "enforce"
    assert len(document.policy.rules_by_name) < 20
    assert invoke_outgate("check", "--strict", workload.policy).exit_code == 0


def test_suggestion_uses_presets_refs_and_tools_and_flags_non_read_rules(workload):
    text = workload.policy.read_text()
    rules = {rule["name"]: rule for rule in yaml.safe_load(text)["spec"]["http"]}
    assert (rules["python-test-python"]["preset"], rules["npm-test-npm"]["preset"]) == ("python", "npm")
    assert rules["git-test-push"]["git"] == {"repos": ["git/acme/widget"], "push": ["refs/heads/agent/fix"]}
    assert rules["api-test-mcp"]["mcp"] == {"tools": ["search"]}
    assert "Generalised /tickets/*/notes from 1 seen, such as /tickets/41/notes" in text
    assert text.count("# CHECK") == sum("class" in rule for rule in rules.values()) == 3


def test_replay_reports_no_change_for_suggestion_and_each_change_for_narrower_policy(workload):
    same = invoke_outgate("replay", "-f", workload.policy, "--strict", *workload.state)
    assert (same.exit_code, same.output.startswith("0 would change")) == (0, True), same.output

    narrower = (
        workload.policy.read_text().replace("refs/heads/agent/fix", "refs/heads/other").replace("[search]", "[other]")
    )
    (workload.directory / "narrower.yaml").write_text(
        narrower.replace("methods: [POST]", "methods: [POST]\n      when: has(body.x)")
    )
    result = invoke_outgate("replay", "-f", workload.directory / "narrower.yaml", "--strict", "--json", *workload.state)
    report = json.loads(result.stdout)
    assert [(group["target"].rpartition("/")[2], group["now"]["effect"]) for group in report["changes"]] == [
        ("git-receive-pack", "deny"),
        ("mcp", "deny"),
    ]
    assert [group["why"] for group in report["doubts"]] == [
        'the body was not kept, and rule "api-test-post" depends on that'
    ]
    assert result.exit_code == 1
    text = invoke_outgate("replay", "-f", workload.directory / "narrower.yaml", *workload.state).output
    assert "was allow (audit mode); now deny (no-rule)" in text


def test_replay_takes_labels_from_the_new_rules_and_not_from_the_record(workload):
    policy = yaml.safe_load(workload.policy.read_text())
    policy["spec"]["flows"] = [{"name": "f", "after": ["untrusted"], "to": {"classes": ["write"]}, "effect": "deny"}]
    counts = []
    for trusted in (False, True):
        policy["spec"]["http"] = [rule | {"trusted": trusted} for rule in policy["spec"]["http"]]
        (workload.directory / "flow.yaml").write_text(yaml.safe_dump(policy))
        report = json.loads(
            invoke_outgate("replay", "-f", workload.directory / "flow.yaml", "--json", *workload.state).stdout
        )
        counts.append((report["changed"], report["unjudged"]))
    assert counts == [(3, 0), (0, 0)]


def test_suggest_with_base_policy_adds_refused_actions_only_with_refused_flag(workload):
    later = "suggest", "-f", workload.policy, "--state", workload.directory / "state42"
    before = yaml.safe_load(workload.policy.read_text())["spec"]["http"]
    assert yaml.safe_load(invoke_outgate(*later).stdout)["spec"]["http"] == before
    after = json.loads(invoke_outgate(*later, "--refused", "--json").stdout)["policy"]["spec"]["http"]
    assert after[: len(before)] == before
    assert [rule["name"] for rule in after[len(before) :]] == [
        *("api-test-mcp-2", "api-test-read-2", "git-test-push-2", "other-test-read")
    ]


def test_empty_session_selection_is_an_error(workload):
    result = invoke_outgate("replay", "-f", workload.policy, "--recorded-under", "other", *workload.state)
    assert (result.exit_code, "no session matches" in result.output) == (1, True)
