"""`check`, `explain` and `crd`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from outgate.loader.crd import build_policy_crd
from outgate_cli.main import main
from tests.support.policies import POLICY_HEADER

ROOT = Path(__file__).parents[2]
EXAMPLES = [path for path in sorted((ROOT / "examples").rglob("*.yaml")) if "kind: AgentPolicy" in path.read_text()]
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx"
POLICY = f"""{POLICY_HEADER}  http:
    - {{name: docs, hosts: [api.test], paths: [/docs/**]}}
    - {{name: note, hosts: [api.test], methods: [POST], paths: ["/issues/{{task.n}}"], class: disclose, effect: approve,
       when: "body.n == task.params.n && headers['x-team'] == 'sre' && !('sensitive' in labels)"}}
  ssh:
    - {{name: look, hosts: [host.test], users: [deploy], commands: [ls -l], class: read,
       hostKeys: [{KEY}], credential: key}}
  tcp:
    - {{name: db, hosts: ["db.test:5432"], class: write}}
  vault: {{role: agent}}
  credentials:
    - {{name: key, vault: {{mount: ssh, signRole: deploy}}}}
"""
NOTE = ["POST", "https://api.test/issues/7", "-d", '{"n": 7}', "-H", "X-Team: sre"]


@pytest.fixture
def outgate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OUTGATE_PRESETS", str(ROOT / "examples/teams/platform/tickets-preset.yaml"))
    Path("p.yaml").write_text(POLICY)
    Path("task.json").write_text('{"params": {"n": 7}}')
    return lambda *arguments, **options: CliRunner().invoke(
        main, list(map(str, arguments)), catch_exceptions=False, **options
    )


def test_check_gives_file_line_and_fix_for_every_file_and_exits_1(outgate):
    Path("bad.yaml").write_text(POLICY.replace("paths: [/docs", "path: [/docs"))
    result = outgate("check", "bad.yaml", "p.yaml")
    assert result.exit_code == 1
    assert result.output.splitlines() == [
        'bad.yaml:6: error: http[0].path: "path" is not a field here; did you mean "paths"?',
        'p.yaml: policy "sample" is valid, with 4 rules',
    ]


def test_a_shadowed_rule_fails_check_only_when_strict(outgate):
    text = POLICY.replace("  ssh:", "    - {name: late, hosts: [api.test], paths: [/docs/a]}\n  ssh:")
    result = outgate("check", "-", input=text)
    assert (result.exit_code, ':9: warning: http[2]: rule "late" can never match' in result.output) == (0, True)
    assert outgate("check", "--strict", "-", input=text).exit_code == 1


def test_expand_output_is_a_valid_policy_without_presets(outgate):
    expanded = outgate("check", "--expand", ROOT / "examples/coding-agent.yaml").stdout
    assert "preset:" not in expanded
    assert "name: github-comment" in expanded
    assert outgate("check", "--expand", "-", input=expanded).stdout == expanded


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_every_example_passes_check_with_no_warning(outgate, path):
    result = outgate("check", "--strict", path)
    assert result.exit_code == 0, result.output


def test_the_coding_agent_takes_under_30_lines():
    assert len((ROOT / "examples/coding-agent.yaml").read_text().splitlines()) < 30


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["get", "api.test/docs/é x#top"], ["allow", "docs", "read", "rule-allows"]),
        (["GET", "https://api.test/docs/../admin"], ["deny", None, None, "ambiguous"]),
        (["GET", "wss://api.test/docs"], ["deny", None, None, "no-rule"]),
        ([*NOTE, "--param", "n=7"], ["approve", "note", "disclose", "rule-needs-approval"]),
        ([*NOTE, "--task", "task.json"], ["approve", "note", "disclose", "rule-needs-approval"]),
        ([*NOTE, "--task", "task.json", "--label", "sensitive"], ["deny", None, None, "no-rule"]),
        (["ssh", "deploy@host.test", "ls -l"], ["allow", "look", "read", "rule-allows"]),
        (["ssh", "deploy@host.test", "ls", "-l"], ["allow", "look", "read", "rule-allows"]),
        (["ssh", "deploy@host.test", "df", "-h", "-d", "1"], ["deny", None, None, "no-rule"]),
        (["ssh", "root@host.test", "ls -l"], ["deny", None, None, "no-rule"]),
        (["tcp", "db.test:5432"], ["allow", "db", "write", "rule-allows"]),
    ],
)
def test_explain_prints_the_decision_as_json(outgate, arguments, expected):
    fields = json.loads(outgate("explain", "-f", "p.yaml", "--json", *arguments).stdout)
    assert [fields[name] for name in ("effect", "rule", "class", "reason")] == expected


def test_explain_prints_reason_and_escapes_control_characters(outgate):
    assert 'Rule "docs" permits only GET, HEAD' in outgate("explain", "-f", "p.yaml", "PUT", "api.test/docs").output
    assert "<U+001B>" in outgate("explain", "-f", "p.yaml", "ssh", "deploy@host.test", "\x1b[2J").output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["GET"], "write METHOD URL"),
        (["GET", "ftp://a.test/"], "not an HTTP request"),
        (["GET", "https://a b/"], "not a host name"),
        (["tcp", "db.test"], "needs a port"),
        (["ssh", "host.test", "ls"], "names no user"),
        (["GET", "a.test", "-H", "x"], "has no colon"),
        (["POST", "a.test", "-d", "@missing"], "No such file"),
        (["GET", "a.test", "--task", "p.yaml"], '"apiVersion" is not a field here'),
        (["GET", "a.test", "--policy", "other"], 'has no policy "other"; choose one of sample'),
    ],
)
def test_explain_reports_invalid_arguments(outgate, arguments, expected):
    result = outgate("explain", "-f", "p.yaml", *arguments)
    assert (result.exit_code != 0, expected in result.output) == (True, True), result.output


def test_checking_a_plain_policy_loads_no_heavy_library():
    code = "from outgate_cli.main import main; main(['check', '-'], standalone_mode=False)"
    code += "; import sys; print(*sys.modules)"
    text = f"{POLICY_HEADER}  http: [{{name: a, hosts: [a.test]}}]"
    loaded = subprocess.run([sys.executable, "-c", code], input=text, text=True, capture_output=True, check=True).stdout
    assert "outgate.loader.lint" in loaded.split()
    assert not {"asyncio", "cryptography", "graphql", "cel_expr_python", "jsonschema_rs"} & set(loaded.split())


def test_committed_crd_equals_generated_crd(outgate):
    assert outgate("crd").stdout == (ROOT / "crds/agentpolicies.outgate.dev.yaml").read_text(), "run make crds"


def test_every_field_of_the_crd_is_described_and_no_block_prunes_a_misspelt_one():
    pending = [("spec", build_policy_crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])]
    for name, field in pending:
        assert field.get("description"), name
        block = field.get("items", field)
        assert block.get("type") != "object" or block["x-kubernetes-preserve-unknown-fields"], name
        pending += [(f"{name}.{key}", child) for key, child in block.get("properties", {}).items()]
    assert "spec.http.mcp.tools" in dict(pending)
