"""Messages for the state that sidecars share through review: a Job's labels and usage, and writes to stores.

They use the link of `wire.review`. `ask` is a request id: if it is above 0, review replies with the same `ask` once the
request is durable. Review sends a `JobState` before the first `SessionStatus`. With `ask` 0, it pushes a `JobState` on
each change, and a `StoreWriteList` when the labels of a subscribed store change.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from outgate.events import UsageCounts
from outgate.model.containment import StoreName
from outgate.model.prices import ModelName
from outgate.model_usage import UsageTotals
from outgate.trace import LabelSource, ValueProvenance

MAX_STORE_WRITES = 64
"""Limit: Writes to a store through which a sidecar traces values. Beyond it, the first write to add each label and then
the newest are used, and every label still applies.
"""
MAX_WRITE_TEXT_BYTES = 64 * 2**10
"""Limit: The text of a write to a store that review keeps. Beyond it, the reviewer is told that the text is cut."""
MAX_USAGE_ROWS = 256
"""Limit: Pairs of an hour and a model whose usage a sidecar keeps for review. Beyond it, the oldest is dropped."""


class ModelUsageRow(msgspec.Struct, frozen=True):
    """The usage of one model by one sidecar process, `run`, in the hour that starts at the Unix time `hour`."""

    run: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}$")]
    hour: Annotated[int, Meta(ge=0, lt=2**40)]
    model: ModelName
    totals: UsageTotals


class _Message(msgspec.Struct, frozen=True, kw_only=True):
    ask: int = 0


class UsageReport(_Message, tag="progress", frozen=True, kw_only=True):
    """This session's cumulative labels and budget usage. Review stores the maximum of each count."""

    labels: dict[str, LabelSource]
    spent: UsageCounts
    model_usage: Annotated[tuple[ModelUsageRow, ...], Meta(max_length=MAX_USAGE_ROWS)] = ()


class JobState(_Message, tag="shared", frozen=True, kw_only=True):
    """The labels and budget usage of the other pods in the session's Job. They are empty outside a Job.

    `started` is the start time of the first pod. `unclosed` is set if a pod ended without a closing record. `task_key`
    is the Ed25519 public key for task tokens, in hex, and `workload` is the workload that they must name. If two
    sessions report concurrently, at least one reply includes the other's counts.
    """

    labels: dict[str, LabelSource]
    spent: UsageCounts
    started: float
    job: bool
    unclosed: bool
    task_key: str
    workload: str


class StoreWrite(msgspec.Struct, frozen=True, kw_only=True):
    """One write to a store by a session that had labels. Review sets `session` and `time`."""

    target: str
    labels: dict[str, LabelSource]
    values: tuple[ValueProvenance, ...] = ()
    session: str = ""
    time: float = 0.0


class WriteText(msgspec.Struct, frozen=True):
    """The start of a write's body, with secrets masked. It is for the reviewer, and is not sent to subscribers."""

    data: bytes
    is_complete: bool


class StoreSubscription(_Message, tag="visit", frozen=True, kw_only=True):
    """Subscribes the session to the `StoreWriteList` of `store`, after recording the write in `mark`, if any.

    `store` is `name`, in the session's namespace, or `namespace/name`.
    """

    store: StoreName
    mark: StoreWrite | None = None
    text: WriteText | None = None


class StoreWriteList(_Message, tag="marks", frozen=True, kw_only=True):
    """The unreviewed writes to `store`: at most `MAX_STORE_WRITES`, including the first to add each label.

    Only that first write lists the label. `marks` is None if it is unchanged since the last message on this link.
    """

    store: str
    marks: tuple[StoreWrite, ...] | None


FromSidecar = UsageReport | StoreSubscription
FromReview = JobState | StoreWriteList
