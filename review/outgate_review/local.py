"""Runs review in local mode. Several runs and CLI commands may share one state directory."""

import getpass
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from aiohttp import web
from msgspec.structs import replace

from outgate.pod import ServiceEndpoint
from outgate_review import service
from outgate_review.auth import LocalAuthProvider
from outgate_review.config import ReviewConfig
from outgate_review.context import ReviewContext
from outgate_review.db.sqlite import SqliteDatabase
from outgate_review.errors import StartupError
from outgate_review.keys import RootKey, load_or_create_key

DATABASE_FILE = "review.db"
KEY_FILE = "review.key"
PUBLIC_KEY_FILE = "audit.pub"


def get_user_name() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:
        return f"uid-{os.getuid()}"


def create_state_directory(state_directory: Path) -> None:
    """Create the state directory, for commands that precede the first run, such as issuing a task token."""
    state_directory.mkdir(0o700, parents=True, exist_ok=True)
    if not (state_directory / DATABASE_FILE).exists():
        (state_directory / DATABASE_FILE).touch(0o600)


@asynccontextmanager
async def open_context(state_directory: Path, config: ReviewConfig, token: str | None) -> AsyncIterator[ReviewContext]:
    async with aclosing(SqliteDatabase(state_directory / DATABASE_FILE)) as database:
        context = ReviewContext(
            config,
            database,
            RootKey(load_or_create_key(state_directory / KEY_FILE)),
            LocalAuthProvider(token, get_user_name()),
        )
        await context.open_database()
        yield context


@asynccontextmanager
async def serve(
    state_directory: Path, config: ReviewConfig, port: int, token_file: Path | None
) -> AsyncIterator[ServiceEndpoint]:
    """Run review for one session. The token identifies it, so an existing `token_file` resumes a session."""
    state_directory.mkdir(0o700, parents=True, exist_ok=True)
    path = (token_file or state_directory / f"review-{secrets.token_hex(4)}.token").absolute()
    server_socket = socket.create_server(("127.0.0.1", port))
    url = f"http://127.0.0.1:{server_socket.getsockname()[1]}"
    try:
        async with (
            open_context(state_directory, replace(config, service_url=url), load_or_create_key(path)) as context,
            service.run_service(context) as review,
            service.run_app(review.create_app(sidecars=True)) as runner,
        ):
            _write_atomically(state_directory / PUBLIC_KEY_FILE, context.keyring.export_public_keys())
            await web.SockSite(runner, server_socket).start()
            yield ServiceEndpoint(url, str(path))
    finally:
        server_socket.close()
        if not token_file:
            path.unlink(missing_ok=True)


def _write_atomically(path: Path, pem: bytes) -> None:
    temporary_file = path.with_suffix(f".{os.getpid()}")
    temporary_file.write_bytes(pem)
    temporary_file.replace(path)


@asynccontextmanager
async def serve_api(state_directory: Path) -> AsyncIterator[tuple[str, RootKey]]:
    """Serve the API for a state directory, whether or not a run is active. Yield its URL and root key."""
    if not (state_directory / DATABASE_FILE).is_file():
        raise StartupError(
            f"{state_directory} holds no run; give the directory that was passed to `outgate run --state`"
        )
    async with (
        open_context(state_directory, ReviewConfig(), None) as context,
        service.run_app(service.create_api_app(context)) as runner,
    ):
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", context.root_key
