"""A sidecar and a review service in subprocesses, which start quickly from a fork server with preloaded modules."""

import asyncio
import multiprocessing
import signal
from pathlib import Path

import uvloop

from outgate.loader.documents import load_spec
from outgate.pod import ServiceEndpoint, SidecarSettings
from outgate_cli.local_deployment import build_local_envelope
from outgate_review import local
from outgate_review.config import ReviewConfig
from outgate_sidecar import event_loop
from outgate_sidecar.credentials.backend_factories import create_empty_backend
from outgate_sidecar.sidecar import Sidecar

_fork_context = multiprocessing.get_context("forkserver")
_fork_context.set_forkserver_preload([__name__, "aiosqlite", "sqlalchemy.dialects.sqlite"])


async def _wait_until_stopped(pipe, port: int) -> None:
    """Send `port` to the parent, then wait for SIGTERM or for the parent to close `pipe`."""
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    asyncio.get_running_loop().add_reader(pipe.fileno(), stop.set)
    pipe.send(port)
    await stop.wait()


def run_review(pipe, state: Path, port: int) -> None:
    async def serve() -> None:
        async with local.serve(state, ReviewConfig(), port, state / "token") as link:
            await _wait_until_stopped(pipe, int(link.url.rpartition(":")[2]))

    uvloop.run(serve())


def run_sidecar(pipe, directory: Path, link: ServiceEndpoint, spec: dict) -> None:
    async def serve() -> None:
        settings = SidecarSettings(
            policy="p", state_dir=str(directory), trust_dir=str(directory / "trust"), review=link
        )
        sidecar = Sidecar(settings, create_empty_backend())
        async with sidecar.run():
            sidecar.feed.apply_envelope(build_local_envelope(load_spec(spec).spec))
            await sidecar.wait_for_leases()
            await _wait_until_stopped(pipe, sidecar.serve_as_proxy())

    event_loop.run_event_loop(serve())


class ServiceProcess:
    """`start` takes `run_review` or `run_sidecar`, and returns once the service listens on `port`."""

    async def start(self, target, *arguments) -> ServiceProcess:
        self._pipe, child_pipe = _fork_context.Pipe()
        self._process = _fork_context.Process(target=target, args=(child_pipe, *arguments), daemon=True)
        self._process.start()
        child_pipe.close()
        assert await asyncio.to_thread(self._pipe.poll, 60)
        self.port = self._pipe.recv()
        return self

    async def stop(self, signal_number: signal.Signals) -> int:
        self._process.kill() if signal_number is signal.SIGKILL else self._process.terminate()
        await asyncio.to_thread(self._process.join)
        self._pipe.close()
        return self._process.exitcode
