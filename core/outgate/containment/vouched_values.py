"""The table of values that a session may trust, and of the facts that limit that trust.

Entries hold digests, so the table's size does not depend on the values, and it can be shared without disclosing them.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from enum import StrEnum
from hashlib import blake2b

import msgspec

from outgate.containment.value_kinds import get_evident_kind, is_in_task_as
from outgate.state import State

MAX_VOUCHED_VALUES = 20_000
"""Limit: Vouched values in a session. Beyond it, the oldest is no longer vouched for."""
MAX_WRITTEN_VALUES = 100_000
"""Limit: Distinct words and values that a session's writes are remembered by. Beyond it, a host that is written to
vouches for nothing more.
"""
MAX_SHARED_WRITTEN_VALUES = 15_000
"""Limit: The same for an isolated task or a Job. Beyond it, a host that is written to vouches for nothing more."""
MAX_TOTAL_WRITTEN_VALUES = 500_000
"""Limit: The same for all tasks in a pod. Beyond it, a host that is written to vouches for nothing more."""
# Two owners already make every recipient wrong, and one value has few kinds.
_MAX_OWNERS = 2
_MAX_ENTRIES_PER_VALUE = 8
# The owner of a record that names none. No recipient belongs to it.
UNKNOWN_OWNER = b"unknown"


class Role(StrEnum):
    VOUCHED = "vouched"
    OWNER = "owner"
    WRITTEN = "written"


class VouchEntry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A vouched value, the owner of a sensitive record that was read, or a value that the session wrote.

    `digest` and `owner` come from `hash_value`. `source` is the target of the response that vouched.
    """

    role: Role
    digest: bytes
    kind: str = ""
    owner: bytes = b""
    source: str = ""
    scope: str = ""


def hash_value(scope: str, value: str) -> bytes:
    return blake2b(f"{scope}\0{value}".encode(errors="surrogatepass"), digest_size=16).digest()


class VouchTable:
    """`listeners` receive each new entry that this session derives itself.

    A scope in `closed_scopes` wrote more than other pods could be told, so it gains no further vouched values.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[VouchEntry], None]] = []
        self.written: set[bytes] = set()
        self.closed_scopes: set[str] = set()
        self._written_by_scope: dict[str, list[bytes]] = {}
        self._vouched: OrderedDict[bytes, tuple[VouchEntry, ...]] = OrderedDict()
        self._owners: dict[str, tuple[bytes, ...]] = {}

    def record_entry(self, entry: VouchEntry) -> None:
        if entry.role is Role.VOUCHED and entry.scope in self.closed_scopes:
            return
        for listener in self.listeners if self.add_entry(entry) else ():
            listener(entry)

    def add_entry(self, entry: VouchEntry) -> bool:
        """Add `entry` without notifying `listeners`, and return whether it is new."""
        if entry.role is Role.WRITTEN:
            is_new = entry.digest not in self.written
            self.written.add(entry.digest)
            if is_new:
                self._written_by_scope.setdefault(entry.scope, []).append(entry.digest)
        elif entry.role is Role.OWNER:
            owners = self.get_owners(entry.scope)
            if is_new := entry.digest not in owners and len(owners) < _MAX_OWNERS:
                self._owners[entry.scope] = (*owners, entry.digest)
        else:
            previous = self._vouched.pop(entry.digest, ())
            others = [other for other in previous if (other.kind, other.owner) != (entry.kind, entry.owner)]
            is_new = len(others) == len(previous)
            self._vouched[entry.digest] = (entry, *others[: _MAX_ENTRIES_PER_VALUE - 1])
            if len(self._vouched) > MAX_VOUCHED_VALUES:
                self._vouched.popitem(last=False)
        return is_new

    def get_written_capacity(self, scope: str, *, is_shared: bool) -> int:
        """Return how many more written values `scope` may have. One task's writes do not use another's capacity."""
        limit = MAX_SHARED_WRITTEN_VALUES if is_shared else MAX_WRITTEN_VALUES
        return min(limit - len(self._written_by_scope.get(scope, ())), MAX_TOTAL_WRITTEN_VALUES - len(self.written))

    def discard_scope(self, scope: str) -> None:
        """Free the restrictions of a task that cannot act until they are imported again."""
        self.written.difference_update(self._written_by_scope.pop(scope, ()))
        self._owners.pop(scope, None)
        self.closed_scopes.discard(scope)

    def export_entries(self) -> Iterator[VouchEntry]:
        for scope, owners in self._owners.items():
            yield from (VouchEntry(Role.OWNER, owner, scope=scope) for owner in owners)
        yield from (VouchEntry(Role.WRITTEN, digest) for digest in self.written)
        for entries in self._vouched.values():
            yield from entries

    def get_entries(self, scope: str, value: str) -> tuple[VouchEntry, ...]:
        return self._vouched.get(hash_value(scope, value), ())

    def get_owners(self, scope: str) -> tuple[bytes, ...]:
        return self._owners.get(scope, ())


def get_vouched_entries(value: str, state: State) -> tuple[VouchEntry, ...]:
    return state.memory.vouched.get_entries(state.scope, value) if state.memory else ()


def find_voucher(value: str, kind: str, state: State) -> str | None:
    """Describe the source that vouches for `value` as `kind`, or return None. An empty `kind` accepts any."""
    if is_in_task_as(value, kind, state.task):
        return "the task"
    for entry in get_vouched_entries(value, state):
        if kind in ("", entry.kind or get_evident_kind(value)):
            return f"a vouched field of the response to {entry.source}"
    return None
