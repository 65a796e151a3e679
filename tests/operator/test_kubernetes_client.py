"""The shared client sends the current token, directly to the API server."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from outgate_kubernetes.client import ApiError, KubernetesClient
from tests.support.pki import Pki
from tests.support.prerequisites import reserve_port


@pytest.fixture
async def client(tmp_path):
    async def echo_authorization(request):
        return web.json_response({"authorization": request.headers["Authorization"]})

    (tmp_path / "token").write_text("first\n")
    async with RawTestServer(echo_authorization) as server:
        url = f"http://127.0.0.1:{server.port}"
        client = KubernetesClient(url, Pki(tmp_path).file, tmp_path / "token", timeout=30, max_connections=1)
        yield client
        await client.close()


async def test_a_rotated_token_is_sent_with_the_next_request(client, tmp_path):
    assert await client.call("GET", "/") == {"authorization": "Bearer first"}
    (tmp_path / "token").write_text("second")
    assert await client.call("GET", "/") == {"authorization": "Bearer second"}


async def test_a_missing_token_file_is_an_api_error(client, tmp_path):
    (tmp_path / "token").unlink()
    with pytest.raises(ApiError, match="token"):
        await client.call("GET", "/")


async def test_proxy_variables_are_ignored(client, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{reserve_port()}")
    monkeypatch.setenv("no_proxy", "other.test")
    assert await client.call("GET", "/") == {"authorization": "Bearer first"}
