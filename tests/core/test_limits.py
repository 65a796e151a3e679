"""Policies, tasks and actions at each limit, and one above it."""

import json
from itertools import islice, product

import pytest

from outgate.authoring import actions
from outgate.containment import evaluation, provenance, response_history, task_tokens
from outgate.git import push
from outgate.loader import compiler, lint
from outgate.loader.ceilings import load_ceiling
from outgate.loader.documents import load_spec
from outgate.policy.findings import PolicyError
from outgate.policy.hosts import parse_destination
from outgate.policy.validation import convert_to_model
from outgate.protocols.http.matchers import body
from outgate.protocols.ssh import script
from outgate.protocols.ssh.action import SshAction
from outgate.reasons import ActionRefusedError
from outgate.task import Task
from tests.support.credentials import build_credential_spec, build_ssh_credential_spec
from tests.support.policies import POLICY_HEADER, compile_http_policy, decide_request, load_documents
from tests.support.session import SimulatedSession

UNVOUCHED_ADDRESS = "eve@evil.example"


def generate_names(count):
    return [f"n{number}" for number in range(count)]


def load_named_policy(name):
    if errors := load_documents(POLICY_HEADER.replace("sample", name) + "  http: []")[1]:
        raise PolicyError([item.finding for item in errors])


def load_named_credential(name):
    load_spec(build_credential_spec(extra={"name": name}) | {"http": []})


def load_flows(count):
    load_spec({"flows": [{"name": name, "after": ["untrusted"]} for name in generate_names(count)]})


LOAD_LIMITS = {
    "policy's name": (lambda n: load_named_policy("a" * n), 63, "up to 63"),
    "rule's name": (lambda n: compile_http_policy({"name": "a" * n}), 63, "name"),
    "credential's name": (lambda n: load_named_credential("a" * n), 63, "name"),
    "label's name": (lambda n: compile_http_policy({"labels": ["a" * n]}), 63, "labels"),
    "ceiling's name": (lambda n: load_ceiling("a" * n, {}), 47, "at most 47"),
    "ceiling's entries": (
        lambda n: load_ceiling(
            "a", {"deniedHosts": generate_names(1000), "vaultPaths": [f"kv/{a}" for a in generate_names(n - 1000)]}
        ),
        2000,
        "at most 2000",
    ),
    "preset's name": (lambda n: load_spec({"http": [{"name": "a" * n, "preset": "anthropic"}]}), 48, "at most 48"),
    "Vault path": (lambda n: load_spec(build_credential_spec(path=("abcdef/" * n)[:n])), 1024, "Vault path"),
    "Vault segment": (lambda n: load_spec(build_credential_spec(path="a" * n)), 255, "Vault path"),
    "flows": (load_flows, 256, "at most 256 flows"),
    "labels": (
        lambda n: compile_http_policy({"labels": ["untrusted", "sensitive", *generate_names(n - 2)]}),
        64,
        "64 labels",
    ),
    "expiresAfter": (lambda n: load_spec({"approvals": {"expiresAfter": f"{n}h"}}), 7 * 24, "1s to 7d"),
    "inbound ports": (lambda n: load_spec({"inbound": {"ports": list(range(1, n + 1))}}), 64, "the limit is 64"),
    "first own port": (lambda n: load_spec({"inbound": {"ports": [n]}}), 14799, "Outgate's own"),
    "last own port": (lambda n: load_spec({"inbound": {"ports": [15000 - n]}}), 0, "Outgate's own"),
    "summary": (lambda n: convert_to_model({"summary": "a" * n}, Task), 8192, "summary"),
    "principal": (lambda n: convert_to_model({"principal": "a" * n}, Task), 256, "principal"),
    "params": (lambda n: convert_to_model({"params": dict.fromkeys(generate_names(n), 1)}, Task), 64, "params"),
    "task's rules": (lambda n: convert_to_model({"rules": generate_names(n)}, Task), 256, "rules"),
}


