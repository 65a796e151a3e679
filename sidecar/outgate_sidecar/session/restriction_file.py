"""Persists what limits a session's vouching: the values that it wrote, and the owners of the records that it read.

A restart loses vouched values, which only tightens decisions. Losing these would loosen them. Review keeps those of an
isolated task. Like budget usage, they are written with no fsync: they must outlive the process, not the node.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from outgate.containment.vouched_values import Role, VouchEntry, VouchTable

_decode = msgspec.json.Decoder(list[VouchEntry]).decode


class RestrictionFile:
    """Each line has the entries of one save. A crash can truncate only a line whose action was not sent."""

    def __init__(self, path: Path, table: VouchTable) -> None:
        self._path = path
        self._unsaved_entries: list[VouchEntry] = []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(msgspec.DecodeError):
                for entry in _decode(line):
                    table.add_entry(entry)

    def add_entry(self, entry: VouchEntry) -> bool:
        """Return whether `entry` must be saved."""
        if must_save := entry.role is not Role.VOUCHED and not entry.scope:
            self._unsaved_entries.append(entry)
        return must_save

    def save(self) -> None:
        """Raise `OSError` if the entries cannot be written."""
        if self._unsaved_entries:
            with self._path.open("ab") as file:
                file.write(b"\n" + msgspec.json.encode(self._unsaved_entries))
            self._unsaved_entries.clear()
