"""Queries for approvals and their bodies. An approval is updated only while its row is locked.

Bulk operations skip locked rows: either the lock's holder resolves the approval, or it expires later.

A row that fails authentication is loaded as expired and without its content, so it grants and discloses nothing.
"""

import logging
import time
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from outgate.containment.compiler import SENSITIVE
from outgate.containment.sensitive_redaction import DESTINATION_PREFIX
from outgate.events import ApprovalStatus
from outgate.records.redaction import REDACTED
from outgate.trace import Trace
from outgate_review import metrics
from outgate_review.db import approval_grants, bulk, notifications
from outgate_review.db.database import Transaction
from outgate_review.db.row_authentication import RowAuthenticator
from outgate_review.db.sessions import filter_namespaces
from outgate_review.db.tables import approval_grants as grant_rows
from outgate_review.db.tables import approvals, bodies, drafts, sessions
from outgate_review.db.tables import notices as notice_rows
from outgate_review.schemas import ApprovalInfo, ApprovalRequest, ExecutionStatus, Vote, Workload

log = logging.getLogger(__name__)

MAX_LISTED_BYTES = 8 * 2**20
"""Limit: Large cards in one list or batch. Further ones are abbreviated there, and complete when opened singly."""
# A larger ciphertext is fetched by a query of its own, so that no result set holds many of them.
_INLINE_BYTES = 2**13
_ABBREVIATED_LENGTH = 500

_MAC = RowAuthenticator(approvals, "id", "session", "status", "expires", "comment", "votes")
_APPROVALS = sa.select(
    *(column for column in approvals.c if column.name not in ("asked", "exact")),
    sa.case((sa.func.length(approvals.c.exact) <= _INLINE_BYTES, approvals.c.exact)).label("exact"),
    *_MAC.columns,
    *approval_grants.STATUS_COLUMNS,
    sessions.c.workload,
).select_from(
    approvals.join(sessions, sessions.c.id == approvals.c.session).outerjoin(
        grant_rows, grant_rows.c.approval == approvals.c.id
    )
)
_HAS_NO_DRAFT = approvals.c.id.not_in(sa.select(drafts.c.approval))
_PENDING = approvals.c.status == ApprovalStatus.PENDING.value
# Small, so that the transaction does not delay a user's lock.
_EXPIRY_BATCH_SIZE = 50
# An approval has changed that other sessions than its own may be waiting for.
SHARED_APPROVALS_TOPIC = "shared approvals"
_BODIES_PER_DELETE = 100
_REDACTION_WARNING = "The session had read sensitive data, so the agent's text was deleted after bodyRetention."
_UNAUTHENTIC_COMMENT = "Review cannot authenticate this card: its row was altered, or its root key is not listed."

_decode = msgspec.json.Decoder(ApprovalRequest).decode


def get_identity(workload: Workload) -> tuple[str, ...]:
    """Return the fields of `workload` that determine who may answer its cards. A card's MAC covers them."""
    return workload.namespace, workload.pod, workload.service_account, workload.policy


class NewApproval(NamedTuple):
    """`body` has the columns of its row in `bodies`, if it needs one."""

    id: str
    session: str
    workload: Workload
    request: ApprovalRequest
    expires: float
    body: dict[str, Any] | None


async def insert_approvals(tx: Transaction, new_approvals: Sequence[NewApproval]) -> set[str]:
    """Insert the approvals whose ids are new, and their bodies. Return those ids."""
    inserted_ids = await tx.insert_absent_rows(approvals, [_build_row(tx, approval) for approval in new_approvals])
    if inserted := [approval for approval in new_approvals if approval.id in inserted_ids]:
        await tx.require_capacity()
        await tx.insert_rows(
            bodies, [{"approval": approval.id, **approval.body} for approval in inserted if approval.body]
        )
        tx.topics.update(approval.session for approval in inserted)
    return inserted_ids


def _build_row(tx: Transaction, approval: NewApproval) -> dict[str, Any]:
    id, session, workload, request, expires, _ = approval
    row = {
        "id": id,
        "session": session,
        "task": request.isolated_task,
        "namespace": workload.namespace,
        "status": ApprovalStatus.PENDING.value,
        "created": time.time(),
        "expires": expires,
        "comment": "",
        "votes": (),
        "asked": _strip_agent_text(request),
        "exact": tx.root_keys.encrypt(_get_key_name(id, session, workload), msgspec.json.encode(request)),
    }
    return _MAC.sign(tx, row, *get_identity(workload))


