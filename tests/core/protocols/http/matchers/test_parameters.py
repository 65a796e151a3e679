"""A parameter is evaluated wherever a server might read it."""

import gzip
import json
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate import event_builders
from outgate.authoring.reconstruction import reconstruct_action
from outgate.decide import decide
from outgate.protocols.http.matchers.parameters import MAX_WATCHED_PARAMETERS, ParameterScanner
from outgate.reasons import ActionRefusedError
from outgate.state import State
from outgate.upload_monitor import create_upload_monitor
from tests.support.policies import build_http_request, compile_http_policy, decide_request

POST = "methods: [POST], class: write"
FORM = {"content-type": "application/x-www-form-urlencoded"}
MULTIPART = {"content-type": "multipart/form-data; boundary=xyz"}
JSON = {"content-type": "application/json"}
NO_DELETE = compile_http_policy("methods: ['*'], class: write", "effect: deny, methods: [DELETE]")
NO_FORCE = compile_http_policy(POST, {"effect": "deny", "when": '"force" in query'})


def encode_multipart(fields, disposition='form-data; name="{}"'):
    parts = (f"--xyz\r\nContent-Disposition: {disposition.format(name)}\r\n\r\n{value}\r\n" for name, value in fields)
    return "".join([*parts, "--xyz--\r\n"]).encode()


def encode_bodies(name, value, padding="x"):
    fields = [("file", padding), (name, value)]
    return [
        (urlencode(fields).encode(), FORM),
        (encode_multipart(fields), MULTIPART),
        (json.dumps(dict(fields)).encode(), JSON),
    ]


OVERRIDES = [
    *encode_bodies("_method", "DELETE"),
    (b"%5Fm%65thod=d%65lete", FORM),
    (b"a=1;.method=DELETE", FORM),
    (b"+" * 5000 + b"_method=DELETE", FORM),
    (b"_method[]=DELETE", FORM),
    (b"%24httpMethod=DELETE", FORM),
    (b"_method=DELETE", {"content-type": ""}),
    (b"_method=DELETE", {"content-type": "multipart/form-data"}),
    (gzip.compress(b"_method=DELETE"), FORM | {"content-encoding": "gzip"}),
    (b'{"a": "\\\\", "\\u005fm\\u0065thod"' + b" " * 5000 + b': "delete"}', JSON),
    (encode_multipart([("_method", "DELETE")], "form-data; NAME={}"), MULTIPART),
    (encode_multipart([("_method", "DELETE")], "form-data; name*=utf-8''{}"), MULTIPART),
    (encode_multipart([("_method", "DELETE")], 'form-data; x=" name="; na\r\n me="{}"'), MULTIPART),
    (encode_multipart([("_method", "DELETE")]).replace(b"\r\n", b"\n"), MULTIPART),
    (encode_multipart([("_method", "DELETE")]).removesuffix(b"\r\n--xyz--\r\n"), MULTIPART),
]


def stream_body(policy, body, headers, chunk_bytes):
    action = build_http_request("POST /", b"", headers | {"content-length": str(len(body))}, complete=False)
    action.body = b""
    monitor = create_upload_monitor(policy, State(), action)
    for start in range(0, len(body), chunk_bytes):
        monitor.check_chunk(body[start : start + chunk_bytes], 0)


@pytest.mark.parametrize(("body", "headers"), OVERRIDES, ids=range(len(OVERRIDES)))
def test_body_method_override_is_denied_whether_buffered_or_streamed(body, headers):
    assert decide_request(NO_DELETE, "POST /", body, headers).reason == "ambiguous"
    assert decide_request(compile_http_policy(POST), "POST /", body, headers).reason == "ambiguous"
    with pytest.raises(ActionRefusedError, match=r"could read|not a method's name"):
        stream_body(NO_DELETE, body, headers, 3)


def test_bodies_without_denied_override_are_allowed():
    for body, headers in [
        *encode_bodies("_method", "PUT"),
        *encode_bodies("payment_method", "DELETE"),
        *encode_bodies("note", '&_method=DELETE& name="_method" {"_method": "DELETE"}'),
        (b'{"a": {"_method": "DELETE"}}', JSON),
        (b"_method=DELETE", {"content-type": "application/octet-stream"}),
        (b"\xff{not json", JSON),
    ]:
        assert decide_request(NO_DELETE, "POST /", body, headers).effect == "allow", body


