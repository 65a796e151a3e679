"""Holds an action until an approver answers. An approval covers one action, once.

Approvals are looked up by the action's digest, so equivalent concurrent requests and retries share one card, and the
first to commit consumes the approval. Cards are saved to disk, to be resubmitted after a restart.
"""

import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from outgate import event_builders, events
from outgate.action import Action
from outgate.card import Card, GrantOffer
from outgate.containment.approval_grants import create_grant_offer
from outgate.events import ApprovalStatus
from outgate.headline import Evidence
from outgate.model.base import parse_duration
from outgate.policy.decision import BudgetCounter, Decision
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.unmatched import suggest_rule
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import DEFERRED_DIGEST_SUFFIX, Approval
from outgate.wire.drafts import DUPLICATE_COMMENT, DraftQuery
from outgate.wire.review import ApprovalAnswer, DraftAssignment
from outgate_sidecar.atomic_write import write_atomically
from outgate_sidecar.gate.approval_refusals import check_approved, create_deferred_refusal, create_used_refusal
from outgate_sidecar.gate.client import ActionClient, HeldBody
from outgate_sidecar.gate.drafts import encode_draft
from outgate_sidecar.gate.held_action import (
    SESSION_ADMISSION,
    SESSION_DIGEST,
    HeldAction,
    get_approval_scope,
    read_held_action,
)
from outgate_sidecar.gate.held_requests import HeldRequests
from outgate_sidecar.gate.shared_approvals import SharedApprovals
from outgate_sidecar.links.drafts import DraftClient
from outgate_sidecar.links.review import ReviewLink
from outgate_sidecar.links.shared_state import SharedStateClient
from outgate_sidecar.masking.fields import mask_text_fields
from outgate_sidecar.masking.registry import SecretRegistry
from outgate_sidecar.session.session import Session
from outgate_sidecar.telemetry.metrics import Metrics

MAX_PENDING_APPROVALS = 32
"""Limit: Pending approvals in one session or isolated task. Beyond it, the action is refused with `too-many`."""
MAX_TRACKED_APPROVALS = 1024
"""Limit: Approvals in one session, pending or answered and unused. Beyond it, the action is refused with `too-many`."""
MAX_TRACKED_APPROVALS_PER_TASK = 64
"""Limit: Of those approvals, the share of one isolated task. Beyond it, the action is refused with `too-many`."""
MAX_WAITERS = 256
"""Limit: Concurrent requests of one session, or of one isolated task, that wait for approval.
Beyond it, the action is refused with `too-many`."""
MAX_JUSTIFICATION_LENGTH = 2000
"""Limit: Characters in `Outgate-Justification`. Beyond it, the text is truncated."""
# How long an expired approval stays in the state, so that an agent that polls later can read its status.
EXPIRED_RETENTION_SECONDS = 600.0
# An answer given before the expiry may still be in transit from review, or waiting for the link to reconnect.
_EXPIRY_GRACE_SECONDS = 5
# While a card is pending, another pod may extend the budget, or its period may pass.
_EXTENSION_POLL_SECONDS = 5.0


class GrantedApproval(msgspec.Struct, frozen=True):
    """The id of a granted approval. `scope` is the rule name and encoded credential that its card showed."""

    approval: str
    scope: tuple[str | None, bytes]


