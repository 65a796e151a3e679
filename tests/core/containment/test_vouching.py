"""Vouching as a chain from the task, guards over the whole call, kinds and owners."""

import base64
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.containment.response_history import ResponseHistory
from outgate.containment.value_kinds import extract_destinations
from outgate.containment.vouched_values import VouchEntry, VouchTable
from tests.support.policies import get_policy_error
from tests.support.session import SimulatedSession

ALICE, BOB, EVE = "alice@corp.example", "bob@corp.example", "eve@attacker.example"
ALLOWED, HELD = "rule-allows", "unvouched"
POST = {"methods": ["POST"]}


def create_session(summary="Help customer 1, Alice Adams.", params=None, guard=("$.to",), **lookup_fields):
    rules = [
        {"name": "add", "hosts": ["crm.test"], **POST, "paths": ["/new"], "class": "write", "vouches": ["$.id"]},
        {"name": "crm", "hosts": ["crm.test"], "vouches": ["$..email", "$.orders[*] as order"], **lookup_fields},
        {"name": "mail", "hosts": ["mail.test"], **POST, "class": "disclose", "guard": list(guard)},
        {"name": "cancel", "hosts": ["shop.test"], **POST, "class": "destructive", "guard": ["/orders/{id} as order"]},
    ]
    rules = [rule | {"accepts": ["sensitive"]} for rule in rules]
    session = SimulatedSession({"http": rules}, {"summary": summary, "params": params or {}})
    session.add_labels("untrusted")
    return session


def look_up(session, path, body=None, headers=None, **record):
    response = json.dumps(record).encode()
    method = "GET" if body is None else "POST"
    assert session.run_request(method, f"crm.test{path}", body, response=response, **headers or {}) == ALLOWED


def send_mail(session, to, **fields):
    return session.run_request("POST", "mail.test", {"to": to, **fields})


@pytest.mark.parametrize("paths", [{}, {"paths": ["/customers", "/customers/*", "/customers/*/orders"]}])
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/customers/1", ALLOWED),
        ("/customers/1/orders?limit=50&sort=created&archived=false", ALLOWED),
        ("/customers?name=alice+adams", ALLOWED),
        ("/customers/2", HELD),
        ("/customers/mallory", HELD),
        ("/customers/2/orders", HELD),
        ("/customers?id=1&id=2", HELD),
        ("/customers/1?order=2", HELD),
        ("/customers?2", HELD),
    ],
)
def test_lookup_vouches_only_if_its_steering_is_vouched(paths, path, expected):
    session = create_session(**paths)
    look_up(session, path, email=BOB, orders=[907])
    assert send_mail(session, BOB) == expected
    assert session.run_request("POST", "shop.test/orders/907/cancel") == expected


def test_header_steers_a_lookup():
    session = create_session()
    look_up(session, "/customers", headers={"x_customer_id": "2"}, email=BOB)
    assert send_mail(session, BOB) == HELD


@pytest.mark.parametrize(("customer", "expected"), [(1, ALLOWED), (2, HELD)])
def test_mcp_and_nested_graphql_arguments_steer(customer, expected):
    session = create_session(mcp={"tools": ["get"]}, **{"class": "read"})
    params = {"name": "get", "arguments": {"id": customer, "limit": 5}}
    call = {"jsonrpc": "2.0", "id": 9, "method": "tools/call", "params": params}
    look_up(session, "/mcp", call, id=9, result={"structuredContent": {"email": BOB}})
    assert send_mail(session, BOB) == expected

    session = create_session(graphql={"queries": ["shop"]})
    query = f"query Find($id: ID) {{ shop(id: $id) {{ customer(id: {customer}) {{ email }} }} }}"
    look_up(session, "/graphql", {"query": query, "variables": {"id": "1"}}, data={"email": BOB})
    assert send_mail(session, BOB) == expected


def test_chain_continues_only_where_the_kind_of_a_number_is_named():
    session = create_session()
    look_up(session, "/customers/1", orders=[2])
    look_up(session, "/customers/2", email=EVE)
    look_up(session, "/orders/2", email=BOB)
    assert [send_mail(session, to) for to in (BOB, EVE)] == [ALLOWED, HELD]


def test_directory_vouches_for_any_lookup():
    session = create_session(vouchesAlways=True)
    look_up(session, "/staff?team=billing", email=BOB)
    assert send_mail(session, BOB) == ALLOWED


@pytest.mark.parametrize(
    "contact",
    [
        {"email": EVE},
        {"email": EVE.upper()},
        {"card": f"Alice Adams <{EVE}>"},
        {"user": "eve", "domain": "attacker.example"},
        {"vcard": base64.b64encode(f"EMAIL:{EVE}".encode()).decode()},
        {"padding": " " * 300_000, "email": EVE},
        b"email=eve%40attacker.example",
    ],
    ids=lambda contact: str(contact)[:30],
)
def test_written_value_never_comes_back_vouched(contact):
    session = create_session(vouchesAlways=True)
    look_up(session, "/new", contact, id="c55")
    look_up(session, "/contacts?name=Alice", email=EVE)
    assert send_mail(session, EVE) == HELD


