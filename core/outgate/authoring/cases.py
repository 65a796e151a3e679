"""The schema of an `outgate test` file, and the conversion of its steps to actions."""

import json
from functools import cache
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import fields

from outgate.action import Action
from outgate.model.base import Class, Duration, Effect, Model, Name, doc
from outgate.policy.findings import FindingCollector
from outgate.protocols.authoring import StepKind
from outgate.protocols.registry import PROTOCOLS
from outgate.reasons import Reason
from outgate.task import Task

MAX_REPEAT = 10_000
"""Limit: `repeat` of one step in a file of cases. Beyond it, the file is invalid."""


class GitStep(Model, frozen=True):
    """A push, or a fetch if it lists no ref."""

    url: Annotated[str, doc("HTTP, `ssh://` or `USER@HOST:PATH`.")]
    push: Annotated[tuple[str, ...], doc("Refs to update.")] = ()
    create: Annotated[tuple[str, ...], doc("Refs to create.")] = ()
    delete: Annotated[tuple[str, ...], doc("Refs to delete.")] = ()
    options: Annotated[tuple[str, ...], doc("Push options.")] = ()


class McpStep(Model, frozen=True):
    url: Annotated[str, doc("The server's endpoint.")]
    tool: Annotated[str | None, doc("The tool to call.")] = None
    prompt: Annotated[str | None, doc("Or the prompt to get.")] = None
    resource: Annotated[str | None, doc("Or the resource to read.")] = None
    arguments: Annotated[dict[str, Any], doc("The arguments.")] = {}  # noqa: RUF012


class StepResponse(Model, frozen=True):
    status: Annotated[int, Meta(ge=100, le=599), doc("The HTTP status.")] = 200
    body: Annotated[Any, doc("The body, or for `mcp` the tool's result.")] = None
    hides: Annotated[tuple[str, ...], doc("Text that the rule must redact.")] = ()


class CaseStep(Model, frozen=True, kw_only=True):
    http: Annotated[str | None, doc("`METHOD URL`. A `wss://` URL is a WebSocket.")] = None
    mcp: Annotated[McpStep | None, doc("An MCP call.")] = None
    git: Annotated[GitStep | None, doc("A push, or with no ref a fetch.")] = None
    ssh: Annotated[str | None, doc("`USER@HOST COMMAND`. With no command, a shell.")] = None
    sftp: Annotated[str | None, doc("`USER@HOST read PATH`, or `write`.")] = None
    forward: Annotated[str | None, doc("`USER@HOST HOST:PORT`.")] = None
    postgres: Annotated[str | None, doc("`HOST/DATABASE SQL`.")] = None
    tcp: Annotated[str | None, doc("`HOST:PORT`.")] = None
    wait: Annotated[Duration | None, doc("A duration that passes, such as `1h`.")] = None

    headers: Annotated[dict[str, str], doc("The request's headers.")] = {}  # noqa: RUF012
    body: Annotated[Any, doc("The request's body: a string as it is, any other value as JSON.")] = None
    token: Annotated[str | None, doc("Which of the case's `tokens` to send.")] = None
    parameters: Annotated[tuple[Any, ...], doc("The SQL statement's parameters.")] = ()
    stdin: Annotated[bool, doc("The SSH command is sent input.")] = False
    pty: Annotated[bool, doc("The SSH command has a terminal.")] = False
    repeat: Annotated[int, Meta(ge=1, le=MAX_REPEAT), doc("How many times to take the step.")] = 1

    expect: Annotated[Effect | None, doc("Required for an action: `allow`, `approve` or `deny`.")] = None
    rule: Annotated[Name | None, doc("The expected rule.")] = None
    reason: Annotated[Reason | None, doc("The expected reason.")] = None
    class_: Annotated[Class | None, doc("The expected class.")] = field(default=None, name="class")
    credential: Annotated[str | None, doc("The expected credential.")] = None
    approved: Annotated[bool, doc("A person approves the held action, so it is sent.")] = False
    response: Annotated[StepResponse | None, doc("The response, which can vouch for values.")] = None
    labels_after: Annotated[tuple[Name, ...] | None, doc("All of the session's expected labels after the step.")] = None


