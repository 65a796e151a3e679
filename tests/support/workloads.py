"""Worst-case inputs of any size for each parser and matcher. `bench/limits.py` uses them too."""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from outgate.authoring import actions
from outgate.containment import guards, signals
from outgate.git import push
from outgate.loader import compiler, credentials, lint, yaml_parser
from outgate.loader.documents import load_spec
from outgate.policy.findings import PolicyError
from outgate.protocols.http.matchers import body, cel, graphql_documents, jsonrpc
from outgate.protocols.ssh import commands
from outgate.protocols.ssh.action import SshAction
from outgate.reasons import ActionRefusedError
from outgate.records import redaction
from outgate.secret import Secret
from outgate_sidecar.credentials import file_backend
from outgate_sidecar.http import requests
from outgate_sidecar.http.scrubbing import documents, grpc
from outgate_sidecar.http.scrubbing.scrubber import Scrubber
from outgate_sidecar.http.scrubbing.websocket import WebSocketScrubber
from outgate_sidecar.http.streams import RequestHead
from outgate_sidecar.masking.registry import SecretRegistry
from tests.support.policies import POLICY_HEADER, load_documents
from tests.support.sample_policy import SAMPLE_SPEC, SSH_SERVER
from tests.support.session import SimulatedSession, build_request

SESSION = SimulatedSession(SAMPLE_SPEC, {"params": {"id": 7}})
SECRET_REGISTRY = SecretRegistry()
SECRET_REGISTRY.add("api", Secret(b"sk-hunter2"))


@dataclass(frozen=True)
class Workload:
    """`process_input` returns an error message or None. Above `limit`, the message contains `refusal`."""

    generate_input: Callable[[int], object]
    process_input: Callable[..., str | None]
    typical_size: int
    limit: int | None = None
    refusal: str = ""


def capture_error(function):
    def read(workload_input):
        try:
            function(workload_input)
        except (ActionRefusedError, PolicyError, ValueError) as error:
            return str(error)
        return None

    return read


def get_denial_detail(action):
    decision = SESSION.evaluate_action(action)
    return decision.detail if decision.effect == "deny" else None


def build_post(host, data, **headers):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return build_request("POST", f"{host}.test", data, content_type="application/json", **headers)


def build_padded_json(size):
    return b'{"a":"%b"}' % (b"x" * (size - 8))


def build_tool_call(name="get_a"):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}}


def build_push(refs, options=0):
    updates = tuple(actions.build_ref_update(f"refs/heads/agent/{ref}") for ref in refs)
    return actions.build_git_action("https://git.test/acme/widget", push.Push(updates, ("o",) * options))


def build_rules_spec(count, path="/{}/**"):
    return {"http": [{"name": f"r{n}", "hosts": ["a.test"], "paths": [path.format(n)]} for n in range(count)]}


def build_credentials_spec(count):
    source = {"vault": {"mount": "secret", "path": "a", "key": "a"}, "inject": {"bearer": {}}}
    return {"vault": {"role": "a"}, "credentials": [{"name": f"c{n}", **source} for n in range(count)]}


def create_scrubbing_runner(scrubber, chunk_bytes=16384):
    @capture_error
    def read(data):
        instance = scrubber()
        for offset in range(0, len(data), chunk_bytes):
            for _ in instance.feed(data[offset : offset + chunk_bytes]):
                pass
        list(instance.finish())

    return read


def build_compressed_message(size):
    data = gzip.compress(bytes(size), 1)
    return b"\1" + len(data).to_bytes(4) + data


@capture_error
def open_target(target):
    action = requests.parse_request(
        requests.ConnectionTarget("https", None, 443),
        "GET",
        target,
        {b"host": b"paths.test"},
        RequestHead({}, 0, True, False),
    )
    SESSION.evaluate_action(action)


def scan_text(text):
    redaction.redact_command(text), redaction.redact_target(text)
    for find in (signals.detect_secrets, signals.detect_remote_content, signals.detect_injection_markers):
        find(text.encode())