@pytest.mark.parametrize(("name", "policy"), [("_method", NO_DELETE), ("force", NO_FORCE)])
def test_parameter_after_large_file_aborts_upload(name, policy):
    for body, headers in encode_bodies(name, "DELETE", "x" * 300_000):
        with pytest.raises(ActionRefusedError) as raised:
            stream_body(policy, body, headers, 16384)
        assert raised.value.reason == "ambiguous"
    for body, headers in encode_bodies("title", "DELETE", "x" * 300_000):
        stream_body(policy, body, headers, 16384)


@pytest.mark.parametrize("name", ["force", "Force", "force[]", "[force]", "force.a"])
@pytest.mark.parametrize("when", ['"force" in query', 'query.exists(key, key == "force")'])
def test_query_condition_evaluates_body_parameters(name, when):
    policy = compile_http_policy(POST, {"effect": "deny", "when": when})
    for body, headers in encode_bodies(name, "1"):
        assert decide_request(policy, "POST /", body, headers).reason == "ambiguous", body
    for body, headers in encode_bodies("other", "1"):
        assert decide_request(policy, "POST /", body, headers).effect == "allow", body


def test_body_cannot_override_required_query_value():
    policy = compile_http_policy(f"{POST}, when: query.dry == '1'")
    for value, effect in [("0", "deny"), ("1", "allow")]:
        assert {decide_request(policy, "POST /?dry=1", *body).effect for body in encode_bodies("dry", value)} == {
            effect
        }


def test_closed_schema_or_condition_evaluates_query_parameters():
    schema = "schema: {properties: {title: {}}, additionalProperties: false}"
    for condition in (schema, "when: 'body.all(key, key == \"title\")'"):
        policy = compile_http_policy(f"{POST}, {condition}")
        assert decide_request(policy, "POST /?visibility=public", {"title": "a"}).reason == "ambiguous"
        assert decide_request(policy, "POST /", {"title": "a"}).effect == "allow"
    versioned = compile_http_policy(f"{POST}, {schema}, when: has(query.version)")
    assert decide_request(versioned, "POST /?version=1", {"title": "a"}).effect == "allow"
    assert decide_request(versioned, "POST /?version=1&visibility=public", {"title": "a"}).reason == "ambiguous"


def test_reading_one_query_key_does_not_exempt_others():
    policy = compile_http_policy(f"{POST}, when: 'has(query.page) && !has(body.order)'")
    for parameter in ("order", "order.size", "[order]"):
        assert decide_request(policy, f"POST /?page=1&{parameter}=9", {}).reason == "ambiguous"


def test_record_preserves_method_override_for_replay():
    action = build_http_request("POST /", b"_method=DELETE", FORM)
    event = event_builders.build_refused_event(
        action.format_summary(), decide(NO_DELETE, State(), action, 0).to_error(), action
    )
    assert decide(NO_DELETE, State(), reconstruct_action(event).action, 0).reason == "ambiguous"


def test_watched_parameter_count_is_limited():
    body = urlencode({f"key{index}": 1 for index in range(MAX_WATCHED_PARAMETERS + 1)}).encode()
    assert (
        decide_request(compile_http_policy(f"{POST}, when: size(query) >= 0"), "POST /", body, FORM).reason
        == "uninspectable"
    )


TEXT = st.text(alphabet='ab"\\{}[]:, ', max_size=6)


@settings(max_examples=200, derandomize=True)
@given(
    st.dictionaries(st.sampled_from("abc"), TEXT | st.dictionaries(TEXT, st.lists(TEXT, max_size=2))), st.integers(1, 9)
)
def test_json_scanner_equals_parser_for_any_chunk_size(document, chunk_bytes):
    body = json.dumps(document).encode()
    scanner = ParameterScanner(build_http_request("POST /", body), lambda name, in_json: name in ("a", "b"))
    for start in range(0, len(body), chunk_bytes):
        scanner.feed(body[start : start + chunk_bytes], may_end=True)
    expected = {(key, value if isinstance(value, str) else None) for key, value in document.items() if key != "c"}
    assert set(scanner.parameters) == expected
