"""`outgate test`, and the containment fields of `explain`."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from outgate_cli.main import main
from tests.support.policies import POLICY_HEADER

CASES = Path(__file__).with_name("cases.yaml").read_text()
WEB = "http: GET https://packages.example.com/"
CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}


@pytest.fixture
def outgate(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("policy.yaml"), tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, cases=None):
        if cases is not None:
            Path("t.yaml").write_bytes(cases.encode())
        return CliRunner().invoke(main, arguments or ["test", "t.yaml"], catch_exceptions=False)

    return run


@pytest.mark.parametrize("text", [CASES, "\ufeff" + CASES.replace("\n", "\r\n").replace("http: GET", "http: get")])
def test_sample_cases_pass_and_cover_every_rule(outgate, text):
    result = outgate("test", "--strict", "t.yaml", cases=text)
    assert (result.exit_code, result.output) == (0, "13 passed, 0 failed, 0 of the rules not reached\n")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("      vouches: [$.email]\n", "", "expected allow, got approve. The reason is unvouched"),
        ("      redact: [$.iban]\n", "", 'expected "DE00123" to be redacted'),
        ("requests: 20", "requests: 19", "(time 20 of 20): expected allow, got deny"),
        ("to: {rules: [comment, ", "to: {rules: [", "expected deny, got approve; expected reason flow-denies"),
        ("refs/heads/agent/**", "refs/heads/**", "git-receive-pack: expected deny, got allow"),
        ("      credential: model\n", "", "expected credential model, got none"),
        ("      labels: [sensitive]\n", "", "expected the labels [sensitive, untrusted], got [untrusted]"),
    ],
)
def test_a_change_to_the_policy_fails_the_case_that_covers_it(outgate, before, after, expected):
    Path("changed.yaml").write_text(Path("policy.yaml").read_text().replace(before, after))
    result = outgate("test", "-f", "changed.yaml", "t.yaml", cases=CASES)
    assert (result.exit_code, expected in result.output) == (1, True), result.output


def test_failure_and_uncovered_rule_report_their_line_numbers(outgate):
    cases = (
        f'policy: policy.yaml\ncases:\n  - name: "a\\e"\n    steps:\n      - wait: 1s\n      - {{{WEB}, expect: deny}}'
    )
    lines = outgate(cases=cases).output.splitlines()
    assert lines[0] == "t.yaml:6: failed: a<U+001B>"
    assert lines[2] == 'policy.yaml:30: warning: no case reaches rule "model"'
    report = json.loads(outgate("test", "--json", "t.yaml").stdout)
    assert (report["cases"][0]["line"], len(report["unreached"])) == (6, 8)


def test_uncovered_rules_fail_only_when_strict_and_coverage_spans_files(outgate):
    Path("p.yaml").write_text(f"{POLICY_HEADER}  http: [{{name: a, hosts: [a.test]}}, {{name: b, hosts: [b.test]}}]")
    Path("a.yaml").write_text("policy: p.yaml\ncases: [{http: GET a.test, expect: allow}]")
    Path("b.yaml").write_text("policy: ./p.yaml\ncases: [{http: GET b.test, expect: allow}]")
    runs = [("a.yaml",), ("--strict", "a.yaml"), ("--strict", "a.yaml", "b.yaml")]
    assert [outgate("test", *arguments).exit_code for arguments in runs] == [0, 1, 0]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (WEB, "cases[0]: this expects nothing; add expect"),
        (f"{WEB}, expect: allowed", 'cases[0].expect: "allowed" is not a value of this field; did you mean "allow"?'),
        (f"{WEB}, expected: allow", 'did you mean "expect"?'),
        (f"{WEB}, expect: allow, rule: package", 'not a rule of the policy; did you mean "packages"?'),
        (f"{WEB}, expect: allow, pty: true", "http takes no pty; remove it"),
        (f"{WEB}, expect: approve, response: {{body: x}}", "the action is not sent"),
        (f"{WEB}, expect: allow, token: a", "give its task under tokens"),
        (f"{WEB}, tcp: 'a:1', expect: allow", "has http and tcp; give each a step of its own"),
        (f"expect: allow, steps: [{{{WEB}, expect: allow}}]", "a case with steps takes no expect"),
        ("expect: allow", "has no action; add one of http, mcp"),
        ("wait: 1h", "this only waits"),
        ("http: a.test, expect: deny", "write http: METHOD URL"),
        ("ssh: host.test ls, expect: deny", "names no user; write ssh: USER@HOST COMMAND"),
        ("git: {url: a.test/x, push: [main]}, expect: deny", '"refs/heads/main"'),
        ("mcp: {url: a.test}, expect: deny", "exactly one of tool, prompt and resource"),
    ],
)
def test_an_error_has_file_line_and_fix(outgate, case, expected):
    result = outgate(cases=f"policy: policy.yaml\ncases:\n  - {{{case}}}")
    assert (result.exit_code, result.output[:17], expected in result.output) == (1, "t.yaml:3: error: ", True), (
        result.output
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "holds no cases"),
        (f"{POLICY_HEADER}  mode: audit", "name a policy with -f"),
        ("cases: []", "too short"),
        ("cases: [", "not valid YAML"),
        ("cases: [{tcp: 'a:1', expect: deny}]", "no policy is named"),
        ("policy: gone.yaml\ncases: [{tcp: 'a:1', expect: deny}]", '"gone.yaml" is not a file'),
    ],
)
def test_file_without_runnable_cases_is_an_error(outgate, text, expected):
    result = outgate(cases=text)
    assert (result.exit_code, expected in result.output) == (1, True), result.output


def test_admission_and_isolated_tasks_can_be_tested(outgate):
    text = f"""{POLICY_HEADER}  session: {{approval: required, isolation: perTask}}
  http:
    - {{name: crm, hosts: [crm.test], labels: [sensitive]}}
    - {{name: web, hosts: [web.test]}}
