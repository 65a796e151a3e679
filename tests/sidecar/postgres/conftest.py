from contextlib import AsyncExitStack

import asyncpg
import psycopg
import pytest

from tests.support.shop_database import build_spec, get_fresh_database, start_database_sidecar
from tests.support.vault import vault_fixture  # noqa: F401


class DatabaseDeployment:
    def __init__(self, directory, database, stack):
        self._directory, self._database, self._stack = directory, database, stack

    async def start(self, *rules, spec=None, **options):
        spec = build_spec(*rules or [self._database.create_rule()], **spec or {})
        sidecar = start_database_sidecar(self._directory, self._database, spec, **options)
        self.proxy, self.url = await self._stack.enter_async_context(sidecar)

    async def issue_token(self, **task):
        request = {"workload": self.proxy.sidecar.session.state.workload, "task": task}
        return (await self.proxy.review.call_ok("POST", "/v1/tasks", request))["token"]

    async def connect_psycopg(self, **options):
        connection = await psycopg.AsyncConnection.connect(self.url, **{"autocommit": True} | options)
        self._stack.push_async_callback(connection.close)
        return connection

    async def connect_asyncpg(self, **options):
        connection = await asyncpg.connect(self.url, **options)
        self._stack.callback(connection.terminate)
        return connection


@pytest.fixture
def database():
    return get_fresh_database()


@pytest.fixture
async def deployment(tmp_path, database):
    async with AsyncExitStack() as stack:
        yield DatabaseDeployment(tmp_path, database, stack)
