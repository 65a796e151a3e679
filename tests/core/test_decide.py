from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.action import Action
from outgate.decide import decide
from outgate.loader.lint import lint_policy
from outgate.policy.addresses import check_address
from outgate.policy.hosts import parse_destination
from outgate.reasons import ActionRefusedError
from outgate.state import State
from outgate.task import Task
from tests.support.policies import build_http_request, compile_http_policy, decide_request

ANY_METHOD = "methods: ['*'], class: write"
CREDENTIAL_SPEC = {
    "vault": {"role": "agent"},
    "credentials": [
        {"name": name, "vault": {"mount": "kv", "path": "a", "key": "k"}, "inject": {"bearer": {}}, **fields}
        for name, fields in (("plain", {}), ("guarded", {"approval": "everyUse"}))
    ],
}


@pytest.mark.parametrize(
    ("rules", "line", "reason", "rule"),
    [
        ([], "GET /", "no-rule", None),
        ([""], "HEAD /x", "rule-allows", "r0"),
        ([""], "POST /x", "no-rule", None),
        ([""], "GET https://API.Test.:443/", "rule-allows", "r0"),
        ([""], "GET http://api.test/", "no-rule", None),
        (["hosts: ['*']", "effect: deny"], "GET https://API.Test.:443/", "rule-denies", "r1"),
        (["hosts: ['*:8443']", "effect: deny"], "GET https://api.test:8443/", "rule-denies", "r1"),
        (["", "effect: approve"], "GET /", "rule-allows", "r0"),
        (["effect: approve", ""], "GET /", "rule-needs-approval", "r0"),
        (["credential: guarded"], "GET /", "credential-needs-approval", "r0"),
        (["methods: [post], class: write"], "POST /", "rule-allows", "r0"),
        (["paths: [/a/**]"], "GET /a", "rule-allows", "r0"),
        (["paths: [/a/*]"], "GET /a/b/c", "no-rule", None),
        (["paths: [/a]"], "GET /%61?x=/..", "rule-allows", "r0"),
        (["paths: [/ok/**]"], "GET /ok/../admin", "ambiguous", None),
        (["paths: [/ok/**]"], "GET /ok/@scope%2Fname", "rule-allows", "r0"),
        (["paths: [/p/a%2Fb/issues]"], "GET /p/a%2fb/issues", "rule-allows", "r0"),
        (["paths: [/p/*]"], "GET /p/a%2Fb", "ambiguous", None),
        (["paths: [/é]"], "GET /%C3%A9", "rule-allows", "r0"),
        (["", "effect: deny, paths: [/admin]"], "GET /ADMIN/", "rule-denies", "r1"),
        (["", "effect: deny, paths: [/admin]"], "GET /admin#x", "ambiguous", "r1"),
        (["", "effect: deny, methods: [GET]"], "HEAD /", "rule-denies", "r1"),
        ([ANY_METHOD, "effect: deny, methods: [DELETE]"], "POST /?_method=delete", "ambiguous", "r1"),
        ([ANY_METHOD, "effect: deny, methods: [DELETE]"], "delete /", "ambiguous", "r1"),
        ([ANY_METHOD], "TRACE /", "malformed", None),
        (["effect: approve, paths: [/pay]", ""], "GET /Pay", "ambiguous", "r0"),
        (["labels: [sensitive], paths: [/crm]", ""], "GET /crm/", "ambiguous", "r0"),
        (["methods: [POST], class: destructive, paths: [/drop]", ANY_METHOD], "POST /Drop", "ambiguous", "r0"),
        (["paths: [/docs]", ""], "GET /Docs", "rule-allows", "r1"),
    ],
)
def test_request_gets_expected_reason_and_rule(rules, line, reason, rule):
    decision = decide_request(compile_http_policy(*rules, **CREDENTIAL_SPEC), line)
    assert (decision.reason, decision.rule and decision.rule.name) == (reason, rule)


@pytest.mark.parametrize("header", ["x-http-method-override", "x_http_method_override", "x-method-override"])
def test_method_override_header_to_delete_is_ambiguous(header):
    assert decide_request(compile_http_policy(""), "GET /", headers={header: "DELETE"}).reason == "ambiguous"