async def delete_expired_bodies(tx: Transaction) -> int:
    """Delete a batch of bodies past `bodyRetention`, and return its size.

    The card of a sensitive session loses the rest of the agent's text too, since any of it may quote a response.
    """
    expired = sa.select(bodies.c.approval).where(bodies.c.drop_at <= time.time()).limit(_BODIES_PER_DELETE)
    ids = [row.approval for row in await tx.fetch_rows(expired)]
    rows = await tx.fetch_rows(
        _APPROVALS.where(approvals.c.id.in_(ids)).with_for_update(of=approvals, skip_locked=True)
    )
    for row in rows:
        await tx.execute(bodies.delete().filter_by(approval=row.id))
        if not (plaintext := await _decrypt_request(tx, row)):
            continue
        stored_request = _decode(plaintext)
        request = replace(stored_request, headline="", evidence=())
        if SENSITIVE in request.trace.labels:
            destination = DESTINATION_PREFIX.match(request.target)
            target = f"{destination[0] if destination else ''} {REDACTED}"
            request = replace(
                request, target=target, details=(), justification="", warnings=(*request.warnings, _REDACTION_WARNING)
            )
        if request != stored_request:
            ciphertext = tx.root_keys.encrypt(
                _get_key_name(row.id, row.session, row.workload), msgspec.json.encode(request)
            )
            await tx.execute(approvals.update().filter_by(id=row.id).values(exact=ciphertext))
    return len(rows)


async def get_encrypted_trace(tx: Transaction, id: str) -> bytes | None:
    return await tx.fetch_scalar(bytes, sa.select(bodies.c.trace).where(bodies.c.approval == id))


async def get_encrypted_body(tx: Transaction, id: str) -> bytes | None:
    return await tx.fetch_scalar(bytes, sa.select(bodies.c.encrypted).where(bodies.c.approval == id))


async def get_approval(tx: Transaction, id: str, *, lock: bool = False) -> ApprovalInfo | None:
    query = _APPROVALS.where(approvals.c.id == id)
    return next(iter(await _load_approvals(tx, query.with_for_update(of=approvals) if lock else query)), None)


async def get_approvals(tx: Transaction, ids: Collection[str]) -> dict[str, ApprovalInfo]:
    return {approval.id: approval for approval in await _load_approvals(tx, _APPROVALS.where(approvals.c.id.in_(ids)))}


async def list_resolved(tx: Transaction, ids: Collection[str]) -> list[ApprovalInfo]:
    return await _load_approvals(tx, _APPROVALS.where(approvals.c.id.in_(ids), ~_PENDING))


async def list_pending_in_flood(tx: Transaction, flood: str, channel: str) -> list[ApprovalInfo]:
    members = sa.select(notice_rows.c.approval).filter_by(flood=flood, channel=channel)
    flood_approvals = await _load_approvals(
        tx, _APPROVALS.where(approvals.c.id.in_(members)).order_by(approvals.c.created)
    )
    return [approval for approval in flood_approvals if approval.status is ApprovalStatus.PENDING]


async def list_approvals(
    tx: Transaction,
    namespaces: Collection[str] | None,
    statuses: Collection[ApprovalStatus],
    session: str | None,
    before: float,
    limit: int,
    time_field: Literal["created", "settled"] = "created",
) -> list[ApprovalInfo]:
    """Return approvals whose `time_field` is before `before`, newest first."""
    query = _APPROVALS.where(
        filter_namespaces(approvals.c.namespace, namespaces),
        approvals.c.status.in_([status.value for status in statuses]),
        approvals.c[time_field] < before,
        approvals.c.session == session if session else sa.true(),
    )
    return await _load_approvals(tx, query.order_by(approvals.c[time_field].desc()).limit(limit))


async def count_owner_pending(tx: Transaction, session: str, task: str) -> int:
    is_owner = notifications.filter_owner(session, task)
    return await tx.fetch_scalar(int, sa.select(sa.func.count()).where(is_owner, _PENDING)) or 0


async def lock_related_pending(tx: Transaction, approval: ApprovalInfo) -> list[ApprovalInfo]:
    """Return the pending approvals of the same isolated task or, without one, of the same session, oldest first."""
    is_related = notifications.filter_owner(approval.session, approval.isolated_task)
    return sorted(await _lock_pending(tx, is_related, None), key=lambda pending: pending.created)