@pytest.mark.parametrize("case", LOAD_LIMITS)
def test_value_is_accepted_at_limit_and_rejected_above_it(case):
    read, limit, message = LOAD_LIMITS[case]
    read(limit)
    with pytest.raises(PolicyError, match=message):
        read(limit + 1)


def test_rules_of_a_preset_count_towards_the_limit(monkeypatch):
    spec = {"http": [{"name": "model", "preset": "anthropic"}]}
    monkeypatch.setattr(compiler, "MAX_RULES", 1)
    with pytest.raises(PolicyError, match="the limit is 1"):
        load_spec(spec)


@pytest.mark.parametrize(("between", "warning_count"), [(31, 1), (32, 0)])
def test_lint_compares_rule_with_limited_number_of_rules(between, warning_count):
    others = ["X" + "".join(letters) for letters in islice(product("ABCDEF", repeat=2), between)]
    rules = [{"methods": [method], "class": "write"} for method in (*others, "POST", "POST")]
    assert len(lint.lint_policy(compile_http_policy(*rules))) == warning_count


def test_model_request_above_inspection_limit_is_refused():
    model = load_spec({"http": [{"name": "model", "preset": "anthropic"}]})
    headers = {"content-length": str(body.MAX_BODY_BYTES + 1)}
    decision = decide_request(model, "POST https://api.anthropic.com/v1/messages", b"{", headers, complete=False)
    assert (decision.reason, "32 MiB" in decision.detail) == ("uninspectable", True)


