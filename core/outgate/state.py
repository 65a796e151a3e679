"""A session's immutable state, and `apply_event`, the only function that derives a new one."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from outgate import events
from outgate.events import ApprovalStatus, Charge, UsageCounts
from outgate.task import Task, TaskStatus
from outgate.trace import LabelSource

# A deferred card approves something else than a held one: that the sidecar sends the action. So its digest differs.
DEFERRED_DIGEST_SUFFIX = ":deferred"
MAX_USED_APPROVALS = 1024
"""Limit: Sent deferred requests that a session recognizes. A repeat of an older one creates a new card."""


class Approval(msgspec.Struct, frozen=True):
    id: str
    digest: str
    expires: float
    status: ApprovalStatus = ApprovalStatus.PENDING
    comment: str = ""
    approvers: tuple[str, ...] = ()

    @property
    def deferred(self) -> bool:
        return self.digest.endswith(DEFERRED_DIGEST_SUFFIX)

    task: str = ""


class TaskState(msgspec.Struct, frozen=True):
    """`origins` has the task's labels. `conversation` is set if the task was made from an inbound request."""

    origins: dict[str, LabelSource] = {}
    expires: float = 0.0
    status: TaskStatus = "active"
    conversation: Task | None = None


NEW_TASK_STATE = TaskState()


class State(msgspec.Struct, frozen=True):
    """A session's state. Leases are on the monotonic clock of `decide`, and that clock plus `epoch` is Unix time.

    `memory` is a `ResponseHistory`. It and `isolated`, the tasks by id, are too large to copy, so they are mutated in
    place, and `task_revision` counts the changes to tasks' labels. `task_labels` is the union of those labels, which an
    action with no task has. The last three fields are set only in a state narrowed by a task.
    """

    task: Task = msgspec.field(default_factory=Task)
    labels: frozenset[str] = frozenset()
    origins: dict[str, LabelSource] = {}
    isolated: dict[str, TaskState] = {}
    task_labels: frozenset[str] = frozenset()
    task_revision: int = 0
    approvals: tuple[Approval, ...] = ()
    # Deferred approvals that were used. Until one expires, a repeat of its action gets the saved response.
    used_approvals: tuple[Approval, ...] = ()
    admitted: bool = False
    locked: bool = False
    revoked: bool = False
    started: float = math.inf
    policy_revision: int = 0
    spent: UsageCounts = {}

    others_spent: UsageCounts = {}
    task_key: str = ""
    workload: str = ""
    policy_lease: float = math.inf
    session_lease: float = math.inf
    epoch: float = 0.0
    memory: Any = None

    scope: str = ""
    token_tasks: tuple[tuple[str, Task], ...] = ()
    token_expires: float = 0.0

    @property
    def is_narrowed(self) -> bool:
        task = self.task
        return bool(self.token_tasks or task.max_class or task.budget or task.rules is not None)

    @property
    def task_id(self) -> str:
        """The id of the conversation or issued token that narrows this state, or an empty string."""
        return self.token_tasks[0][0] if self.token_tasks else ""

    def get_count(self, counter_name: str, now: float) -> int:
        """Return the unexpired charges of this session, and of the other pods of its Job."""
        counts = [*self.spent.get(counter_name, {}).items(), *self.others_spent.get(counter_name, {}).items()]
        return sum(count for expiry_time, count in counts if not 0 < expiry_time <= now)

    def get_task_labels(self, task: str) -> frozenset[str]:
        return frozenset(self.isolated.get(task, NEW_TASK_STATE).origins)

    def get_approval(self, approval_id: str) -> Approval | None:
        return next((approval for approval in self.approvals if approval.id == approval_id), None)


