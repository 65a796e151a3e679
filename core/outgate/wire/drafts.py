"""Messages for a deferred request, which every pod of its policy and service account can follow and send.

Any number of pods may hold the request as approved. After it has recorded its intent, a pod *claims* the request, and
sends it only if the claim is the first. So a pod that dies before its claim loses nothing, and none can send it twice.

Review replies to each message with `DraftStatus`.
"""

from typing import Annotated, Literal

from msgspec import Meta

from outgate.card import CardId
from outgate.events import ApprovalStatus
from outgate.wire import CorrelatedMessage

SEND_TIMEOUT_SECONDS = 300.0
"""Limit: Sending a deferred request. Beyond it, its response is `cut` (status 0 if none came), and it is not resent."""
# The comment of the answer `expired` to a card that is not stored, because another pod submitted it first.
DUPLICATE_COMMENT = "Another pod has submitted this request."


class DraftQuery(CorrelatedMessage, tag="draft-query", frozen=True, kw_only=True):
    """Finds a request of the sender's workload and task, by the id `approval` or else by one of `digests`."""

    approval: CardId | None = None
    digests: Annotated[tuple[str, ...], Meta(max_length=2)] = ()


class DraftClaim(CorrelatedMessage, tag="draft-claim", frozen=True, kw_only=True):
    """`intent` is the sequence number of the intent record, or None if the sidecar has refused the request."""

    approval: CardId
    intent: Annotated[int, Meta(ge=0, le=2**62)] | None = None


class DraftResult(CorrelatedMessage, tag="draft-result", frozen=True, kw_only=True):
    """`result` is opaque to review, and is empty if the outcome is unknown."""

    approval: CardId
    result: Annotated[bytes, Meta(max_length=2**21)]


class DraftStatus(CorrelatedMessage, tag="draft-status", frozen=True, kw_only=True):
    """`approval` is empty if there is no such request. `is_granted` answers a `DraftClaim`."""

    approval: str = ""
    status: ApprovalStatus = ApprovalStatus.EXPIRED
    comment: str = ""
    sender: Literal["none", "self", "other"] = "none"
    is_granted: bool = False
    result: bytes | None = None

    @property
    def is_unresolved(self) -> bool:
        return self.status in (ApprovalStatus.PENDING, ApprovalStatus.APPROVED) and self.result is None


FromSidecar = DraftQuery | DraftClaim | DraftResult
