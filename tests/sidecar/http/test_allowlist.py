import asyncio
import itertools
import socket

import pytest

from tests.sidecar.http.conftest import LONG_NAME
from tests.support.prerequisites import require_program
from tests.support.upstream import UpstreamServer


async def get_status(connection, host, path="/"):
    reader, writer = connection
    writer.write(f"HEAD {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    return int((await reader.readuntil(b"\r\n\r\n"))[9:12])


@pytest.mark.parametrize(("effect", "status"), [("allow", 200), ("deny", 403)])
@pytest.mark.parametrize("host_header", ["API.Test.", "api.test.:{port}", "Api.Test:{port}"])
async def test_host_case_trailing_dot_and_port_do_not_change_the_decision(http_env, effect, status, host_header):
    deny = [{"name": "no", "hosts": ["api.test"], "effect": "deny"}] if effect == "deny" else []
    http_env.apply_rules(http_env.make_rule(), *deny)
    assert await get_status(await http_env.connect(), host_header.format(port=http_env.upstream.port)) == status


async def test_wildcard_excludes_its_apex_and_the_refusal_names_it(http_env):
    port = http_env.upstream.port
    http_env.apply_rules(http_env.make_rule(hosts=[f"*.ex.test:{port}"], networks=["127.0.0.0/8"]))
    assert (await http_env.client.get(f"https://a.ex.test:{port}")).status_code == 200
    assert "*.ex.test" in (await http_env.client.get(f"https://ex.test:{port}")).json()["detail"]


async def test_wildcard_refuses_an_unlisted_private_address(http_env):
    port = http_env.upstream.port
    http_env.apply_rules(http_env.make_rule(hosts=[f"*.ex.test:{port}"]))
    assert (await http_env.client.get(f"https://a.ex.test:{port}")).json()["reason"] == "private-address"
    assert http_env.requests == []


async def test_denied_cidr_covers_names_that_resolve_into_it(http_env):
    http_env.apply_rules(http_env.make_rule(), {"name": "no", "hosts": ["127.0.0.0/8"], "effect": "deny"})
    assert (await http_env.client.get(http_env.url)).json()["reason"] == "rule-denies"


async def test_review_and_sidecar_addresses_are_forbidden_under_any_name(http_env):
    for port in (http_env.review.url.rpartition(":")[2], http_env.proxy.port):
        hosts = [f"http://{host}:{port}" for host in ("127.0.0.1", "alias.test")]
        http_env.apply_rules(http_env.make_rule(hosts=hosts, credential=None))
        for host in hosts:
            assert (await http_env.client.get(f"{host}/v1/approvals")).json()["reason"] == "forbidden-address"


async def test_encoded_slash_is_forwarded_unchanged(http_env):
    http_env.apply_rules(http_env.make_rule(paths=["/pkg/**"]))
    assert await get_status(await http_env.connect(), "api.test", "/pkg/@scope%2Fname?a=%2f+b") == 200
    assert http_env.requests[0].target == "/pkg/@scope%2Fname?a=%2f+b"


@pytest.mark.parametrize(
    "path", ["/ok/../admin", "/ok/%2e%2e/admin", "/ok/..%2Fadmin", "/ok/..;/admin", "/ok/..\\admin"]
)
async def test_path_traversal_is_refused(http_env, path):
    http_env.apply_rules(http_env.make_rule(paths=["/ok/**"]))
    assert await get_status(await http_env.connect(), "api.test", path) == 403
    assert http_env.requests == []


async def test_sni_name_is_dialled_instead_of_the_original_address(http_env, pki):
    async with UpstreamServer(pki.create_server_context("api.test"), "127.0.0.2") as other_server:
        connection = await http_env.proxy.connect(
            f"127.0.0.2:{http_env.upstream.port}", http_env.proxy.create_tls_context(), "api.test"
        )
        assert await get_status(connection, "api.test") == 200
        http_env.apply_rules(http_env.make_rule(hosts=[f"api.test:{other_server.port}"]))
        connection = await http_env.proxy.connect(
            f"127.0.0.2:{other_server.port}", http_env.proxy.create_tls_context(), "api.test"
        )
        assert await get_status(connection, "api.test") == 502
    assert (len(http_env.requests), other_server.requests) == (1, [])


async def test_second_request_for_another_host_is_misdirected(http_env):
    http_env.apply_rules(http_env.make_rule(hosts=[http_env.authority, f"other.test:{http_env.upstream.port}"]))
    connection = await http_env.connect()
    assert [await get_status(connection, host) for host in ("api.test", "other.test")] == [200, 421]
    assert len(http_env.requests) == 1


@pytest.mark.parametrize("host", ["127.0.0.1", LONG_NAME])
async def test_certificate_verifies_for_an_ip_address_and_a_long_name(http_env, host):
    authority = f"{host}:{http_env.upstream.port}"
    http_env.apply_rules(http_env.make_rule(hosts=[authority]))
    assert await http_env.proxy.run_command(require_program("curl"), "-sSf", f"https://{authority}") == (0, b"ok", b"")


async def test_name_with_alternating_addresses_is_resolved_for_each_connection(http_env, monkeypatch):
    async def respond_and_close(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + writer.get_extra_info("sockname")[0].encode())
        writer.close()

    first = await asyncio.start_server(respond_and_close, "127.0.0.2", 0)
    port = first.sockets[0].getsockname()[1]
    second = await asyncio.start_server(respond_and_close, "127.0.0.3", port)
    addresses, getaddrinfo = itertools.cycle(["127.0.0.2", "127.0.0.3"]), socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest: getaddrinfo(next(addresses) if "rotating" in host else host, *rest)
    )
    http_env.apply_rules(http_env.make_rule(hosts=[f"http://rotating.example:{port}"]))
    async with first, second:
        bodies = [(await http_env.client.get(f"http://rotating.example:{port}")).text for _ in range(4)]
    assert bodies == ["127.0.0.2", "127.0.0.3"] * 2


async def test_audit_mode_forwards_unmatched_request_without_credential(http_env):
    async with UpstreamServer() as plain:
        url = f"http://api.test:{plain.port}"
        denied = {"name": "no", "hosts": [url], "paths": ["/no"], "effect": "deny"}
        http_env.apply_rules(http_env.make_rule(hosts=[url], paths=["/ruled"]), denied, mode="audit")
        statuses = [(await http_env.client.post(url + path)).status_code for path in ("/ruled", "/other", "/no")]
    assert statuses == [200, 200, 403]
    assert ["Authorization" in request.headers for request in plain.requests] == [True, False]
