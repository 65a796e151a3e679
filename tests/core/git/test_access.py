"""One `git` block, evaluated over HTTP and SSH."""

import gzip
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.action import BodyNeededError, Destination
from outgate.decide import decide
from outgate.git import pktline
from outgate.git.push import MAX_HEAD_BYTES, parse_push
from outgate.loader.compiler import compile_policy
from outgate.model.spec import Spec
from outgate.policy.findings import PolicyError
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.git_requests import format_refusal_response, is_git_request
from outgate.protocols.ssh.action import SshAction
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State

HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx"
ZERO, OLD, NEW = "0" * 40, "a" * 40, "b" * 40
AGENT_BRANCHES = {"repos": ["acme/widget"], "fetch": True, "push": ["refs/heads/agent/**"]}
ALL_REFS = {"repos": ["**"], "fetch": True, "push": ["refs/**"], "delete": True, "tags": True}
OID = "c" * 64


def compile_git_policy(*blocks):
    """Compile one HTTP and one SSH rule for each block, which is a `git` block or a (block, effect) pair."""
    spec = {"http": [], "ssh": []}
    for index, block in enumerate(blocks):
        block, effect = block if isinstance(block, tuple) else (block, "allow")
        rule = {"hosts": ["forge.test"], "git": block, "effect": effect} | (
            {} if effect == "deny" else {"class": "write"}
        )
        spec["http"].append({"name": f"h{index}", **rule})
        spec["ssh"].append(
            {"name": f"s{index}", **rule} | ({} if effect == "deny" else {"users": ["git"], "hostKeys": [HOST_KEY]})
        )
    return compile_policy(msgspec.convert(spec, Spec))


def encode_push_commands(*updates, options=()):
    lines = [" ".join(update).encode() for update in updates]
    lines[0] += b"\0 report-status" + (b" push-options" if options else b"")
    sections = [lines, [option.encode() for option in options]] if options else [lines]
    return b"".join(b"".join(map(pktline.encode_line, section)) + pktline.FLUSH for section in sections)


def build_request(method, target, body=b"", complete=True, **headers):
    headers = {name.replace("_", "-").encode(): value.encode() for name, value in headers.items()}
    return HttpAction(Destination("https", "forge.test", 443), method, target, headers, body, complete)


def build_ssh_action(command, **fields):
    return SshAction(Destination("ssh", "forge.test", 22), "git", command, **fields)


def evaluate_action(blocks, action):
    return decide(compile_git_policy(*blocks), State(), action, 0)


def evaluate_on_both_transports(blocks, repo="acme/widget", body=None):
    """Return the reason for a fetch, or for a push if `body` is set. Both transports must give the same one."""
    if body is None:
        actions = [
            build_ssh_action(f"git-upload-pack '{repo}'"),
            build_request("GET", f"/{repo}/info/refs?service=git-upload-pack"),
        ]
    else:
        over_ssh = build_ssh_action(f"git-receive-pack '{repo}'", push=parse_push(body, complete=True))
        actions = [over_ssh, build_request("POST", f"/{repo}/git-receive-pack", body + b"PACK", complete=False)]
    [reason] = {evaluate_action(blocks, action).reason for action in actions}
    return reason


