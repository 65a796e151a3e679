"""Every protocol shares a late label before it delivers data, and reserves a shared `bytesOut` before it sends any."""

import asyncio
import os
from contextlib import closing, suppress
from unittest.mock import patch

import asyncssh
import msgspec
import psycopg
import pytest
from aiohttp import web

from outgate.reasons import Reason
from outgate_sidecar.credentials.backend_factories import create_file_backend
from outgate_sidecar.gate.action_context import ActionContext
from tests.review.shared_state.test_restrictions import delay_synchronization
from tests.review.shared_state.test_task_state import start_pods
from tests.support.prerequisites import wait_until
from tests.support.shop_database import PASSWORD, build_spec, forward_port, get_fresh_database
from tests.support.sshd import KEY, SshFixture, get_shared_sshd

STORE_READ = {"class": "read", "store": "notes", "trusted": True, "accepts": ["sensitive"]}
CHUNK, CHUNK_COUNT, BUDGET_BYTES = b"x" * 9_999 + b"\n", 10, 250_000
UPLOAD_BYTES = len(CHUNK) * CHUNK_COUNT
SHARED_BUDGET = {"session": {}, "budgets": [{"for": "policy", "per": "24h", "bytesOut": BUDGET_BYTES}]}


def build_ssh_spec(team, **fields):
    sshd = get_shared_sshd()
    team.backend = create_file_backend(msgspec.json.encode(sshd.secrets))
    return {"vault": {"role": "test"}, "credentials": [KEY], "ssh": [sshd.build_rule(**fields)]}


def build_postgres_spec(team, rule):
    team.backend = create_file_backend(msgspec.json.encode({"db": PASSWORD}))
    return build_spec(rule)


async def connect_ssh(pod):
    return await SshFixture(pod, get_shared_sshd()).connect()


async def connect_postgres(pod, shop):
    return await psycopg.AsyncConnection.connect(forward_port(pod, shop), autocommit=True)


class StoreRace:
    """`reader` and `sibling` are pods of one Job. A third pod labels the store while `reader` has a read open."""

    def __init__(self, team, monkeypatch):
        self._team, self._monkeypatch = team, monkeypatch

    async def start_pods(self, **spec):
        self.reader, self.sibling = await start_pods(self._team, session={}, job="batch", **spec)
        self._team.rules["remember"]["accepts"] = ["sensitive"]
        self._writer = await self._team.start_pod("writer")
        await self._writer.client.get("/customers/7")
        assert await self.get_sibling_refusal_reason() is None

    async def label_store(self):
        delay_synchronization(self.reader, self._monkeypatch)
        self._monkeypatch.setattr(self.reader.sidecar._shared_state, "report_usage", lambda: None)
        assert (await self._writer.client.post("/notes")).status_code == 200
        await wait_until(lambda: self.reader.sidecar._shared_state.get_store_labels("notes"))

    async def get_sibling_refusal_reason(self):
        return (await self.sibling.client.post("/log")).headers.get("Outgate-Reason")


@pytest.fixture
def race(team, monkeypatch):
    return StoreRace(team, monkeypatch)


async def test_late_label_reaches_other_pods_before_http_headers(team, race):
    async def serve_header(request):
        if request.method == "GET":
            await race.label_store()
        return web.Response(headers={"Note": "salary"})

    team.upstream.routes["/notes"] = serve_header
    await race.start_pods()
    assert (await race.reader.client.get("/notes")).headers["Note"] == "salary"
    assert await race.get_sibling_refusal_reason() == "flow-denies"


async def test_late_label_reaches_other_pods_before_postgres_rows(team, race):
    shop = get_fresh_database()
    await race.start_pods(**build_postgres_spec(team, shop.create_rule(**STORE_READ)))
    async with await connect_postgres(race.reader, shop) as connection:
        with shop.admin.transaction():
            shop.admin.execute("LOCK orders")
            query = asyncio.create_task(connection.execute("SELECT item FROM orders WHERE id = 1"))
            await wait_until(lambda: shop.fetch_column("SELECT pid FROM pg_locks WHERE NOT granted"))
            await race.label_store()
        assert await (await query).fetchall() == [("pen",)]
        assert await race.get_sibling_refusal_reason() == "flow-denies"


