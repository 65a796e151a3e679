"""The reasons for decisions, each with its HTTP status."""

from enum import StrEnum


class Reason(StrEnum):
    status: int

    def __new__(cls, value: str, status: int) -> Reason:
        member = str.__new__(cls, value)
        member._value_ = value
        member.status = status
        return member

    RULE_ALLOWS = "rule-allows", 200
    """A rule permits the action."""
    AUDIT_MODE = "audit-mode", 200
    """No rule matches, and `mode: audit` forwards it."""

    RULE_NEEDS_APPROVAL = "rule-needs-approval", 428
    """The rule has `effect: approve`."""
    CREDENTIAL_NEEDS_APPROVAL = "credential-needs-approval", 428
    """The credential has `approval: everyUse`."""
    FLOW_NEEDS_APPROVAL = "flow-needs-approval", 428
    """A flow holds the action, given what the session has read."""
    UNVOUCHED = "unvouched", 428
    """A guarded value is in neither the task nor a vouched field."""
    SIGNAL = "signal", 428
    """The action contains a secret-shaped string, a sensitive value or markup that loads a remote URL."""
    SESSION_NEEDS_APPROVAL = "session-needs-approval", 428
    """A person must admit the session first."""
    BUDGET_NEEDS_APPROVAL = "budget-needs-approval", 428
    """A budget of tokens or cost is spent, and has `whenSpent: approve`."""
    NO_RULE_NEEDS_APPROVAL = "no-rule-needs-approval", 428
    """No rule matches, and the policy has `defaultEffect: approve`."""
    APPROVAL_PENDING = "approval-pending", 428
    """A person has been asked. Wait, then send the same request again."""
    APPROVAL_DEFERRED = "approval-deferred", 202
    """A person has been asked, and the sidecar will send the request if they approve."""
    APPROVAL_DENIED = "approval-denied", 403
    """A person denied the action. The detail has their comment."""
    APPROVAL_EXPIRED = "approval-expired", 403
    """Nobody answered in time. Sending it again creates a new card."""
    APPROVAL_USED = "approval-used", 409
    """An identical request used the approval, and this one was not sent."""

    NO_RULE = "no-rule", 403
    """No rule permits the action. The detail names the nearest rules and why they missed."""
    RULE_DENIES = "rule-denies", 403
    """A `deny` rule matches."""
    LOCKED = "locked", 403
    """The policy is locked or deleted."""
    REVOKED = "revoked", 403
    """The session was permanently revoked."""
    SESSION_EXPIRED = "session-expired", 403
    """The session is older than `session.expiresAfter`."""
    FLOW_DENIES = "flow-denies", 403
    """A flow denies the action, given what the session has read."""
    BUDGET_SPENT = "budget-spent", 403
    """The action would exceed a budget or a rule's `limit`. A model call gets status 400."""
    UNPRICED_MODEL = "unpriced-model", 400
    """A budget of cost applies, and the model or its service tier has no price."""
    OUTSIDE_TASK = "outside-task", 403
    """The task's `maxClass` or `rules` leaves the action out."""
    TASK_INVALID = "task-invalid", 403
    """The task's token is missing, forged, widened or for another workload."""
    TASK_EXPIRED = "task-expired", 403
    """The task or its token has expired."""
    POLICY_CHANGED = "policy-changed", 403
    """The action was open, and now needs approval or another credential."""
    AMBIGUOUS = "ambiguous", 403
    """Servers could read the request in two ways that are decided differently."""
    CONDITION_FAILED = "condition-failed", 403
    """A rule's `when` could not be evaluated."""
    BODY_NEEDED = "body-needed", 403
    """The rule evaluates a body that was not given."""
    UNINSPECTABLE = "uninspectable", 403
    """A rule must inspect the body and cannot. The detail names the cause or the limit."""
    FORBIDDEN_ADDRESS = "forbidden-address", 403
    """The host is Vault, a part of Outgate or a cloud metadata endpoint."""
    PRIVATE_ADDRESS = "private-address", 403
    """A wildcard matched a host whose address is private and not in the rule's `networks`."""

    MALFORMED = "malformed", 400
    """The request is not valid HTTP, or is of a kind that never passes."""
    HANDSHAKE_REFUSED = "handshake-refused", 400
    """The agent's client ended the TLS handshake, usually because it does not trust the pod's CA."""
    NOT_FOUND = "not-found", 404
    """`outgate.internal` has no such page or approval."""
    TOO_SLOW = "too-slow", 408
    """The request stalled, or a tool call timed out."""
    TOO_LARGE = "too-large", 413
    """The body is too large to inspect or to hold."""
    MISDIRECTED = "misdirected", 421
    """The connection is for another host. Open a new one."""
    TOO_MANY = "too-many", 429
    """A limit on open actions, pending approvals or memory is reached."""
    HEAD_TOO_LARGE = "head-too-large", 431
    """The target or the headers are too long."""

    INTERNAL = "internal", 500
    """An error in the sidecar. Its log says where."""
    UPSTREAM_FAILED = "upstream-failed", 502
    """The upstream or the company proxy cannot be reached, or broke the protocol."""
    UPSTREAM_UNTRUSTED = "upstream-untrusted", 502
    """The upstream's certificate or host key was not accepted."""
    UNREDACTABLE = "unredactable", 502
    """The rule redacts the response, which cannot be read as JSON."""
    LEASE_LAPSED = "lease-lapsed", 503
    """The sidecar has not heard from the operator or from review for too long, or a link has [fallen
    silent](../outages.md#a-link-that-falls-silent).
    """
    CREDENTIAL_UNAVAILABLE = "credential-unavailable", 503
    """Vault is sealed, cannot be reached, or does not give the secret."""
    REVIEW_UNAVAILABLE = "review-unavailable", 503
    """The action needs review, to hold it or to store its record, and review is down."""
    CANNOT_RECORD = "cannot-record", 503
    """The sidecar cannot write the record, so it sends nothing; or cannot save a label, so it withholds the
    response.
    """


class ActionRefusedError(Exception):
    """An action is refused and will not be sent. The agent receives `detail`, so it must not contain a secret."""

    def __init__(self, reason: Reason, detail: str, rule: str | None = None, approval: str | None = None):
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
        self.rule = rule
        self.approval = approval
