"""The bounds of a ceiling on secrets, classes, flows, budgets and approvers."""

from pathlib import Path

import msgspec
import pytest

from outgate.authoring import actions
from outgate.decide import decide
from outgate.loader.ceilings import load_ceiling
from outgate.loader.manifests import decode_manifest
from outgate.policy.findings import PolicyError
from outgate.policy.hosts import parse_destination
from outgate.protocols.postgres.action import PostgresAction
from outgate.state import State
from outgate_cli.local_deployment import build_local_envelope
from tests.core.loader.test_ceilings import HOST_KEY, apply_ceiling_specs, compile_with_ceilings, evaluate_action
from tests.support.session import build_request

SOURCE = {"mount": "kv", "path": "shared/key", "key": "k"}
BEARER = {"name": "key", "vault": SOURCE, "inject": {"bearer": {}}}
OAUTH = BEARER | {"inject": {"oauth2": {"tokenUrl": "https://Other.Test./token", "clientId": "a"}}}
SSH_KEY = {"name": "key", "vault": SOURCE}
SSH_RULE = {"name": "r", "hosts": ["api.test"], "users": ["a"], "hostKeys": [HOST_KEY], "sftp": {"read": ["/a"]}}
JUMP = {"host": "other.test:2222", "user": "a", "hostKeys": [HOST_KEY]}
HTTP_RULE = {"name": "r", "hosts": ["api.test:8443"], "credential": "key"}
OTHER_RULE = HTTP_RULE | {"hosts": ["other.test"]}
SQL_RULE = {"name": "r", "hosts": ["other.test"], "databases": ["d"], "tables": ["public.t"], "credential": "key"}
SQL_RULE |= {"statements": ["select"]}
SQL_SPEC = {"credentials": [BEARER | {"inject": {"postgres": {"username": "a"}}}], "postgres": [SQL_RULE]}
BINDING = {"credentialHosts": [{"vaultPaths": ["kv/data/shared/key"], "hosts": ["api.test"]}]}


@pytest.mark.parametrize(
    "spec",
    [
        {"credentials": [BEARER], "http": [OTHER_RULE]},
        {"credentials": [BEARER], "http": [HTTP_RULE | {"hosts": ["*.test"]}]},
        {"credentials": [BEARER], "http": [HTTP_RULE | {"hosts": ["http://api.test"]}]},
        {"credentials": [BEARER], "http": [HTTP_RULE | {"issuedTokens": {"hosts": ["other.test"]}}]},
        {"credentials": [BEARER], "http": [OTHER_RULE | {"preset": "anthropic"}]},
        {
            "credentials": [
                BEARER,
                {"name": "own", "vault": SOURCE | {"path": "a"}, "inject": {"query": {"name": "k"}}},
            ],
            "http": [OTHER_RULE | {"credential": ["own", "key"]}],
        },
        *(
            {"credentials": [BEARER | {"vault": SOURCE | alias}], "http": [OTHER_RULE]}
            for alias in (
                {"namespace": "ignored"},
                {"path": "data/shared/key", "kvVersion": 1},
                {"path": "shared/{task.principal}"},
            )
        ),
        {"credentials": [OAUTH], "http": [HTTP_RULE]},
        {"credentials": [SSH_KEY], "ssh": [SSH_RULE | {"credential": "key", "jump": JUMP}]},
        SQL_SPEC,
    ],
)
def test_secret_that_would_reach_another_host_stops_the_policy(spec):
    assert not apply_ceiling_specs({"credentials": [BEARER], "http": [HTTP_RULE]}, BINDING).spec.locked
    [error] = apply_ceiling_specs(spec, BINDING).locking_errors
    assert '"key" would go to' in error.message
    decision = evaluate_action(build_request("GET", "https://api.test/"), BINDING, spec=spec)
    assert (decision.reason, 'exceeds the ClusterAgentPolicy "c0"' in decision.detail) == ("locked", True)


@pytest.mark.parametrize("ceiling", [{"deniedHosts": ["other.test"]}, {"allowedHosts": ["api.test"]}])
@pytest.mark.parametrize(
    "spec",
    [
        {"credentials": [OAUTH]},
        {"ssh": [SSH_RULE | {"jump": JUMP}]},
        {"inbound": {"http": [{"port": 80, "issuer": "https://other.test/realm", "audience": "a"}]}},
    ],
)
def test_forbidden_host_that_the_sidecar_calls_by_itself_stops_the_policy(spec, ceiling):
    assert apply_ceiling_specs(spec, ceiling).spec.locked
    assert not apply_ceiling_specs(spec, {"deniedHosts": ["a.test"], "allowedHosts": ["*.test"]}).spec.locked


