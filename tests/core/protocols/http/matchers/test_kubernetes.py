import pytest

from tests.support.policies import compile_http_policy, decide_request, get_policy_error

EVERYTHING = "kubernetes: {verbs: ['*'], resources: ['*/*']}, class: write, upgrade: true"
PROD = "/api/v1/namespaces/prod"


@pytest.mark.parametrize(
    ("line", "summary"),
    [
        (f"GET {PROD}/pods", "list pods in prod"),
        (f"GET {PROD}/pods/web/log?follow=true", "get pods/log web in prod"),
        (f"GET {PROD}/pods?watch=1", "watch pods in prod"),
        (f"GET {PROD}/pods?watch=", "watch pods in prod"),
        (f"GET {PROD}/pods?watch=False&fieldSelector=metadata.name%3Dweb", "list pods web in prod"),
        ("GET /api/v1/watch/namespaces/prod/pods/web", "watch pods web in prod"),
        (f"GET {PROD}/pods/web/exec?command=a&command=b", "create pods/exec web in prod"),
        (f"DELETE {PROD}/pods/", "deletecollection pods in prod"),
        (f"PUT {PROD}/finalize", "update namespaces/finalize prod in prod"),
        (f"GET {PROD}", "get namespaces prod in prod"),
        ("PATCH /apis/apps/v1/namespaces/prod/deployments/web/scale", "patch deployments/scale web in prod"),
        ("GET /api/v1/nodes/n1/proxy/pods", "create nodes/proxy n1"),
        ("GET /apis/apps/v1", "API discovery"),
        ("GET /openapi/v3/apis/apps/v1?hash=1", "API discovery"),
    ],
)
def test_request_is_parsed_like_api_server(line, summary):
    assert [part.summary for part in decide_request(compile_http_policy(EVERYTHING), line).parts] == [summary]


@pytest.mark.parametrize(
    ("line", "effect"),
    [
        (f"GET {PROD}/pods/web", "allow"),
        (f"GET {PROD}/pods/web/log", "allow"),
        ("GET /version", "allow"),
        (f"GET {PROD}/pods/web/exec", "deny"),
        (f"GET {PROD}/pods/web/proxy/x", "deny"),
        (f"DELETE {PROD}/pods/web", "deny"),
        (f"GET {PROD}/secrets", "deny"),
        (f"GET {PROD}/pods/../secrets", "deny"),
        ("GET /api/v1/pods", "deny"),
        ("GET /api/v1/namespaces/dev/pods", "deny"),
        ("GET /apis/other.test/v1/namespaces/prod/pods", "deny"),
        ("GET /logs/", "deny"),
    ],
)
def test_rule_allows_only_listed_resources(line, effect):
    policy = compile_http_policy("kubernetes: {apiGroups: [''], resources: [pods, pods/log], namespaces: [prod]}")
    assert decide_request(policy, line).effect == effect


