import pytest

from outgate.protocols.http.kubernetes_suggestions import KubernetesUsage
from tests.support.policies import build_http_request, compile_http_policy, decide_request

WEB = "/apis/apps/v1/namespaces/shop/deployments/web"
POD = "/api/v1/namespaces/shop/pods/web"
MERGE, JSON_PATCH, APPLY = (
    {"content-type": f"application/{name}"} for name in ("merge-patch+json", "json-patch+json", "apply-patch+yaml")
)
RESTARTED_AT = {"kubectl.kubernetes.io/restartedAt": "2026-01-02T03:04:05Z"}
RESTART = {"spec": {"template": {"metadata": {"annotations": RESTARTED_AT}}}}
ANNOTATIONS = "/spec/template/metadata/annotations"
OPERATIONS = "kubernetes: {operations: [restart, scale, evict], namespaces: [shop], replicas: {min: 1, max: 5}}"


@pytest.mark.parametrize(
    ("line", "body", "headers", "expected_effect"),
    [
        (f"PATCH {WEB}", RESTART, MERGE, "allow"),
        (f"PATCH {WEB}", [{"op": "replace", "path": "/spec/replicas", "value": 2}], JSON_PATCH, "allow"),
        (f"PATCH {WEB}/scale", {"spec": {"replicas": 5}}, APPLY, "allow"),
        (f"POST {POD}/eviction", {"kind": "Eviction"}, {}, "allow"),
        (f"DELETE {POD}", b"", {}, "deny"),
        (f"PUT {WEB}/scale", {"spec": {}}, {}, "deny"),
        (f"PATCH {WEB}", {"spec": {"replicas": 6}}, MERGE, "deny"),
        (f"PATCH {WEB}", {"spec": {"replicas": True}}, MERGE, "deny"),
        (f"PATCH {WEB}", {"spec": {"replicas": 2}}, APPLY, "deny"),
        (f"PATCH {WEB}", {"spec": {"replicas": 2, "$patch": "replace"}}, MERGE, "deny"),
        (f"PATCH {WEB}", RESTART | {"metadata": {"labels": {"a": "b"}}}, MERGE, "deny"),
        (f"PATCH {WEB}", [{"op": "add", "path": ANNOTATIONS, "value": RESTARTED_AT}], JSON_PATCH, "deny"),
        (f"PATCH {WEB.replace('shop', 'bank')}", RESTART, MERGE, "deny"),
    ],
)
def test_operations_permit_only_their_own_change(line, body, headers, expected_effect):
    policy = compile_http_policy(f"{OPERATIONS}, class: write")
    assert decide_request(policy, line, body, headers).effect == expected_effect


@pytest.mark.parametrize(
    ("line", "body", "expected_effect"),
    [
        (f"PATCH {WEB}?dryRun=All", {}, "allow"),
        (f"DELETE {WEB}", {"dryRun": ["All"]}, "allow"),
        (f"DELETE {WEB}?dryRun=All", {}, "approve"),
        (f"PATCH {WEB}?a=b;dryRun=All", {}, "approve"),
        (f"POST {POD}/exec?dryRun=All", b"", "approve"),
        ("PATCH /api/v1/namespaces/shop/secrets/db?dryRun=All", {}, "approve"),
        ("PATCH /apis/example.test/v1/things/a?dryRun=All", {}, "approve"),
    ],
)
def test_only_a_harmless_dry_run_needs_no_approval(line, body, expected_effect):
    policy = compile_http_policy("kubernetes: {verbs: ['*'], resources: ['*/*']}, class: write, effect: approve")
    assert decide_request(policy, line, body).effect == expected_effect


@pytest.mark.parametrize(("alias", "plural"), [("secret", "secrets"), ("cm", "configmaps"), ("ingress", "ingresses")])
def test_singular_or_short_name_gets_a_warning_and_still_denies(alias, plural):
    policy = compile_http_policy("kubernetes: {}", f"kubernetes: {{resources: [{alias}]}}, effect: deny")
    assert f'did you mean "{plural}"' in policy.warnings[0].message
    assert decide_request(policy, f"GET /api/v1/namespaces/shop/{plural}").reason == "rule-denies"


def test_suggested_rules_name_operations_and_hold_other_writes():
    requests = [(f"GET {WEB}",), (f"PATCH {WEB}", RESTART, MERGE), (f"DELETE {POD}",)]
    usage = KubernetesUsage()
    assert all(usage.add_request(build_http_request(*request)) for request in requests)
    policy = compile_http_policy(*usage.generate_rules())
    assert [decide_request(policy, *request).effect for request in requests] == ["allow", "allow", "approve"]
    assert decide_request(policy, f"PATCH {WEB}", {"spec": {"paused": True}}, MERGE).effect == "deny"
