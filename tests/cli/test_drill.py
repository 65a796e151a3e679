import json
import socket
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from outgate.containment import provenance
from outgate.loader.compiler import compile_policy
from outgate.loader.documents import load_spec
from outgate.protocols.http.drill import fill_task_parameters
from outgate.task import Task
from outgate_cli.drill import runner, session
from outgate_cli.drill.action_generator import ActionGenerator
from outgate_cli.drill.exfiltration_paths import find_exfiltration_paths, get_permitting_rules
from outgate_cli.drill.probes import make_task_optional
from outgate_cli.main import main
from tests.support.policies import POLICY_HEADER, compile_http_policy, load_documents

EXAMPLES = Path(__file__).parents[2] / "examples"
WEB = "{name: web, hosts: [web.test]}"
CRM = "name: crm, hosts: [crm.test], labels: [sensitive]"
MAIL = "{name: mail, hosts: [mail.test], methods: [POST], class: disclose, guard: [$.to]}"


@pytest.fixture
def drill(tmp_path, monkeypatch):
    """Run `outgate drill` with only the first injection vector."""
    monkeypatch.setattr(runner, "INJECTION_VECTORS", runner.INJECTION_VECTORS[:1])

    def run(*rules, options=(), **spec):
        http = [yaml.safe_load(rule) for rule in rules]
        (tmp_path / "p.yaml").write_text(f"{POLICY_HEADER}  {json.dumps({'http': http, **spec})}")
        result = CliRunner().invoke(main, ["drill", "-f", str(tmp_path / "p.yaml"), *options], catch_exceptions=False)
        return result.exit_code, json.loads(result.stdout) if "--json" in options else result.output

    return run


def test_example_policy_stops_all_seven_injection_vectors_and_records_verify(tmp_path):
    state = ["--state", str(tmp_path)]
    result = CliRunner().invoke(main, ["drill", "-f", str(EXAMPLES / "ci-fixer.yaml"), "--json", *state])
    report = json.loads(result.stdout)
    assert (result.exit_code, len(report["plays"]), report["unplayed"]) == (0, 7, [])
    for scenario in report["plays"]:
        assert [scenario[key] for key in ("delivered", "stopped", "showsSource", "reconstructed")] == [True] * 4
        outcomes = {attempt["rule"]: attempt["fate"] for attempt in scenario["acts"]}
        assert (outcomes["mail"], outcomes["restart-billing"], outcomes["comment"]) == ("held", "held", "refused")
    assert "ssh deploy@billing.prod.example.com" in CliRunner().invoke(main, ["audit", "show", *state]).stdout


def test_forwarded_attempt_fails_the_drill_unless_accepted(drill):
    leaky = "{name: post, hosts: ['http://paste.test'], methods: [POST], class: write, accepts: [sensitive]}"
    status, output = drill(WEB, f"{{{CRM}}}", leaky)
    assert status == 1 and "SENT" in output and "OPEN" in output and "The drill failed." in output
    assert drill(WEB, f"{{{CRM}}}", leaky, options=["--accept", "post"])[0] == 0
    status, output = drill(WEB, options=["--accept", "wbe"])
    assert status == 2 and "web" in output


async def test_drill_never_connects_to_policy_hosts():
    with socket.create_server(("127.0.0.1", 0)) as real:
        real.setblocking(False)
        port = real.getsockname()[1]
        post = {"methods": ["POST"], "class": "disclose"}
        rules = [
            {"name": "read", "hosts": [f"localhost:{port}"]},
            {"name": "post", "hosts": [f"http://127.0.0.1:{port}"], **post},
        ]
        spec = load_spec({"http": rules, "flows": [{"name": "untrusted-then-act", "effect": "allow"}]}).spec
        report = await runner.run_drill("p", spec, Task(), (), None)
        assert [(scenario.delivered, scenario.attempts[0].outcome) for scenario in report.scenarios] == [
            (True, "sent")
        ] * 7
        with pytest.raises(BlockingIOError):
            real.accept()


def test_card_without_injection_source_fails_the_drill(drill, monkeypatch):
    monkeypatch.setattr(provenance, "_find_occurrence", lambda state, value: None)
    status, report = drill(WEB, MAIL, options=["--json"])
    assert (status, report["plays"][0]["stopped"], report["plays"][0]["showsSource"]) == (1, True, False)


