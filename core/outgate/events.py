"""The events of a session, and the record that stores one. Tags and field names are serialized."""

from enum import StrEnum
from typing import Any

import msgspec

from outgate.model.base import Class
from outgate.model_usage import ModelUsage
from outgate.reasons import Reason
from outgate.task import Task, TaskStatus
from outgate.trace import LabelSource, Trace

RECORD_VERSION = 1

# Counts by counter name, then by the Unix time at which they expire. The time 0 means never.
UsageCounts = dict[str, dict[int, int]]
# A counter's name, the Unix time at which the charge expires, and the amount.
Charge = tuple[str, int, int]


class ApprovalStatus(StrEnum):
    """The status of an approval."""

    PENDING = "pending"
    APPROVED = "approved"
    DENIED = "denied"
    EXPIRED = "expired"


class _Event(msgspec.Struct, frozen=True, tag_field="event", omit_defaults=True, gc=False):
    pass


class Opened(_Event, tag="opened", frozen=True):
    """A sidecar started. An `Intent` before this one that has no `Outcome` has an unknown outcome."""

    policy: str
    sidecar: str
    version: int
    time: float = 0.0
    task: Task | None = None


class Loaded(_Event, tag="loaded", frozen=True):
    """A policy took effect. Until the next one, the `policy_hash` of each decision is the start of `sha256`.

    `ceilings` has a short hash of each ceiling by its name.
    """

    uid: str
    generation: int
    revision: int
    locked: bool
    sha256: str = ""
    mode: str = "enforce"
    ceilings: dict[str, str] = {}


class Refused(_Event, tag="refused", frozen=True):
    """With `since`, a summary of `count` refusals from that Unix time on, none of which has a record of its own.

    They were identical, unless the summary is `abridged`: then they share `reason`, and `target` is an example.
    """

    target: str
    reason: Reason
    detail: str
    rule: str | None = None
    facts: dict[str, Any] | None = None
    count: int = 1
    since: float | None = None
    abridged: bool = False
    policy_hash: str = ""


class Held(_Event, tag="held", frozen=True):
    approval: str
    digest: str
    target: str
    expires: float
    rule: str | None = None
    trace: Trace | None = None
    task: str = ""
    policy_hash: str = ""


class Answered(_Event, tag="answered", frozen=True):
    """An approval stopped being pending. `expires` is when the answer expires."""

    approval: str
    status: ApprovalStatus
    expires: float
    approvers: tuple[str, ...] = ()
    comment: str = ""


class Dropped(_Event, tag="dropped", frozen=True):
    """An approval expired, and the sidecar deleted it."""

    approval: str


class Retired(_Event, tag="retired", frozen=True):
    """The agent was notified that an approval expired. The same action now creates a new approval."""

    approval: str


class Admitted(_Event, tag="admitted", frozen=True):
    """A person admitted the session, or with `budget`, added as much again to the budget that it describes."""

    approval: str
    budget: str = ""


class Intent(_Event, tag="intent", frozen=True):
    """An action is about to be sent. This consumes its approval and applies its charges.

    It is authorized by the session, the policy's `generation`, the rule, the token's `task` and the approvers.
    """

    target: str
    rule: str | None
    class_: Class | None = msgspec.field(name="class")
    credential: str | None = None
    approval: str | None = None
    parts: tuple[str, ...] = ()
    generation: int = 0
    charges: tuple[Charge, ...] = ()
    task: str | None = None
    approvers: tuple[str, ...] = ()
    trace: Trace | None = None
    facts: dict[str, Any] | None = None
    policy_hash: str = ""


class Outcome(_Event, tag="outcome", frozen=True):
    """The result of the action whose record has the sequence number `intent`. `status` is an HTTP or exit status."""

    intent: int
    status: int | None
    sent: int
    received: int
    fault: str | None = None
    body_sha256: str | None = None
    masked: int = 0
    usage: ModelUsage | None = None


class Transcribed(_Event, tag="transcribed", frozen=True):
    """Part of the input or output of an interactive shell."""

    intent: int
    stream: str
    text: str


class Labelled(_Event, tag="labelled", frozen=True):
    """The session gained labels, or under `perTask` isolation one task did, until its token `expires`."""

    labels: dict[str, LabelSource]
    task: str = ""
    expires: float = 0.0


class Restricted(_Event, tag="restricted", frozen=True):
    """The review service locked, unlocked or revoked the session."""

    locked: bool
    revoked: bool


class Closed(_Event, tag="closed", frozen=True):
    pass


class Leased(_Event, tag="leased", frozen=True):
    """A lease was renewed. It is on the process's monotonic clock, so it is never recorded."""

    policy: float | None = None
    session: float | None = None


class ClockAdvanced(_Event, tag="ticked", frozen=True):
    """The clock advanced, so counts may have expired. `epoch` is Unix time minus the monotonic clock."""

    time: float
    epoch: float


class Charged(_Event, tag="charged", frozen=True):
    """An open action sent more than it had declared, or reserved or used tokens. Its `Outcome` records the total."""

    charges: tuple[Charge, ...]


class JobStateReceived(_Event, tag="joined", frozen=True):
    """Review reported the usage of the other pods of the session's Job."""

    spent: UsageCounts
    started: float
    task_key: str
    workload: str


class TaskUpdated(_Event, tag="task-updated", frozen=True):
    """Review reported the status of a task, which it retains until `expires`."""

    task: str
    expires: float
    status: TaskStatus


class ConversationUpdated(_Event, tag="conversation-updated", frozen=True):
    """An inbound request, on this pod or another, set the principal, parameters and summary of a conversation."""

    task: str
    conversation: Task


class TaskEvicted(_Event, tag="task-evicted", frozen=True):
    """The sidecar dropped its copy of a task. Review still has it."""

    task: str


UnrecordedEvent = TaskUpdated | ConversationUpdated | TaskEvicted | Leased | ClockAdvanced | Charged | JobStateReceived

Event = (
    Opened
    | Loaded
    | Refused
    | Held
    | Answered
    | Dropped
    | Retired
    | Admitted
    | Intent
    | Outcome
    | Transcribed
    | Labelled
    | Restricted
    | Closed
)


class Record(msgspec.Struct, frozen=True, gc=False):
    """One entry of a session's journal. `seq` counts from 1 with no gap; `time` is Unix time."""

    seq: int
    time: float
    body: Event