async def deny_task_approvals(tx: Transaction, task: str) -> None:
    for approval in await _lock_pending(tx, approvals.c.task == task, None):
        await resolve_approval(tx, approval, ApprovalStatus.DENIED, "The task was stopped.")


async def expire_unshared_approvals(tx: Transaction, session: str) -> None:
    """Expire the pending approvals of a session that has ended, except those that another pod can still use."""
    for approval in await _lock_pending(tx, approvals.c.session == session, None):
        if not (approval.outlives_pod if approval.deferred else approval.isolated_task):
            await resolve_approval(tx, approval, ApprovalStatus.EXPIRED, "The session ended.")


async def count_pending(tx: Transaction, session_ids: Collection[str]) -> dict[str, tuple[int, int]]:
    """Return each session's number of pending approvals, and how many of them belong to no isolated task."""
    query = sa.select(approvals.c.session, sa.func.count(), sa.func.count(sa.case((approvals.c.task == "", 1))))
    query = query.where(bulk.build_in_clause(tx, approvals.c.session, session_ids), _PENDING)
    rows = await tx.fetch_rows(query.group_by(approvals.c.session))
    return dict.fromkeys(session_ids, (0, 0)) | {session: (total, own) for session, total, own in rows}


async def list_job_sessions_with_pending(tx: Transaction, session: str) -> list[str]:
    """Return the sessions in the job of `session` that have pending approvals."""
    job = sa.select(sessions.c.family).where(sessions.c.id == session).scalar_subquery()
    members = sa.select(sessions.c.id).where(sessions.c.family == job)
    query = sa.select(approvals.c.session).distinct().where(approvals.c.session.in_(members), _PENDING)
    return [row.session for row in await tx.fetch_rows(query)]


async def get_backlog(tx: Transaction) -> dict[str, tuple[int, float]]:
    """Return each namespace's number of pending approvals, and the creation time of the oldest."""
    query = sa.select(approvals.c.namespace, sa.func.count(), sa.func.min(approvals.c.created)).where(_PENDING)
    return {
        name: (count, oldest_created)
        for name, count, oldest_created in await tx.fetch_rows(query.group_by(approvals.c.namespace))
    }


async def add_vote(tx: Transaction, approval: ApprovalInfo, vote: Vote, status: ApprovalStatus) -> None:
    votes = (*approval.votes, vote)
    if status is ApprovalStatus.PENDING:
        await _update_approval(tx, approval, votes=votes)
    else:
        await resolve_approval(tx, approval, status, vote.comment, votes=votes)
        histogram = metrics.ANSWER_TIME.labels(approval.workload.namespace)
        tx.commit_callbacks.append(lambda: histogram.observe(vote.time - approval.created))


async def resolve_approval(
    tx: Transaction, approval: ApprovalInfo, status: ApprovalStatus, comment: str, **values: Any
) -> None:
    await notifications.cancel_escalation(tx, approval.id)
    await _update_approval(tx, approval, status=status.value, comment=comment, settled=time.time(), **values)
    tx.commit_callbacks.append(metrics.RESOLVED.labels(approval.workload.namespace, status).inc)


async def resolve_session_approvals(tx: Transaction, session: str, status: ApprovalStatus, comment: str) -> None:
    for approval in await _lock_pending(tx, approvals.c.session == session, None):
        await resolve_approval(tx, approval, status, comment)


async def expire_approvals(tx: Transaction) -> None:
    expired = await _lock_pending(tx, approvals.c.expires <= time.time(), _EXPIRY_BATCH_SIZE)
    for approval in expired:
        await resolve_approval(tx, approval, ApprovalStatus.EXPIRED, "Nobody answered in time.")


async def get_next_expiry(tx: Transaction) -> float | None:
    return await tx.fetch_scalar(float, sa.select(sa.func.min(approvals.c.expires)).where(_PENDING))


async def set_execution_status(
    tx: Transaction, approval: ApprovalInfo, execution: ExecutionStatus | None, intent: int | None = None
) -> None:
    await _update_approval(tx, approval, fate=execution, intent=intent)


