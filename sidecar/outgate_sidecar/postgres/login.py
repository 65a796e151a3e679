"""Opens a connection to the server: TLS, the start-up packet and SCRAM."""

import asyncio
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from scramp import ScramClient, ScramException

from outgate.action import Destination
from outgate.protocols.postgres.allowlists import PINNED_SETTINGS
from outgate.protocols.postgres.rule import CompiledPostgresRule
from outgate.reasons import ActionRefusedError, Reason
from outgate.tls import create_client_context
from outgate_sidecar.credentials.kinds.postgres import PostgresGrant
from outgate_sidecar.net.dialer import Dialer
from outgate_sidecar.net.tls import attach_protocol
from outgate_sidecar.postgres import messages
from outgate_sidecar.postgres.messages import MessageReader, encode_message
from outgate_sidecar.postgres.stream import MessageStream, Wakeup

LOGIN_TIMEOUT_SECONDS = 30.0
"""Limit: A PostgreSQL login, by the agent or by the sidecar. Beyond it, the connection is closed."""

_AUTHENTICATION_OK, _CLEARTEXT_PASSWORD, _SASL = 0, 3, 10
_MECHANISM = "SCRAM-SHA-256"
# The functions of the search path that `alias.name` can call, because their one required argument can be a row.
_ROW_FUNCTIONS_QUERY = b"""
    SELECT DISTINCT p.proname FROM pg_catalog.pg_proc p
    JOIN pg_catalog.pg_type t ON t.oid = p.proargtypes[0] OR t.oid = p.provariadic AND p.pronargs = 1
    WHERE p.pronargs - p.pronargdefaults <= 1 AND p.prokind <> 'w' AND p.proname NOT IN ('count', 'mode', 'rank')
    AND p.pronamespace::pg_catalog.regnamespace::text IN ('pg_catalog', 'public')
    AND (t.typtype IN ('c', 'd') OR t.typname IN
        ('record', 'any', 'anyelement', 'anynonarray', 'anycompatible', 'anycompatiblenonarray'))
\0"""


@dataclass(eq=False)
class ServerConnection:
    """`status_messages` are the ParameterStatus messages of the login, and `cancel_key` its BackendKeyData."""

    stream: MessageStream
    destination: Destination
    rule: CompiledPostgresRule
    grant: PostgresGrant
    is_writable: bool
    cancel_key: bytes = b""
    status_messages: list[bytes] = field(default_factory=list)
    row_functions: frozenset[str] = frozenset()

    def close(self) -> None:
        self.stream.write(messages.TERMINATE)
        self.stream.close()


@lru_cache(maxsize=16)
def _create_tls_context(ca_pem: str | None, additional_cas: str) -> ssl.SSLContext:
    return create_client_context(ca_pem=ca_pem, additional_pem=additional_cas)


async def _connect_stream(dialer: Dialer, server: ServerConnection, stream: MessageStream) -> None:
    loop, spec, destination = asyncio.get_running_loop(), server.rule.spec, server.destination
    connection = await dialer.connect(server.rule, destination)
    try:
        if spec.tls:
            await loop.sock_sendall(connection, encode_message(b"", messages.SSL_REQUEST.to_bytes(4)))
            if await loop.sock_recv(connection, 1) != b"S":
                raise ssl.SSLError("it does not offer TLS, which the rule requires unless it sets tls: false")
        ca_pem = spec.upstream_ca.pem if spec.upstream_ca else None
        context = _create_tls_context(ca_pem, dialer.get_additional_cas()) if spec.tls else None
        await attach_protocol(connection, stream, context, destination.host)
    except BaseException as error:
        loop.call_soon(connection.close)
        if isinstance(error, ssl.SSLError):
            cause = getattr(error, "verify_message", None) or error.args[-1]
            raise ActionRefusedError(Reason.UPSTREAM_UNTRUSTED, f"Cannot verify {destination}: {cause}.") from None
        raise


async def log_in(dialer: Dialer, server: ServerConnection, parameters: Mapping[str, str]) -> None:
    """Connect `server.stream` and fill in the other fields of `server`. Raise `ActionRefusedError` on failure."""
    pinned = PINNED_SETTINGS | {"user": server.grant.username}
    if not server.is_writable:
        pinned["default_transaction_read_only"] = "on"
    try:
        async with asyncio.timeout(LOGIN_TIMEOUT_SECONDS):
            await _connect_stream(dialer, server, server.stream)
            server.stream.write(messages.encode_startup({**parameters, **pinned}))
            await _authenticate(server)
            await _read_until_ready(server)
            server.stream.write(encode_message(b"Q", _ROW_FUNCTIONS_QUERY))
            server.row_functions = frozenset(await _read_until_ready(server))
    except BaseException as error:
        server.stream.close()
        if isinstance(error, OSError | ScramException):
            detail = f"Cannot log in to {server.destination}: {str(error) or type(error).__name__}."
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, detail) from None
        raise


async def _receive_response(stream: MessageStream) -> bytes:
    message = await stream.receive_message()
    if message[:1] == b"E":
        raise ConnectionError(messages.decode_error_fields(message).get(b"M", b"").decode(errors="replace"))
    return message


async def _authenticate(server: ServerConnection) -> None:
    stream, password = server.stream, server.grant.password.reveal()
    request = await _receive_response(stream)
    method = MessageReader(request).read_integer(4)
    if method == _SASL:
        client = ScramClient([_MECHANISM], "outgate", password.decode())
        first = client.get_client_first().encode()
        stream.write(encode_message(b"p", _MECHANISM.encode() + b"\0" + len(first).to_bytes(4) + first))
        client.set_server_first((await _receive_response(stream))[9:].decode())
        stream.write(encode_message(b"p", (await asyncio.to_thread(client.get_client_final)).encode()))
        client.set_server_final((await _receive_response(stream))[9:].decode())
    elif method == _CLEARTEXT_PASSWORD and server.rule.spec.tls:
        stream.write(encode_message(b"p", password + b"\0"))
    elif method != _AUTHENTICATION_OK:
        raise ConnectionError(f"it requests authentication method {method}; configure scram-sha-256 in pg_hba.conf")


async def _read_until_ready(server: ServerConnection) -> list[str]:
    """Return the first field of each row that arrives before ReadyForQuery."""
    values = []
    while (message := await _receive_response(server.stream))[:1] != b"Z":
        match message[:1]:
            case b"S":
                server.status_messages.append(message)
            case b"K":
                server.cancel_key = message[5:]
            case b"D":
                values.append((next(MessageReader(message).read_fields()) or b"").decode())
    return values


async def send_cancel_request(dialer: Dialer, server: ServerConnection) -> None:
    """Ask the server to cancel what `server` is running. The protocol reports no result, so failures are ignored."""
    stream = MessageStream(Wakeup())
    try:
        with suppress(OSError, ActionRefusedError):
            async with asyncio.timeout(LOGIN_TIMEOUT_SECONDS):
                await _connect_stream(dialer, server, stream)
                stream.write(encode_message(b"", messages.CANCEL_REQUEST.to_bytes(4) + server.cancel_key))
                await stream.receive_message()
    finally:
        stream.close()
