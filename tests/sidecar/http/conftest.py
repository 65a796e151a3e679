import logging

import pytest

from tests.support.pki import Pki
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer

LONG_NAME = f"{'a' * 60}.{'b' * 9}.test"


class HttpFixture:
    """One TLS upstream at `url`, and a sidecar whose policy each test sets with `apply_rules`."""

    def __init__(self, proxy, upstream, pki):
        self.proxy, self.upstream, self.pki = proxy, upstream, pki
        self.authority = f"api.test:{upstream.port}"
        self.url = f"https://{self.authority}"
        self.client, self.review = proxy.client, proxy.review
        self.requests, self.routes = upstream.requests, upstream.routes

    def make_rule(self, name="api", **fields):
        """Return a rule for every method on the upstream, with the credential. A field set to None is omitted."""
        rule = {"name": name, "hosts": [self.authority], "methods": ["*"], "class": "read", "credential": "token"}
        rule |= {"upstreamCA": {"pem": self.pki.pem}, **{key.rstrip("_"): value for key, value in fields.items()}}
        return {key: value for key, value in rule.items() if value is not None}

    def make_spec(self, *rules, **spec):
        token = {"name": "token", "vault": {"mount": "kv", "path": "a", "key": "b"}, "inject": {"bearer": {}}}
        return {"vault": {"role": "test"}, "credentials": [token], "http": list(rules or [self.make_rule()]), **spec}

    def apply_rules(self, *rules, **spec):
        self.proxy.apply_policy(self.make_spec(*rules, **spec))

    async def restart(self, *rules):
        """Restart the sidecar, which applies the limits that it reads at startup."""
        await self.proxy.stop()
        await self.proxy.start(self.make_spec(*rules))
        self.client = self.proxy.client

    async def connect(self):
        return await self.proxy.connect(self.authority, self.proxy.create_tls_context())


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))


@pytest.fixture
async def http_env(tmp_path, pki, caplog):
    context = pki.create_server_context("api.test", "*.ex.test", "other.test", "127.0.0.1", LONG_NAME)
    async with UpstreamServer(context) as upstream, start_sidecar(tmp_path, {}) as proxy:
        fixture = HttpFixture(proxy, upstream, pki)
        fixture.apply_rules()
        yield fixture
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture(params=["HTTP/1.1", "HTTP/2"])
async def client(request, http_env):
    """A client in each version of HTTP."""
    async with http_env.proxy.create_client(http2=request.param == "HTTP/2") as http_client:
        assert (await http_client.get("https://outgate.internal/none")).http_version == request.param
        yield http_client
