"""Answers the agent's start-up packets: TLS negotiation, cancel requests and login."""

import asyncio
import re
import secrets
import socket
import ssl
from contextlib import suppress

from outgate.action import Destination
from outgate.protocols.postgres.action import PostgresAction
from outgate.protocols.postgres.allowlists import HARMLESS_SETTINGS, TASK_SETTING, is_setting_permitted
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.frontend import Frontend, FrontendServices
from outgate_sidecar.gate.action_context import convert_to_refusal
from outgate_sidecar.net.ca import CertificateAuthority
from outgate_sidecar.net.tls import attach_protocol, diagnose_handshake_error
from outgate_sidecar.postgres import messages
from outgate_sidecar.postgres.connection import GatedConnection
from outgate_sidecar.postgres.login import LOGIN_TIMEOUT_SECONDS, send_cancel_request
from outgate_sidecar.postgres.messages import MessageReader, encode_message
from outgate_sidecar.postgres.session import QuerySession
from outgate_sidecar.postgres.stream import MessageStream, Wakeup

MAX_STARTUP_BYTES = 10_000
"""Limit: A PostgreSQL start-up packet. Beyond it, the connection is refused with `malformed`."""
MAX_SETTING_LENGTH = 63
"""Limit: Characters of a setting in that packet. Beyond it, the value is truncated."""

_OPTION = re.compile(r"(?:-c ?|--)([\w.]++)=(\S*+)\s*+")
_IGNORED_PARAMETERS = ("user", "database", "client_encoding", "options")


class PostgresFrontend(Frontend):
    def __init__(self, services: FrontendServices, ca: CertificateAuthority) -> None:
        self._services = services
        self._ca = ca
        self._connections_by_key: dict[bytes, GatedConnection] = {}
        self._cancel_tasks: set[asyncio.Task[None]] = set()

    async def serve(self, connection: socket.socket, destination: Destination) -> None:
        agent = MessageStream(wakeup := Wakeup())
        try:
            try:
                async with asyncio.timeout(LOGIN_TIMEOUT_SECONDS):
                    packet = await self._read_startup_packet(connection, agent, destination)
                if packet[5:9] == messages.CANCEL_REQUEST.to_bytes(4):
                    await self._cancel_statement(packet[9:])
                    await agent.shut_down()
                    return
                parameters = _decode_startup_packet(packet, agent)
                action = PostgresAction(destination, parameters.get("database") or parameters["user"], phase="connect")
                task_reference = parameters.pop(TASK_SETTING, "")
                settings = _select_settings(parameters)
            except ActionRefusedError as refusal:
                self._services.gate.record_refusal("postgres", str(destination), refusal)
                raise
            await self._run_session(GatedConnection(self._services, agent, wakeup, action, settings, task_reference))
        except ActionRefusedError as refusal:
            agent.write(self._services.masks.mask(messages.encode_refusal(refusal, "FATAL")))
            await agent.shut_down()
        finally:
            agent.close()

    async def _read_startup_packet(
        self, connection: socket.socket, agent: MessageStream, destination: Destination
    ) -> bytes:
        """Attach `agent` to `connection`, with TLS if the client requests it, and return the first other packet."""
        loop, tls_context = asyncio.get_running_loop(), None
        prefix = await _receive_prefix(connection)
        if int.from_bytes(prefix[4:]) == messages.GSS_REQUEST:
            await loop.sock_sendall(connection, b"N")
            prefix = await _receive_prefix(connection)
        if int.from_bytes(prefix[4:]) == messages.SSL_REQUEST:
            await loop.sock_sendall(connection, b"S")
            prefix, tls_context = b"", self._ca.get_server_context(destination.host)
        agent.expect_startup_packet(prefix)
        try:
            await attach_protocol(connection, agent, tls_context)
        except (ssl.SSLError, ConnectionError) as error:
            if tls_context:
                self._services.gate.record_refusal("postgres", f"TLS {destination}", diagnose_handshake_error(error))
            raise
        return await agent.receive_message()

    async def _run_session(self, connection: GatedConnection) -> None:
        # The agent gets a key of the sidecar's own, because the server's changes with each lease.
        cancel_key = secrets.token_bytes(8)
        with await connection.admit_connection() as context:
            await connection.connect_server(context)
            self._connections_by_key[cancel_key] = connection
            fault = None
            try:
                greeting = self._services.masks.mask(b"".join(connection.server.status_messages))
                context.received_bytes += len(greeting)
                ready = encode_message(b"K", cancel_key) + encode_message(b"Z", b"I")
                connection.agent.write(encode_message(b"R", bytes(4)) + greeting + ready)
                with suppress(ConnectionResetError):
                    await QuerySession(connection).run()
            except Exception as error:
                fault = (refusal := convert_to_refusal(error)).reason
                raise refusal from None
            finally:
                del self._connections_by_key[cancel_key]
                connection.server.close()
                if connection.pipeline.steps:  # The server notices a closed socket only when it next writes.
                    task = asyncio.create_task(send_cancel_request(self._services.dialer, connection.server))
                    self._cancel_tasks.add(task)
                    task.add_done_callback(self._cancel_tasks.discard)
                connection.close_statements(fault)

    async def _cancel_statement(self, cancel_key: bytes) -> None:
        connection = self._connections_by_key.get(cancel_key)
        if connection and connection.is_admitting:
            connection.cancel_held_statement()
        elif connection and connection.pipeline.steps:
            await send_cancel_request(self._services.dialer, connection.server)

    async def close(self) -> None:
        if self._cancel_tasks:
            await asyncio.wait(self._cancel_tasks, timeout=1)
        for task in self._cancel_tasks:
            task.cancel()


