"""The benchmark pod: real capture rules, Vault and review, and an unmodified sidecar."""

import gzip
import json
import os
import random
import re
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from bench.proxies.peers import HOST, NONO, PEERS, configure_nono, make_nginx_command
from bench.proxies.process_stats import get_cpu_seconds
from outgate import trust_config
from outgate.task import Task
from tests.support.credentials import grant_vault_access
from tests.support.pod import AS_SIDECAR, SIDECAR_ID, Pod
from tests.support.pod_network import EXTERNAL_ADDRESS
from tests.support.prerequisites import require_program, wait_until
from tests.support.review import ReviewProcess
from tests.support.vault import KubernetesApiServer, VaultServer

MIB = 2**20
# The port of the streaming upstream in `clients`.
STREAM_PORT = 8443
SECRET = f"sk-{secrets.token_urlsafe(36)}"
REGISTRY_HOST = "registry.test"
RELEASE = "Outgate 0.1.0"
RECIPIENT = "customer-7@example.com"


class Proxy(NamedTuple):
    url: str
    pid: int
    curl_options: tuple[str, ...] = ()

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])


def make_json(size: int) -> bytes:
    """Return `size` bytes of JSON text that resembles an API response."""
    generator = random.Random(size)
    words = ["".join(generator.choices("etaoinshrdlucmfwykbvp", k=generator.randint(2, 9))) for _ in range(2000)]
    items = (
        {"id": generator.getrandbits(40), "title": " ".join(generator.choices(words, k=12))}
        for _ in range(size // 80 + 1)
    )
    return json.dumps(list(items)).encode()[:size]


def make_headers(count: int) -> list[tuple[str, str]]:
    """Return `count` headers like those that SDKs and APIs add."""
    return [(f"X-Service-Field-{number}", secrets.token_hex(2 + number)) for number in range(count)]


def make_policy(rules: int = 50) -> dict:
    """Return a spec with `rules` rules, ten per host. The rules that match the benchmark's requests come last."""
    filler_rules = [
        {"name": f"other-{n}", "hosts": [HOST if n < 4 else f"service-{n // 10}.test"], "paths": [f"/v{n}/items/*"]}
        for n in range(rules - 6)
    ]
    post = {"methods": ["POST"], "class": "read"}
    measured_rules = {
        "when": {"paths": ["/when"], **post, "when": "body.to.endsWith('@example.com')"},
        "mcp": {"paths": ["/mcp"], "mcp": {"tools": ["search"]}, "class": "read"},
        "mail": {"paths": ["/mail"], "methods": ["POST"], "class": "disclose", "guard": ["$.to"]},
        "write": {"paths": ["/write"], "methods": ["POST"], "class": "write"},
        "streams": {"hosts": [f"{HOST}:{STREAM_PORT}"], "upgrade": True, "class": "read"},
        "plain": {
            "paths": ["/files/**", "/post", "/sink"],
            "methods": ["GET", "POST"],
            "class": "read",
            "labels": ["internal"],
        },
    }
    source = {"mount": "kv", "path": "bench", "key": "key"}
    return {
        "serviceAccounts": ["bench"],
        "vault": {"role": "bench"},
        "credentials": [{"name": "api", "vault": source, "inject": {"bearer": {}}}],
        "http": filler_rules
        + [{"name": name, "hosts": [HOST], "credential": "api", **rule} for name, rule in measured_rules.items()],
    }


class BenchEnvironment:
    def __init__(self, stack: AsyncExitStack, pod: Pod) -> None:
        self._stack = stack
        self.pod = pod
        self.identity = pod.pki.issue_certificate(HOST, REGISTRY_HOST, "127.0.0.1")
        self.upstream_root = self.create_directory("upstream")
        self.peers: dict[str, Proxy] = {}
        self.release: BenchEnvironment | None = None

    @property
    def outgate(self) -> Proxy:
        return Proxy(f"https://{HOST}", self.pod.sidecar.pid)

    def create_tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.pod.trust / trust_config.CA_BUNDLE_FILE)

    def create_directory(self, name: str) -> Path:
        (directory := self.pod.directory / name).mkdir()
        os.chown(directory, SIDECAR_ID, SIDECAR_ID)
        return directory

    async def start_upstream(self) -> None:
        """Start nginx. For `HOST` it responds with 401 unless the request has the secret, so a proxy must inject it."""
        root = self.upstream_root
        (root / "files").mkdir()
        (root / "files/1k").write_bytes(make_json(1024))
        (root / "files/64k").write_bytes(make_json(65536))
        (root / "files/packed.gz").write_bytes(gzip.compress(make_json(65536)))
        (root / "files/100m").write_bytes(make_json(4 * MIB) * 25)
        with (root / "files/2g").open("wb") as huge:
            huge.truncate(2048 * MIB)
        more_headers = " ".join(f'add_header {name} "{value}";' for name, value in make_headers(20))
        server = f"""
            access_log off; default_type application/json; open_file_cache max=16;
            server {{ listen unix:{root}/sink; return 200; }}
            server {{
                listen {EXTERNAL_ADDRESS}:443 ssl backlog=4096; root {root};
                ssl_certificate {self.identity}; ssl_certificate_key {self.identity};
                if ($http_authorization != "Bearer {SECRET}") {{ return 401; }}
                location /files/1k/ {{ try_files /files/1k =404; }}
                location = /files/headed {{ try_files /files/1k =404; {more_headers} }}
                location /files/ {{ gzip_static always; }}
                location /npm/ {{ gzip_static always; }}
                location = /files/listing {{ etag off; max_ranges 0; }}
                location = /v1/messages {{ proxy_pass http://unix:{root}/model; proxy_buffering off;
                    proxy_http_version 1.1; client_body_buffer_size 1m; }}
                location = /sink {{ proxy_pass http://unix:{root}/sink; proxy_pass_request_body off;
                    proxy_set_header Content-Length ""; }}
                location / {{ return 200 '{{"jsonrpc":"2.0","id":1,"result":{{"text":"{"x" * 980}"}}}}'; }}
            }}
            server {{
                listen {EXTERNAL_ADDRESS}:443 ssl; server_name {REGISTRY_HOST}; root {root}; gzip_static always;
                ssl_certificate {self.identity}; ssl_certificate_key {self.identity};
            }}"""
        await self.pod.external.start_server(443, *make_nginx_command(root, server))

    async def start_model_server(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        """Serve /v1/messages with `handler`, behind nginx."""
        runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.05)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.UnixSite(runner, self.upstream_root / "model").start()

    async def start_peer(self, name: str, **options: int) -> None:
        """Start a peer proxy with the sidecar's uid, which bypasses the capture rules. Clients reach it without NAT."""
        port = 9000 + len(self.peers)
        directory = self.create_directory(name)
        shutil.copy(self.identity, directory / "identity.pem")
        configure = configure_nono if name == NONO else PEERS[name]
        command = configure(directory, port, directory / "identity.pem", self.pod.pki.file, SECRET, **options)
        process = subprocess.Popen(
            [*self.pod.sidecar_namespace.nsenter_command, *AS_SIDECAR, "--pdeathsig=KILL", *command],
            stdout=subprocess.DEVNULL,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        reverse_proxy_options = ("--cacert", str(self.pod.pki.file), "--connect-to", f"::127.0.0.1:{port}")
        curl_options = ("--config", str(directory / "curlrc")) if name == NONO else reverse_proxy_options
        self.peers[name] = Proxy(f"https://127.0.0.1:{port}", process.pid, curl_options)

        async def is_serving() -> bool:
            assert process.poll() is None, f"{name} exited"
            return not (await self.pod.run("curl", "-kf", *curl_options, f"https://{HOST}")).status

        await wait_until(is_serving, 30)

    def create_socket(self) -> socket.socket:
        """Create a socket in the agent's network namespace."""
        return self.pod.network.create_socket(socket.socket)

    async def run_load(self, proxy: Proxy, path: str, count: int, *options: object) -> float:
        """Send `count` requests with h2load, assert that all succeed, and return the proxy's CPU seconds."""
        before = get_cpu_seconds(proxy.pid)
        report = await self.pod.check_output(
            require_program("h2load"),
            f"-n{count}",
            "--connection-inactivity-timeout=20",
            "-H",
            f":authority: {HOST}",
            *options,
            *([proxy.url + path] if path else ["-B", proxy.url]),
        )
        cpu_used = get_cpu_seconds(proxy.pid) - before
        assert re.search(rf"\b{count} succeeded.*\nstatus codes: {count} 2xx", report), report
        return cpu_used


@asynccontextmanager
async def start_environment(peers: Iterable[str] = ()) -> AsyncIterator[BenchEnvironment]:
    """The peer `RELEASE` runs in a pod of its own, from the source in $OUTGATE_RELEASE_SOURCE."""
    vault, kubernetes = VaultServer(), KubernetesApiServer()
    kubernetes.enable_vault_auth(vault, "kubernetes")
    vault.put_secret("bench", key=SECRET)
    grant_vault_access(vault, make_policy())
    async with AsyncExitStack() as stack:

        async def start_pod(*sidecar_launcher: str) -> BenchEnvironment:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outgate-bench-")))
            directory.chmod(0o755)
            pod = Pod(stack, directory, await stack.enter_async_context(ReviewProcess(directory / "review")))
            pod.sidecar_launcher = sidecar_launcher
            vault_link = kubernetes.create_vault_link(vault, "bench")
            await pod.start(make_policy(), vault_link, {"task": Task(f"Write to {RECIPIENT}.")})
            environment = BenchEnvironment(stack, pod)
            await environment.start_upstream()
            return environment

        environment = await start_pod()
        for name in peers:
            if name == RELEASE:
                source = os.environ["OUTGATE_RELEASE_SOURCE"]
                environment.release = await start_pod("env", f"PYTHONPATH={source}/core:{source}/sidecar:{source}/cli")
            else:
                await environment.start_peer(name)
        yield environment
