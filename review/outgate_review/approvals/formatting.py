"""The text of cards and sessions, shared by the channels, the page and the CLI, which only do the layout."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import assert_never

import msgspec
from msgspec.structs import replace

from outgate.escaping import escape_control_characters
from outgate.events import ApprovalStatus
from outgate.model.base import Class
from outgate.model.prices import format_microdollars
from outgate.model_usage import UsageTotals
from outgate.reasons import Reason
from outgate.trace import LabelSource, Trace, ValueProvenance
from outgate_review.schemas import (
    ApprovalInfo,
    Lock,
    SessionInfo,
    UnreachedSessions,
    UnreviewedWrite,
    VoteType,
    Workload,
)

JUSTIFICATION_LABEL = "Agent's reason (unverified)"
SUSPECT_TITLE = "Check this first"
_TRUNCATION_MARKER = " … [cut]"
_CLASS_DESCRIPTIONS = {
    None: "take an action",
    Class.READ: "read something",
    Class.WRITE: "make a change",
    Class.DISCLOSE: "send something that others will see",
    Class.DESTRUCTIVE: "do something destructive",
}
_UNSENT_DESCRIPTIONS = {
    None: "Not sent yet.",
    "revoked": "Never sent: the session was revoked first.",
    "task-stopped": "Never sent: the task was stopped first.",
    "lapsed": "Never sent: the approval lapsed unused.",
    "locked": "Not sent: the agent is locked. It can be sent only if the lock is lifted before the approval lapses.",
}


class CardField(msgspec.Struct, frozen=True):
    """A labelled value. `quoted` text is from a body, and is displayed apart so that it cannot imitate the card."""

    label: str
    text: str
    quoted: bool = False


class CardSection(msgspec.Struct, frozen=True):
    title: str
    facts: list[CardField]


def format_title(approval: ApprovalInfo, max_length: int = 500) -> str:
    """Return the card's first line: what will happen, and for whom. It contains agent-controlled text."""
    suffix = f", for {truncate_text(approval.task.principal, max_length // 3)}" if approval.task.principal else ""
    return truncate_text(approval.headline or approval.target, max_length - len(suffix)) + suffix


def format_requester(approval: ApprovalInfo) -> str:
    """Return the line after the title, which contains no agent-controlled text."""
    workload = approval.workload
    requests: dict[str, str] = {
        Reason.SESSION_NEEDS_APPROVAL: "start a session",
        Reason.BUDGET_NEEDS_APPROVAL: "spend more on models",
    }
    action = requests.get(approval.reason) or _CLASS_DESCRIPTIONS[approval.class_]
    return f"{workload.namespace}/{workload.policy} asks to {action}"


def format_hold_reason(approval: ApprovalInfo) -> str:
    """Return the reason for the hold, with one cause on each line."""
    return re.sub(r"\. (?=[A-Z])", ".\n", approval.why.replace(", so this action needs a person's approval", ""))


def build_sections(approval: ApprovalInfo) -> list[CardSection]:
    """Return the card's sections in display order, without the target, evidence, details and body."""
    sections = [
        CardSection(SUSPECT_TITLE, build_suspect_fields(approval)),
        CardSection(
            "Action",
            build_action_fields(approval) + _build_nonempty_fields((JUSTIFICATION_LABEL, approval.justification)),
        ),
        CardSection("Influence", build_influence_fields(approval)),
        CardSection("Authority", build_authority_fields(approval)),
    ]
    return [section for section in sections if section.facts]


def build_request_section(approval: ApprovalInfo) -> CardSection:
    """Return what `build_sections` omits, for a channel that has no layout of its own for it."""
    texts = [
        ("Target", approval.target),
        *((item.title, item.text) for item in approval.evidence),
        ("Details", format_details(approval)),
        ("Body", format_body(approval)),
    ]
    fields = [CardField(label, text, quoted=True) for label, text in texts if text]
    return CardSection("Request", [CardField("Asked by", format_requester(approval)), *fields])


