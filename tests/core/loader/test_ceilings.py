import json

import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.action import Action
from outgate.decide import decide
from outgate.loader.ceilings import apply_ceilings, load_ceiling
from outgate.loader.compiler import compile_policy
from outgate.loader.crd import build_ceiling_crd
from outgate.loader.documents import load_spec
from outgate.model.ceiling import LabelSelector
from outgate.model.spec import Spec
from outgate.policy.addresses import check_address
from outgate.policy.findings import PolicyError
from outgate.policy.hosts import parse_address, parse_destination
from outgate.policy.validation import convert_to_model
from outgate.protocols.ssh.action import ForwardAction, SshAction
from outgate.reasons import ActionRefusedError
from outgate.state import State
from outgate_cli.main import main
from tests.support.prerequisites import ROOT
from tests.support.session import build_request

HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx"
PERMISSIVE_SPEC = {
    "http": [
        {"name": "read", "hosts": ["*", "http://*", "paste.test:8443"]},
        {"name": "post", "hosts": ["api.test"], "methods": ["POST"], "class": "write", "accepts": ["untrusted"]},
        {"name": "drop", "hosts": ["api.test"], "methods": ["DELETE"], "class": "destructive"},
    ],
    "ssh": [
        {
            "name": "shell",
            "hosts": ["*.test"],
            "users": ["a"],
            "class": "read",
            "hostKeys": [HOST_KEY],
            "credential": "key",
        }
        | {"commands": ["ls"], "forward": ["*.test:5432"]}
    ],
    "tcp": [{"name": "db", "hosts": ["*.test:5432"], "class": "write"}],
    "flows": [{"name": "untrusted-then-act", "effect": "allow"}],
    "vault": {"role": "agent"},
    "credentials": [{"name": "key", "vault": {"mount": "ssh", "signRole": "a"}}],
}


def apply_ceiling_specs(spec, *ceilings):
    loaded_ceilings = [load_ceiling(f"c{index}", item) for index, item in enumerate(ceilings)]
    policy = load_spec(spec)
    return apply_ceilings(policy.spec, "blue", loaded_ceilings, policy.preset_rule_names)


def compile_with_ceilings(spec, *ceilings):
    """Compile the spec after a JSON round trip, as a sidecar does."""
    return compile_policy(
        msgspec.json.decode(msgspec.json.encode(apply_ceiling_specs(spec, *ceilings).spec), type=Spec)
    )


def evaluate_action(action, *ceilings, spec=PERMISSIVE_SPEC):
    return decide(compile_with_ceilings(spec, *ceilings), State(admitted=True), action, 0)


@pytest.mark.parametrize(
    ("action", "protocol"),
    [
        (build_request("GET", "https://Paste.Test./"), "http"),
        (build_request("GET", "http://paste.test/"), "http"),
        (build_request("GET", "https://paste.test:8443/"), "http"),
        (Action(parse_destination("tcp", "paste.test:5432")), "tcp"),
        (SshAction(parse_destination("ssh", "paste.test"), "a", "ls"), "ssh"),
        (
            ForwardAction(parse_destination("ssh", "gate.test"), "a", parse_destination("tcp", "paste.test:5432")),
            "forward",
        ),
    ],
)
def test_denied_host_is_denied_on_every_port_and_protocol(action, protocol):
    assert evaluate_action(action, {"deniedHosts": ["other.test"]}).effect == "allow"
    decision = evaluate_action(action, {"deniedHosts": ["other.test"]}, {"deniedHosts": ["paste.test"]})
    assert (decision.effect, decision.rule.name) == ("deny", f"ceiling.c1.{protocol}")


def test_denied_network_applies_to_resolved_address():
    under = compile_with_ceilings(PERMISSIVE_SPEC, {"deniedHosts": ["10.1.0.0/16"]})
    target = parse_destination("https", "api.test")
    check_address(under, under.rules_by_name["post"], target, parse_address("10.2.0.1"))
    with pytest.raises(ActionRefusedError, match=r"ceiling\.c0\.http"):
        check_address(under, under.rules_by_name["post"], target, parse_address("10.1.0.1"))


@pytest.mark.parametrize(("above", "held"), [("read", {"POST", "DELETE"}), ("write", {"DELETE"})])
def test_action_above_threshold_is_held_regardless_of_flows(above, held):
    for method in ("GET", "POST", "DELETE"):
        decision = evaluate_action(build_request(method, "https://api.test/"), {"approvalAbove": above})
        assert decision.effect == ("approve" if method in held else "allow")
        assert ('ClusterAgentPolicy "c0"' in decision.detail) == (method in held)


def test_threshold_warning_names_the_rules_that_it_holds():
    [finding] = apply_ceiling_specs(PERMISSIVE_SPEC, {"approvalAbove": "disclose"}).restrictions["c0"][-1:]
    assert finding.message.endswith('above class disclose, and so holds such actions of the rule "drop"')


def test_ceiling_restricts_or_disables_audit_mode():
    def effect(method, ceiling):
        return evaluate_action(build_request(method, "https://any.test/"), ceiling, spec={"mode": "audit"}).effect

    assert effect("GET", {}) == effect("POST", {}) == "allow"
    assert effect("POST", {"approvalAbove": "read"}) == "approve"
    assert effect("GET", {"deniedHosts": ["*.test"]}) == effect("GET", {"forbidAuditMode": True}) == "deny"


