"""Replay returns the decision that the original action would get, or the reason why it is uncertain."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from outgate import events
from outgate.authoring import actions
from outgate.authoring.comparison import compare_results
from outgate.authoring.reconstruction import get_recorded_effect
from outgate.authoring.replay import replay_entries
from outgate.event_builders import extract_facts
from outgate.git.push import Push
from outgate.loader.documents import load_spec
from outgate.protocols.http.facts import awaits_body
from outgate.reasons import Reason
from outgate.records.entries import RecordEntry
from outgate.task import Task
from outgate.trace import LabelSource
from tests.support.policies import build_http_request, compile_http_policy
from tests.support.records import simulate_entries

AUDIT = load_spec({"mode": "audit"})
SECRET = "ghp_" + "A1" * 18
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx"
POST = "methods: [POST], class: write"


def build_get(path, **headers):
    return actions.build_request(
        "GET", f"api.test{path}", [(name.replace("_", "-"), text) for name, text in headers.items()]
    )


def build_post(path, **body):
    return actions.build_request("POST", f"api.test{path}", body=json.dumps(body).encode())


def build_tool_call(tool, **arguments):
    body = actions.encode_mcp_body([("tools/call", {"name": tool, "arguments": arguments})])
    return actions.build_request("POST", "api.test/mcp", body=body)


def build_push(ref, url="https://api.test/acme/widget.git", **keywords):
    return actions.build_git_action(url, Push((actions.build_ref_update(ref, **keywords),)))


def create_ssh_policy(**rule):
    login = {"name": "r", "hosts": ["host.test"], "users": ["u"], "hostKeys": [KEY], "credential": "key"}
    credential = {"name": "key", "vault": {"mount": "ssh", "signRole": "deploy"}}
    return load_spec({"ssh": [login | {"class": "write"} | rule], "vault": {"role": "a"}, "credentials": [credential]})


def replay_actions(policy, performed_actions, recording_policy=AUDIT, **keywords):
    return [
        item.now.effect if item.now else item.why
        for item in replay_entries(policy, simulate_entries(recording_policy, performed_actions, **keywords))
    ]


@pytest.mark.parametrize(
    ("rule", "action", "expected"),
    [
        ("paths: [/a]", build_get("/a?token=abc"), "allow"),
        ("paths: [/a]", build_get("/a", x_http_method_override="DELETE"), "deny"),
        ("paths: [/a]", actions.build_request("GET", "wss://api.test/a"), "deny"),
        ("paths: [/*]", build_get(f"/{SECRET}"), "part of the target was redacted"),
        ("trusted: true", build_get(f"/{SECRET}"), "allow"),
        ("when: query.n == '1'", build_get("/?n=2"), "deny"),
        ("when: query.token == 'abc'", build_get("/?token=abc"), "a value in the query was redacted"),
        ("when: headers.team == 'a'", build_get("/", team="a"), "the headers were not kept"),
        ("trusted: true", build_get("/", outgate_task="x"), "the task's token was not kept"),
        (POST, build_post("/", n=1), "allow"),
        (f"{POST}, when: body.n == 1", build_post("/", n=1), 'the body was not kept, and rule "r0"'),
        (f"{POST}, schema: {{type: object}}", build_post("/", n=1), "the body was not kept"),
        ("graphql: {queries: [a]}", build_post("/graphql", query="{a}"), "the body was not kept"),
        (f"{POST}, guard: [$.to]", build_post("/", to="a"), 'the values that rule "r0" guards'),
        ("methods: [POST], class: disclose", build_post("/", n=1), "signals search the headers and body"),
        ("methods: [POST], class: disclose, effect: approve", build_post("/", n=1), "approve"),
        ("mcp: {tools: [a]}, class: write", build_tool_call("a", n=1), "allow"),
        ("mcp: {tools: [a]}, class: write, when: mcp.arguments.n == 1", build_tool_call("b", n=1), "deny"),
        (
            "mcp: {tools: [a]}, class: write, when: mcp.arguments.n == 1",
            build_tool_call("a", n=1),
            "the call's arguments",
        ),
        ("git: {repos: [acme/*], push: [refs/heads/a]}, class: write", build_push("refs/heads/a"), "allow"),
        (
            "git: {repos: [acme/*], push: [refs/heads/a]}, class: write",
            build_push("refs/heads/a", deletes=True),
            "deny",
        ),
        (
            "git: {repos: [acme/*], push: [refs/heads/*]}, class: write",
            build_push(f"refs/heads/{SECRET}"),
            "a ref, push",
        ),
        ("hosts: ['*.test']", build_get("/"), "the name's address was not kept"),
    ],
)
def test_action_is_evaluated_unless_rule_reads_unrecorded_data(rule, action, expected):
    [result] = replay_actions(compile_http_policy(rule), [action])
    assert result.startswith(expected)


def test_ssh_actions_replay_by_command_ref_and_path_without_confusing_kinds():
    performed_actions = [
        actions.build_command("u@host.test", "ls -l"),
        actions.build_command("u@host.test", "(sftp open) /a"),
        actions.build_file_access("u@host.test", "read", "/a"),
        actions.build_file_access("u@host.test", "write", "/a"),
        actions.build_forward("u@host.test", "db:5432"),
        build_push("refs/heads/a", "u@host.test:acme/widget"),
        build_push("refs/heads/b", "u@host.test:acme/widget"),
        actions.build_command("u@host.test", "ls -l", stdin=True),
        actions.build_command("u@host.test", "ls --password=hunter2"),
    ]
    git = {"repos": ["acme/widget"], "push": ["refs/heads/a"]}
    *effects, with_stdin, redacted = replay_actions(
        create_ssh_policy(commands=["ls [-l] *"], sftp={"read": ["/a"]}, forward=["db:5432"], git=git),
        performed_actions,
    )
    assert effects == ["allow", "deny", "allow", "deny", "allow", "allow", "deny"]
    assert ("could be sent input" in with_stdin, "was redacted" in redacted) == (True, True)


def test_labels_and_budgets_use_new_rules_with_recorded_task_and_times():
    policy = compile_http_policy(
        "paths: [/crm], labels: [sensitive]",
        "paths: ['/issues/{task.n}'], accepts: [sensitive], limit: {requests: 1, per: 1m}",
        "paths: [/web]",
    )
    performed_actions = [
        build_get("/web"),
        build_get("/crm"),
        build_get("/web"),
        build_get("/issues/7"),
        build_get("/issues/7"),
        70,
        build_get("/issues/7"),
    ]
    assert replay_actions(policy, performed_actions, task=Task(params={"n": 7})) == [
        "allow",
        "allow",
        "approve",
        "allow",
        "deny",
        "allow",
    ]


def test_external_label_applies_and_own_response_label_is_recomputed():
    policy = compile_http_policy("paths: [/web]")
    own, other = (events.Labelled({"sensitive": LabelSource("the response to GET x", id)}) for id in "st")
    assert replay_actions(policy, [own, build_get("/web"), other, build_get("/web")], approving=True) == [
        "allow",
        "approve",
    ]


def test_uncertainty_propagates_only_to_dependent_actions():
    policy = compile_http_policy(
        f"{POST}, when: body.n == 1, labels: [sensitive]", "paths: [/web]", "paths: [/model], accepts: [sensitive]"
    )
    _, web, model, other = replay_actions(
        policy, [build_post("/", n=1), build_get("/web"), build_get("/model"), build_get("/other")]
    )
    assert ("earlier action" in web, model, other) == (True, "allow", "deny")


def test_unreadable_records_are_reported_and_make_labels_uncertain():
    entries = simulate_entries(AUDIT, [build_get("/web"), build_get("/web")])
    entries[1] = RecordEntry("s", 2, entries[1].time, {"event": "sealed", "records": 3})
    comparison = compare_results(
        replay_entries(compile_http_policy("paths: [/web]", "paths: [/crm], labels: [sensitive]"), entries)
    )
    assert (comparison.same, [item.why[:20] for item in comparison.doubts]) == (
        0,
        ["the records cannot b", "it depends on what a"],
    )


def test_budget_of_later_job_pod_is_uncertain():
    started = {"event": "started", "pod": "agents/nightly-1", "owner": "Job/nightly"}
    entries = [
        item
        for id in "st"
        for item in (RecordEntry(id, 0, 0, started), *simulate_entries(AUDIT, [build_get("/")], id=id))
    ]
    first, second = replay_entries(compile_http_policy("limit: {requests: 1}"), entries)
    assert (first.now.effect, second.now) == ("allow", None)


def test_identical_changes_are_grouped_and_lock_is_not_a_change():
    locked = events.Refused("GET https://api.test/a", Reason.LOCKED, "")
    entries = simulate_entries(
        compile_http_policy("paths: [/b]"), [build_get("/a"), build_get("/a"), build_get("/b"), locked]
    )
    comparison = compare_results(replay_entries(compile_http_policy("paths: [/a, /b]"), entries))
    assert (comparison.changed, comparison.same, comparison.outside, [item.count for item in comparison.changes]) == (
        2,
        1,
        1,
        [2],
    )


def test_facts_are_empty_for_plain_request_and_never_contain_secrets():
    assert extract_facts(build_get("/a", accept="*/*", authorization="Bearer x", user_agent="curl")) is None
    secret_actions = [
        build_get(
            f"/a?key={SECRET}", outgate_task=SECRET, mcp_session_id=SECRET, x_http_method=SECRET, content_type=SECRET
        ),
        build_tool_call("a", password=SECRET),
        build_tool_call(SECRET),
        actions.build_git_action(
            "https://api.test/a", Push((actions.build_ref_update(f"refs/heads/{SECRET}"),), (f"token={SECRET}",))
        ),
        actions.build_file_access("u@host.test", "read", f"/{SECRET}"),
    ]
    assert [facts for facts in map(extract_facts, secret_actions) if not facts or SECRET in str(facts)] == []


def test_audit_mode_buffers_body_only_for_refs_and_tools():
    mcp = {"accept": "application/json, text/event-stream", "content-length": "90"}
    complete_push = build_push("refs/heads/a")
    assert awaits_body(replace(complete_push, body=complete_push.body[:20], complete=False))
    assert awaits_body(build_http_request("POST /mcp", headers=mcp, complete=False))
    assert not awaits_body(replace(complete_push, complete=False))
    assert not awaits_body(replace(complete_push, body=b"junk", complete=False))
    assert not awaits_body(build_http_request("POST /upload", headers={"content-length": "90"}, complete=False))
    assert not awaits_body(build_http_request("POST /duplex", headers={"accept": mcp["accept"]}, complete=False))


RULES = [
    "paths: [/web]",
    "paths: [/web, /crm], trusted: true, limit: {requests: 2}",
    "paths: [/crm], labels: [sensitive]",
    "paths: [/crm], labels: [sensitive], when: \"headers['team'] == 'a'\"",
    "paths: [/web], when: \"!('sensitive' in labels)\"",
    "paths: [/web], effect: deny, when: \"has(query.key) && query.key == 'abc'\"",
    f"{POST}, paths: [/note]",
    f"{POST}, paths: [/note], when: body.n == 1, labels: [sensitive]",
    "methods: [POST], paths: [/note], class: disclose, guard: [$.to]",
    "methods: [POST], paths: [/note], class: destructive",
    "mcp: {tools: [a]}, class: write",
    "mcp: {tools: [a, b]}, class: disclose, when: mcp.arguments.n == 1",
    "git: {repos: [acme/*], push: [refs/heads/a]}, class: write",
]
ACTIONS = [
    *(build_get("/web"), build_get("/web?key=abc"), build_get("/crm", team="a"), build_get("/crm", team="b")),
    *(
        build_post("/note", n=1, to="ann"),
        build_post("/note", n=2, to="eve"),
        build_tool_call("a", n=1),
        build_tool_call("b", n=2),
    ),
    *(build_push("refs/heads/a"), build_push("refs/heads/b")),
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(RULES), min_size=3, max_size=7),
    st.sampled_from([{}, {"budget": {"requests": 3}}, {"budget": {"bytesOut": 150}}]),
    st.lists(st.sampled_from(ACTIONS), min_size=3, max_size=8),
    st.booleans(),
)
def test_certain_replay_result_equals_decision_on_original_action(rules, spec_fields, performed_actions, approves):
    policy, task = compile_http_policy(*rules, **spec_fields), Task(summary="Write to ann.")
    expected_effects = [
        get_recorded_effect(entry.decode_event())
        for entry in simulate_entries(policy, performed_actions, task=task, approving=approves)[1:]
    ]
    for result, effect in zip(
        replay_entries(policy, simulate_entries(AUDIT, performed_actions, task=task)), expected_effects, strict=True
    ):
        assert result.now is None or result.why or result.now.effect == effect
