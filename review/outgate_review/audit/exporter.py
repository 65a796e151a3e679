"""Builds an export page by page. Review is stateless between pages: the position is in an encrypted cursor.

Openings, receipts and the ledger are exported with their original signatures. Only the first and last lines are signed
during the export, and they attest to no record.

Retention may delete what an export has announced and not yet read. The export then includes the receipt or ledger that
retention signed, so that a verifier can tell pruning from tampering.
"""

import asyncio
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from outgate.events import RECORD_VERSION
from outgate.records import export_format
from outgate.records.frames import RECORDS_PER_BLOCK, Position, split_frames
from outgate_review.context import ReviewContext
from outgate_review.db import chains, records
from outgate_review.db.database import Transaction
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.keyring import get_time_micros

PAGE_BYTES = 2 * 2**20
_CHAINS_PER_PAGE = 500


class ExportCursor(msgspec.Struct):
    """The position of an export: in chain `number` of `count`, after record `seq` of `last`."""

    token_purpose: ClassVar[str] = "Cursor"

    namespace: str
    session: str
    count: int = 0
    number: int = 0
    seq: int = 0
    last: int = 0
    digest: str = export_format.ZERO_HASH


class ExportPageBuilder:
    def __init__(self, context: ReviewContext, cursor: ExportCursor) -> None:
        self.lines: list[bytes] = []
        self._context = context
        self._cursor = cursor
        self._remaining_bytes = PAGE_BYTES

    async def fill(self) -> bool:
        """Add lines until the page is full, advancing the cursor. Return whether the export is complete."""
        cursor = self._cursor
        async with self._context.database.read() as tx:
            if cursor.digest == export_format.ZERO_HASH:
                await self._add_header(tx)
            await self._add_records(tx)
            if cursor.seq < cursor.last:
                return False
            rows = await chains.list_chains(
                tx, cursor.namespace, cursor.session, cursor.number, cursor.count, _CHAINS_PER_PAGE
            )
            await self._skip_dropped_openings(tx)
            for row in rows:
                if row.number <= cursor.number:
                    continue
                if self._remaining_bytes <= 0:
                    return False
                receipt = export_format.parse_unverified(row.receipt, export_format.Receipt)
                cursor.number = row.number
                cursor.seq, cursor.last = (receipt.after, receipt.seq) if receipt else (0, 0)
                self._add_statement(row.opening)
                self._add_statement(row.receipt)
                await self._add_records(tx)
        if cursor.seq < cursor.last or len(rows) == _CHAINS_PER_PAGE:
            return False
        self.lines.append(
            self._context.keyring.sign(export_format.ExportEnd(time=get_time_micros(), digest=cursor.digest))
        )
        return True

    async def _add_header(self, tx: Transaction) -> None:
        cursor = self._cursor
        line, newest = await chains.get_ledger(tx)
        is_complete = not cursor.session and not cursor.namespace
        selection = f"session {cursor.session}" if cursor.session else f"namespace {cursor.namespace}"
        if not (is_complete and line) and not await chains.list_chains(
            tx, cursor.namespace, cursor.session, 0, newest, 1
        ):
            raise RequestError(
                ErrorReason.NOT_FOUND, "there are no records to export" + ("" if is_complete else f" for {selection}")
            )
        export = export_format.ExportHeader(
            time=get_time_micros(),
            version=RECORD_VERSION,
            whole=is_complete,
            selection="" if is_complete else selection,
        )
        self._add_statement(self._context.keyring.sign(export))
        if is_complete:
            self._add_statement(line)
            ledger = export_format.parse_unverified(line, export_format.Ledger)
            cursor.number = ledger.after if ledger else 0
        cursor.count = newest

    async def _add_records(self, tx: Transaction) -> None:
        cursor = self._cursor
        while cursor.seq < cursor.last and self._remaining_bytes > 0:
            ranges = await records.list_chain_ranges(tx, cursor.number, cursor.seq, cursor.last, self._remaining_bytes)
            if not (ranges and ranges[0].first == cursor.seq + 1) and (line := await self._find_pruning_proof(tx)):
                self._add_statement(line)
                cursor.seq = cursor.last
                return
            self.lines += await asyncio.to_thread(_encode_ranges, ranges)
            self._remaining_bytes -= sum(len(record_range.frames) for record_range in ranges)
            cursor.seq = ranges[-1].last if ranges else cursor.last

    async def _find_pruning_proof(self, tx: Transaction) -> bytes | None:
        """Return the receipt or ledger which states that the rest of the current chain was pruned, if there is one."""
        cursor = self._cursor
        for row in await chains.list_chains(tx, "", "", cursor.number - 1, cursor.number, 1):
            receipt = export_format.parse_unverified(row.receipt, export_format.Receipt)
            return row.receipt if receipt and receipt.after >= cursor.last else None
        line, _ = await chains.get_ledger(tx)
        ledger = export_format.parse_unverified(line, export_format.Ledger)
        return line if ledger and ledger.after >= cursor.number else None

    async def _skip_dropped_openings(self, tx: Transaction) -> None:
        """In a whole export, add the ledger again if retention has dropped openings that were not exported yet."""
        cursor = self._cursor
        line, _ = await chains.get_ledger(tx)
        ledger = export_format.parse_unverified(line, export_format.Ledger)
        if not (cursor.namespace or cursor.session) and ledger and cursor.number < min(ledger.after, cursor.count):
            self._add_statement(line)
            cursor.number = ledger.after

    def _add_statement(self, line: bytes) -> None:
        self.lines.append(line)
        self._cursor.digest = export_format.extend_digest(self._cursor.digest, line)


def _encode_ranges(ranges: Sequence[records.RecordRange]) -> list[bytes]:
    """Encode records as export lines.

    One checkpoint per block keeps verification fast. An extra one after a range with a wrong hash locates the damage,
    and one at the end signs these records even if retention deletes the next.
    """
    encoded = []
    for record_range in ranges:
        record_lines, end = export_format.encode_record_lines(
            Position(record_range.first - 1, record_range.base), split_frames(record_range.frames)
        )
        encoded += record_lines
        if (
            record_range is ranges[-1]
            or record_range.last // RECORDS_PER_BLOCK > (record_range.first - 1) // RECORDS_PER_BLOCK
            or end.hash != record_range.hash
        ):
            encoded.append(
                export_format.encode_line(
                    export_format.Checkpoint(record_range.last, record_range.hash.hex(), record_range.signature.hex())
                )
            )
    return encoded
