"""A session's in-memory index of responses: vouched values, sensitive identifiers and recent text.

Each structure is bounded, and overflow only makes decisions stricter. An evicted vouched value causes an action to be
held. A sensitive response that is not fully indexed sets `is_incomplete`, after which signals treat every identifier as
sensitive.

Recent text is in a ring buffer. A *position* counts all bytes ever written, and an *offset* is a position modulo
`HISTORY_BYTES`. A *segment* is a contiguous range from one response.
"""

import math
import mmap
import re
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from functools import cached_property

import msgspec
from stringzilla import find

from outgate.containment.decoding import expand_escapes, find_character_runs
from outgate.containment.handles import HandleTable
from outgate.containment.vouched_values import Role, VouchEntry, VouchTable, hash_value

MAX_VALUE_BYTES = 256
HISTORY_BYTES = 8 * 2**20
"""Limit: Response text retained to find the source of a value. Beyond it, the oldest is overwritten, and the card says
that the value is in no remembered response.
"""
MAX_RESPONSE_BYTES = 256 * 1024
"""Limit: Part of one sensitive response that signals index, and of one binary response that is retained. Beyond it, if
the response is sensitive, any address or token with a digit counts as sensitive.
"""
# Text has a higher limit than binary data, because an injected instruction can be far into a log.
MAX_TEXT_RESPONSE_BYTES = HISTORY_BYTES // 2
"""Limit: Part of one text response that is retained. Beyond it, the rest is not searched for the source of a value."""
MAX_SEGMENTS = 8192
"""Limit: Contiguous ranges of response text that are retained. Beyond it, the oldest is discarded."""
CONTEXT_BYTES = 2048
_FILTER_BITS = 2**24

# An identifier is an email address or a token with a digit, such as an account number or a key.
_IDENTIFIER = re.compile(rb"[\w.+-]++(?:@[\w-]++(?:\.[\w-]++)++)?")
_DIGIT_OR_AT = re.compile(rb"[0-9@]")
_MIN_IDENTIFIER_BYTES = 8


def find_identifiers(text: bytes) -> Iterator[bytes]:
    candidates = [run for run in find_character_runs(text, "_.+-@", _MIN_IDENTIFIER_BYTES) if not run.isalpha()]
    for run in _IDENTIFIER.findall(b" ".join(candidates)):
        if len(run := run.strip(b".-+")) >= _MIN_IDENTIFIER_BYTES and _DIGIT_OR_AT.search(run):
            yield run


class ResponseSource(msgspec.Struct, gc=False):
    """One response. `received_bytes` counts the bytes passed to `ResponseHistory.add_chunk`.

    `has_unreviewed_writes` is set if it came from a store that an agent may have written to. `carry` is the end of the
    previous chunk, for identifiers that span chunks.
    """

    target: str
    time: float
    labels: frozenset[str]
    store: str | None = None
    has_unreviewed_writes: bool = False
    received_bytes: int = 0
    carry: bytes = b""


class Occurrence(msgspec.Struct):
    """The location of a value in a response, with the surrounding text."""

    source: ResponseSource
    before: bytes
    after: bytes


