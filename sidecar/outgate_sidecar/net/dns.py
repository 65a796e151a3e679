"""The agent's DNS server. It forwards no name of the agent's, so a name cannot be used to exfiltrate data."""

import asyncio
from contextlib import suppress
from typing import Any, cast

import dns.exception
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from outgate.policy.hosts import normalize_host
from outgate_sidecar.net.service_records import Records, ServiceRecordResolver
from outgate_sidecar.net.synthetic_addresses import SyntheticAddressMap

TTL_SECONDS = 30
"""Limit: TTL of a DNS answer. Beyond it, the client queries again."""
MAX_QUERY_BYTES = 1232
"""Limit: A DNS query. Beyond it, the query is dropped."""
MAX_TCP_CLIENTS = 64
"""Limit: Concurrent DNS connections over TCP. Beyond it, a new connection is closed."""
TCP_TIMEOUT_SECONDS = 10.0
"""Limit: Duration of a DNS connection over TCP. Beyond it, the connection is closed."""
MAX_PENDING_QUERIES = 256
"""Limit: SRV and TXT queries over UDP that wait for a lookup. Beyond it, the query is dropped."""
_MAX_PLAIN_DATAGRAM_BYTES = 512


def build_response(packet: bytes, address_map: SyntheticAddressMap) -> dns.message.Message | None:
    """Return the response, or None if `packet` is not a query. Every host has one address, in the pod's family."""
    address_type = dns.rdatatype.AAAA if address_map.address_prefix else dns.rdatatype.A
    try:
        query = dns.message.from_wire(packet[:MAX_QUERY_BYTES])
        response = dns.message.make_response(query, recursion_available=True)
    except dns.exception.DNSException, ValueError:
        return None
    if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        response.set_rcode(dns.rcode.REFUSED)
    elif (question := query.question[0]).rdtype == address_type:
        try:
            address = address_map.address_prefix + address_map.allocate_address(normalize_host(question.name.to_text()))
            response.answer.append(dns.rrset.from_text(question.name, TTL_SECONDS, "IN", address_type, address))
        except ValueError:
            response.set_rcode(dns.rcode.NXDOMAIN)
    return response


def _add_records(response: dns.message.Message, records: Records | None) -> None:
    if records is None:
        response.set_rcode(dns.rcode.SERVFAIL)
    elif records:
        response.answer.append(dns.rrset.from_rdata_list(response.question[0].name, TTL_SECONDS, records))


class DnsServer(asyncio.DatagramProtocol):
    def __init__(self, address_map: SyntheticAddressMap, resolver: ServiceRecordResolver | None = None) -> None:
        self._resolver = resolver
        self._pending_query_count = 0
        self._address_map = address_map
        self._tcp_client_count = 0

    async def listen(self, host: str, port: int) -> list[asyncio.BaseTransport | asyncio.Server]:
        datagrams, _ = await asyncio.get_running_loop().create_datagram_endpoint(lambda: self, (host, port))
        return [datagrams, await asyncio.start_server(self._serve_stream, host, port)]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.DatagramTransport, transport)

    def datagram_received(self, data: bytes, addr: Any) -> None:
        if (response := build_response(data, self._address_map)) is None:
            return

        def send_response() -> None:
            max_bytes = max(response.request_payload, _MAX_PLAIN_DATAGRAM_BYTES)
            self._transport.sendto(response.to_wire(max_size=max_bytes, prefer_truncation=True), addr)

        def finish_query(lookup: asyncio.Task[Records | None]) -> None:
            self._pending_query_count -= 1
            if not (lookup.cancelled() or self._transport.is_closing()):
                _add_records(response, lookup.result())
                send_response()

        if (lookup := self._start_lookup(response)) is None:
            send_response()
        elif self._pending_query_count < MAX_PENDING_QUERIES:
            self._pending_query_count += 1
            lookup.add_done_callback(finish_query)

    def _start_lookup(self, response: dns.message.Message) -> asyncio.Task[Records | None] | None:
        is_valid = response.rcode() == dns.rcode.NOERROR and response.question[0].rdclass == dns.rdataclass.IN
        return self._resolver.start_lookup(response.question[0]) if self._resolver and is_valid else None

    async def _serve_stream(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tcp_client_count += 1
        with suppress(OSError, EOFError):
            async with asyncio.timeout(TCP_TIMEOUT_SECONDS):
                while self._tcp_client_count <= MAX_TCP_CLIENTS:
                    packet = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                    if (response := build_response(packet, self._address_map)) is None:
                        break
                    if lookup := self._start_lookup(response):
                        _add_records(response, await asyncio.shield(lookup))
                    writer.write(response.to_wire(max_size=2**16 - 1, prefer_truncation=True, prepend_length=True))
                    await writer.drain()
        self._tcp_client_count -= 1
        writer.close()
