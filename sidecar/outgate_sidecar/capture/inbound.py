"""Relays external connections to the agent's inbound ports while the policy lists those ports, or is in audit mode."""

import asyncio
import socket
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, cast

from outgate import events
from outgate.pod import ANY_PORT, RESERVED_PORTS
from outgate.policy.rules import UNTRUSTED
from outgate.reasons import ActionRefusedError
from outgate.records.inbound import create_inbound_intent
from outgate.trace import LabelSource
from outgate_sidecar.event_loop import log_error
from outgate_sidecar.net.sockets import get_original_destination
from outgate_sidecar.session.session import Session

if TYPE_CHECKING:
    from outgate_sidecar.capture.inbound_http import InboundHttpProxy

MAX_CONNECTIONS = 1024
"""Limit: Concurrent inbound connections. Beyond it, a new connection is closed."""

_CHUNK_BYTES = 65536


def _is_admitted(port: int, admitted_ports: Collection[int]) -> bool:
    return port in admitted_ports or (ANY_PORT in admitted_ports and port not in RESERVED_PORTS)


class InboundRelay:
    """`admitted_ports` are the inbound ports at pod admission, which in audit mode include `ANY_PORT`."""

    def __init__(self, session: Session, admitted_ports: Collection[int]) -> None:
        self._session = session
        self._admitted_ports = admitted_ports
        self._ports_by_writer: dict[asyncio.StreamWriter, int] = {}
        self._recorded_ports: set[int] = set()
        session.watchers.append(self._abort_closed_ports)

    def _is_open(self, port: int) -> bool:
        spec = self._session.policy.spec
        return (
            _is_admitted(port, self._admitted_ports)
            and (port in spec.inbound.ports or (spec.mode == "audit" and port not in spec.inbound.all_ports))
            and not self._session.get_halt_decision()
        )

    def _record_connection(self, port: int) -> None:
        """Label the session, and record the first connection to a port that only audit mode opens."""
        session = self._session
        session.add_labels({UNTRUSTED: LabelSource("an inbound port", time=session.get_time())})
        if port not in self._recorded_ports and port not in session.policy.spec.inbound.ports:
            intent_seq = session.record_event(create_inbound_intent(port, session.generation))
            self._recorded_ports.add(port)
            session.record_with_retry(events.Outcome(intent_seq, None, 0, 0))

    def _abort_closed_ports(self) -> None:
        closed_ports = {port for port in set(self._ports_by_writer.values()) if not self._is_open(port)}
        for writer, port in self._ports_by_writer.items() if closed_ports else ():
            if port in closed_ports:
                writer.transport.abort()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            _, port = get_original_destination(writer.get_extra_info("socket"))
            if self._is_open(port) and len(self._ports_by_writer) < MAX_CONNECTIONS:
                self._ports_by_writer[writer] = port
                await _relay_connection(reader, writer, port, self._record_connection)
        except* OSError, ActionRefusedError:
            pass
        except* Exception as errors:
            log_error("an inbound connection failed", errors)
        finally:
            self._ports_by_writer.pop(writer, None)
            writer.transport.abort()


class InboundServer:
    """Gives each inbound connection to the HTTP proxy or to the TCP relay, by the port that the caller dialled."""

    def __init__(
        self, session: Session, admitted_ports: Collection[int], create_proxy: Callable[[], InboundHttpProxy]
    ) -> None:
        self._session, self._admitted_ports = session, admitted_ports
        self._relay = InboundRelay(session, admitted_ports)
        self._create_proxy = create_proxy
        self._proxy: InboundHttpProxy | None = None

    def create_protocol(self) -> asyncio.Protocol:
        return _ProtocolSelector(self._select_protocol)

    def _select_protocol(self, transport: asyncio.Transport) -> asyncio.Protocol | None:
        _, port = get_original_destination(transport.get_extra_info("socket"))
        listeners = self._session.policy.spec.inbound.http
        if not _is_admitted(port, self._admitted_ports) or all(listener.port != port for listener in listeners):
            return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._relay.serve)
        self._proxy = self._proxy or self._create_proxy()
        return self._proxy.create_protocol(port) if self._proxy.connection_count < MAX_CONNECTIONS else None

    async def close(self) -> None:
        if self._proxy:
            await self._proxy.close()


class _ProtocolSelector(asyncio.Protocol):
    def __init__(self, select_protocol: Callable[[asyncio.Transport], asyncio.Protocol | None]) -> None:
        self._select_protocol = select_protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport, protocol = cast(asyncio.Transport, transport), None
        try:
            protocol = self._select_protocol(transport)
        finally:
            if protocol is None:
                transport.abort()
        if protocol is not None:
            transport.set_protocol(protocol)
            protocol.connection_made(transport)


async def _relay_connection(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, port: int, on_connected: Callable[[int], None]
) -> None:
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # Connect to the pod IP. The original destination is client-controlled, and servers tend to trust loopback.
    from_agent, to_agent = await asyncio.open_connection(writer.get_extra_info("sockname")[0], port)
    try:
        on_connected(port)
        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(_raise_when_closed(writer))
            upload = tasks.create_task(_copy_stream(reader, to_agent))
            await _copy_stream(from_agent, writer)
            await upload
            watcher.cancel()
    finally:
        to_agent.transport.abort()


async def _raise_when_closed(writer: asyncio.StreamWriter) -> None:
    await writer.wait_closed()
    raise ConnectionAbortedError


async def _copy_stream(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    # With a zero write buffer limit, `drain` flushes everything, so a later `abort` loses no data.
    sink.transport.set_write_buffer_limits(0)
    while data := await source.read(_CHUNK_BYTES):
        sink.write(data)
        await sink.drain()
    sink.write_eof()
