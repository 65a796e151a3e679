"""A session's task, as stated by its dispatcher. A task can only narrow the policy."""

from typing import Annotated, Literal

from msgspec import Meta

from outgate.model.base import Class, Duration, Model, Name
from outgate.model.containment import Budget

TOKEN_HEADER = b"outgate-task"
# The key of a task's handle or token in W3C baggage.
BAGGAGE_KEY = "outgate.task"
# With a task id, the `Action.token` of a conversation. No header can contain NUL, so only the sidecar can set this.
CONVERSATION_PREFIX = "\0conversation/"

TaskStatus = Literal["active", "ended", "revoked"]

MAX_SUMMARY_LENGTH = 8192
"""Limit: Characters in a task's `summary`. Beyond it, the task is refused."""
MAX_PARAMS = 64
"""Limit: Entries in a task's `params`. Beyond it, the task is refused."""
MAX_PRINCIPAL_LENGTH = 256
"""Limit: Characters in a task's `principal`. Beyond it, the task is refused."""
MAX_TASK_RULES = 256
"""Limit: Names in a task's `rules`. Beyond it, the task is refused."""
MAX_COMBINED_SUMMARY_LENGTH = 2 * MAX_SUMMARY_LENGTH + 1


class CombinedTask(Model, frozen=True):
    """A pod's task joined with a token's, as a card shows it. Its limits fit any two tasks."""

    summary: Annotated[str, Meta(max_length=MAX_COMBINED_SUMMARY_LENGTH)] = ""
    principal: Annotated[str, Meta(max_length=MAX_PRINCIPAL_LENGTH)] = ""
    params: Annotated[dict[str, str | int], Meta(max_length=2 * MAX_PARAMS)] = {}  # noqa: RUF012
    max_class: Class | None = None
    rules: Annotated[tuple[Name, ...], Meta(max_length=MAX_TASK_RULES)] | None = None
    budget: Budget | None = None
    expires_after: Duration | None = None


class Task(CombinedTask, frozen=True):
    summary: Annotated[str, Meta(max_length=MAX_SUMMARY_LENGTH)] = ""
    params: Annotated[dict[str, str | int], Meta(max_length=MAX_PARAMS)] = {}  # noqa: RUF012
