"""Atomic file replacement: after a crash, a file has either its old content or its new content."""

import os
from pathlib import Path


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    temporary_path = path.with_name(f".{path.name}.new")
    with temporary_path.open("wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
