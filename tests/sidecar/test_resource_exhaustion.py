"""Resource exhaustion by the agent, against a real sidecar process with real capture rules."""

import sys
import textwrap
from pathlib import Path

import pytest
import pytest_asyncio
import yaml
from aiohttp import web

from tests.support.pod import run_pod
from tests.support.prerequisites import ROOT, wait_until

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]

MEMORY_LIMIT = yaml.safe_load((ROOT / "charts/outgate/values.yaml").read_text())["sidecar"]["resources"]["limits"][
    "memory"
]
PRELUDE = """
import contextlib, resource, socket, ssl, time
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
address, connections = socket.gethostbyname("api.test"), []

def flood(count, first_bytes, trust=None, with_tls=0):
    for number in range(count):
        with contextlib.suppress(OSError):
            connections.append(socket.create_connection((address, 443 if trust else 80)))
            connections[-1].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            if number < with_tls:
                connections[-1] = trust.wrap_socket(connections[-1], server_hostname="api.test")
            connections[-1].setblocking(False)
            connections[-1].send(first_bytes)
    time.sleep(1)
"""


async def handle_request(request):
    response = web.StreamResponse()
    await response.prepare(request)
    for _ in range(64 if request.path == "/large" else 0):
        await response.write(bytes(2**18))
    await response.write(b"ok")
    return response


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pod():
    rule = {"name": "api", "hosts": ["api.test", "http://api.test"], "methods": ["GET", "POST"], "class": "read"}
    async with run_pod(
        {"http": [{**rule, "name": "json", "paths": ["/json"], "when": "has(body.a)"}, rule]}
    ) as instance:
        await instance.external.serve(80, handle_request)
        await instance.external.serve(443, handle_request, instance.pki.create_server_context("api.test"))
        yield instance


@pytest.mark.parametrize(
    "attack",
    [
        "flood(10_000, b'GET / HT', ssl.create_default_context(), 2200)",
        "flood(3000, b'GET / HTTP/1.1\\r\\nA: ' + b'x' * 120_000)",
        "flood(2000, b'POST /json HTTP/1.1\\r\\nHost: api.test\\r\\nContent-Length: 999999\\r\\n\\r\\n'"
        " + bytes(400_000))",
        "flood(400, b'GET /large HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n')",
        """
        client = socket.socket(type=socket.SOCK_DGRAM)
        client.connect((address, 53))
        for number in range(1_000_000):
            client.send(b'..\\1\\0\\0\\1' + bytes(6) + b'\\x08h%07d\\4test\\0\\0\\1\\0\\1' % number)
        """,
    ],
    ids=["10,000 connections", "slow heads", "slow bodies", "no reading", "a million names"],
)
async def test_the_sidecar_stays_within_its_memory_limit_and_recovers(pod, attack):
    Path(f"/proc/{pod.sidecar.pid}/clear_refs").write_text("5")
    await pod.check_output(sys.executable, "-c", PRELUDE + textwrap.dedent(attack))
    peak = int(Path(f"/proc/{pod.sidecar.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    print(f"peak: {peak >> 10} MiB")
    assert peak >> 10 < int(MEMORY_LIMIT.removesuffix("Mi"))

    async def is_serving():
        return (await pod.run("curl", "-sm", "10", "https://api.test/")).stdout == "ok"

    await wait_until(is_serving, 60)
    assert " ERROR " not in pod.log.read_text()