class ResponseHistory:
    def __init__(self) -> None:
        self.is_incomplete = False
        self.has_sensitive = False
        self.sensitive_since = math.inf
        """The Unix time of the first sensitive response that this process saw."""
        self.flagged_uploads: deque[bytes] = deque(maxlen=256)
        """Digests of the targets of uploads that a signal stopped."""
        self.handles = HandleTable()
        self.vouched = VouchTable()
        self._segments: deque[tuple[int, ResponseSource]] = deque(maxlen=MAX_SEGMENTS)
        self._written_bytes = 0
        self._search_offsets: OrderedDict[bytes, int] = OrderedDict()

    @cached_property
    def _ring(self) -> mmap.mmap:
        return mmap.mmap(-1, HISTORY_BYTES)

    @cached_property
    def _bloom_filter(self) -> mmap.mmap:
        """The set of sensitive identifiers. It has false positives as it fills, and no false negatives."""
        return mmap.mmap(-1, _FILTER_BITS // 8)

    def add_vouched_values(
        self, scope: str, values: Iterable[str], source: str, kind: str = "", owner: bytes = b""
    ) -> None:
        for value in values:
            self.vouched.record_entry(VouchEntry(Role.VOUCHED, hash_value(scope, value), kind, owner, source, scope))

    def add_chunk(self, source: ResponseSource, data: bytes) -> None:
        """Add a chunk of a response, as delivered to the agent."""
        capacity = MAX_RESPONSE_BYTES - source.received_bytes
        source.received_bytes += len(data)
        if "sensitive" in source.labels:
            self._index_sensitive_values(source, data, capacity)
        if len(data) > capacity and b"\0" not in data[:2048]:
            capacity += MAX_TEXT_RESPONSE_BYTES - MAX_RESPONSE_BYTES
        if capacity <= 0 or not data:
            return
        data = data[:capacity]
        offset = self._written_bytes % HISTORY_BYTES
        if offset + len(data) > HISTORY_BYTES:
            self._ring[offset:] = bytes(HISTORY_BYTES - offset)
            self._written_bytes += HISTORY_BYTES - offset
            offset = 0
        self._ring[offset : offset + len(data)] = data
        if not self._segments or self._segments[-1][1] is not source:
            self._segments.append((self._written_bytes, source))
        self._written_bytes += len(data)

    def _index_sensitive_values(self, source: ResponseSource, data: bytes, capacity: int) -> None:
        self.has_sensitive = True
        self.sensitive_since = min(self.sensitive_since, source.time)
        self.is_incomplete |= len(data) > capacity
        if capacity > 0:
            text = source.carry + data[:capacity]
            source.carry = text[-MAX_VALUE_BYTES:]
            bits = self._bloom_filter
            for value in find_identifiers(expand_escapes(text)):
                for bit in _get_bit_indexes(value):
                    bits[bit >> 3] |= 1 << (bit & 7)

    def is_sensitive(self, value: bytes) -> bool:
        return self.has_sensitive and all(
            self._bloom_filter[bit >> 3] >> (bit & 7) & 1 for bit in _get_bit_indexes(value)
        )

    @property
    def has_evicted(self) -> bool:
        return self._written_bytes > HISTORY_BYTES or len(self._segments) == MAX_SEGMENTS

    def find_first_occurrence(self, value: bytes) -> Occurrence | None:
        """Find `value` in the earliest retained response. A repeated search resumes from its cached position."""
        if not self._segments:
            return None
        oldest = max(self._segments[0][0], self._written_bytes - HISTORY_BYTES)
        match_position = self._find_position(value, max(oldest, self._search_offsets.pop(value, 0)))
        self._search_offsets[value] = self._written_bytes - len(value) if match_position is None else match_position
        if len(self._search_offsets) > 1024:
            self._search_offsets.popitem(last=False)
        if match_position is None:
            return None
        end = self._written_bytes
        for start, source in reversed(self._segments):
            if start <= match_position:
                after = match_position + len(value)
                before = self._read_range(max(start, oldest, match_position - CONTEXT_BYTES), match_position)
                return Occurrence(source, before, self._read_range(after, min(end, after + CONTEXT_BYTES)))
            end = start
        return None

    def _split_range(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Split positions `start` to `end` where the ring wraps. Yield `(position, start offset, end offset)`."""
        while start < end:
            offset = start % HISTORY_BYTES
            size = min(end - start, HISTORY_BYTES - offset)
            yield start, offset, offset + size
            start += size

    def _find_position(self, value: bytes, start: int) -> int | None:
        for position, low, high in self._split_range(start, self._written_bytes):
            if (offset := find(memoryview(self._ring)[low:high], value)) >= 0:
                return position + int(offset)
        return None

    def _read_range(self, start: int, end: int) -> bytes:
        return b"".join(self._ring[low:high] for _, low, high in self._split_range(start, end)).rstrip(b"\0")


def _get_bit_indexes(value: bytes) -> tuple[int, int, int]:
    """Return the Bloom filter's bits for `value`. `hash` is randomized per process, so they are unpredictable."""
    value_hash = hash(value.lower())
    first, step = value_hash % _FILTER_BITS, (value_hash >> 24) % _FILTER_BITS | 1
    return first, (first + step) % _FILTER_BITS, (first + 2 * step) % _FILTER_BITS
