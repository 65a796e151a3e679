"""The JSON Lines format of an export, and review's signatures on its statements."""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Annotated

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Meta
from msgspec.structs import replace

from outgate.records.frames import (
    MAX_EVENT_BYTES,
    MAX_NOTE_BYTES,
    MAX_TIME_MICROSECONDS,
    START,
    TAG_BYTES,
    Position,
    Seq,
    decode_frame,
    hash_frame,
)
from outgate.records.keys import compute_key_id

Hex32 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Time = Annotated[int, Meta(ge=0, le=MAX_TIME_MICROSECONDS)]
ZERO_HASH = START.hash.hex()

_CONTEXT = b"outgate/1 statement\n"
_SIGNATURE = b',"signature":"'


class _Line(msgspec.Struct, frozen=True, rename="camel", gc=False):
    pass


class Record(_Line, tag="record", frozen=True, kw_only=True, omit_defaults=True):
    seq: Seq
    time: Time
    note: Annotated[str, Meta(max_length=MAX_NOTE_BYTES)] = ""
    keys: Annotated[bytes, Meta(max_length=2**16 - 1)] = b""
    sealed: Annotated[bytes, Meta(max_length=MAX_EVENT_BYTES + TAG_BYTES)]
    hash: str


class Checkpoint(_Line, tag="checkpoint", frozen=True):
    seq: Seq
    hash: Hex32
    signature: Annotated[str, Meta(pattern=r"^[0-9a-f]{128}\Z")]


class Statement(_Line, frozen=True, kw_only=True):
    """A line that review signs. `by` is the id of the signing key."""

    time: Time
    by: str = ""


class ExportHeader(Statement, tag="export", frozen=True, kw_only=True):
    """The first line. A `whole` export has every opening of the ledger; any other has those of `selection`."""

    version: int
    whole: bool
    selection: str


class Ledger(Statement, tag="ledger", frozen=True, kw_only=True):
    """The ledger's extent: `count` openings in total, of which retention has deleted the first `after`."""

    after: Seq = 0
    base: Hex32 = ZERO_HASH
    count: Seq = 0
    hash: Hex32 = ZERO_HASH


class Opening(Statement, tag="opening", frozen=True, kw_only=True):
    """The start of a chain, whose checkpoints `key` verifies. A session has a second one only after data loss.

    `lost` counts acknowledged records that review no longer had. `broken` is set if the ledger's signature was invalid
    when review appended this opening.
    """

    number: Seq
    previous: Hex32
    session: str
    namespace: str
    pod: str
    service_account: str
    owner: str
    policy: str
    principal: str
    key: Hex32
    lost: Seq
    broken: bool


class Receipt(Statement, tag="receipt", frozen=True, kw_only=True):
    """Review stored this chain up to `seq`, and retains the records after `after`."""

    opening: Hex32
    after: Seq
    base: Hex32
    seq: Seq
    hash: Hex32
    pruned: bool = False
    images: tuple[str, ...] = ()

    @property
    def head(self) -> Position:
        return Position(self.seq, bytes.fromhex(self.hash))


class ExportEnd(Statement, tag="end", frozen=True, kw_only=True):
    """`digest` covers every line before it but records and checkpoints, which their receipts cover."""

    digest: Hex32


Line = Record | Checkpoint | ExportHeader | Ledger | Opening | Receipt | ExportEnd

encode_line = msgspec.json.Encoder().encode


def hash_line(line: bytes) -> str:
    return sha256(line).hexdigest()


def extend_digest(digest: str, line: bytes) -> str:
    return sha256(bytes.fromhex(digest) + line).hexdigest()


def encode_record_lines(start: Position, frames: Iterable[bytes]) -> tuple[list[bytes], Position]:
    """Return the export lines of consecutive `frames`, and the chain's position after them."""
    lines, (seq, head) = [], start
    for frame in frames:
        seq, head = seq + 1, hash_frame(head, frame)
        time, note, keys, sealed = decode_frame(frame)
        text = note.decode(errors="replace")
        lines.append(encode_line(Record(seq=seq, time=time, note=text, keys=keys, sealed=sealed, hash=head.hex())))
    return lines, Position(seq, head)


def sign_statement(key: Ed25519PrivateKey, statement: Statement) -> bytes:
    signed_prefix = encode_line(replace(statement, by=compute_key_id(key.public_key()).hex()))[:-1]
    return signed_prefix + _format_signature_suffix(key.sign(_CONTEXT + signed_prefix))


class TrustedKeys:
    """The current and previous public keys of one review service."""

    def __init__(self, keys: Iterable[Ed25519PublicKey]) -> None:
        self.keys = {compute_key_id(key).hex(): key for key in keys}

    def has_signed(self, statement: Statement, line: bytes) -> bool:
        signed_prefix, _, suffix = line.rpartition(_SIGNATURE)
        with suppress(InvalidSignature, KeyError, ValueError):
            signature = bytes.fromhex(suffix[:-2].decode())
            self.keys[statement.by].verify(signature, _CONTEXT + signed_prefix)
            return line == signed_prefix + _format_signature_suffix(signature)
        return False

    def parse_verified[S: Statement](self, line: bytes, statement_type: type[S]) -> S | None:
        """Return the statement in `line`, or None unless a trusted key signed it."""
        statement = parse_unverified(line, statement_type)
        return statement if statement and self.has_signed(statement, line) else None


def parse_unverified[S: Statement](line: bytes, statement_type: type[S]) -> S | None:
    """Return the statement in `line` without checking its signature, or None if it is malformed."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(line, type=statement_type)
    return None


def _format_signature_suffix(signature: bytes) -> bytes:
    return _SIGNATURE + signature.hex().encode() + b'"}'
