"""Random access to the objects of packs on disk, in bounded memory: see gitformat-pack(5).

Dulwich's own pack reader holds each object in memory, and a pushed file can be larger than the sidecar. So entries are
inflated here in chunks, and only their offsets are kept. Dulwich applies deltas and parses trees.
"""

import hashlib
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from enum import IntEnum
from io import BytesIO
from typing import NamedTuple

from dulwich.pack import apply_delta, read_pack_header, take_msb_bytes

from outgate.git.report import InspectionError

MAX_OBJECTS = 200_000
"""Limit: Git objects in a push and in what is fetched to read it. Beyond it, the push is held."""
MAX_OBJECT_BYTES = 16 * 2**20
"""Limit: A pushed commit, tree or delta, and a delta's base and result. Beyond it, the push is held, except that of a
file's delta only the new bytes are scanned.
"""
MAX_INFLATED_BYTES = 2**31
"""Limit: Data that is decompressed to read one push. Beyond it, the push is held."""
_CACHE_BYTES = 16 * 2**20
_CHUNK_BYTES = 256 * 1024
_MAX_HEADER_BYTES = 64
_MAX_DELTA_DEPTH = 128

# Returns up to `size` bytes at `offset`, and none only at the end.
type ReadAt = Callable[[int, int], bytes]


class ObjectType(IntEnum):
    COMMIT = 1
    TREE = 2
    BLOB = 3
    TAG = 4
    OFFSET_DELTA = 6
    REF_DELTA = 7


class Entry(NamedTuple):
    """`start` is the offset of the compressed data. A delta's `base` is an entry, or an object's id."""

    read_at: ReadAt
    type: ObjectType
    size: int
    start: int
    base: Entry | bytes | None


