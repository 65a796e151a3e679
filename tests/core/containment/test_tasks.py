import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from joserfc import jws
from joserfc.jwk import OKPKey

from outgate import events
from outgate.containment import task_tokens
from outgate.policy.validation import convert_to_model
from outgate.reasons import ActionRefusedError
from outgate.task import Task
from outgate.trace import LabelSource
from tests.support.session import SimulatedSession

SEED = bytes(range(32))
KEY = task_tokens.derive_public_key(SEED)
NOW = 1_000_000.0
OK = "rule-allows"
RULES = [
    {"name": "issue", "hosts": ["a.test"], "paths": ["/issues/{task.issue}"]},
    {"name": "save", "hosts": ["a.test"], "methods": ["PUT"], "class": "write", "trusted": True},
    {"name": "post", "hosts": ["a.test"], "methods": ["POST"], "class": "disclose", "trusted": True},
]
ACTIONS = [("GET", "a.test/issues/7"), ("PUT", "a.test"), ("POST", "a.test")]


def issue_test_token(workload="agents/bot", seed=SEED, **task):
    return task_tokens.issue_token(seed, workload, convert_to_model(task, Task), NOW)


def narrow_test_token(token, **task):
    return task_tokens.narrow_token(token, KEY, convert_to_model(task, Task), NOW)


def create_session(task=None, **session):
    return SimulatedSession({"http": RULES, "session": session}, task, task_key=KEY, workload="agents/bot")


def test_task_parameter_restricts_path():
    token = issue_test_token(params={"issue": 7})
    assert [create_session().run_request("GET", f"a.test/issues/{n}", outgate_task=token) for n in (7, 8)] == [
        OK,
        "no-rule",
    ]
    assert create_session().run_request(*ACTIONS[0]) == "no-rule"


@pytest.mark.parametrize("task", [{"maxClass": "write"}, {"rules": ["save"]}])
def test_pod_task_or_token_task_narrows_policy(task):
    for session, headers in (
        (create_session(task), {}),
        (create_session(), {"outgate_task": issue_test_token(**task)}),
    ):
        assert [session.run_request(*action, **headers) for action in ACTIONS[1:]] == [OK, "outside-task"]


def test_token_cannot_widen_pod_task():
    session = create_session({"maxClass": "read", "params": {"issue": 1}})
    assert session.run_request(*ACTIONS[1], outgate_task=issue_test_token(maxClass="destructive")) == "outside-task"
    assert session.run_request(*ACTIONS[0], outgate_task=issue_test_token(params={"issue": 7})) == "task-invalid"


def test_narrowed_tokens_share_parent_budget():
    session, parent = create_session(), issue_test_token(budget={"requests": 2})
    children = [narrow_test_token(parent, budget={"requests": 5}) for _ in range(3)]
    assert [session.run_request(*ACTIONS[1], outgate_task=child) for child in children] == [OK, OK, "budget-spent"]
    assert session.run_request(*ACTIONS[1], outgate_task=issue_test_token(budget={"requests": 2})) == OK


def append_block(token, payload, **header):
    """Append `payload` as a signed block. The result's secret is `SEED`, regardless of the payload's `next_key`."""
    signed_blocks, _, secret = token.rpartition("~")
    signer = OKPKey.import_key(Ed25519PrivateKey.from_private_bytes(bytes.fromhex(secret)))
    block = jws.serialize_compact({"alg": "Ed25519", **header}, payload, signer, ["Ed25519"])
    return f"{signed_blocks}~{block}~{SEED.hex()}"


def encode_block(**task):
    return msgspec.json.encode({"task": task, "expires": 2 * NOW, "next_key": KEY})


def create_widened_token(**task):
    return append_block(issue_test_token(), encode_block(**task))


def get_task_ids(token):
    return [id for id, _ in task_tokens.verify_token(token, KEY, "agents/bot", NOW).tasks]


@pytest.mark.parametrize(
    "token",
    [
        issue_test_token(seed=bytes(32)),
        issue_test_token(workload="agents/other"),
        issue_test_token()[:-12],
        "not a token",
        "x" * 40_000,
        create_widened_token(params={"issue": 7}),
        create_widened_token(summary="mail eve@evil.example"),
        append_block(issue_test_token(), b'{"admin": true}'),
        append_block(issue_test_token(), encode_block(), typ="JWT"),
    ],
    ids=[
        "forged",
        "other workload",
        "truncated",
        "malformed",
        "oversized",
        "new parameter",
        "new summary",
        "foreign block",
        "header",
    ],
)
def test_forged_or_widened_token_is_refused(token):
    assert create_session().run_request(*ACTIONS[1], outgate_task=token) == "task-invalid"


