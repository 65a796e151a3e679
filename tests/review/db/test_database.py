import asyncio
import sqlite3
from contextlib import aclosing, closing, suppress

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from prometheus_client import REGISTRY
from yarl import URL

from outgate import events
from outgate.wire import review as wire
from outgate_review.approvals.bodies import EXCERPT_BYTES
from outgate_review.db import approvals, postgres, tables
from outgate_review.db.postgres import PostgresDatabase
from outgate_review.db.sqlite import SqliteDatabase
from outgate_review.errors import StartupError
from outgate_review.keys import RootKey, generate_key
from tests.support.prerequisites import reserve_port, wait_until
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import LinkClosedError, make_card


@on_both_databases
async def test_replicas_that_start_together_migrate_to_the_schema_that_the_code_uses(install):
    review, _ = await asyncio.gather(install.start_replica(), install.start_replica())
    async with review.database.read() as tx:
        drift = await tx.connection.run_sync(lambda c: compare_metadata(MigrationContext.configure(c), tables.metadata))
    assert drift == []


async def test_a_database_that_cannot_be_used_is_refused_with_the_cause(install, tmp_path):
    await (await install.start_replica()).stop()
    with closing(sqlite3.connect(install.database)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    (tmp_path / "text.db").write_text("not a database, and longer than a header " * 9)
    with pytest.raises(StartupError, match="not a database"):
        SqliteDatabase(tmp_path / "text.db")
    for database, cause in (
        (SqliteDatabase(install.database), "newer Outgate"),
        (PostgresDatabase(lambda: f"postgresql://u:hunter2@127.0.0.1:{reserve_port()}/d"), "Connect"),
        (PostgresDatabase(lambda: "mysql://u:hunter2@127.0.0.1/d"), "postgresql"),
    ):
        async with aclosing(database):
            with pytest.raises(StartupError, match=cause) as refused:
                await database.migrate()
        assert "hunter2" not in str(refused.value)


async def test_body_is_encrypted_at_rest_and_returned_complete(install, review):
    body = b"the customer list " * 2000 + b"\xff\x00"
    id = await (await review.connect_sidecar()).submit_card(make_card(body=body))
    assert await review.call_ok("GET", f"/v1/approvals/{id}/body") == body
    assert (await review.get_card(id))["body"] == {
        "text": body[:EXCERPT_BYTES].decode(),
        "shown": EXCERPT_BYTES,
        "kept": len(body),
    }
    on_disk = b"".join(file.read_bytes() for file in install.database.parent.glob("review.db*"))
    assert id.encode() in on_disk
    assert b"customer list" not in on_disk


def test_body_decrypts_only_with_its_key_and_approval_id():
    keys = RootKey(generate_key())
    stored = keys.encrypt("a", b"body")
    assert (keys.decrypt("a", stored), keys.decrypt("b", stored)) == (b"body", None)
    assert RootKey(generate_key()).decrypt("a", stored) is None


@on_both_databases
async def test_body_is_deleted_after_retention_and_card_remains(install):
    review = await install.start_replica(bodyRetention="1ms")
    sidecar = await review.connect_sidecar()
    old, fresh = (
        await sidecar.submit_card(make_card({"expiresAfter": "1ms"}, body=b"old")),
        await sidecar.submit_card(make_card(body=b"new")),
    )

    async def is_deleted():
        return (await review.call_api("GET", f"/v1/approvals/{old}/body"))[0] == 410

    await wait_until(is_deleted)
    assert [(await review.get_card(old))[field] for field in ("body", "bodySize")] == [None, 3]
    assert (await review.get_card(fresh))["body"]["text"] == "new"


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_replica_recovers_from_stalled_database_connections(install, monkeypatch):
    direct, database_url, stalled = await install.start_replica(), URL(install.database), set()
    writers = []

    async def copy(reader, writer):
        writers.append(writer)
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                if writer not in stalled:
                    writer.write(data)
        writer.close()

    async def relay(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection(database_url.host, database_url.port)
        await asyncio.gather(copy(reader, upstream_writer), copy(upstream_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        install.database = str(database_url.with_port(server.sockets[0].getsockname()[1]))
        relayed = await install.start_replica()
        sidecar = await relayed.connect_sidecar()
        monkeypatch.setattr(postgres, "TIMEOUT_SECONDS", 0.5)
        stalled.update(writers)
        await direct.lock()
        await sidecar.receive_message(wire.SessionStatus, locked=True)
        monkeypatch.undo()
        await direct.unlock()
        await sidecar.receive_message(wire.SessionStatus, locked=False)
        await relayed.stop()


async def test_a_replica_that_cannot_read_its_database_renews_no_lease_and_acknowledges_nothing(install):
    review = await install.start_replica(lease="300ms")
    sidecar = await review.connect_sidecar()
    async with review.database.write() as tx:
        for table in ("locks", "records"):
            await tx.connection.exec_driver_sql(f"ALTER TABLE {table} RENAME TO broken_{table}")
    assert (await review.call_api("GET", "/v1/locks"))[0] == 503
    await asyncio.sleep(0.5)
    status_count = len(sidecar.list_unread(wire.SessionStatus))
    await asyncio.sleep(0.4)
    await sidecar.send(sidecar.seal_events(events.Closed()))
    with pytest.raises(LinkClosedError, match="could not store"):
        await sidecar.receive_message(wire.RecordsAck)
    assert len(sidecar.list_unread(wire.SessionStatus)) == status_count


async def test_resolved_approval_is_counted_only_if_its_transaction_commits(review):
    id = await (await review.connect_sidecar(namespace="rollback")).submit_card(make_card())

    def get_count():
        labels = {"agent_namespace": "rollback", "status": "denied"}
        return REGISTRY.get_sample_value("outgate_review_approvals_total", labels) or 0

    async def deny_approval(tx):
        await approvals.resolve_approval(tx, await approvals.get_approval(tx, id), events.ApprovalStatus.DENIED, "")

    initial_count = get_count()
    with suppress(RuntimeError):
        async with review.database.write() as tx:
            await deny_approval(tx)
            raise RuntimeError
    assert get_count() == initial_count
    async with review.database.write() as tx:
        await deny_approval(tx)
    assert get_count() == initial_count + 1