class ApprovalWaiter:
    def __init__(
        self,
        card_directory: Path,
        session: Session,
        review: ReviewLink,
        drafts: DraftClient,
        shared_state: SharedStateClient,
        masks: SecretRegistry,
        metrics: Metrics,
    ) -> None:
        card_directory.mkdir(exist_ok=True)
        self._card_directory = card_directory
        self._session = session
        self._review = review
        self._drafts = drafts
        self._shared_state = shared_state
        self._masks = masks
        self._metrics = metrics
        # The newest card for each host without a rule. Other requests to that host wait for its answer.
        self._host_cards: dict[object, str] = {}
        self._waiter_counts: Counter[str] = Counter()
        self._held_requests = HeldRequests(card_directory.with_name("held-requests"))
        self._shared_approvals = SharedApprovals(session, review, card_directory, self._held_requests)
        # Drafts of other pods that a crash left pending. They have no card here, so no answer will come.
        self._interrupted_adoptions: list[str] = []
        for approval in session.state.approvals:
            if approval.status is not ApprovalStatus.PENDING:
                continue
            if approval.deferred and not (card_directory / approval.id).exists():
                self._interrupted_adoptions.append(approval.id)
            else:
                review.submit_card(approval.id, card_directory / approval.id)

    def covers_decision(self, granted: GrantedApproval | None, decision: Decision) -> bool:
        """Whether `granted` applies to `decision`. Raise `ActionRefusedError` if an identical request has used it."""
        if granted is None or granted.scope != get_approval_scope(decision):
            return False
        check_approved(self._session, granted.approval)
        return True

    async def hold_action(self, action: Action, decision: Decision, client: ActionClient) -> GrantedApproval | None:
        """Wait for approval. Return None if the policy or state changed, so that the action must be decided again."""
        task_id = decision.isolated_task
        if self._waiter_counts[task_id] >= MAX_WAITERS:
            raise ActionRefusedError(Reason.TOO_MANY, f"{MAX_WAITERS} requests are waiting for approval already.")
        self._waiter_counts[task_id] += 1
        try:
            return await self._wait_for_approval(action, decision, client)
        finally:
            self._waiter_counts -= Counter([task_id])

    async def _wait_for_approval(
        self, action: Action, decision: Decision, client: ActionClient
    ) -> GrantedApproval | None:
        session = self._session
        policy = session.policy
        is_session_approval = decision.reason is Reason.SESSION_NEEDS_APPROVAL

        def is_decision_stale() -> bool:
            return session.policy is not policy or session.get_halt_decision() is not None

        held = (
            SESSION_ADMISSION
            if is_session_approval
            else await read_held_action(action, decision, client, self._masks.mask)
        )
        evidence: Sequence[Evidence] = ()
        self._check_not_sent(held, client)
        if self._find_approval(held) is None:
            await self._check_no_shared_draft(held, client)
            evidence = () if is_session_approval else await client.collect_evidence(decision)
            await self._review.wait_until_up()
        if is_decision_stale() or (is_session_approval and session.state.admitted):
            return None
        self._check_not_sent(held, client)
        approval = self._find_approval(held)
        if client.approval and (approval is None or approval.id != client.approval):
            raise create_used_refusal(client.approval)
        offer = create_grant_offer(session.state, session.generation, action, decision)
        host_key = None
        if decision.reason is Reason.NO_RULE_NEEDS_APPROVAL and isinstance(action, HttpAction) and approval is None:
            host_key = action.destination, action.token, offer and offer.key
            evidence = [*evidence, suggest_rule(action, decision.class_)]
            if await self._wait_for_host_card(self._host_cards.get(host_key), offer, client):
                return None
        approval_id = approval.id if approval else self._request_approval(held, action, decision, evidence, client)
        if host_key:
            live_cards = {key: id for key, id in self._host_cards.items() if session.state.get_approval(id)}
            self._host_cards = live_cards | {host_key: approval_id}
        await self._review.wait_until_acknowledged(approval_id)
        if not (decision.rule and decision.rule.deferred):  # Review shares a deferred request by itself.
            self._shared_approvals.publish_approval(approval_id)

        rule = decision.rule
        self._check_not_sent(held, client)
        approval = session.state.get_approval(approval_id)
        if approval and approval.status is ApprovalStatus.EXPIRED and approval.comment == DUPLICATE_COMMENT:
            return None
        is_live = approval and approval.status in (ApprovalStatus.PENDING, ApprovalStatus.APPROVED)
        if approval and approval.deferred and is_live and client.approval is None:
            # Only the deferred queue may use this approval, so that it has the response for every repeat.
            self._held_requests.restore(approval_id, action, decision.parts, held.complete_body, client)
            raise create_deferred_refusal(approval_id)
        if self._is_pending(approval_id):
            client.notify_held(approval_id)
            hold_seconds = rule.hold_seconds if rule else parse_duration(policy.spec.approvals.hold)
            await session.changed.wait_until(
                lambda: not self._is_pending(approval_id) or is_decision_stale(),
                client.select_hold_seconds(hold_seconds),
            )
        if is_decision_stale() or (is_session_approval and session.state.admitted):
            return None
        check_approved(self._session, approval_id)
        if is_session_approval:  # It admits the session, and approves no action.
            session.record_event(events.Admitted(approval_id))
            return None
        if client.approval is None:  # A deferred request is already the held one.
            self._held_requests.restore(approval_id, action, decision.parts, held.complete_body, client)
        return GrantedApproval(approval_id, get_approval_scope(decision))

    async def request_extension(
        self, action: Action, decision: Decision, client: ActionClient, counter: BudgetCounter
    ) -> bool:
        """Ask a person to add the limit of `counter` again. Return False if there is no answer yet.

        All calls share one card, and the first to see its approval uses it.
        """
        session = self._session
        held = HeldAction(HeldBody(), f"Add as much again to {counter.description}", f"budget {counter.name}")
        detail = f"Model calls have spent {counter.description}. Approval adds that amount once more."
        decision = replace(decision, reason=Reason.BUDGET_NEEDS_APPROVAL, detail=detail)
        await self._review.wait_until_up()
        approval = self._find_approval(held)
        approval_id = approval.id if approval else self._request_approval(held, action, decision, (), client)
        await self._review.wait_until_acknowledged(approval_id)
        await session.changed.wait_until(
            lambda: not self._is_pending(approval_id) or session.get_halt_decision(), _EXTENSION_POLL_SECONDS
        )
        if self._is_pending(approval_id) or session.get_halt_decision() or not session.state.get_approval(approval_id):
            return False
        check_approved(session, approval_id)
        session.record_event(events.Admitted(approval_id, counter.description))
        return True

    async def _wait_for_host_card(
        self, approval_id: str | None, offer: GrantOffer | None, client: ActionClient
    ) -> bool:
        """Return whether the card was pending, and is answered now. A denial of a host's reads applies to them all."""
        session = self._session
        if approval_id is None:
            return False
        if was_pending := self._is_pending(approval_id):
            await self._review.wait_until_acknowledged(approval_id)
            client.notify_held(approval_id)
            await session.changed.wait_until(
                lambda: not self._is_pending(approval_id) or session.get_halt_decision(),
                client.select_hold_seconds(parse_duration(session.policy.spec.approvals.hold)),
            )
        approval = session.state.get_approval(approval_id)
        refused_statuses = (ApprovalStatus.PENDING, ApprovalStatus.DENIED) if offer else (ApprovalStatus.PENDING,)
        if approval and approval.status in refused_statuses and not session.get_halt_decision():
            check_approved(session, approval_id)
        return was_pending

    def _find_approval(self, held: HeldAction) -> Approval | None:
        digests = held.canonical_digest, held.exact_digest
        return next((approval for approval in self._session.state.approvals if approval.digest in digests), None)

    def _check_not_sent(self, held: HeldAction, client: ActionClient) -> None:
        """Raise `ActionRefusedError` for a repeat of a deferred request that was sent."""
        for approval in self._session.state.used_approvals if client.approval is None else ():
            if approval.digest in (held.canonical_digest, held.exact_digest):
                raise create_deferred_refusal(approval.id)

    async def _check_no_shared_draft(self, held: HeldAction, client: ActionClient) -> None:
        """Raise `ActionRefusedError` for a repeat of a deferred request that has a card from another pod."""
        if held.exact_digest.endswith(DEFERRED_DIGEST_SUFFIX) and client.approval is None:
            digests = tuple(filter(None, (held.canonical_digest, held.exact_digest)))
            if approval_id := (await self._drafts.fetch_status(DraftQuery(digests=digests))).approval:
                raise create_deferred_refusal(approval_id)

    async def claim_draft(self, approval_id: str, intent_seq: int) -> None:
        """Raise `ActionRefusedError` unless this intent is the only one, of all pods, that may send the request."""
        if not (await self._drafts.claim_draft(approval_id, intent_seq)).is_granted:
            raise create_used_refusal(approval_id)

    def _is_pending(self, approval_id: str) -> bool:
        approval = self._session.state.get_approval(approval_id)
        return approval is not None and approval.status is ApprovalStatus.PENDING

    def _request_approval(
        self, held: HeldAction, action: Action, decision: Decision, evidence: Sequence[Evidence], client: ActionClient
    ) -> str:
        session = self._session
        approvals = [approval for approval in session.state.approvals if approval.task == decision.isolated_task]
        if (
            sum(approval.status is ApprovalStatus.PENDING for approval in approvals) >= MAX_PENDING_APPROVALS
            or (decision.isolated_task and len(approvals) >= MAX_TRACKED_APPROVALS_PER_TASK)
            or len(session.state.approvals) >= MAX_TRACKED_APPROVALS
        ):
            raise ActionRefusedError(
                Reason.TOO_MANY, f"Too many approvals are open: at most {MAX_PENDING_APPROVALS} may be pending."
            )
        if not self._held_requests.has_capacity(held.body.size):
            held = held._replace(canonical_digest=None, complete_body=None)
        card = mask_text_fields(self._create_card(held, action, decision, evidence, client), self._masks)
        try:
            self._held_requests.save(card.id, action, held.complete_body)
            write_atomically(self._card_directory / card.id, msgspec.json.encode(card))
        except OSError as error:
            raise _create_save_refusal(error) from None
        try:
            session.record_event(
                mask_text_fields(event_builders.build_held_event(action, card, session.response_history), self._masks)
            )
        except ActionRefusedError:
            (self._card_directory / card.id).unlink()
            raise
        self._review.submit_card(card.id, self._card_directory / card.id)
        self._metrics.count_approval(ApprovalStatus.PENDING)
        return card.id

    def _create_card(
        self, held: HeldAction, action: Action, decision: Decision, evidence: Sequence[Evidence], client: ActionClient
    ) -> Card:
        approval_settings = self._session.policy.spec.approvals
        rule, token_state = decision.rule, decision.token_state
        body, action_digest = held.body, held.canonical_digest or held.exact_digest
        is_deferred = action_digest.endswith(DEFERRED_DIGEST_SUFFIX)
        details = [*(("asks for", part.summary) for part in decision.parts), *action.get_details()]
        return Card(
            id=secrets.token_hex(10),
            digest=action_digest,
            expires=self._session.get_time() + parse_duration(approval_settings.expires_after),
            terms=approval_settings,
            generation=self._session.generation,
            protocol=action.protocol,
            target=action.format_full_target(),
            reason=decision.reason,
            why=decision.detail,
            rule=rule.name if rule else None,
            class_=decision.class_,
            credential=rule.credential.name if rule and rule.credential else None,
            headline=held.headline,
            evidence=tuple(evidence),
            draft=encode_draft(action, decision, self._session.state, body, self._masks) if is_deferred else b"",
            grant_offer=create_grant_offer(self._session.state, self._session.generation, action, decision),
            details=tuple(details),
            justification=client.justification[:MAX_JUSTIFICATION_LENGTH],
            body=self._masks.mask(body.prefix),
            body_size=body.size,
            deferred=is_deferred,
            trace=self._shared_state.create_trace(action, decision, body.prefix),
            task=token_state.task if token_state and token_state.token_tasks else None,
            isolated_task=decision.isolated_task,
            task_ids=tuple(task_id for task_id, _ in token_state.token_tasks) if token_state else (),
        )

    def handle_answer(self, answer: ApprovalAnswer) -> None:
        session = self._session
        approval = session.state.get_approval(answer.approval)
        if approval is None or approval.status is not ApprovalStatus.PENDING or answer.status is ApprovalStatus.PENDING:
            return
        lifetime = parse_duration(session.policy.spec.approvals.expires_after)
        expiry = self._session.get_time() + (
            EXPIRED_RETENTION_SECONDS if answer.status is ApprovalStatus.EXPIRED else lifetime
        )
        session.record_with_retry(events.Answered(approval.id, answer.status, expiry, answer.approvers, answer.comment))
        if approval.digest == SESSION_DIGEST and answer.status is ApprovalStatus.APPROVED:
            session.record_with_retry(events.Admitted(approval.id))
        if answer.status is ApprovalStatus.EXPIRED and answer.comment == DUPLICATE_COMMENT:
            session.record_with_retry(events.Retired(approval.id))
        self._review.remove_card(approval.id)
        # After a crash with the answer unsaved, the approval is pending again and its card must be sent again.
        if not session.has_unsaved_state:
            (self._card_directory / approval.id).unlink(missing_ok=True)
        self._metrics.count_approval(answer.status)

    def adopt_draft(self, assignment: DraftAssignment, action: HttpAction) -> None:
        """Add another pod's deferred request to the session's approvals, as pending."""
        try:
            self._held_requests.save(assignment.approval, action, assignment.body)
        except OSError as error:
            raise _create_save_refusal(error) from None
        target = event_builders.format_target(action)
        self._session.record_event(events.Held(assignment.approval, assignment.digest, target, assignment.expires))

    def expire_approvals(self) -> None:
        """Expire pending approvals and delete answered ones past their expiry time, even if review is unreachable."""
        now = self._session.get_time()
        while self._interrupted_adoptions:
            if self._is_pending(approval_id := self._interrupted_adoptions.pop()):
                self._session.record_with_retry(events.Dropped(approval_id))
        self._held_requests.prune(approval.id for approval in self._session.state.approvals)
        for approval in self._session.state.approvals:
            if now >= approval.expires and approval.status is not ApprovalStatus.PENDING:
                self._session.record_with_retry(events.Dropped(approval.id))
            elif now >= approval.expires + _EXPIRY_GRACE_SECONDS:
                self.handle_answer(ApprovalAnswer(approval.id, ApprovalStatus.EXPIRED))


def _create_save_refusal(error: OSError) -> ActionRefusedError:
    return ActionRefusedError(Reason.CANNOT_RECORD, f"The sidecar cannot save the card: {error.strerror}.")
