"""Suggested rules allow the recorded actions, and agent text in a record cannot widen them."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.authoring import actions
from outgate.authoring.simulation import Simulation
from outgate.authoring.suggestions import RecordedUsage, suggest_rules
from outgate.authoring.yaml_writer import add_suggested_rules, format_policy_yaml
from outgate.git.push import Push
from outgate.loader.documents import load_spec
from outgate.policy.hosts import parse_destination
from outgate.protocols.http.action import HttpAction
from tests.support.policies import POLICY_HEADER, build_http_request, load_documents
from tests.support.records import simulate_entries

AUDIT = load_spec({"mode": "audit"})
EMPTY = yaml.safe_load(f"{POLICY_HEADER}  mode: audit")


class SuggestedPolicy:
    def __init__(self, *recorded_actions):
        usage = RecordedUsage()
        usage.add_entries(
            simulate_entries(AUDIT, map(to_action, recorded_actions)), unmatched_only=False, include_refusals=False
        )
        suggestions = suggest_rules(usage)
        self.omitted = usage.omitted
        self.text = format_policy_yaml(EMPTY, suggestions, [], usage.omitted)
        [document], _ = load_documents(self.text)
        assert document.yaml_document.value == add_suggested_rules(EMPTY, suggestions)
        self.policy, self.rules = document.policy, document.yaml_document.value["spec"].get("http", [])

    def is_allowed(self, action):
        return Simulation(self.policy).evaluate_action(to_action(action)).effect == "allow"


def to_action(action):
    return build_http_request(action) if isinstance(action, str) else action


def build_mcp_call(name, method="tools/call"):
    return actions.build_request(
        "POST", "api.test/mcp", body=actions.encode_mcp_body([(method, {"name": name, "uri": name})])
    )


def build_push(ref, repo="acme/widget", options=(), **keywords):
    return actions.build_git_action(
        f"https://api.test/{repo}", Push((actions.build_ref_update(ref, **keywords),), options)
    )


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("/v1/issues/4711/comments", "/v1/issues/*/comments"),
        ("/2/tweets/20.json", "/2/tweets/*.json"),
        ("/jobs/123e4567-e89b-12d3-a456-426614174000/", "/jobs/*/"),
        ("/commits/9fceb02d0ae598e95dc970b74767f19372d61af8", "/commits/*"),
        ("/customers/cus_NffrFeUfNV2Hi7/browse/OPS-12", "/customers/*/browse/*"),
        ("/api/oauth2/defaced/v1beta1", "/api/oauth2/defaced/v1beta1"),
        ("/projects/acme%2fwidget/a%20b", "/projects/acme%2Fwidget/a%20b"),
        ("/a/{task.issue}", "/a/%7Btask.issue%7D"),
    ],
)
def test_only_id_segments_become_wildcards(path, pattern):
    suggested = SuggestedPolicy(f"GET {path}?page=2")
    assert (suggested.rules[0]["paths"], suggested.is_allowed(f"GET {path}")) == ([pattern], True)
    assert ("Generalised" in suggested.text) == ("*" in pattern)


def test_siblings_merge_only_for_reads_and_methods_stay_per_path():
    names = [f"page-{letter}" for letter in "abcdefghij"]
    suggested = SuggestedPolicy(
        *(f"{method} /wiki/{name}" for name in names for method in ("GET", "PUT")), "DELETE /drafts/1"
    )
    assert [suggested.is_allowed(action) for action in ("GET /wiki/new", "PUT /wiki/new", "DELETE /wiki/page-a")] == [
        *(True, False, False)
    ]
    assert [rule.get("class") for rule in suggested.rules] == [None, "destructive", "write"]


@pytest.mark.parametrize(
    "action",
    [
        *("GET /**", "GET /a/*", "GET /a/%2A", "GET /a/%252a", "GET /a/../admin", "GET /a//b", "GET /a;b"),
        *(
            build_mcp_call("*"),
            build_mcp_call("send_*"),
            build_mcp_call("file:///**", "resources/read"),
            build_mcp_call("x", "admin/reset"),
        ),
        build_push("refs/heads/{a}"),
        build_http_request("POST /acme/widget/git-receive-pack", b"junk"),
    ],
)
def test_action_without_exact_rule_is_omitted_and_listed(action):
    suggested = SuggestedPolicy(action)
    assert (suggested.rules, bool(suggested.omitted), "# Left out" in suggested.text) == ([], True, True)


def test_unparsed_post_to_mcp_endpoint_does_not_allow_other_tools():
    suggested = SuggestedPolicy(build_mcp_call("search"), build_http_request("POST /mcp", b"junk"))
    assert (suggested.is_allowed(build_mcp_call("search")), suggested.is_allowed(build_mcp_call("delete"))) == (
        True,
        False,
    )


def test_push_rules_match_recorded_refs_and_options_with_separate_deletion_rule():
    recorded_actions = [
        build_push("refs/heads/a", options=("ci.skip",)),
        build_push("refs/tags/v1", creates=True),
        build_push("refs/heads/b", deletes=True),
    ]
    suggested = SuggestedPolicy(*recorded_actions, build_push("refs/heads/a", options=("*",)))
    assert all(map(suggested.is_allowed, recorded_actions))
    others = [
        build_push("refs/heads/a", deletes=True),
        build_push("refs/tags/v2", creates=True),
        build_push("refs/heads/a", options=("x",)),
    ]
    assert not any(map(suggested.is_allowed, others))


@pytest.mark.parametrize(
    ("line", "preset"),
    [
        ("POST https://api.anthropic.com/v1/messages", "anthropic"),
        ("POST https://api.openai.com/v1/chat/completions", "openai"),
        ("GET https://api.github.com/repos/acme/widget/issues/1", "github-read"),
        ("GET /left-pad/-/left-pad-1.3.0.tgz", "npm"),
        ("GET /mirror/simple/requests/", "python"),
        ("GET /api/v1/crates/serde/1.0.0/download", "cargo"),
        ("GET /example.com/acme/@v/list", "go"),
        ("GET http://api.test/debian/dists/stable/InRelease", "apt"),
        ("GET /hello", None),
    ],
)
def test_known_service_gets_its_preset(line, preset):
    assert [rule.get("preset") for rule in SuggestedPolicy(line).rules] == [preset]


def test_tcp_rule_is_complete_and_ssh_rule_without_host_keys_is_commented_out():
    database = actions.build_connection("db.test:5432")
    suggested = SuggestedPolicy(
        database, actions.build_command("u@host.test", "ls '*'"), actions.build_command("u@host.test", "a | b")
    )
    assert (suggested.is_allowed(database), suggested.policy.spec.ssh) == (True, ())
    assert "#   commands: [ls '*']" in suggested.text
    assert list(suggested.omitted) == ["ssh u@host.test a | b"]


FRAGMENTS = st.sampled_from(
    [*"/*{}[]:#'\"\\ &!|>,-a1é\x85\u2028\U0001f600", "**", "%2F", "%0A", "..", "\n", "null", "\n- "]
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(FRAGMENTS, max_size=6).map("".join))
def test_recorded_text_cannot_corrupt_yaml_or_allow_other_actions(text):
    read = HttpAction(parse_destination("https", "api.test"), "GET", "/x" + text.encode().decode("latin-1"), {})
    suggested = SuggestedPolicy(read, build_mcp_call(text), actions.build_command("u@host.test", f"echo '{text}'"))
    assert all(line.isascii() and line.isprintable() for line in suggested.text.split("\n"))
    assert suggested.is_allowed(read) or read.format_summary() in suggested.omitted
    assert not any(map(suggested.is_allowed, ["GET /admin", "GET /xyz", "GET /x/y/z", build_mcp_call("delete")]))