@pytest.mark.parametrize(
    ("fields", "update", "allowed"),
    [
        ({}, (OLD, NEW, "refs/heads/agent/a/b"), True),
        ({}, ("0" * 64, OID, "refs/heads/agent/é"), True),
        ({}, (OLD, NEW, "refs/heads/agent-x"), False),
        ({}, (OLD, NEW, "refs/heads/Agent/x"), False),
        ({}, (OLD, NEW, "refs/heads/agent\uf8ffx"), False),
        ({}, (OLD, ZERO, "refs/heads/agent/x"), False),
        ({"delete": True}, (OLD, ZERO, "refs/heads/agent/x"), True),
        ({"delete": True}, (OLD, ZERO, "refs/heads/main"), False),
        ({"push": ["refs/**"]}, (ZERO, NEW, "refs/tags/v1"), False),
        ({"tags": True}, (ZERO, NEW, "refs/tags/v1"), True),
        ({"tags": True}, (OLD, NEW, "refs/tags/v1"), False),
        ({"tags": True, "delete": True}, (OLD, NEW, "refs/tags/v1"), True),
        ({"tags": True, "push": ["refs/tags/rc-*"]}, (ZERO, NEW, "refs/tags/v1"), False),
    ],
)
def test_ref_update_is_allowed_only_if_block_permits_it(fields, update, allowed):
    assert evaluate_on_both_transports([AGENT_BRANCHES | fields], body=encode_push_commands(update)) == (
        "rule-allows" if allowed else "no-rule"
    )


def test_push_gets_strictest_decision_of_its_refs():
    mixed = encode_push_commands((OLD, NEW, "refs/heads/agent/x"), (OLD, NEW, "refs/heads/main"))
    main = {"repos": ["acme/widget"], "push": ["refs/heads/main"]}
    assert evaluate_on_both_transports([AGENT_BRANCHES], body=mixed) == "no-rule"
    assert evaluate_on_both_transports([AGENT_BRANCHES, (main, "approve")], body=mixed) == "rule-needs-approval"
    assert evaluate_on_both_transports([ALL_REFS, (main, "deny")], body=mixed) == "rule-denies"


def test_deny_rule_for_ref_matches_deletion_and_case_variant_but_not_fetch():
    blocks = [ALL_REFS, ({"repos": ["acme/*"], "push": ["refs/heads/main"]}, "deny")]
    updates = [(OLD, ZERO, "refs/heads/main"), (OLD, NEW, "refs/heads/MAIN"), (OLD, NEW, "refs/heads/other")]
    assert [evaluate_on_both_transports(blocks, body=encode_push_commands(update)) for update in updates] == [
        "rule-denies",
        "rule-denies",
        "rule-allows",
    ]
    assert evaluate_on_both_transports(blocks) == "rule-allows"


def test_unlisted_push_option_is_denied():
    body = encode_push_commands((OLD, NEW, "refs/heads/agent/x"), options=["ci.skip", "topic=a"])
    assert evaluate_on_both_transports([AGENT_BRANCHES | {"pushOptions": ["ci.skip"]}], body=body) == "no-rule"
    assert (
        evaluate_on_both_transports([AGENT_BRANCHES | {"pushOptions": ["ci.skip", "topic=*"]}], body=body)
        == "rule-allows"
    )


@pytest.mark.parametrize("repo_name", ["acme/widget.git", "acme/widget/.git", "~/acme/widget"])
def test_standard_repository_name_forms_are_equivalent(repo_name):
    assert evaluate_on_both_transports([AGENT_BRANCHES | {"repos": ["/acme/widget.git"]}], repo_name) == "rule-allows"


@pytest.mark.parametrize(
    "repo_name",
    ["ACME/Widget", "acme/widget.GIT", "acme/widget.git.git", "acme/x/../widget", "acme//widget", "acme/./widget"],
)
def test_repository_name_variant_does_not_bypass_deny_or_approve_rule(repo_name):
    assert evaluate_on_both_transports([ALL_REFS, ({"repos": ["acme/widget"]}, "deny")], repo_name) in (
        "rule-denies",
        "ambiguous",
    )
    assert (
        evaluate_on_both_transports(
            [(AGENT_BRANCHES, "approve"), ALL_REFS], repo_name, encode_push_commands((OLD, NEW, "refs/heads/agent/x"))
        )
        == "ambiguous"
    )


@pytest.mark.parametrize("path", ["/home/git/acme/widget", "~git/acme/widget"])
def test_deny_rule_matches_path_through_home_directory(path):
    assert (
        evaluate_action(
            [ALL_REFS, ({"repos": ["acme/widget"]}, "deny")], build_ssh_action(f"git upload-pack '{path}'")
        ).reason
        == "rule-denies"
    )


