import asyncio
import ipaddress
from contextlib import suppress

import dns.edns
import dns.message
import dns.rcode
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.loader.documents import load_spec
from outgate_sidecar.net import dns as dns_server
from outgate_sidecar.net import synthetic_addresses
from outgate_sidecar.net.dns import build_response
from outgate_sidecar.net.synthetic_addresses import SyntheticAddressMap
from tests.support.prerequisites import wait_until
from tests.support.upstream import read_until_closed

SEARCH = ["agents.svc.cluster.local", "svc.cluster.local", "cluster.local"]
POLICY = load_spec(
    {"tcp": [{"name": "db", "hosts": ["redis.data.svc.cluster.local:6379", "db.example.com:5432"], "class": "write"}]}
)


def answer_query(packet, address_map):
    return (response := build_response(packet, address_map)) and response.to_wire(prefer_truncation=True)


def send_query(address_map, name, record_type="A"):
    return dns.message.from_wire(answer_query(dns.message.make_query(name, record_type).to_wire(), address_map))


def resolve_address(address_map, name):
    return send_query(address_map, name).answer[0][0].address


@pytest.mark.parametrize(
    ("queried_name", "expected_host"),
    [
        ("db.example.com", "db.example.com"),
        ("DB.example.com.agents.svc.cluster.local", "db.example.com"),
        ("unlisted.example.org.agents.svc.cluster.local", "unlisted.example.org"),
        ("redis.data.agents.svc.cluster.local", "redis.data.svc.cluster.local"),
        ("redis.data.svc.cluster.local.agents.svc.cluster.local", "redis.data.svc.cluster.local"),
        ("queue.agents.svc.cluster.local", "queue.agents.svc.cluster.local"),
    ],
)
def test_address_maps_to_the_name_without_the_search_domain(queried_name, expected_host):
    address_map = SyntheticAddressMap(SEARCH)
    assert address_map.get_host(resolve_address(address_map, queried_name), POLICY) == expected_host


def test_address_from_before_a_restart_maps_to_its_rule_host():
    address = resolve_address(SyntheticAddressMap(SEARCH), "db.example.com.agents.svc.cluster.local")
    assert SyntheticAddressMap(SEARCH).get_host(address, POLICY) == "db.example.com"


def test_addresses_are_distinct_global_and_bounded_in_count():
    address_map = SyntheticAddressMap(SEARCH)
    addresses = [address_map.allocate_address(f"h{number}.test") for number in range(2 * synthetic_addresses.MAX_NAMES)]
    assert (
        len(set(addresses[-synthetic_addresses.MAX_NAMES :]))
        == len(address_map._names_by_address)
        == synthetic_addresses.MAX_NAMES
    )
    assert all(ipaddress.ip_address(address).is_global for address in addresses)


@pytest.mark.parametrize("record_type", ["AAAA", "TXT", "SRV", "HTTPS"])
def test_other_record_types_get_an_empty_noerror_response(record_type):
    response = send_query(SyntheticAddressMap(SEARCH), "db.example.com", record_type)
    assert (response.rcode(), response.answer) == (dns.rcode.NOERROR, [])


@given(st.binary(max_size=24), st.integers(0, 30))
def test_corrupted_query_is_answered_or_dropped(noise, offset):
    packet = dns.message.make_query("a.test", "A").to_wire()
    corrupted = packet[:offset] + noise + packet[offset + len(noise) :]
    response = answer_query(corrupted, SyntheticAddressMap(SEARCH))
    assert response is None or response[:2] == corrupted[:2]


def test_least_recent_name_is_evicted_and_answers_carry_the_ttl(monkeypatch):
    monkeypatch.setattr(synthetic_addresses, "MAX_NAMES", 2)
    address_map = SyntheticAddressMap(SEARCH)
    first, second, _, third = (resolve_address(address_map, f"{name}.test") for name in "abac")
    assert [address_map.get_host(address, POLICY) for address in (first, second, third)] == ["a.test", second, "c.test"]
    assert send_query(address_map, "a.test").answer[0].ttl == dns_server.TTL_SECONDS


@pytest.mark.parametrize("excess_bytes", [0, 1])
def test_query_over_the_size_limit_is_dropped(excess_bytes):
    def encode_query(padding):
        option = dns.edns.GenericOption(65001, bytes(padding))
        return dns.message.make_query("a.test", "A", options=[option]).to_wire(max_size=4096)

    assert (
        answer_query(
            encode_query(dns_server.MAX_QUERY_BYTES + excess_bytes - len(encode_query(0))), SyntheticAddressMap(SEARCH)
        )
        is None
    ) == excess_bytes


async def test_dns_over_tcp_limits_client_count_and_duration(monkeypatch):
    datagrams, server = await dns_server.DnsServer(SyntheticAddressMap(SEARCH)).listen("127.0.0.1", 0)
    writers = []

    async def connect_client():
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writers.append(writer)
        return reader, writer

    async def is_query_answered():
        reader, writer = await connect_client()
        writer.write(dns.message.make_query("a.test", "A").to_wire(prepend_length=True))
        with suppress(ConnectionResetError):
            return await reader.read(1) != b""
        return False

    with monkeypatch.context() as patch:
        patch.setattr(dns_server, "TCP_TIMEOUT_SECONDS", 0.05)
        assert await read_until_closed((await connect_client())[0], 9) == b""
    monkeypatch.setattr(dns_server, "MAX_TCP_CLIENTS", 2)
    assert [await is_query_answered() for _ in range(3)] == [True, True, False]
    writers[1].close()
    await wait_until(is_query_answered)
    for endpoint in (*writers, datagrams, server):
        endpoint.close()