@pytest.mark.parametrize(
    ("source", "permitted"),
    [
        ({"mount": "kv", "path": "blue/a/b"}, True),
        ({"mount": "kv", "path": "blue-2/a"}, False),
        ({"mount": "kv", "path": "red/a"}, False),
        ({"mount": "kv", "path": "blue/a", "namespace": "other"}, False),
        ({"mount": "kv", "path": "data/red/a", "kvVersion": 1}, False),
    ],
)
def test_credential_outside_the_permitted_paths_locks_the_policy(source, permitted):
    credential = {"name": "key", "vault": source | {"key": "k"}, "inject": {"bearer": {}}}
    result = apply_ceiling_specs({"credentials": [credential]}, {"vaultPaths": ["kv/data/{namespace}/**"]})
    assert result.spec.locked == bool(result.locking_errors) == (not permitted)
    assert apply_ceiling_specs({"credentials": [credential]}, {"vaultPaths": []}).spec.locked


def test_token_endpoint_on_a_denied_host_locks_the_policy():
    inject = {"oauth2": {"tokenUrl": "https://Paste.Test/token", "clientId": "a"}}
    spec = {"credentials": [{"name": "key", "vault": {"mount": "kv", "path": "a"}, "inject": inject}]}
    assert apply_ceiling_specs(spec, {"deniedHosts": ["paste.test"]}).spec.locked
    assert not apply_ceiling_specs(spec, {"deniedHosts": ["other.test"]}).spec.locked


HOSTS = st.lists(st.sampled_from(["*", "*.test", "api.test", "paste.test", "10.0.0.0/8"]), max_size=2)
CEILINGS = st.fixed_dictionaries(
    {},
    optional={
        "deniedHosts": HOSTS,
        "approvalAbove": st.sampled_from(["read", "write", "disclose"]),
        "forbidAuditMode": st.booleans(),
    },
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(CEILINGS, CEILINGS, st.sampled_from(["GET", "POST", "PUT"]), st.sampled_from(["enforce", "audit"]))
def test_additional_ceiling_never_weakens_decision(first, second, method, mode):
    action, order = build_request(method, "https://api.test/"), ["allow", "approve", "deny"]
    under = ((), (first,), (first, second))
    effects = [
        order.index(evaluate_action(action, *item, spec=PERMISSIVE_SPEC | {"mode": mode}).effect) for item in under
    ]
    assert effects == sorted(effects)


@pytest.mark.parametrize(
    ("operator", "selected"), [("In", "a"), ("NotIn", "b-"), ("Exists", "ab"), ("DoesNotExist", "-")]
)
def test_label_selector_has_kubernetes_semantics(operator, selected):
    test = {"key": "k", "operator": operator, "values": ["a"] if "In" in operator else []}
    selector = convert_to_model({"matchExpressions": [test]}, LabelSelector)
    assert "".join(item for item in "ab-" if selector.matches_labels({} if item == "-" else {"k": item})) == selected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"deniedHost": []}, 'did you mean "deniedHosts"'),
        ({"deniedHosts": ["https://a.test"]}, 'write "a.test"'),
        ({"vaultPaths": ["kv/{team}/**"]}, "is not a path pattern"),
        ({"vaultPaths": None}, "has no value"),
        ({"namespaceSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}, "In needs some"),
    ],
)
def test_invalid_ceiling_error_names_fix(spec, message):
    with pytest.raises(PolicyError, match=message):
        load_ceiling("c", spec)


@pytest.mark.parametrize(
    "spec",
    [
        {"ceilingHolds": []},
        {"http": [{"name": "ceiling.c.http", "hosts": ["a.test"]}]},
        {"inbound": {"ports": [14890]}},
    ],
)
def test_reserved_field_name_or_port_is_rejected(spec):
    with pytest.raises(PolicyError):
        load_spec(spec)


def test_committed_crd_is_current():
    committed = (ROOT / "crds/clusteragentpolicies.outgate.dev.yaml").read_bytes()
    assert msgspec.yaml.decode(committed) == build_ceiling_crd(), "run make crds"


def test_check_validates_a_ceiling_and_explain_shows_its_effect(tmp_path, monkeypatch):
    def write(file, kind, metadata, **spec):
        made = {"apiVersion": "v1" if kind == "Namespace" else "outgate.dev/v1alpha1", "kind": kind}
        with (tmp_path / file).open("a") as opened:
            opened.write(f"---\n{json.dumps(made | {'metadata': metadata, 'spec': spec})}\n")

    def outgate(line):
        return CliRunner().invoke(main, line.split(), catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    write("p", "AgentPolicy", {"name": "p", "namespace": "blue"}, mode="audit", **PERMISSIVE_SPEC)
    limits = {"deniedHosts": ["api.test"], "forbidAuditMode": True, "namespaceSelector": {"matchLabels": {"a": "b"}}}
    write("c", "ClusterAgentPolicy", {"name": "base"}, **limits)
    assert outgate("check c").stdout == 'c: ceiling "base" is valid\n'
    checked = outgate("check p --ceiling c")
    assert checked.exit_code == 1
    assert 'error: mode: the ClusterAgentPolicy "base" forbids audit mode' in checked.stdout
    assert 'denies hosts of the rules "read", "post", "drop", "shell", "db"' in checked.stdout

    explain = "explain -f p --ceiling c --json GET https://api.test/"
    assert json.loads(outgate(explain).stdout)["rule"] == "ceiling.base.http"
    write("c", "Namespace", {"name": "blue"})
    assert json.loads(outgate(explain).stdout)["rule"] == "read"
