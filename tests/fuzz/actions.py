"""Fuzz targets for agent input, which must yield a recordable decision or a refusal, and no other exception."""

import gzip
import posixpath
import shlex
from contextlib import suppress

import dns.message
import msgspec
from asyncssh.packet import PacketDecodeError

from outgate import event_builders
from outgate.action import Destination
from outgate.authoring import actions
from outgate.containment import echo_filter, signals, task_tokens, token_match
from outgate.escaping import escape_control_characters
from outgate.git.push import Push
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.git_requests import format_refusal_response
from outgate.protocols.http.matchers.parameters import ParameterScanner
from outgate.protocols.ssh import tokenizer
from outgate.protocols.ssh.action import AccessMode, SftpAction, SshAction, create_path_access
from outgate.reasons import ActionRefusedError, Reason
from outgate.records import redaction
from outgate.task import Task
from outgate_sidecar.http.requests import ConnectionTarget, add_header, check_syntax, parse_request
from outgate_sidecar.http.streams import RequestHead
from outgate_sidecar.net.dns import build_response
from outgate_sidecar.net.synthetic_addresses import SyntheticAddressMap
from outgate_sidecar.ssh.sftp import operations, packets
from outgate_sidecar.ssh.sftp.upstream import normalize_path
from tests.fuzz.registry import decode_text, register_target, split_fields
from tests.support.sample_policy import SAMPLE_SPEC, SSH_SERVER
from tests.support.session import SimulatedSession

SESSION = SimulatedSession(SAMPLE_SPEC, {"summary": "Write to bob@corp.test.", "params": {"id": 7}})
SESSION.add_labels("untrusted")
JSON, FORM = "content-type:application/json", "content-type:application/x-www-form-urlencoded"
PUSH = actions.encode_push_body(Push((actions.build_ref_update("refs/heads/agent/a"),), ("ci.skip",)))
SEED = bytes(32)


def evaluate_action(action):
    decision = SESSION.evaluate_action(action)
    if decision.effect == "deny":
        event = event_builders.build_refused_event("", ActionRefusedError(decision.reason, decision.detail), action)
    else:
        assert decision.rule is not None
        event = event_builders.build_intent_event(action, decision, 1, None, None)
    msgspec.json.encode(event)
    return decision


def evaluate_request(host, data):
    """Evaluate `data`: a request line, a line of headers separated by |, and a body."""
    line, header_line, body = split_fields(data, 3)
    method, _, path = line.partition(b" ")
    headers = {b"host": host.encode()}
    for header in filter(None, header_line.split(b"|")):
        name, _, value = header.partition(b":")
        add_header(headers, name.lower(), value)
    head = RequestHead({}, len(body), not body, False)
    try:
        check_syntax(method, headers)
        action = parse_request(
            ConnectionTarget("https", host, 443), method.decode(), path.decode("latin-1"), headers, head
        )
    except ActionRefusedError:
        return None, None
    action.body, action.complete = body, True
    return action, evaluate_action(action)


@register_target(
    "GET /ok/7/a%2Fb/..;x/c?q=1\nconnection:upgrade|upgrade:websocket|te:trailers", "GET https://paths.test/ok/7"
)
def path(data):
    action, decision = evaluate_request("paths.test", data)
    if action and decision.effect == "allow":
        assert action.method in ("GET", "HEAD")
        assert not action.target.startswith("/ok/7/admin/")


@register_target(
    f'POST /?a=1\n{JSON}\n{{"to": ["a"], "n": 1.5e3, "b": {{"c": null}}}}',
    f"POST /\n{FORM}\nto=a&b%5B%5D=c",
    f"POST /\n{JSON}|content-encoding:gzip\n".encode() + gzip.compress(b'{"to": []}', mtime=0),
)
def condition(data):
    evaluate_request("when.test", data)
    evaluate_request("schema.test", data)


@register_target(
    f'POST /\n{JSON}\n{{"to": ["bob@corp.test"], "text": "![a](https://b.test/c)"}}', f"POST /?to=a\n{FORM}\nto=b"
)
def guard(data):
    evaluate_request("mail.test", data)


@register_target(
    f'POST /\n{JSON}\n[{{"query": "query A {{ a: viewer ...F }} fragment F on Q {{ viewer }}", "variables": {{}}}}]',
    "GET /?query=%7Bviewer%7D&operationName=",
    "POST /\ncontent-type:application/graphql\nmutation { ... on M @skip(if: true) { addStar(a: [1]) } }",
)
def graphql(data):
    evaluate_request("graphql.test", data)


@register_target(
    f'POST /\n{JSON}|mcp-name:get_a\n{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"get_a"}}}}',
    f'POST /\n{JSON}\n[{{"jsonrpc":"2.0","id":"a","method":"resources/read","params":{{"uri":"file:///docs/a%20b"}}}}]',
)
def mcp(data):
    evaluate_request("mcp.test", data)


@register_target(
    "GET /api/v1/namespaces/prod/pods?watch=1&fieldSelector=metadata.name%3Dweb",
    "PATCH /apis/apps/v1/namespaces/prod/deployments/web/scale",
)
def kubernetes(data):
    evaluate_request("kubernetes.test", data)


