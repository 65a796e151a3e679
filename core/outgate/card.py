"""The card of a held action, and the digest that binds an approval to that action."""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta

from outgate.action import Action
from outgate.headline import Evidence
from outgate.model.approvals import Approvals
from outgate.model.base import Class
from outgate.reasons import Reason
from outgate.task import CombinedTask
from outgate.trace import Trace

MAX_CARD_BODY_BYTES = 4 * 2**20
"""Limit: Body that an approver can open. Beyond it, the card says that the remainder cannot be shown."""

CardId = Annotated[str, Meta(pattern=r"^[0-9a-f]{20}$")]


class GrantOffer(msgspec.Struct, frozen=True, rename="camel"):
    """The further actions that an approver may cover: up to `maxUses` of `subject`, whose cards have the same `key`.

    With `isDefault`, an approval that gives no number covers all of them.
    """

    key: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$")]
    subject: Annotated[str, Meta(max_length=1000)]
    max_uses: Annotated[int, Meta(ge=1, le=10**6)]
    ttl_seconds: Annotated[float, Meta(ge=0, le=10**10)]
    is_default: bool = False


class Card(msgspec.Struct, frozen=True, kw_only=True):
    """The sidecar's fields of a card, with secrets masked. Review adds the workload and the task.

    `headline`, `evidence`, `target`, `details`, `justification` and `body` are agent-controlled.
    `details` has (name, value) pairs such as
    headers, ref updates and an SSH user. `body` is the first `MAX_CARD_BODY_BYTES` of `body_size`. `task` is set if the
    action has a token, whose blocks are `task_ids`, and overrides the session's task.
    """

    id: CardId
    digest: str
    expires: float
    terms: Approvals
    generation: int
    protocol: str
    target: str
    reason: Reason
    why: str
    rule: str | None = None
    class_: Class | None = msgspec.field(default=None, name="class")
    credential: str | None = None
    details: tuple[tuple[str, str], ...] = ()
    justification: str = ""
    body: bytes = b""
    body_size: int = 0
    deferred: bool = False
    trace: Trace = msgspec.field(default_factory=Trace)
    task: CombinedTask | None = None
    task_ids: tuple[str, ...] = ()
    # The id of the action's task, if that is isolated. Review then counts and stops the task, not the session.
    isolated_task: Annotated[str, Meta(pattern=r"^[0-9a-f]{0,40}$")] = ""
    # Set if another pod of that task submitted the card. Only `id`, `digest` and `isolated_task` are then used.
    is_reference: bool = False
    headline: str = ""
    evidence: tuple[Evidence, ...] = ()
    grant_offer: GrantOffer | None = None
    # A deferred request without its body, for another sidecar to send. It is opaque to review.
    draft: Annotated[bytes, Meta(max_length=2**19)] = b""


def compute_digest(action: Action, body_sha256: bytes, rule: str | None, credential: bytes) -> str:
    """Return a digest that is equal for two actions only if one approval is valid for both.

    `credential` is the JSON encoding of the rule's credential, if any.
    """
    if credential not in (b"", b"null"):
        # Authentication headers are not forwarded, and an SDK that signs its requests changes them on each attempt.
        action = action.strip_authentication()
    fields = [action.protocol, rule, credential, body_sha256, *action.get_identity_fields()]
    return "v1:" + hashlib.sha256(msgspec.msgpack.encode(fields)).hexdigest()
