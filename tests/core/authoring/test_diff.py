"""`compare_policies` on chosen edits."""

import pytest
import yaml

from outgate.authoring.diff.changes import compare_policies
from outgate.loader.compiler import compile_policy
from outgate.model.http import HttpRule
from outgate.model.spec import Spec
from tests.support.policies import compile_http_policy

SECRETS = {
    "vault": {"role": "bot"},
    "credentials": [{"name": "token", "vault": {"mount": "kv", "path": "a", "key": "k"}, "inject": {"bearer": {}}}],
}
POST = "methods: [POST], class: write"


def list_changes(old, new):
    policies = (compile_http_policy(*side, **SECRETS) if isinstance(side, list) else side for side in (old, new))
    return [(change.kind, change.example and change.example.action) for change in compare_policies(*policies)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["paths: [/a, /b]"], ["name: b, paths: [/b]", "name: a, paths: [/a]"]),
        ([""], ["methods: [head, get], paths: ['/**'], hosts: ['API.test:443'], class: read"]),
        (["paths: ['/a/**']"], ["paths: ['/a/**']", "paths: [/a/b/*.json], trusted: true"]),
        (["effect: deny, paths: [/a]", ""], ["", "effect: deny, paths: [/a]"]),
        (["mcp: {tools: ['get_*']}, class: read"], ["mcp: {tools: ['get_*', get_x]}, class: read"]),
    ],
)
def test_rewritten_policy_has_no_changes(old, new):
    assert list_changes(old, new) == []


@pytest.mark.parametrize(
    ("old", "new", "example"),
    [
        ([""], ["", "hosts: ['*.other.test']"], "GET https://any.other.test/example"),
        (["paths: [/a/*]"], ["paths: ['/a/**']"], "GET https://api.test/a"),
        (["", "effect: deny, paths: [/admin/*]"], [""], "GET https://api.test/admin/example"),
        ([f"{POST}, effect: approve"], [POST], "POST https://api.test/example"),
        (["methods: [POST], class: destructive"], [POST], "POST https://api.test/example"),
        ([""], ["trusted: true"], "GET https://api.test/example"),
        (["labels: [sensitive]"], [""], "GET https://api.test/example"),
        (["limit: {requests: 5}"], ["limit: {requests: 6}"], "GET https://api.test/example"),
        (["paths: [/a], effect: approve", ""], ["", "paths: [/a], effect: approve"], "GET https://api.test/a"),
        (
            ["paths: [/mcp], mcp: {tools: [search]}, class: write"],
            ["paths: [/mcp], mcp: {tools: [search, erase]}, class: write"],
            "POST https://api.test/mcp (the tool erase)",
        ),
    ],
)
def test_widening_has_an_example_and_its_reverse_is_a_narrowing(old, new, example):
    assert set(list_changes(old, new)) == {("widened", example)}
    reverse_changes = set(list_changes(new, old))
    assert ("narrowed", example) in reverse_changes
    assert all(kind != "widened" for kind, _ in reverse_changes)


@pytest.mark.parametrize(
    "settings",
    [
        "mode: audit",
        "defaultEffect: approve",
        "signals: {secrets: false}",
        "flows: [{name: untrusted-then-act, effect: allow}]",
        "budget: {requests: 11}",
        "budget: {}",
        "inbound: {ports: [80]}",
        "approvals: {quorum: 2}",
        "approvals: {approvers: {users: [a, b]}}",
    ],
)
def test_weakened_setting_is_a_widening(settings):
    rule = "methods: [POST], class: disclose"
    strict = {"budget": {"requests": 10}, "approvals": {"quorum": 2, "approvers": {"users": ["a", "b"]}}}
    old, new = compile_http_policy(rule, **strict), compile_http_policy(rule, **strict | yaml.safe_load(settings))
    assert {kind for kind, _ in list_changes(old, new)} == {"widened"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([f"{POST}, when: 'body.sum < 100'"], [f"{POST}, when: 'body.sum < 200'"]),
        (["hosts: ['*.api.test']"], ["hosts: [db.api.test]"]),
        (["", "hosts: [203.0.113.0/24], effect: deny"], [""]),
        (["credential: token"], [""]),
    ],
)
def test_change_that_cannot_be_proven_safe_is_unknown(old, new):
    assert "unknown" in {kind for kind, _ in list_changes(old, new)}


SCALE = "class: write, kubernetes: {operations: [scale]}"
FETCH = "git: {repos: [a/b], fetch: true}"
PROXY = "class: write, kubernetes: {verbs: [create], resources: [services/proxy], names: [web]}"
DELETE = "class: destructive, kubernetes: {verbs: [delete], resources: [pods]}"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([DELETE], [f"{DELETE}, effect: approve"]),
        ([PROXY], [f"{PROXY}, effect: approve"]),
        (
            [f"{SCALE}, labels: [sensitive]", "kubernetes: {resources: [deployments/scale]}"],
            [f"{SCALE}, labels: [sensitive], effect: approve", "kubernetes: {resources: [deployments/scale]}"],
        ),
        ([FETCH, "git: {repos: [a/B], fetch: true}, effect: approve"], [FETCH]),
    ],
    ids=["eviction", "proxy port", "scale read", "repository case"],
)
def test_apparent_narrowing_that_permits_a_request_is_reported(old, new):
    assert {kind for kind, _ in list_changes(old, new)} - {"narrowed"}


def test_rule_that_makes_an_audited_post_a_read_is_a_widening():
    settings = {"mode": "audit", "flows": [{"name": "writes", "after": ["untrusted"], "to": {"classes": ["write"]}}]}
    old, new = (
        compile_http_policy("hosts: [b.test]", *rules, **settings) for rules in ([], [f"{FETCH}, class: write"])
    )
    assert "widened" in {kind for kind, _ in list_changes(old, new)}


def test_shared_budget_is_compared_with_the_one_of_its_scope_and_period():
    def list_kinds(**changes):
        budget = {"for": "policy", "per": "1h", "requests": 5}
        return [
            kind
            for kind, _ in list_changes(*(compile_http_policy("", budgets=[budget | edit]) for edit in ({}, changes)))
        ]

    assert (list_kinds(requests=6), list_kinds(requests=4), list_kinds(per="2h")) == (
        ["widened"],
        ["narrowed"],
        ["unknown"],
    )


def test_added_credential_is_a_widening():
    assert list_changes([""], ["credential: token"]) == [("widened", "GET https://api.test/example")]


def test_field_that_diff_has_no_rule_for_is_unknown():
    class ExtendedRule(HttpRule, frozen=True, kw_only=True):
        novelty: int = 0

    class ExtendedSpec(Spec, frozen=True):
        novelty: int = 0

    def compile_extended(rule_value, spec_value):
        rule = ExtendedRule(name="r", hosts=("api.test",), novelty=rule_value)
        return compile_policy(ExtendedSpec(http=(rule,), novelty=spec_value))

    for old, new in [((0, 0), (1, 0)), ((1, 0), (0, 0)), ((1, 0), (2, 0)), ((0, 0), (0, 1)), ((0, 1), (0, 0))]:
        (change,) = compare_policies(compile_extended(*old), compile_extended(*new))
        assert (change.kind, change.summary.partition(":")[0]) == ("unknown", "novelty")
