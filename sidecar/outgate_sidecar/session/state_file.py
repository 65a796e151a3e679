"""Persists the session's state across a restart of the sidecar, without replaying records."""

import errno
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from outgate.events import UsageCounts
from outgate.state import State
from outgate_sidecar.atomic_write import write_atomically

_PERSISTENT_FIELDS = (
    "labels",
    "origins",
    "task_labels",
    "approvals",
    "used_approvals",
    "admitted",
    "locked",
    "revoked",
    "started",
    "policy_revision",
)


def has_persistent_change(before: State, after: State) -> bool:
    """Whether a field of the state file differs. Budget usage is saved separately."""
    return before is not after and any(getattr(after, name) is not getattr(before, name) for name in _PERSISTENT_FIELDS)


class StateFile:
    """Budget usage changes with each action, so it is written in place with no fsync, to two files alternately.

    If a crash leaves one partly written, the other is complete, and the action that was being charged was not sent.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / "state"
        self._spending_paths = [directory / "spent.0", directory / "spent.1"]
        self._descriptors = [os.open(path, os.O_RDWR | os.O_CREAT, 0o600) for path in self._spending_paths]
        self._saved = State()
        self._saved_spending: UsageCounts = {}

    def load(self) -> State:
        state = msgspec.msgpack.decode(self._path.read_bytes(), type=State) if self._path.exists() else State()
        spent: UsageCounts = {}
        for path in self._spending_paths:
            with suppress(msgspec.DecodeError):
                for counter_name, counts in msgspec.json.decode(
                    path.read_bytes().partition(b"\n")[0], type=UsageCounts
                ).items():
                    merged = spent.setdefault(counter_name, {})
                    merged.update({expiry: max(count, merged.get(expiry, 0)) for expiry, count in counts.items()})
        self._saved, self._saved_spending = state, spent
        return replace(state, spent=spent)

    def save(self, state: State) -> None:
        """Write what differs from the last successful save. Raise `OSError` if that fails."""
        if state.spent is not self._saved_spending:
            line = msgspec.json.encode(state.spent) + b"\n"
            if os.pwrite(self._descriptors[0], line, 0) < len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._descriptors.reverse()
            self._saved_spending = state.spent
        if has_persistent_change(self._saved, state):
            write_atomically(
                self._path, msgspec.msgpack.encode({name: getattr(state, name) for name in _PERSISTENT_FIELDS})
            )
            self._saved = state

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
