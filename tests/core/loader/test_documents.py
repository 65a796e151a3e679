"""Loading, validating and linting a policy."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.loader.compiler import compile_policy
from outgate.loader.documents import load_spec, resolve_cas
from outgate.loader.lint import lint_policy
from outgate.model.http import HttpRule
from outgate.model.spec import Spec
from outgate.policy.findings import PolicyError
from tests.support.pki import Pki
from tests.support.policies import POLICY_HEADER, compile_http_policy, get_policy_error, load_documents

VALID_POLICY = POLICY_HEADER + "  http:\n    - name: docs\n      hosts: [docs.test]\n      paths: [/a]\n"


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        ("methods: [POST]", 'http[0].class: rule "r0" permits POST, so it must state its class (read, write, disclose'),
        ("path: [/a]", 'http[0].path: "path" is not a field here; did you mean "paths"?'),
        ("upstreamCa: {}", 'did you mean "upstreamCA"?'),
        ("class: wirte", 'http[0].class: "wirte" is not a value of this field; did you mean "write"?'),
        ("paths: /a", 'http[0].paths: "/a" is not a list; write ["/a"]'),
        ("paths: null", "http[0].paths: has no value"),
        ("paths: []", "has an empty list"),
        ("paths: [a]", 'http[0].paths[0]: "a" does not start with a slash; write "/a"'),
        ("paths: [/a**]", "has ** inside a segment"),
        ("paths: ['/a/{id}']", "write * or {task.NAME}"),
        ("paths: [/a/%2e%2e]", "dot segment"),
        ("hosts: [a.test/x]", "holds a path"),
        ("hosts: ['https://a.test:8443/x']", 'write "a.test:8443" and put the rest in paths'),
        ("hosts: ['a*.test']", "misplaced *"),
        ("hosts: [10.0.0.1/8]", "is not a CIDR"),
        ("hosts: [7]", "http[0].hosts[0]: 7 is not text; put it in quotes"),
        ("hold: 25", "write a number and a unit"),
        ({"name": "a\n"}, "is not well formed"),
        ("upgrade: 'yes'", "is not true or false"),
        ("credential: nope", '"nope" is not a credential'),
        ("networks: [10.0.0.0/8]", "no wildcard host"),
        ("effect: deny, labels: [a]", "labels has no effect"),
        ("upstreamCA: {pem: nope}", "not a certificate"),
        ("deferred: true", "holds nothing"),
        ("upgrade: true, class: write, when: 'body.a == 1'", "cannot inspect"),
    ],
)
def test_error_names_the_field_the_value_and_the_fix(rule, expected_message):
    assert expected_message in get_policy_error(rule)


@pytest.mark.parametrize(
    ("cost", "expected_message"),
    [
        ("$5", 'budget.cost: "$5" is not well formed; write US dollars with no symbol'),
        (-1, "budget.cost: -1 is too small"),
        (True, "budget.cost: true is not text; write US dollars"),
    ],
)
def test_error_in_text_or_number_names_the_field_and_the_fix(cost, expected_message):
    with pytest.raises(PolicyError) as raised:
        load_spec({"budget": {"cost": cost}})
    assert expected_message in str(raised.value)


def test_missing_kind_error_lists_every_kind():
    _, (error,) = load_documents(VALID_POLICY.replace("kind: AgentPolicy\n", ""))
    assert "AgentPolicy, ClusterAgentPolicy or ClusterAgentPreset" in str(error)


def test_every_error_is_reported_at_once():
    error = get_policy_error("name: a, paths: [x]", "name: a, methods: [PUT]")
    assert all(field in error for field in ("http[0].paths[0]", "http[1].class", "http[1].name"))


@pytest.mark.parametrize(
    "data",
    [
        VALID_POLICY.replace("\n", "\r\n").encode(),
        VALID_POLICY.encode("utf-8-sig"),
        VALID_POLICY.encode("utf-16"),
        f"---\n# nothing\n---\napiVersion: v1\nkind: Namespace\n---\n{VALID_POLICY}---\n",
        VALID_POLICY + "  tcp:\n",
        VALID_POLICY.replace("name: docs", "<<: {name: other}\n      name: docs"),
        "kind: List\nitems:\n- " + VALID_POLICY.replace("\n", "\n  "),
    ],
    ids=["crlf", "bom", "utf-16", "several", "empty-list", "merge", "list"],
)
def test_equivalent_file_encodings_load_same_policy(data):
    (document,), errors = load_documents(data)
    assert (document.name, document.policy.spec, errors) == (
        "sample",
        load_documents(VALID_POLICY)[0][0].policy.spec,
        [],
    )


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("data", "line", "expected_message"),
    [
        (VALID_POLICY.replace("[/a]", "\n        - /a\n        - b"), 10, "http[0].paths[1]"),
        (VALID_POLICY + "      methods: [PUT]\n", 6, "must state its class"),
        (VALID_POLICY + "      paths: [/b]\n", 9, '"paths" is set twice'),
        (VALID_POLICY.replace("docs.test", "*.test"), 7, "quote any value that starts with *"),
        (VALID_POLICY.replace("[/a]", "[/a/{task.x}]"), 8, "quote any value"),
        (VALID_POLICY.replace("AgentPolicy", "AgentPolicies"), 2, "write kind: AgentPolicy"),
        (VALID_POLICY.replace("v1alpha1", "v9"), 1, "write apiVersion"),
        (VALID_POLICY.replace("sample", "Sample"), 3, "lower-case"),
        (VALID_POLICY + "locked: true\n", 9, "indent it under spec"),
        (f"{VALID_POLICY}---\n{VALID_POLICY}", 12, "twice"),
        ("", 1, "holds no policy"),
        ("- a", 1, "not a Kubernetes object"),
        (b"a: \xff", 1, "UTF-8"),
        ("a: !!python/object/apply:print []", 1, "not valid YAML"),
        ("a: !!int x", 1, "does not fit"),
        ("a: &a [*a]", 1, "names no earlier block"),
        (ALIAS_BOMB, 18, "aliases expanded"),
        ("[" * 100, 1, "64 deep"),
        (" " * (2**23 + 1), 1, "8 MiB"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_file_error_has_line_number(data, line, expected_message):
    (actual,) = load_documents(data)[1]
    assert (actual.line, expected_message in str(actual.finding)) == (line, True), actual


def test_ca_is_resolved_from_a_config_map_in_the_same_file(tmp_path):
    pem = Pki(tmp_path).pem
    other = msgspec.json.encode({"kind": "ConfigMap", "metadata": {"name": "ca"}, "data": {"ca.crt": pem}}).decode()
    (document,), _ = load_documents(f"{VALID_POLICY}      upstreamCA: {{configMap: ca}}\n---\n{other}")
    assert resolve_cas(document.policy.spec, document.get_config_map).http[0].upstream_ca.pem == pem
    for data, expected_message in ((None, "which is missing"), ({"ca.crt": "x"}, "has no certificate")):
        with pytest.raises(PolicyError, match=expected_message):
            resolve_cas(document.policy.spec, {"ca": data}.get)


WORDS = st.sampled_from(
    ["a.test", "*", "/a/**", "POST", "deny", "write", "1s", "", "true", "openai", "npm", "[", "\ud800"]
)
KEYS = st.sampled_from(
    ["tools", "queries", "services", "verbs", "resources", "pem", "type", "properties", "$ref", "repos"]
)
VALUES = st.recursive(
    WORDS | st.booleans() | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.dictionaries(st.sampled_from(HttpRule.__struct_encode_fields__), VALUES, max_size=2))
def test_arbitrary_rule_is_rejected_or_survives_json_round_trip(fields):
    try:
        policy = load_spec({"http": [{"name": "a", "hosts": ["a.test"], **fields}]})
    except PolicyError as error:
        assert all(finding.message for finding in error.findings)  # noqa: PT017
        return
    assert compile_policy(msgspec.json.decode(msgspec.json.encode(policy.spec), type=Spec)).spec == policy.spec


@pytest.mark.parametrize(
    ("rules", "expected_message"),
    [
        (["paths: [/a/**]", "paths: [/a/*/b], effect: approve"], 'shadowed by the earlier rule "r0"'),
        (["paths: [/a]", "effect: deny, hosts: ['*.test']"], 'shadowed by rule "r1", and a deny always wins'),
        (["paths: [/a]", "paths: [/b]", "paths: [/a, /b]"], '"r0" and "r1"'),
        (["paths: [/a/*]", "paths: ['/a/{task.n}']"], "shadowed"),
        (["hosts: [10.0.0.0/8]", "hosts: [10.1.0.0/16]"], "shadowed"),
        (["when: method == 'GET'", "when: method == 'GET'"], "shadowed"),
        (["hosts: [169.254.169.254]"], "metadata endpoint"),
        (["paths: [/a/*]", "paths: [/a/**]"], None),
        (["paths: [/a/*/**]", "paths: [/a/**]"], None),
        (["hosts: ['*.test']", "hosts: ['*']"], None),
        (["hosts: [10.0.0.0/16]", "hosts: [10.0.0.0/8]"], None),
        (["when: method == 'GET'", ""], None),
        (["", "upgrade: true, class: write"], None),
        (["", "methods: [GET, POST], class: write"], None),
    ],
)
def test_rule_that_can_never_match_is_a_warning(rules, expected_message):
    actual = [str(finding) for finding in lint_policy(compile_http_policy(*rules))]
    assert [expected_message in message for message in actual] == [True] if expected_message else not actual


def test_tcp_rule_that_bypasses_http_rule_gets_warning():
    (actual,) = lint_policy(compile_http_policy("", tcp=[{"name": "raw", "hosts": ["api.test:443"], "class": "write"}]))
    assert "unread TCP" in actual.message


def test_one_shadowed_rule_is_found_among_five_thousand():
    policy = compile_http_policy(*({"paths": [f"/r{index}/**"]} for index in range(5000)), "paths: [/r4321/x]")
    assert [finding.field for finding in lint_policy(policy)] == [("http", 5000)]
