"""Validates and stores a sidecar's card, and schedules its notifications."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from outgate.card import MAX_CARD_BODY_BYTES, Card
from outgate.containment.compiler import SENSITIVE
from outgate.escaping import escape_control_characters
from outgate.events import ApprovalStatus
from outgate.headline import Evidence
from outgate.model.approvals import Approvals
from outgate.model.base import parse_duration
from outgate.state import DEFERRED_DIGEST_SUFFIX
from outgate.task import CombinedTask, Task
from outgate.trace import Trace
from outgate_review import metrics
from outgate_review.approvals import draft_keys, grants, sanitization
from outgate_review.approvals.formatting import truncate_text
from outgate_review.config import ChannelConfig, ReviewConfig
from outgate_review.context import ReviewContext, run_periodically
from outgate_review.db import approvals, drafts, notifications, sessions, tasks
from outgate_review.db.database import Transaction, WriteCategory
from outgate_review.db.group_commit import GroupCommit
from outgate_review.schemas import ApprovalInfo, ApprovalRequest, Workload

log = logging.getLogger(__name__)

MAX_CARD_TEXT_LENGTH = 2**19
"""Limit: Characters in a card, without its body. Beyond it, the card is denied with the reason."""
MAX_DETAILS = 2048
"""Limit: Details in a card. Beyond it, the card is denied with the reason."""
MAX_EVIDENCE_ITEMS = 8
"""Limit: Items of evidence, such as diffs, on a card. Further ones are omitted."""
MAX_EVIDENCE_LENGTH = 2**16
"""Limit: Characters in one item of a card's evidence. Longer text is truncated."""
_MAX_HEADLINE_LENGTH = 1000
MAX_PENDING_PER_SESSION = 1000
"""Limit: Pending cards that review stores for one session. Beyond it, the card is denied with the reason."""
_CARDS_PER_COMMIT = 128
_SHARED_CARD_BYTES = 2**15


class InvalidCardError(Exception):
    """A card that review rejects. The agent receives a denial with this message."""


class DuplicateCardError(Exception):
    """The deferred request already has a card, from another pod."""


class _PreparedCard(NamedTuple):
    """A sanitized and encrypted card. `routes` has each channel to notify, with the start time."""

    approval: approvals.NewApproval
    draft: bytes | None
    size: int
    routes: list[tuple[ChannelConfig, float]]


class CardSubmitter:
    """Small cards of many sessions share a commit. Any other has its own transaction, so it cannot delay them."""

    def __init__(self, context: ReviewContext) -> None:
        self._context = context
        self._shared_commit = GroupCommit(context.database, _store_group, lambda: False, _CARDS_PER_COMMIT)

    async def run(self) -> None:
        await run_periodically(self._shared_commit.commit_queue, self._shared_commit.wakeup)

    async def submit_card(self, session: str, workload: Workload, task: Task, card: Card) -> ApprovalInfo | None:
        """Store `card` as a pending approval. Idempotent, since a sidecar resends its cards when it reconnects.

        Return the approval if a grant has approved it.
        """
        prepared = _prepare_card(self._context, session, workload, task, card)
        is_draft = card.digest.endswith(DEFERRED_DIGEST_SUFFIX)
        needs_lookup = card.isolated_task or card.is_reference or card.grant_offer or is_draft
        if needs_lookup or prepared.size > _SHARED_CARD_BYTES or not await self._shared_commit.submit(prepared):
            async with self._context.database.write(WriteCategory.CARD) as tx:
                await _check_task(tx, card, prepared.approval)
                if card.is_reference:
                    return None
                key = is_draft and draft_keys.compute_draft_key(workload, task, card.digest)
                if key and not await draft_keys.acquire_draft_key(tx, key, prepared.approval):
                    raise DuplicateCardError
                if card.id not in (stored := await _store_cards(tx, [prepared])):
                    await _check_resent_card(tx, prepared.approval)
                    return None
            if granted := stored[card.id]:
                return granted
        if warnings := prepared.approval.request.warnings:
            metrics.UNROUTED.labels(workload.namespace).inc()
            level = logging.WARNING if self._context.config.channels else logging.INFO
            log.log(level, "approval %s in %s: %s", card.id, workload.namespace, " ".join(warnings))
        return None


