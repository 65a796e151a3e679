"""Queries for the outbox. A row is written in the transaction that changes its approval, so none is lost."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from outgate.events import ApprovalStatus
from outgate_review.db.database import OUTBOX_TOPIC, Transaction
from outgate_review.db.row_authentication import RowAuthenticator
from outgate_review.db.tables import approvals, notices

# The delay before a flood's notification is sent or updated, so that one message covers many cards.
FLOOD_DEBOUNCE_SECONDS = 1.0
# A row permits its channel to vote from `start`.
_MAC = RowAuthenticator(notices, "approval", "channel", "start")


class NotificationClaim(msgspec.Struct, frozen=True):
    approval: str
    channel: str
    flood: str | None
    version: int
    tried: bool
    failures: int
    receipt: str | None


def filter_owner(session: str, task: str) -> sa.ColumnElement[bool]:
    """Match the approvals of the isolated `task` on any pod, or else those of `session` that have no such task."""
    return approvals.c.task == task if task else (approvals.c.session == session) & (approvals.c.task == "")


async def schedule_notifications(tx: Transaction, schedule: Sequence[tuple[str, str, float]]) -> None:
    """Schedule a notification for each approval, channel and start time."""
    if schedule:
        await tx.insert_rows(notices, [_build_row(tx, *entry) | {"due": entry[2]} for entry in schedule])
        tx.topics.add(OUTBOX_TOPIC)


async def add_to_flood(
    tx: Transaction, approval: str, channel: str, start: float, owner: sa.ColumnElement[bool]
) -> None:
    """Merge a notification into the flood of `owner`, or begin a flood at `start`."""
    members = sa.select(notices.c.flood).join(approvals, approvals.c.id == notices.c.approval)
    members = members.where(owner, approvals.c.status == ApprovalStatus.PENDING.value, notices.c.channel == channel)
    row = _build_row(tx, approval, channel, start)
    if flood := await tx.fetch_scalar(str, members.where(notices.c.flood.is_not(None)).limit(1)):
        await tx.insert_if_absent(notices, flood=flood, **row)
        await _mark_due(
            tx, (notices.c.approval == flood) & (notices.c.channel == channel), time.time() + FLOOD_DEBOUNCE_SECONDS
        )
    else:
        await tx.insert_if_absent(notices, flood=approval, due=start + FLOOD_DEBOUNCE_SECONDS, **row)
        tx.topics.add(OUTBOX_TOPIC)


def _build_row(tx: Transaction, approval: str, channel: str, start: float) -> dict[str, Any]:
    return _MAC.sign(tx, {"approval": approval, "channel": channel, "start": start})


async def schedule_updates(tx: Transaction, approval: str) -> None:
    """Mark the approval's notifications as due, so that each channel receives its new state."""
    for row in await tx.fetch_rows(sa.select(notices.c.channel, notices.c.flood).filter_by(approval=approval)):
        condition = (notices.c.approval == (row.flood or approval)) & (notices.c.channel == row.channel)
        await _mark_due(tx, condition, time.time() + (FLOOD_DEBOUNCE_SECONDS if row.flood else 0))


async def cancel_escalation(tx: Transaction, approval: str) -> None:
    """Delete the approval's notifications whose start time is in the future."""
    await tx.execute(notices.delete().filter_by(approval=approval, flood=None).where(notices.c.start > time.time()))


async def was_notified(tx: Transaction, approval: str, channel: str) -> bool:
    rows = await tx.fetch_rows(sa.select(notices, *_MAC.columns).filter_by(approval=approval, channel=channel))
    return any(row.start <= time.time() and _MAC.verify(tx, row) for row in rows)


async def get_next_due(tx: Transaction, channel: str) -> float | None:
    scheduled = sa.select(notices.c.due).filter_by(channel=channel).where(notices.c.due.is_not(None))
    return await tx.fetch_scalar(
        float, scheduled.where(notices.c.claimed < time.time()).order_by(notices.c.due).limit(1)
    )


async def claim_due(tx: Transaction, channel: str, limit: int, ttl_seconds: float) -> list[NotificationClaim]:
    """Claim up to `limit` due notifications for `ttl_seconds`. First deliveries precede updates."""
    now = time.time()
    query = sa.select(*(notices.c[field] for field in NotificationClaim.__struct_fields__)).filter_by(channel=channel)
    query = query.where(notices.c.due <= now, notices.c.claimed < now).order_by(notices.c.tried, notices.c.due)
    claims = [
        NotificationClaim(*row) for row in await tx.fetch_rows(query.limit(limit).with_for_update(skip_locked=True))
    ]
    update = (
        notices.update().filter_by(channel=channel).where(notices.c.approval.in_([claim.approval for claim in claims]))
    )
    await tx.execute(update.values(claimed=now + ttl_seconds, tried=True))
    return claims


async def mark_delivered(tx: Transaction, claim: NotificationClaim, receipt: str | None) -> None:
    """Release the claim. The row remains due if its approval changed during the delivery."""
    due = sa.case(
        (notices.c.version == claim.version, None), else_=time.time() + (FLOOD_DEBOUNCE_SECONDS if claim.flood else 0)
    )
    await tx.execute(
        _release_claim(claim).values(due=due, receipt=receipt, tried=bool(receipt), failures=0, fault=None)
    )


async def mark_failed(tx: Transaction, claim: NotificationClaim, error: str, retry_at: float | None) -> None:
    await tx.execute(_release_claim(claim).values(due=retry_at, failures=claim.failures + 1, fault=error))


async def list_errors(tx: Transaction, approval: str) -> list[tuple[str, str]]:
    query = sa.select(notices.c.channel, notices.c.fault).filter_by(approval=approval)
    return [(row.channel, row.fault) for row in await tx.fetch_rows(query) if row.fault]


async def get_backlog(tx: Transaction) -> dict[str, int]:
    is_overdue = (notices.c.due <= time.time()) | (notices.c.due.is_not(None) & (notices.c.failures > 0))
    return dict(
        await tx.fetch_rows(sa.select(notices.c.channel, sa.func.count()).where(is_overdue).group_by(notices.c.channel))
    )


def _release_claim(claim: NotificationClaim) -> sa.Update:
    return notices.update().filter_by(approval=claim.approval, channel=claim.channel).values(claimed=0)


async def _mark_due(tx: Transaction, condition: sa.ColumnElement[bool], due: float) -> None:
    update = notices.update().where(condition)
    await tx.execute(update.values(version=notices.c.version + 1, due=sa.func.coalesce(notices.c.due, due)))
    tx.topics.add(OUTBOX_TOPIC)