@pytest.mark.parametrize("effect", ["deny", "approve, class: write"])
@pytest.mark.parametrize(
    ("matcher", "refused", "allowed"),
    [
        (
            "verbs: [get], resources: [secrets], namespaces: [prod], names: [db]",
            [
                *(
                    f"GET {PROD}/{end}"
                    for end in ("secrets/db", "secrets/db/", "%73ecrets/db", "secrets", "secrets?watch=1")
                ),
                f"GET {PROD}/secrets?fieldSelector=&fieldSelector=metadata.name%3Dother",
                f"HEAD {PROD}/secrets/db",
                "GET /api/v1/secrets",
                "GET /api/v1/watch/secrets",
                "GET //api/v1/namespaces/prod/secrets/db",
            ],
            f"GET {PROD}/secrets/other",
        ),
        ("verbs: [delete], resources: [pods], names: [web]", [f"DELETE {PROD}/pods"], f"DELETE {PROD}/pods/other"),
        (
            "verbs: [update], resources: [pods]",
            [f"PATCH {PROD}/pods/web", f"PUT {PROD}/pods/web/status"],
            f"GET {PROD}/pods",
        ),
        (
            "verbs: [create], resources: [pods], names: [web]",
            [f"POST {PROD}/pods", f"PATCH {PROD}/pods/web"],
            f"PUT {PROD}/pods/a",
        ),
        ("verbs: [create], resources: [pods/exec]", [f"GET {PROD}/pods/web/exec"], f"GET {PROD}/pods/web/log"),
        (
            "verbs: [delete], resources: [pods], namespaces: [prod]",
            [f"POST {PROD}/pods/web/eviction", f"DELETE {PROD}/pods", f"DELETE {PROD}"],
            "DELETE /api/v1/namespaces/dev",
        ),
        *(
            (
                f"verbs: [{verb}], resources: [{resource}, {resource}/proxy], names: [vault]",
                [
                    f"GET {PROD}/{resource}/{name}/proxy/v1"
                    for name in ("vault:8200", "https:vault:8200", "https:vault:")
                ],
                f"GET {PROD}/{resource}/web:8200/proxy/v1",
            )
            for verb, resource in (("create", "services"), ("get, create", "pods"), ("create", "nodes"))
        ),
        (
            "verbs: [create], resources: [pods/exec], namespaces: [prod]",
            [
                *(f"POST /api/v1/nodes/n1:10250/proxy/{endpoint}/prod/web/app" for endpoint in ("exec", "run")),
                f"PATCH {PROD}/pods/web/ephemeralcontainers",
            ],
            "GET /api/v1/nodes/n1/proxy/metrics",
        ),
        (
            "resources: [pods/log]",
            ["GET /api/v1/nodes/n1/proxy/containerLogs/prod/web/app", "GET /api/v1/nodes/n1/proxy/logs/pods"],
            f"GET {PROD}/pods/web",
        ),
        ("verbs: [create], resources: [services]", [f"PUT {PROD}/services/new"], f"GET {PROD}/services/new"),
        ("verbs: [create], resources: [pods/binding]", [f"POST {PROD}/bindings"], f"POST {PROD}/pods"),
        ("verbs: [get], resources: [secrets]", [f"PATCH {PROD}/secrets/db"], f"POST {PROD}/secrets"),
    ],
)
def test_equivalents_of_restricted_request_are_not_allowed(effect, matcher, refused, allowed):
    policy = compile_http_policy(f"effect: {effect}, kubernetes: {{{matcher}}}", EVERYTHING)
    headers = {"content-type": "application/apply-patch+yaml"}
    assert [line for line in refused if decide_request(policy, line, headers=headers).effect == "allow"] == []
    assert decide_request(policy, allowed).effect == "allow"


def test_websocket_exec_is_write_and_cannot_bypass_approval():
    line = f"GET {PROD}/pods/web/exec"
    assert decide_request(compile_http_policy(EVERYTHING), line, upgrade=True).class_ == "write"
    policy = compile_http_policy(
        "effect: approve, class: write, kubernetes: {verbs: [create], resources: [pods/exec]}", EVERYTHING
    )
    assert decide_request(policy, line, upgrade=True).effect != "allow"


def test_approve_rule_holds_eviction_and_proxy_with_port():
    policy = compile_http_policy(
        "effect: approve, class: write, kubernetes: {verbs: [delete], resources: [pods]}",
        "effect: approve, class: write, kubernetes: {verbs: [create], resources: [services/proxy], names: [vault]}",
        EVERYTHING,
    )
    for line in (f"POST {PROD}/pods/web/eviction", f"GET {PROD}/services/https:vault:8200/proxy"):
        assert decide_request(policy, line).effect == "approve"


def test_impersonation_is_refused():
    assert (
        decide_request(
            compile_http_policy(EVERYTHING), f"GET {PROD}/pods", headers={"impersonate-user": "admin"}
        ).effect
        == "deny"
    )


def test_invalid_rule_is_policy_error():
    assert "permits delete, so it must state its class" in get_policy_error("kubernetes: {verbs: [get, delete]}")
    assert "exec counts as create" in get_policy_error("kubernetes: {resources: [pods/exec]}")
    assert "plural in lower case" in get_policy_error("kubernetes: {resources: [Pod]}")
