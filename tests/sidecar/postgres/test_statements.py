"""Statements from real drivers, through the sidecar, to a real server."""

import asyncio
import io

import asyncpg
import psycopg
import pytest
from psycopg import errors

from outgate import events
from tests.support.credentials import create_root_backend, generate_unique_name
from tests.support.prerequisites import wait_until
from tests.support.shop_database import PASSWORD, build_spec

SLEEP = {"functions": ["pg_sleep"]}


async def fetch_rows(connection, sql, *parameters, **options):
    return await (await connection.execute(sql, parameters or None, **options)).fetchall()


async def test_refusal_is_an_sql_error_and_the_connection_stays_usable(deployment, database):
    await deployment.start()
    connection = await deployment.connect_psycopg()
    for sql, error in [
        ("DROP TABLE orders", errors.InsufficientPrivilege),
        ("SELECT * FROM payroll", errors.InsufficientPrivilege),
        ("SELECT o.leak FROM orders o", errors.InsufficientPrivilege),
        ("SELECT 1; DELETE FROM orders", errors.InsufficientPrivilege),
        ("SET ROLE postgres", errors.InsufficientPrivilege),
        ("SELEC 1", errors.SyntaxError),
        ("SELECT 1" + "+1" * 30000, errors.ProgramLimitExceeded),
        ("SELECT missing FROM orders", errors.UndefinedColumn),
    ]:
        with pytest.raises(error):
            await connection.execute(sql)
        assert await fetch_rows(connection, "SELECT item FROM orders WHERE id = %s", 2) == [("ink",)]
    assert await fetch_rows(connection, "SELECT current_user") == [("agent",)]
    refusal = (await deployment.proxy.get_events(events.Refused))[0]
    assert (refusal.target, refusal.reason) == (f"postgres://{database.authority}/shop DROP TABLE orders", "no-rule")


async def test_refusal_aborts_the_transaction_like_any_error(deployment, database):
    await deployment.start(database.create_write_rule())
    connection = await deployment.connect_psycopg(autocommit=False)
    await connection.execute("DELETE FROM orders")
    with pytest.raises(errors.InsufficientPrivilege):
        await connection.execute("DELETE FROM payroll")
    with pytest.raises(errors.InFailedSqlTransaction):
        await connection.execute("SELECT 1")
    await connection.commit()
    assert await fetch_rows(connection, "SELECT count(*) FROM orders") == [(3,)]


@pytest.mark.parametrize("permits_writes", [False, True])
async def test_server_enforces_a_read_as_read_only(deployment, database, permits_writes):
    rule = database.create_rule(tables=["public.wiping_view"])
    await deployment.start(rule, *[database.create_write_rule()] * permits_writes)
    connection = await deployment.connect_psycopg()
    prefixes = ["", "BEGIN READ WRITE;", "BEGIN; SET TRANSACTION READ WRITE;", "BEGIN; SELECT 1; COMMIT AND CHAIN;"]
    prefixes += ["SET default_transaction_read_only = off; COMMIT;", "BEGIN; SAVEPOINT a; SELECT 1; ROLLBACK TO a;"]
    for prefix in prefixes + ["BEGIN; DELETE FROM orders;"] * permits_writes:
        with pytest.raises(errors.ReadOnlySqlTransaction):
            await connection.execute(f"{prefix} SELECT * FROM wiping_view")
        await connection.execute("ROLLBACK")
    assert database.fetch_column("SELECT salary FROM payroll") == ["SALARY-9"]


async def test_pipeline_mixes_reads_and_writes_and_is_atomic(deployment, database):
    await deployment.start(database.create_write_rule())
    connection = await deployment.connect_psycopg()

    async def run_pipeline(order_id, last_sql):
        async with connection.pipeline():
            await connection.execute("SELECT * FROM orders WHERE id = %s", [order_id])
            await connection.execute("INSERT INTO orders VALUES (%s, 'new')", [order_id], prepare=True)
            await connection.execute(last_sql)

    await run_pipeline(4, "SELECT * FROM orders")
    with pytest.raises(errors.InsufficientPrivilege):
        await run_pipeline(5, "SELECT * FROM payroll")
    with pytest.raises(errors.DivisionByZero):
        await run_pipeline(6, "SELECT 1 / 0")
    assert connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    assert database.fetch_column("SELECT id FROM orders WHERE item = 'new'") == [4]