class ObjectStore:
    """Object ids are hexadecimal. `check_deadline` is called often, and raises to stop the work."""

    def __init__(self, id_length: int, check_deadline: Callable[[], None]) -> None:
        self.entries: dict[bytes, Entry] = {}
        self.deltas: list[Entry] = []
        """The deltas whose ids are not known yet."""
        self.id_length = id_length
        self.check_deadline = check_deadline
        self._entry_count = self._inflated_bytes = self._cached_bytes = 0
        self._cache: OrderedDict[tuple[ReadAt, int], tuple[ObjectType, bytes]] = OrderedDict()
        self._end_offset = 0

    def index_pack(self, read_at: ReadAt, offset: int, scan: Callable[[Entry, bytes], None] | None = None) -> int:
        """Index the pack at `offset`, and return the offset of its end. `scan` gets each entry's data in chunks."""
        _, count = read_pack_header(lambda size: _read_exactly(read_at, offset, size))
        self._entry_count += count
        if self._entry_count > MAX_OBJECTS:
            raise InspectionError(f"it needs over {MAX_OBJECTS:,} objects")
        entries_by_offset: dict[int, Entry] = {}
        offset += 12
        for _ in range(count):
            entry = entries_by_offset[offset] = self._read_entry(read_at, offset, entries_by_offset)
            digest = self._start_digest(entry.type, entry.size)
            for chunk in self._inflate_entry(entry):
                digest.update(chunk)
                if scan:
                    scan(entry, chunk)
            offset = self._end_offset
            if entry.base is None:
                self.entries.setdefault(digest.hexdigest().encode(), entry)
            else:
                self.deltas.append(entry)
        return offset + len(_read_exactly(read_at, offset, self.id_length // 2))

    def resolve_deltas(self) -> None:
        """Compute the id of each delta whose base is present."""
        previous_count = -1
        while len(self.deltas) != previous_count:
            previous_count, pending, self.deltas = len(self.deltas), self.deltas, []
            for entry in pending:
                self.check_deadline()
                if content := self.read_entry(entry):
                    digest = self._start_digest(content[0], len(content[1]))
                    digest.update(content[1])
                    self.entries.setdefault(digest.hexdigest().encode(), entry)
                else:
                    self.deltas.append(entry)

    def get_type(self, entry: Entry) -> ObjectType | None:
        """Return the type of the object that `entry` encodes, or None if its base is missing."""
        for _ in range(_MAX_DELTA_DEPTH):
            if entry.base is None:
                return entry.type
            if (base := self._get_base(entry)) is None:
                break
            entry = base
        return None

    def read_object(self, object_id: bytes, expected_type: ObjectType) -> bytes:
        content = self.read_entry(self.entries[object_id]) if object_id in self.entries else None
        if content is None or content[0] is not expected_type:
            raise InspectionError(f"the {expected_type.name.lower()} {object_id[:12].decode()} is missing or too large")
        return content[1]

    def read_entry(self, entry: Entry, depth: int = 0) -> tuple[ObjectType, bytes] | None:
        """Return the object's type and content, or None if it is too large or its base is missing."""
        if (key := (entry.read_at, entry.start)) in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        if entry.size > MAX_OBJECT_BYTES or depth > _MAX_DELTA_DEPTH:
            return None
        if entry.base is None:
            content = entry.type, b"".join(self._inflate_entry(entry))
        else:
            base_entry = self._get_base(entry)
            if base_entry is None or (base := self.read_entry(base_entry, depth + 1)) is None:
                return None
            delta = b"".join(self._inflate_entry(entry))
            if (size := _read_result_size(delta)) > MAX_OBJECT_BYTES:
                return None
            self._charge_bytes(size)
            content = base[0], b"".join(apply_delta(base[1], delta))
        self._cache[key] = content
        self._cached_bytes += len(content[1]) + 256
        while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1][1]) + 256
        return content

    def _get_base(self, entry: Entry) -> Entry | None:
        return self.entries.get(entry.base) if isinstance(entry.base, bytes) else entry.base

    def _start_digest(self, object_type: ObjectType, size: int) -> hashlib._Hash:
        header = b"%b %d\0" % (object_type.name.lower().encode(), size)
        return hashlib.new("sha1" if self.id_length == 40 else "sha256", header)

    def _read_entry(self, read_at: ReadAt, offset: int, entries_by_offset: dict[int, Entry]) -> Entry:
        # The shortest entry and the pack's checksum are longer than the first read, and the second is a base's id.
        header = BytesIO(_read_exactly(read_at, offset, 20))
        first, *rest = take_msb_bytes(header.read)[0]
        object_type = ObjectType(first >> 4 & 7)
        size = first & 15 | _decode_size(rest) << 4
        base: Entry | bytes | None = None
        if object_type is ObjectType.OFFSET_DELTA:
            distance = -1
            for byte in take_msb_bytes(header.read)[0]:
                distance = distance + 1 << 7 | byte & 127
            base = entries_by_offset[offset - distance]
        start = offset + header.tell()
        if object_type is ObjectType.REF_DELTA:
            base = _read_exactly(read_at, start, self.id_length // 2).hex().encode()
            start += self.id_length // 2
        return Entry(read_at, object_type, size, start, base)

    def _inflate_entry(self, entry: Entry) -> Iterator[bytes]:
        inflater, offset, remaining_bytes = zlib.decompressobj(), entry.start, entry.size
        self._charge_bytes(entry.size)
        while not inflater.eof:
            self.check_deadline()
            data = inflater.unconsumed_tail
            if not data:
                data = entry.read_at(offset, min(_CHUNK_BYTES, remaining_bytes + 1024))
                offset += len(data)
            chunk = inflater.decompress(data, _CHUNK_BYTES)
            remaining_bytes -= len(chunk)
            if remaining_bytes < 0 or not (data or chunk) or (inflater.eof and remaining_bytes):
                raise InspectionError("an object is truncated, or does not have its declared size")
            yield chunk
        self._end_offset = offset - len(inflater.unused_data)

    def _charge_bytes(self, size: int) -> None:
        self._inflated_bytes += size
        if self._inflated_bytes > MAX_INFLATED_BYTES:
            raise InspectionError(f"it expands to over {MAX_INFLATED_BYTES >> 30} GiB")


def _read_exactly(read_at: ReadAt, offset: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := read_at(offset + len(data), size - len(data))):
            raise InspectionError("its pack is truncated")
        data += chunk
    return data


def _decode_size(groups: list[int]) -> int:
    return sum((byte & 127) << 7 * index for index, byte in enumerate(groups))


def _read_result_size(delta: bytes) -> int:
    """A delta starts with the size of its base, and then that of its result."""
    header = BytesIO(delta[:_MAX_HEADER_BYTES])
    take_msb_bytes(header.read)
    return _decode_size(take_msb_bytes(header.read)[0])