async def get_in_flight(tx: Transaction, session: str) -> dict[int, str]:
    """Return the ids of approvals whose action has no outcome yet, keyed by the sequence number of the intent."""
    query = sa.select(approvals.c.intent, approvals.c.id).where(_is_sent_by(session))
    return dict(await tx.fetch_rows(query.where(approvals.c.intent.is_not(None))))


async def list_unused(tx: Transaction, session: str) -> list[ApprovalInfo]:
    is_approved = _is_sent_by(session) & _HAS_NO_DRAFT & (approvals.c.status == ApprovalStatus.APPROVED.value)
    return await _load_approvals(tx, _APPROVALS.where(is_approved, approvals.c.fate.is_(None)))


def _is_sent_by(session: str) -> sa.ColumnElement[bool]:
    return (approvals.c.sender == session) | ((approvals.c.session == session) & approvals.c.sender.is_(None))


async def _update_approval(tx: Transaction, approval: ApprovalInfo, **values: Any) -> None:
    if values.keys() & {"status", "comment", "votes", "expires"}:
        current = {name: getattr(approval, name) for name in ("id", "session", "expires", "comment", "votes")}
        values = _MAC.sign(tx, current | {"status": approval.status.value} | values, *get_identity(approval.workload))
    await tx.execute(approvals.update().where(approvals.c.id == approval.id).values(values))
    await notifications.schedule_updates(tx, approval.id)
    tx.topics.add(approval.session)
    if approval.isolated_task:
        tx.topics.add(SHARED_APPROVALS_TOPIC)


async def _lock_pending(tx: Transaction, condition: sa.ColumnElement[bool], limit: int | None) -> list[ApprovalInfo]:
    return await _load_approvals(
        tx, _APPROVALS.where(_PENDING, condition).limit(limit).with_for_update(of=approvals, skip_locked=True)
    )


def _strip_agent_text(request: ApprovalRequest) -> ApprovalRequest:
    """Return the part of `request` that is stored unencrypted. The agent's text is removed: it may contain secrets."""
    return replace(
        request, target="(unreadable)", why="", details=(), justification="", trace=Trace(), headline="", evidence=()
    )


def _get_key_name(id: str, session: str, workload: Workload) -> str:
    return f"card {id} of {workload.namespace} {session}"


async def _decrypt_request(tx: Transaction, row: Any) -> bytes | None:
    ciphertext = row.exact or await tx.fetch_scalar(bytes, sa.select(approvals.c.exact).filter_by(id=row.id))
    return tx.root_keys.decrypt(_get_key_name(row.id, row.session, row.workload), ciphertext or b"")


def _abbreviate_request(request: ApprovalRequest) -> ApprovalRequest:
    texts = {name: getattr(request, name)[:_ABBREVIATED_LENGTH] for name in ("target", "why", "headline")}
    warnings = (*request.warnings, "This list abbreviates the card. Open it to see all of it.")
    return replace(_strip_agent_text(request), warnings=warnings, **texts)


async def _load_approvals(tx: Transaction, query: sa.Executable) -> list[ApprovalInfo]:
    loaded, remaining_bytes = [], MAX_LISTED_BYTES
    for row in await tx.fetch_rows(query):
        plaintext = _MAC.verify(tx, row, *get_identity(row.workload)) and await _decrypt_request(tx, row)
        if plaintext:
            request, status, comment, votes = _decode(plaintext), ApprovalStatus(row.status), row.comment, row.votes
            if row.exact is None:
                request = request if remaining_bytes > 0 else _abbreviate_request(request)
                remaining_bytes -= len(plaintext)
        elif stored := await tx.fetch_scalar(ApprovalRequest, sa.select(approvals.c.asked).filter_by(id=row.id)):
            log.error("approval %r: %s", row.id, _UNAUTHENTIC_COMMENT)
            request = replace(_strip_agent_text(stored), body_size=0)
            status, comment, votes = ApprovalStatus.EXPIRED, _UNAUTHENTIC_COMMENT, ()
        else:
            continue  # Retention has deleted the row since the query.
        loaded.append(
            ApprovalInfo(
                **msgspec.structs.asdict(request),
                id=row.id,
                status=status,
                session=row.session,
                workload=row.workload,
                created=row.created,
                expires=row.expires,
                settled=row.settled,
                comment=comment,
                votes=votes,
                fate=row.fate,
                sender=row.sender,
                grant=approval_grants.decrypt_status(tx, row.id, row.grant_scope, row.grant_encrypted),
            )
        )
    return loaded