def build_suspect_fields(approval: ApprovalInfo) -> list[CardField]:
    return [field for value in _select_suspect_values(approval) for field in build_value_fields(value)]


def _select_suspect_values(approval: ApprovalInfo) -> list[ValueProvenance]:
    """Return the first value if it is unvouched and is guarded, has markers or is labelled `untrusted`."""
    first = approval.trace.values[:1]
    return [
        value for value in first if not value.vouched and (value.field or value.markers or "untrusted" in value.labels)
    ]


def build_influence_fields(approval: ApprovalInfo) -> list[CardField]:
    """Return the trace's fields, except those of the suspect value."""
    return build_trace_fields(
        replace(approval.trace, values=approval.trace.values[len(_select_suspect_values(approval)) :])
    )


def build_trace_fields(trace: Trace) -> list[CardField]:
    values = [field for value in trace.values for field in build_value_fields(value)]
    return (
        values
        + build_label_fields(trace.labels)
        + _build_nonempty_fields(*(("Signal", signal) for signal in trace.signals))
    )


def build_value_fields(value: ValueProvenance) -> list[CardField]:
    value_field = (
        CardField("Value", value.value, quoted=True) if value.value else CardField("Value", "(no longer kept)")
    )
    excerpt_fields = [CardField("Text around it", value.excerpt, quoted=True)] if value.excerpt else []
    marker_fields = _build_nonempty_fields(("Warning signs", "; ".join(value.markers)))
    return [value_field, CardField("Source", value.sentence), *excerpt_fields, *marker_fields]


def build_label_fields(labels: Mapping[str, LabelSource]) -> list[CardField]:
    return [CardField("Label", f"{label}, from {origin}") for label, origin in labels.items()]


def build_action_fields(approval: ApprovalInfo) -> list[CardField]:
    return _build_nonempty_fields(
        ("Class", approval.class_),
        ("Held because", format_hold_reason(approval)),
        ("Credential", approval.credential),
        ("On approval", _describe_sender(approval)),
        ("Grant", format_grant_offer(approval) if approval.status is ApprovalStatus.PENDING else ""),
    )


def _describe_sender(approval: ApprovalInfo) -> str:
    if approval.outlives_pod:
        return "A sidecar sends this draft itself: this pod's, or else another of its policy and service account."
    return "The sidecar sends this draft itself, if its pod is still running." if approval.deferred else ""


def format_grant_offer(approval: ApprovalInfo) -> str:
    if not (offer := approval.grant_offer):
        return ""
    return (
        f"{'Approving also covers' if offer.is_default else 'You may also cover'} up to {offer.max_uses:,} further "
        f"{offer.subject}, in this {'task' if approval.task_ids else 'session'}, for "
        f"{format_duration(offer.ttl_seconds)}. Nobody will see their content first."
    )


def format_grant(approval: ApprovalInfo) -> str:
    if source_id := next((vote.grant for vote in approval.votes), None):
        return f"Covered by the grant of {source_id}."
    if not (grant := approval.grant):
        return ""
    ending = f"withdrawn by {grant.withdrawn_by}" if grant.withdrawn_by else f"until {format_timestamp(grant.expires)}"
    return f"Grant: {grant.used:,} of {grant.uses:,} further uses taken, {ending}."


def build_workload_fields(workload: Workload) -> list[CardField]:
    return _build_nonempty_fields(
        ("Pod", f"{workload.namespace}/{workload.pod}"),
        ("Service account", workload.service_account),
        ("Owner", workload.owner),
        ("Image", "\n".join(workload.images)),
    )


