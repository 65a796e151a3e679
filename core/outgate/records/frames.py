"""The binary encoding of a record, and the hash chain. The spool, the link and the database concatenate frames."""

import struct
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Annotated, NamedTuple

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Meta

# Unix time in microseconds, and the lengths of the note, the keys and the sealed event, which follow.
HEADER = struct.Struct(">QHHI")
MAX_EVENT_BYTES = 2 * 2**20
"""Limit: One recorded event. Beyond it, the action is refused."""
MAX_TIME_MICROSECONDS = 2**53 - 1
MAX_NOTE_BYTES = 1024
TAG_BYTES = 16
# The first record of each block carries a new secret, so that a block can be decrypted independently.
RECORDS_PER_BLOCK = 1024

Seq = Annotated[int, Meta(ge=0, lt=2**53)]
Bytes32 = Annotated[bytes, Meta(min_length=32, max_length=32)]


class Position(NamedTuple):
    """A chain's hash after `seq` records."""

    seq: Seq
    hash: Bytes32


START = Position(0, bytes(32))


class RecordFrame(NamedTuple):
    time: int
    note: bytes
    keys: bytes
    sealed: bytes


class Note(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The only plaintext in a record: the start or stop of a sidecar, or the result of an approval."""

    event: str
    approval: Annotated[str, Meta(pattern=r"^[0-9a-f]{20}$")] | None = None
    intent: Seq | None = None
    status: int | str | None = None
    fault: str | None = None


def parse_note(note: bytes | str) -> Note | None:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(note, type=Note)
    return None


def encode_frame(time: int, note: bytes, keys: bytes, sealed: bytes) -> bytes:
    return HEADER.pack(time, len(note), len(keys), len(sealed)) + note + keys + sealed


def decode_frame(frame: bytes) -> RecordFrame:
    time, note, keys, _ = HEADER.unpack_from(frame)
    note += HEADER.size
    return RecordFrame(time, frame[HEADER.size : note], frame[note : note + keys], frame[note + keys :])


def has_note(frame: bytes) -> bool:
    return frame[8:10] != b"\0\0"


def split_frames(data: bytes) -> list[bytes]:
    """Split `data` into frames, stopping at the first one that is truncated or invalid."""
    frames, start, unpack = [], 0, HEADER.unpack_from
    while start + HEADER.size <= len(data):
        time, note, keys, sealed = unpack(data, start)
        end = start + HEADER.size + note + keys + sealed
        if end > len(data) or time > MAX_TIME_MICROSECONDS or not TAG_BYTES <= sealed <= MAX_EVENT_BYTES + TAG_BYTES:
            break
        frames.append(data[start:end])
        start = end
    return frames


def hash_frame(previous_hash: bytes, frame: bytes) -> bytes:
    """Return the chain's hash after appending `frame`."""
    return sha256(previous_hash + frame).digest()


def advance_chain(position: Position, frames: Iterable[bytes]) -> Position:
    seq, head = position
    for frame in frames:
        seq, head = seq + 1, hash_frame(head, frame)
    return Position(seq, head)


def sign_checkpoint(key: Ed25519PrivateKey, position: Position) -> bytes:
    return key.sign(_encode_checkpoint(position))


def is_valid_checkpoint(key: bytes, position: Position, signature: bytes) -> bool:
    with suppress(InvalidSignature):
        Ed25519PublicKey.from_public_bytes(key).verify(signature, _encode_checkpoint(position))
        return True
    return False


def _encode_checkpoint(position: Position) -> bytes:
    return b"outgate/1 checkpoint\n" + position.seq.to_bytes(8) + position.hash