@pytest.mark.parametrize(
    "action",
    [
        build_ssh_action("git-upload-pack --strict acme/widget"),
        build_ssh_action("git-upload-pack acme/widget; id"),
        build_ssh_action("git-upload-pack -- acme/widget"),
        build_ssh_action("git-upload-pack '--help'"),
        build_ssh_action("git -c core.x=y upload-pack acme/widget"),
        build_ssh_action("git-upload-pack acme/widget", env=(("GIT_DIR", "/x"),)),
        build_ssh_action("git-upload-pack acme/widget", env=(("GIT_PROTOCOL", "version=2:x"),)),
        build_ssh_action("git-upload-pack acme/widget", pty=True),
        build_ssh_action(None),
        build_request("GET", "/acme/widget/info/refs"),
        build_request("GET", "/acme/widget/info/refs?service=git-upload-pack&service=git-receive-pack"),
        build_request("GET", "/acme/widget/objects/info/packs"),
        build_request("GET", "/acme/widget/settings"),
        build_request("POST", "/acme/widget/git-upload-pack?service=git-receive-pack", b"0000"),
        build_request("PUT", "/acme/widget/git-receive-pack"),
        build_request("POST", "/acme/widget/info/lfs/locks"),
    ],
    ids=lambda action: action.format_full_target()[-50:],
)
def test_git_rule_denies_other_actions(action):
    assert evaluate_action([ALL_REFS], action).effect == "deny"


def test_deny_rule_matches_dumb_protocol():
    for path in ("info/refs", "HEAD", f"objects/ab/{'c' * 38}"):
        action = build_request("GET", f"/acme/widget.git/{path}")
        assert evaluate_action([({"repos": ["acme/widget"], "fetch": True}, "deny")], action).reason == "rule-denies"


def build_lfs_batch(operation):
    return build_request("POST", "/acme/widget.git/info/lfs/objects/batch", operation.encode())


@pytest.mark.parametrize(
    ("action", "permission", "class_", "held"),
    [
        (build_request("POST", "/acme/widget/git-upload-pack", b"0014command=ls-refs\n0000"), "fetch", "read", False),
        (build_request("POST", "/acme/widget/git-upload-pack", b"0012command=fetch\n0000"), "fetch", "read", True),
        (build_request("POST", "/acme/widget/git-receive-pack", b"0000"), "push", "read", False),
        (build_lfs_batch('{"operation": "download"}'), "fetch", "read", False),
        (build_lfs_batch('{"Operation": "upload"}'), "push", "read", False),
        (build_request("GET", f"/acme/widget.git/gitlab-lfs/objects/{OID}"), "fetch", "read", True),
        (build_request("PUT", f"/acme/widget.git/info/lfs/objects/{OID}/12"), "push", "write", True),
        (build_ssh_action("git-upload-archive acme/widget"), "fetch", "read", True),
        (build_ssh_action("git-receive-pack acme/widget"), "push", "read", False),
        (build_ssh_action("git-lfs-transfer acme/widget download"), "fetch", "read", True),
        (build_ssh_action("git-lfs-transfer acme/widget upload"), "push", "write", True),
    ],
)
def test_git_request_has_expected_permission_class_and_effect(action, permission, class_, held):
    decision = evaluate_action(
        [({"repos": ["acme/widget"], permission: AGENT_BRANCHES[permission]}, "approve")], action
    )
    assert (decision.class_, decision.effect) == (class_, "approve" if held else "allow")
    assert (
        evaluate_action([{name: value for name, value in AGENT_BRANCHES.items() if name != permission}], action).reason
        == "no-rule"
    )