def apply_response(document):
    session, action = SimulatedSession({}), build_request("GET", "crm.test")
    session.policy = SESSION.policy
    session.apply_response(action, session.evaluate_action(action), document)


def create_repeater(start, unit):
    return lambda size: (start + unit * size)[:size]


read_yaml, compile_spec = capture_error(yaml_parser.parse_yaml), capture_error(load_spec)
MAX_TARGET_BYTES = requests.MAX_TARGET_BYTES

WORKLOADS = {
    "policy: bytes": Workload(lambda n: b"a: " + b"x" * (n - 3), read_yaml, 100_000, yaml_parser.MAX_FILE_BYTES, "MiB"),
    "policy: depth": Workload(lambda n: "[" * (n - 1) + "]" * (n - 1), read_yaml, 6, yaml_parser.MAX_DEPTH, "nested"),
    "policy: aliases": Workload(
        lambda n: f"[&a [{'1,' * 998}], {'*a,' * (n // 999 - 1)} {'1,' * (n % 999)}]",
        read_yaml,
        10_000,
        yaml_parser.MAX_VALUES - 1,
        "aliases",
    ),
    "policy: rules": Workload(build_rules_spec, compile_spec, 50, compiler.MAX_RULES, "limit"),
    "policy: rules to compare": Workload(
        partial(build_rules_spec, path="/a/*{}"), lambda spec: lint.lint_policy(load_spec(spec)) and None, 64
    ),
    "policy: errors to place": Workload(
        lambda n: POLICY_HEADER + "".join(f"  field{index}: 1\n" for index in range(n)),
        lambda t: load_documents(t) and None,
        100,
    ),
    "policy: credentials": Workload(build_credentials_spec, compile_spec, 10, credentials.MAX_CREDENTIALS, "256"),
    "policy: when": Workload(
        lambda n: {"http": [{"name": "r", "hosts": ["a.test"], "when": f"path == '{'x' * (n - 10)}'"}]},
        compile_spec,
        100,
        cel.MAX_SOURCE_CHARACTERS,
        "4",
    ),
    "secrets file": Workload(
        lambda n: b"a: " + b"x" * (n - 3),
        capture_error(file_backend.FileBackend),
        2000,
        file_backend.MAX_SECRETS_FILE_BYTES,
        "MiB",
    ),
    "target: wildcards": Workload(create_repeater("/files/", "ab/"), open_target, 1000, MAX_TARGET_BYTES, "target"),
    "target: one segment": Workload(create_repeater("/files/", "ab"), open_target, 1000, MAX_TARGET_BYTES, "target"),
    "target: readings": Workload(
        create_repeater("/ok/7/", "a/%2e%2e/;/"), open_target, 1000, MAX_TARGET_BYTES, "target"
    ),
    "query: parameters": Workload(
        lambda n: build_request("POST", "when.test/?" + "&".join(f"k{index}=1" for index in range(n)), {}),
        get_denial_detail,
        50,
        body.MAX_PARAMETERS,
        "1000",
    ),
    "body: bytes": Workload(
        lambda n: build_post("when", build_padded_json(n)), get_denial_detail, 200_000, body.MAX_BODY_BYTES, "MiB"
    ),
    "body: inflated bytes": Workload(
        lambda n: build_post("when", gzip.compress(build_padded_json(n), 1), content_encoding="gzip"),
        get_denial_detail,
        200_000,
        body.MAX_BODY_BYTES,
        "MiB",
    ),
    "body: depth": Workload(
        lambda n: build_post("when", b'{"a":' * n + b"1" + b"}" * n), get_denial_detail, 12, body.MAX_DEPTH, "128"
    ),
    "body: keys": Workload(
        lambda n: build_post("schema", {f"k{index}": 1 for index in range(n)}),
        get_denial_detail,
        1000,
        body.MAX_PUNCTUATION,
        "500",
    ),
    "guard: values": Workload(
        lambda n: build_post("mail", {"to": [f"p{index}@corp.test" for index in range(n)]}),
        get_denial_detail,
        50,
        guards.MAX_GUARDED_VALUES,
        "guard",
    ),
    "GraphQL: tokens": Workload(
        lambda n: build_post("graphql", {"query": "{viewer{" + "a " * (n - 5) + "}}"}),
        get_denial_detail,
        200,
        graphql_documents.MAX_TOKENS,
        "15",
    ),
    "GraphQL: fragments": Workload(
        lambda n: build_post(
            "graphql",
            {
                "query": "{viewer ...F0}"
                + "".join(f"fragment F{i} on Q{{...F{i + 1} ...F{i + 1}}}" for i in range(n))
                + f"fragment F{n} on Q{{viewer}}"
            },
        ),
        get_denial_detail,
        20,
    ),
    "MCP: batch": Workload(
        lambda n: build_post("mcp", [build_tool_call(f"get_{index}") for index in range(n)]),
        get_denial_detail,
        10,
        body.MAX_PARTS,
        "100",
    ),
    "MCP: name": Workload(
        lambda n: build_post("mcp", build_tool_call("get_".ljust(n, "a"))),
        get_denial_detail,
        100,
        jsonrpc.MAX_NAME_CHARACTERS,
        "name",
    ),
    "git: refs": Workload(lambda n: build_push(range(n)), get_denial_detail, 20, push.MAX_UPDATES, "refs"),
    "git: options": Workload(
        lambda n: build_push("a", n).body,
        capture_error(partial(push.parse_push, complete=True)),
        6,
        push.MAX_OPTIONS,
        "options",
    ),
    "git: a ref": Workload(
        lambda n: build_push(["a" * (n - 17)]), get_denial_detail, 100, push.MAX_REF_LENGTH, "ref name"
    ),
    "SSH: a command": Workload(
        lambda n: SshAction(SSH_SERVER, "deploy", create_repeater("systemctl restart ", "rm ")(n)),
        get_denial_detail,
        1000,
        commands.MAX_COMMAND_BYTES,
        "bytes",
    ),
    "SSH: a script": Workload(
        lambda n: SshAction(SSH_SERVER, "deploy", "a | " * (n // 4) + "a"), lambda a: get_denial_detail(a) and None, 100
    ),
    "response: secrets": Workload(
        lambda n: b"sk-hunter2" * n, create_scrubbing_runner(partial(Scrubber, SECRET_REGISTRY)), 500
    ),
    "response: near misses": Workload(
        lambda n: b"sk-hunter" * n, create_scrubbing_runner(partial(Scrubber, SECRET_REGISTRY)), 5000
    ),
    "response: WebSocket frames": Workload(
        lambda n: b"\x81\x01a" * n, create_scrubbing_runner(partial(WebSocketScrubber, SECRET_REGISTRY)), 100
    ),
    "response: events": Workload(
        lambda n: b"data:1\n\n" * n,
        create_scrubbing_runner(
            partial(documents.DocumentScrubber, SECRET_REGISTRY, b"text/event-stream", [], strict=True), 2**30
        ),
        200,
    ),
    "response: one event": Workload(
        lambda n: b"x" * n,
        create_scrubbing_runner(
            partial(documents.DocumentScrubber, SECRET_REGISTRY, b"text/event-stream", [], strict=True)
        ),
        20_000,
        documents.MAX_DOCUMENT_BYTES,
        "MiB",
    ),
    "response: gRPC message": Workload(
        build_compressed_message,
        create_scrubbing_runner(partial(grpc.GrpcScrubber, SECRET_REGISTRY, b"gzip")),
        200_000,
        grpc.MAX_DECOMPRESSED_MESSAGE_BYTES,
        "MiB",
    ),
    "response: fields": Workload(
        lambda n: json.dumps([{"iban": "a", "email": f"p{index}@corp.test"} for index in range(n)]).encode(),
        apply_response,
        50,
    ),
    **{
        f"scanned text: {unit}": Workload(create_repeater("", unit), scan_text, 2000)
        for unit in ("a", "a=", "-p ", "a://b:", "![", "<img ", "eyJa.", "-----BEGIN ", "curl ", "token: '", "?a&")
    },
}