@register_target("POST /acme.Books/GetBook\ncontent-type:application/grpc+proto")
def grpc(data):
    evaluate_request("grpc.test", data)


@register_target(
    b"POST /acme/widget.git/git-receive-pack\ncontent-type:application/x-git-receive-pack-request\n" + PUSH,
    b"POST /acme/widget/git-upload-pack\ncontent-type:application/x-git-upload-pack-request\n0014command=ls-refs\n0000",
    "GET /acme/widget/info/refs?service=git-upload-pack\nuser-agent:git/2",
    'POST /acme/widget.git/info/lfs/objects/batch\ncontent-type:application/vnd.git-lfs+json\n{"operation":"upload"}',
)
def git(data):
    action, _ = evaluate_request("git.test", data)
    if action:
        format_refusal_response(action, ActionRefusedError(Reason.NO_RULE, "No."))


@register_target(
    'systemctl \'restart\' "a\\"b" c\\ d', "sudo -u a rm -rf / | tee $(b) && c", "git-upload-pack 'acme/widget.git'"
)
def command(data):
    line = decode_text(data)
    evaluate_action(SshAction(SSH_SERVER, "deploy", line))
    # shlex keeps the backslash of \$ and \` in double quotes, where a shell drops it.
    if (argv := tokenizer.split_command(line)) and "\\$" not in line and "\\`" not in line:
        assert list(argv) == shlex.split(line)


@register_target("/srv/a/../b//./c", "../etc")
def sftp_path(data):
    with suppress(ActionRefusedError):
        absolute_path = normalize_path("/srv", data.decode(errors="surrogateescape"))
        if (
            evaluate_action(
                SftpAction(SSH_SERVER, "deploy", "open", (create_path_access(AccessMode.READ, absolute_path),))
            ).effect
            == "allow"
        ):
            assert f"/{posixpath.normpath(absolute_path).lstrip('/')}/".startswith("/srv/")


@register_target(
    packets.encode_packet(
        packets.PacketType.SETSTAT, 1, packets.encode_path("/srv/a"), b"\0\0\0\5", bytes(8), b"\0\0\1\xa4"
    )
)
def sftp_packet(data):
    with suppress(PacketDecodeError, ActionRefusedError):
        packet = packets.SftpPacket(data)
        assert packets.encode_path(packets.read_path(packet.fields)) in data
        operations.check_permissions(packet.fields)


@register_target("a%40b \\u00e9 &#x41; ZXZlQGV2aWwudGVzdA==")
def echo(data):
    """Whatever surrounds a value in a request, the response cannot vouch for it."""
    assert not list(echo_filter.EchoFilter(data + b" eve@evil.test " + data, data).drop_echoes(["eve@evil.test"]))


@register_target(dns.message.make_query("api.test", "A", use_edns=0, id=1).to_wire())
def dns_query(data):
    if (response := build_response(data, SyntheticAddressMap(["svc.cluster.local"]))) is not None:
        reply = response.to_wire(prefer_truncation=True)
        assert reply[:2] == data[:2] and reply[2] & 0x80


@register_target(
    "curl -u a:b 'https://c:d@e.test/f?token=g' --password=h", "<img src=//a.test> ghp_" + "a1" * 18, "b@c.test, d"
)
def free_text(data):
    line = decode_text(data)
    for redact in (redaction.redact_command, redaction.redact_target, redaction.redact_excerpt):
        redact(line).encode()
    for find in (signals.detect_secrets, signals.detect_remote_content, signals.detect_injection_markers):
        find(data)
    assert all(token_match.is_token_in(token, line) for token in token_match.split_tokens(line))
    assert escape_control_characters(line).isprintable()


@register_target(
    task_tokens.narrow_token(
        task_tokens.issue_token(SEED, "w", Task(summary="a"), 0), task_tokens.derive_public_key(SEED), Task(), 0
    )
)
def task_token(data):
    with suppress(ActionRefusedError):
        assert (
            task_tokens.verify_token(data.decode("latin-1"), task_tokens.derive_public_key(SEED), "w", 1)
            .tasks[0][1]
            .summary
            == "a"
        )


@register_target(
    b"application/x-www-form-urlencoded\n\3a=1&_method=PUT",
    b'application/json\n\2{"a": {"b": "\\""}, "_method": "PUT"}',
    b'multipart/form-data; boundary=x\n\5--x\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n--x--',
)
def body_parameters(data):
    """The byte after the Content-Type is the chunk size. Only a refusal is raised."""
    content_type, body = split_fields(data, 2)
    chunk_bytes = (body[0] if body else 0) or 1
    action = HttpAction(Destination("https", "api.test", 443), "POST", "/", {b"content-type": content_type})
    with suppress(ActionRefusedError):
        scanner = ParameterScanner(action, lambda name, in_json: True)
        for start in range(1, len(body), chunk_bytes):
            scanner.feed(body[start : start + chunk_bytes], may_end=True)
