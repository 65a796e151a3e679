"""Streaming verification of an export, with public keys only and in constant memory.

Reference: Records / Findings of `verify`

A finding names the line, the session, the first bad record and one of `altered`, `missing`, `repeated`, `misplaced`,
`forged`, `cut`, `wrong-key`, `unknown-version` and `not-an-export`. A truncated export is a finding, since review has
signed how many records it stored. `undecidable` is not tampering: the hash of `--includes` is not in the export, but
retention has dropped openings or the export is partial.
"""

import codecs
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NoReturn

import msgspec

from outgate.events import RECORD_VERSION
from outgate.records import export_format
from outgate.records.export_format import (
    Checkpoint,
    ExportEnd,
    ExportHeader,
    Ledger,
    Line,
    Opening,
    Receipt,
    Record,
    Statement,
    TrustedKeys,
)
from outgate.records.frames import Position, encode_frame, hash_frame, is_valid_checkpoint, parse_note

MAX_LINE_BYTES = 4 * 2**20
MAX_REPORT_NOTES = 20

_decode = msgspec.json.Decoder(Line).decode


class VerificationErrorKind(StrEnum):
    NOT_AN_EXPORT = "not-an-export"
    UNKNOWN_VERSION = "unknown-version"
    WRONG_KEY = "wrong-key"
    TRUNCATED = "cut"
    ALTERED = "altered"
    MISSING = "missing"
    REPEATED = "repeated"
    MISPLACED = "misplaced"
    FORGED = "forged"
    # Not tampering: the export cannot contain the opening that `includes` names.
    UNDECIDABLE = "undecidable"


class VerificationError(Exception):
    """The first error in an export. `seq` is the first untrusted record, if the error concerns one."""

    def __init__(
        self, kind: VerificationErrorKind, line: int, session: str | None, seq: int | None, detail: str
    ) -> None:
        super().__init__(f"line {line}{f', session {session}' if session else ''}: {kind}: {detail}")
        self.kind, self.line, self.session, self.seq, self.detail = kind, line, session, seq, detail


class VerificationReport(msgspec.Struct):
    """`unclosed` counts the chains that may be incomplete, and `notes` describes the first few."""

    whole: bool = False
    selection: str = ""
    exported: float = 0
    ledger: str | None = None
    chains: int = 0
    records: int = 0
    pruned: int = 0
    unclosed: int = 0
    notes: list[str] = []


