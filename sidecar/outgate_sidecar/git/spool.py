"""Temporary files for pushed and fetched packs, under one quota."""

import os
import tempfile
from pathlib import Path
from typing import IO
from weakref import WeakSet

from outgate.reasons import ActionRefusedError, Reason

MAX_PACK_BYTES = 256 * 2**20
"""Limit: The part of a git push that is read, or one fetch that reads a push. Beyond it, the push is held."""
PACK_QUOTA_BYTES = 2 * MAX_PACK_BYTES
"""Limit: Those fetches and pushes over SSH, in total. Beyond it, the push is held, or refused with `too-many`."""

_open_spools: WeakSet[PackSpool] = WeakSet()


class PackSpool:
    """An append-only file. The event loop and an inspection's thread take turns, and never use it at once."""

    def __init__(self, directory: Path) -> None:
        self.size = 0
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        _open_spools.add(self)

    @property
    def is_full(self) -> bool:
        return self.size >= MAX_PACK_BYTES

    def append(self, data: bytes) -> None:
        """The chunk that reaches `MAX_PACK_BYTES` is stored whole, so a caller that checks `is_full` loses no data."""
        if self.is_full:
            raise ActionRefusedError(Reason.TOO_LARGE, f"A pack can be at most {MAX_PACK_BYTES >> 20} MiB.")
        if sum(spool.size for spool in _open_spools.copy()) + len(data) > PACK_QUOTA_BYTES:
            detail = f"The {PACK_QUOTA_BYTES >> 20} MiB for git packs are in use. Try again later."
            raise ActionRefusedError(Reason.TOO_MANY, detail)
        try:
            while data:
                written_bytes = self._file.write(data)
                self.size, data = self.size + written_bytes, data[written_bytes:]
        except OSError as error:
            detail = f"The sidecar cannot store the pack: {error.strerror}."
            raise ActionRefusedError(Reason.CANNOT_RECORD, detail) from None

    def read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def close(self) -> None:
        _open_spools.discard(self)
        self._file.close()
