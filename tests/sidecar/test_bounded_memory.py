"""Ordinary but heavy load succeeds in a cgroup with the chart's limit. `OUTGATE_TEST_THOROUGH` multiplies it by ten."""

import asyncio
import os
import sys
from collections import Counter

import pytest
import pytest_asyncio
from aiohttp import web

from tests.sidecar.test_resource_exhaustion import MEMORY_LIMIT
from tests.support.memory_cgroup import create_memory_cgroup
from tests.support.pod import run_pod

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]

SCALE = 10 if os.environ.get("OUTGATE_TEST_THOROUGH") else 1
DOCUMENT = b'{"email": "a@b.test", "text": "%b"}' % (b"lorem ipsum " * 1_250_000)
STREAM_COUNT = 500
# Arguments: the number of parallel requests, the path, and the size of a body. Prints each status, or exits at
# the first refusal.
CLIENT = """
import asyncio, resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
count, path, size, address = int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), socket.gethostbyname("api.test")
body = ('{"text": "\\N{ROCKET}%s"}' % ("x" * size)).encode() if size else b""
head = f"POST {path} HTTP/1.0\\r\\nHost: api.test\\r\\nContent-Type: application/json\\r\\nContent-Length: {len(body)}"

async def send_request(uploads):
    async with uploads:
        reader, writer = await asyncio.open_connection(address, 80)
        writer.writelines([head.encode(), b"\\r\\n\\r\\n", *([body] if body else [])])
        status = (await reader.readline()).split()[1].decode()
    if status != "200":
        sys.exit(await reader.read(2**20))
    while await reader.read(2**20):
        pass
    print(status)

async def main():
    uploads = asyncio.Semaphore(320)
    await asyncio.gather(*(send_request(uploads) for _ in range(count)))

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def cgroup():
    with create_memory_cgroup(int(MEMORY_LIMIT.removesuffix("Mi")) * 2**20) as instance:
        yield instance


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pod(cgroup):
    all_streams_open = asyncio.Barrier(STREAM_COUNT)

    async def handle_request(request):
        while await request.content.readany():
            pass
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        if request.path == "/streams":
            await response.write(b" ")
            async with asyncio.timeout(120):
                await all_streams_open.wait()
        for offset in range(0, len(DOCUMENT) if request.path in ("/redact", "/vouches") else 0, 2**18):
            await response.write(DOCUMENT[offset : offset + 2**18])
        return response

    fields = {"redact": {"redact": ["$.email"]}, "vouches": {"vouches": ["$.email"]}}
    fields |= {"when": {"when": "has(body.text)"}, "streams": {"when": "has(body.text)"}}
    common = {"hosts": ["http://api.test"], "methods": ["POST"], "class": "read"}
    rules = [{"name": name, "paths": [f"/{name}"], **common, **extra} for name, extra in fields.items()]
    async with run_pod({"http": rules}, sidecar_launcher=cgroup.launcher) as instance:
        await instance.external.serve(80, handle_request)
        yield instance


@pytest.mark.parametrize(
    ("path", "count", "body_bytes"),
    [
        ("/redact", 32 * SCALE, 0),
        ("/vouches", 32 * SCALE, 0),
        ("/when", 2 * SCALE, 32_000_000),
        ("/streams", STREAM_COUNT, 100_000 * SCALE),
    ],
)
async def test_parallel_requests_all_succeed_within_the_memory_limit(pod, cgroup, path, count, body_bytes):
    client = asyncio.create_task(pod.check_output(sys.executable, "-c", CLIENT, count, path, body_bytes))
    peak_bytes = 0
    while not client.done():
        peak_bytes = max(peak_bytes, cgroup.get_anonymous_bytes())
        await asyncio.sleep(0.005)
    print(f"{path}: peak {peak_bytes >> 20} MiB")
    assert cgroup.count_killed_processes() == 0
    assert Counter(client.result().split()) == {"200": count}
    assert " ERROR " not in pod.log.read_text()
