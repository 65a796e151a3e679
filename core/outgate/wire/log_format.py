"""Sealed records as lines of a container's log, for a sidecar that stops before review has stored them.

A line is `outgate-records/1 SESSION BATCH INDEX/COUNT DATA CRC`. A batch is one signed `Records` message, in
MessagePack, split over COUNT lines so that no container runtime or log collector splits or truncates a line. BATCH is
the start of its SHA-256. A line has no character that JSON escapes and is found anywhere in a line of input, so any
prefix or wrapper is ignored. The checksums only detect damage: review verifies the signature.
"""

import hashlib
import re
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from outgate.wire.review import Records

_CHUNK_BYTES = 2700
_LINE = re.compile(
    rb"(outgate-records/1 ([\w.-]{1,253}) ([0-9a-f]{16}) (\d{1,6})/(\d{1,6}) ([\w=-]{1,4096})) ([0-9a-f]{8})"
)


class LoggedBatch(msgspec.Struct, frozen=True):
    session: str
    records: Records


def format_batch(session: str, records: Records) -> Iterator[bytes]:
    payload = msgspec.msgpack.encode(records)
    prefix, offsets = f"outgate-records/1 {session} {_hash_payload(payload)}", range(0, len(payload), _CHUNK_BYTES)
    for index, offset in enumerate(offsets, 1):
        line = f"{prefix} {index}/{len(offsets)} ".encode() + urlsafe_b64encode(payload[offset : offset + _CHUNK_BYTES])
        yield b"%s %08x\n" % (line, zlib.crc32(line))


def parse_batches(lines: Iterable[bytes]) -> tuple[list[LoggedBatch], list[str]]:
    """Return the complete batches in chain order, and an error for each other one. Lines may repeat, in any order."""
    chunks: defaultdict[tuple[str, str, int], dict[int, bytes]] = defaultdict(dict)
    for line in lines:
        if match := _LINE.search(line):
            text, session, digest, index, count, data, checksum = match.groups()
            batch_chunks = chunks[session.decode(), digest.decode(), int(count)]
            if zlib.crc32(text) == int(checksum, 16):
                batch_chunks.setdefault(int(index), data)
    batches, errors = [], []
    for (session_id, batch_id, line_count), batch_chunks in chunks.items():
        try:
            batches.append(LoggedBatch(session_id, _decode_batch(batch_id, line_count, batch_chunks)))
        except ValueError as error:
            errors.append(f"session {session_id}, batch {batch_id}: {error}")
    return sorted(batches, key=lambda batch: (batch.session, batch.records.start.seq)), errors


def _decode_batch(batch_id: str, line_count: int, chunks: dict[int, bytes]) -> Records:
    if len(chunks) < line_count:
        raise ValueError(f"{line_count - len(chunks)} of its {line_count} lines are missing or damaged")
    payload = b"".join(urlsafe_b64decode(chunks[index]) for index in sorted(chunks))
    if _hash_payload(payload) != batch_id:
        raise ValueError("its lines do not match its hash")
    return msgspec.msgpack.decode(payload, type=Records)


def _hash_payload(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()[:16]