class Case(CaseStep, frozen=True, kw_only=True):
    """One simulated session. It has either `steps` or the fields of a single step."""

    name: Annotated[str, doc("Default: its first action.")] = ""
    task: Annotated[Task | None, doc("Replaces the file's task.")] = None
    labels: Annotated[tuple[Name, ...], doc("The session's initial labels, such as a store would give.")] = ()
    tokens: Annotated[dict[str, Task], doc("Tasks by name, each issued as a token when the session starts.")] = {}  # noqa: RUF012
    admitted: Annotated[bool, doc("`false` starts before a person has admitted the session.")] = True
    steps: Annotated[tuple[CaseStep, ...], doc("The steps. A case with one step can have its fields instead.")] = ()


class CaseSuite(Model, frozen=True, kw_only=True):
    policy: Annotated[str | None, doc("The policy's path, relative to this file.")] = None
    policy_name: Annotated[str | None, doc("Which policy, if that file has several.")] = None
    task: Annotated[Task | None, doc("The pod's task.")] = None
    cases: Annotated[
        tuple[Case, ...], Meta(min_length=1), doc("Each is a new session, and stops at its first failure.")
    ]


def encode_body(body: Any) -> bytes:
    """Encode a string as UTF-8, None as empty, and any other value as JSON."""
    return b"" if body is None else (body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)).encode()


@cache
def _load_step_kinds() -> dict[str, StepKind]:
    tables = (protocol.load_authoring().get_step_kinds() for protocol in PROTOCOLS.values())
    return {name: kind for table in tables for name, kind in table.items()}


_DEFAULT_STEP = CaseStep()


def get_set_fields(step: CaseStep) -> list[str]:
    """Return the serialized names of the fields of `step` that differ from their defaults."""
    return [
        step_field.encode_name
        for step_field in fields(CaseStep)
        if getattr(step, step_field.name) != getattr(_DEFAULT_STEP, step_field.name)
    ]


def build_step_action(step: CaseStep, report: FindingCollector) -> Action | None:
    """Return the action of `step`, or None if it is a wait or has an error, which is added to `report`."""
    set_fields, step_kinds = get_set_fields(step), _load_step_kinds()
    kinds = [name for name in set_fields if name in step_kinds]
    if set_fields == ["wait"]:
        return None
    if step.wait:
        report.for_field("wait").add_error("a wait takes no other field; make it a step of its own")
        return None
    if len(kinds) != 1:
        problem = f"has {' and '.join(kinds)}; give each a step of its own" if kinds else "has no action"
        report.add_error(f"this {problem}" + ("" if kinds else f"; add one of {', '.join(step_kinds)}"))
        return None
    build, syntax, allowed_fields = step_kinds[kinds[0]]
    for name in sorted(
        {name for kind in step_kinds.values() for name in kind.fields}.intersection(set_fields).difference(
            allowed_fields
        )
    ):
        report.for_field(name).add_error(f"{kinds[0]} takes no {name}; remove it")
    if step.expect is None:
        report.add_error("this expects nothing; add expect: allow, approve or deny")
    elif step.approved and step.expect is not Effect.APPROVE:
        report.for_field("approved").add_error(
            "the action needs no approval; write expect: approve, or remove approved"
        )
    elif step.response and step.expect is not Effect.ALLOW and not step.approved:
        report.for_field("response").add_error(
            "the action is not sent; remove response, or add approved: true to a held one"
        )
    try:
        return build(step)
    except ValueError as error:
        report.for_field(kinds[0]).add_error(f"{error}; write {kinds[0]}: {syntax}")
        return None
