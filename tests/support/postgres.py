"""A real PostgreSQL on loopback."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.prerequisites import require_program, reserve_port


@pytest.fixture(scope="session", name="postgres")
def postgres_fixture() -> Iterator[str]:
    """The URL of the database `postgres`, for a superuser who needs no password."""
    initdb, pg_ctl, port = require_program("initdb"), require_program("pg_ctl"), reserve_port()
    directory = Path(tempfile.mkdtemp(prefix="outgate-test-"))
    # PostgreSQL refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    if user:
        shutil.chown(directory, user)

    def run(*command: str) -> None:
        subprocess.run(
            [*command, "-D", str(directory)], user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL
        )

    run(initdb, "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-locale")
    run(pg_ctl, "start", "-l", str(directory / "log"), "-o", f"-F -h 127.0.0.1 -p {port} -k {directory}")
    yield f"postgresql://postgres@127.0.0.1:{port}/postgres?sslmode=disable"
    run(pg_ctl, "stop", "--mode=immediate")
    shutil.rmtree(directory)
