"""A link that drops packets, and so may fail to deliver a lock."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from yarl import URL

from outgate_review.sidecars import link_handler as review_link
from outgate_sidecar.credentials.backend_factories import create_empty_backend
from outgate_sidecar.links import connection, lease
from tests.support.prerequisites import wait_until
from tests.support.sidecar import EmbeddedReview, ProxySidecar
from tests.support.tcp_relay import TcpRelay
from tests.support.upstream import UpstreamServer, wait_forever


@pytest.fixture
async def pod(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_TIMEOUT_SECONDS", 0.45)
    monkeypatch.setattr(review_link, "KEEPALIVE_SECONDS", 0.05)
    async with (
        EmbeddedReview(tmp_path / "review") as review,
        TcpRelay(URL(review.url).port) as relay,
        UpstreamServer() as upstream,
    ):
        url = f"http://127.0.0.1:{upstream.port}"
        proxy = ProxySidecar(
            tmp_path,
            SimpleNamespace(link=replace(review.link, url=relay.url)),
            create_empty_backend(),
            {},
            grace_seconds=1,
        )
        await proxy.start({"http": [{"name": "read", "hosts": [url], "methods": ["GET"]}]})
        await wait_until(lambda: proxy.sidecar.review.stored_seq)

        async def get_reason(path="/"):
            return (await proxy.client.get(url + path)).headers.get("Outgate-Reason")

        async def drop_packets():
            relay.is_silent = True
            await wait_until(lambda: proxy.sidecar.session.silent_links)

        yield SimpleNamespace(**locals())
        await proxy.stop()


async def test_silence_stops_new_and_open_reads_and_lock_arrives_afterwards(pod, monkeypatch):
    monkeypatch.setattr(lease, "SILENT_LEASE_SECONDS", 0.2)
    pod.upstream.routes["/open"] = wait_forever
    open_read = asyncio.create_task(pod.get_reason("/open"))
    await wait_until(lambda: pod.upstream.requests)
    await pod.drop_packets()
    assert (await pod.get_reason(), await open_read, len(pod.upstream.requests)) == ("lease-lapsed", "lease-lapsed", 1)

    [lock] = await pod.review.call_ok("POST", "/v1/lock", {"namespace": ""})
    assert [session["id"] for session in lock["unreached"]["sessions"]] == [pod.proxy.sidecar.session.id]
    pod.relay.is_silent = False
    pod.relay.reset_connections()

    async def is_reached():
        return not (await pod.review.call_ok("GET", "/v1/locks"))[0]["unreached"]["count"]

    await wait_until(is_reached)
    assert await pod.get_reason() == "locked"


@pytest.mark.parametrize("recovery", ["reconnects", "is-refused"])
async def test_read_waits_during_silence_and_passes_once_review_responds(pod, monkeypatch, recovery):
    monkeypatch.setattr(lease, "SILENT_LEASE_SECONDS", 30)
    await pod.drop_packets()
    read = asyncio.create_task(pod.get_reason())
    await wait_until(lambda: pod.relay.connection_count > 1)
    assert not (await asyncio.wait([read], timeout=0.1))[0]
    pod.relay.is_silent = False
    pod.relay.reset_connections() if recovery == "reconnects" else pod.relay.close()
    assert await read is None


async def test_reset_followed_by_unanswered_connection_counts_as_silence(pod, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "SILENT_LEASE_SECONDS", 0)
    pod.relay.reset_connections()
    await pod.drop_packets()
    assert await pod.get_reason() == "lease-lapsed"


async def test_stall_of_the_sidecar_is_not_silence(pod):
    time.sleep(2 * connection.SILENCE_TIMEOUT_SECONDS)
    await asyncio.sleep(2 * connection.SILENCE_TIMEOUT_SECONDS)
    assert (await pod.get_reason(), pod.relay.connection_count) == (None, 1)
