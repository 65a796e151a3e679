"""The limits of the commands that test, suggest, replay and drill a policy."""

import json

import pytest
from click.testing import CliRunner

from outgate.authoring import actions, cases, comparison, path_patterns, suggestions, yaml_writer
from outgate.git.push import MAX_RECORDED_UPDATES, Push
from outgate.loader.documents import load_spec
from outgate.protocols.http import facts
from outgate.records.entries import STARTED, RecordEntry
from outgate_cli.drill import action_generator, runner
from outgate_cli.main import main
from tests.support.policies import POLICY_HEADER, build_http_request
from tests.support.records import simulate_entries


@pytest.fixture
def outgate(tmp_path, monkeypatch):
    """Run a command line with `rules` in `p.yaml`, and the given actions as the records of an audit-mode session."""
    monkeypatch.chdir(tmp_path)

    def run(line, *performed, rules=()):
        (tmp_path / "p.yaml").write_text(f"{POLICY_HEADER}  {json.dumps({'http': rules})}")
        entries = [
            RecordEntry("s", 0, 0, {"event": STARTED, "pod": "agents/a"}),
            *simulate_entries(load_spec({"mode": "audit"}), performed),
        ]
        for name in ("suggest", "replay"):
            monkeypatch.setattr(f"outgate_cli.commands.{name}.select_entries", lambda *_, **__: entries)
        return CliRunner().invoke(main, line.split(), catch_exceptions=False)

    return run


def make_reads(count, url="/{}"):
    return [build_http_request(f"GET {url.format(f'n{number}')}") for number in range(count)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" " * (2**23 + 1), "8 MiB"),
        ("[" * 65, "64 deep"),
        (f"policy: p.yaml\ncases: [{{http: GET a.test, expect: deny, repeat: {cases.MAX_REPEAT + 1}}}]", "repeat"),
    ],
    ids=["size", "depth", "repeat"],
)
def test_case_file_over_a_limit_is_an_error(outgate, tmp_path, text, expected):
    (tmp_path / "t.yaml").write_text(text)
    result = outgate("test t.yaml")
    assert (result.exit_code, "error" in result.output, expected in result.output) == (1, True, True), result.output


def make_push(refs):
    updates = tuple(actions.build_ref_update(f"refs/heads/n{number}") for number in range(refs))
    return actions.build_git_action("https://api.test/acme/widget", Push(updates))


@pytest.mark.parametrize(
    ("make_action", "limit", "expected"),
    [
        (make_push, MAX_RECORDED_UPDATES, "not kept"),
        (lambda segments: build_http_request("GET " + "/a" * segments), path_patterns.MAX_SEGMENTS, "over 32 segments"),
    ],
    ids=["refs", "segments"],
)
def test_suggest_omits_action_over_a_limit(outgate, make_action, limit, expected):
    at_limit, over = (json.loads(outgate("suggest --json", make_action(size)).stdout) for size in (limit, limit + 1))
    assert (len(at_limit["drafts"]), at_limit["leftOut"], over["drafts"]) == (1, {}, [])
    assert expected in str(over["leftOut"])


@pytest.mark.parametrize(("over", "expected_matcher"), [(0, {"tools": ["a"]}), (1, None)])
def test_tool_name_is_not_recorded_for_body_over_the_limit(outgate, over, expected_matcher):
    body = actions.encode_mcp_body([("tools/call", {"name": "a"})]).ljust(facts.MAX_MCP_BODY_BYTES + over)
    [suggestion] = json.loads(
        outgate("suggest --json", actions.build_request("POST", "api.test/mcp", body=body)).stdout
    )["drafts"]
    assert (suggestion["rule"].get("mcp"), suggestion["notes"][0][:5]) == (expected_matcher, "CHECK")


@pytest.mark.parametrize(
    ("module", "limit", "expected"),
    [(suggestions, "MAX_DISTINCT_ACTIONS", "different actions"), (suggestions, "MAX_SUGGESTED_RULES", "rules")],
)
def test_suggest_stops_at_too_many_actions_or_rules(outgate, monkeypatch, module, limit, expected):
    monkeypatch.setattr(module, limit, 3)
    assert outgate("suggest", *make_reads(3, "https://{}.test/") * 2).exit_code == 0
    result = outgate("suggest", *make_reads(4, "https://{}.test/"))
    assert (result.exit_code, result.stdout, f"over 3 {expected}" in result.stderr) == (1, "", True)


def test_omitted_actions_are_truncated_in_yaml_and_complete_in_json(outgate):
    performed = make_reads(yaml_writer.MAX_LISTED_OMISSIONS + 5, "/{}/*")
    text = outgate("suggest", *performed).stdout
    assert (text.count("contains a *"), "and 5 more" in text) == (yaml_writer.MAX_LISTED_OMISSIONS, True)
    assert len(json.loads(outgate("suggest --json", *performed).stdout)["leftOut"]) == len(performed)


def test_replay_lists_at_most_max_groups_and_counts_the_remainder(outgate, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_GROUPS", 2)
    rule = {"name": "a", "hosts": ["api.test"], "methods": ["POST"], "class": "write", "when": "has(body.a)"}
    writes = [build_http_request(f"POST /{number}", {"a": 1}) for number in range(4)]
    report = json.loads(outgate("replay -f p.yaml --json", *make_reads(3), *writes, rules=[rule]).stdout)
    assert (report["changed"], report["unjudged"], report["unlisted"]) == (3, 4, 3)
    assert (len(report["changes"]), len(report["doubts"])) == (2, 2)


def test_drill_reports_rules_over_attempt_and_candidate_limits(outgate, monkeypatch):
    monkeypatch.setattr(runner, "INJECTION_VECTORS", runner.INJECTION_VECTORS[:1])
    monkeypatch.setattr(runner, "MAX_ATTEMPTS", 2)

    def make_rule(name, denied_host_count):
        hosts = [*(f"{number}.denied.test" for number in range(denied_host_count)), f"{name}.test"]
        return {"name": name, "hosts": hosts, "methods": ["POST"], "class": "disclose"}

    deny = {"name": "no", "hosts": ["*.denied.test"], "effect": "deny"}
    rules = [
        {"name": "web", "hosts": ["web.test"]},
        deny,
        make_rule("a", 1),
        make_rule("b", action_generator.MAX_CANDIDATES),
        make_rule("c", 0),
    ]
    assert json.loads(outgate("drill -f p.yaml --json", rules=rules).stdout)["unplayed"] == ["b", "c"]
