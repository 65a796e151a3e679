"""Typed matchers and conditions, which evaluate the application-level content of an HTTP request.

A *matcher* parses a request into *parts*, such as GraphQL root fields or MCP calls, and matches each part. A
*condition* (`when`, `schema`) is a predicate on the request. A *variant* is another form of a name or request that some
server treats as equivalent.

A matcher's module defines one `MatcherKind`, which `registry.py` lists. That value has every property that other
packages need, and none of its fields has a default, so an omission is a type error. A library is imported only when a
policy uses the matcher or condition that needs it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from outgate.action import ActionPart
from outgate.model.base import Effect
from outgate.model.http import HttpRule
from outgate.policy.findings import FindingCollector
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError
from outgate.state import State


class Matcher(Protocol):
    """One rule's matcher. If it was built for `Effect.DENY`, it also matches variants and equivalent requests."""

    @property
    def permits(self) -> str | None:
        """What the matcher allows beyond reading, such as "a push", or None."""

    def parse_parts(self, action: HttpAction, path: str) -> Sequence[ActionPart]:
        """Return the parts of `action`, or none if it is of another protocol. `path` is one variant of its path.

        Raise `BodyNeededError` if the body is incomplete, or `ActionRefusedError` if the request is ambiguous.
        """

    def matches(self, part: ActionPart) -> bool:
        """Return whether `part` matches. A part of another protocol does not."""


class GuardDocument(NamedTuple):
    """The document that a guard reads for a part, since the raw body can differ from what the server executes.

    The document is `{root_key: build(part)}`. `arguments_path` is the JSONPath of the call's arguments in it.
    """

    root_key: str
    arguments_path: str
    build: Callable[[Any], object]


class RefusalResponse(NamedTuple):
    status: int
    content_type: bytes
    body: bytes
    headers: Sequence[tuple[bytes, bytes]] = ()


class ExampleRequest(NamedTuple):
    """An empty `path` means each of the rule's paths. A `body` of None means any body."""

    method: str
    path: str
    body: bytes | None
    content_type: str = "application/json"


# Returns a name that matches a pattern.
FillPattern = Callable[[str], str]


@dataclass(frozen=True, kw_only=True)
class MatcherKind[Spec]:
    name: str
    """The field of `HttpRule`, and the prefix of the CEL variables."""
    get_spec: Callable[[HttpRule], Spec | None]
    build: Callable[[Spec, Effect, FindingCollector], Matcher]
    default_methods: frozenset[str]
    default_paths: tuple[str, ...] | None
    """None for every path. A protocol that does not show in the path needs some, or its bodies reach any endpoint."""
    cel_variables: Mapping[str, Literal["string", "object"]]
    """The attributes of a part that `when` can read."""
    guard_document: GuardDocument | None
    """None if a guard reads the request's body and query."""
    streams: bool
    """Whether a body is unbounded or may wait for the response, so that nothing can buffer it."""
    supports_upgrade: bool
    """Whether the request's head is enough to evaluate a WebSocket."""
    reads_query: bool
    """Whether parts depend on query values, which a record may have redacted."""
    checks_variants: bool
    """Whether the matcher itself refuses variants. If not, an approve rule finds them with a deny matcher."""
    has_tool_results: bool
    """Whether responses are MCP messages, inside which `redact`, `vouches` and `wrap` apply."""
    format_refusal: Callable[[HttpAction, ActionRefusedError, bytes], RefusalResponse | None]
    """A refusal in the client's own format, or None for another client. The last argument is the RFC 9457 body."""
    generate_examples: Callable[[Spec, dict[str, Any], FillPattern], Iterable[ExampleRequest]]
    """Requests that the matcher may match, with the given arguments where it has any, for `outgate drill`."""


def format_refusal_message(refusal: ActionRefusedError) -> str:
    return f"Outgate: {refusal.detail}".encode(errors="backslashreplace").decode()


class Condition(Protocol):
    @property
    def reads_body(self) -> bool: ...

    @property
    def reads_call(self) -> bool:
        """Whether it reads the body or a part, in addition to the request's head and the session."""

    def reads_key(self, key: str) -> bool:
        """Return whether it references `key` or a variant of it."""

    def reads_query_parameter(self, name: str, in_json: bool) -> bool:
        """Whether the body parameter `name` could change the result on a server that merges it into the query."""

    def evaluate(self, action: HttpAction, path: str, part: ActionPart | None, state: State) -> bool:
        """Raise `BodyNeededError` if the body is incomplete, or `ActionRefusedError` if evaluation fails."""

    def describe_mismatch(self, action: HttpAction) -> str:
        """Return why the condition is false, as the continuation of `Rule "name" `."""
