"""`when` and `schema`, and the bodies that they read."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.protocols.http.matchers.body import MAX_BODY_BYTES
from outgate.state import State
from outgate.task import Task
from tests.support.policies import compile_http_policy, decide_request, get_policy_error

POST = {"methods": ["POST"], "class": "write"}
FORM = {"content-type": "application/x-www-form-urlencoded"}
NO_FORCE = {
    "when": compile_http_policy({**POST, "when": "!has(body.force)"}),
    "when, whole body": compile_http_policy({**POST, "when": "!body.exists(key, key == 'force')"}),
    "schema": compile_http_policy({**POST, "schema": {"type": "object", "properties": {"force": False}}}),
    "deny": compile_http_policy(POST, {"effect": "deny", "when": "'force' in body"}),
    "deny schema": compile_http_policy(POST, {"effect": "deny", "schema": {"required": ["force"]}}),
}
no_force = pytest.mark.parametrize("policy", NO_FORCE.values(), ids=list(NO_FORCE))


@pytest.mark.parametrize(
    ("when", "reason"),
    [
        ("method == 'POST' && host == 'api.test' && path == '/é'", "rule-allows"),
        ("query.page == '2 3' && headers['x-team'] == 'sre'", "rule-allows"),
        ("body.issue == task.params.issue && task.principal.endsWith('@example.com')", "rule-allows"),
        ("'sensitive' in labels && body.to.all(a, a.lowerAscii() == 'x')", "rule-allows"),
        ("body.?absent.orValue(1) == 1 && size(body) == 2 && has(query.page)", "rule-allows"),
        ("body.issue > 7", "no-rule"),
        ("body.absent == 1", "condition-failed"),
        ("body.to", "condition-failed"),
        ("body.to[0]", "condition-failed"),
    ],
)
def test_condition_reads_request_task_and_labels(when, reason):
    state = State(task=Task(principal="a@example.com", params={"issue": 7}), labels=frozenset({"sensitive"}))
    request = ("POST /%C3%A9?page=2+3", {"issue": 7, "to": ["X"]}, {"x-team": "sre"})
    assert (
        decide_request(
            compile_http_policy({**POST, "when": when, "accepts": ["sensitive"]}), *request, state=state
        ).reason
        == reason
    )


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        ({"when": "metod == 'GET'"}, "undeclared reference to 'metod', at line 1, column 1"),
        ({"when": "method == 1"}, "no matching overload"),
        ({"when": "task.parms.a == 1"}, "undeclared reference"),
        ({"when": "mcp.name == 'a'"}, "undeclared reference"),
        ({"when": "method"}, "is not true or false"),
        ({"when": "headers['X-Team'] == 'a'"}, 'write "x-team"'),
        (
            {"schema": {"properties": {"a": {"maxLenght": 1}}}},
            'schema.properties.a.maxLenght: "maxLenght" is not a keyword',
        ),
        ({"schema": {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}}, "only dialect"),
        ({"schema": {"type": "text"}}, "not a usable schema"),
        ({"schema": {"$ref": "other.json"}}, "not a usable schema"),
        ({"schema": {"pattern": "(?=a)"}}, "not a usable schema"),
    ],
)
def test_invalid_condition_is_policy_error(rule, expected_message):
    assert expected_message in get_policy_error(rule)


def test_body_is_needed_only_if_condition_reads_it():
    unused = compile_http_policy({**POST, "when": "query.part == 'body'"})
    assert decide_request(unused, "POST /?part=body", b"\xff", complete=False).effect == "allow"
    assert decide_request(NO_FORCE["when"], "POST /", b"{", complete=False).reason == "body-needed"


def test_evaluation_error_denies_despite_later_rule_or_audit_mode():
    policy = compile_http_policy({**POST, "when": "body.a == 1"}, POST, mode="audit")
    assert decide_request(policy, "POST /", {}).reason == "condition-failed"


@no_force
def test_ordinary_bodies_are_allowed(policy):
    for body, headers in [
        ({"a": 1, "A": {"b": "\\u0000"}}, {"content-type": "application/vnd.api+json; charset=UTF-8"}),
        (b"a=1&b=2", FORM),
        (gzip.compress(b'{"a": 1}'), {"content-encoding": "gzip"}),
    ]:
        assert decide_request(policy, "POST /?page=2", body, headers).effect == "allow"


@no_force
def test_variants_of_denied_body_are_denied(policy):
    plain = b'{"force": true}'
    for target, body, headers in [
        ("/", plain, {}),
        ("/", b'{"\\u0066orce": true}', {}),
        ("/", b'{"FORCE": true}', {}),
        ("/", b'{"force\\u0000x": true}', {}),
        ("/", b"{}" + plain, {}),
        ("/", b"\xef\xbb\xbf" + plain, {}),
        ("/", plain.decode().encode("utf-16"), {}),
        ("/", b'{"+AGY-orce": true}', {"content-type": "application/json; charset=utf-7"}),
        ("/", plain, {"content-type": "text/plain"}),
        ("/", plain, {"content-type": "application/json, text/plain"}),
        ("/", plain, FORM),
        ("/", b" " + plain, FORM),
        ("/", b"%66orce=1", FORM),
        ("/", b"a=1;force=1", FORM),
        ("/", b"force[]=1", FORM),
        ("/", gzip.compress(plain), {"content-encoding": "gzip"}),
        ("/", gzip.compress(b"{}") + gzip.compress(plain), {"content-encoding": "gzip"}),
        ("/", b"{}", {"content-encoding": "br"}),
        ("/?force=1", b"{}", {}),
        ("/?a=1;Force=1", b"{}", {}),
    ]:
        assert decide_request(policy, f"POST {target}", body, headers).effect == "deny", (target, body, headers)


@given(
    st.tuples(
        *(
            st.sampled_from(choices)
            for choices in ("mM", "aA", "xX", ["", "_", "-"], "sS\u017f", "iI\u0131", "zZ", "eE")
        )
    )
)
def test_variant_of_evaluated_key_is_ambiguous(letters):
    body = f'{{"order": {{"maxSize": 1, "{"".join(letters)}": 99}}}}'.encode()
    assert decide_request(MAX_SIZE_POLICY, "POST /", body).reason == "ambiguous"


MAX_SIZE_POLICY = compile_http_policy({**POST, "when": "body.order.maxSize < 5"})


@pytest.mark.parametrize(
    ("when", "line", "body", "headers"),
    [
        ("body.to == 'a'", "POST /", {"to": "a\0b"}, {}),
        ("body.to != 'b'", "POST /", {"to": "\ud800"}, {}),
        ("body.n < 5", "POST /", {"n": -(2**70)}, {}),
        ("body.to == 'a'", "POST /", b"to=b&to=a", FORM),
        ("body.to == 'a'", "POST /", b"to=a&_method=DELETE", FORM),
        ("query.to == 'a'", "POST /?to=b&to=a", b"", {}),
        ("query.to == 'a'", "POST /?to=a&TO=b", b"", {}),
        ("query.to == 'a'", "POST /?to=a%00b", b"", {}),
        ("query.all(key, query[key] == 'a')", "POST /?x=b&x=a", b"", {}),
        ("!('x-admin' in headers)", "POST /", b"", {"x_admin": "1"}),
        ("method != 'DELETE'", "POST /", b"", {"x-http-method-override": "DELETE"}),
        ("!path.startsWith('/admin')", "POST /x/../admin", b"", {}),
    ],
)
def test_ambiguous_value_is_denied(when, line, body, headers):
    assert (
        decide_request(compile_http_policy({**POST, "methods": ["*"], "when": when}), line, body, headers).effect
        == "deny"
    )


def test_repeated_unevaluated_parameter_is_allowed():
    assert decide_request(compile_http_policy("when: query.to == 'a'"), "GET /?to=a&x=1&x=2").effect == "allow"


@pytest.mark.parametrize(
    ("body", "headers", "complete", "expected_message"),
    [
        (lambda: b"", {"content-length": str(MAX_BODY_BYTES + 1)}, False, "32 MiB"),
        (lambda: b" " * MAX_BODY_BYTES, {}, False, "32 MiB"),
        (lambda: gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1), {"content-encoding": "gzip"}, True, "32 MiB"),
        (lambda: b"[" * 129 + b"]" * 129, {}, True, "128 deep"),
        (lambda: b"[" * 100_000, {}, True, "128 deep"),
        (lambda: b"[" + b"0," * 500_000 + b"0]", {}, True, "500,000"),
        (lambda: b"a=1&" * 1000, FORM, True, "1000 parameters"),
        (lambda: b'{"a": NaN}', {}, True, "not valid"),
        (lambda: b"--x", {"content-type": "multipart/form-data; boundary=x"}, True, "neither JSON nor"),
    ],
)
def test_uninspectable_body_is_refused_with_cause(body, headers, complete, expected_message):
    decision = decide_request(NO_FORCE["deny"], "POST /", body(), headers, complete=complete)
    assert (decision.reason, expected_message in decision.detail) == ("uninspectable", True), decision.detail


def test_condition_loop_steps_are_bounded():
    policy = compile_http_policy({**POST, "when": "body.all(a, body.all(b, a + b >= 0))"})
    assert "10,000 loop steps" in decide_request(policy, "POST /", list(range(1000))).detail


def test_schema_refusal_names_failing_location():
    policy = compile_http_policy({**POST, "schema": {"properties": {"to": {"items": {"format": "email"}}}}})
    assert 'fails at "/to/1"' in decide_request(policy, "POST /", {"to": ["a@example.com", "b"]}).detail
