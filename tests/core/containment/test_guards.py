import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.containment import vouched_values
from outgate.containment.jsonpath import iterate_leaves
from outgate.containment.token_match import is_in_task, is_token_in, split_tokens
from outgate.policy.findings import PolicyError
from outgate.task import Task
from tests.support.session import SimulatedSession

TASK_ADDRESS, UNVOUCHED_ADDRESS = "bob@corp.example", "eve@evil.example"


def create_mail_session(*guard, **fields):
    rule = {"name": "mail", "hosts": ["mail.test"], "methods": ["POST"], "class": "disclose", "guard": list(guard)}
    session = SimulatedSession(
        {"http": [rule | fields]}, {"summary": f"Write to {TASK_ADDRESS}, please.", "params": {"account": 42}}
    )
    session.add_labels("untrusted")
    return session


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("mail.test", {"to": [TASK_ADDRESS], "cc": None}),
        ("mail.test", {"to": TASK_ADDRESS, "text": f"Ask {UNVOUCHED_ADDRESS}"}),
        ("mail.test", {"to": [42, 42.0, "42"]}),
        ("mail.test", b"to=bob%40corp.example"),
        (f"mail.test?to={TASK_ADDRESS}", None),
    ],
)
def test_values_from_task_need_no_approval(url, body):
    assert create_mail_session("$.to[*]", "$.cc[*].email").run_request("POST", url, body) == "rule-allows"


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("mail.test", {"to": [TASK_ADDRESS, UNVOUCHED_ADDRESS]}),
        ("mail.test", {"to": [f"{TASK_ADDRESS},{UNVOUCHED_ADDRESS}"]}),
        ("mail.test", {"to": ["corp.example"]}),
        ("mail.test", {"to": [TASK_ADDRESS], "cc": UNVOUCHED_ADDRESS}),
        ("mail.test", {"to": [TASK_ADDRESS], "cc": [UNVOUCHED_ADDRESS]}),
        ("mail.test", {"to": [TASK_ADDRESS], "cc": {"email": UNVOUCHED_ADDRESS}}),
        ("mail.test", {"to": [TASK_ADDRESS], "CC": [{"Email": UNVOUCHED_ADDRESS}]}),
        ("mail.test", {"to": [TASK_ADDRESS], "TO": [UNVOUCHED_ADDRESS]}),
        ("mail.test", {"to": [[UNVOUCHED_ADDRESS], TASK_ADDRESS]}),
        ("mail.test", [{"to": [UNVOUCHED_ADDRESS]}]),
        ("mail.test", {"text": "no recipient at all"}),
        ("mail.test", f"to={UNVOUCHED_ADDRESS}&to={TASK_ADDRESS}".encode()),
        ("mail.test", f"to={TASK_ADDRESS}&a=b;to={UNVOUCHED_ADDRESS}".encode()),
        ("mail.test", f"to={TASK_ADDRESS}&to[]={UNVOUCHED_ADDRESS}".encode()),
        ("mail.test", f"to={TASK_ADDRESS}&cc[0][email]={UNVOUCHED_ADDRESS}".encode()),
        (f"mail.test?To={UNVOUCHED_ADDRESS}", {"to": [TASK_ADDRESS]}),
    ],
)
def test_unvouched_value_is_detected_in_any_shape_or_key_variant(url, body):
    assert create_mail_session("$.to[*]", "$.cc[*].email").run_request("POST", url, body) in ("unvouched", "ambiguous")


def test_unparsable_guarded_body_is_refused():
    assert (
        create_mail_session("$.to").run_request("POST", "mail.test", b"<to/>", content_type="text/xml")
        == "uninspectable"
    )


def test_guard_evaluates_each_mcp_call_and_skips_handshake():
    def create_call(to):
        return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "send", "arguments": {"to": to}}}

    session = create_mail_session("$.params.arguments.to", mcp={"tools": ["send"]})
    bodies = [
        {"jsonrpc": "2.0", "id": 0, "method": "ping"},
        create_call(TASK_ADDRESS),
        [create_call(TASK_ADDRESS), create_call(UNVOUCHED_ADDRESS)],
    ]
    assert [session.run_request("POST", "mail.test/mcp", body) for body in bodies] == [
        "rule-allows",
        "rule-allows",
        "unvouched",
    ]


def test_guard_does_not_satisfy_other_flows_or_approve_rules():
    session = create_mail_session("$.to")
    session.add_labels("sensitive")
    assert session.decide_request("POST", "mail.test", {"to": TASK_ADDRESS}).flows == ("sensitive-then-sink",)
    assert (
        create_mail_session("$.to", effect="approve").run_request("POST", "mail.test", {"to": TASK_ADDRESS})
        == "rule-needs-approval"
    )