async def test_late_label_reaches_other_pods_before_sftp_data(team, race, tmp_path):
    (path := tmp_path / "note").write_text("salary")
    await race.start_pods(**build_ssh_spec(team, sftp={"read": [str(path)]}, **STORE_READ))
    async with await connect_ssh(race.reader) as client, client.start_sftp_client() as sftp, sftp.open(path) as file:
        await race.label_store()
        assert await file.read(6, 0) == "salary"
        assert await race.get_sibling_refusal_reason() == "flow-denies"


async def test_late_label_reaches_other_pods_before_an_exit_status(team, race, tmp_path):
    os.mkfifo(path := tmp_path / "note")
    command = f"grep -q salary {path}"
    await race.start_pods(**build_ssh_spec(team, commands=[command], **STORE_READ))
    with path.open("r+b", buffering=0) as fifo:
        async with await connect_ssh(race.reader) as client:
            process = await client.create_process(command, stdin=asyncssh.DEVNULL)
            await wait_until(lambda: race.reader.sidecar.gate.open_actions)
            await race.label_store()
            fifo.write(b"salary\n")
            assert (await process.wait()).exit_status == 0
            assert await race.get_sibling_refusal_reason() == "flow-denies"


async def assert_budget_is_shared(pods, upload_chunks, count_received_bytes):
    """One upload arrives complete. Of four concurrent ones after it, the budget covers one and a half."""
    await upload_chunks(pods[0])
    assert count_received_bytes() == UPLOAD_BYTES
    faults, close_context = [], ActionContext.close

    def record_fault(context, fault=None):
        faults.append(fault)
        close_context(context, fault)

    with patch.object(ActionContext, "close", record_fault):
        await asyncio.gather(*map(upload_chunks, pods * 2), return_exceptions=True)
    await wait_until(lambda: not any(pod.sidecar.gate.open_actions for pod in pods))
    assert count_received_bytes() <= BUDGET_BYTES
    assert Reason.BUDGET_SPENT in faults


async def test_tcp_streams_reserve_a_shared_budget(team):
    received = bytearray()

    async def receive_upload(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                received.extend(data)

    async def upload_chunks(pod):
        reader, writer = await pod.connect(authority)
        for _ in range(CHUNK_COUNT):
            writer.write(CHUNK)
            await asyncio.sleep(0.002)
        writer.write_eof()
        await reader.read()

    async with await asyncio.start_server(receive_upload, "127.0.0.1", 0) as server:
        authority = f"sink.test:{server.sockets[0].getsockname()[1]}"
        rule = {"name": "sink", "hosts": [authority], "class": "write", "trusted": True}
        pods = await start_pods(team, tcp=[rule], **SHARED_BUDGET)
        await assert_budget_is_shared(pods, upload_chunks, received.__len__)


@pytest.mark.parametrize("uses_sftp", [False, True], ids=["stdin", "sftp"])
async def test_ssh_streams_reserve_a_shared_budget(team, tmp_path, uses_sftp):
    (path := tmp_path / "sink").touch()
    command = f"dd status=none oflag=append conv=notrunc bs=64k of={path}"

    async def upload_chunks(pod):
        async with await connect_ssh(pod) as client:
            if uses_sftp:
                async with client.start_sftp_client() as sftp, sftp.open(path, "ab") as file:
                    for _ in range(CHUNK_COUNT):
                        await file.write(CHUNK)
            else:
                await client.run(command, input=CHUNK * CHUNK_COUNT, encoding=None, check=True)

    fields = {"sftp": {"write": [str(path)]}} if uses_sftp else {"commands": [command], "stdin": True}
    pods = await start_pods(team, **build_ssh_spec(team, trusted=True, **fields), **SHARED_BUDGET)
    await assert_budget_is_shared(pods, upload_chunks, lambda: path.stat().st_size)


async def test_postgres_copy_reserves_a_shared_budget(team):
    shop = get_fresh_database()

    async def upload_chunks(pod):
        async with await connect_postgres(pod, shop) as client, client.cursor().copy("COPY payroll FROM STDIN") as copy:
            for _ in range(CHUNK_COUNT):
                await copy.write(CHUNK)

    def count_received_bytes():
        return sum(shop.fetch_column("SELECT length(salary) + 1 FROM payroll WHERE salary LIKE 'x%'"))

    spec = build_postgres_spec(team, shop.create_write_rule(tables=["public.payroll"], trusted=True))
    await assert_budget_is_shared(await start_pods(team, **spec, **SHARED_BUDGET), upload_chunks, count_received_bytes)