def test_upgrade_is_denied_unless_rule_enables_it():
    assert "upgrade: true" in decide_request(compile_http_policy(""), "GET /", upgrade=True).detail
    assert decide_request(compile_http_policy("upgrade: true, class: write"), "GET /", upgrade=True).effect == "allow"


def test_upgrade_does_not_bypass_approval():
    assert (
        decide_request(
            compile_http_policy("effect: approve", "upgrade: true, class: write"), "GET /", upgrade=True
        ).effect
        == "deny"
    )


@pytest.mark.parametrize(
    ("rule", "url", "expected_message"),
    [
        ("hosts: ['*.ex.test']", "https://ex.test/", "*.ex.test, which leaves out ex.test itself"),
        ("", "https://api.test:8443/", "another port or scheme"),
        ("paths: [/a]", "/b", "covers only the paths /a"),
        ("methods: [HEAD]", "/", "permits only HEAD"),
    ],
)
def test_refusal_describes_closest_mismatch(rule, url, expected_message):
    assert expected_message in decide_request(compile_http_policy(rule), f"GET {url}").detail


@pytest.mark.parametrize(
    ("params", "path", "effect"),
    [
        ({"n": 7}, "7", "allow"),
        ({"n": 7}, "8", "deny"),
        ({}, "7", "deny"),
        ({"n": "*"}, "7", "deny"),
        ({"n": "a/b"}, "a/b", "deny"),
    ],
)
def test_task_parameter_is_one_literal_segment(params, path, effect):
    policy = compile_http_policy("paths: ['/issues/{task.n}']")
    assert decide_request(policy, f"GET /issues/{path}", state=State(task=Task(params=params))).effect == effect


@pytest.mark.parametrize(
    ("spec", "state", "reason"),
    [
        ({"locked": True, "mode": "audit"}, State(), "locked"),
        ({}, State(locked=True), "locked"),
        ({}, State(revoked=True), "revoked"),
        ({}, State(policy_lease=0), "lease-lapsed"),
        ({}, State(session_lease=0), "lease-lapsed"),
        ({"session": {"approval": "required"}}, State(), "session-needs-approval"),
        ({"session": {"approval": "required"}}, State(admitted=True), "rule-allows"),
    ],
)
def test_session_state_takes_precedence_over_rules(spec, state, reason):
    assert decide_request(compile_http_policy("", **spec), "GET /", state=state).reason == reason


def test_audit_mode_forwards_what_matches_no_rule_and_still_denies():
    policy = compile_http_policy("credential: plain", "effect: deny, paths: [/admin]", mode="audit", **CREDENTIAL_SPEC)
    forwarded = decide_request(policy, "POST /x")
    assert (forwarded.reason, forwarded.rule, forwarded.class_) == ("audit-mode", None, "write")
    assert decide_request(policy, "POST /admin").reason == "rule-denies"


def test_tcp_rule_matches_by_name_and_port_and_permits_no_http():
    policy = compile_http_policy(tcp=[{"name": "db", "hosts": ["db.test:5432"], "class": "write"}])
    effects = [
        decide(policy, State(), Action(parse_destination("tcp", to)), 0).effect for to in ("db.test:5432", "db.test:22")
    ]
    assert effects == ["allow", "deny"]
    assert decide_request(policy, "GET https://db.test:5432/").effect == "deny"


@pytest.mark.parametrize(
    "host",
    [
        "169.254.169.254",
        "[::ffff:169.254.169.254]",
        "[64:ff9b::a9fe:a9fe]",
        "[fd00:ec2::254]",
        "metadata.google.internal",
    ],
)
def test_metadata_endpoint_is_denied_under_any_rule_or_mode(host):
    for policy in (
        compile_http_policy({"hosts": [host]}),
        compile_http_policy("hosts: ['*'], networks: [0.0.0.0/0]"),
        compile_http_policy(mode="audit"),
    ):
        assert decide_request(policy, f"GET https://{host}/").reason == "forbidden-address"