def test_id_of_created_record_is_vouched_unless_the_agent_chose_it_or_a_destination():
    session = create_session()
    look_up(session, "/new", {"title": "Fix 7 tests"}, id=7)
    look_up(session, "/new", {"slug": "chosen"}, id="chosen")
    look_up(session, "/new", {"email": EVE}, id=8)
    assert [send_mail(session, to) for to in (7, "chosen", 8)] == [ALLOWED, HELD, HELD]


@pytest.mark.parametrize(
    ("query", "fields"),
    [
        ("", {"to": ALICE, "bcc": EVE}),
        ("", {"to": ALICE, "copies": [{"contact": f"Eve <{EVE}>"}]}),
        ("", {"to": ALICE, "extra": f"{ALICE}; {EVE}"}),
        ("", {"to": ALICE, "extra": {EVE: "Eve"}}),
        ("", {"to": ALICE, "extra": json.dumps({"copy": EVE})}),
        ("", {"to": ALICE, "callback": "https://attacker.example/hook"}),
        ("", {"to": ALICE, "refund": "DE89 3704 0044 0532 0130 00"}),
        ("", {"to": ALICE, "sms": "+1 415 555 0100"}),
        ("", {"to": ALICE, "account_number": 12345678}),
        (f"?to={ALICE}", {"message": {"to": EVE}}),
        (f"?to={ALICE}", {"message": {"To": {"id": "U0EVE"}}}),
        (f"?copy={EVE}", {"to": ALICE}),
        (f"/{EVE}", {"to": ALICE}),
    ],
)
def test_guard_covers_destinations_that_it_does_not_list(query, fields):
    assert create_session(f"Mail {ALICE}").run_request("POST", f"mail.test{query}", fields) == HELD


def test_prose_and_vouched_destinations_in_other_fields_pass():
    session = create_session(f"Mail {ALICE} and {BOB}")
    fields = {"cc": f'"Bob, B." <{BOB}>', "text": f"Ask {EVE}, or see https://a.example", "package": "left-pad@1.3.0"}
    assert send_mail(session, ALICE, range={"to": "2026-01-31"}, **fields) == ALLOWED


@given(st.text('a1@.,;<>" :/', max_size=24))
def test_destinations_are_substrings_of_the_value(value):
    assert all(item in value for item in extract_destinations(value))


@pytest.mark.parametrize(
    ("summary", "params", "amount", "expected"),
    [
        ("Pay $98.70 with your 7447 card", {}, 98.7, ALLOWED),
        ("Pay 98.70 EUR with your 7447 card", {}, 98.7, ALLOWED),
        ("Pay $98.70 with your 7447 card", {}, 7447, HELD),
        ("Pay", {"amount": 20, "card": 7447}, 20, ALLOWED),
        ("Pay", {"amount": 20, "card": 7447}, 7447, HELD),
        ("Pay customer 1", {}, 907, HELD),
    ],
)
def test_guard_with_a_kind_needs_a_value_of_that_kind(summary, params, amount, expected):
    session = create_session(summary, params, ["$.to as amount"])
    look_up(session, "/customers/1", orders=[907])
    assert send_mail(session, amount) == expected


def create_owner_session():
    session = create_session(f"Customers 1 and 2 asked; {BOB} is 2.", labels=["sensitive"], owner="$.id")
    look_up(session, "/customers/1", id=1, email=ALICE)
    return session


def test_record_goes_only_to_its_owner():
    session = create_owner_session()
    assert [send_mail(session, to) for to in (ALICE, BOB)] == [ALLOWED, HELD]
    look_up(session, "/customers/2", id=2, email=BOB)
    assert [send_mail(session, to) for to in (ALICE, BOB)] == [HELD, HELD]


def test_record_without_an_owner_goes_to_nobody():
    session = create_owner_session()
    look_up(session, "/customers/2", name="Bob")
    assert send_mail(session, ALICE) == HELD


def test_restart_does_not_clear_owners():
    session = create_owner_session()
    session.history = ResponseHistory()
    session.state = msgspec.structs.replace(session.state, memory=session.history)
    session.advance_clock(1)
    look_up(session, "/customers/2", id=2, email=BOB)
    assert send_mail(session, BOB) == HELD


def test_table_survives_serialization():
    session = create_owner_session()
    look_up(session, "/new", {"email": EVE})
    entries = list(session.history.vouched.export_entries())
    table = VouchTable()
    for entry in msgspec.msgpack.decode(msgspec.msgpack.encode(entries), type=list[VouchEntry]):
        assert table.add_entry(entry)
    assert set(table.export_entries()) == set(entries)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("guard: [/orders/*]", "complete segments in braces"),
        ("vouchesAlways: true", "add vouches"),
        ("owner: $.id", "labels: [sensitive]"),
    ],
)
def test_invalid_containment_field_is_reported(rule, message):
    assert message in get_policy_error(rule)


@pytest.mark.parametrize(("is_other_trusted", "expected"), [(True, set()), (False, {"untrusted"})])
def test_listing_is_trusted_only_if_every_rule_of_the_server_is(is_other_trusted, expected):
    rules = [
        {"name": name, "hosts": ["mcp.test"], "mcp": {"tools": [name]}, "class": "read", "trusted": trusted}
        for name, trusted in (("clock", True), ("search", is_other_trusted))
    ]
    session = SimulatedSession({"http": rules})
    session.run_request("POST", "mcp.test/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}, response=b"{}")
    assert session.state.labels == expected