async def test_copy_cursors_and_prepared_statements(deployment, database):
    await deployment.start(database.create_write_rule())
    connection = await deployment.connect_asyncpg()
    await connection.copy_records_to_table("orders", records=[(index, "x" * 100) for index in range(10, 5010)])
    await connection.copy_from_table("orders", output=(output := io.BytesIO()))
    assert output.getvalue().count(b"\n") == 5003
    await connection.executemany("DELETE FROM orders WHERE id = $1", [(1,), (2,)])
    async with connection.transaction():
        assert len([row async for row in connection.cursor("SELECT id FROM orders", prefetch=999)]) == 5001
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await connection.copy_from_table("payroll", output=output)

    other = await deployment.connect_psycopg(autocommit=False)
    await other.execute("PREPARE find(int) AS SELECT item FROM orders WHERE id = $1")
    assert await fetch_rows(other, "EXECUTE find(3)") == [("pad",)]
    async with other.cursor("named") as cursor:
        await cursor.execute("SELECT id FROM orders ORDER BY id")
        assert await cursor.fetchmany(2) == [(3,), (10,)]
    with pytest.raises(errors.UniqueViolation):
        async with other.cursor().copy("COPY orders FROM STDIN") as copy:
            await copy.write_row((3, "duplicate"))
    await other.rollback()
    assert await fetch_rows(other, "SELECT 1") == [(1,)]


async def test_cancel_reaches_a_running_and_a_held_statement(deployment, database):
    await deployment.start(database.create_rule(**SLEEP), database.create_write_rule(effect="approve"))
    connection = await deployment.connect_psycopg()
    for sql, is_started in [
        (
            "SELECT pg_sleep(60)",
            lambda: database.fetch_column("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"),
        ),
        ("DELETE FROM orders", deployment.proxy.review.list_pending),
    ]:
        statement = asyncio.create_task(connection.execute(sql))
        await wait_until(is_started)
        await connection.cancel_safe()
        with pytest.raises(errors.QueryCanceled):
            await statement
    assert await fetch_rows(connection, "SELECT count(*) FROM orders") == [(3,)]


async def test_card_shows_the_statement_and_its_binary_parameters(deployment, database):
    await deployment.start(database.create_rule(), database.create_write_rule(effect="approve"))
    connection = await deployment.connect_asyncpg()
    statement = asyncio.create_task(connection.execute("UPDATE orders SET item = $1 WHERE id = $2", "quill", 3))
    card = await deployment.proxy.review.wait_for_card()
    assert "UPDATE orders SET item = $1" in repr(card)
    assert "$1 = 'quill', $2 = '3'" in repr(card).replace("\\'", "'")
    assert database.fetch_column("SELECT item FROM orders WHERE id = 3") == ["pad"]
    await deployment.proxy.review.submit_vote(card["id"])
    assert await statement == "UPDATE 1"


async def test_row_limit_covers_results_cursors_copy_and_returning(deployment, database):
    await deployment.start(database.create_write_rule(maxRows=2))
    connection = await deployment.connect_psycopg()
    assert len(await fetch_rows(connection, "SELECT * FROM orders LIMIT 2")) == 2
    for sql in [
        "SELECT * FROM orders",
        "DELETE FROM orders RETURNING id",
        "BEGIN; DECLARE c CURSOR FOR SELECT * FROM orders; FETCH 2 c; FETCH 1 c",
    ]:
        with pytest.raises(errors.ProgramLimitExceeded, match="at most 2 rows"):
            await connection.execute(sql)
        await connection.execute("ROLLBACK")
    with pytest.raises(asyncpg.ProgramLimitExceededError):
        await (await deployment.connect_asyncpg()).copy_from_table("orders", output=io.BytesIO())
    assert database.fetch_column("SELECT count(*) FROM orders") == [3]


