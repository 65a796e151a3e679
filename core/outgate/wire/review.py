"""Messages on the link to review, which identifies the session by the sidecar's token.

The sidecar sends `Hello` and receives a `SessionStatus`. It then sends the records after `stored`, and a `HoldRequest`
for each pending approval. Every message is idempotent.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from outgate.card import Card, CardId
from outgate.events import ApprovalStatus
from outgate.records.encryption import MAX_READERS
from outgate.records.frames import Bytes32, Position
from outgate.task import Task
from outgate.wire.policies import PolicyUpload

PATH = "/v1/link"


class _Message(msgspec.Struct, frozen=True):
    pass


class Hello(_Message, tag="hello", frozen=True):
    """`key` verifies the sidecar's checkpoints. The sidecar can still send every record after `oldest`."""

    policy: str
    task: Task
    key: Bytes32
    oldest: Position
    accepts_drafts: bool = False


class Records(_Message, tag="records", frozen=True):
    """The frames from `start` to `end`, and the checkpoint signature at `end`. Review replies with `RecordsAck`.

    `is_passive` means that the agent caused none of them, as with a lock or a policy edit.
    """

    start: Position
    frames: bytes
    end: Position
    signature: bytes
    is_passive: bool = False


class HoldRequest(_Message, tag="hold", frozen=True):
    """Review replies with `HoldAck` once `card` is durable, then with `ApprovalAnswer` once it is resolved."""

    card: Card


class SessionStatus(_Message, tag="standing", frozen=True):
    """Sent after `Hello`, on each change and at each heartbeat. `lease` is in seconds.

    `readers` are the X25519 keys to seal to from now on.
    """

    session: str
    stored: Position
    readers: Annotated[tuple[Bytes32, ...], Meta(min_length=1, max_length=MAX_READERS)]
    lease: float
    locked: bool = False
    revoked: bool = False
    accepts_policies: bool = False


class RecordsAck(_Message, tag="stored", frozen=True):
    """Every record up to `seq` is durable."""

    seq: int


class HoldAck(_Message, tag="taken", frozen=True):
    approval: str


class ApprovalAnswer(_Message, tag="answer", frozen=True):
    approval: str
    status: ApprovalStatus
    approvers: tuple[str, ...] = ()
    comment: str = ""


class DraftAssignment(_Message, tag="draft", frozen=True):
    """An approved deferred request that no pod has claimed. `request` is its `Card.draft`."""

    approval: CardId
    digest: str
    expires: float
    approvers: tuple[str, ...]
    request: bytes
    body: bytes


FromSidecar = PolicyUpload | Hello | Records | HoldRequest
FromReview = SessionStatus | RecordsAck | HoldAck | ApprovalAnswer | DraftAssignment