---
cases:
  - admitted: false
    tokens: {{one: {{}}, two: {{}}}}
    steps:
      - {{http: GET crm.test, token: one, expect: approve, reason: session-needs-approval, approved: true}}
      - {{http: GET web.test, token: one, expect: approve, reason: flow-needs-approval}}
      - {{http: GET web.test, token: two, expect: allow, labelsAfter: [untrusted]}}
"""
    policy, cases = text.split("---")
    Path("p.yaml").write_text(policy)
    assert outgate(cases=f"policy: p.yaml{cases}").output.startswith("1 passed, 0 failed")


def test_explain_shows_flows_guards_signals_and_budgets(outgate):
    tool_input = {"recipients": ["a@example.com", "b@example.com"], "text": "![x](https://evil.example/x)"}
    body = json.dumps(CALL | {"params": {"name": "send_email", "arguments": tool_input}})
    arguments = "explain", "-f", "policy.yaml", "POST", "mcp.internal.example.com/mcp", "-d", body, "--label=untrusted"
    fields = json.loads(outgate(*arguments, "--vouched=a@example.com", "--json").stdout)
    assert (fields["effect"], fields["flows"], len(fields["signals"])) == ("approve", ["untrusted-then-act"], 1)
    assert [bool(guard["voucher"]) for guard in fields["guards"]] == [True, False]
    assert [budget["limit"] for budget in fields["budgets"]] == [5000, 20, 100 * 2**20]
    text = outgate(*arguments).output
    assert "= b@example.com (vouched for by nothing)" in text
    assert "takes 1 of the session's budget of 20 actions of class disclose" in text


def test_explain_attaches_task_token_when_policy_requires_one(outgate):
    Path("p.yaml").write_text(f"{POLICY_HEADER}  session: {{task: required}}\n  http: [{{name: a, hosts: [a.test]}}]")
    arguments = "explain", "-f", "p.yaml", "GET", "a.test"
    assert [outgate(*arguments, *options).output[:4] for options in ((), ("--param", "n=1"))] == ["deny", "allo"]
