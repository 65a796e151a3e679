"""The front end for `tcp` rules. It relays bytes without parsing them, and masks secrets in the response."""

import asyncio
import socket
import struct
from contextlib import closing, suppress

from outgate.action import Action, Destination
from outgate.reasons import ActionRefusedError
from outgate_sidecar.frontend import Frontend, FrontendServices
from outgate_sidecar.gate.action_context import ActionContext, Deliverable, OutcomeFault, ResponseStream
from outgate_sidecar.gate.client import ActionClient
from outgate_sidecar.gate.gate import Gate
from outgate_sidecar.net.dialer import Dialer
from outgate_sidecar.net.sockets import peek_bytes

# How long bytes that could start a secret are withheld. The upstream may be waiting for the agent to read them.
WITHHOLD_SECONDS = 0.1
# A message often ends with the first byte or two of some secret. Withholding those would delay each such round trip.
_COINCIDENTAL_BYTES = 2
_CHUNK_BYTES = 65536
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class TcpFrontend(Frontend):
    def __init__(self, services: FrontendServices) -> None:
        self._services = services

    async def serve(self, connection: socket.socket, destination: Destination) -> None:
        await TcpTunnel(self._services.gate, self._services.dialer, connection).serve(destination)


class TcpTunnel(ActionClient):
    """One connection. On a refusal or a failure both sockets are reset, so that neither peer sees a clean EOF."""

    def __init__(self, gate: Gate, dialer: Dialer, agent: socket.socket) -> None:
        self._gate = gate
        self._dialer = dialer
        self._agent = agent
        self._copy_tasks: list[asyncio.Task[None]] = []

    async def serve(self, destination: Destination) -> None:
        with closing(self._agent), suppress(ActionRefusedError):
            self._agent.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            with (
                await self._gate.admit(Action(destination), self) as context,
                closing(await self._dialer.connect(context.decision.rule, destination)) as upstream,
            ):
                context.check_open()
                await self._relay_data(context, upstream)

    async def _relay_data(self, context: ActionContext, upstream: socket.socket) -> None:
        """Copy both directions until both reach EOF. If either task fails, cancel the other.

        An `OSError` is recorded as `connection-lost`. Any other exception is re-raised, and `context` logs it.
        """
        upstream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._copy_tasks = [
            asyncio.create_task(copy(context, upstream)) for copy in (self._copy_to_upstream, self._copy_to_agent)
        ]
        try:
            await asyncio.wait(self._copy_tasks, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for task in self._copy_tasks:
                task.cancel()
            results = await asyncio.gather(*self._copy_tasks, return_exceptions=True)
        for result in results:
            if isinstance(result, Exception) and not isinstance(result, OSError):
                raise result
        if any(results):
            context.close(OutcomeFault.CONNECTION_LOST)
        else:
            for endpoint in (self._agent, upstream):
                endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes(len(_RESET_ON_CLOSE)))

    async def _copy_to_upstream(self, context: ActionContext, upstream: socket.socket) -> None:
        while data := await _receive_chunk(self._agent):
            await context.reserve_bytes(len(data))
            await asyncio.get_running_loop().sock_sendall(upstream, context.send(data))
        upstream.shutdown(socket.SHUT_WR)

    async def _copy_to_agent(self, context: ActionContext, upstream: socket.socket) -> None:
        stream = ResponseStream(context)
        while data := await _receive_chunk(upstream):
            await context.share_state()
            await self._write_to_agent(stream.deliver(data))
            if withheld_bytes := stream.withheld_bytes:
                is_coincidental = withheld_bytes <= _COINCIDENTAL_BYTES and withheld_bytes < len(data)
                if is_coincidental or not await _wait_readable(upstream, WITHHOLD_SECONDS):
                    await self._write_to_agent(stream.deliver(b"", flush=True))
        await self._write_to_agent(stream.finish())
        self._agent.shutdown(socket.SHUT_WR)

    async def _write_to_agent(self, data: Deliverable) -> None:
        if data:
            await asyncio.get_running_loop().sock_sendall(self._agent, data)

    def abort_action(self, refusal: ActionRefusedError) -> None:
        for task in self._copy_tasks:
            task.cancel()


async def _receive_chunk(source: socket.socket) -> bytes:
    data = await asyncio.get_running_loop().sock_recv(source, _CHUNK_BYTES)
    if len(data) == _CHUNK_BYTES:  # No socket call suspends while data flows, which would starve the event loop.
        await asyncio.sleep(0)
    return data


async def _wait_readable(source: socket.socket, timeout_seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            await peek_bytes(source, 1)
            return True
    return False
