"""The handles and trace ids by which an action names the conversation of an open inbound request."""

import re
import secrets
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate.task import CONVERSATION_PREFIX

MAX_TRACE_IDS = 65536
"""Limit: Trace ids of inbound requests that are remembered to detect reuse. Beyond it, the oldest is forgotten."""

_HANDLE_PREFIX = "h-"
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class InboundRequest(NamedTuple):
    task_id: str
    trace_id: str
    caller_token: Secret


def parse_trace_id(traceparent: str) -> str:
    """Return the trace id of a W3C `traceparent`, or an empty string if it is invalid."""
    match = _TRACEPARENT.fullmatch(traceparent.strip())
    return match[1] if match else ""


class TaskHandles:
    """The `resolve_` methods return a value for `Action.token`."""

    def __init__(self) -> None:
        self.requests: dict[str, InboundRequest] = {}
        # A caller chooses its trace id, so one that two tasks have used maps to "". Entries outlive their requests:
        # otherwise late work for one user would be attributed to the next user who sends the same id.
        self._tasks_by_trace: OrderedDict[str, str] = OrderedDict()

    @contextmanager
    def issue_handle(self, request: InboundRequest) -> Iterator[str]:
        """Yield a handle that is valid until the block exits."""
        handle = _HANDLE_PREFIX + secrets.token_hex(16)
        previous_task_id = self._tasks_by_trace.pop(request.trace_id, request.task_id)
        self._tasks_by_trace[request.trace_id] = request.task_id if previous_task_id == request.task_id else ""
        if len(self._tasks_by_trace) > MAX_TRACE_IDS:
            self._tasks_by_trace.popitem(last=False)
        self.requests[handle] = request
        try:
            yield handle
        finally:
            del self.requests[handle]

    def resolve_reference(self, reference: str) -> str:
        """`reference` is a handle or an issued token from the agent. Raise `ActionRefusedError` if it has expired."""
        if reference.startswith(_HANDLE_PREFIX):
            if request := self.requests.get(reference):
                return CONVERSATION_PREFIX + request.task_id
            raise ActionRefusedError(
                Reason.TASK_EXPIRED,
                "The task's handle expired with its inbound request. Finish the work before the response ends.",
            )
        if not (reference.isascii() and reference.isprintable()):
            raise ActionRefusedError(Reason.TASK_INVALID, "The task's reference is neither a handle nor a token.")
        return reference

    def resolve_traceparent(self, traceparent: str) -> str:
        """Return an empty string unless the trace id is of exactly one task, whose request is still open."""
        trace_id = parse_trace_id(traceparent)
        task_id = self._tasks_by_trace.get(trace_id)
        if task_id and any(request.trace_id == trace_id for request in self.requests.values()):
            return CONVERSATION_PREFIX + task_id
        return ""

    def get_caller_token(self, task_id: str) -> Secret | None:
        """Return the token of the task's newest open request."""
        return next(
            (request.caller_token for request in reversed(self.requests.values()) if request.task_id == task_id), None
        )