def _prepare_card(context: ReviewContext, session: str, workload: Workload, task: Task, card: Card) -> _PreparedCard:
    routes, warnings = _route_card(context.config, card.terms, workload.namespace)
    trace, now, body = sanitization.sanitize_trace(card.trace), time.time(), None
    expires = min(now + parse_duration(card.terms.expires_after), card.expires)
    request = _build_request(
        card, sanitization.sanitize_combined_task(card.task) if card.task else task, trace, warnings
    )
    if card.body or card.evidence or trace.values or SENSITIVE in trace.labels:
        body = {
            "encrypted": context.root_key.encrypt(card.id, card.body),
            "trace": context.root_key.encrypt(f"trace {card.id}", msgspec.json.encode(trace)),
            "drop_at": expires + parse_duration(context.config.body_retention),
        }
    return _PreparedCard(
        approvals.NewApproval(card.id, session, workload, request, expires, body),
        card.draft,
        len(card.body) + len(msgspec.json.encode((request, trace))),
        [(channel, now + delay) for channel, delay in routes],
    )


async def _check_task(tx: Transaction, card: Card, approval: approvals.NewApproval) -> None:
    workload_name = f"{approval.workload.namespace}/{approval.workload.service_account}"
    if card.isolated_task and await tasks.get_workload(tx, card.isolated_task) != workload_name:
        raise InvalidCardError("its task is not of this workload")
    if card.is_reference:
        existing, expected = (
            await approvals.get_approval(tx, card.id),
            (card.isolated_task or None, approval.request.digest),
        )
        if not existing or (existing.isolated_task, existing.digest) != expected:
            raise InvalidCardError("its task has no such approval")
        if existing.deferred:
            raise InvalidCardError("a deferred request has only one sender")


async def _check_resent_card(tx: Transaction, approval: approvals.NewApproval) -> None:
    """Raise unless the card, which `_store_cards` did not store, is stored already."""
    if not (existing := await approvals.get_approval(tx, approval.id)):
        raise InvalidCardError(f"the session already has {MAX_PENDING_PER_SESSION} approvals pending")
    if (existing.session, existing.digest) != (approval.session, approval.request.digest):
        raise InvalidCardError("another action has this approval's id")


async def _store_group(tx: Transaction, cards: Sequence[_PreparedCard]) -> list[bool]:
    """Return whether each card was stored. Of several with one id or one session, only one is tried."""
    by_session = {card.approval.session: card for card in cards}
    by_id = {card.approval.id: card for card in by_session.values()}
    stored = await _store_cards(tx, list(by_id.values()))
    return [card.approval.id in stored and by_id[card.approval.id] is card for card in cards]


async def _store_cards(tx: Transaction, cards: Sequence[_PreparedCard]) -> dict[str, ApprovalInfo | None]:
    """Store the new cards, each of a different session. Map their ids to their approvals, if a grant approved them."""
    pending_counts = await approvals.count_pending(tx, [card.approval.session for card in cards])
    within_limit = [
        card.approval for card in cards if pending_counts[card.approval.session][0] < MAX_PENDING_PER_SESSION
    ]
    stored: dict[str, ApprovalInfo | None] = dict.fromkeys(await approvals.insert_approvals(tx, within_limit))
    if not (cards := [card for card in cards if card.approval.id in stored]):
        return stored
    await sessions.add_bytes(tx, {card.approval.session: card.size for card in cards})
    revoked_sessions, schedule = await sessions.find_revoked(tx, pending_counts), []
    for (id, session, _, request, _, _), draft, _, routes in cards:
        if draft:
            await drafts.insert_draft(tx, id, draft)
        if request.grant_offer and session not in revoked_sessions and (granted := await grants.apply_grant(tx, id)):
            stored[id] = granted
            continue
        task = request.isolated_task
        owner_count = await approvals.count_owner_pending(tx, session, task) if task else pending_counts[session][1] + 1
        for channel, start in routes:
            if owner_count > channel.flood_after:
                await notifications.add_to_flood(tx, id, channel.name, start, notifications.filter_owner(session, task))
            else:
                schedule.append((id, channel.name, start))
    await notifications.schedule_notifications(tx, schedule)
    for session in revoked_sessions:
        await approvals.resolve_session_approvals(tx, session, ApprovalStatus.DENIED, "The session was revoked.")
    return stored