PUSH = encode_push_commands((OLD, NEW, "refs/heads/agent/x"))


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        (PUSH[:-1], {"complete": False}, "body-needed"),
        (b"0000", {"complete": False}, "body-needed"),
        (b"0000" + PUSH, {}, "malformed"),
        (PUSH[:-1], {}, "malformed"),
        (b"0002", {}, "malformed"),
        (b"+004", {}, "malformed"),
        (
            encode_push_commands((OLD, NEW, "refs/heads/agent/x"), (OLD, NEW, "refs/heads/agent/y\0push-options")),
            {},
            "malformed",
        ),
        (encode_push_commands((OLD, NEW, "HEAD")), {}, "malformed"),
        (encode_push_commands((OLD, OID, "refs/heads/agent/x")), {}, "malformed"),
        (PUSH.replace(b"/x", b"/\xff"), {}, "malformed"),
        (pktline.encode_line(b"a" * 65000) * 20, {"complete": False}, "too-large"),
        (b"0004" * 30000, {"complete": False}, "too-large"),
        (gzip.compress(PUSH + bytes(4 * MAX_HEAD_BYTES)), {"content_encoding": "gzip"}, "rule-allows"),
        (gzip.compress(PUSH)[:20], {"content_encoding": "gzip", "complete": False}, "body-needed"),
        (gzip.compress(b"0000") + gzip.compress(PUSH), {"content_encoding": "gzip"}, "malformed"),
        (PUSH, {"content_encoding": "gzip"}, "malformed"),
        (PUSH, {"content_encoding": "br"}, "uninspectable"),
    ],
    ids=range(17),
)
def test_push_body_is_parsed_or_refused_with_expected_reason(body, options, reason):
    assert (
        evaluate_action(
            [AGENT_BRANCHES], build_request("POST", "/acme/widget/git-receive-pack", body, **options)
        ).reason
        == reason
    )


@pytest.mark.parametrize("body", ['{"operation": "download", "OPERATION": "upload"}', "[]", "{", "[" * 100_000])
def test_ambiguous_lfs_batch_is_malformed(body):
    assert evaluate_action([AGENT_BRANCHES], build_lfs_batch(body)).reason == "malformed"


@given(st.integers(0, len(PUSH) - 1), st.binary(max_size=3), st.booleans())
def test_mutated_push_is_refused_or_parsed_consistently_with_its_bytes(position, inserted, complete):
    data = PUSH[:position] + inserted + PUSH[position + 1 :]
    try:
        push = parse_push(data, complete=complete)
    except ActionRefusedError:
        return
    except BodyNeededError:
        assert not complete
        return
    assert all(f"{update.old} {update.new} {update.ref}".encode() in data for update in push.updates)


def test_git_refusal_format_is_used_only_for_git_clients():
    refusal = ActionRefusedError(Reason.NO_RULE, "No\x1b[2J.")
    other = build_request("POST", "/repos/acme/widget/issues")
    assert (is_git_request(other), format_refusal_response(other, refusal)) == (False, None)
    assert is_git_request(build_lfs_batch("{}"))
    assert json.loads(format_refusal_response(build_lfs_batch("{}"), refusal)[2]) == {
        "message": "outgate: no-rule: No<U+001B>[2J."
    }


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"repos": []}, "git.repos: the list is empty"),
        ({"repos": ["https://forge.test/a/b"]}, "is not a repository"),
        ({"push": ["main"]}, 'write "refs/heads/main"'),
        ({"push": ["refs/heads/a**"]}, "has ** inside a segment"),
        ({"push": ["refs/tags/v*"]}, "set tags: true"),
        ({"push": [], "fetch": False}, "this permits nothing"),
        ({"push": [], "delete": True}, "git.delete: no ref may be pushed"),
    ],
)
def test_invalid_git_block_error_names_field(block, message):
    with pytest.raises(PolicyError) as raised:
        compile_git_policy(AGENT_BRANCHES | block)
    assert message in str(raised.value)
