"""One pooled connection serves many tasks. Row-level security shows which task each statement was given to."""

import secrets
from contextlib import contextmanager

import msgspec
import pytest
from psycopg import errors

from outgate.secret import Secret
from outgate.task import Task
from outgate_sidecar.links.task_cache import CONVERSATION_ENTRY_KIND
from outgate_sidecar.session.task_handles import InboundRequest

QUERY = "SELECT title FROM tickets"
TRACE_IDS = {"a": "a" * 32, "b": "b" * 32}


class PooledConnection:
    def __init__(self, sidecar, connection):
        self.sidecar, self.connection = sidecar, connection

    async def create_task(self, tenant):
        task_id, entries = secrets.token_hex(16), self.sidecar.session.task_entries
        await self.sidecar.task_cache.load_task(task_id)
        entries.importers[CONVERSATION_ENTRY_KIND](task_id, b"", msgspec.json.encode(Task(params={"tenant": tenant})))
        return task_id

    @contextmanager
    def open_request(self, task_id, trace_id):
        with self.sidecar.session.task_handles.issue_handle(InboundRequest(task_id, trace_id, Secret(b"t"))) as handle:
            yield handle

    async def fetch_titles(self, sql=QUERY):
        return [title for (title,) in await (await self.connection.execute(sql)).fetchall()]

    async def assert_refused(self, sql=QUERY, match="task"):
        with pytest.raises(errors.Error, match=match):
            await self.connection.execute(sql)


@pytest.fixture
async def pool(deployment, database):
    rule = database.create_rule(tables=["public.tickets"], settings={"app.tenant": "{task.tenant}"})
    await deployment.start(rule, spec={"session": {"isolation": "perTask", "task": "required"}})
    return PooledConnection(deployment.proxy.sidecar, await deployment.connect_psycopg())


def format_comment(trace_id):
    return f"/*db_driver='psycopg',traceparent='00-{trace_id}-{'1' * 16}-01'*/"


async def test_traceparent_names_the_task_of_one_statement_while_its_request_is_open(pool):
    first, second = [await pool.create_task(tenant) for tenant in "ab"]
    with pool.open_request(first, TRACE_IDS["a"]), pool.open_request(second, TRACE_IDS["b"]):
        for tenant in "abab":
            assert await pool.fetch_titles(f"{QUERY} {format_comment(TRACE_IDS[tenant])}") == [f"of {tenant}"]
        await pool.assert_refused()
        # A value that the model wrote precedes the commenter's comment.
        condition = f"WHERE title <> $${format_comment(TRACE_IDS['b'])}$$"
        assert await pool.fetch_titles(f"{QUERY} {condition} {format_comment(TRACE_IDS['a'])};") == ["of a"]
        await pool.assert_refused(f"{QUERY} {condition}")
    await pool.assert_refused(f"{QUERY} {format_comment(TRACE_IDS['a'])}")


async def test_trace_id_that_two_tasks_share_names_neither(pool):
    first, second = [await pool.create_task(tenant) for tenant in "ab"]
    sql = f"{QUERY} {format_comment(TRACE_IDS['a'])}"
    with pool.open_request(first, TRACE_IDS["a"]):
        assert await pool.fetch_titles(sql) == ["of a"]
        with pool.open_request(second, TRACE_IDS["a"]):
            await pool.assert_refused(sql)
        await pool.assert_refused(sql)
    with pool.open_request(second, TRACE_IDS["a"]):
        await pool.assert_refused(sql)


async def test_set_local_names_the_task_of_one_transaction_and_overrides_traceparent(pool):
    first, second = [await pool.create_task(tenant) for tenant in "ab"]
    with pool.open_request(first, TRACE_IDS["a"]) as handle, pool.open_request(second, TRACE_IDS["b"]):
        for end in ("COMMIT", "ROLLBACK"):
            await pool.connection.execute(f"BEGIN; SET LOCAL outgate.task = '{handle}'")
            assert await pool.fetch_titles(f"{QUERY} {format_comment(TRACE_IDS['b'])}") == ["of a"]
            await pool.connection.execute(end)
            await pool.assert_refused()
            assert await pool.fetch_titles(f"{QUERY} {format_comment(TRACE_IDS['b'])}") == ["of b"]
        await pool.connection.execute(f"BEGIN; SET LOCAL outgate.task = '{handle}'")
    await pool.assert_refused(match="expired")
    await pool.connection.execute("ROLLBACK")


async def test_transaction_follows_each_statement_to_its_task(pool):
    first, second = [await pool.create_task(tenant) for tenant in "ab"]
    with pool.open_request(first, TRACE_IDS["a"]), pool.open_request(second, TRACE_IDS["b"]):
        async with pool.connection.transaction():
            for tenant in "ab":
                assert await pool.fetch_titles(f"{QUERY} {format_comment(TRACE_IDS[tenant])}") == [f"of {tenant}"]