def _route_card(
    config: ReviewConfig, terms: Approvals, namespace: str
) -> tuple[list[tuple[ChannelConfig, float]], list[str]]:
    """Return the channels to notify, each with its delay in seconds, and warnings about those that are missing."""
    requested = [(terms.channel, 0.0)]
    if terms.escalation:
        requested.append((terms.escalation.channel, parse_duration(terms.escalation.after)))
    routes: dict[ChannelConfig, float] = {}
    warnings = []
    for name, delay in requested:
        named_channel = config.find_channel(name, namespace)
        if name and not named_channel:
            warnings.append(
                f'The policy names the channel "{escape_control_characters(name)}", which this namespace does not have.'
            )
        if channel := named_channel or config.find_channel(config.default_channel, namespace):
            routes.setdefault(channel, delay)
    if config.channels and 0.0 not in routes.values():
        warnings.append("No channel was told when this card was held.")
    return list(routes.items()), warnings


def _build_request(card: Card, task: CombinedTask, trace: Trace, warnings: list[str]) -> ApprovalRequest:
    """Sanitize `card`. An oversized one is rejected, not truncated, so that an approver can see all of it."""
    approvers = card.terms.approvers
    texts = [card.digest, card.protocol, card.target, card.why, card.rule, card.credential, card.justification]
    texts += [text for detail in card.details for text in detail]
    texts += approvers.users + approvers.groups if approvers else ()
    texts += [text for pair in task.params.items() for text in map(str, pair)]
    if len(card.details) > MAX_DETAILS or sum(len(text or "") + 1 for text in texts) > MAX_CARD_TEXT_LENGTH:
        raise InvalidCardError(f"the card has over {MAX_CARD_TEXT_LENGTH} characters or {MAX_DETAILS} details")
    if len(card.body) > MAX_CARD_BODY_BYTES:
        raise InvalidCardError(f"the card has over {MAX_CARD_BODY_BYTES} bytes of body")
    return ApprovalRequest(
        digest=escape_control_characters(card.digest),
        protocol=escape_control_characters(card.protocol),
        target=escape_control_characters(card.target),
        class_=card.class_,
        rule=card.rule and escape_control_characters(card.rule),
        reason=card.reason,
        why=escape_control_characters(card.why),
        credential=card.credential and escape_control_characters(card.credential),
        details=tuple(
            (escape_control_characters(name), escape_control_characters(text)) for name, text in card.details
        ),
        justification=escape_control_characters(card.justification),
        body_size=min(max(card.body_size, len(card.body)), 2**53),
        deferred=card.deferred,
        generation=card.generation,
        terms=card.terms,
        warnings=tuple(warnings),
        task=task,
        isolated_task=card.isolated_task,
        task_ids=sanitization.sanitize_names(card.task_ids),
        trace=sanitization.strip_quotations(trace),
        grant_offer=card.grant_offer
        and replace(card.grant_offer, subject=sanitization.sanitize_text(card.grant_offer.subject, 1000)),
        outlives_pod=bool(card.draft),
        headline=sanitization.sanitize_text(card.headline, _MAX_HEADLINE_LENGTH),
        evidence=tuple(map(_sanitize_evidence, card.evidence[:MAX_EVIDENCE_ITEMS])),
    )


def _sanitize_evidence(raw: Evidence) -> Evidence:
    text = escape_control_characters(raw.text[: MAX_EVIDENCE_LENGTH + 1], keep="\n\t")
    return Evidence(sanitization.sanitize_text(raw.title, 100), truncate_text(text, MAX_EVIDENCE_LENGTH))
