"""Applies a tool's rule to its result by whichever route the result arrives.

A result usually answers its own call. It can also come through `tasks/get` or `tasks/result`, in a task
notification, or on the session's event stream, which carries resumed responses and every response of the older SSE
transport. So each response is searched for the handles that a server issues, which are registered under the call's
rule. A message that names a task gets that task's rule. If its tool is unknown, it gets the `redact`, `wrap` and
labels of every `mcp` rule of the host, and vouches for nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from outgate.containment.compiler import RuleContainment
from outgate.containment.handles import HandleOwner, HandleTable
from outgate.containment.response_history import ResponseSource
from outgate.policy.decision import Decision
from outgate.policy.paths import get_path_variants
from outgate.policy.policy import Policy
from outgate.policy.rules import UNTRUSTED, Rule
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import has_excess_punctuation
from outgate.protocols.http.matchers.jsonrpc import (
    McpMessage,
    encode_calls,
    format_request_handle,
    format_state_handle,
    format_task_handle,
)

_RESULT_KEYS = ("content", "contents", "messages", "structuredContent", "completion", "taskId", "task", "inputRequests")
_HANDLE_MARKERS = (b'"taskId"', b'"method"', b'"requestState"')


def is_mcp_exchange(decision: Decision) -> bool:
    return any(isinstance(part, McpMessage) for part in decision.parts)


class McpResponseRouter:
    """Handles the documents of one response. `add_labels` must save them before it returns."""

    def __init__(
        self,
        policy: Policy,
        action: HttpAction,
        decision: Decision,
        handles: HandleTable,
        source: ResponseSource,
        add_labels: Callable[[frozenset[str]], None],
        delimiter_nonce: str | None,
    ) -> None:
        self._policy, self._action, self._decision, self._handles = policy, action, decision, handles
        self._source, self._add_labels, self._delimiter_nonce = source, add_labels, delimiter_nonce
        by_rule = policy.containment.by_rule
        self._host_rules = {rule for rule in policy.get_table(action.destination).permitting_rules if by_rule[rule].mcp}
        self._own_rules = {
            part_decision.rule for part_decision in decision.part_decisions if not part_decision.preliminary
        }
        self._is_session_stream = action.method == "GET"
        self.is_strict = (self._is_session_stream or decision.preliminary) and any(
            by_rule[rule].redact or by_rule[rule].wrap or rule.labels - {UNTRUSTED} for rule in self._host_rules
        )
        """Whether a document that is too large to read must be refused."""
        # The server, not one tool, writes a listing, so it is no more trusted than the server's least trusted rule.
        path = get_path_variants(action.target.partition("?")[0])[0]
        self._server_rules = {
            rule
            for rule in self._host_rules
            if rule.paths is None or "{" in "".join(rule.paths.patterns) or rule.paths.matches(path, {})
        }
        if decision.preliminary and any(UNTRUSTED in rule.labels for rule in self._server_rules):
            add_labels(frozenset({UNTRUSTED}))
        self._describes_server = any(
            isinstance(part, McpMessage) and (part.lists or part.method in ("initialize", "server/discover"))
            for part in decision.parts
        )
        self.earlier_calls = self._get_earlier_calls()
        """What the agent sent before for this result, or None if it is unknown and nothing can be vouched for."""

    def _get_earlier_calls(self) -> bytes | None:
        calls: list[bytes | None] = []
        for part in self._decision.parts:
            if part.follow_up and not part.read:
                self._discard_call(part.handle)
            if part.follow_up:
                owner = self._handles.get_owner(self._action.destination, part.handle)
                calls.append(owner.call if owner else None)
            if part.payload.handles:
                calls.append(None)
        return None if None in calls else b"\n".join(filter(None, calls))

    def _discard_call(self, handle: str) -> None:
        if owner := self._handles.get_owner(self._action.destination, handle):
            self._handles.register(self._action.destination, handle, owner._replace(call=None))

    def route_document(self, document: bytes) -> bytes:
        """Return the filtered `document`, or the same object if unchanged. May raise `ActionRefusedError`."""
        if self._describes_server and document.lstrip().startswith((b"{", b"[")):
            document = self._wrap_listing(document)
        if not self._is_session_stream and not any(marker in document for marker in _HANDLE_MARKERS):
            return document
        if not document.lstrip().startswith((b"{", b"[")):
            return document
        rules: set[Rule] = set()
        if (messages := _decode_messages(document)) is None:
            rules = self._host_rules if self._decision.preliminary else rules
        for message in messages or ():
            self._register_handles(message)
            rules |= self._find_rules(message)
        rules -= self._own_rules
        return self._apply_rules(rules, document) if rules else document

    def _wrap_listing(self, document: bytes) -> bytes:
        by_rule = self._policy.containment.by_rule
        wraps = any(by_rule[rule].wrap for rule in self._server_rules)
        if not (wraps and self._delimiter_nonce and self._decision.preliminary) or self._is_session_stream:
            return document
        from outgate.containment.response_filter import ResponseFilter, create_delimiters

        delimiters = create_delimiters(self._delimiter_nonce, self._source.target, self._source.labels)
        return ResponseFilter([RuleContainment(mcp=True)], delimiters).filter_document(document)

    def _register_handles(self, message: dict[str, Any]) -> None:
        result = _get_object(message, "result")
        is_request = "method" in message and "id" in message
        if is_request and message["method"] != "ping":
            # The agent's reply is not visible here, and the result may echo it.
            self.earlier_calls = None
            for part in self._decision.parts:
                self._discard_call(part.handle)
        # In a batch under several rules, the agent could give two calls the same id.
        if len(self._own_rules) != 1:
            return
        (rule,) = self._own_rules
        handles = [format_request_handle(self._action, message["id"])] if is_request else []
        if "requestState" in result:
            handles.append(format_state_handle(result["requestState"]))
        task_id = _get_object(result, "task").get("taskId", result.get("taskId"))
        if task_id is not None and not any(part.follow_up for part in self._decision.parts):
            handles.append(format_task_handle(task_id))
        can_vouch = self.earlier_calls is not None and self._policy.containment.by_rule[rule].vouches
        for handle in handles:
            call = encode_calls(self._decision.parts) if can_vouch else None
            self._handles.register(self._action.destination, handle, HandleOwner(rule.name if rule else "", call))

    def _find_rules(self, message: dict[str, Any]) -> set[Rule]:
        rules: set[Rule] = set()
        for task_id in _find_task_ids(message):
            owner = self._handles.get_owner(self._action.destination, format_task_handle(task_id))
            rule = self._policy.rules_by_name.get(owner.rule_name) if owner else None
            rules |= {rule} if rule else self._host_rules
        is_result = any(key in _get_object(message, "result") for key in _RESULT_KEYS)
        has_error_data = "data" in _get_object(message, "error")
        return self._host_rules if self._is_session_stream and (is_result or has_error_data) else rules

    def _apply_rules(self, rules: set[Rule], document: bytes) -> bytes:
        labels = frozenset[str]().union(*(rule.labels for rule in rules))
        self._add_labels(labels)
        containments = [self._policy.containment.by_rule[rule] for rule in rules]
        wraps = any(containment.wrap for containment in containments)
        if not wraps and not any(containment.redact for containment in containments):
            return document
        from outgate.containment.response_filter import ResponseFilter, create_delimiters

        delimiters = (
            create_delimiters(self._delimiter_nonce, self._source.target, labels)
            if wraps and self._delimiter_nonce
            else None
        )
        return ResponseFilter(containments, delimiters).filter_document(document)


def _get_object(message: dict[str, Any], key: str) -> dict[str, Any]:
    value = message.get(key)
    return value if isinstance(value, dict) else {}


def _find_task_ids(message: dict[str, Any]) -> Iterator[object]:
    """Yield the task ids in a notification or a `tasks/list` result."""
    tasks = _get_object(message, "result").get("tasks")
    for task in [_get_object(message, "params"), *(tasks if isinstance(tasks, list) else ())]:
        if isinstance(task, dict) and "taskId" in task:
            yield task["taskId"]


def _decode_messages(document: bytes) -> list[dict[str, Any]] | None:
    if has_excess_punctuation(document):
        return None
    try:
        decoded = msgspec.json.decode(document)
    except ValueError, RecursionError:
        return None
    return [message for message in (decoded if isinstance(decoded, list) else [decoded]) if isinstance(message, dict)]