async def _receive_prefix(connection: socket.socket) -> bytes:
    """Read the length and the request code of a start-up packet, and nothing after them."""
    prefix = b""
    while len(prefix) < 8:
        if not (data := await asyncio.get_running_loop().sock_recv(connection, 8 - len(prefix))):
            raise ConnectionResetError("the agent closed the connection")
        prefix += data
    return prefix


def _decode_startup_packet(packet: bytes, agent: MessageStream) -> dict[str, str]:
    """Return the parameters by lower-case name, with those in `options`. Negotiate a newer protocol down to 3.0."""
    reader, parameters = MessageReader(packet), {}
    major_version, minor_version = reader.read_integer(2), reader.read_integer(2)
    if major_version != 3 or len(packet) > MAX_STARTUP_BYTES:
        raise ActionRefusedError(Reason.MALFORMED, "This is not a start-up packet of PostgreSQL's protocol 3.")
    while name := reader.read_sql():
        parameters[name.lower()] = reader.read_sql()
    extensions = [name for name in parameters if name.startswith("_pq_.")]
    if minor_version or extensions:
        names = "".join(f"{name}\0" for name in extensions).encode()
        agent.write(encode_message(b"v", messages.PROTOCOL_VERSION.to_bytes(4) + len(extensions).to_bytes(4) + names))
    options = parameters.get("options", "").strip()
    if "user" not in parameters or _OPTION.sub("", options):
        raise ActionRefusedError(Reason.MALFORMED, "The start-up packet needs a user, and options as -c NAME=VALUE.")
    parameters |= {name.lower(): value for name, value in _OPTION.findall(options)}
    return {name: value for name, value in parameters.items() if name not in extensions}


def _select_settings(parameters: dict[str, str]) -> dict[str, str]:
    """Return the settings to send to the server. Raise `ActionRefusedError` for one that the agent may not set."""
    settings = {}
    for name, value in parameters.items():
        if name in HARMLESS_SETTINGS or name == "default_transaction_read_only":
            settings[name] = value[:MAX_SETTING_LENGTH]
        elif name not in _IGNORED_PARAMETERS and not is_setting_permitted(name, value):
            raise ActionRefusedError(Reason.UNINSPECTABLE, f'No rule can permit the setting "{name[:100]}".')
    return settings
