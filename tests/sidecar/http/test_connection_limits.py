"""The limits on the agent's connections, and on the sidecar's upstream connections."""

import asyncio
import ssl
from contextlib import suppress

import pytest
from aiohttp import web

from outgate_sidecar import dispatcher, listener
from outgate_sidecar.http import pool
from outgate_sidecar.net import ca, dialer, tls
from tests.support.prerequisites import wait_until
from tests.support.sidecar import start_sidecar
from tests.support.upstream import read_until_closed, serve_script, wait_forever


async def get_certificate(http_env, host, context=None, sni=None):
    _, writer = await http_env.proxy.connect(f"{host}:443", context or http_env.proxy.create_tls_context(), sni)
    return writer.get_extra_info("peercert")


def make_client_hello(http_env):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        http_env.proxy.create_tls_context().wrap_bio(
            ssl.MemoryBIO(), outgoing, server_hostname="api.test"
        ).do_handshake()
    return outgoing.read()


async def test_connection_over_max_connections_is_closed_until_one_ends(http_env, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 2)
    (_, first), _ = [await http_env.connect() for _ in range(2)]

    async def try_connect():
        with suppress(ConnectionError, EOFError):
            return await http_env.connect()

    assert not await try_connect()
    first.close()
    await wait_until(try_connect)


async def test_connection_without_first_bytes_times_out(http_env, monkeypatch):
    monkeypatch.setattr(dispatcher, "FIRST_BYTES_TIMEOUT_SECONDS", 0.2)
    reader, _ = await http_env.proxy.connect(http_env.authority)
    assert await read_until_closed(reader) == b""


@pytest.mark.parametrize("sent_bytes", [50, None], ids=["in the hello", "after it"])
async def test_stalled_handshake_times_out(http_env, monkeypatch, sent_bytes):
    monkeypatch.setattr(tls, "HANDSHAKE_TIMEOUT_SECONDS", 0.2)
    reader, writer = await http_env.proxy.connect(http_env.authority)
    writer.write(make_client_hello(http_env)[:sent_bytes])
    await read_until_closed(reader, tls.HANDSHAKE_TIMEOUT_SECONDS + 10)


@pytest.mark.parametrize(("padding", "expected_host"), [(100, "other.test"), (140, "api.test")])
async def test_oversized_client_hello_falls_back_to_the_dialled_host(http_env, padding, expected_host):
    context = http_env.proxy.create_tls_context("http/1.1", *["p" * 249] * padding)
    context.check_hostname = False
    assert (await get_certificate(http_env, "api.test", context, "other.test"))["subjectAltName"] == (
        ("DNS", expected_host),
    )


async def test_certificate_cache_evicts_the_least_recently_used_host(http_env, monkeypatch):
    monkeypatch.setattr(ca, "MAX_CACHED_HOSTS", 2)
    await http_env.restart()
    serials = [(await get_certificate(http_env, f"{name}.test"))["serialNumber"] for name in "abbcba"]
    assert [serials.index(serial) for serial in serials] == [0, 1, 1, 3, 1, 5]


async def test_connect_times_out_on_an_unresponsive_upstream_proxy(tmp_path, monkeypatch):
    monkeypatch.setattr(dialer, "CONNECT_TIMEOUT_SECONDS", 0.1)
    spec = {"http": [{"name": "api", "hosts": ["api.test"]}]}
    async with (
        serve_script(wait_forever) as port,
        start_sidecar(tmp_path, spec, upstream_proxy=f"http://127.0.0.1:{port}") as proxy,
    ):
        response = await proxy.client.get("https://api.test/")
    assert (response.status_code, "no answer in" in response.text) == (502, True)


async def test_idle_upstream_connections_are_closed_over_the_count_or_timeout(http_env, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_CONNECTIONS", 2)
    transports, barrier = [], asyncio.Barrier(4)

    async def wait_at_barrier(request):
        transports.append(request.transport)
        await barrier.wait()
        return web.Response()

    def count_open():
        return sum(not transport.is_closing() for transport in transports)

    http_env.routes["/"] = wait_at_barrier
    await asyncio.gather(*(http_env.client.get(http_env.url) for _ in range(4)))
    await wait_until(lambda: count_open() == 2)
    monkeypatch.setattr(pool, "IDLE_TIMEOUT_SECONDS", 0.05)
    await wait_until(lambda: count_open() == 0)
