"""Builders of policies, requests and decisions for tests."""

import json
from typing import Any

import pytest
import yaml

from outgate.decide import decide
from outgate.loader.documents import NO_POLICY, LocatedFinding, PolicyDocument, load_policy_file, load_spec
from outgate.policy.decision import Decision
from outgate.policy.findings import PolicyError
from outgate.policy.hosts import parse_destination
from outgate.policy.policy import Policy
from outgate.protocols.http.action import HttpAction
from outgate.state import State

POLICY_HEADER = "apiVersion: outgate.dev/v1alpha1\nkind: AgentPolicy\nmetadata: {name: sample}\nspec:\n"


def load_documents(data: bytes | str) -> tuple[list[PolicyDocument], list[LocatedFinding]]:
    """Return the valid policies in a file, and the errors in the rest. A file with no policy is an error."""
    contents = load_policy_file(data)
    return contents.documents, contents.errors or ([] if contents.documents else [NO_POLICY])


def compile_http_policy(*rules: str | dict[str, Any], **spec: Any) -> Policy:
    """Compile rules given as mappings or YAML flow-mapping contents. Defaults: name r0, r1... and host api.test."""
    parsed_rules = [yaml.load(f"{{{rule}}}", yaml.CSafeLoader) if isinstance(rule, str) else rule for rule in rules]
    named_rules = [{"name": f"r{index}", "hosts": ["api.test"], **rule} for index, rule in enumerate(parsed_rules)]
    return load_spec({"http": named_rules, **spec})


def get_policy_error(*rules: str | dict[str, Any], **spec: Any) -> str:
    with pytest.raises(PolicyError) as caught:
        compile_http_policy(*rules, **spec)
    return str(caught.value)


def build_http_request(line: str, body: Any = b"", headers: dict[str, str] | None = None, **fields: Any) -> HttpAction:
    """`line` is a method and a URL, or a path on api.test. A body that is not bytes is sent as JSON."""
    method, url = line.split(" ", 1)
    scheme, _, rest = (f"https://api.test{url}" if url.startswith("/") else url).partition("://")
    authority, _, path = rest.partition("/")
    default_headers = {"content-type": "application/json"} if body != b"" else {}
    encoded = {name.encode(): value.encode() for name, value in {**default_headers, **(headers or {})}.items()}
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return HttpAction(parse_destination(scheme, authority), method, f"/{path}", encoded, data, **fields)


def decide_request(policy: Policy, *request: Any, state: State | None = None, **fields: Any) -> Decision:
    return decide(policy, state or State(), build_http_request(*request, **fields), 0)
