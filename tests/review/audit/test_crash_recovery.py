import asyncio
import itertools
import random
import shutil
import signal
from contextlib import suppress

import aiohttp
import pytest

from outgate import events
from outgate.pod import ServiceEndpoint
from outgate.records.verifier import VerificationReport
from tests.support import subprocesses
from tests.support.prerequisites import reserve_port, wait_until
from tests.support.records import export_and_verify
from tests.support.sidecar import EmbeddedReview
from tests.support.upstream import UpstreamServer


@pytest.mark.timeout(400)
@pytest.mark.parametrize("kill_count", [20, pytest.param(100, marks=pytest.mark.lengthy)])
async def test_every_forwarded_write_is_recorded_across_kills_under_load(tmp_path, kill_count):
    """A "pod" kill also deletes the sidecar's disk, leaving only the records that review had stored."""
    rng, numbers = random.Random(7), itertools.count()
    targets = rng.sample(["sidecar"] * 30 + ["pod"] * 25 + ["review"] * 30 + ["both"] * 15, kill_count)
    state, disk, port = tmp_path / "review", tmp_path / "sidecar", reserve_port()
    link = ServiceEndpoint(f"http://127.0.0.1:{port}", str(state / "token"))

    async def send_requests(method):
        while True:
            with suppress(aiohttp.ClientError, OSError):
                proxy = f"http://127.0.0.1:{sidecar.port}"
                async with http.request(method, f"{url}/{next(numbers)}", proxy=proxy) as response:
                    await response.read()
            await asyncio.sleep(0.002)

    def list_writes():
        return [request.target for request in upstream.requests if request.method == "POST"]

    async with UpstreamServer() as upstream, aiohttp.ClientSession() as http:
        url = f"http://127.0.0.1:{upstream.port}"
        write = {"name": "write", "hosts": [url], "methods": ["POST"], "class": "write"}
        spec = {"http": [{"name": "read", "hosts": [url]}, write]}
        review = await subprocesses.ServiceProcess().start(subprocesses.run_review, state, port)
        sidecar = await subprocesses.ServiceProcess().start(subprocesses.run_sidecar, disk, link, spec)
        workers = [asyncio.create_task(send_requests(method)) for method in ["GET", *["POST"] * 4]]
        try:
            for target in targets:
                before = len(list_writes())
                await wait_until(lambda before=before: len(list_writes()) > before + 4)
                await asyncio.sleep(rng.uniform(0, 0.01))
                processes = {"review": [review], "both": [review, sidecar]}.get(target, [sidecar])
                assert set(await asyncio.gather(*(process.stop(signal.SIGKILL) for process in processes))) == {
                    -signal.SIGKILL
                }
                if target == "pod":
                    shutil.rmtree(disk)
                if review in processes:
                    await review.start(subprocesses.run_review, state, port)
                if sidecar in processes:
                    await sidecar.start(subprocesses.run_sidecar, disk, link, spec)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
            await sidecar.stop(signal.SIGTERM)
            await review.stop(signal.SIGTERM)

    async with EmbeddedReview(state) as stored:
        report, records = await export_and_verify(stored), stored.read_records()
    recorded = {record.body.target for record in records if isinstance(record.body, events.Intent)}
    assert len(list_writes()) > 4 * kill_count
    assert {f"POST {url}{path}" for path in list_writes()} - recorded == set()
    assert isinstance(report, VerificationReport)
    lost_pods = targets.count("pod")
    assert (report.chains, report.unclosed, report.records) == (lost_pods + 1, lost_pods, len(records))