def apply_event(state: State, event: events.Event | events.UnrecordedEvent) -> State:
    """Return the state after `event`, which is the same object if the event changes nothing."""
    # Every action produces these two events, and `match` is slow.
    if type(event) is events.Outcome:
        return state
    if type(event) is events.Intent:
        state = _add_charges(state, event.charges) if event.charges else state
        return state if event.approval is None else _use_approval(state, event.approval)
    match event:
        case events.Charged():
            return _add_charges(state, event.charges)
        case events.Opened():
            return replace(state, started=min(state.started, event.time))
        case events.Held():
            return replace(
                state,
                approvals=(*state.approvals, Approval(event.approval, event.digest, event.expires, task=event.task)),
            )
        case events.Answered():
            return replace(state, approvals=tuple(_apply_answer(approval, event) for approval in state.approvals))
        case events.Retired():
            retired = (
                replace(approval, digest="") if approval.id == event.approval else approval
                for approval in state.approvals
            )
            return replace(state, approvals=tuple(retired))
        case events.Dropped():
            return _remove_approval(state, event.approval)
        case events.Admitted():
            return replace(_remove_approval(state, event.approval), admitted=state.admitted or not event.budget)
        case events.Labelled():
            return _add_labels(state, event)
        case events.Restricted():
            return replace(state, locked=event.locked, revoked=state.revoked or event.revoked)
        case events.Loaded():
            return replace(state, policy_revision=max(state.policy_revision, event.revision))
        case events.JobStateReceived():
            return replace(
                state,
                started=min(state.started, event.started),
                others_spent=event.spent,
                task_key=event.task_key,
                workload=event.workload,
            )
        case events.Leased():
            return replace(
                state,
                policy_lease=state.policy_lease if event.policy is None else event.policy,
                session_lease=state.session_lease if event.session is None else event.session,
            )
        case events.ClockAdvanced():
            return _remove_expired(state, event)
        case events.TaskUpdated():
            _update_task(state, event.task, expires=event.expires, status=event.status)
        case events.ConversationUpdated():
            _update_task(state, event.task, conversation=event.conversation)
        case events.TaskEvicted():
            state.isolated.pop(event.task, None)
    return state


def _remove_approval(state: State, approval_id: str) -> State:
    return replace(state, approvals=tuple(approval for approval in state.approvals if approval.id != approval_id))


def _use_approval(state: State, approval_id: str) -> State:
    if (approval := state.get_approval(approval_id)) and approval.deferred:
        state = replace(state, used_approvals=(*state.used_approvals[1 - MAX_USED_APPROVALS :], approval))
    return _remove_approval(state, approval_id)


def _apply_answer(approval: Approval, event: events.Answered) -> Approval:
    """Apply `event` if it is the first answer to `approval`."""
    if approval.id != event.approval or approval.status is not ApprovalStatus.PENDING:
        return approval
    return replace(
        approval, status=event.status, expires=event.expires, comment=event.comment, approvers=event.approvers
    )


def _add_charges(state: State, charges: Iterable[Charge]) -> State:
    spent = state.spent.copy()
    for counter_name, expiry_time, amount in charges:
        counts = spent[counter_name] = spent.get(counter_name, {}).copy()
        counts[expiry_time] = counts.get(expiry_time, 0) + amount
    return replace(state, spent=spent)


def _update_task(state: State, task_id: str, **changes: Any) -> None:
    state.isolated[task_id] = replace(state.isolated.get(task_id, NEW_TASK_STATE), **changes)


def _add_labels(state: State, event: events.Labelled) -> State:
    """Add labels to the event's task, or else to the session. An unchanged field keeps its identity."""
    if not event.labels.keys() <= state.origins.keys():
        state = replace(state, origins=event.labels | state.origins)
    if not event.task:
        return replace(state, labels=state.labels.union(event.labels))
    _update_task(state, event.task, origins=event.labels | state.isolated.get(event.task, NEW_TASK_STATE).origins)
    if not state.task_labels.issuperset(event.labels):
        state = replace(state, task_labels=state.task_labels.union(event.labels))
    return replace(state, task_revision=state.task_revision + 1)


def _remove_expired(state: State, event: events.ClockAdvanced) -> State:
    now = event.time
    used = tuple(approval for approval in state.used_approvals if approval.expires > now)
    unexpired = (
        {expiry_time: count for expiry_time, count in counts.items() if not 0 < expiry_time <= now}
        for counts in state.spent.values()
    )
    spent = {counter_name: counts for counter_name, counts in zip(state.spent, unexpired, strict=True) if counts}
    return replace(
        state,
        epoch=event.epoch,
        used_approvals=state.used_approvals if len(used) == len(state.used_approvals) else used,
        spent=state.spent if spent == state.spent else spent,
    )
