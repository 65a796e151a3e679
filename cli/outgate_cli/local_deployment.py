"""A sidecar and a review service on this machine, for `outgate run`, `demo` and `drill`."""

import asyncio
import math
import os
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import click
import msgspec

from outgate import trust_config
from outgate.loader.manifests import encode_manifest
from outgate.model.spec import Spec
from outgate.pod import ServiceEndpoint, SidecarSettings
from outgate.secret import Secret
from outgate.task import Task
from outgate.wire.feed import Envelope
from outgate_sidecar.credentials.backend import SecretBackend
from outgate_sidecar.net.proxy_access import PROXY_USER
from outgate_sidecar.sidecar import Sidecar

STARTUP_TIMEOUT_SECONDS = 30.0

# The child must not inherit Vault's address and token, or variables that bypass the proxy.
_REMOVED_VARIABLES = ("VAULT_ADDR", "VAULT_TOKEN", "NO_PROXY", "no_proxy", "npm_config_noproxy", "no_grpc_proxy")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")


@dataclass(frozen=True)
class LocalConfig:
    name: str
    spec: Spec
    secret_backend: SecretBackend
    task: Task = field(default_factory=Task)
    state: Path | None = None
    review_config: Path | None = None
    vault_address: str | None = None
    upstream_proxy: str | None = None
    resolve: Mapping[str, str] = field(default_factory=dict)
    source: str = ""


@dataclass(frozen=True)
class LocalDeployment:
    sidecar: Sidecar
    state: Path
    environment: dict[str, str]


def build_local_envelope(spec: Spec, generation: int = 1, source: str = "") -> Envelope:
    manifest, metering = encode_manifest(spec)
    return Envelope(
        uid="local",
        generation=generation,
        revision=generation,
        locked=spec.locked,
        lease=math.inf,
        manifest=manifest,
        source=source,
        metering=metering,
    )


@asynccontextmanager
async def start_deployment(config: LocalConfig) -> AsyncIterator[LocalDeployment]:
    """Run review in a subprocess and a sidecar in this process, and build the environment for a child command."""
    with tempfile.TemporaryDirectory(prefix="outgate-") as name:
        work_directory = Path(name)
        # Some clients switch to another user and must still read the CA.
        work_directory.chmod(0o711)
        state = config.state or work_directory / "state"
        async with (
            _spawn_review(state, config.review_config) as review,
            start_sidecar(replace(config, state=state), review, work_directory) as sidecar,
        ):
            password = secrets.token_hex(16)
            proxy_url = f"http://{PROXY_USER}:{password}@127.0.0.1:{sidecar.serve_command(Secret(password.encode()))}"
            environment = build_environment(config.spec, work_directory, proxy_url, sidecar.serve_command(None))
            yield LocalDeployment(sidecar, state, environment)


@asynccontextmanager
async def start_sidecar(config: LocalConfig, review: ServiceEndpoint, work_directory: Path) -> AsyncIterator[Sidecar]:
    """Run a sidecar that is connected to `review`, and yield it once it enforces `config.spec`."""
    settings = SidecarSettings(
        policy=config.name,
        state_dir=str(work_directory / "sidecar"),
        trust_dir=str(work_directory / "trust"),
        review=review,
        task=config.task,
        upstream_proxy=config.upstream_proxy,
    )
    sidecar = Sidecar(settings, config.secret_backend, config.resolve, config.state)
    if config.vault_address:
        sidecar.dialer.forbid_url(config.vault_address)
    async with sidecar.run():
        sidecar.feed.apply_envelope(build_local_envelope(config.spec, source=config.source))
        if await sidecar.wait_for_leases(STARTUP_TIMEOUT_SECONDS):
            yield sidecar
            return
    raise click.ClickException(f"the review service did not respond within {STARTUP_TIMEOUT_SECONDS:g} s")


@asynccontextmanager
async def _spawn_review(state: Path, config: Path | None) -> AsyncIterator[ServiceEndpoint]:
    """Run review in a new process session, so that it survives Ctrl-C and stores the final records."""
    options = ["--state", str(state), *(["--config", str(config)] if config else [])]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "outgate_cli", "review", *options, stdin=pipe, stdout=pipe, start_new_session=True
    )
    assert process.stdin is not None and process.stdout is not None
    try:
        if not (line := await process.stdout.readline()):
            raise click.ClickException("the review service did not start")
        yield msgspec.json.decode(line, type=ServiceEndpoint)
    finally:
        with suppress(OSError):
            process.stdin.close()
        await process.wait()


def build_environment(spec: Spec, work_directory: Path, proxy_url: str, port: int) -> dict[str, str]:
    """`port` is a proxy for Java and ssh, which cannot be given the password in `proxy_url`."""
    from outgate_cli import ssh_shims

    trust = work_directory / "trust"
    environment = {name: value for name, value in os.environ.items() if name not in _REMOVED_VARIABLES}
    if any(credential.kind == "aws" for credential in spec.credentials):
        for name in ("AWS_SESSION_TOKEN", "AWS_PROFILE"):
            environment.pop(name, None)
    environment |= dict.fromkeys(_PROXY_VARIABLES, proxy_url)
    environment |= trust_config.get_replaced_variables(spec, str(trust)) | {"NODE_USE_ENV_PROXY": "1"}
    extended = trust_config.get_extended_variables(str(trust))
    for scheme in ("http", "https"):
        extended["JAVA_TOOL_OPTIONS"] += f" -D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}"
    extended["JAVA_TOOL_OPTIONS"] += " -Dhttp.nonProxyHosts="
    for name, value in extended.items():
        environment[name] = f"{environment.get(name, '')} {value}".strip()
    (work_directory / "bin").mkdir(exist_ok=True)
    environment |= ssh_shims.install_wrappers(
        work_directory / "bin", port, trust / trust_config.KNOWN_HOSTS_FILE, is_auditing=spec.mode == "audit"
    )
    environment["PATH"] = os.pathsep.join([str(work_directory / "bin"), os.environ.get("PATH", os.defpath)])
    return environment
