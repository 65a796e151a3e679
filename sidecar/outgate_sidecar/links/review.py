"""Sends records and cards to the review service, and receives answers, locks and the session's lease."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import get_args

import msgspec

from outgate import events
from outgate.pod import ServiceEndpoint
from outgate.reasons import ActionRefusedError, Reason
from outgate.wire import MAX_MESSAGE_BYTES, drafts, task_state
from outgate.wire import review as wire
from outgate_sidecar.atomic_write import write_atomically
from outgate_sidecar.event_loop import AsyncCondition
from outgate_sidecar.links.connection import LinkConnection, maintain_connection
from outgate_sidecar.links.lease import LinkLease
from outgate_sidecar.links.policy_uploads import PolicyUploadQueue
from outgate_sidecar.session.session import Session

log = logging.getLogger(__name__)

REVIEW_TIMEOUT_SECONDS = 5.0
"""Limit: An action's wait for the review service. Beyond it, the action is refused with `review-unavailable`."""
# How long a record that no action waits for may be delayed, to be batched with later ones.
BATCH_SECONDS = 0.2
# A batch covers at most one segment. A round trip takes several loop iterations, each of which can fill a segment.
MAX_BATCHES_IN_FLIGHT = 16


class _MessageTag(msgspec.Struct):
    type: str


_decode = msgspec.json.Decoder(wire.FromReview).decode
_decode_tag = msgspec.json.Decoder(_MessageTag).decode
_REVIEW_MESSAGE_TAGS = {message_type.__struct_config__.tag for message_type in get_args(wire.FromReview)}
_TASK_MESSAGE_TAGS = {
    message_type.__struct_config__.tag for message_type in get_args(task_state.FromReview | drafts.DraftStatus)
}


class ReviewHandlers(msgspec.Struct, frozen=True):
    """`on_up` is called before the lease is renewed. `on_task` gets what `TaskLink` handles, `on_other` the rest."""

    on_answer: Callable[[wire.ApprovalAnswer], None]
    on_up: Callable[[], None]
    on_other: Callable[[bytes | str], None]
    on_task: Callable[[bytes | str], None]
    on_draft: Callable[[wire.DraftAssignment], None]


class _SealingKeys(msgspec.Struct, frozen=True):
    """The session id and public keys, saved so that a sidecar restarted during a review outage can seal its records."""

    session: str
    readers: tuple[bytes, ...]