def build_authority_fields(approval: ApprovalInfo) -> list[CardField]:
    terms, task = approval.terms, approval.task
    approvers = (
        [*terms.approvers.users, *(f"group {name}" for name in terms.approvers.groups)] if terms.approvers else []
    )
    return build_workload_fields(approval.workload) + _build_nonempty_fields(
        ("Session", approval.session if approval.session != approval.workload.pod else ""),
        ("Policy", f"{approval.workload.policy}, generation {approval.generation}"),
        ("Rule", approval.rule),
        ("Task", task.summary),
        ("Principal", task.principal),
        ("Parameters", ", ".join(f"{name}={value}" for name, value in task.params.items())),
        ("Task token", ", narrowed to ".join(approval.task_ids)),
        ("Approvers", escape_control_characters(", ".join(approvers))),
        ("Quorum", f"{terms.quorum} people" if terms.quorum > 1 else ""),
        ("On denial", f"The {approval.stop_target} is stopped." if terms.on_deny == "endSession" else ""),
    )


def format_unreached(unreached: UnreachedSessions) -> list[str]:
    """Return a line for each session and one of advice, or no lines if every session was reached."""
    lines = [
        f"{session.id} (pod {session.namespace}/{session.pod}, last active {format_age(session.last_active)})"
        for session in unreached.sessions
    ]
    if unreached.count > len(lines):
        lines.append(f"and {unreached.count - len(lines)} more")
    return [*lines, "If such a pod still exists, delete it or set `locked: true` on its policy."] if lines else []


def format_cost(totals: UsageTotals) -> str:
    if totals.unpriced == totals.calls > 0:
        return "no price"
    return "at least " * bool(totals.unpriced) + format_microdollars(totals.microdollars)


def format_usage(totals: UsageTotals) -> str:
    return (
        f"{format_cost(totals)} for {totals.calls:,} call{'s' * (totals.calls != 1)}, "
        f"{totals.input:,} tokens in ({totals.cached:,} cached), {totals.output:,} out ({totals.reasoning:,} reasoning)"
    )


def format_lock_gaps(lock: Lock) -> list[str]:
    """Return lines that name what `lock` has not stopped, or none."""
    return format_unreached(lock.unreached) + [
        f"Pods of {item.namespace}/{item.policy} with no sidecar, which only deleting stops ({item.count}): "
        + ", ".join(item.pods)
        for item in lock.unconfined
    ]


def build_session_fields(session: SessionInfo) -> list[CardField]:
    revocation = session.revoked
    return (
        _build_nonempty_fields(
            (
                "Revoked",
                f"By {revocation.by} at {format_timestamp(revocation.time)}. {revocation.comment}"
                if revocation
                else "",
            ),
            ("Not reached", "\n".join(format_unreached(session.unreached)) if session.unreached else ""),
            ("Task", session.task.summary),
            ("Principal", session.task.principal),
            ("Policy", session.workload.policy),
            (
                "Model usage",
                "\n".join(f"{model}: {format_usage(totals)}" for model, totals in (session.model_usage or {}).items()),
            ),
        )
        + build_label_fields(session.labels)
        + build_workload_fields(session.workload)
        + _build_nonempty_fields(
            ("Started", format_timestamp(session.started)),
            ("Last active", format_timestamp(session.last_active)),
            ("Records", f"{session.records:,}"),
        )
    )


def build_write_fields(write: UnreviewedWrite) -> list[CardField]:
    merged_note = f"{write.count:,} writes to a full store. This is the last, with the labels of all."
    values = [field for value in write.values if not value.vouched for field in build_value_fields(value)]
    return (
        _build_nonempty_fields(("Writer", write.writer), ("Stands for", merged_note if write.count > 1 else ""))
        + build_label_fields(write.labels)
        + values
    )


def format_write_note(write: UnreviewedWrite) -> str:
    """Return what is missing from the text of `write`, or "" if nothing is."""
    if write.text is None:
        return "The text is not kept: it was not in a plain HTTP body, or is past bodyRetention. Read it in the store."
    return "" if write.is_text_complete else "Cut: this is only the start of the text. Read the rest in the store."