def test_batch_is_refused_when_call_count_times_size_exceeds_limit():
    def batch(size):
        calls = [("tools/call", {"name": "a", "arguments": {"a": "x" * (size // body.MAX_PARTS)}})] * body.MAX_PARTS
        return decide_request(
            compile_http_policy("mcp: {tools: [a]}, class: read"), "POST /mcp", actions.encode_mcp_body(calls)
        )

    assert batch(body.MAX_BODY_BYTES // body.MAX_PARTS - 20_000).effect == "allow"
    assert "times its size" in batch(body.MAX_BODY_BYTES // body.MAX_PARTS).detail


def build_lfs_batch(size):
    data = json.dumps({"operation": "download", "objects": []}).encode().ljust(size)
    return actions.build_request("POST", "git.test/a.git/info/lfs/objects/batch", body=data)


def build_push(ref):
    return actions.build_git_action("https://git.test/a", push.Push((actions.build_ref_update(ref),)))


@pytest.mark.parametrize(
    ("build_action", "limit", "reason"),
    [
        (
            lambda n: actions.build_request("GET", f"git.test/{'a' * n}/info/refs?service=git-upload-pack"),
            512,
            "ambiguous",
        ),
        (lambda n: build_push("refs/heads/".ljust(n, "a")), push.MAX_REF_LENGTH, "malformed"),
        (build_lfs_batch, push.MAX_HEAD_BYTES - 1, "too-large"),
    ],
    ids=["repository", "ref", "LFS batch"],
)
def test_git_request_is_allowed_at_limit_and_refused_above_it(build_action, limit, reason):
    git = {"repos": ["**"], "fetch": True, "push": ["refs/heads/**"]}
    session = SimulatedSession({"http": [{"name": "git", "hosts": ["git.test"], "git": git, "class": "write"}]})
    assert [session.evaluate_action(build_action(size)).reason for size in (limit, limit + 1)] == [
        "rule-allows",
        reason,
    ]


def test_script_with_too_many_pipes_is_allowed_by_any_command_and_denied_by_deny_rule():
    spec = build_ssh_credential_spec({"vault": {"mount": "ssh", "signRole": "a"}})
    deny = {"name": "no", "hosts": ["ssh.test"], "effect": "deny", "commands": ["reboot"]}
    unrestricted, guarded = SimulatedSession(spec), SimulatedSession(spec | {"ssh": [*spec["ssh"], deny]})
    at_limit, over_limit = (
        SshAction(parse_destination("ssh", "ssh.test"), "deploy", "a|" * pipes + "a")
        for pipes in (script.MAX_PIPES, script.MAX_PIPES + 1)
    )
    assert [
        unrestricted.evaluate_action(over_limit).effect,
        guarded.evaluate_action(at_limit).effect,
        guarded.evaluate_action(over_limit).effect,
    ] == [
        "allow",
        "allow",
        "deny",
    ]


def create_mail_session():
    mail = {"name": "mail", "hosts": ["mail.test"], "methods": ["POST"], "class": "disclose", "guard": ["$.to"]}
    return SimulatedSession(
        {"http": [mail, {"name": "web", "hosts": ["web.test"]}]}, {"summary": "Write to bob@corp.test"}
    )


def trace_recipients(session, to):
    decision = session.decide_request("POST", "mail.test", {"to": to})
    return provenance.build_trace(session.state, decision, b"", "s", {}, thorough=True).values


@pytest.mark.parametrize(
    ("responses", "is_in_history"),
    [
        (lambda value: [b" " * (response_history.MAX_TEXT_RESPONSE_BYTES - len(value)) + value], True),
        (lambda value: [b" " * response_history.MAX_TEXT_RESPONSE_BYTES + value], False),
        (lambda value: [bytes(response_history.MAX_RESPONSE_BYTES - len(value)) + value], True),
        (lambda value: [bytes(response_history.MAX_RESPONSE_BYTES) + value], False),
        (lambda value: [value, *[b" " * 2**20] * 7], True),
        (lambda value: [value, *[b" " * 2**20] * 8], False),
        (lambda value: [value, *[b" "] * (response_history.MAX_SEGMENTS - 1)], True),
        (lambda value: [value, *[b" "] * response_history.MAX_SEGMENTS], False),
    ],
    ids=[f"{case} {side}" for case in ("text", "data", "all", "pieces") for side in ("within", "past")],
)
def test_trace_reports_value_absent_from_response_history(responses, is_in_history):
    session = create_mail_session()
    for response in responses(UNVOUCHED_ADDRESS.encode()):
        session.run_request("GET", "web.test", response=response)
    [value] = trace_recipients(session, UNVOUCHED_ADDRESS)
    assert ("first appeared" if is_in_history else "in no response that is") in value.sentence


def test_trace_limits_value_count_and_length_with_unvouched_first():
    unvouched = [f"{name}@{'a' * 300}.test" for name in generate_names(provenance.MAX_TRACED_VALUES + 1)]
    values = trace_recipients(create_mail_session(), ["bob@corp.test", *unvouched])
    assert [item.value for item in values] == [item[: response_history.MAX_VALUE_BYTES] for item in unvouched[:-1]]


def test_compressed_body_is_held_unscanned_only_if_the_session_has_a_label():
    rule = {"name": "a", "hosts": ["a.test"], "methods": ["POST"], "class": "disclose", "accepts": ["untrusted"]}
    session = SimulatedSession({"http": [rule]})
    assert [session.run_request("POST", "a.test", b"x", content_encoding="br") for _ in range(2)] == [
        "rule-allows",
        "signal",
    ]


def test_action_above_counter_limit_is_refused(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_COUNTERS", 2)
    rules = [{"name": name, "hosts": [f"{name}.test"], "limit": {"requests": 9}} for name in "abc"]
    session = SimulatedSession({"http": rules})
    reasons = [session.run_request("GET", f"{name}.test") for name in "abca"]
    assert reasons == ["rule-allows", "rule-allows", "budget-spent", "rule-allows"]


def test_token_expires_after_one_hour_by_default():
    seed = bytes(32)
    token = task_tokens.issue_token(seed, "a/b", Task(), 0)
    task_tokens.verify_token(token, task_tokens.derive_public_key(seed), "a/b", 3599)
    with pytest.raises(ActionRefusedError, match="expired"):
        task_tokens.verify_token(token, task_tokens.derive_public_key(seed), "a/b", 3600)
