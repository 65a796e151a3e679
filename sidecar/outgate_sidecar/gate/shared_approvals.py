"""Shares the approvals of an isolated task, so that a repeat on another pod finds the same card.

A pod publishes each card's `Held` event and request. Another pod adopts them and submits a reference to the card, so
every answer still comes from review. `TaskPrerequisites` makes sure that only one pod uses the approval.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from outgate import events
from outgate.card import Card
from outgate.reasons import Reason
from outgate_sidecar.atomic_write import write_atomically
from outgate_sidecar.gate.held_requests import HeldRequests
from outgate_sidecar.links.review import ReviewLink
from outgate_sidecar.session.session import Session

MAX_SHARED_REQUEST_BYTES = 64 * 1024
"""Limit: A held request whose approval other pods can use. Beyond it, a repeat on another pod makes a new card."""
_ApprovalEnd = events.Intent | events.Dropped | events.Retired
_ENTRY_KIND = "approval"


class _SharedApproval(msgspec.Struct):
    event: events.Held
    request: bytes


class SharedApprovals:
    """An entry with an empty value marks an approval that was used or has expired."""

    def __init__(self, session: Session, review: ReviewLink, card_directory: Path, requests: HeldRequests) -> None:
        self._session, self._review, self._card_directory, self._requests = session, review, card_directory, requests
        self._task_ids = {approval.id: approval.task for approval in session.state.approvals if approval.task}
        self._unpublished: dict[str, events.Held] = {}
        session.listeners.append(self._handle_event)
        session.task_entries.importers[_ENTRY_KIND] = self._import_approval

    def publish_approval(self, approval_id: str) -> None:
        """Call once review has stored the card. Later calls do nothing."""
        if event := self._unpublished.pop(approval_id, None):
            with suppress(OSError):
                if (request := self._requests.export_request(approval_id, MAX_SHARED_REQUEST_BYTES)) is not None:
                    value = msgspec.msgpack.encode(_SharedApproval(event, request))
                    self._session.task_entries.publish(event.task, _ENTRY_KIND, approval_id.encode(), value)

    def _handle_event(self, event: events.Event) -> None:
        if type(event) is events.Held and event.task and event.approval not in self._task_ids:
            self._task_ids[event.approval], self._unpublished[event.approval] = event.task, event
        elif self._task_ids and isinstance(event, _ApprovalEnd) and event.approval in self._task_ids:
            self._unpublished.pop(event.approval, None)
            task_id = self._task_ids.pop(event.approval)
            self._session.task_entries.publish(task_id, _ENTRY_KIND, event.approval.encode(), b"")

    def _import_approval(self, task_id: str, key: bytes, value: bytes) -> None:
        session, approval_id = self._session, key.decode()
        if value and session.state.get_approval(approval_id) is None:
            shared = msgspec.msgpack.decode(value, type=_SharedApproval)
            if session.get_time() < shared.event.expires:
                with suppress(OSError):  # The repeat then makes a card of its own.
                    self._adopt_approval(shared)
        elif not value and approval_id in self._task_ids:
            del self._task_ids[approval_id]
            self._review.remove_card(approval_id)
            (self._card_directory / approval_id).unlink(missing_ok=True)
            session.record_with_retry(events.Dropped(approval_id))

    def _adopt_approval(self, shared: _SharedApproval) -> None:
        session, event = self._session, shared.event
        reference = Card(
            id=event.approval,
            digest=event.digest,
            expires=event.expires,
            terms=session.policy.spec.approvals,
            generation=session.generation,
            protocol="",
            target=event.target,
            reason=Reason.APPROVAL_PENDING,
            why="",
            isolated_task=event.task,
            is_reference=True,
        )
        self._requests.import_request(reference.id, shared.request)
        write_atomically(self._card_directory / reference.id, msgspec.json.encode(reference))
        self._task_ids[reference.id] = event.task
        session.record_with_retry(event)
        self._review.submit_card(reference.id, self._card_directory / reference.id)
