"""The types of the API's requests and responses. Several are also stored in JSON columns.

Field names are serialized, and docstrings appear in the OpenAPI document. Agent-controlled text is already escaped,
except in the entries of records, which are exact: code that displays one must escape it.
"""

import time
from enum import StrEnum
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from outgate.card import GrantOffer
from outgate.escaping import escape_control_characters
from outgate.events import ApprovalStatus
from outgate.headline import Evidence
from outgate.model.approvals import Approvals
from outgate.model.base import Class
from outgate.model_usage import UsageTotals
from outgate.records.entries import RecordEntry
from outgate.task import CombinedTask, Task, TaskStatus
from outgate.trace import LabelSource, Trace, ValueProvenance

MAX_COMMENT_LENGTH = 2000
"""Limit: Characters in a user's comment. A longer one is refused."""
PAGE_SIZE = 100
"""Limit: Items in one page of a list in review's API. Use `before` to get the next page."""
Comment = Annotated[str, Meta(max_length=MAX_COMMENT_LENGTH)]
KubernetesName = Annotated[str, Meta(pattern=r"^([a-z0-9][a-z0-9.-]*)?$(?!\n)", max_length=253)]
UnsentCause = Literal["revoked", "task-stopped", "lapsed", "locked"]


class ApiModel(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class User(ApiModel, frozen=True, kw_only=True):
    token_purpose: ClassVar[str] = "Person"

    name: str
    groups: tuple[str, ...] = ()
    uid: str = ""
    extra: tuple[tuple[str, tuple[str, ...]], ...] = ()


class Workload(ApiModel, frozen=True, kw_only=True):
    """A pod, as the API server reports it. `images` include digests once the containers have started."""

    namespace: str
    pod: str
    service_account: str
    policy: str
    owner: str = ""
    images: tuple[str, ...] = ()

    @property
    def pod_name(self) -> str:
        return f"{self.namespace}/{self.pod}"


class Attribution(ApiModel, frozen=True, kw_only=True):
    """The user, time and comment of a lock or revocation."""

    by: str
    time: float
    comment: str = ""


class UnreachedSession(ApiModel, frozen=True, kw_only=True):
    id: str
    namespace: str
    pod: str
    last_active: float


class UnreachedSessions(ApiModel, frozen=True, kw_only=True):
    """Sessions that have neither ended nor acknowledged a lock or revocation: the 100 most recently active of `count`.

    Each has lost its link to review, or its pod was killed before it could close its records.
    """

    count: int = 0
    sessions: tuple[UnreachedSession, ...] = ()


class SessionInfo(ApiModel, frozen=True, kw_only=True):
    """A session. `labels` maps each label to its first source. `unreached` covers its Job.

    That and `model_usage`, which is by model, are null in lists.
    """

    id: str
    state: Literal["open", "locked", "revoked", "ended"]
    workload: Workload
    task: Task
    started: float
    last_active: float
    records: int
    revoked: Attribution | None
    labels: dict[str, LabelSource]
    unreached: UnreachedSessions | None = None
    model_usage: dict[str, UsageTotals] | None = None


class LockScope(ApiModel, frozen=True, kw_only=True):
    """A policy, a namespace (no `policy`), or everything (neither)."""

    namespace: KubernetesName
    policy: KubernetesName = ""

    def __post_init__(self) -> None:
        if self.policy and not self.namespace:
            raise ValueError("a policy needs its namespace")

    def matches_workload(self, workload: Workload) -> bool:
        return self.matches_policy(workload.namespace, workload.policy)

    def matches_policy(self, namespace: str, policy: str) -> bool:
        return self.namespace in ("", namespace) and self.policy in ("", policy)

    def __str__(self) -> str:
        if self.policy:
            return f"policy {self.namespace}/{self.policy}"
        return f"namespace {self.namespace}" if self.namespace else "everything"


class LockRequest(LockScope, frozen=True, kw_only=True):
    comment: Comment = ""


class UnlockRequest(LockRequest, frozen=True, kw_only=True):
    """`by` selects one user's lock. The default is your own, or every lock on the scope if you have none."""

    by: str = ""


class UnconfinedPods(ApiModel, frozen=True, kw_only=True):
    """A policy's pods that have no sidecar, which no lock stops. `pods` has the first names of `count`."""

    namespace: str
    policy: str
    count: int
    pods: tuple[str, ...]


class Lock(ApiModel, frozen=True, kw_only=True):
    """One user's lock. `id` identifies its scope, which stays locked until every lock on it is lifted.

    `sessions` counts the unended sessions in its scope that you may see. Zero may indicate a mistyped name.
    `rightsNamespace` is where the user's rights were checked, and is empty for cluster-wide rights.
    """

    id: str
    scope: LockScope
    order: Attribution
    rights_namespace: str = ""
    sessions: int = 0
    unreached: UnreachedSessions = UnreachedSessions()
    unconfined: tuple[UnconfinedPods, ...] = ()


class CommentRequest(ApiModel, frozen=True, kw_only=True):
    comment: Comment = ""


class VoteType(StrEnum):
    APPROVE = "approve"
    DENY = "deny"
    STOP = "stop"
    WITHDRAW = "withdraw"


class VoteRequest(ApiModel, frozen=True, kw_only=True):
    """A vote. `stop` denies and also revokes the session. If `digest` is given, it must equal the card's.

    `uses` is how many further actions an approval covers, up to `grantOffer.maxUses`. `withdraw` ends that grant.
    """

    decision: VoteType
    comment: Comment = ""
    digest: str | None = None
    uses: Annotated[int, Meta(ge=0)] | None = None


class Vote(ApiModel, frozen=True, kw_only=True, omit_defaults=True):
    by: str
    via: str
    time: float
    decision: VoteType
    comment: str
    uses: int = 0
    grant: str | None = None


class GrantStatus(ApiModel, frozen=True, kw_only=True):
    """A grant for `uses` further actions. The votes of each action that it has covered name this card in `grant`."""

    uses: int
    used: int
    expires: float
    withdrawn_by: str | None = None

    @property
    def is_usable(self) -> bool:
        return self.used < self.uses and self.withdrawn_by is None and time.time() < self.expires


class ExecutionStatus(ApiModel, frozen=True, kw_only=True):
    """The execution of an approved action. `status` is its HTTP status or exit code."""

    state: Literal["sent", "finished", "unknown", "unused", "admitted", "waiting"]
    time: float
    status: int | None = None
    fault: str | None = None


class ApprovalRequest(ApiModel, frozen=True, kw_only=True):
    """The immutable part of a card. `justification` is supplied by the agent and is not verified.

    `task` is the session's task, or that of the action's task token, whose block ids are `taskIds`. `headline` is
    the operation with its main arguments, and `evidence` shows its effect. Both are empty after `bodyRetention`.
    """

    digest: str
    protocol: str
    target: str
    class_: Class | None = msgspec.field(name="class")
    rule: str | None
    reason: str
    why: str
    credential: str | None
    details: tuple[tuple[str, str], ...]
    justification: str
    body_size: int
    deferred: bool
    generation: int
    terms: Approvals
    warnings: tuple[str, ...]
    task: CombinedTask
    task_ids: tuple[str, ...]
    isolated_task: str = ""
    trace: Trace
    headline: str = ""
    evidence: tuple[Evidence, ...] = ()
    grant_offer: GrantOffer | None = None
    outlives_pod: bool = False


class BodyExcerpt(ApiModel, frozen=True, kw_only=True):
    """The first `shown` bytes of a body, as text. Review stores `kept` bytes of it."""

    text: str
    shown: int
    kept: int


def create_excerpt(body: bytes, limit: int) -> BodyExcerpt:
    text = escape_control_characters(body[:limit].decode(errors="backslashreplace"), keep="\n\t")
    return BodyExcerpt(text=text, shown=min(limit, len(body)), kept=len(body))


class ApprovalInfo(ApprovalRequest, frozen=True, kw_only=True):
    """A card with its state. `body`, and each traced `value` and `excerpt`, are omitted in lists and after expiry.

    `unsentCause` is what prevents an approved action that has no `fate` from being sent.
    """

    id: str
    status: ApprovalStatus
    session: str
    workload: Workload
    created: float
    expires: float
    settled: float | None
    comment: str
    votes: tuple[Vote, ...]
    fate: ExecutionStatus | None
    body: BodyExcerpt | None = None
    grant: GrantStatus | None = None
    sender: str | None = None
    unsent_cause: UnsentCause | None = None

    @property
    def approvers(self) -> tuple[str, ...]:
        """The users whose votes determined the status."""
        votes = self.votes[-1:] if self.status is ApprovalStatus.DENIED else self.votes
        approving = self.status is not ApprovalStatus.DENIED
        return tuple(vote.by for vote in votes if (vote.decision is VoteType.APPROVE) == approving)

    @property
    def stop_target(self) -> str:
        """What "Deny and stop" revokes."""
        return "task" if self.isolated_task else "session"


class HistoryEntry(ApiModel, frozen=True, kw_only=True):
    """One action of a user. If it was refused, `refused` is the reason."""

    time: float
    by: str
    via: str
    did: str
    namespace: str = ""
    approval: str | None = None
    session: str | None = None
    refused: str | None = None
    comment: str = ""

    def to_attribution(self) -> Attribution:
        return Attribution(by=self.by, time=self.time, comment=self.comment)


class Overview(ApiModel, frozen=True, kw_only=True):
    """Each list has a count for every `step` seconds from `start`. `policies` are those with the most cards.

    `model_usage` has totals for every step. The policies and models with the highest cost follow it.
    """

    start: int
    step: int
    cards: dict[str, list[int]]
    sessions: dict[str, list[int]]
    answered: dict[str, int]
    policies: dict[str, int]
    model_usage: list[UsageTotals]
    usage_by_policy: dict[str, UsageTotals]
    usage_by_model: dict[str, UsageTotals]


class LoginProof(ApiModel, frozen=True, kw_only=True):
    """The secret whose hash is the name of a CertificateSigningRequest that the user has just created."""

    secret: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$")]


class TicketResponse(ApiModel, frozen=True, kw_only=True):
    ticket: str
    user: str


class ProblemDetails(ApiModel, frozen=True, kw_only=True):
    status: int
    reason: str
    detail: str


class ExportPage(ApiModel, frozen=True, kw_only=True):
    """One page of an export. Repeat the request with `cursor` until it is null."""

    lines: str
    cursor: str | None


class Timeline(ApiModel, frozen=True, kw_only=True):
    """One decrypted block of a session's records. `earlier`, `later` and `last` are numbers of its other blocks.

    A large block has several pages. `cursor` then requests the next one.
    """

    entries: list[RecordEntry]
    block: int
    earlier: int | None
    later: int | None
    last: int
    cursor: str | None = None


class EntryPageHeader(ApiModel, frozen=True, kw_only=True):
    """The first line of a page of entries. `cursor` is empty on the last page."""

    cursor: str


class PolicyVersion(ApiModel, frozen=True, kw_only=True):
    """A version of a policy that a session has loaded. `stored` is when review first received it."""

    namespace: str
    policy: str
    sha256: str
    stored: float


class SearchResult(ApiModel, frozen=True, kw_only=True):
    """Matching records. If `behind` is true, the newest records of some sessions were not yet indexed.

    `truncated` means that older matches were omitted because of their size.
    """

    entries: list[RecordEntry]
    behind: bool
    truncated: bool = False


class ImportResult(ApiModel, frozen=True, kw_only=True):
    """`imported` is the number of new records, and `stored` the session's total."""

    imported: int
    stored: int


class StoreSummary(ApiModel, frozen=True, kw_only=True):
    """`id` is namespace/name. A reader inherits `labels`. `last` is the time of the newest unreviewed write."""

    id: str
    labels: tuple[str, ...]
    unreviewed: int
    last: float | None


class UnreviewedWrite(ApiModel, frozen=True, kw_only=True):
    """A write to a store. If `count` is above 1, it is the last of that many merged writes and has all their labels.

    `writer` is the pod, as namespace/name. `text` is the start of the body, or all of it if `isTextComplete`. It is
    null if the write was compressed or had no body, and after `bodyRetention`.
    """

    number: int
    count: int
    session: str
    time: float
    target: str
    labels: dict[str, LabelSource]
    values: tuple[ValueProvenance, ...]
    writer: str = ""
    text: str | None = None
    is_text_complete: bool = False


class StoreDetail(ApiModel, frozen=True, kw_only=True):
    """A store with all of its unreviewed writes, oldest first."""

    id: str
    writes: tuple[UnreviewedWrite, ...]


class StoreReviewRequest(CommentRequest, frozen=True, kw_only=True):
    """`writes` are the numbers of the writes that the user has reviewed."""

    writes: Annotated[tuple[Annotated[int, Meta(ge=1, le=2**53)], ...], Meta(min_length=1, max_length=1000)]


class TaskTokenRequest(ApiModel, frozen=True, kw_only=True):
    """`workload` is the namespace/serviceAccount of the pods that may use the token."""

    workload: Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9-]{0,62}/[!-.0-~]{1,253}$(?!\n)")]
    task: Task


class TaskTokenResponse(ApiModel, frozen=True, kw_only=True):
    """`token` is the value of the header Outgate-Task. Cards and records refer to it by `id`."""

    token: str
    id: str
    workload: str
    expires: float


class TaskInfo(ApiModel, frozen=True, kw_only=True):
    """`unreached` counts the sidecars that have not acknowledged `status`. They obey it within 4 seconds."""

    id: str
    workload: str
    status: TaskStatus
    unreached: int
