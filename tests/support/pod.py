"""An agent's pod with no cluster: the real capture step, and the real `outgate sidecar` under a uid of its own.

    async with run_pod({"http": [{"name": "api", "hosts": ["api.test"]}]}) as pod:
        await pod.external.serve(443, handler, pod.pki.server_context("api.test"))
        await pod.check_output("curl", "https://api.test/")

It needs root. `pod.pki` stands for the public CAs.
"""

import asyncio
import os
import re
import shutil
import signal
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from outgate.loader.documents import load_spec
from outgate.pod import METRICS_PORT, SETTINGS_VARIABLE, ServiceEndpoint, SidecarSettings
from outgate.wire import HEARTBEAT_SECONDS, feed
from outgate_cli.local_deployment import build_local_envelope
from outgate_operator.pods.hardening import configure_clients, harden_container
from outgate_operator.pods.pod_spec import TRUST_DIR
from tests.support.pki import Pki
from tests.support.pod_network import ExternalNetwork, Namespace
from tests.support.prerequisites import OUTGATE, require_program, require_root, wait_until
from tests.support.sidecar import EmbeddedReview

SIDECAR_ID = 45123
SEARCH = ("agents.svc.cluster.local", "svc.cluster.local", "cluster.local")

_FEED_PORT, _REVIEW_PORT, _VAULT_PORT = 7001, 7002, 7003
# The default capabilities of a container runtime.
_RUNTIME_CAPABILITIES = (
    "CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID SETFCAP SETPCAP NET_BIND_SERVICE SYS_CHROOT KILL"
)
# The one capability lets the sidecar read an interpreter that was installed under root's home.
AS_SIDECAR = (
    *("setpriv", f"--reuid={SIDECAR_ID}", f"--regid={SIDECAR_ID}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)


class PodCommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


class Pod:
    """`home` is the agent's home and working directory. `log` has the output of the `sidecar` process."""

    sidecar: asyncio.subprocess.Process
    sidecar_launcher: tuple[str, ...] = ()

    def __init__(self, stack: AsyncExitStack, directory: Path, review: EmbeddedReview, ipv6_only: bool = False) -> None:
        self.external = ExternalNetwork(stack, ipv6_only=ipv6_only)
        self.directory, self.review = directory, review
        self.home, self.trust, self.log = directory / "home", directory / "trust", directory / "sidecar.log"
        for name in ("home", "trust", "state", "etc", "resolver"):
            (directory / name).mkdir()
        for name in ("trust", "state"):
            os.chown(directory / name, SIDECAR_ID, SIDECAR_ID)
        (directory / "etc/hosts").write_text("127.0.0.1 localhost\n")
        (directory / "etc/resolv.conf").write_text(
            f"search {' '.join(SEARCH)}\nnameserver {self.external.address}\noptions ndots:5\n"
        )
        self.pki = Pki(directory / "pki", strict=True)
        self.network = Namespace(stack, etc=directory / "etc")
        self._stack = stack
        self._generation = 0
        self._policy_changed = asyncio.Event()

    async def start(self, spec: dict, vault: ServiceEndpoint | None, settings: dict) -> None:
        await self.external.connect_pod(self.network)
        capture_process = await asyncio.create_subprocess_exec(
            *self.network.nsenter_command,
            *(OUTGATE, "capture", f"--id={SIDECAR_ID}", f"--resolver={self.directory}/resolver"),
            *(f"--inbound={port}" for port in settings.get("inbound_ports", ())),
            env={"PATH": str(Path(require_program("nft")).parent)},
        )
        assert await capture_process.wait() == 0
        self.sidecar_namespace = Namespace(self._stack, parent=self.network, etc=self.directory / "resolver")

        async def forward_link(port: int, link: ServiceEndpoint) -> ServiceEndpoint:
            await self.external.forward(port, link.url)
            return ServiceEndpoint(f"http://{self.external.url_host}:{port}", link.token_file)

        await self.external.serve(_FEED_PORT, self._serve_feed)
        self.settings = SidecarSettings(
            policy="test",
            state_dir=str(self.directory / "state"),
            trust_dir=str(self.trust),
            review=await forward_link(_REVIEW_PORT, self.review.link),
            feed=ServiceEndpoint(f"http://{self.external.url_host}:{_FEED_PORT}", self.review.link.token_file),
            vault=vault and await forward_link(_VAULT_PORT, vault),
            **settings,
        )
        self._publish_policy(spec)
        self._stack.push_async_callback(self.stop_sidecar)
        await self.start_sidecar()

    async def _serve_feed(self, request: web.Request) -> web.WebSocketResponse:
        assert request.path == feed.PATH.format(policy="test")
        websocket = web.WebSocketResponse()
        await websocket.prepare(request)
        with suppress(ConnectionError):
            while True:
                self._policy_changed.clear()
                await websocket.send_bytes(msgspec.json.encode(self._envelope))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._policy_changed.wait(), HEARTBEAT_SECONDS)
        return websocket

    def _publish_policy(self, spec: dict) -> None:
        self.spec = load_spec(spec).spec
        self._generation += 1
        self._envelope = msgspec.structs.replace(build_local_envelope(self.spec, self._generation), lease=900.0)
        self._policy_changed.set()

    async def apply_policy(self, spec: dict) -> None:
        """Edits the policy, and waits until it is in force."""
        self._publish_policy(spec)
        await self._wait_for_gauge("policy_generation", self._generation)

    async def _wait_for_gauge(self, name: str, value: int) -> None:
        async def has_value() -> bool:
            match = re.search(rf"^outgate_{name}\b\S* (\S+)", await self.fetch_status_page("/metrics"), re.MULTILINE)
            return float(match[1]) == value

        await wait_until(has_value)

    async def start_sidecar(self) -> None:
        """Returns when the kubelet's probe would pass."""
        variables = {SETTINGS_VARIABLE: msgspec.json.encode(self.settings), "SSL_CERT_FILE": str(self.pki.file)}
        with self.log.open("ab") as log:
            self.sidecar = await asyncio.create_subprocess_exec(
                *self.sidecar_launcher,
                *self.sidecar_namespace.nsenter_command,
                *AS_SIDECAR,
                OUTGATE,
                "sidecar",
                env=variables,
                stdout=log,
                stderr=log,
            )

        async def is_ready() -> bool:
            assert self.sidecar.returncode is None, self.log.read_text()
            with suppress(OSError):
                return (await self.fetch_status_page("/ready")).endswith("ready\n")
            return False

        await wait_until(is_ready, 60)

    async def stop_sidecar(self, signal_number: int = signal.SIGTERM) -> int:
        with suppress(ProcessLookupError):
            self.sidecar.send_signal(signal_number)
        return await self.sidecar.wait()

    async def fetch_status_page(self, path: str) -> str:
        """Return the raw HTTP response of the sidecar's metrics port, requested from outside the pod."""
        with self.external.create_socket(lambda: socket.socket(self.external.family)) as probe:
            probe.setblocking(False)
            loop = asyncio.get_running_loop()
            await asyncio.wait_for(loop.sock_connect(probe, (self.external.pod_address, METRICS_PORT)), 2)
            await loop.sock_sendall(probe, f"GET {path} HTTP/1.0\r\n\r\n".encode())
            response = b""
            while chunk := await loop.sock_recv(probe, 2**16):
                response += chunk
        return response.decode()

    async def spawn(self, *arguments: Any, env: dict[str, str] | None = None) -> asyncio.subprocess.Process:
        """Starts a command as root in a container whose spec has `env`, after admission's mutations."""
        container = {"env": [{"name": name, "value": value} for name, value in (env or {}).items()]}
        harden_container({}, container)
        configure_clients(container, self.spec)
        variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": str(self.home), "LANG": "C.UTF-8"}
        variables |= {
            variable["name"]: variable["value"].replace(TRUST_DIR, str(self.trust)) for variable in container["env"]
        }
        capabilities = set(_RUNTIME_CAPABILITIES.split()) - set(container["securityContext"]["capabilities"]["drop"])
        bounding_set = ",".join(["-all", *(f"+{name.lower()}" for name in capabilities)])
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *self.network.nsenter_command,
            *("setpriv", "--no-new-privs", "--inh-caps=-all", f"--bounding-set={bounding_set}"),
            *("env", f"--chdir={self.home}", *map(str, arguments)),
            env=variables,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
        )
        self._stack.push_async_callback(_kill_process, process)
        return process

    async def run(self, *arguments: Any, input: str = "", env: dict[str, str] | None = None) -> PodCommandResult:
        process = await self.spawn(*arguments, env=env)
        stdout, stderr = await process.communicate(input.encode())
        return PodCommandResult(process.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"))

    async def check_output(self, *arguments: Any, **options: Any) -> str:
        """The output of a command that must succeed."""
        result = await self.run(*arguments, **options)
        assert result.status == 0, (
            f"{arguments[0]} exited with {result.status}\n{result.stdout}\n{result.stderr}\n{self.log.read_text()}"
        )
        return result.stdout

    async def get_events(self, event_type: type | None = None) -> list[get_events.Event]:
        """Wait until review has stored every record, and return the events of `event_type`."""
        await self._wait_for_gauge("unstored_records", 0)
        return [
            record.body
            for record in self.review.read_records()
            if event_type is None or isinstance(record.body, event_type)
        ]


async def _kill_process(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        process.kill()
        await process.wait()


@asynccontextmanager
async def run_pod(
    spec: dict,
    *,
    vault: ServiceEndpoint | None = None,
    ipv6_only: bool = False,
    sidecar_launcher: tuple[str, ...] = (),
    **settings: Any,
) -> AsyncIterator[Pod]:
    """`spec` is a policy's spec, `vault` is on the machine's loopback, and `settings` are `SidecarSettings`."""
    require_root()
    async with AsyncExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix="outgate-pod-"))
        stack.callback(shutil.rmtree, directory)
        directory.chmod(0o755)
        pod = Pod(stack, directory, await stack.enter_async_context(EmbeddedReview(directory / "review")), ipv6_only)
        pod.sidecar_launcher = sidecar_launcher
        await pod.start(spec, vault, settings)
        yield pod
