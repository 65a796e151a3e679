import json

import pytest
from mcp_types import methods

from outgate.protocols.http.matchers.mcp import filter_listing
from outgate.state import State
from tests.support.policies import build_http_request, compile_http_policy, decide_request

ALLOWING = compile_http_policy(
    "mcp: {tools: [search, get_*], resources: ['file:///docs/**', 'wiki://pages/*'], prompts: [triage]}, class: read",
    "mcp: {tools: [send_email]}, when: 'size(mcp.arguments.to) <= 2', class: disclose, effect: approve",
    "mcp: {tools: [get_secret], resources: ['file:///docs/private/**']}, effect: deny",
)
DENYING = compile_http_policy(
    "methods: ['*'], class: write", "effect: deny, mcp: {tools: [get_secret], resources: ['file:///docs/private/**']}"
)
APPROVING = compile_http_policy(
    "effect: approve, class: write, mcp: {tools: [get_secret]}", "mcp: {tools: ['*']}, class: write"
)


def create_message(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def create_tool_call(name, **arguments):
    return create_message("tools/call", name=name, arguments=arguments)


@pytest.mark.parametrize(
    ("body", "effect", "class_"),
    [
        (create_tool_call("get_page"), "allow", "read"),
        (create_tool_call("send_email", to=["a"]), "approve", "disclose"),
        (create_tool_call("send_email", to=["a", "b", "c"]), "deny", None),
        (create_tool_call("delete"), "deny", None),
        ([create_tool_call("search"), create_tool_call("send_email", to=[])], "approve", "disclose"),
        (create_message("resources/read", uri="file:///docs/a%20b/é.md"), "allow", "read"),
        (create_message("resources/read", uri="wiki://pages/home"), "allow", "read"),
        (create_message("resources/read", uri="file:///docs/../etc/passwd"), "deny", None),
        (create_message("prompts/get", name="triage"), "allow", "read"),
        (create_message("prompts/get", name="search"), "deny", None),
        (create_message("completion/complete", ref={"type": "ref/prompt", "name": "other"}), "deny", None),
        (create_message("vendor/run"), "deny", None),
    ],
)
def test_each_tool_resource_and_prompt_is_evaluated(body, effect, class_):
    decision = decide_request(ALLOWING, "POST /mcp", body)
    assert (decision.effect, decision.class_) == (effect, class_)


def test_session_messages_skip_approval_and_argument_conditions():
    policy = compile_http_policy("mcp: {tools: [a]}, when: 'mcp.arguments.n == 1', class: write, effect: approve")
    for request in [
        ("POST /mcp", create_message("initialize")),
        ("POST /mcp", {"jsonrpc": "2.0", "id": 1, "result": {}}),
        ("GET /mcp", b"", {"accept": "text/event-stream"}),
        ("DELETE /mcp", b"", {"mcp-session-id": "1"}),
    ]:
        decision = decide_request(policy, *request)
        assert (decision.effect, decision.class_) == ("allow", "read"), request
    assert decide_request(policy, "DELETE /users/1", headers={"mcp-session-id": "1"}).effect == "deny"


def test_every_official_sdk_method_is_recognized():
    params = {"name": "a", "uri": "a:b", "ref": {"type": "ref/prompt", "name": "a"}, "notifications": {}}
    policy = compile_http_policy("mcp: {tools: ['*'], resources: ['*'], prompts: ['*']}, class: write")
    sdk_methods = {method for method, _ in (*methods.CLIENT_REQUESTS, *methods.CLIENT_NOTIFICATIONS)}
    assert "tools/call" in sdk_methods
    assert {
        method
        for method in sdk_methods
        if decide_request(policy, "POST /mcp", create_message(method, **params)).effect != "allow"
    } == set()


@pytest.mark.parametrize("policy", [ALLOWING, DENYING, APPROVING], ids=["allow", "deny", "approve"])
def test_variants_of_restricted_tool_are_not_allowed(policy):
    refused = create_tool_call("get_secret")
    bodies = [
        refused,
        *map(
            create_tool_call,
            ["get_Secret", "get_secret ", "get_secret\0", "get_\u017fecret", "get-secret", ["get_secret"]],
        ),
        [create_tool_call("search"), refused],
        {key: value for key, value in refused.items() if key not in ("id", "jsonrpc")},
        {**refused, "result": {}},
        {**refused, "method": "Tools/Call"},
        {**refused, "method": "ping", "Method": "tools/call"},
        {**create_tool_call("search"), "param\u017f": refused["params"]},
        {**refused, "params": ["get_secret"]},
        create_message("tools/call", name="search", Name="get_secret"),
        json.dumps(refused).replace('"arguments"', '"name": "search", "arguments"').encode(),
        f"{json.dumps(create_tool_call('search'))}\n{json.dumps(refused)}".encode(),
    ]
    for request in [
        *(("POST /mcp", body) for body in bodies),
        ("POST /mcp", refused, {"content-type": "text/plain"}),
        ("POST /mcp", create_tool_call("search"), {"mcp-name": "get_secret"}),
        ("POST /mcp", create_message("ping"), {"mcp-method": "tools/call"}),
        ("GET /mcp", refused, {"accept": "text/event-stream"}),
        ("GET /mcp?method=tools/call", b"", {"accept": "text/event-stream"}),
    ]:
        assert decide_request(policy, *request).effect != "allow", request


@pytest.mark.parametrize("policy", [ALLOWING, DENYING], ids=["allow", "deny"])
def test_variants_of_denied_resource_are_denied(policy):
    for uri in [
        *(
            f"file:///docs/{path}"
            for path in ("private/a", "x/../private/a", "%70rivate/a", "/private/a", "pri\tvate/a", "private?x")
        ),
        *(f"{start}/docs/private/a" for start in ("FILE://", "file:", "file://localhost", " file://")),
    ]:
        for body in [
            create_message("resources/read", uri=uri),
            create_message("resources/subscribe", uri=uri),
            create_message("subscriptions/listen", notifications={"resourceSubscriptions": [uri]}),
            create_message("subscriptions/listen", notifications={"resource_subscriptions": [uri]}),
        ]:
            assert decide_request(policy, "POST /mcp", body).effect == "deny", body


def test_argument_in_two_key_variants_is_ambiguous():
    assert (
        decide_request(ALLOWING, "POST /mcp", create_tool_call("send_email", to=["a"], TO=list("abc"))).reason
        == "ambiguous"
    )


def test_mcp_read_does_not_lower_class_of_rule_without_matcher():
    assert decide_request(DENYING, "POST /deploy", create_message("ping")).class_ == "write"


def test_websocket_cannot_bypass_deny_rule():
    policy = compile_http_policy("upgrade: true, class: write", "effect: deny, mcp: {tools: [a]}")
    assert decide_request(policy, "GET /mcp", upgrade=True).effect == "deny"


@pytest.mark.parametrize(
    ("field", "key", "retained", "hidden"),
    [
        ("tools", "name", ["search", "send_email"], ["get_secret", "delete", 7]),
        ("prompts", "name", ["triage"], ["other"]),
        ("resources", "uri", ["file:///docs/a"], ["file:///docs/private/a", "file:///etc/a"]),
        (
            "resourceTemplates",
            "uriTemplate",
            ["file:///{path}", "wiki://pages/{id}"],
            ["db://{table}", "file:///docs/private/{a}"],
        ),
    ],
)
def test_listing_omits_unconditionally_denied_items(field, key, retained, hidden):
    def create_listing(names):
        return {"jsonrpc": "2.0", "id": 1, "result": {field: [{key: name} for name in names], "nextCursor": "c"}}

    action = build_http_request("POST /mcp", create_message("tools/list"))
    assert json.loads(
        filter_listing(ALLOWING, State(), action, json.dumps(create_listing(hidden + retained)).encode())
    ) == create_listing(retained)
    for untouched in (json.dumps(create_listing(retained)).encode(), b"not json", b"\xff", b"[1]"):
        assert filter_listing(ALLOWING, State(), action, untouched) is untouched


def test_listing_request_sets_lists_flag():
    assert [
        part.lists
        for part in decide_request(
            ALLOWING, "POST /mcp", [create_message("tools/list"), create_tool_call("search")]
        ).parts
    ] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("pattern", "permitted", "refused"),
    [
        (
            "file:///docs/**",
            ["file:///docs/a", "file://localhost/docs/a", "file:/docs/a"],
            [
                *("file://docs/etc/passwd", "file:docs/a", "file:////docs/a", "file://localhostdocs/a"),
                *("file:///docs/..\\etc", "file:///docs/%2e%2e/etc", "file:///docs/..?a", "file:///docs/..#a"),
                "file:///Docs/a",
            ],
        ),
        ("file://docs/**", ["file://docs/a"], ["file:///docs/a"]),
        ("wiki://pages/**", ["wiki://pages/a?b=c"], ["wiki:pages/a", "wiki:///pages/a", "wiki://pages@evil/a"]),
        ("https://docs.*/**", ["https://docs.test/a"], ["https://docs.test@evil.test/a"]),
        ("wiki://**", ["wiki://pages/a", "wiki:///a"], ["file:///a"]),
    ],
)
def test_uri_is_allowed_only_if_each_component_matches(pattern, permitted, refused):
    policy = compile_http_policy({"mcp": {"resources": [pattern]}})
    uris = permitted + refused
    assert [
        uri
        for uri in uris
        if decide_request(policy, "POST /mcp", create_message("resources/read", uri=uri)).effect == "allow"
    ] == permitted


@pytest.mark.parametrize(
    ("pattern", "uris"),
    [
        ("file:///keys/**", ["file://host/keys/a", "file:\\\\\\keys\\a", "/keys/a", "file:///KEYS#a", "file://keys/a"]),
        (
            "https://vault.test/**",
            [f"https:{host}/a" for host in ("//u:p@vault.test", "//VAULT.test.:443", "vault.test", "//v%61ult.test")],
        ),
    ],
)
def test_lenient_variants_of_denied_uri_are_denied(pattern, uris):
    policy = compile_http_policy({"mcp": {"resources": ["*"]}}, {"effect": "deny", "mcp": {"resources": [pattern]}})
    assert {decide_request(policy, "POST /mcp", create_message("resources/read", uri=uri)).reason for uri in uris} == {
        "rule-denies"
    }
    assert (
        decide_request(policy, "POST /mcp", create_message("resources/read", uri="https://other.test/keys")).effect
        == "allow"
    )
