import logging
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.sidecar import SECRET, start_sidecar
from tests.support.sshd import KEY, get_shared_sshd
from tests.support.upstream import UpstreamServer

TOKEN = {"name": "token", "vault": {"mount": "hidden-kv", "path": "hidden/path", "key": "hidden-key"}}


class AgentFixture:
    """A sidecar with an HTTP upstream at `url` and an SSH upstream."""

    def __init__(self, proxy, upstream, sshd):
        self.proxy, self.upstream, self.sshd = proxy, upstream, sshd
        self.client, self.review = proxy.client, proxy.review
        self.url = f"http://api.test:{upstream.port}"

    def create_rule(self, name="api", **fields):
        return {"name": name, "hosts": [self.url], "methods": ["*"], "class": "write", "credential": "token", **fields}

    def apply_policy(self, **spec):
        credentials = [TOKEN | {"inject": {"bearer": {}}}, KEY]
        self.proxy.apply_policy({"vault": {"role": "hidden-role"}, "credentials": credentials, **spec})

    @asynccontextmanager
    async def connect_mcp(self, url="http://outgate.internal/mcp", headers=None, **options):
        """Yield the official SDK's client, connected through the sidecar."""
        async with (
            httpx2.AsyncClient(
                proxy=self.proxy.url,
                verify=self.proxy.create_tls_context(),
                trust_env=False,
                timeout=60,
                headers=headers,
            ) as http,
            Client(streamable_http_client(url, http_client=http), **options) as client,
        ):
            yield client

    async def call_tool(self, tool, **arguments):
        """Return the call's `is_error` and structured content."""
        async with self.connect_mcp() as client:
            result = await client.call_tool(tool, arguments)
        return result.is_error, result.structured_content


@pytest.fixture
async def agent(tmp_path, caplog):
    sshd = get_shared_sshd()
    async with (
        UpstreamServer() as upstream,
        start_sidecar(tmp_path, {}, secrets={"token": SECRET, **sshd.secrets}) as proxy,
    ):
        instance = AgentFixture(proxy, upstream, sshd)
        instance.apply_policy(http=[instance.create_rule()])
        yield instance
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []
