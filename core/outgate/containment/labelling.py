"""The effects of a response on a session, without I/O. The sidecar and the simulation both apply them from here.

Reference: Containment / When labels apply

Labels apply before the agent sees a byte of the response. An upload that is open when a label arrives is evaluated
again, and aborted if it would now be held. An action that can keep sending after its own response (a WebSocket, TCP,
SSH with `stdin`) is evaluated from the start as having its rule's labels. An MCP server's handshake and listings are
trusted only if all of its rules are.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

from outgate import events
from outgate.containment.compiler import RuleContainment
from outgate.containment.response_history import ResponseSource
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.protocols.http.matchers.jsonrpc import McpMessage
from outgate.records.redaction import redact_command
from outgate.state import State
from outgate.trace import LabelSource

MAX_SOURCE_CHARACTERS = 200
_MAX_NAMED_TOOLS = 3
_TOOL_PREFIX = " (tool "
# The names that MCP recommends. Any other is the agent's free text, which must not read as part of a card's sentence.
_TOOL_NAME = re.compile(r"[\w./:-]{1,64}", re.ASCII)
_redact_tool_name = lru_cache(maxsize=256)(redact_command)


def create_source(policy: Policy, decision: Decision, target: str, now: float) -> ResponseSource:
    """Describe the response to `target` for the response history. `now` is Unix time."""
    description = target[:MAX_SOURCE_CHARACTERS] + (_format_tool_suffix(decision) if decision.parts else "")
    return ResponseSource(description, now, decision.labels, policy.containment.by_rule[decision.rule].store)


def _format_tool_suffix(decision: Decision) -> str:
    """Name the tools that an MCP request calls, since all calls to one server have the same URL."""
    tools = (part.name for part in decision.parts if isinstance(part, McpMessage) and part.kind == "tool")
    if not (names := list(dict.fromkeys(filter(_TOOL_NAME.fullmatch, tools)))):
        return ""
    remainder = ", and others" if len(names) > _MAX_NAMED_TOOLS else ""
    return f"{_TOOL_PREFIX}{', '.join(map(_redact_tool_name, names[:_MAX_NAMED_TOOLS]))}{remainder})"


def strip_tool_suffix(source: str) -> str:
    return source.partition(_TOOL_PREFIX)[0]


def get_label_origins(source: ResponseSource, session_id: str) -> dict[str, LabelSource]:
    return dict.fromkeys(source.labels, LabelSource(f"the response to {source.target}", session_id, source.time))


def create_label_event(state: State, origins: Mapping[str, LabelSource], view: State | None) -> events.Labelled | None:
    """Return the event that adds the missing labels, or None. If `view` is an isolated task's, only it gains them."""
    task, expires = (view.scope, view.token_expires) if view and view.scope else ("", 0.0)
    present = state.labels | state.get_task_labels(task)
    missing = {label: origin for label, origin in origins.items() if label not in present}
    return events.Labelled(missing, task, expires) if missing else None


def get_response_containments(policy: Policy, decision: Decision) -> list[RuleContainment]:
    """Return the `RuleContainment` of every rule whose data the response can contain."""
    rules = {
        part_decision.rule for part_decision in decision.part_decisions or (decision,) if not part_decision.preliminary
    }
    return [policy.containment.by_rule[rule] for rule in rules]
