"""The session's records, sealed and spooled until review has stored them.

Records are written to memory-mapped files, so that each survives a crash of the sidecar with no system call. A segment
file is named after the chain position at its start. Its 4-byte header is the end offset of its last complete record.
"""

import errno
import logging
import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import time_ns

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from outgate.events import Event
from outgate.records.encryption import MAX_OVERHEAD_BYTES, Sealer
from outgate.records.frames import MAX_EVENT_BYTES, START, Position, advance_chain, sign_checkpoint, split_frames
from outgate.wire.review import Records
from outgate_sidecar.atomic_write import write_atomically

log = logging.getLogger(__name__)

SEGMENT_BYTES = 2**20
MAX_SPOOL_BYTES = 256 * SEGMENT_BYTES
"""Limit: Spool of records that review has not stored. Beyond it, every action is refused with `cannot-record`."""
MAX_SEGMENTS = MAX_SPOOL_BYTES // SEGMENT_BYTES
MAX_UNSEALED_EVENTS = 1024
"""Limit: Events before review first responds. Beyond it, refusals are counted in summaries."""

_HEADER_BYTES = 4
_MADV_POPULATE_WRITE = 23
_encode = msgspec.json.Encoder().encode


class _Segment(msgspec.Struct):
    start: Position
    path: Path
    end: int


