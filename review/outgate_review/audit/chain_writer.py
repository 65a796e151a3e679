"""Opens a session's chain in the ledger, and appends the batches that its sidecar has signed."""

import logging
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from outgate.records import export_format, frames
from outgate.records.export_format import Ledger, Opening, Receipt
from outgate.records.frames import Position
from outgate.wire.review import Hello, Records
from outgate_review import metrics
from outgate_review.db import chains, records, retention
from outgate_review.db.database import Transaction
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.keyring import AuditKeyring, get_time_micros
from outgate_review.schemas import SessionInfo

log = logging.getLogger(__name__)

MAX_CHAINS = 64
"""Limit: Chains of one session. Beyond it, review refuses the link."""
_NO_CHAIN = chains.ChainHead(0, b"", 0)


class ChainState(msgspec.Struct):
    """One connection's copy of a chain's state.

    `receipt_line` is `receipt` as signed. If the stored line equals it, its signature need not be verified again.
    `stored_bytes` is the session's storage use.
    """

    session: str
    number: int
    key: bytes
    receipt: Receipt
    receipt_line: bytes
    images: tuple[str, ...]
    stored_bytes: int


class ChainRequest(msgspec.Struct, frozen=True):
    """A chain to open at `start`, for the sidecar's `key`. `lost_count` is the records that review no longer has."""

    session: SessionInfo
    key: bytes
    start: Position = frames.START
    lost_count: int = 0
    stored_bytes: int = 0


class VerifiedBatch(msgspec.Struct, frozen=True):
    """Records whose hash chain and signature have been verified."""

    chain: ChainState
    message: Records
    frames: list[bytes]


async def resume_or_open_chain(
    tx: Transaction, keyring: AuditKeyring, session: SessionInfo, hello: Hello
) -> ChainState:
    """Return the session's chain. Open a new one if the sidecar's key changed or review has lost records."""
    stored_count, stored_bytes, rows = await chains.lock_session(tx, session.id)
    if rows and (signed := keyring.verify_chain(rows[-1].opening, rows[-1].receipt)):
        opening, receipt = signed
        if (opening.session, opening.key) == (session.id, hello.key.hex()) and hello.oldest.seq <= receipt.seq:
            if receipt.pruned:
                await retention.mark_linked(tx, [session.id], get_time_micros() / 1e6)
            number, line = rows[-1].number, rows[-1].receipt
            return ChainState(session.id, number, hello.key, receipt, line, session.workload.images, stored_bytes)
    if len(rows) >= MAX_CHAINS:
        raise RequestError(ErrorReason.FORBIDDEN, f"the session has started over {MAX_CHAINS} times; replace the pod")
    last = export_format.parse_unverified(rows[-1].receipt, Receipt) if rows else None
    start = hello.oldest if hello.oldest.seq > stored_count else last.head if last else frames.START
    request = ChainRequest(session, hello.key, start, max(0, start.seq - stored_count), stored_bytes)
    [chain] = await open_chains(tx, keyring, [request])
    return chain


async def load_current_chain(tx: Transaction, keyring: AuditKeyring, session: SessionInfo) -> ChainState:
    """Return the session's latest chain, to extend it without a link. Unlike `enter`, this never opens one."""
    _, stored_bytes, rows = await chains.lock_session(tx, session.id)
    signed = keyring.verify_chain(rows[-1].opening, rows[-1].receipt) if rows else None
    if not signed or signed[0].session != session.id:
        raise RequestError(ErrorReason.FORBIDDEN, f"session {session.id} has no chain that review signed")
    opening, receipt = signed
    key = bytes.fromhex(opening.key)
    return ChainState(
        session.id, rows[-1].number, key, receipt, rows[-1].receipt, session.workload.images, stored_bytes
    )


async def open_chains(tx: Transaction, keyring: AuditKeyring, requests: Sequence[ChainRequest]) -> list[ChainState]:
    """Append an opening to the ledger for each request."""
    line, newest = await chains.lock_ledger(tx)
    signed = keyring.trusted_keys.parse_verified(line, Ledger)
    ledger = signed or export_format.parse_unverified(line, Ledger) or Ledger(time=0)
    is_broken, states = not signed and bool(line or newest), []
    rows: list[tuple[Opening, bytes, bytes, int]] = []
    for request in requests:
        opening = _build_opening(request, max(ledger.count, newest) + 1, ledger.hash, is_broken and not rows)
        opening_line, (seq, head), session = keyring.sign(opening), request.start, request.session
        hash = export_format.hash_line(opening_line)
        receipt = Receipt(time=opening.time, opening=hash, after=seq, base=head.hex(), seq=seq, hash=head.hex())
        receipt_line, images = keyring.sign(receipt), session.workload.images
        states.append(
            ChainState(session.id, opening.number, request.key, receipt, receipt_line, images, request.stored_bytes)
        )
        rows.append((opening, opening_line, receipt_line, seq))
        ledger = replace(ledger, time=opening.time, count=opening.number, hash=hash)
        tx.commit_callbacks.append(partial(_log_opening, opening, hash))
    await chains.insert_chains(tx, rows)
    await chains.set_ledger(tx, keyring.sign(ledger))
    return states


