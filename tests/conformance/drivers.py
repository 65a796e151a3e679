"""One driver for each protocol: a real server, a real client, and the rule that connects them through a sidecar.

To run the suite over a new protocol, subclass `Driver` and add the class to `DRIVERS`.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import asyncssh
import httpx
import httpx2
import psycopg
import websockets
from hypercorn.asyncio import serve
from hypercorn.config import Config
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support import shop_database
from tests.support.pki import Pki
from tests.support.sidecar import ProxySidecar
from tests.support.sshd import HOST, USER, SshFixture, export_public_key, get_shared_sshd
from tests.support.upstream import serve_script


class Driver:
    """Performs one action that carries a short `payload`. The server notes the payload and sends `response`.

    With `keep_open`, the server then leaves the action open. `agent_data` has everything that the client received.
    """

    section: str
    """The field of the policy that has this protocol's rules."""
    client_errors: tuple[type[Exception], ...]
    """What the client raises when the sidecar refuses or aborts the action."""
    authenticates = True
    """Whether the sidecar verifies the server and adds a credential."""
    inspects_payload = True
    """Whether the payload is part of the decision, and so of the intent record."""
    proxy: ProxySidecar
    authority: str

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.response = b"response-data-of-the-server"
        self.keep_open = False
        self.agent_data = b""
        self._payloads: list[str] = []

    async def start_server(self, stack: AsyncExitStack) -> None:
        raise NotImplementedError

    def create_rule(self) -> dict:
        """Return the protocol's own fields of a rule that permits the action."""
        raise NotImplementedError

    def create_wrong_trust(self) -> dict:
        """Return rule fields under which the server fails verification."""
        raise NotImplementedError

    async def run_client(self, payload: str) -> None:
        raise NotImplementedError

    def get_received_payloads(self) -> list[str]:
        return self._payloads

    async def perform_action(self, payload: str = "first") -> None:
        """Return when the action has ended, in whatever way."""
        with suppress(*self.client_errors):
            await self.run_client(payload)

    async def _generate_response_chunks(self) -> AsyncIterator[bytes]:
        middle = len(self.response) // 2
        yield self.response[:middle]
        await asyncio.sleep(0.005)
        yield self.response[middle:]


class Http1Driver(Driver):
    section = "http"
    client_errors = (httpx.TransportError,)
    http_version = "1.1"

    async def start_server(self, stack):
        self._pki = Pki(self.directory / "pki")
        listener = socket.create_server(("127.0.0.1", 0))
        self.authority = f"api.test:{listener.getsockname()[1]}"
        identity = str(self._pki.issue_certificate("api.test"))
        config = Config.from_mapping(
            bind=[f"fd://{listener.detach()}"], certfile=identity, keyfile=identity, graceful_timeout=0
        )
        config.errorlog = None
        shutdown = asyncio.Event()
        server = asyncio.create_task(serve(self._serve_asgi, config, shutdown_trigger=shutdown.wait))
        stack.push_async_callback(asyncio.wait, [server])
        stack.callback(shutdown.set)

    async def _serve_asgi(self, scope, receive, send):
        if scope["type"] != "lifespan":
            assert scope["http_version"] == self.http_version
            self._payloads.append(scope["path"].removeprefix("/"))
            await self._respond(receive, send)

    async def _respond(self, receive, send):
        await send({"type": "http.response.start", "status": 200})
        async for chunk in self._generate_response_chunks():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        while self.keep_open and (await receive())["type"] != "http.disconnect":
            pass
        await send({"type": "http.response.body"})

    def create_rule(self):
        return {"methods": ["*"], "credential": "token", "upstreamCA": {"pem": self._pki.pem}}

    def create_wrong_trust(self):
        return {"upstreamCA": {"pem": Pki(self.directory / "other-pki").pem}}

    async def run_client(self, payload):
        async with (
            self.proxy.create_client(http2=self.http_version == "2") as client,
            client.stream("POST", f"https://{self.authority}/{payload}") as response,
        ):
            async for chunk in response.aiter_bytes():
                self.agent_data += chunk


class Http2Driver(Http1Driver):
    http_version = "2"


class WebSocketDriver(Http1Driver):
    client_errors = (websockets.WebSocketException,)

    async def _respond(self, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "bytes": self.response})
        await (receive() if self.keep_open else send({"type": "websocket.close"}))

    def create_rule(self):
        return super().create_rule() | {"upgrade": True}

    async def run_client(self, payload):
        url = f"wss://{self.authority}/{payload}"
        async with websockets.connect(url, proxy=self.proxy.url, ssl=self.proxy.create_tls_context()) as connection:
            async for message in connection:
                self.agent_data += message


