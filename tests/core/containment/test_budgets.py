from hypothesis import given
from hypothesis import strategies as st

from tests.support.session import SimulatedSession

READ = {"name": "read", "hosts": ["a.test"], "trusted": True}
POST = {"name": "post", "hosts": ["a.test"], "methods": ["POST"], "class": "disclose", "trusted": True}
OK, SPENT = "rule-allows", "budget-spent"


def test_budget_counts_total_and_per_class():
    session = SimulatedSession({"http": [READ, POST], "budget": {"requests": 3, "disclose": 1}})
    assert [session.run_request(method, "a.test") for method in ("POST", "POST", "GET", "GET", "GET")] == [
        OK,
        SPENT,
        OK,
        OK,
        SPENT,
    ]


def test_bytes_out_counts_target_headers_and_body():
    session = SimulatedSession({"http": [READ, POST], "budget": {"bytesOut": "1Ki"}})
    assert session.run_request("POST", "a.test", {"a": "x" * 1024}) == SPENT
    assert [session.run_request("GET", f"a.test/{'x' * 300}", note="y" * 150) for _ in range(3)] == [OK, OK, SPENT]


def test_usage_of_other_job_pods_counts():
    session = SimulatedSession({"http": [READ], "budget": {"requests": 3}}, others_spent={"requests": {0: 2}})
    assert [session.run_request("GET", "a.test") for _ in range(2)] == [OK, SPENT]


def test_rule_limit_counts_each_batched_call_and_no_handshake():
    rule = {"name": "t", "hosts": ["a.test"], "mcp": {"tools": ["x"]}, "class": "read", "limit": {"requests": 3}}
    call, ping = ({"jsonrpc": "2.0", "id": 1, "method": m, "params": {"name": "x"}} for m in ("tools/call", "ping"))
    session = SimulatedSession({"http": [rule]})
    bodies = [[call, call], [call, call], call, call, ping]
    assert [session.run_request("POST", "a.test/mcp", body) for body in bodies] == [OK, SPENT, OK, SPENT, OK]


@given(st.lists(st.floats(0, 400), max_size=60))
def test_sliding_window_never_exceeds_limit_and_charges_expire(pauses):
    session = SimulatedSession({"http": [READ | {"limit": {"requests": 3, "per": "10m"}}]})
    allowed = []
    for delay in pauses:
        session.advance_clock(delay)
        if session.run_request("GET", "a.test") == OK:
            allowed.append(session.now)
        else:
            assert session.now - allowed[-3] < 610
    assert all(later - first >= 600 for first, later in zip(allowed, allowed[3:], strict=False))
    session.advance_clock(611)
    assert session.state.spent == {}


def test_session_and_task_expire_independently():
    session = SimulatedSession({"http": [READ], "session": {"expiresAfter": "2h"}}, {"expiresAfter": "1h"})
    reasons = []
    for _ in range(3):
        reasons.append(session.run_request("GET", "a.test"))
        session.advance_clock(3600)
    assert reasons == [OK, "task-expired", "session-expired"]
