"""Finds which of many literals occur in data, in one pass. This is the only module that imports hyperscan."""

from collections.abc import Iterable
from typing import Any


class LiteralSearch:
    """Not thread-safe: the compiled database has one scratch space."""

    def __init__(self, literals: Iterable[bytes]) -> None:
        import hyperscan

        unique_literals = set(literals)
        self._always_present = [b""] if b"" in unique_literals else []
        self._literals = sorted(unique_literals - {b""})
        self._database = hyperscan.Database()
        identifiers = list(range(len(self._literals)))
        self._database.compile(self._literals, identifiers, flags=hyperscan.HS_FLAG_SINGLEMATCH, literal=True)

    def find_present(self, data: bytes) -> list[bytes]:
        present = self._always_present.copy()
        self._database.scan(data, self._add_match, 0, present)
        return present

    def _add_match(self, identifier: int, start: int, end: int, flags: int, present: Any) -> None:
        present.append(self._literals[identifier])
