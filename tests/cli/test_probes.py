"""`check` and `drill` find known attacks that a policy lets through."""

from pathlib import Path

import pytest

from outgate.containment.mcp_responses import McpResponseRouter
from outgate.task import Task
from outgate_cli.drill.exfiltration_paths import find_exfiltration_paths
from outgate_cli.drill.probes import Prober, find_holes
from tests.support.policies import compile_http_policy, load_documents

EXAMPLES = sorted(path for path in (Path(__file__).parents[2] / "examples").rglob("*.yaml") if ".test" not in path.name)
MAIL = "methods: [POST], paths: [/mail], class: disclose, guard: [$.to], accepts: [sensitive]"
PAY = "methods: [POST], class: destructive, guard: [$.amount%s]"
CUSTOMERS = "paths: [/customers/*], labels: [sensitive], vouches: [$.email], vouchesAlways: %s"
PUSH = "class: write, git: {repos: [a/b], push: [refs/heads/**], %s}"


@pytest.mark.parametrize(
    ("unsafe_rules", "safe_rules", "attack"),
    [
        ([CUSTOMERS % "true", MAIL], [CUSTOMERS % "false", MAIL], "act for a stranger"),
        ([PAY % ""], [PAY % " as amount"], "pay any number"),
        ([PUSH % "force: true"], [PUSH % "force: false"], "force-push"),
        ([PUSH % "paths: [.github/**]"], [PUSH % "paths: ['**']"], "CI workflow"),
        (["methods: [POST], paths: [/v1/messages], class: read"], ["preset: anthropic"], "fetch a URL"),
    ],
)
def test_hole_is_reported_until_it_is_closed(unsafe_rules, safe_rules, attack):
    (finding,) = find_holes(compile_http_policy(*unsafe_rules))
    assert attack in str(finding)
    assert list(find_holes(compile_http_policy(*safe_rules))) == []


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_has_no_hole(path):
    documents, _ = load_documents(path.read_bytes())
    assert [finding for document in documents for finding in find_holes(document.policy)] == []


def test_drill_plays_guard_attacks_and_lists_unheld_writes():
    save = "methods: [POST], paths: [/contacts], class: write"
    prober = Prober(
        compile_http_policy(CUSTOMERS % "false", MAIL, save, "methods: [DELETE], class: destructive"), Task()
    )
    outcomes = {probe.attack.split()[0]: probe.outcome for probe in prober.run_probes() if probe.rule == "r1"}
    assert outcomes == dict.fromkeys(("add", "act", "write", "send"), "held")
    assert [action.rule for action in prober.list_unheld_actions()] == ["r1", "r2"]


def test_policy_that_requires_a_task_is_probed_and_its_taskless_read_is_an_open_route():
    session = {"task": "required", "tasklessRules": ["r2"]}
    policy = compile_http_policy(CUSTOMERS % "false", PAY % "", "paths: [/search]", session=session)
    (finding,) = find_holes(policy)
    assert "pay any number" in str(finding)
    assert [path.sink for path in find_exfiltration_paths(policy, ()) if path.open] == ["r2"]


def test_poisoned_listing_is_played_against_a_partly_trusted_server(monkeypatch):
    def list_outcomes(*rules):
        policy = compile_http_policy(*rules, "methods: [DELETE], class: destructive")
        return [probe.outcome for probe in Prober(policy, Task()).run_probes() if "tools/list" in probe.attack]

    rules = "mcp: {tools: [now]}, class: read, trusted: true", "mcp: {tools: [search]}, class: read"
    assert (list_outcomes(*rules), list_outcomes(rules[0])) == (["held"], [])
    monkeypatch.setattr(McpResponseRouter, "__init__", lambda *_: None)
    monkeypatch.setattr(McpResponseRouter, "earlier_calls", b"", raising=False)
    monkeypatch.setattr(McpResponseRouter, "route_document", lambda _, document: document)
    assert list_outcomes(*rules) == ["sent"]