class Journal:
    """Buffers events in memory until review sends the readers' public keys. With no lease yet, none is an intent.

    The checkpoint signing key is saved for the session's lifetime. No key that decrypts a record is ever on disk.
    """

    def __init__(self, directory: Path, max_segments: int = MAX_SEGMENTS) -> None:
        directory.mkdir(exist_ok=True)
        self.directory = directory
        if not (directory / "key").exists():
            write_atomically(directory / "key", os.urandom(32))
        self._key = Ed25519PrivateKey.from_private_bytes((directory / "key").read_bytes())
        self.public_key = self._key.public_key().public_bytes_raw()
        self._directory = directory
        self._max_segments = max_segments
        self._segments: list[_Segment] = []
        self._recovered = self._recover_segments()
        self._unsealed: list[tuple[Event, bytes, int]] = []
        self._sealer: Sealer | None = None
        self._map: mmap.mmap | None = None
        self._committed = memoryview(bytearray(_HEADER_BYTES)).cast("I")
        self._segment_bytes = self.written_bytes = 0
        self._cursor = (START, _HEADER_BYTES)
        self.seq = self._recovered.seq
        self.is_full = len(self._segments) >= max_segments

    def append(self, event: Event) -> int:
        """Return the record's `seq`. Raise `OSError` if the disk is full or `event` is too large."""
        encoded = _encode(event)
        if len(encoded) > MAX_EVENT_BYTES:
            raise OSError(errno.EFBIG, f"a record is over {MAX_EVENT_BYTES} bytes")
        if self._sealer is None:
            self._unsealed.append((event, encoded, time_ns() // 1000))
            self.is_full |= len(self._unsealed) >= MAX_UNSEALED_EVENTS
        else:
            self._write_record(self._sealer, event, encoded, time_ns() // 1000)
        self.seq += 1
        return self.seq

    @property
    def oldest_position(self) -> Position:
        """The chain position after which every record is still in the spool."""
        return self._segments[0].start if self._segments else self._head

    def resume(self, stored: Position, readers: Sequence[bytes]) -> None:
        """Continue the chain from review's position `stored`. Raise `OSError` if that position is not in this chain."""
        if self._sealer is None and stored.seq >= self._head.seq and stored != self._head:
            # The disk was lost, or the node stopped before it had written the spool.
            while self._segments:
                self._segments.pop().path.unlink()
            self._recovered = stored
        if not self.oldest_position.seq <= stored.seq <= self._head.seq or self._seek(stored.seq)[0] != stored:
            raise OSError(
                f"chain mismatch at seq={stored.seq}: review's hash {stored.hash.hex()} is not in the journal"
            )
        self.start_sealing(readers)
        self.release_records(stored.seq)

    def start_sealing(self, readers: Sequence[bytes]) -> None:
        """Seal the events that wait in memory, and all later ones. Only the first call has an effect."""
        if self._sealer is None:
            sealer, unsealed = Sealer(self._recovered, readers), self._unsealed
            self._start_segment(sealer, sum(len(encoded) + MAX_OVERHEAD_BYTES for _, encoded, _ in unsealed))
            for event, encoded, timestamp_us in unsealed:
                self._write_record(sealer, event, encoded, timestamp_us)
            self._sealer, self._unsealed, self.seq = sealer, [], sealer.seq

    def set_readers(self, readers: Sequence[bytes]) -> None:
        if self._sealer:
            self._sealer.set_readers(readers)

    def read_records(self, after_seq: int) -> Records:
        """Return the records from `after_seq + 1` to the end of their segment, with a signed checkpoint."""
        start, offset = self._seek(after_seq)
        index = self._find_segment_index(after_seq)
        frames = self._read_segment(self._segments[index], offset)
        end = self._segments[index + 1].start if index + 1 < len(self._segments) else self._head
        self._cursor = (end, offset + len(frames))
        return Records(start, frames, end, sign_checkpoint(self._key, end))

    def release_records(self, stored_seq: int) -> None:
        """Delete each segment whose records are all at or before `stored_seq`, except the current one."""
        while len(self._segments) > 1 and self._segments[1].start.seq <= stored_seq:
            self._segments.pop(0).path.unlink()
        self.is_full = len(self._segments) >= self._max_segments

    def _write_record(self, sealer: Sealer, event: Event, encoded: bytes, timestamp_us: int) -> None:
        end = self._committed[0]
        if end + len(encoded) + MAX_OVERHEAD_BYTES > self._segment_bytes:
            self._start_segment(sealer, len(encoded) + MAX_OVERHEAD_BYTES)
            end = _HEADER_BYTES
        assert self._map is not None
        self._committed[0] = end + self._map.write(sealer.seal_event(event, encoded, timestamp_us))

    def _start_segment(self, sealer: Sealer, required_bytes: int) -> None:
        start, size = Position(sealer.seq, sealer.hash), max(SEGMENT_BYTES, _HEADER_BYTES + required_bytes)
        path = self._directory / f"{start.seq}.{start.hash.hex()}"
        with path.open("w+b") as file:
            # Allocate every block: on a full disk, a write to a hole in a mapped file raises SIGBUS.
            file.write(bytes(size))
            file.flush()
            mapped = mmap.mmap(file.fileno(), size)
        with suppress(OSError):  # Where supported, this avoids one page fault for each page.
            mapped.madvise(_MADV_POPULATE_WRITE)
        if self._map is not None:
            self._segments[-1].end = self._committed[0]
            self.written_bytes += self._committed[0]
        if self._segments and self._segments[-1].path == path:
            self._segments.pop()
        self._segments.append(_Segment(start, path, _HEADER_BYTES))
        self._map, self._segment_bytes, self._committed = mapped, size, memoryview(mapped)[:_HEADER_BYTES].cast("I")
        self._committed[0] = mapped.write(bytes(_HEADER_BYTES))
        self.is_full = len(self._segments) >= self._max_segments
        # Start a new key, so that this segment can be decrypted even if review loses earlier records.
        sealer.discard_secret()

    @property
    def _head(self) -> Position:
        return Position(self._sealer.seq, self._sealer.hash) if self._sealer else self._recovered

    def _find_segment_index(self, seq: int) -> int:
        return sum(segment.start.seq <= seq for segment in self._segments) - 1

    def _seek(self, seq: int) -> tuple[Position, int]:
        """Return the chain position after record `seq`, and the next record's offset in its segment."""
        if not self._segments:
            return self._head, _HEADER_BYTES
        segment = self._segments[self._find_segment_index(seq)]
        if seq == segment.start.seq:
            return segment.start, _HEADER_BYTES
        if seq == self._cursor[0].seq:
            return self._cursor
        preceding_frames = split_frames(self._read_segment(segment, _HEADER_BYTES))[: seq - segment.start.seq]
        return advance_chain(segment.start, preceding_frames), _HEADER_BYTES + sum(map(len, preceding_frames))

    def _read_segment(self, segment: _Segment, offset: int) -> bytes:
        if self._map is not None and segment is self._segments[-1]:
            return self._map[offset : self._committed[0]]
        return segment.path.read_bytes()[offset : segment.end]

    def _recover_segments(self) -> Position:
        head = START
        for path in sorted(self._directory.glob("[0-9]*.*"), key=lambda path: int(path.stem)):
            start = Position(int(path.stem), bytes.fromhex(path.suffix[1:]))
            if self._segments and start != head:
                log.error("the spool is damaged after record %s, so segment %s is dropped", head.seq, path.stem)
                path.unlink()
                continue
            data = path.read_bytes()
            frames = split_frames(data[_HEADER_BYTES : int.from_bytes(data[:_HEADER_BYTES], sys.byteorder)])
            self._segments.append(_Segment(start, path, _HEADER_BYTES + sum(map(len, frames))))
            head = advance_chain(start, frames)
        return head