class ReviewLink:
    def __init__(self, session: Session, keys_file: Path) -> None:
        self.is_up = False
        self.stored_seq = 0
        self.policy_uploads = PolicyUploadQueue()
        self._accepts_policies = False
        self._session = session
        self._lease = LinkLease(session, "session")
        self._keys_file = keys_file
        self._saved_keys: _SealingKeys | None = None
        self._is_closing = False
        self._outgoing: deque[msgspec.Struct] = deque()
        self._changed = AsyncCondition()
        self._awaited_seq = 0
        self._cards: dict[str, Path] = {}
        self._sent_cards: set[str] = set()
        self._acknowledged_cards: set[str] = set()

    def send_message(self, message: msgspec.Struct) -> None:
        """Queue `message` to be sent immediately and in order, or drop it if the link is down."""
        if self.is_up:
            self._outgoing.append(message)
            self._changed.notify_all()

    def submit_card(self, approval_id: str, card_file: Path) -> None:
        """Send the card now and on each new connection, until `remove_card` is called."""
        self._cards[approval_id] = card_file
        self._changed.notify_all()

    def remove_card(self, approval_id: str) -> None:
        self._cards.pop(approval_id, None)
        self._sent_cards.discard(approval_id)
        self._acknowledged_cards.discard(approval_id)
        self._changed.notify_all()

    async def wait_until_up(self) -> None:
        await self.wait_until(lambda: self.is_up)

    async def wait_until_acknowledged(self, approval_id: str) -> None:
        await self.wait_until(lambda: approval_id in self._acknowledged_cards or approval_id not in self._cards)

    async def wait_until_stored(self, seq: int) -> None:
        self._awaited_seq = max(self._awaited_seq, seq)
        self._changed.notify_all()
        await self.wait_until(lambda: self.stored_seq >= seq)

    async def wait_until(self, predicate: Callable[[], bool]) -> None:
        """Evaluate `predicate` after each message. Raise `ActionRefusedError` after `REVIEW_TIMEOUT_SECONDS`."""
        if not await self._changed.wait_until(predicate, REVIEW_TIMEOUT_SECONDS):
            raise self.create_unavailable_refusal()

    @staticmethod
    def create_unavailable_refusal() -> ActionRefusedError:
        detail = "The review service cannot be reached, so nothing was sent. Try again later."
        return ActionRefusedError(Reason.REVIEW_UNAVAILABLE, detail)

    async def flush(self, timeout_seconds: float) -> bool:
        """Return whether review stores every record in time. From now on, nothing that review sends adds a record."""
        self._is_closing = True
        self._cards.clear()
        journal = self._session.journal
        self._awaited_seq = journal.seq
        self._changed.notify_all()
        return await self._changed.wait_until(lambda: self.stored_seq >= journal.seq, timeout_seconds)

    def seal_offline(self) -> str | None:
        """Seal any records that still wait for review's keys. Return the session's id, or None if it never had one."""
        if self._session.id:
            return self._session.id
        if not self._keys_file.exists():
            return None
        keys = msgspec.json.decode(self._keys_file.read_bytes(), type=_SealingKeys)
        self._session.journal.start_sealing(keys.readers)
        return keys.session

    async def run(self, link: ServiceEndpoint, policy: str, handlers: ReviewHandlers) -> None:
        receive, send = partial(self._receive_messages, handlers), partial(self._send_messages, handlers, policy)
        await maintain_connection("the review service", link, wire.PATH, self._lease, receive, send)

    async def _receive_messages(self, handlers: ReviewHandlers, connection: LinkConnection) -> None:
        try:
            async for frame in connection.receive_messages():
                if (tag := _decode_tag(frame).type) in _REVIEW_MESSAGE_TAGS:
                    self._handle_message(_decode(frame), handlers)
                elif tag in _TASK_MESSAGE_TAGS and not self._is_closing:
                    handlers.on_task(frame)
                elif not self._is_closing:
                    handlers.on_other(frame)
                self._changed.notify_all()
        finally:
            self.is_up = False
            self._changed.notify_all()

    def _handle_message(self, message: wire.FromReview, handlers: ReviewHandlers) -> None:
        session = self._session
        match message:
            case wire.SessionStatus():
                if not self.is_up:
                    session.journal.resume(message.stored, message.readers)
                    self.stored_seq = message.stored.seq
                session.id, self._accepts_policies = message.session, message.accepts_policies
                session.journal.set_readers(message.readers)
                self._save_keys(_SealingKeys(message.session, message.readers))
                state = session.state
                is_changed = (message.locked, message.revoked or state.revoked) != (state.locked, state.revoked)
                if is_changed and not self._is_closing:
                    session.record_with_retry(events.Restricted(message.locked, message.revoked))
                if not self.is_up:
                    self.is_up = True
                    handlers.on_up()
                self._lease.renew(message.lease)
            case wire.RecordsAck():
                session.journal.release_records(message.seq)
                self.stored_seq = message.seq
                self.policy_uploads.release_stored(message.seq)
            case wire.HoldAck():
                self._acknowledged_cards.add(message.approval)
            case wire.ApprovalAnswer() if not self._is_closing:
                handlers.on_answer(message)
            case wire.DraftAssignment() if not self._is_closing:
                handlers.on_draft(message)

    def _save_keys(self, keys: _SealingKeys) -> None:
        if keys != self._saved_keys:
            with suppress(OSError):  # The next heartbeat retries.
                write_atomically(self._keys_file, msgspec.json.encode(keys))
                self._saved_keys = keys

    async def _send_messages(self, handlers: ReviewHandlers, policy: str, connection: LinkConnection) -> None:
        """Send records only after all earlier ones are stored, so that those written meanwhile share one commit."""
        journal = self._session.journal
        self._sent_cards.clear()
        self._outgoing.clear()
        self.policy_uploads.mark_all_unsent()
        hello = wire.Hello(
            policy, self._session.state.task, journal.public_key, journal.oldest_position, accepts_drafts=True
        )
        await connection.send(msgspec.json.encode(hello))
        await self._changed.wait_until(lambda: self.is_up)
        sent_seq = self.stored_seq

        def has_urgent_data() -> bool:
            has_urgent_records = sent_seq <= self.stored_seq and sent_seq < max(self._awaited_seq, backlog_seq)
            return has_urgent_records or bool(self._outgoing or self._cards.keys() - self._sent_cards)

        backlog_seq = journal.seq
        while True:
            if not await self._changed.wait_until(has_urgent_data, BATCH_SECONDS):
                backlog_seq = journal.seq
            while self._outgoing:
                await connection.send(msgspec.json.encode(self._outgoing.popleft()))
            while unsent := self._cards.keys() - self._sent_cards:
                await self._send_card(unsent.pop(), handlers, connection)
            if self.stored_seq >= sent_seq:
                sent_seq, last_seq = self.stored_seq, journal.seq
                for _ in range(MAX_BATCHES_IN_FLIGHT):
                    while self._accepts_policies and (upload := self.policy_uploads.take_unsent(sent_seq)):
                        await connection.send(msgspec.json.encode(upload))
                    if sent_seq >= last_seq:
                        break
                    records = journal.read_records(sent_seq)
                    if sent_seq >= self._session.last_active_seq:
                        records = msgspec.structs.replace(records, is_passive=True)
                    sent_seq = records.end.seq
                    await connection.send(msgspec.json.encode(records))

    async def _send_card(self, approval_id: str, handlers: ReviewHandlers, connection: LinkConnection) -> None:
        """A card that cannot be sent is denied, since it would otherwise break every new connection."""
        self._sent_cards.add(approval_id)
        try:
            message = _encode_hold(self._cards[approval_id])
        except (OSError, ValueError) as error:
            log.warning("cannot send approval %s: %s", approval_id, error)
            handlers.on_answer(
                wire.ApprovalAnswer(approval_id, events.ApprovalStatus.DENIED, comment=f"It cannot be shown: {error}.")
            )
        else:
            await connection.send(message)


def _encode_hold(card_file: Path) -> bytes:
    """Check only the card's JSON syntax and size. Review validates its fields."""
    card = msgspec.json.decode(card_file.read_bytes(), type=msgspec.Raw)
    message = msgspec.json.encode({"type": wire.HoldRequest.__struct_config__.tag, "card": card})
    if len(message) >= MAX_MESSAGE_BYTES:
        raise ValueError(f"the card is {len(message)} bytes, over the limit of {MAX_MESSAGE_BYTES}")
    return message