@pytest.mark.parametrize(("role", "is_permitted"), [("blue.bot", True), ("Blue.Bot", True), ("blue-2.bot", False)])
def test_vault_role_must_match_a_pattern(role, is_permitted):
    assert apply_ceiling_specs({"vault": {"role": role}}, {"vaultRoles": ["{namespace}.*"]}).spec.locked != is_permitted


@pytest.mark.parametrize(
    ("rule", "effect"),
    [
        ({"preset": "anthropic"}, "allow"),
        ({"preset": "anthropic", "hosts": ["*"]}, "approve"),
        ({"hosts": ["api.anthropic.com"], "methods": ["POST"], "class": "read"}, "approve"),
        ({"hosts": ["api.anthropic.com"], "methods": ["POST"], "paths": ["/v1/*"], "class": "read"}, "allow"),
        ({"hosts": ["api.anthropic.com"], "methods": ["POST"], "paths": ["/v1/**"], "class": "read"}, "approve"),
        ({"hosts": ["api.anthropic.com"], "methods": ["*"], "paths": ["/v1/*"], "class": "read"}, "approve"),
    ],
)
def test_only_a_preset_or_an_exception_can_call_a_post_a_read(rule, effect):
    exception = {"hosts": ["*.anthropic.com"], "methods": ["post"], "paths": ["/v1/*"]}
    request = build_request("POST", "https://api.anthropic.com/v1/messages", {"model": "m", "messages": []})
    ceiling = {"approvalAbove": "read", "readExceptions": [exception]}
    assert evaluate_action(request, ceiling, spec={"http": [{"name": "r", **rule}]}).effect == effect


@pytest.mark.parametrize(
    ("exception_path", "rule_path", "expected_class"),
    [
        ("/query/*", "/query/x%2Fdelete", "write"),
        ("/query/*", "/query/{task.name}", "write"),
        ("/query/**", "/query/x%2Fdelete", "read"),
    ],
)
def test_encoded_slash_does_not_extend_an_exception_by_a_segment(exception_path, rule_path, expected_class):
    exception = {"hosts": ["api.test"], "methods": ["POST"], "paths": [exception_path]}
    rule = {"name": "r", "hosts": ["api.test"], "methods": ["POST"], "paths": [rule_path], "class": "read"}
    policy = apply_ceiling_specs({"http": [rule]}, {"approvalAbove": "read", "readExceptions": [exception]})
    assert policy.spec.http[-1].class_ == expected_class


@pytest.mark.parametrize(
    ("fields", "effect"),
    [
        ({"preset": "linux-read"}, "allow"),
        ({"preset": "linux-read", "sftp": {"write": ["/**"]}}, "approve"),
        ({"commands": ["uptime"]}, "allow"),
        ({"commands": ["uptime", "reboot"]}, "approve"),
    ],
)
def test_only_a_preset_or_an_exception_can_call_a_command_a_read(fields, effect):
    ceiling = {"approvalAbove": "read", "readExceptions": [{"hosts": ["api.test"], "commands": ["uptime"]}]}
    spec = {"ssh": [SSH_RULE | {"class": "read", **fields}]}
    assert evaluate_action(actions.build_command("a@api.test", "uptime"), ceiling, spec=spec).effect == effect


def test_required_flow_of_the_admin_applies_beside_the_overridden_flow_of_the_team():
    spec = {
        "http": [{"name": "r", "hosts": ["api.test"], "methods": ["PUT"], "class": "write", "labels": ["pii"]}],
        "flows": [{"name": "untrusted-then-act", "after": ["pii"], "to": {"classes": ["write"]}}],
    }
    flows = [{"name": "untrusted-then-act"}, {"name": "unused", "after": ["other"]}]
    flows.append({"name": "no-writes", "after": ["untrusted"], "to": {"classes": ["write"]}, "effect": "deny"})
    policy, request = compile_with_ceilings(spec, {"requiredFlows": flows}), build_request("PUT", "https://api.test/")
    effects = [
        decide(policy, State(labels=frozenset(labels)), request, 0).effect for labels in ([], ["pii"], ["untrusted"])
    ]
    assert effects == ["allow", "approve", "deny"]