class Verifier:
    def __init__(self, source: Iterable[bytes], trusted_keys: TrustedKeys) -> None:
        self.report = VerificationReport()
        self._source = iter(source)
        self._trusted_keys = trusted_keys
        self._line_number = 0
        self._raw_line = b""
        self._session: str | None = None
        self._digest = export_format.ZERO_HASH
        # The latest ledger in the export, which states how many openings retention has dropped.
        self._ledger = Ledger(time=0)

    def verify(self, includes: str | None = None) -> VerificationReport:
        """Verify the export, or raise `VerificationError`.

        `includes` is the hash of a previously seen opening. If it is absent from a whole export from which retention
        has dropped nothing, the ledger was rolled back.
        """
        for item in self.iterate_records():
            if type(item) is tuple and includes in (item[0].previous, item[1].opening):
                includes = None
        if includes is not None and not (self._ledger.after and includes == self._ledger.base):
            self._fail_missing_opening(includes)
        return self.report

    def iterate_records(self) -> Iterator[tuple[Opening, Receipt] | Record]:
        """Yield each chain's opening and receipt, then its records. They are verified only once iteration completes."""
        export = self._read_header()
        ledger = self._verify_statement(self._parse_next_line(), Ledger) if export.whole else None
        self._ledger = ledger or self._ledger
        number, previous = self._ledger.after, self._ledger.base
        while not isinstance(line := self._parse_next_line(), ExportEnd):
            if ledger and isinstance(line, Ledger) and line.after > number:
                self._ledger = self._verify_statement(line, Ledger)
                number, previous = line.after, line.base
                continue
            opening = self._verify_statement(line, Opening)
            self._check_ledger_order(opening, number, previous, is_complete=export.whole)
            self._session, number, previous = opening.session, opening.number, export_format.hash_line(self._raw_line)
            receipt = self._verify_statement(self._parse_next_line(), Receipt)
            if receipt.opening != previous:
                self._fail(VerificationErrorKind.MISPLACED, "the receipt is for another chain")
            yield opening, receipt
            yield from self._verify_records(opening, receipt)
            self._session = None
        if ledger and (number, previous) != (ledger.count, ledger.hash) and self._ledger.after <= ledger.count:
            self._fail(
                VerificationErrorKind.MISSING,
                f"the ledger has {ledger.count} openings, and the export stops at number {number}",
            )
        digest = self._digest
        if self._verify_statement(line, ExportEnd).digest != digest:
            self._fail(
                VerificationErrorKind.MISSING,
                "the chains are not those that review exported: one was dropped, added or swapped",
            )
        if self._read_line():
            self._fail(VerificationErrorKind.MISPLACED, "there is more after the end of the export")
        self.report.ledger = ledger.hash if ledger else None

    def _read_header(self) -> ExportHeader:
        export = self._parse_next_line()
        if not isinstance(export, ExportHeader):
            self._fail(VerificationErrorKind.MISSING, "the first line of the export is missing")
        self._verify_statement(export, ExportHeader)
        if export.version != RECORD_VERSION:
            self._fail(
                VerificationErrorKind.UNKNOWN_VERSION,
                f"the export has format version {export.version}; upgrade Outgate",
            )
        self.report = VerificationReport(whole=export.whole, selection=export.selection, exported=export.time / 1e6)
        return export

    def _check_ledger_order(self, opening: Opening, number: int, previous: str, *, is_complete: bool) -> None:
        if opening.number <= number:
            self._fail(VerificationErrorKind.REPEATED, f"opening {opening.number} comes again, or out of order")
        if opening.number > number + 1 and is_complete:
            self._fail(
                VerificationErrorKind.MISSING, f"the session with opening {number + 1} is missing, or has been moved"
            )
        if opening.number == number + 1 and opening.previous != previous:
            self._fail(
                VerificationErrorKind.MISPLACED,
                f"opening {opening.number} follows another opening than the one before it",
            )
        if opening.broken and is_complete:
            self._fail(
                VerificationErrorKind.FORGED,
                f"review found the ledger not signed by itself before opening {opening.number}",
            )

    def _verify_records(self, opening: Opening, receipt: Receipt) -> Iterator[Record]:
        seq, head, key = receipt.after, bytes.fromhex(receipt.base), bytes.fromhex(opening.key)
        signed_seq, note = seq, ""
        while signed_seq < receipt.seq:
            line = self._parse_next_line(seq + 1)
            if type(line) is Record:
                if line.seq != seq + 1 or seq == receipt.seq:
                    self._fail_order(line, seq, receipt)
                seq, note = seq + 1, line.note
                head = hash_frame(head, encode_frame(line.time, note.encode(), line.keys, line.sealed))
                if head.hex() != line.hash or export_format.encode_line(line) != self._raw_line:
                    self._fail(
                        VerificationErrorKind.ALTERED, f"record {seq} was changed, or comes from another chain", seq
                    )
                yield line
            elif isinstance(line, Checkpoint) and line.seq <= seq:
                self._check_checkpoint(line, key, signed_seq, Position(seq, head))
                signed_seq = seq
            elif signed_seq == seq and _is_pruning_proof(line, opening, receipt):
                self._verify_statement(line, Receipt if isinstance(line, Receipt) else Ledger)
                self.report.chains += 1
                self.report.pruned += 1
                self.report.records += seq - receipt.after
                return
            elif seq < receipt.seq:
                detail = f"record {seq + 1} is missing, or has been moved: review stored {receipt.seq}"
                self._fail(VerificationErrorKind.MISSING, detail, seq + 1)
            else:
                self._fail(
                    VerificationErrorKind.MISSING, f"the checkpoint that signs record {seq} is missing", signed_seq + 1
                )
        if (seq, head) != receipt.head:
            self._fail(
                VerificationErrorKind.FORGED, "the records are not those that review signed for", receipt.after + 1
            )
        self._add_chain_to_report(opening, receipt, note)

    def _fail_missing_opening(self, hash: str) -> NoReturn:
        kind, cause = VerificationErrorKind.UNDECIDABLE, f"the export has only {self.report.selection}; export all"
        if self._ledger.after:
            cause = f"retention has dropped the first {self._ledger.after} openings; give a later hash"
        elif self.report.whole:
            kind, cause = VerificationErrorKind.MISSING, "the ledger was rolled back, or has lost it"
        self._fail(kind, f"no opening has the hash {hash}: {cause}")

    def _fail_order(self, record: Record, seq: int, receipt: Receipt) -> NoReturn:
        if record.seq <= seq:
            self._fail(
                VerificationErrorKind.REPEATED, f"record {record.seq} comes again after record {seq}", record.seq
            )
        if seq == receipt.seq:
            self._fail(
                VerificationErrorKind.MISPLACED, f"record {record.seq} is past the {seq} that review stored", record.seq
            )
        self._fail(
            VerificationErrorKind.MISSING,
            f"record {seq + 1} is missing, or has been moved: next is {record.seq}",
            seq + 1,
        )

    def _check_checkpoint(self, checkpoint: Checkpoint, key: bytes, signed_seq: int, position: Position) -> None:
        if checkpoint.seq != position.seq or checkpoint.seq == signed_seq:
            self._fail(
                VerificationErrorKind.REPEATED,
                f"the checkpoint of record {checkpoint.seq} comes again, or out of order",
            )
        is_canonical = (
            checkpoint.hash == position.hash.hex() and export_format.encode_line(checkpoint) == self._raw_line
        )
        if not is_canonical or not is_valid_checkpoint(key, position, bytes.fromhex(checkpoint.signature)):
            detail = f"the sidecar did not sign records {signed_seq + 1} to {position.seq} as they are here"
            self._fail(VerificationErrorKind.FORGED, detail, signed_seq + 1)

    def _add_chain_to_report(self, opening: Opening, receipt: Receipt, last_note: str) -> None:
        report, note = self.report, parse_note(last_note)
        report.chains += 1
        report.records += receipt.seq - receipt.after
        report.pruned += receipt.pruned
        if receipt.pruned and receipt.seq == receipt.after:
            return
        if opening.lost:
            reason = f"review had lost {opening.lost} records when this chain began"
        elif not note or note.event != "closed":
            reason = f"no closing record after record {receipt.seq}"
        else:
            return
        report.unclosed += 1
        if len(report.notes) < MAX_REPORT_NOTES:
            report.notes.append(f"session {opening.session}: {reason}")

    def _verify_statement[L: Statement](self, line: Line, kind: type[L]) -> L:
        if not isinstance(line, kind):
            actual_tag, expected_tag = line.__struct_config__.tag, kind.__struct_config__.tag
            self._fail(
                VerificationErrorKind.MISPLACED,
                f'a "{actual_tag}" line is where the next "{expected_tag}" line belongs',
            )
        if line.by not in self._trusted_keys.keys:
            trusted_ids = ", ".join(self._trusted_keys.keys)
            self._fail(
                VerificationErrorKind.WRONG_KEY,
                f"it is signed by the key {line.by[:16]}, and the trusted keys are {trusted_ids}",
            )
        if not self._trusted_keys.has_signed(line, self._raw_line):
            self._fail(
                VerificationErrorKind.FORGED,
                f'review did not sign this "{kind.__struct_config__.tag}" line as it is here',
            )
        self._digest = export_format.extend_digest(self._digest, self._raw_line)
        return line

    def _parse_next_line(self, seq: int | None = None) -> Line:
        self._raw_line = self._read_line()
        try:
            line: Line = _decode(self._raw_line)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            self._fail_unreadable(seq, error)
        return line

    def _read_line(self) -> bytes:
        """Return the next non-empty line, or `b""` at the end of the input."""
        for text in self._source:
            self._line_number += 1
            if text := (text.removeprefix(codecs.BOM_UTF8) if self._line_number == 1 else text).rstrip(b"\r\n"):
                return text
        return b""

    def _fail_unreadable(self, seq: int | None, error: Exception) -> NoReturn:
        if self._digest == export_format.ZERO_HASH and not self._raw_line.startswith(b'{"type":"export"'):
            self._fail(
                VerificationErrorKind.NOT_AN_EXPORT,
                "this is not what `outgate audit export` prints, which is UTF-8 JSON Lines",
            )
        if not self._raw_line:
            self._fail(
                VerificationErrorKind.TRUNCATED,
                f"the file stops before {f'record {seq} and ' if seq else ''}the export's end",
                seq,
            )
        subject = f"the line where record {seq} belongs" if seq else "the line"
        if "truncated" in str(error) and len(self._raw_line) < MAX_LINE_BYTES:
            self._fail(VerificationErrorKind.TRUNCATED, f"{subject} is cut short", seq)
        self._fail(VerificationErrorKind.ALTERED, f"{subject} cannot be read ({str(error)[:200]})", seq)

    def _fail(self, kind: VerificationErrorKind, detail: str, seq: int | None = None) -> NoReturn:
        raise VerificationError(kind, max(1, self._line_number), self._session, seq, detail)


def _is_pruning_proof(line: Line, opening: Opening, receipt: Receipt) -> bool:
    """Return whether `line` states that retention deleted all records of `receipt` during the export."""
    if isinstance(line, Receipt):
        return line.opening == receipt.opening and line.pruned and line.after >= receipt.seq
    return isinstance(line, Ledger) and line.after >= opening.number
