"""A sidecar in a process of its own, which sends itself SIGKILL at a chosen step.

Arguments: DIRECTORY REVIEW_URL TOKEN_FILE SPEC_JSON [before|after MODULE:CLASS.METHOD]
It prints its proxy's port once it is ready.
"""

import asyncio
import json
import os
import pkgutil
import signal
import sys
from pathlib import Path

from outgate.loader.documents import load_spec
from outgate.pod import ServiceEndpoint, SidecarSettings
from outgate_cli.local_deployment import build_local_envelope
from outgate_sidecar.credentials.backend_factories import create_file_backend
from outgate_sidecar.sidecar import Sidecar


def install_kill_point(position: str, name: str) -> None:
    owner_name, _, method_name = name.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    method = getattr(owner, method_name)

    def kill_process(*_arguments, **_options):
        os.kill(os.getpid(), signal.SIGKILL)

    async def call_and_kill(*arguments, **options):
        await method(*arguments, **options)
        kill_process()

    setattr(owner, method_name, kill_process if position == "before" else call_and_kill)


async def run_sidecar(directory: str, review_url: str, token_file: str, spec: str, *kill_point: str) -> None:
    if kill_point:
        install_kill_point(*kill_point)
    settings = SidecarSettings(
        policy="test",
        state_dir=str(Path(directory, "sidecar")),
        trust_dir=str(Path(directory, "trust")),
        review=ServiceEndpoint(review_url, token_file),
    )
    sidecar = Sidecar(settings, create_file_backend(b"{}"), {"api.test": "127.0.0.1"})
    async with sidecar.run():
        sidecar.feed.apply_envelope(build_local_envelope(load_spec(json.loads(spec)).spec, 1))
        await sidecar.wait_for_leases()
        print(sidecar.serve_as_proxy(), flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(run_sidecar(*sys.argv[1:]))
