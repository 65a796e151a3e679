"""Prerequisites of tests (programs, root, ports), and polling. A missing prerequisite skips the test and is named."""

import asyncio
import inspect
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).parents[2]
OUTGATE = str(Path(sys.executable).with_name("outgate"))
LAB = Path(
    os.environ.get("K8SLAB_STATE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "k8slab"
)


def require_program(name: str) -> str:
    """Return the path of the program `name`, or skip the test."""
    directories = [str(Path(sys.executable).parent), str(LAB / "tools/bin"), os.environ["PATH"], "/usr/sbin"]
    directories += map(str, Path("/usr/lib/postgresql").glob("*/bin"))
    return shutil.which(name, path=os.pathsep.join(directories)) or pytest.skip(f"needs {name}")


def require_root() -> None:
    if os.geteuid() != 0:
        pytest.skip("needs root")


_port_reservations: list[socket.socket] = []


def reserve_port() -> int:
    """Return a free TCP port below the ephemeral range. Binding the same UDP port excludes other test processes."""
    for port in range(20000, 30000):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as reservation, socket.socket() as probe:
            reservation.bind(("127.0.0.1", port))
            probe.bind(("", port))
            _port_reservations.append(reservation.dup())
            return port
    raise OSError("no port from 20000 to 29999 is free")


async def wait_until(predicate: Callable[[], Any], timeout_seconds: float = 20) -> Any:
    """Poll `predicate`, which may be async, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        result = predicate()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, f"still false after {timeout_seconds} s"
        await asyncio.sleep(0.02)