def test_evicted_vouched_value_is_unvouched():
    session = create_mail_session("$.to")
    session.state.memory.add_vouched_values("", [UNVOUCHED_ADDRESS], "GET /contacts")
    assert session.run_request("POST", "mail.test", {"to": UNVOUCHED_ADDRESS}) == "rule-allows"
    session.state.memory.add_vouched_values("", map(str, range(vouched_values.MAX_VOUCHED_VALUES)), "GET /contacts")
    assert session.run_request("POST", "mail.test", {"to": UNVOUCHED_ADDRESS}) == "unvouched"


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        (TASK_ADDRESS, f"Mail {TASK_ADDRESS}.", True),
        (TASK_ADDRESS, f"Bob <{TASK_ADDRESS}>, Al", True),
        (TASK_ADDRESS, f"to '{TASK_ADDRESS}'!", True),
        (TASK_ADDRESS, f"a@b.example,{TASK_ADDRESS}", True),
        ("Le Marais", "Book Le Marais? Yes", True),
        (TASK_ADDRESS, f"jim{TASK_ADDRESS}", False),
        (TASK_ADDRESS, f"jim.{TASK_ADDRESS}", False),
        (TASK_ADDRESS, f"o'{TASK_ADDRESS}", False),
        (TASK_ADDRESS, f"{TASK_ADDRESS}.au", False),
        (TASK_ADDRESS, TASK_ADDRESS.upper(), False),
        ("corp.example", TASK_ADDRESS, False),
        ("10", "pay 10.50 or 10,000 or 2010 at 10:30", False),
    ],
)
def test_value_matches_only_as_complete_token(value, text, expected):
    assert is_token_in(value, text) is expected


@given(st.text("ab1@.,' <>\n", max_size=16).filter(bool))
def test_field_vouches_only_for_complete_tokens(field):
    assert all(token == field or is_token_in(token, field) for token in split_tokens(field))


@pytest.mark.parametrize(
    ("guard", "body"),
    [
        ("$.to", {"to": {UNVOUCHED_ADDRESS: TASK_ADDRESS}}),
        ("$.to[*]", {"to": {UNVOUCHED_ADDRESS: TASK_ADDRESS}}),
        ("$.to", {"to": [TASK_ADDRESS, {UNVOUCHED_ADDRESS: None}]}),
        ("$.to.email", f"to[email]={TASK_ADDRESS}&To.Email={UNVOUCHED_ADDRESS}".encode()),
    ],
)
def test_address_in_key_or_dotted_parameter_is_guarded(guard, body):
    assert create_mail_session(guard).run_request("POST", "mail.test", body) == "unvouched"
    assert create_mail_session(guard).run_request("POST", "mail.test", {"to": {"email": TASK_ADDRESS}}) == "rule-allows"


def test_guard_reads_graphql_arguments_and_ignores_unused_variable():
    session = create_mail_session("$.arguments.to", graphql={"mutations": ["send"]})
    queries = ["mutation ($to: String) { send(to: $to) }", f'mutation {{ send(to: "{UNVOUCHED_ADDRESS}") }}']
    reasons = [
        session.run_request("POST", "mail.test/graphql", {"query": q, "variables": {"to": TASK_ADDRESS}})
        for q in queries
    ]
    assert reasons == ["rule-allows", "unvouched"]
    with pytest.raises(PolicyError, match=r"write \$\.arguments"):
        create_mail_session("$.variables.to", graphql={"mutations": ["send"]})


@pytest.mark.parametrize(
    ("number", "summary", "vouched"),
    [
        (98.7, "Pay $98.70.", True),
        (12, "We spent 12.00 in total", True),
        (42, "Fix #42", True),
        (98, "Pay $98.70", False),
        (1, "Pay $1,000", False),
        (10, "Pay 100", False),
        (42, "See page#42", False),
        (-42, "Fix #42", False),
    ],
)
def test_number_matches_task_in_prose_formats(number, summary, vouched):
    (value,) = iterate_leaves(number)
    assert is_in_task(value, Task(summary=summary)) is vouched


@pytest.mark.parametrize("value", ["https://corp.example/" + "a" * 3000, "\u5c71\u7530" * 100, "\ud800"], ids=len)
def test_long_or_non_ascii_value_is_vouched_exactly(value):
    session = create_mail_session("$.to")
    session.state.memory.add_vouched_values("", [value], "GET /contacts")
    assert [session.run_request("POST", "mail.test", {"to": to}) for to in (value, value + "x")] == [
        "rule-allows",
        "unvouched",
    ]


def test_too_many_guarded_values_are_refused():
    assert create_mail_session("$.to").run_request("POST", "mail.test", {"to": list(range(100_000))}) == "uninspectable"
