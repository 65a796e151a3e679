"""Containment fields on a preset's entry, and presets that are scoped to the task."""

import json

import pytest

from tests.support.policies import compile_http_policy, decide_request
from tests.support.session import SimulatedSession

ALLOWED, HELD = "rule-allows", "unvouched"


def create_session(preset, parameters, **fields):
    rule = {"name": "forge", "hosts": ["forge.test"], "preset": preset, "with": parameters, **fields}
    session = SimulatedSession({"http": [rule]}, {"summary": "Fix #42 in 3 files on main"})
    session.add_labels("untrusted")
    return session


def test_github_scope_covers_the_issue_of_the_task_and_the_pull_request_that_it_opened():
    session = create_session("github-pull-requests", {"repos": ["acme/widget"], "scope": "task"})
    root = "forge.test/repos/acme/widget"

    def post_comments():
        return [session.run_request("POST", f"{root}/issues/{n}/comments", {"body": "Done"}) for n in (42, 57, 3)]

    assert post_comments() == [ALLOWED, HELD, HELD]
    request = {"title": "Fix 57 tests", "head": "acme:agent/fix", "base": "main"}
    assert session.run_request("POST", f"{root}/pulls", request, response=b'{"number": 57}') == ALLOWED
    assert post_comments() == [ALLOWED, ALLOWED, HELD]
    assert [session.run_request("PATCH", f"{root}/pulls/{n}", {"body": "x"}) for n in (57, 58)] == [ALLOWED, HELD]
    for fields in ({"head": "stranger:fix"}, {"issue": 3}):
        assert session.run_request("POST", f"{root}/pulls", request | fields) == "no-rule"


def test_gitlab_scope_keeps_issues_and_merge_requests_apart():
    session = create_session("gitlab-merge-requests", {"projects": ["acme/widget"], "scope": "task"})
    root = "forge.test/api/v4/projects/acme%2Fwidget"
    assert session.run_request("POST", f"{root}/merge_requests", {"title": "Fix"}, response=b'{"iid": 5}') == ALLOWED
    paths = ("issues/42", "merge_requests/5", "issues/5", "merge_requests/42")
    reasons = [session.run_request("POST", f"{root}/{path}/notes", {"body": "Done"}) for path in paths]
    assert reasons == [ALLOWED, ALLOWED, HELD, HELD]


@pytest.mark.parametrize(("base", "expected"), [("main", ALLOWED), ("release", HELD)])
def test_guard_applies_to_the_writes_of_a_preset_and_redact_to_its_reads(base, expected):
    session = create_session("github-pull-requests", {"repos": ["a/b"]}, guard=["$.base"], redact=["$..email"])
    assert session.run_request("POST", "forge.test/repos/a/b/pulls", {"base": base}) == expected
    decision = session.decide_request("GET", "forge.test/repos/a/b/issues/1")
    assert decision.effect == "allow" and session.policy.containment.by_rule[decision.rule].redact


def test_when_narrows_the_condition_of_a_preset():
    policy = compile_http_policy("preset: anthropic, with: {models: [m]}, when: 'body.max_tokens < 9 || false'")
    bodies = [{"model": "m", "max_tokens": 8}, {"model": "m", "max_tokens": 9}, {"model": "other", "max_tokens": 8}]
    effects = [decide_request(policy, "POST /v1/messages", body).effect for body in bodies]
    assert effects == ["allow", "deny", "deny"]


def test_pull_request_that_rest_opened_takes_a_graphql_comment():
    session = create_session("github-pull-requests/v2", {"repos": ["acme/widget"], "scope": "task"})
    request, response = {"title": "Fix", "head": "agent/fix"}, b'{"number": 57, "node_id": "PR_own"}'
    assert session.run_request("POST", "forge.test/repos/acme/widget/pulls", request, response=response) == ALLOWED
    mutation = 'mutation { addComment(input: {subjectId: "%s", body: "Done"}) { commentEdge { node { url } } } }'
    reasons = [session.run_request("POST", "forge.test/graphql", {"query": mutation % id}) for id in ("PR_own", "PR_2")]
    assert reasons == [ALLOWED, HELD]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"url": "https://forge.test/acme/widget/issues/42"}, ALLOWED),
        ({"url": "https://forge.test/acme/widget/pull/42"}, ALLOWED),
        ({"url": "https://forge.test/acme/widget/issues/3"}, HELD),
        ({"url": "https://forge.test/acme/widget/issues/420", "title": "42"}, HELD),
        ({}, HELD),
    ],
)
def test_graphql_comment_passes_only_on_the_issue_of_the_task(fields, expected):
    session = create_session("github-pull-requests/v2", {"repos": ["acme/widget"], "scope": "task"})
    query = '{ repository(owner: "acme", name: "widget") { issue: issueOrPullRequest(number: 7) { id url title } } }'
    response = json.dumps({"data": {"repository": {"issue": {"id": "I_kwDOread", **fields}}}}).encode()
    assert session.run_request("POST", "forge.test/graphql", {"query": query}, response=response) == ALLOWED
    mutation = 'mutation { addComment(input: {subjectId: "I_kwDOread", body: "a"}) { commentEdge { node { url } } } }'
    assert session.run_request("POST", "forge.test/graphql", {"query": mutation}) == expected
