"""Stores sidecars' records, and updates the execution status of approvals from the records' unencrypted notes."""

import asyncio
from collections.abc import Sequence

import msgspec

from outgate.escaping import escape_control_characters
from outgate.events import ApprovalStatus
from outgate.records.frames import MAX_NOTE_BYTES, Note, decode_frame, has_note, parse_note
from outgate.state import DEFERRED_DIGEST_SUFFIX
from outgate.wire.review import Records
from outgate_review.audit import chain_writer
from outgate_review.context import ReviewContext, run_periodically
from outgate_review.db import approvals, records, sessions
from outgate_review.db.database import Transaction, WriteCategory
from outgate_review.db.group_commit import GroupCommit
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import ApprovalInfo, ExecutionStatus

# Small batches from many sidecars share one commit.
_BATCHES_PER_COMMIT = 256
_SHARED_BATCH_BYTES = 2**15
# The delay before retrying a session that another transaction had locked.
_RETRY_SECONDS = 0.02
_APPROVAL_EVENTS = ("intent", "admitted", "answered", "dropped")
_LIFECYCLE_EVENTS = ("opened", "closed")


class _RecordNote(msgspec.Struct, gc=False):
    seq: int
    time: float
    note: Note


class ChainCursor:
    """One connection's position in its session's chain. `stored` advances only when the records are durable."""

    def __init__(self, chain: chain_writer.ChainState, in_flight: dict[int, str]) -> None:
        self.session = chain.session
        self.chain = chain
        self.stored = chain.receipt.head
        self._in_flight = in_flight

    def extract_approval_notes(self, batch: chain_writer.VerifiedBatch) -> list[_RecordNote]:
        """Return the notes in `batch` that may affect an approval. Notes of unknown events are ignored."""
        notes, tracked_seqs = [], set(self._in_flight)
        for seq, frame in enumerate(batch.frames, batch.message.start.seq + 1):
            if has_note(frame):
                time, text, _, _ = decode_frame(frame)
                if len(text) > MAX_NOTE_BYTES or not (note := parse_note(text)) or not text.isascii():
                    raise RequestError(ErrorReason.MALFORMED, f"record {seq} has a note that cannot be read")
                if (
                    (note.approval and note.event in _APPROVAL_EVENTS)
                    or note.intent in tracked_seqs
                    or note.event in _LIFECYCLE_EVENTS
                ):
                    notes.append(_RecordNote(seq, time / 1e6, note))
                    tracked_seqs.add(seq)
        return notes

    async def apply_note(self, tx: Transaction, record: _RecordNote, *, is_new: bool) -> None:
        """Update approvals from a note. If another connection stored it (`is_new` is False), only track its intent."""
        event = record.note
        if event.event == "intent" and event.approval:
            self._in_flight[record.seq] = event.approval
        if not is_new:
            return None
        if event.event in _LIFECYCLE_EVENTS:
            return await self._apply_lifecycle_event(tx, record)
        id = self._in_flight.pop(event.intent or 0, None) if event.event == "outcome" else event.approval
        approval = await approvals.get_approval(tx, id, lock=True) if id else None
        is_shared_use = approval and approval.isolated_task and event.event in ("intent", "outcome")
        if not approval or not (
            (approval.sender or approval.session) == self.session
            or (is_shared_use and await self._shares_workload(tx, approval))
        ):
            return None
        # Of a deferred request's intents, only the one that won the claim is sent, and the claim has recorded that.
        is_claimed_use = approval.digest.endswith(DEFERRED_DIGEST_SUFFIX) and event.event in ("intent", "outcome")
        if is_claimed_use and (await approvals.get_in_flight(tx, self.session)).get(event.intent or 0) != approval.id:
            return None
        match event.event, approval.status:
            case "intent", _:
                await approvals.set_execution_status(
                    tx, approval, ExecutionStatus(state="sent", time=record.time), record.seq
                )
            case "outcome", _:
                status = event.status if isinstance(event.status, int) else None
                error = event.fault and escape_control_characters(event.fault[:500])
                await approvals.set_execution_status(
                    tx, approval, ExecutionStatus(state="finished", time=record.time, status=status, fault=error)
                )
            case "admitted", _:
                await approvals.set_execution_status(tx, approval, ExecutionStatus(state="admitted", time=record.time))
            case "answered" | "dropped", ApprovalStatus.PENDING:
                await approvals.resolve_approval(tx, approval, ApprovalStatus.EXPIRED, "The sidecar stopped waiting.")
            case "dropped", ApprovalStatus.APPROVED if not (approval.fate or approval.outlives_pod):
                await approvals.set_execution_status(tx, approval, ExecutionStatus(state="unused", time=record.time))
        return None

    async def _shares_workload(self, tx: Transaction, approval: ApprovalInfo) -> bool:
        session = await sessions.get_session(tx, self.session)
        return session is not None and (session.workload.namespace, session.workload.service_account) == (
            approval.workload.namespace,
            approval.workload.service_account,
        )

    async def _apply_lifecycle_event(self, tx: Transaction, record: _RecordNote) -> None:
        closed = record.note.event == "closed"
        await records.set_closed(tx, self.session, closed)
        for id in (await approvals.get_in_flight(tx, self.session)).values():
            if approval := await approvals.get_approval(tx, id, lock=True):
                await approvals.set_execution_status(tx, approval, ExecutionStatus(state="unknown", time=record.time))
        if closed:
            await approvals.expire_unshared_approvals(tx, self.session)
            for approval in await approvals.list_unused(tx, self.session):
                await approvals.set_execution_status(tx, approval, ExecutionStatus(state="unused", time=record.time))


