"""Runs a process under a container's memory limit, in a child of the test's own cgroup."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.prerequisites import require_root


class MemoryCgroup:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def add_process(self, pid: int) -> None:
        (self._directory / "cgroup.procs").write_text(str(pid))

    @property
    def launcher(self) -> tuple[str, ...]:
        """A prefix that runs a command in the cgroup. `add_process` would not charge what it has already allocated."""
        return "sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self._directory / "cgroup.procs")

    def get_anonymous_bytes(self) -> int:
        """Return the members' memory that the kernel cannot reclaim, as it can the page cache."""
        counts = dict(line.split() for line in (self._directory / "memory.stat").read_text().splitlines())
        return int(counts["rss"]) + int(counts["shmem"])

    def count_killed_processes(self) -> int:
        return int((self._directory / "memory.oom_control").read_text().partition("oom_kill ")[2].split()[0])


@contextmanager
def create_memory_cgroup(limit_bytes: int) -> Iterator[MemoryCgroup]:
    """The kernel kills a member that exceeds `limit_bytes`. All members must have exited before the context does."""
    require_root()
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" not in paths:
        pytest.skip("needs the memory controller of cgroup v1")
    directory = Path(f"/sys/fs/cgroup/memory{paths['memory']}") / f"outgate-test-{secrets.token_hex(4)}"
    directory.mkdir()
    try:
        (directory / "memory.limit_in_bytes").write_text(str(limit_bytes))
        (directory / "memory.swappiness").write_text("0")
        yield MemoryCgroup(directory)
    finally:
        directory.rmdir()