def _build_opening(request: ChainRequest, number: int, previous: str, is_broken: bool) -> Opening:
    workload = request.session.workload
    return Opening(
        time=get_time_micros(),
        number=number,
        previous=previous,
        session=request.session.id,
        namespace=workload.namespace,
        pod=workload.pod,
        service_account=workload.service_account,
        owner=workload.owner,
        policy=workload.policy,
        principal=request.session.task.principal,
        key=request.key.hex(),
        lost=request.lost_count,
        broken=is_broken,
    )


def _log_opening(opening: Opening, hash: str) -> None:
    log.info("opening %s, of session %s, has the hash %s", opening.number, opening.session, hash)
    if opening.broken or opening.lost:
        cause = f"{opening.lost} records are lost" if opening.lost else "the ledger is not review's own"
        log.error("session %s: %s", opening.session, cause)


def verify_batch(chain: ChainState, message: Records) -> VerifiedBatch:
    batch_frames = frames.split_frames(message.frames)
    if not batch_frames or sum(map(len, batch_frames)) != len(message.frames):
        raise RequestError(
            ErrorReason.MALFORMED, f"record {message.start.seq + len(batch_frames) + 1} is not a whole frame"
        )
    if frames.advance_chain(message.start, batch_frames) != message.end:
        raise RequestError(
            ErrorReason.MALFORMED, f"the records after {message.start.seq} do not hash to their checkpoint"
        )
    if not frames.is_valid_checkpoint(chain.key, message.end, message.signature):
        raise RequestError(
            ErrorReason.MALFORMED, f"the checkpoint of record {message.end.seq} is not signed by the chain's key"
        )
    return VerifiedBatch(chain, message, batch_frames)


async def append_batches(
    tx: Transaction, keyring: AuditKeyring, batches: Sequence[VerifiedBatch]
) -> list[int | RequestError | None]:
    """Store `batches`. For each, return the session's previous record count, or the error that rejected it.

    None means that another transaction has locked the session, and the batch can be retried.
    """
    heads = await chains.lock_heads(tx, {batch.chain.session for batch in batches})
    results: list[int | RequestError | None] = []
    ranges, receipts, stored_bytes, count = [], {}, {}, 0
    for batch in batches:
        chain = batch.chain
        if (head := heads.get(chain.session, _NO_CHAIN)) is None:
            results.append(None)
            continue
        try:
            previous_head = _sync_receipt(keyring, chain, head.number, head.receipt)
            record_range = _extract_new_range(batch, previous_head)
        except RequestError as error:
            results.append(error)
            continue
        results.append(previous_head.seq)
        if record_range:
            end = batch.message.end
            chain.receipt = replace(
                chain.receipt, time=get_time_micros(), seq=end.seq, hash=end.hash.hex(), images=chain.images
            )
            chain.receipt_line = receipts[chain.number] = keyring.sign(chain.receipt)
            chain.stored_bytes = stored_bytes[chain.session] = head.stored_bytes + record_range.size
            heads[chain.session] = chains.ChainHead(chain.number, chain.receipt_line, chain.stored_bytes)
            ranges.append(record_range)
            count += end.seq - previous_head.seq
    if ranges:
        active_sessions = {batch.chain.session for batch in batches if not batch.message.is_passive}
        await records.insert_ranges(tx, ranges, stored_bytes, active_sessions)
        await chains.set_receipts(tx, receipts, pruned=False)
        tx.commit_callbacks.append(lambda: metrics.RECORDS.inc(count))
    return results


def _sync_receipt(keyring: AuditKeyring, chain: ChainState, number: int, line: bytes) -> Position:
    if number != chain.number or line != chain.receipt_line:
        receipt = keyring.trusted_keys.parse_verified(line, Receipt)
        if not receipt or receipt.opening != chain.receipt.opening:
            raise RequestError(ErrorReason.FORBIDDEN, "this link's chain is no longer the session's")
        chain.receipt, chain.receipt_line = receipt, line
    return chain.receipt.head


def _extract_new_range(batch: VerifiedBatch, previous_head: Position) -> records.RecordRange | None:
    chain, start, end = batch.chain, batch.message.start, batch.message.end
    if start.seq > previous_head.seq:
        raise RequestError(ErrorReason.MALFORMED, f"records from {start.seq + 1} leave a gap after {previous_head.seq}")
    duplicate_count = previous_head.seq - start.seq
    if end.seq >= previous_head.seq and frames.advance_chain(start, batch.frames[:duplicate_count]) != previous_head:
        raise RequestError(
            ErrorReason.MALFORMED, f"the records do not continue the hash chain of stored record {previous_head.seq}"
        )
    if end.seq <= previous_head.seq:
        return None
    new_frames = b"".join(batch.frames[duplicate_count:])
    return records.RecordRange(
        chain.session,
        chain.number,
        previous_head.seq + 1,
        end.seq,
        previous_head.hash,
        end.hash,
        batch.message.signature,
        new_frames,
    )
