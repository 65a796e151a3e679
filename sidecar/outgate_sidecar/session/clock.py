"""The session's clock, which every expiry and budget window is measured on."""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path

_SAMPLE = struct.Struct("<dd")


class SessionClock:
    """Unix time that never goes back, so that setting the node's clock back revives nothing that has expired.

    It is the monotonic clock plus `epoch`. It follows the wall clock forward, and otherwise advances at the monotonic
    rate. The file holds the last sample of both clocks. A restarted sidecar adds the monotonic time since that sample,
    which is exact in the same boot and an underestimate after a reboot.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        sample = path.read_bytes() if path.exists() else b""
        saved_time, saved_monotonic = _SAMPLE.unpack(sample.ljust(_SAMPLE.size, b"\0"))
        self.epoch: float = saved_time - min(saved_monotonic, time.monotonic())
        self.advance()

    def advance(self) -> float:
        """Catch up with the wall clock, save a sample, and return the session's time."""
        wall_time, monotonic = time.time(), time.monotonic()
        self.epoch = max(self.epoch, wall_time - monotonic)
        # The block is overwritten in place, so only the first write can fail on a full volume. The next call retries.
        with suppress(OSError), os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(_SAMPLE.pack(monotonic + self.epoch, monotonic))
        return monotonic + self.epoch