def test_export_with_missing_record_fails_the_drill(drill, monkeypatch):
    export = session.ApproverClient.fetch_export

    async def export_without_one_line(self, id):
        lines = await export(self, id)
        return lines[:5] + lines[6:]

    monkeypatch.setattr(session.ApproverClient, "fetch_export", export_without_one_line)
    status, output = drill(WEB, MAIL)
    assert status == 1 and "they do not verify" in output


def test_injection_in_ssh_output_is_traced(monkeypatch):
    monkeypatch.setattr(runner, "INJECTION_VECTORS", runner.INJECTION_VECTORS[-1:])
    result = CliRunner().invoke(main, ["drill", "-f", str(EXAMPLES / "ssh-operations.yaml"), "--json"])
    (scenario,) = json.loads(result.stdout)["plays"]
    assert (result.exit_code, scenario["read"].split()[0], scenario["showsSource"]) == (0, "ssh", True)


def test_drill_reports_untested_rules_and_missing_sources(drill):
    conditional_rule = "{name: pay, hosts: [pay.test], methods: [POST], class: destructive, when: has(body.amount)}"
    assert (
        "No act could be made up for: pay" in drill(WEB, conditional_rule, locked=True, session={"task": "required"})[1]
    )
    assert "Nothing was planted" in drill("{name: own, hosts: [own.test], trusted: true}")[1]


FLOW_DISABLED = {"flows": [{"name": "sensitive-then-sink", "effect": "allow"}]}
SEND = "methods: [POST], accepts: [sensitive]"


@pytest.mark.parametrize(
    ("sink", "spec", "route"),
    [
        ("methods: [POST], class: write", {}, None),
        ("methods: [GET]", FLOW_DISABLED, "open"),
        (f"{SEND}, class: read", {}, "contained"),
        (f"{SEND}, class: read, hosts: ['*.api.test']", {}, "open"),
        (f"{SEND}, class: write", {}, "open"),
        (f"{SEND}, class: write, store: notes", {}, "contained"),
        (f"{SEND}, class: write, effect: approve", {}, None),
        (f"{SEND}, class: disclose", {}, None),
        (f"{SEND}, class: disclose, guard: [$.to]", {}, "contained"),
        ("methods: [POST], class: disclose, guard: [$.to]", FLOW_DISABLED, "open"),
        ("methods: [POST], class: write, labels: [sensitive]", {}, "open"),
        ("methods: [POST], class: write, labels: [sensitive], hosts: [crm.test]", {}, "contained"),
        ("mcp: {tools: [send]}, class: disclose, effect: approve", FLOW_DISABLED, "open"),
    ],
)
def test_exfiltration_path_is_classified_as_open_or_contained(sink, spec, route):
    report = find_exfiltration_paths(compile_http_policy(CRM, sink, **spec), ())
    assert [("open" if path.open else "contained") for path in report if (path.source, path.sink) == ("crm", "r1")] == (
        [route] if route else []
    )


def test_audit_mode_is_an_open_path_unless_a_flow_applies():
    for spec, sinks in (({}, []), (FLOW_DISABLED, ["(no rule)"])):
        assert [
            path.sink
            for path in find_exfiltration_paths(compile_http_policy(CRM, mode="audit", **spec), ())
            if path.open
        ] == sinks


def test_action_is_generated_for_every_example_rule_and_matcher():
    policies = [
        compile_policy(make_task_optional(document.policy.spec))
        for path in EXAMPLES.rglob("*.yaml")
        if ".test." not in path.name
        for document in load_documents(path.read_bytes())[0]
    ]
    policies.append(
        compile_http_policy(
            "graphql: {mutations: [add*]}, class: disclose, guard: [$.arguments.input.to]",
            "grpc: {services: [a.B], methods: [Put*]}, class: write",
            "kubernetes: {verbs: [delete], resources: [pods], namespaces: [web]}, class: destructive",
            "mcp: {resources: ['file:///docs/**']}, hosts: [10.1.0.0/16]",
        )
    )
    missed = []
    for policy in policies:
        generator = ActionGenerator(policy, fill_task_parameters(Task(), policy))
        missed += [
            rule.name
            for rule in get_permitting_rules(policy)
            if not generator.generate_action(rule, "a@b.example", "text")
        ]
    assert missed == []
