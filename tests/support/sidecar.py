"""A real sidecar, as an explicit proxy, linked to a real review service. Both run on the test's event loop."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import httpx
import msgspec

from outgate import trust_config
from outgate.events import Event
from outgate.loader.documents import load_spec
from outgate.pod import SidecarSettings
from outgate.task import Task
from outgate_cli.local_deployment import build_environment, build_local_envelope
from outgate_review import config, local
from outgate_sidecar.credentials.backend import SecretBackend
from outgate_sidecar.credentials.backend_factories import create_file_backend
from outgate_sidecar.sidecar import Sidecar
from tests.support.prerequisites import wait_until
from tests.support.review import ReviewProcess

SECRET = "s3cr3t-Tok/en+with=odd&chars-0123456789"


class EmbeddedReview(ReviewProcess):
    """A review service in the test's process, which starts much faster than a subprocess."""

    async def start(self) -> EmbeddedReview:
        file = self.state / "review.yaml"
        settings = config.load_config(file) if file.exists() else config.ReviewConfig()
        self._stack = AsyncExitStack()
        serving = local.serve(self.state, settings, int(self._port), self.state / "sidecar.token")
        self.link = await self._stack.enter_async_context(serving)
        self.url = self.link.url
        self._port = self.url.rpartition(":")[2]
        return self

    async def stop(self) -> int:
        await self._stack.aclose()
        return 0

    __aenter__ = start


class LoopbackResolver(dict[str, str]):
    """Resolves each unlisted name under .test to 127.0.0.1."""

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, "127.0.0.1" if name.endswith(".test") else default)


class ProxySidecar:
    """`client` is an httpx client with the sidecar as its proxy. `run_command` sets the variables of `outgate run`."""

    sidecar: Sidecar
    port: int
    client: httpx.AsyncClient

    def __init__(
        self,
        directory: Path,
        review: ReviewProcess,
        backend: SecretBackend,
        resolve: Mapping[str, str],
        **settings: Any,
    ) -> None:
        self.directory = directory
        self.review = review
        self.resolve = LoopbackResolver(resolve)
        self.ca_file = directory / "trust" / trust_config.CA_BUNDLE_FILE
        self._backend = backend
        self._generation = 0
        self._settings = SidecarSettings(
            policy="test",
            state_dir=str(directory / "sidecar"),
            trust_dir=str(directory / "trust"),
            review=review.link,
            **settings,
        )

    async def start(self, spec: dict) -> None:
        self._stack = AsyncExitStack()
        self.sidecar = Sidecar(self._settings, self._backend, self.resolve)
        await self._stack.enter_async_context(self.sidecar.run())
        self.apply_policy(spec)
        assert await self.sidecar.wait_for_leases(20)
        self.port = self.sidecar.serve_as_proxy()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = await self._stack.enter_async_context(self.create_client())

    async def stop(self) -> None:
        await self._stack.aclose()

    async def stop_without_closing_record(self) -> None:
        """Stop cleanly, with `record_with_retry` stubbed. Unlike a crash, this runs all other shutdown code."""
        self.sidecar.session.record_with_retry = lambda event: None
        await self.stop()

    def apply_policy(self, spec: dict) -> None:
        """Apply `spec` as the policy's next generation, as the operator would."""
        self._generation += 1
        self.sidecar.feed.apply_envelope(build_local_envelope(load_spec(spec).spec, self._generation))

    def create_tls_context(self, *protocols: str) -> ssl.SSLContext:
        pem = self.ca_file.read_text()
        context = ssl.create_default_context(cadata=pem[: pem.index("-----END")] + "-----END CERTIFICATE-----")
        context.set_alpn_protocols(list(protocols or ["http/1.1"]))
        return context

    def create_client(self, **options: Any) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            proxy=self.url, verify=self.create_tls_context(), trust_env=False, timeout=30, **options
        )

    async def connect(
        self, authority: str, tls: ssl.SSLContext | None = None, sni: str | None = None
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Open a raw connection through the sidecar to `authority`, which is `host:port`."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self._stack.callback(writer.transport.abort)
        writer.write(f"CONNECT {authority} HTTP/1.1\r\n\r\n".encode())
        assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
        if tls is not None:
            await writer.start_tls(tls, server_hostname=sni or authority.rpartition(":")[0])
        return reader, writer

    def get_environment(self) -> dict[str, str]:
        return build_environment(self.sidecar.session.policy.spec, self.directory, self.url, self.port)

    async def run_command(
        self, *command: Any, input: bytes = b"", env: dict | None = None, **options: Any
    ) -> tuple[int, bytes, bytes]:
        """Return the exit status, stdout and stderr of `command`."""
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *map(str, command),
            env=self.get_environment() | (env or {}),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            **options,
        )
        try:
            stdout, stderr = await process.communicate(input)
        finally:
            if process.returncode is None:
                process.kill()
        return process.returncode, stdout, stderr

    async def get_events(self, event_type: type | None = None) -> list[Event]:
        """Wait until review has stored the whole journal, and return its events of `event_type`."""
        seq = self.sidecar.session.journal.seq
        await wait_until(lambda: self.sidecar.review.stored_seq >= seq, 60)
        return [
            record.body
            for record in self.review.read_records()
            if event_type is None or isinstance(record.body, event_type)
        ]


@asynccontextmanager
async def start_sidecar(
    directory: Path,
    spec: dict,
    *,
    secrets: dict | None = None,
    backend: SecretBackend | None = None,
    resolve: Mapping[str, str] | None = None,
    review_config: dict | None = None,
    task: Task | None = None,
    **settings: Any,
) -> AsyncIterator[ProxySidecar]:
    """`spec` is a policy's spec. Credentials come from `backend`, or else from `secrets`, by name."""
    backend = backend or create_file_backend(msgspec.json.encode(secrets or {"token": SECRET}))
    async with EmbeddedReview(directory / "review", review_config) as review:
        proxy = ProxySidecar(directory, review, backend, resolve or {}, task=task or Task(), **settings)
        await proxy.start(spec)
        try:
            yield proxy
        finally:
            await proxy.stop()