@pytest.mark.parametrize(
    ("rules", "address", "reason"),
    [
        (["hosts: ['*.test']"], "93.184.216.34", None),
        *((["hosts: ['*.test']"], each, "private-address") for each in ("10.0.0.1", "127.0.0.1", "::1", "100.64.0.1")),
        *(
            (["hosts: ['*']"], each, "private-address")
            for each in ("fe80::1", "fec0::1", "2002:a00:1::", "::ffff:10.0.0.1")
        ),
        (["hosts: ['*.test'], networks: [10.0.0.0/8]"], "10.0.0.1", None),
        ([""], "10.0.0.1", None),
        ([""], "169.254.169.254", "forbidden-address"),
        ([""], "0.0.0.0", "forbidden-address"),
        (["", "effect: deny, hosts: [10.0.0.0/8]"], "10.0.0.1", "rule-denies"),
    ],
)
def test_resolved_address_gets_expected_reason(rules, address, reason):
    policy = compile_http_policy(*rules)
    try:
        check_address(policy, policy.rules_by_name["r0"], parse_destination("https", "api.test"), ip_address(address))
        actual_reason = None
    except ActionRefusedError as refusal:
        actual_reason = refusal.reason
    assert actual_reason == reason


@pytest.mark.parametrize("shape", ["/v1/r{}/**", "/repos/*/r{}/*", "/**/r{}/x"])
def test_lookup_among_thousands_of_rules_returns_one_candidate(shape):
    policy = compile_http_policy(*({"paths": [shape.format(index)]} for index in range(2000)))
    path = shape.format(1999).replace("**", "x").replace("*", "x")
    assert len(policy.get_table(parse_destination("https", "api.test")).get_candidates(("GET", path))) == 1
    assert decide_request(policy, f"GET {path}").rule.name == "r1999"


RULES = st.lists(
    st.fixed_dictionaries(
        {
            "hosts": st.lists(
                st.sampled_from(["a.test", "b.a.test", "*.a.test", "*.test", "*"]), min_size=1, max_size=2
            ),
            "effect": st.sampled_from(["allow", "allow", "approve", "deny"]),
            "methods": st.sampled_from([["GET"], ["POST"], ["GET", "POST"], ["*"]]),
            "class": st.just("write"),
        },
        optional={
            "paths": st.lists(
                st.sampled_from(["/a", "/a/*", "/a/**", "/**/b", "/*/b", "/a*", "/*/**"]), min_size=1, max_size=2
            )
        },
    ),
    max_size=10,
)
REQUESTS = [
    f"{method} https://{host}{path}"
    for method in ("GET", "POST", "PUT")
    for host in ("a.test", "b.a.test", "c.a.test", "z.example")
    for path in ("/a", "/ab", "/b", "/a/b", "/a/c", "/c/b", "/a/c/b", "/c/c/c")
]


@settings(max_examples=60)
@given(RULES)
def test_deny_precedes_first_match_and_shadowed_rule_never_decides(rules):
    policy = compile_http_policy(*rules)
    shadowed = {finding.field for finding in lint_policy(policy) if "shadowed" in finding.message}
    for line in REQUESTS:
        action = build_http_request(line)
        matching = [
            rule
            for rule in policy.rules["http"]
            if any(host.matches(action.destination) for host in rule.hosts)
            and rule.matches_target(action, (action.method, action.target), State())
        ]
        expected = next((rule for rule in matching if rule.denies), matching[0] if matching else None)
        decision = decide_request(policy, line)
        assert (decision.rule, decision.effect) == (expected, expected.effect if expected else "deny")
        assert expected is None or expected.field not in shadowed


ADMIN_DENIED_POLICY = compile_http_policy("", "effect: deny, paths: [/admin/**]")


@given(
    st.lists(
        st.sampled_from(["/", "//", "/./", "/x/../", "/x/%2e%2e/", "/;a/", "/%2F", "/\\"]), min_size=1, max_size=2
    ),
    st.sampled_from(["admin", "ADMIN", "%61dmin", "admin;x", "admin/", "admin%00"]),
)
def test_every_variant_of_denied_path_is_denied(prefixes, name):
    assert decide_request(ADMIN_DENIED_POLICY, f"GET {''.join(prefixes)}{name}").effect == "deny"
