"""One session cannot fill review's storage for the others."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from alembic import command, config
from prometheus_client import REGISTRY

from outgate.pod import ServiceEndpoint
from outgate.wire import review as wire
from outgate_review.audit import retention
from outgate_review.db import sqlite, tables
from outgate_review.keyring import get_time_micros
from outgate_review.sidecars import link_handler, quota
from outgate_sidecar.credentials.backend_factories import create_empty_backend
from tests.support.prerequisites import wait_until
from tests.support.records import export_and_verify, make_read_intent
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import LinkClosedError, make_card
from tests.support.sidecar import ProxySidecar
from tests.support.upstream import UpstreamServer

CAPACITY_BYTES = 10**6
SMALL_CAPACITY = {"capacityGiB": CAPACITY_BYTES / 2**30}


@pytest.fixture(autouse=True)
def _short_intervals(monkeypatch):
    monkeypatch.setattr(quota, "MEASURE_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(link_handler, "QUOTA_BACKOFF_SECONDS", 0.05)


@pytest.fixture(autouse=True)
def disk(monkeypatch):
    """SQLite's volume."""
    disk = SimpleNamespace(total=2**40, free=2**40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(used=disk.total - disk.free, free=disk.free))
    return disk


async def wait_for_free_ratio(fraction):
    await wait_until(lambda: abs(REGISTRY.get_sample_value("outgate_review_storage_free_ratio") - fraction) < 0.015)


def make_sized_event(fraction):
    return make_read_intent("/" + "x" * int(fraction * CAPACITY_BYTES))


@on_both_databases
async def test_session_over_quota_is_stopped_and_other_sessions_continue(install, monkeypatch, caplog):
    review = await install.start_replica(audit=SMALL_CAPACITY | {"retention": "1d"})
    hostile, other = await review.connect_sidecar(pod="hostile"), await review.connect_sidecar()
    await hostile.record_events(make_sized_event(0.75))
    await wait_for_free_ratio(0.25)
    assert (await review.connect_sidecar(pod="hostile")).status.lease == 900

    await hostile.record_events(make_sized_event(0.07))
    await wait_for_free_ratio(0.18)
    await hostile.record_events(make_read_intent())
    await hostile.receive_message(wire.SessionStatus, lease=0)
    assert "agents/hostile holds" in caplog.text

    await hostile.record_events(make_sized_event(0.05))
    await wait_for_free_ratio(0.13)
    with pytest.raises(LinkClosedError, match="nearly full"):
        await hostile.record_events(make_read_intent())
    again = await review.connect_sidecar(pod="hostile")
    assert (again.status.lease, again.seq) == (0, 4)
    with pytest.raises(LinkClosedError, match="nearly full"):
        await again.submit_card(make_card())

    await other.record_events(make_read_intent())
    await other.submit_card(make_card())
    assert (await review.connect_sidecar(pod=other.session)).status.lease == 900
    assert (await export_and_verify(review)).records == 5

    monkeypatch.setattr(retention, "get_time_micros", lambda: get_time_micros() + 36 * 3600 * 10**6)
    await retention.apply_retention(review.context)
    await wait_for_free_ratio(1)
    assert (await review.connect_sidecar(pod="hostile")).status.lease == 900


@on_both_databases
async def test_default_configuration_stops_only_the_large_session(install, monkeypatch, disk):
    monkeypatch.setattr(quota, "DEFAULT_CAPACITY_BYTES", CAPACITY_BYTES)
    monkeypatch.setattr(quota, "DEFAULT_SESSION_FLOOR_BYTES", CAPACITY_BYTES // 20)
    review = await install.start_replica()
    large, small = await review.connect_sidecar(), await review.connect_sidecar()
    await small.record_events(make_read_intent())
    await large.record_events(make_sized_event(1.1))
    disk.total, disk.free = CAPACITY_BYTES, CAPACITY_BYTES // 20
    await wait_for_free_ratio(0.05)
    assert [(await review.connect_sidecar(pod=sidecar.session)).status.lease for sidecar in (large, small)] == [0, 900]


async def test_cards_count_toward_quota_and_capacity_defaults_to_volume_size(review, disk):
    hostile, other = await review.connect_sidecar(), await review.connect_sidecar()
    await hostile.submit_card(make_card(body=bytes(CAPACITY_BYTES // 2)))
    disk.total, disk.free = CAPACITY_BYTES, CAPACITY_BYTES // 10
    await wait_for_free_ratio(0.1)
    assert [(await review.connect_sidecar(pod=sidecar.session)).status.lease for sidecar in (hostile, other)] == [
        0,
        900,
    ]


async def test_real_sidecar_stops_without_unrecorded_actions_and_resumes_when_space_is_free(
    install, tmp_path, disk, monkeypatch
):
    review = await install.start_replica()
    install.auth.register_pod("pod", "agents", "test")
    (tmp_path / "token").write_text("pod")
    disk.total = disk.free = 10_000
    monkeypatch.setattr(sqlite, "MAX_RESERVE_BYTES", 0)
    async with UpstreamServer() as upstream:
        url = f"http://127.0.0.1:{upstream.port}"
        proxy = ProxySidecar(
            tmp_path,
            SimpleNamespace(link=ServiceEndpoint(review.url, str(tmp_path / "token"))),
            create_empty_backend(),
            {},
        )
        await proxy.start({"http": [{"name": "read", "hosts": [url], "methods": ["GET"]}]})

        async def responds_with(status):
            await asyncio.sleep(0.05)
            return (response := await proxy.client.get(url)).status_code == status and response.headers

        async def count_records(query):
            return len((await review.call_ok("GET", f"/v1/records?{query}"))["entries"])

        await wait_until(lambda: responds_with(200))
        disk.free = 1900
        assert (await wait_until(lambda: responds_with(503)))["Outgate-Reason"] == "lease-lapsed"
        await proxy.sidecar.review.wait_until_stored(proxy.sidecar.session.journal.seq)
        assert await count_records("decision=allowed") == len(upstream.requests)
        disk.free = 100
        await wait_for_free_ratio(0.01)
        await responds_with(503)
        await wait_until(lambda: not proxy.sidecar.review.is_up)
        disk.free = 10_000
        await wait_until(lambda: responds_with(200))
        await proxy.stop()
    assert (await export_and_verify(review)).records == proxy.sidecar.session.journal.seq


@on_both_databases
async def test_migration_backfills_session_sizes(install):
    review = await install.start_replica()
    sidecar, _ = await review.connect_sidecar(), await review.connect_sidecar()
    await sidecar.record_events(make_sized_event(0.1))
    await sidecar.record_events(make_read_intent())
    size_query = sa.select(tables.sessions.c.bytes).order_by(tables.sessions.c.bytes)
    async with review.database.write() as tx:
        counted = await tx.fetch_rows(size_query)
        await tx.connection.exec_driver_sql("ALTER TABLE sessions DROP COLUMN bytes")
        await tx.connection.exec_driver_sql("UPDATE alembic_version SET version_num = '0001'")
        settings = config.Config(attributes={"connection": tx.connection.sync_connection})
        settings.set_main_option("script_location", "outgate_review.db:migrations")
        await tx.connection.run_sync(lambda _: command.upgrade(settings, "0002"))
        assert await tx.fetch_rows(size_query) == counted
    assert counted[0].bytes == 0 < 0.1 * CAPACITY_BYTES < counted[1].bytes
    assert (await export_and_verify(review)).records == 2
