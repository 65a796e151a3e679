"""Messages for the state of a task that runs on several pods, and for budgets that pods share.

A sidecar caches a task, so that a read needs no round trip. Review lists the *holders* of each cached copy, and a copy
is valid only while its holder's lease is. Before a pod sends an action that will add a label, it runs a *barrier*:
review stores the label, sends `TaskChanged` to every other holder, and reports `is_settled` once each has synchronized
or lost its lease. Only then is the action sent, so no pod can decide without a label whose data an agent has seen.

Review sends these messages only in reply, or to a sidecar that has a lease.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from outgate.task import TaskStatus
from outgate.trace import LabelSource
from outgate.wire import CorrelatedMessage

TASK_LEASE_SECONDS = 3.0
"""Limit: Use of a task's cached state without contact with review. Beyond it, the state is fetched again, or the action
is refused with `review-unavailable`.
"""
MAX_TASK_ENTRIES = 4096
"""Limit: Vouched values, messages and approvals that pods share for one task. Beyond it, the oldest is not shared."""
MAX_TASK_ENTRY_BYTES = 2**20
"""Limit: Total size of what pods share for one task. Beyond it, the oldest entry is not shared."""
MAX_TASK_RESTRICTIONS = 16384
"""Limit: Written words that pods share for one task. Beyond it, responses vouch for nothing more in that task."""
RESTRICTION_KIND = "restriction"
OVERFLOW_KIND = "overflow"
# The task id under which the pods of a Job share their sessions' labels.
JOB_TASK_ID = "job"
# A counter with this prefix belongs to the Job of the session that charges it.
JOB_COUNTER_PREFIX = "job/"

TaskId = Annotated[str, Meta(pattern=r"^[0-9a-z]{1,40}$")]
HolderId = Annotated[str, Meta(pattern=r"^[0-9a-f]{0,32}$")]


class TaskEntry(msgspec.Struct, frozen=True, array_like=True):
    """A fact about a task that is opaque to review. A later entry replaces one with the same `kind` and `key`."""

    kind: str
    key: bytes
    value: bytes


class LeaseRequest(CorrelatedMessage, tag="task-lease", frozen=True, kw_only=True):
    """Starts or renews the lease of `holder`, and ends that of `released`. Either may be empty."""

    holder: HolderId = ""
    released: HolderId = ""


class TaskSync(CorrelatedMessage, tag="task-sync", frozen=True, kw_only=True):
    """Merges `labels` and `entries` into the task. Review replies with `TaskSnapshot`.

    `mode` is `load` if the sender decides nothing for the task until the reply, which makes its copy current. It is
    `release` if the sender has no copy. `owner` is a hash of the principal, and the first one is kept.

    `initial_labels` count as `labels` only if the task is unused: it is active, and has no label and no holder. The
    sender has then decided its first action correctly before this load, and no other pod needs a barrier.
    """

    task: TaskId
    holder: HolderId
    mode: Literal["load", "update", "release"]
    expires: float = 0.0
    owner: HolderId = ""
    labels: dict[str, LabelSource] = msgspec.field(default_factory=dict)
    initial_labels: dict[str, LabelSource] = msgspec.field(default_factory=dict)
    entries: tuple[TaskEntry, ...] = ()
    starts_barrier: bool = False
    needs_entries: bool = False


class CounterCharge(msgspec.Struct, frozen=True, array_like=True):
    name: Annotated[str, Meta(pattern=r"^[ -~]{1,256}$")]
    expires_at: int
    amount: int
    limit: int


class ChargeRequest(CorrelatedMessage, tag="charge", frozen=True, kw_only=True):
    """`reserve` applies all of `charges` if each fits its limit, `check` applies none, and `force` always applies.

    A negative amount returns part of a reservation, or extends a budget.
    """

    charges: Annotated[tuple[CounterCharge, ...], Meta(max_length=1024)]
    mode: Literal["reserve", "check", "force"]


class LeaseAck(CorrelatedMessage, tag="task-leased", frozen=True, kw_only=True):
    pass


class TaskSnapshot(CorrelatedMessage, tag="task-state", frozen=True, kw_only=True):
    """`own_labels` are those of `labels` that only this session has reported."""

    labels: dict[str, LabelSource] = msgspec.field(default_factory=dict)
    own_labels: tuple[str, ...] = ()
    entries: tuple[TaskEntry, ...] = ()
    owner: str = ""
    status: TaskStatus = "active"
    is_settled: bool = True
    has_initial_labels: bool = False


class TaskChanged(CorrelatedMessage, tag="task-changed", frozen=True, kw_only=True):
    """The cached copy of `task` is stale. If `task` is empty, review may have missed changes to any task."""

    task: str = ""


class ChargeReply(CorrelatedMessage, tag="charge-result", frozen=True, kw_only=True):
    """`remaining` is each counter's capacity before the request. `exceeded` is the index of one that does not fit."""

    remaining: tuple[int, ...] = ()
    exceeded: int | None = None


FromSidecar = LeaseRequest | TaskSync | ChargeRequest
FromReview = LeaseAck | TaskSnapshot | TaskChanged | ChargeReply


def merge_entries(*entries: TaskEntry) -> tuple[TaskEntry, ...]:
    """Return the newest of `entries`, which are oldest first, that fit the limits.

    Losing a restriction would loosen decisions, so restrictions have their own share, and an overflow of it is marked.
    """
    newest: dict[tuple[str, bytes], TaskEntry] = {}
    for entry in reversed(entries):
        newest.setdefault((entry.kind, entry.key), entry)
    unique = list(newest.values())
    restrictions = [entry for entry in unique if entry.kind == RESTRICTION_KIND]
    merged = restrictions[-MAX_TASK_RESTRICTIONS:]
    if len(restrictions) > MAX_TASK_RESTRICTIONS or (OVERFLOW_KIND, b"") in newest:
        merged.append(TaskEntry(OVERFLOW_KIND, b"", b""))
    total_bytes = 0
    for entry in [entry for entry in unique if entry.kind not in (RESTRICTION_KIND, OVERFLOW_KIND)][:MAX_TASK_ENTRIES]:
        total_bytes += len(entry.kind) + len(entry.key) + len(entry.value)
        if total_bytes > MAX_TASK_ENTRY_BYTES:
            break
        merged.append(entry)
    return tuple(reversed(merged))