def test_each_budget_limit_is_the_lower_of_the_two():
    spec = {"budget": {"write": 3, "bytesOut": "1Gi"}, "budgets": [{"for": "policy", "per": "60m", "requests": 900}]}
    ceiling = {
        "requiredBudget": {"requests": 7, "write": 5, "bytesOut": "2Mi"},
        "requiredBudgets": [{"for": "policy", "per": "1h", "requests": 50}, {"for": "task", "per": "1h", "write": 1}],
    }
    bounded = compile_with_ceilings(spec, ceiling).spec
    assert msgspec.to_builtins(bounded.budget) == {"requests": 7, "write": 3, "bytesOut": "2Mi"}
    assert [(budget.requests, budget.write) for budget in bounded.budgets] == [(50, None), (None, 1)]


@pytest.mark.parametrize(
    ("own_users", "ceiling_users", "expected"),
    [
        ("", ["abc"], "abc"),
        ("abx", ["abc"], "ab"),
        ("xy", ["abc"], "abc"),
        ("", ["abc", "bcd"], "bc"),
        ("", ["ab", "cd"], None),
        ("x", [""], None),
    ],
)
def test_approvers_are_listed_by_every_ceiling_and_can_meet_the_quorum(own_users, ceiling_users, expected):
    def build_approvers(users):
        return {"approvers": {"users": list(users)}} if users else {}

    ceilings = [
        {"requiredApprovals": {"quorum": 2, "excludePrincipal": True, **build_approvers(users)}}
        for users in ceiling_users
    ]
    bounded = compile_with_ceilings({"approvals": build_approvers(own_users)}, *ceilings).spec
    assert bounded.locked == (expected is None)
    if expected:
        approvals = bounded.approvals
        assert ("".join(approvals.approvers.users), approvals.quorum, approvals.exclude_principal) == (
            expected,
            2,
            True,
        )


def test_manifest_in_audit_mode_has_only_fields_of_the_first_release():
    released = (Path(__file__).parents[2] / "compatibility/0.1.0/formats/policy.txt").read_text()
    spec = {"mode": "audit", "http": [{"name": "r", "hosts": ["api.test"], "methods": ["*"], "class": "read"}]}
    ceiling = {
        "deniedHosts": ["paste.test"],
        "approvalAbove": "read",
        "requiredFlows": [{"name": "untrusted-then-act"}],
    }
    manifest = msgspec.to_builtins(apply_ceiling_specs(spec, ceiling).spec)
    assert [name for name in manifest if f".{name}" not in released] == []


def test_sidecar_that_cannot_bound_audit_mode_enforces_the_rules():
    spec = {"mode": "audit", "http": [{"name": "r", "hosts": ["api.test"]}]}
    bounded = apply_ceiling_specs(spec, {"allowedHosts": ["*.test"]}).spec
    envelope = build_local_envelope(bounded)
    assert msgspec.json.decode(envelope.manifest) == {"http": spec["http"]}
    assert decode_manifest(envelope) == bounded


@pytest.mark.parametrize(
    ("spec", "host", "reason"),
    [(SQL_SPEC, "other.test", "no-rule"), ({}, "other.test", "audit-mode"), ({}, "paste.test", "rule-denies")],
)
def test_audit_mode_permits_an_unmatched_statement_only_where_it_is_relayed(spec, host, reason):
    action = PostgresAction(parse_destination("postgres", host), "d", "SELECT * FROM payroll")
    assert evaluate_action(action, {"deniedHosts": ["paste.test"]}, spec=spec | {"mode": "audit"}).reason == reason


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"allowedHosts": ["a.test:443"]}, 'write "a.test"'),
        ({"vaultRoles": ["{team}"]}, "is not a role pattern"),
        ({"requiredFlows": [{"name": "untrusted-then-ask"}]}, "name a built-in flow"),
        ({"requiredFlows": [{"name": "untrusted-then-act", "effect": "allow"}]}, "permits nothing"),
        ({"requiredSignals": ["secret"]}, 'did you mean "secrets"'),
        ({"readExceptions": [{"hosts": []}]}, "too short"),
    ],
)
def test_invalid_bound_error_names_the_fix(spec, message):
    with pytest.raises(PolicyError, match=message):
        load_ceiling("c", spec)
