"""The CPU time, memory and file descriptors of a process, from /proc."""

import statistics
from contextlib import suppress
from pathlib import Path


def get_cpu_seconds(pid: int) -> float:
    """Return the CPU time of all threads of `pid` and of its descendants, such as Squid's log writer."""
    total = 0.0
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            total += int((task / "schedstat").read_text().split()[0]) / 1e9
            total += sum(get_cpu_seconds(int(child)) for child in (task / "children").read_text().split())
    return total


def get_memory_megabytes(pid: int, field: str = "VmRSS") -> float:
    """Return `field` of /proc/{pid}/status. `VmHWM` is the peak resident memory."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def reset_peak_memory(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def count_descriptors(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def format_spread(values: list[float]) -> str:
    """Format `values` as "median (minimum to maximum)"."""
    digits = 0 if min(values) >= 20 else 2
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"
