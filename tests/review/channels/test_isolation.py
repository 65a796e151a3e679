"""One channel's fault delays no other channel, and cannot exhaust review's memory."""

import asyncio
import gzip
import socket
import threading

import pytest
from aiohttp import web

from outgate_review.http_client import MAX_RESPONSE_BYTES, open_http_client
from tests.support.prerequisites import wait_until
from tests.support.review_channels import FakeSlack
from tests.support.review_sidecar import make_card
from tests.support.upstream import UpstreamServer


async def test_hung_channels_do_not_delay_a_healthy_one(install, receiver, monkeypatch):
    for module in ("service", "channels.outbox"):
        monkeypatch.setattr(f"outgate_review.{module}.SEND_TIMEOUT_SECONDS", 600)
    is_released = asyncio.Event()

    async def hang(_):
        await is_released.wait()
        return web.Response()

    async with UpstreamServer() as hung:
        hung.routes["/"] = hang
        webhook = {"url": f"http://127.0.0.1:{hung.port}/", "secretFile": receiver.secret_file}
        channels = [{"name": f"hung-{number}", "webhook": webhook, "floodAfter": 1000} for number in range(16)]
        review = await install.start_replica(
            channels=[*channels, {"name": "pager", "floodAfter": 1000, **receiver.settings}]
        )
        sidecar = await review.connect_sidecar()
        for channel in channels * 7:
            await sidecar.submit_card(make_card({"channel": channel["name"]}))
        await wait_until(lambda: len(hung.requests) >= 112)
        await sidecar.submit_card(make_card({"channel": "pager"}))
        await wait_until(lambda: receiver.events)
        is_released.set()


async def test_hung_name_lookups_do_not_delay_another_host(monkeypatch):
    is_released, get_addresses = threading.Event(), socket.getaddrinfo

    def resolve_to_loopback(host, *arguments):
        if host.startswith("hung"):
            is_released.wait(60)
        return get_addresses("127.0.0.1", *arguments)

    async with UpstreamServer() as server, open_http_client(20) as http:
        monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)

        async def get_status(host):
            async with http.get(f"http://{host}.test:{server.port}/") as response:
                return response.status

        hung_requests = asyncio.gather(*(get_status(f"hung-{number}") for number in range(40)))
        try:
            assert await asyncio.create_task(get_status("healthy")) == 200
        finally:
            is_released.set()
            await hung_requests


@pytest.mark.parametrize("is_compressed", [False, True])
async def test_oversized_response_fails_the_delivery_which_is_retried(install, tmp_path, caplog, is_compressed):
    body = b'{"ok":true,"padding":"%s"}' % (b"x" * 8 * MAX_RESPONSE_BYTES)
    async with FakeSlack(tmp_path) as slack:
        headers = {"Content-Encoding": "gzip"} if is_compressed else {}
        body = gzip.compress(body) if is_compressed else body
        slack.failures.append(web.Response(body=body, headers=headers, content_type="application/json"))
        review = await install.start_replica(channels=[{"name": "slack", **slack.settings}])
        await (await review.connect_sidecar()).submit_card(make_card({"channel": "slack"}))
        await wait_until(lambda: slack.messages)
    assert f"the response is over {MAX_RESPONSE_BYTES} bytes" in caplog.text