class RecordIngester:
    """Commits batches of records. Each connection has at most one batch queued, which bounds the queue.

    The shared commit never waits for a row lock, and does bounded work per batch. A batch that is large or affects
    approvals gets its own transaction, so that it can neither delay nor fail the others.
    """

    def __init__(self, context: ReviewContext) -> None:
        self._database = context.database
        self._keyring = context.keyring
        self._shared_commit = GroupCommit(
            context.database, self._append_batches, _create_storage_error, _BATCHES_PER_COMMIT
        )

    async def store_batch(self, cursor: ChainCursor, message: Records, *, own_transaction: bool = False) -> None:
        """Return once the records are durable. With `own_transaction`, this does not depend on `run`."""
        batch = chain_writer.verify_batch(cursor.chain, message)
        notes = cursor.extract_approval_notes(batch)
        is_separate = own_transaction or notes or len(message.frames) > _SHARED_BATCH_BYTES
        while (
            result := await (
                self._commit_separately(cursor, batch, notes) if is_separate else self._shared_commit.submit(batch)
            )
        ) is None:
            await asyncio.sleep(_RETRY_SECONDS)
        if isinstance(result, RequestError):
            raise result
        cursor.stored = cursor.chain.receipt.head

    async def run(self) -> None:
        await run_periodically(self._shared_commit.commit_queue, self._shared_commit.wakeup)

    async def _commit_separately(
        self, cursor: ChainCursor, batch: chain_writer.VerifiedBatch, notes: list[_RecordNote]
    ) -> int | RequestError | None:
        try:
            async with self._database.write(WriteCategory.RECORDS) as tx:
                [previous_count] = await chain_writer.append_batches(tx, self._keyring, [batch])
                if isinstance(previous_count, int):
                    for record in notes:
                        await cursor.apply_note(tx, record, is_new=record.seq > previous_count)
        except RequestError:
            return _create_storage_error()
        return previous_count

    async def _append_batches(
        self, tx: Transaction, batches: Sequence[chain_writer.VerifiedBatch]
    ) -> list[int | RequestError | None]:
        return await chain_writer.append_batches(tx, self._keyring, batches)


def _create_storage_error() -> RequestError:
    return RequestError(ErrorReason.UNAVAILABLE, "review could not store the records")