def format_details(approval: ApprovalInfo, headers: bool | None = None) -> str:
    """Format the details: all if `headers` is None, else only those that are (or are not) HTTP headers."""
    prefix = "header " if headers else ""
    selected = [(name, text) for name, text in approval.details if headers in (None, name.startswith("header "))]
    return "\n".join(f"{name.removeprefix(prefix)}: {text}" for name, text in selected)


def format_body(approval: ApprovalInfo) -> str:
    """Return the body excerpt. JSON is indented, which changes only the whitespace between tokens."""
    text = approval.body.text if approval.body else ""
    with suppress(msgspec.DecodeError, RecursionError):
        if len(indented := msgspec.json.format(text)) < 4 * len(text):
            return indented
    return text


def format_status(approval: ApprovalInfo) -> str:
    by = ", ".join(approval.approvers)
    match approval.status:
        case ApprovalStatus.PENDING:
            return f"Waiting until {format_timestamp(approval.expires)}. {format_quorum(approval)}".strip()
        case ApprovalStatus.APPROVED:
            return f"Approved by {by}. {format_execution(approval)} {format_grant(approval)}".strip()
        case ApprovalStatus.DENIED:
            stopped = (
                f", who stopped the {approval.stop_target}"
                if by and approval.votes[-1].decision is VoteType.STOP
                else ""
            )
            return f"Denied{by and ' by '}{by}{stopped}. {approval.comment}".strip()
        case ApprovalStatus.EXPIRED:
            return f"Expired. {approval.comment}"
    assert_never(approval.status)


def format_quorum(approval: ApprovalInfo) -> str:
    by = f" ({', '.join(approval.approvers)})" if approval.votes else ""
    return f"{len(approval.votes)} of {approval.terms.quorum} approvals{by}." if approval.terms.quorum > 1 else ""


def format_execution(approval: ApprovalInfo) -> str:
    if not (execution := approval.fate):
        return _UNSENT_DESCRIPTIONS[approval.unsent_cause] if approval.status is ApprovalStatus.APPROVED else ""
    match execution.state:
        case "sent":
            return "Sent; no outcome yet."
        case "finished" if execution.fault:
            return f"Tried, and it failed: {execution.fault}"
        case "finished":
            return "Sent." if execution.status is None else f"Sent; status {execution.status}."
        case "unknown":
            return "The sidecar stopped while sending, so the outcome is unknown."
        case "unused":
            return _UNSENT_DESCRIPTIONS["lapsed"]
        case "waiting":
            return "Not sent yet: no sidecar of this policy and service account is running. The next one sends it."
        case "admitted":
            is_extension = approval.reason == Reason.BUDGET_NEEDS_APPROVAL
            return "The budget was extended." if is_extension else "The session was admitted."
    assert_never(execution.state)


def format_truncation_note(approval: ApprovalInfo, is_excerpt_complete: bool, link: str | None) -> str:
    """Return a note on what is omitted from the body, or "" if nothing is.

    `is_excerpt_complete` is whether the caller displays all of `approval.body`.
    """
    body, size = approval.body, approval.body_size
    if not body:
        return f"The body ({size:,} bytes) is not kept." if size else ""
    if is_excerpt_complete and body.shown == size:
        return ""
    location = link or f"outgate approvals show {approval.id} --body"
    if body.kept < size:
        return (
            f"Cut: the body has {size:,} bytes, and nobody can see past the first {body.kept:,}. "
            f"Those are at: {location}"
        )
    return f"Cut: the body has {size:,} bytes. All of it: {location}"


def truncate_text(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - len(_TRUNCATION_MARKER)] + _TRUNCATION_MARKER


def format_count(count: int, noun: str) -> str:
    return f"{count or 'No'} {noun}{'' if count == 1 else 's'}"


def format_timestamp(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def format_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def format_age(timestamp: float) -> str:
    return f"{format_duration(time.time() - timestamp)} ago"


def _build_nonempty_fields(*pairs: tuple[str, str | None]) -> list[CardField]:
    return [CardField(label, str(text)) for label, text in pairs if text]
