"""Stock clients, with no password, including their own start-up and catalogue queries."""

import json
import os
import ssl
import sys
from pathlib import Path

import asyncpg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from outgate import events
from tests.support.prerequisites import require_program, reserve_port, wait_until
from tests.support.shop_database import PASSWORD, build_spec

PROGRAMS = Path(__file__).parent / "programs"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "outgate"
JDBC_DRIVER = Path("/usr/share/java/postgresql.jar")


async def run_client(deployment, *command, **options):
    status, stdout, stderr = await deployment.proxy.run_command(*command, **options)
    assert status == 0, stderr
    return stdout.decode()


async def test_psql(deployment, database):
    await deployment.start(database.create_write_rule())
    script = (
        b"\\l\n\\dt+\n\\d+ customers\n\\df\n\\dn\n\\di\n\\du\n\\copy orders from stdin\n7\tcap\n\\.\nTABLE orders;\n"
    )
    output = await run_client(
        deployment, require_program("psql"), "-Xv", "ON_ERROR_STOP=1", deployment.url, input=script
    )
    assert "customers_pkey" in output and "cap" in output


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_sqlalchemy_pool_with_reflection(deployment, database, driver):
    await deployment.start(database.create_write_rule())
    engine = create_async_engine(deployment.url.replace("postgresql", f"postgresql+{driver}"), pool_pre_ping=True)
    async with engine.begin() as connection:
        orders = await connection.run_sync(
            lambda sync: sqlalchemy.Table("orders", sqlalchemy.MetaData(), autoload_with=sync)
        )
        await connection.execute(orders.insert(), [{"id": 8, "item": "a"}, {"id": 9, "item": "b"}])
    async with engine.connect() as connection:
        assert await connection.scalar(sqlalchemy.select(sqlalchemy.func.count()).select_from(orders)) == 5
    await engine.dispose()


async def test_asyncpg_pool_with_type_introspection(deployment, database):
    database.admin.execute("CREATE TYPE mood AS ENUM ('calm')")
    await deployment.start()
    async with asyncpg.create_pool(deployment.url, min_size=1, max_size=1) as pool:
        for _ in range(2):
            assert await pool.fetchval("SELECT $1::mood[]", ["calm"]) == ["calm"]


async def test_node_postgres(deployment, database):
    modules = CACHE / "node-postgres" / "node_modules"
    if not modules.exists():
        pytest.skip("node-postgres is not installed")
    await deployment.start(database.create_write_rule())
    command = require_program("node"), PROGRAMS / "orders.cjs", deployment.url
    assert await run_client(deployment, *command, env={"NODE_PATH": str(modules)}) == "42501 ink\n"


async def test_jdbc(deployment, database):
    if not JDBC_DRIVER.exists():
        pytest.skip("the JDBC driver is not installed")
    await deployment.start(database.create_write_rule())
    url = "jdbc:" + deployment.url.replace("anyone@", "")
    command = require_program("java"), "-XX:TieredStopAtLevel=1", "-cp", JDBC_DRIVER, PROGRAMS / "Orders.java", url
    assert await run_client(deployment, *command) == "id item orders_pkey 42501 13\n"


async def test_run_forwards_a_local_port(deployment, database, tmp_path):
    await deployment.start()
    (tmp_path / "secrets.yaml").write_text(f"db: {PASSWORD}")
    policy = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "shop"}}
    (tmp_path / "policy.yaml").write_text(json.dumps(policy | {"spec": build_spec(database.create_rule())}))
    port = reserve_port()
    options = ["--secrets=secrets.yaml", "--resolve=db.test=127.0.0.1", f"--forward={port}={database.authority}"]
    psql = [require_program("psql"), "-XAtc", "SELECT count(*) FROM orders", f"postgresql://127.0.0.1:{port}/shop"]
    command = [sys.executable, "-m", "outgate_cli", "run", "--file=policy.yaml", *options, "--", *psql]
    assert await run_client(deployment, *command, cwd=tmp_path) == "3\n"


async def test_handshake_that_a_client_refuses_is_recorded(deployment):
    await deployment.start()
    with pytest.raises(ssl.SSLCertVerificationError):
        await deployment.connect_asyncpg(ssl=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    (refusal,) = await wait_until(lambda: deployment.proxy.get_events(events.Refused))
    assert refusal.reason == "handshake-refused"
