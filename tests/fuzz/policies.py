"""Fuzz targets for policies, patterns, manifests and exports. Each must parse, or raise its documented error."""

import json
import re
from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from outgate.authoring.cases import CaseSuite
from outgate.containment.jsonpath import FieldPath
from outgate.loader import lint
from outgate.loader.ceilings import load_ceiling
from outgate.loader.yaml_parser import YamlError, parse_yaml
from outgate.policy import hosts, paths
from outgate.policy.findings import PolicyError
from outgate.policy.validation import convert_to_model
from outgate.records.export_format import TrustedKeys
from outgate.records.verifier import VerificationError, Verifier
from outgate_operator.config import InstallConfig
from outgate_operator.pods.manifests import inject_manifests
from outgate_operator.pods.pod_spec import AdmissionError
from outgate_sidecar.credentials.file_backend import FileBackend
from tests.fuzz.registry import decode_text, register_target, split_fields
from tests.support.policies import POLICY_HEADER, load_documents
from tests.support.prerequisites import ROOT

VECTORS = json.loads((ROOT / "docs/record-vectors.json").read_text())
EXPORT = "\n".join(VECTORS["export"]).encode()
TRUSTED = TrustedKeys([Ed25519PrivateKey.from_private_bytes(bytes.fromhex(VECTORS["reviewSeed"])).public_key()])
EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))
SAMPLE = load_documents(f"{POLICY_HEADER}  serviceAccounts: [default]")[0]


@register_target(
    *(path.read_bytes() for path in EXAMPLES if ".test" not in path.suffixes), "a: &a [1, {<<: {b: !!int 2}}]"
)
def policy_file(data):
    documents, errors = load_documents(data)
    assert documents or errors
    for document in documents:
        document.locate_findings(lint.lint_policy(document.policy))


@register_target(
    "hosts: ['*.a.test:8443', 'http://10.0.0.0/8'], paths: ['/a/**/{task.b}'], networks: ['fd00::/8']",
    "hosts: [a.test], methods: [POST], class: write, when: \"body.to.all(a, a.matches('^x+$')) && size(query) < 2\"",
    "hosts: [a.test], methods: [PUT], class: write, schema: {properties: {a: {pattern: x, items: {$ref: '#'}}}}",
    "hosts: [a], methods: [PUT], class: write, guard: ['$.to[*]'], redact: ['$..b'], limit: {requests: 1, per: 1m}",
    "hosts: [a.test], class: read, mcp: {tools: [get_*], resources: ['file:///a/**']}, hold: 5s",
    "hosts: [a.test], class: write, git: {repos: [a/*], push: [refs/heads/**]}",
)
def rule(data):
    policy_file(f"{POLICY_HEADER}  serviceAccounts: [a]\n  http: [{{name: r, ".encode() + data + b"}]")


@register_target(
    "namespaceSelector: {matchExpressions: [{key: a, operator: NotIn, values: [b]}]}\napprovalAbove: write\n"
    "deniedHosts: ['*.a.test', 10.0.0.0/8]\nvaultPaths: ['kv/{namespace}/**']"
)
def ceiling(data):
    with suppress(YamlError, PolicyError):
        for tree in parse_yaml(data):
            load_ceiling("a", tree.value)


@register_target(*(path.read_bytes() for path in EXAMPLES if ".test" in path.suffixes))
def cases_file(data):
    with suppress(YamlError, PolicyError):
        for tree in parse_yaml(data):
            convert_to_model(tree.value, CaseSuite)


@register_target("api: value\n---\naws: {a: b, c: [d]}\n")
def secrets_file(data):
    try:
        FileBackend(data)
    except ValueError as error:
        if "the secrets file" not in str(error):
            raise


@register_target(
    "API.Test.:443", "[::ffff:10.0.0.1]:80", "http://*.a.test", "10.0.0.0/8:22", "xn--bcher-kva.test", "0x7f.1"
)
def host(data):
    with suppress(ValueError):
        hosts.parse_host_pattern(decode_text(data), "https")
    try:
        destination = hosts.parse_destination("https", decode_text(data))
    except ValueError:
        return
    assert hosts.parse_destination("https", destination.authority) == destination


def _matches_reference(pattern, path):
    """A slow, recursive reference implementation of glob matching."""
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(_matches_reference(pattern[1:], path[skipped:]) for skipped in range(len(path) + 1))
    regex = ".+" if pattern[0] == "*" else pattern[0].replace("*", ".*")
    return bool(path and re.fullmatch(regex, path[0])) and _matches_reference(pattern[1:], path[1:])


@register_target("a/**/b*a/*\na/b/baa/b", "**/a/**\nb/a")
def glob(data):
    pattern, path = ("/" + re.sub("[^ab/*]", "", decode_text(item))[:16] for item in split_fields(data, 2))
    try:
        paths.validate_path_pattern(pattern)
    except ValueError:
        return
    assert paths.PathSet((pattern,)).matches(path, {}) == _matches_reference(pattern.split("/"), path.split("/"))


@register_target('$.to[*].email\n{"to": [{"email": "a"}, 1, null]}', '$..a[0:2]\n{"a": [{"a": [true]}]}')
def json_field(data):
    path, document = split_fields(data, 2)
    try:
        field, value = FieldPath(decode_text(path)), json.loads(document)
    except ValueError, RecursionError:
        return
    with suppress(RecursionError):
        assert all(isinstance(item, str) for item in field.find_guarded_values(value))
        field.remove_matches(value)


@register_target(
    "kind: Pod\nmetadata: {annotations: {outgate.dev/task: '{}'}}\nspec:\n  volumes: [{name: v, emptyDir: {}}]\n"
    "  containers: [{name: a, env: [{name: A, value: b}], ports: [{name: p, containerPort: 80}],\n"
    "    readinessProbe: {httpGet: {port: p}}, securityContext: {runAsUser: 1, capabilities: {add: [CHOWN]}}}]"
)
def pod_manifest(data):
    with suppress(YamlError, AdmissionError):
        inject_manifests([tree.value for tree in parse_yaml(data)], SAMPLE, InstallConfig(), "sample")


@register_target(EXPORT)
def export(data):
    with suppress(VerificationError):
        Verifier(data.split(b"\n"), TRUSTED).verify()
        assert data.split() == EXPORT.split()
