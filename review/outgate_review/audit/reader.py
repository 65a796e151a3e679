"""Verifies and unseals stored records, one page at a time."""

import asyncio
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import msgspec

from outgate.records import entries, frames
from outgate.records.encryption import Unsealer
from outgate.records.entries import RecordEntry
from outgate.records.export_format import Receipt, parse_unverified
from outgate.records.frames import RECORDS_PER_BLOCK, Position
from outgate_review.context import ReviewContext
from outgate_review.db import chains, records
from outgate_review.keyring import AuditKeyring


class ReadPosition(msgspec.Struct, frozen=True):
    """The position after record `seq`. Within a block, `secret` is the state of the ratchet that unseals the next."""

    token_purpose: ClassVar[str] = "ReadPosition"

    session: str
    seq: int
    secret: bytes = b""


class RecordPage(NamedTuple):
    entries: list[RecordEntry]
    end: ReadPosition

    @property
    def ends_block(self) -> bool:
        return self.end.seq % RECORDS_PER_BLOCK == 0


async def get_block_ranges(context: ReviewContext, session: str) -> list[range]:
    """Return the block numbers that each of the session's chains spans. Retention or data loss leaves gaps."""
    async with context.database.read() as tx:
        receipts = [parse_unverified(row.receipt, Receipt) for row in await chains.list_session_chains(tx, session)]
    block_ranges = [(receipt.after, max(receipt.after, receipt.seq - 1)) if receipt else (0, 0) for receipt in receipts]
    return [range(first // RECORDS_PER_BLOCK, last // RECORDS_PER_BLOCK + 1) for first, last in block_ranges] or [
        range(1)
    ]


def find_next_block(block_ranges: Sequence[range], block: int) -> int | None:
    """Return the first block number in `block_ranges` that is at least `block`, or None."""
    return min(
        (max(block, block_range.start) for block_range in block_ranges if block < block_range.stop), default=None
    )


async def read_page(context: ReviewContext, namespace: str, position: ReadPosition) -> RecordPage:
    """Return the entries from `position` to the end of its block, or of about `entries.PAGE_BYTES` of records.

    Records that fail verification are reported as damaged, unless retention has pruned them during the read.
    """
    async with context.page_semaphore:
        page = await _read_page_once(context, namespace, position)
        if any(entry.kind == entries.DAMAGED for entry in page.entries):
            page = await _read_page_once(context, namespace, position)
    return page


async def _read_page_once(context: ReviewContext, namespace: str, position: ReadPosition) -> RecordPage:
    block_end = (position.seq // RECORDS_PER_BLOCK + 1) * RECORDS_PER_BLOCK
    async with context.database.read() as tx:
        rows = await chains.list_session_chains(tx, position.session)
        # Records that arrive after the receipts were read belong to a later page.
        stored = max((receipt.seq for row in rows if (receipt := parse_unverified(row.receipt, Receipt))), default=0)
        ranges, has_more = await records.list_session_ranges(
            tx, position.session, position.seq, min(block_end, stored), entries.PAGE_BYTES
        )
    stop = min(block_end, ranges[-1].last) if has_more and ranges else block_end
    return await asyncio.to_thread(_unseal_page, context.keyring, namespace, position, stop, rows, ranges)


def _unseal_page(
    keyring: AuditKeyring,
    namespace: str,
    position: ReadPosition,
    stop: int,
    rows: Sequence[chains.ChainRow],
    ranges: Sequence[records.RecordRange],
) -> RecordPage:
    session, start = position.session, position.seq
    page_entries, unsealer = [], Unsealer(keyring.identities, position.secret)
    for row in rows:
        chain = keyring.verify_chain(row.opening, row.receipt)
        if not chain or (chain[0].namespace, chain[0].session) != (namespace, session):
            page_entries.append(RecordEntry(session, start + 1, row.started, {"event": entries.DAMAGED}))
            continue
        opening, receipt = chain
        if start <= receipt.after < stop:
            page_entries.append(entries.create_start_entry(opening, receipt))
        after, last = max(start, receipt.after), min(stop, receipt.seq)
        if after < last:
            chain_ranges = [
                record_range
                for record_range in ranges
                if record_range.chain == row.number and record_range.last > after
            ]
            if signed := _extract_verified_frames(chain_ranges, bytes.fromhex(opening.key), after, last):
                page_entries += entries.unseal_block(session, after + 1, map(frames.decode_frame, signed), unsealer)
            else:
                page_entries.append(RecordEntry(session, after + 1, receipt.time / 1e6, {"event": entries.DAMAGED}))
    return RecordPage(page_entries, ReadPosition(session, stop, unsealer.secret if stop % RECORDS_PER_BLOCK else b""))


def _extract_verified_frames(
    ranges: Sequence[records.RecordRange], key: bytes, after: int, last: int
) -> list[bytes] | None:
    if not ranges:
        return None
    start, range_frames = (
        Position(ranges[0].first - 1, ranges[0].base),
        frames.split_frames(b"".join(record_range.frames for record_range in ranges)),
    )
    end = frames.advance_chain(start, range_frames)
    is_verified = (
        0 <= start.seq <= after and end.seq >= last and frames.is_valid_checkpoint(key, end, ranges[-1].signature)
    )
    return range_frames[after - start.seq : last - start.seq] if is_verified else None