async def test_denied_column_is_not_quoted_by_an_error(deployment, database):
    await deployment.start(database.create_write_rule(denyColumns=["public.customers.ssn"]))
    connection = await deployment.connect_psycopg()
    with pytest.raises(errors.CheckViolation) as error:
        await connection.execute("UPDATE customers SET note = 'bad'")
    assert "SSN" not in str(error.value)


async def test_password_and_token_in_rows_are_masked_and_framing_survives(deployment, database):
    database.admin.execute("INSERT INTO orders VALUES (8, %s), (9, %s)", [PASSWORD, "xoxb-1234567890-" + "aB3" * 10])
    await deployment.start()
    rows = await fetch_rows(await deployment.connect_psycopg(), "SELECT item FROM orders WHERE id > 7 ORDER BY id")
    assert rows[0] == ("*" * len(PASSWORD),)
    assert "aB3" not in rows[1][0]


async def test_settings_come_from_the_task_of_each_transaction(deployment, database):
    rule = database.create_rule(tables=["public.tickets"], settings={"app.tenant": "{task.tenant}"})
    await deployment.start(rule)
    connection = await deployment.connect_psycopg()
    with pytest.raises(errors.InsufficientPrivilege, match="task parameter"):
        await connection.execute("SELECT title FROM tickets")
    for tenant in "ab":
        token = await deployment.issue_token(params={"tenant": tenant})
        async with connection.transaction():
            await connection.execute(f"SET LOCAL outgate.task = '{token}'")
            assert await fetch_rows(connection, "SELECT title FROM tickets") == [(f"of {tenant}",)]
        assert token not in repr(await deployment.proxy.get_events())
    for sql in ["SELECT title FROM tickets", "SET app.tenant = 'a'", "SELECT set_config('app.tenant', 'a', false)"]:
        with pytest.raises(errors.InsufficientPrivilege):
            await connection.execute(sql)


async def test_startup_cannot_change_the_role_or_the_database(deployment):
    await deployment.start()
    for options in [{"options": "-c role=postgres"}, {"dbname": "postgres"}, {"replication": "database"}]:
        with pytest.raises(psycopg.OperationalError, match="Outgate refused"):
            await deployment.connect_psycopg(**options)


async def test_audit_mode_sends_no_unmatched_statement_with_the_credential(deployment):
    await deployment.start(spec={"mode": "audit"})
    with pytest.raises(errors.InsufficientPrivilege):
        await (await deployment.connect_psycopg()).execute("SELECT * FROM payroll")


async def test_policy_edit_that_permits_writes_applies_to_an_open_connection(deployment, database):
    await deployment.start()
    connection = await deployment.connect_psycopg()
    deployment.proxy.apply_policy(build_spec(database.create_write_rule()))
    assert (await connection.execute("DELETE FROM orders")).rowcount == 3


async def test_lease_that_ends_is_replaced_with_no_failed_query(deployment, database, vault):
    mount = generate_unique_name()
    vault.mount(mount, "database")
    url = database.get_admin_url()
    vault.write(f"{mount}/config/shop", plugin_name="postgresql-database-plugin", connection_url=url, allowed_roles="*")
    creation = """CREATE ROLE "{{name}}" LOGIN PASSWORD '{{password}}' IN ROLE agent"""
    vault.write(f"{mount}/roles/support", db_name="shop", creation_statements=creation, default_ttl=4, max_ttl=4)
    source = {"mount": mount, "path": "creds/support", "key": "password", "dynamic": {}}
    credential = {"name": "db", "vault": source, "inject": {"postgres": {"usernameKey": "username"}}}
    await deployment.start(spec={"credentials": [credential]}, backend=create_root_backend(vault))
    connection = await deployment.connect_asyncpg()
    await connection.execute("SET TIME ZONE 'Asia/Tokyo'")
    statement = await connection.prepare("SELECT current_user, current_setting('timezone') FROM orders LIMIT 1")
    first_role, _ = await statement.fetchrow()

    async def query_until_role_is_dropped():
        assert (await statement.fetchrow())[1] == "Asia/Tokyo"
        return first_role not in database.fetch_column("SELECT rolname FROM pg_roles")

    await wait_until(query_until_role_is_dropped)
    assert (await statement.fetchrow())[0] != first_role