class SshDriver(Driver):
    section = "ssh"
    client_errors = (asyncssh.Error,)

    async def start_server(self, stack):
        self._sshd = get_shared_sshd()
        self.authority = f"{HOST}:{self._sshd.port}"
        self._files = (self.directory / "server").resolve()
        self._files.mkdir()

    def create_rule(self):
        return self._sshd.build_rule(anyCommand=True)

    def create_wrong_trust(self):
        return {"hostKeys": [export_public_key(asyncssh.generate_private_key("ssh-ed25519"))]}

    def get_received_payloads(self):
        """The server appends one `!` to the file that is named for the payload."""
        return [path.name for path in self._files.iterdir() for _ in range(path.read_bytes().count(b"!"))]

    def _create_file(self, payload: str) -> Path:
        path = self._files / payload
        if not path.exists():
            path.write_bytes(self.response)
        return path

    def _create_command(self, payload: str) -> str:
        path = self._create_file(payload)
        command = f"printf ! >> {path}; head -c {len(self.response)} {path}"
        return f"{command}; while echo; do sleep 0.1; done" if self.keep_open else command

    async def run_client(self, payload):
        async with await SshFixture(self.proxy, self._sshd).connect() as connection:
            result = await connection.run(self._create_command(payload), encoding=None)
            self.agent_data += result.stdout + result.stderr


class SftpDriver(SshDriver):
    def create_rule(self):
        paths = [f"{self._files}/**"]
        return self._sshd.build_rule(sftp={"read": paths, "write": paths})

    async def run_client(self, payload):
        async with (
            await SshFixture(self.proxy, self._sshd).connect() as connection,
            connection.start_sftp_client() as client,
            client.open(self._create_file(payload), "a+b") as file,
        ):
            await file.write(b"!")
            self.agent_data += await file.read(len(self.response), 0)
            while self.keep_open:
                await file.read(1, 0)
                await asyncio.sleep(0.02)


class PostgresDriver(Driver):
    """The payload is inserted into a table. An open action instead returns it in a row, and then sleeps."""

    section = "postgres"
    client_errors = (psycopg.Error,)

    async def start_server(self, stack):
        self._database = shop_database.get_fresh_database()
        self._database.admin.execute("CREATE TABLE payloads (payload text); GRANT ALL ON payloads TO agent")
        self._database.admin.execute("CREATE TABLE responses (response text); GRANT ALL ON responses TO agent")
        self.authority = self._database.authority

    def create_rule(self):
        return self._database.create_write_rule(tables=["public.*"], functions=["pg_sleep"])

    def create_wrong_trust(self):
        return {"upstreamCA": {"pem": Pki(self.directory / "other").pem}}

    async def run_client(self, payload):
        self._database.admin.execute("DELETE FROM responses")
        self._database.admin.execute("INSERT INTO responses VALUES (%s)", [self.response.decode()])
        sql = f"WITH i AS (INSERT INTO payloads VALUES ('{payload}')) SELECT response FROM responses"
        if self.keep_open:
            sql = f"SELECT '{payload}' UNION ALL SELECT repeat('x', 20000) UNION ALL SELECT pg_sleep(60)::text"
        url = shop_database.forward_port(self.proxy, self._database)
        try:
            async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
                self.agent_data += repr(await (await connection.execute(sql)).fetchall()).encode()
        except psycopg.Error as error:
            self.agent_data += str(error).encode()
            raise

    def get_received_payloads(self):
        queries = self._database.fetch_column("SELECT query FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
        self._payloads = self._payloads or [query.split("'")[1] for query in queries]
        return self._payloads + self._database.fetch_column("SELECT payload FROM payloads")


class TcpDriver(Driver):
    section = "tcp"
    client_errors = (ConnectionResetError,)
    authenticates = inspects_payload = False

    async def start_server(self, stack):
        self.authority = f"db.test:{await stack.enter_async_context(serve_script(self._serve_connection))}"

    async def _serve_connection(self, reader, writer):
        self._payloads.append((await reader.readline()).strip(b"\0\n").decode())
        async for chunk in self._generate_response_chunks():
            writer.write(chunk)
        if self.keep_open:
            await reader.read()

    def create_rule(self):
        return {}

    async def run_client(self, payload):
        reader, writer = await self.proxy.connect(self.authority)
        writer.write(f"\0{payload}\n".encode())
        while chunk := await reader.read(4096):
            self.agent_data += chunk
        writer.close()


@asynccontextmanager
async def _connect_mcp(proxy: ProxySidecar) -> AsyncIterator[Client]:
    async with (
        httpx2.AsyncClient(proxy=proxy.url, verify=proxy.create_tls_context(), trust_env=False, timeout=60) as http,
        Client(streamable_http_client("http://outgate.internal/mcp", http_client=http)) as client,
    ):
        yield client


async def _call_tool(driver: Driver, tool: str, **arguments: str) -> None:
    async with _connect_mcp(driver.proxy) as client:
        result = await client.call_tool(tool, arguments)
    driver.agent_data += result.model_dump_json().encode()


class HttpToolDriver(Http1Driver):
    client_errors = ()

    async def run_client(self, payload):
        await _call_tool(self, "http_request", method="POST", url=f"https://{self.authority}/{payload}")


class SshToolDriver(SshDriver):
    client_errors = ()

    async def run_client(self, payload):
        await _call_tool(self, "ssh_exec", host=self.authority, user=USER, command=self._create_command(payload))


DRIVERS: dict[str, type[Driver]] = {
    "http1": Http1Driver,
    "http2": Http2Driver,
    "websocket": WebSocketDriver,
    "ssh": SshDriver,
    "sftp": SftpDriver,
    "postgres": PostgresDriver,
    "tcp": TcpDriver,
    "http_request": HttpToolDriver,
    "ssh_exec": SshToolDriver,
}
