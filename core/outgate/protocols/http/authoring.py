"""Builds HTTP requests from command lines, test files and records."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from outgate.action import Action, Destination
from outgate.authoring import actions
from outgate.authoring.cases import CaseStep, encode_body
from outgate.authoring.reconstruction import GitFacts, MissingData
from outgate.git import pktline
from outgate.git.push import Push
from outgate.policy.hosts import parse_destination
from outgate.protocols.authoring import DrillInput, ExplainOptions, HostUsage, ProtocolAuthoring, StepKind, split_words
from outgate.protocols.base import Facts
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.drill import generate_requests
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.protocols.http.suggestions import HttpHostUsage
from outgate.records.redaction import REDACTED
from outgate.task import TOKEN_HEADER

_REQUEST = re.compile(r"(\S+) (https?)://([^/]+)(/.*)", re.DOTALL)
_NAME_PARAMETER_BY_METHOD = {"tools/call": "name", "prompts/get": "name"} | dict.fromkeys(
    ("resources/read", "resources/subscribe", "resources/unsubscribe"), "uri"
)


class _RequestFacts(GitFacts):
    query: str | None = None
    headers: dict[str, str] = {}  # noqa: RUF012
    upgrade: bool = False
    body: int | None = None
    mcp: list[tuple[str, str]] | None = None
    payload: bool = False
    operation: tuple[str, int] | None = None


def _rebuild_request(match: re.Match[str], facts: _RequestFacts, missing_data: set[MissingData]) -> HttpAction:
    target = match[4] if facts.query is None else f"{match[4]}?{facts.query}"
    # A recorded target is Latin-1. Any other character raises `UnicodeEncodeError` here.
    target.encode("latin-1")
    headers = {name.encode(): value.encode() for name, value in facts.headers.items()}
    missing_data.add(MissingData.HEADERS)
    if headers.pop(TOKEN_HEADER, None) is not None:
        missing_data.add(MissingData.TOKEN)
    if REDACTED in (facts.query or ""):
        missing_data.add(MissingData.QUERY)
    if facts.payload:
        missing_data.add(MissingData.PAYLOAD)
    body = b""
    if facts.body is not None:
        headers[b"content-length"] = b"%d" % facts.body
        body = _synthesize_body(match[4], facts)
        missing_data.add(MissingData.ARGUMENTS if body else MissingData.BODY)
    request_destination = parse_destination("https" if match[2] == "https" else "http", match[3])
    return HttpAction(
        request_destination, match[1], target, headers, body, upgrade=facts.upgrade, live_operation=facts.operation
    )


def _synthesize_body(path: str, facts: _RequestFacts) -> bytes:
    if facts.mcp:
        # These two methods identify their subject in several ways, and the record does not say which.
        if any(method in ("completion/complete", "subscriptions/listen") for method, _ in facts.mcp):
            return b""
        calls: list[tuple[str, dict[str, Any]]] = [
            # A reply or a task's method names no tool. With a payload or a task, it has `Gap.PAYLOAD`.
            (
                "ping" if method == "reply" or method.startswith("tasks/") else method,
                {_NAME_PARAMETER_BY_METHOD[method]: name} if method in _NAME_PARAMETER_BY_METHOD else {},
            )
            for method, name in facts.mcp
        ]
        return actions.encode_mcp_body(calls)
    if facts.git == "push":
        return actions.encode_push_body(facts.push)
    if path.endswith("/batch") and facts.git:
        return json.dumps({"operation": "download" if facts.git == "list" else "upload"}).encode()
    listing, fetching = actions.encode_git_command("ls-refs"), actions.encode_git_command("fetch")
    return {"list": listing, "fetch": fetching, "prepare": pktline.FLUSH}.get(facts.git, b"")


def _build_request(step: CaseStep) -> Action:
    method, url = split_words(step.http, 2)
    return actions.build_request(method, url, step.headers.items(), encode_body(step.body))


def _build_mcp_request(step: CaseStep) -> Action:
    assert step.mcp is not None
    call = step.mcp
    if [call.tool, call.prompt, call.resource].count(None) != 2:
        raise ValueError("this needs exactly one of tool, prompt and resource")
    params = {"name": call.tool or call.prompt, "arguments": call.arguments}
    method = "tools/call" if call.tool else "prompts/get" if call.prompt else "resources/read"
    body = actions.encode_mcp_body([(method, {"uri": call.resource} if call.resource else params)])
    return actions.build_request("POST", call.url, step.headers.items(), body)


def _build_git_action(step: CaseStep) -> Action:
    assert step.git is not None
    git = step.git
    updates = (
        *map(actions.build_ref_update, git.push),
        *(actions.build_ref_update(ref, creates=True) for ref in git.create),
        *(actions.build_ref_update(ref, deletes=True) for ref in git.delete),
    )
    if short_refs := [update.ref for update in updates if not update.ref.startswith("refs/")]:
        raise ValueError(f'"{short_refs[0]}" is not a full ref name, such as "refs/heads/{short_refs[0]}"')
    if git.options and not updates:
        raise ValueError("options need a ref to push")
    return actions.build_git_action(git.url, Push(updates, git.options) if updates else None, step.headers.items())


class HttpAuthoring(ProtocolAuthoring[CompiledHttpRule]):
    syntax = "METHOD URL"

    def parse_arguments(self, arguments: Sequence[str], options: ExplainOptions) -> Action:
        if len(arguments) != 2:
            raise ValueError(f'"{" ".join(arguments)}" is not an action')
        return actions.build_request(arguments[0], arguments[1], options.headers, options.body)

    def get_step_kinds(self) -> Mapping[str, StepKind]:
        fields = ("headers", "token")
        return {
            "http": StepKind(_build_request, self.syntax, (*fields, "body")),
            "mcp": StepKind(_build_mcp_request, "{url: URL, tool: NAME, arguments: {}}", fields),
            "git": StepKind(_build_git_action, "{url: URL, push: [refs/heads/NAME]}", fields),
        }

    def rebuild_action(self, target: str, facts: Facts, missing_data: set[MissingData]) -> Action | None:
        match = _REQUEST.fullmatch(target)
        return _rebuild_request(match, msgspec.convert(facts, _RequestFacts), missing_data) if match else None

    def create_host_usage(self) -> HostUsage:
        return HttpHostUsage()

    def generate_actions(
        self, rule: CompiledHttpRule, destination: Destination, drill_input: DrillInput
    ) -> Iterator[Action]:
        return generate_requests(rule.spec, destination, drill_input)