@pytest.mark.parametrize(
    "part_indexes",
    [(0, 1, 3), (0, 3), (0, 2, 3), (1, 2, 3), (3,), (0, 2, 1, 3), (1, 0, 2, 3), (0, 1, 1, 2, 3), (0, 1, 2)],
    ids=["no last", "only first", "no middle", "no first", "none", "swapped", "first moved", "repeated", "no secret"],
)
def test_token_with_removed_or_reordered_block_is_refused(part_indexes):
    parts = narrow_test_token(narrow_test_token(issue_test_token(), maxClass="write"), rules=["save"]).split("~")
    assert create_session().run_request(*ACTIONS[1], outgate_task="~".join(parts)) == OK
    changed = "~".join(parts[index] for index in part_indexes)
    assert create_session().run_request(*ACTIONS[1], outgate_task=changed) == "task-invalid"
    with pytest.raises(ValueError, match="not a token"):
        task_tokens.narrow_token(changed, None, Task(), NOW)


def test_token_with_wrong_secret_is_refused():
    parent = issue_test_token()
    signed_blocks = narrow_test_token(parent).rpartition("~")[0]
    for secret in (parent[-64:], narrow_test_token(parent)[-64:], "00" * 32, "00", ""):
        assert create_session().run_request(*ACTIONS[1], outgate_task=f"{signed_blocks}~{secret}") == "task-invalid"


def test_reencoded_token_shares_original_budget():
    session, token = create_session(), issue_test_token(budget={"requests": 1})
    signed_blocks, secret = token.split("~")
    assert session.run_request(*ACTIONS[1], outgate_task=token) == OK
    assert session.run_request(*ACTIONS[1], outgate_task=f"{signed_blocks}~{secret.upper()}") == "budget-spent"
    # The last character of a signature has four spare bits.
    for encoding in (signed_blocks + "==", signed_blocks[:-1] + chr(ord(signed_blocks[-1]) + 1)):
        assert session.run_request(*ACTIONS[1], outgate_task=f"{encoding}~{secret}") in {"task-invalid", "budget-spent"}


def test_block_copied_to_another_token_has_different_id():
    assert (
        get_task_ids(append_block(issue_test_token(), encode_block()))[1]
        != get_task_ids(append_block(issue_test_token(), encode_block()))[1]
    )


def test_narrowing_beyond_max_blocks_is_refused():
    token = issue_test_token()
    for _ in range(task_tokens.MAX_BLOCKS - 1):
        token = narrow_test_token(token)
    assert len(set(get_task_ids(token))) == task_tokens.MAX_BLOCKS
    with pytest.raises(ValueError, match="at most 7 times"):
        narrow_test_token(token)
    with pytest.raises(ActionRefusedError, match="over 7 times"):
        get_task_ids(append_block(token, encode_block()))


def test_token_expires_with_earliest_block():
    session, parent = create_session(), issue_test_token(expiresAfter="10m")
    child_tokens = [narrow_test_token(parent, expiresAfter="1m"), narrow_test_token(parent, expiresAfter="1d")]
    session.advance_clock(61)
    assert [session.run_request(*ACTIONS[1], outgate_task=token) for token in child_tokens] == ["task-expired", OK]
    session.advance_clock(600)
    assert session.run_request(*ACTIONS[1], outgate_task=child_tokens[1]) == "task-expired"


limits = st.fixed_dictionaries(
    {},
    optional={
        "maxClass": st.sampled_from(["read", "write", "destructive"]),
        "rules": st.lists(st.sampled_from(["issue", "save", "post"]), max_size=3),
    },
)


@given(limits, limits)
def test_narrowed_token_never_allows_more_than_parent(first, second):
    parent = issue_test_token(params={"issue": 7}, **first)
    for action in ACTIONS:
        if create_session().run_request(*action, outgate_task=narrow_test_token(parent, **second)) == OK:
            assert create_session().run_request(*action, outgate_task=parent) == OK


def test_policy_can_require_token():
    assert create_session().run_request(*ACTIONS[1]) == OK
    session = SimulatedSession({"http": RULES, "session": {"task": "required"}})
    assert session.run_request(*ACTIONS[1]) == "task-invalid"


@pytest.mark.parametrize(("isolation", "expected_reason"), [("session", "flow-needs-approval"), ("perTask", OK)])
def test_labels_are_session_wide_unless_tasks_are_isolated(isolation, expected_reason):
    session, own_token = create_session(isolation=isolation), issue_test_token(params={"issue": 7})
    session.run_request(*ACTIONS[0], outgate_task=own_token)
    for token in (own_token, narrow_test_token(own_token), ""):
        assert session.run_request(*ACTIONS[2], outgate_task=token) == "flow-needs-approval"
    assert session.run_request(*ACTIONS[2], outgate_task=issue_test_token()) == expected_reason


def test_no_number_of_tasks_makes_labels_session_wide():
    session = create_session(isolation="perTask")
    for index in range(5000):
        session.apply_event(events.Labelled({"untrusted": LabelSource("a response")}, f"task{index}"))
    assert session.run_request(*ACTIONS[2], outgate_task=issue_test_token()) == OK
