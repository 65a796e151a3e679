"""Clients under `outgate run`: the proxy's password, its port for the run's own user, and free loopback."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import aiohttp
import httpx
import pytest
import pytest_asyncio
from aiohttp import web
from yarl import URL

from outgate.loader.documents import load_spec
from outgate_cli.local_deployment import LocalConfig, start_deployment
from outgate_sidecar.credentials.backend_factories import create_empty_backend
from tests.clients.test_trust import PYTHON_CLIENTS, SCRIPTS
from tests.support.pki import Pki
from tests.support.pod_mirror import GREETING, PackageMirror
from tests.support.prerequisites import require_program, require_root, reserve_port
from tests.support.upstream import UpstreamServer

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUICK_CLIENTS = ("curl", "wget", "git", "requests", "node", "go")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    pki = Pki(directory / "pki")
    async with UpstreamServer() as named, UpstreamServer() as own:
        host = f"read.test:{(port := reserve_port())}"
        mirror = PackageMirror(f"https://{host}", directory / "mirror")
        await (runner := web.ServerRunner(web.Server(mirror.handle), shutdown_timeout=0.05)).setup()
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=pki.create_server_context("read.test")).start()
        spec = {
            "upstreamCA": {"pem": pki.pem},
            "http": [
                {"name": "git", "hosts": [host], "git": {"repos": ["git/crates", "git/acme/*"], "fetch": True}},
                {"name": "files", "hosts": [host]},
                {"name": "named", "hosts": [f"http://127.0.0.1:{named.port}"], "paths": ["/permitted"]},
            ],
        }
        config = LocalConfig("test", load_spec(spec).spec, create_empty_backend(), resolve={"read.test": "127.0.0.1"})
        async with AsyncExitStack() as stack:
            # The machine's own variables may name a registry or a proxy.
            with mock.patch.dict(os.environ, {"PATH": os.environ["PATH"]}, clear=True):
                deployment = await stack.enter_async_context(start_deployment(config))
            proxy_url = URL(deployment.environment["https_proxy"])
            yield SimpleNamespace(deployment=deployment, host=host, named=named, own=own, proxy_url=proxy_url)
        await runner.cleanup()


async def run_script(run, script, home, **variables):
    variables |= {"URL": f"https://{run.host}", "HOME": str(home), "PYTHON": sys.executable}
    environment = run.deployment.environment | variables
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec("sh", "-ec", script, env=environment, cwd=home, **pipes)
    return (await process.communicate())[0].decode(errors="replace")


@pytest.mark.parametrize(
    "client",
    [
        pytest.param(name, marks=() if name in QUICK_CLIENTS else pytest.mark.lengthy)
        for name in SCRIPTS
        if name != "openssl"
    ],
)
async def test_client_sends_the_password(run, tmp_path, client):
    program = "" if client in PYTHON_CLIENTS else require_program(client)
    # The machine's own settings for apt may name a proxy.
    (tmp_path / "apt.conf").write_text(
        Path(run.deployment.environment["APT_CONFIG"]).read_text() + 'Dir::Etc::Parts "/nonexistent";\n'
    )
    # Debian's cargo needs no toolchain in the home directory.
    script = f"PATH=/usr/bin:$PATH; {SCRIPTS[client]}" if client == "cargo" else SCRIPTS[client]
    output = await run_script(run, script, tmp_path, CLIENT=program, APT_CONFIG=str(tmp_path / "apt.conf"))
    assert GREETING in output


@pytest.mark.lengthy
async def test_java_needs_no_password(run, tmp_path):
    source = Path(__file__).with_name("programs") / "Fetch.java"
    output = await run_script(run, f"{require_program('java')} {source} $URL/hello", tmp_path)
    assert output.count(GREETING) == 2 and run.proxy_url.password not in output


async def test_ssh_reaches_the_policy_without_a_password(run, tmp_path):
    require_program("ssh")
    assert "no-rule" in await run_script(run, "ssh -n user@host.test true", tmp_path)


@pytest.mark.parametrize("password", [None, "", "wrong"])
async def test_request_without_the_password_gets_407(run, password):
    proxy_url = str(run.proxy_url.with_user(None) if password is None else run.proxy_url.with_password(password))
    async with httpx.AsyncClient(proxy=proxy_url, trust_env=False) as client:
        for url in (f"http://127.0.0.1:{run.named.port}/permitted", f"http://localhost:{run.own.port}"):
            assert (await client.get(url)).status_code == 407
        with pytest.raises(httpx.ProxyError, match="407"):
            await client.get(f"https://{run.host}")


async def test_ports_without_a_password_refuse_other_users(run, tmp_path):
    require_root()
    java_port = run.deployment.environment["JAVA_TOOL_OPTIONS"].rpartition("proxyPort=")[2].split()[0]
    forwarded_port = run.deployment.sidecar.listener.forward_port(0, "127.0.0.1", run.named.port)
    curl = f"curl -q -so /dev/null -w '%{{http_code}} ' http://127.0.0.1:{run.named.port}/permitted"
    commands = [f"{curl} -x 127.0.0.1:{java_port}", f"{curl} --noproxy '*' --connect-to :::{forwarded_port}"]
    for prefix, expected in (("", "200 200 "), ("setpriv --reuid=65534 ", "407 000 ")):
        assert await run_script(run, ";".join(prefix + command for command in commands), tmp_path) == expected


async def test_loopback_is_free_unless_a_rule_names_the_port_or_outgate_uses_it(run):
    review_url = run.deployment.sidecar.settings.review.url
    async with httpx.AsyncClient(proxy=str(run.proxy_url), trust_env=False) as client:
        for _ in range(2):
            assert (await client.get(f"http://127.0.0.1:{run.named.port}/permitted")).status_code == 200
            assert (await client.post(f"http://localhost:{run.own.port}/a?b", content=bytes(2**19))).status_code == 200
            for url in (f"http://127.0.0.1:{run.named.port}", f"http://localhost:{run.named.port}", review_url):
                assert (await client.get(url)).status_code == 403
        assert (await client.get(f"http://localhost:{reserve_port()}")).status_code == 502
    request = run.own.requests[-1]
    assert (request.target, len(request.body), "proxy-authorization" in request.headers) == ("/a?b", 2**19, False)


async def test_tunnel_and_websocket_reach_the_commands_own_server(run, tmp_path):
    async def echo_message(request):
        await (websocket := web.WebSocketResponse()).prepare(request)
        await websocket.send_str(await websocket.receive_str())
        await websocket.close()
        return websocket

    assert await run_script(run, f"curl -sS --proxytunnel http://app.localhost:{run.own.port}", tmp_path) == "ok"
    run.own.routes["/echo"] = echo_message
    async with aiohttp.ClientSession(proxy=run.proxy_url) as client:
        websocket = await client.ws_connect(f"http://127.0.0.1:{run.own.port}/echo")
        await websocket.send_str("text")
        assert await websocket.receive_str() == "text"
        await websocket.close()
