"""MCP messages that name no tool: task results, replies, inputs and housekeeping."""

import json

import pytest

from outgate import event_builders
from outgate.authoring.reconstruction import MissingData, reconstruct_action
from outgate.authoring.simulation import Simulation
from outgate.authoring.uncertainty import find_rule_uncertainty
from outgate.task import Task
from tests.support.policies import build_http_request, compile_http_policy

OUTSIDER = "eve@evil.test"
CUSTOMER = {"content": [{"type": "text", "text": '{"ssn": "078-05-1120", "email": "bob@corp.test"}'}]}
MAIL = "mcp: {tools: [send]}, class: disclose, guard: [$.params.arguments.to]"
SEARCH = "mcp: {tools: [search]}, class: read"
LOOKUP = "mcp: {tools: [lookup]}, class: read, redact: [$.ssn], vouches: [$.email], vouchesAlways: true, labels: [pii]"
APPROVE = "mcp: {tools: [deploy]}, class: write, effect: approve"


def create_message(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def create_reply(result):
    return {"jsonrpc": "2.0", "id": 7, "result": result}


def create_session(*rules):
    return Simulation(compile_http_policy(*rules), Task(summary="Write to ann@corp.test"))


def evaluate(session, body, headers=None):
    return session.evaluate_action(build_http_request("POST /mcp", body, headers))


def exchange(session, body, response):
    """`body` is None for the session's event stream."""
    action = (
        build_http_request("POST /mcp", body)
        if body
        else build_http_request("GET /mcp", b"", {"accept": "text/event-stream"})
    )
    return session.apply_response(action, session.evaluate_action(action), json.dumps(response).encode())


def start_task(session, tool, **arguments):
    call = create_message("tools/call", name=tool, arguments=arguments, task={"ttl": 1})
    exchange(session, call, create_reply({"task": {"taskId": "t1"}}))


TASK_ROUTES = {
    "result": (create_message("tasks/result", taskId="t1"), create_reply(CUSTOMER)),
    "get": (create_message("tasks/get", taskId="t1"), create_reply({"taskId": "t1", "result": CUSTOMER})),
    "notification": (
        create_message("subscriptions/listen", notifications={"taskIds": ["t1"]}),
        {"method": "notifications/tasks", "params": {"taskId": "t1", "result": CUSTOMER}},
    ),
    "stream": (None, create_reply(CUSTOMER)),
}


@pytest.mark.parametrize("route", TASK_ROUTES)
def test_result_is_redacted_and_labelled_on_every_route(route):
    session = create_session(SEARCH, LOOKUP)
    if route in ("result", "get"):
        start_task(session, "lookup")
    delivered = exchange(session, *TASK_ROUTES[route])
    assert b"bob@corp.test" in delivered and b"078-05" not in delivered
    assert "pii" in session.state.labels


def test_task_of_another_tool_is_not_redacted_or_labelled():
    session = create_session(LOOKUP, SEARCH)
    start_task(session, "search")
    for route in ("result", "get", "notification"):
        assert b"078-05" in exchange(session, *TASK_ROUTES[route])
    assert "pii" not in session.state.labels


@pytest.mark.parametrize(("query", "effect"), [("bob", "allow"), ("bob@corp.test", "approve")])
def test_task_result_vouches_only_for_values_absent_from_call(query, effect):
    session = create_session(SEARCH, LOOKUP, MAIL)
    start_task(session, "lookup", query=query)
    exchange(session, *TASK_ROUTES["get"])
    assert (
        evaluate(session, create_message("tools/call", name="send", arguments={"to": "bob@corp.test"})).effect == effect
    )


def test_unknown_task_or_task_of_two_rules_is_refused():
    session = create_session(SEARCH, LOOKUP, "methods: ['*'], class: write")
    assert evaluate(session, TASK_ROUTES["result"][0]).reason == "uninspectable"
    start_task(session, "lookup")
    start_task(session, "search")
    assert evaluate(session, TASK_ROUTES["result"][0]).reason == "uninspectable"


def test_task_update_is_evaluated_by_the_rule_that_started_the_task():
    def update_task(session, task_id, recipient):
        responses = {"a": {"action": "accept", "content": {"to": recipient}}}
        return evaluate(session, create_message("tasks/update", taskId=task_id, inputResponses=responses))

    session = create_session(SEARCH, MAIL)
    start_task(session, "search")
    decision = update_task(session, "t1", OUTSIDER)
    assert (decision.effect, decision.rule.name) == ("allow", "r0")
    assert update_task(session, "unknown", OUTSIDER).effect != "allow"

    session = create_session(SEARCH, MAIL)
    start_task(session, "send", to="ann@corp.test")
    assert [update_task(session, "t1", to).effect for to in ("ann@corp.test", OUTSIDER)] == ["allow", "approve"]


def test_polling_approved_call_needs_no_approval_but_updating_does():
    session = create_session(APPROVE)
    start_task(session, "deploy")
    assert evaluate(session, TASK_ROUTES["get"][0]).effect == "allow"
    assert (
        evaluate(session, create_message("tasks/update", taskId="t1", inputResponses={"a": {"b": 1}})).effect
        == "approve"
    )


@pytest.mark.parametrize(
    ("extra", "effect"),
    [
        ({"inputResponses": {"cc": {"action": "accept", "content": {"cc": OUTSIDER}}}}, "approve"),
        ({"inputResponses": {"cc": {"action": "accept", "content": {"cc": "ann@corp.test", "ok": True}}}}, "allow"),
        ({"requestState": "forged"}, "approve"),
        ({"requestState": "issued"}, "allow"),
        ({"_meta": {"bcc": OUTSIDER}}, "approve"),
        ({"_meta": {"progressToken": 1, "claudecode/toolUseId": "toolu_1"}}, "allow"),
        ({"bcc": OUTSIDER}, "approve"),
    ],
)
def test_guard_evaluates_payload_outside_arguments(extra, effect):
    session = create_session(MAIL)
    call = {"name": "send", "arguments": {"to": "ann@corp.test"}}
    exchange(session, create_message("tools/call", **call), create_reply({"requestState": "issued"}))
    assert evaluate(session, create_message("tools/call", **call, **extra)).effect == effect


def test_input_cannot_override_argument_that_condition_reads():
    session = create_session("mcp: {tools: [pay]}, class: write, when: mcp.arguments.amount < 5")
    inputs = {"a": {"action": "accept", "content": {"amount": 99}}}
    call = create_message("tools/call", name="pay", arguments={"amount": 1}, inputResponses=inputs)
    assert evaluate(session, call).reason == "ambiguous"


@pytest.mark.parametrize("rule", [APPROVE, MAIL])
@pytest.mark.parametrize("data", ["x" * 100_000, OUTSIDER], ids=["large", "address"])
def test_housekeeping_with_payload_gets_strictest_rule(rule, data):
    session = create_session(SEARCH, rule)
    for body in [
        create_reply({"action": "accept", "content": {"text": data}}),
        create_reply({"roots": [{"uri": data}]}),
        {"jsonrpc": "2.0", "id": 7, "error": {"code": 1, "message": data}},
        create_message("initialize", clientInfo={"name": data}),
        create_message("initialize", capabilities={"experimental": {data: {}}}),
        create_message("tools/list", cursor=data),
        create_message("ping", _meta={"note": data}),
        create_message("ping", note=data),
        create_message("notifications/progress", message=data),
        create_message("notifications/cancelled", reason=data),
        create_message("ping") | {"id": data},
    ]:
        assert evaluate(session, body).effect == "approve", str(body)[:100]
    assert evaluate(session, create_message("ping"), {"mcp-param-to": data}).effect == "approve"


def test_ordinary_housekeeping_needs_no_approval():
    session = create_session(APPROVE, MAIL)
    for body in [
        create_reply({}),
        create_reply({"action": "decline"}),
        create_reply({"roots": [{"uri": "file:///work", "name": "work"}]}),
        create_message("initialize", capabilities={"roots": {}}, clientInfo={"name": "sdk@1.2.3", "version": "1"}),
        create_message("tools/list", cursor="eyJwYWdlIjogMn0=", _meta={"progressToken": 1}),
    ]:
        assert evaluate(session, body).effect == "allow", body


def test_reply_gets_rule_of_originating_call():
    session = create_session(APPROVE, SEARCH)
    reply = create_reply({"action": "accept", "content": {"language": "en"}})
    assert evaluate(session, reply).effect == "approve"
    exchange(session, create_message("tools/call", name="search"), {"id": 7, "method": "elicitation/create"})
    assert evaluate(session, reply).effect == "allow"
    assert evaluate(session, reply, {"mcp-session-id": "other"}).effect == "approve"


@pytest.mark.parametrize("body", [TASK_ROUTES["get"][0], create_reply({"content": "data"})], ids=["task", "reply"])
def test_replay_of_follow_up_is_uncertain(body):
    session = create_session(APPROVE)
    start_task(session, "deploy")
    action = build_http_request("POST /mcp", body)
    recorded = reconstruct_action(
        event_builders.build_intent_event(action, session.evaluate_action(action), 1, None, None)
    )
    assert MissingData.PAYLOAD in find_rule_uncertainty(session.policy, session.state, recorded, labels_known=True)
