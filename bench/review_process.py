"""Runs review in a subprocess, so that the benchmark's clients do not share its event loop."""

import argparse
import asyncio
import multiprocessing
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import uvloop

from outgate_review.cluster import tune_gc
from tests.support.review_replica import ReviewInstallation, create_database


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    help_text = "postgresql://USER@HOST/postgres; a database is made there. Without it, SQLite is used"
    parser.add_argument("--postgres", metavar="URL", help=help_text)
    return parser


@asynccontextmanager
async def run_in_subprocess(
    postgres: str | None, directory: Path, start: Callable[..., Awaitable[Any]], *arguments: Any
) -> AsyncIterator[tuple[int, Any]]:
    """Run `start(install, *arguments)` in a subprocess. Yield its PID and the result."""
    database = await create_database(postgres) if postgres else directory / "review.db"
    parent_pipe, child_pipe = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_run_review, args=(database, start, arguments, child_pipe)
    )
    process.start()
    child_pipe.close()
    try:
        assert process.pid
        yield process.pid, parent_pipe.recv()
    finally:
        parent_pipe.close()
        await asyncio.to_thread(process.join)


def _run_review(database: Path | str, start: Callable[..., Awaitable[Any]], arguments: tuple, pipe: Connection) -> None:
    async def serve_until_closed() -> None:
        async with ReviewInstallation(database) as install:
            pipe.send(await start(install, *arguments))
            await asyncio.to_thread(pipe.poll, None)

    tune_gc()
    uvloop.run(serve_until_closed())
