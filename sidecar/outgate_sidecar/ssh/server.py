"""The SSH server that the agent connects to. It requires no authentication, because each channel is evaluated.

`SshFrontend.serve` owns the tasks of its connection's channels in a task group, so none outlives it. An unexpected
exception in one is logged and closes only that channel.
"""

import asyncio
import logging
import os
import pwd
import socket
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import asyncssh

from outgate.action import Destination
from outgate.escaping import escape_control_characters
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.event_loop import log_error
from outgate_sidecar.frontend import Frontend, FrontendServices
from outgate_sidecar.net.sockets import peek_bytes
from outgate_sidecar.ssh.channel import AgentChannel, ChannelReport, SshServices
from outgate_sidecar.ssh.endpoints import ChannelEndpoint, ForwardEndpoint, SessionEndpoint
from outgate_sidecar.ssh.exec import run_command
from outgate_sidecar.ssh.forwarding import forward_port
from outgate_sidecar.ssh.pool import SshConnectionPool
from outgate_sidecar.ssh.sftp.session import run_sftp

MAX_CONNECTIONS = 256
"""Limit: SSH connections from the agent. Beyond it, the connection is refused with `too-many`."""
MAX_CHANNELS = 128
"""Limit: SSH channels that are open or held. Beyond it, the channel is refused with `too-many`."""
MAX_VARIABLES = 64
"""Limit: Environment variables of an SSH session. Beyond it, the session is refused with `too-large`."""
MAX_VARIABLE_BYTES = 32 * 1024
"""Limit: Total size of an SSH session's environment variables. Beyond it, the session is refused with `too-large`."""
START_TIMEOUT_SECONDS = 30.0
"""Limit: The agent's SSH handshake, and the wait for a session's command.

Beyond it, the connection or session is closed.
"""
REFUSED_EXIT_STATUS = 126

_FAST_CIPHERS = ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com"]
_SERVER_OPTIONS: dict[str, Any] = {
    "config": None,
    # OpenSSH sends `eow@openssh.com` only to a server whose version starts with its own name.
    "server_version": "OpenSSH_compatible Outgate",
    # This connection never leaves the pod, so the slower post-quantum key exchanges are omitted.
    "kex_algs": ["curve25519-sha256", "curve25519-sha256@libssh.org", "ecdh-sha2-nistp256"],
    "compression_algs": None,
    "gss_host": None,
    "x509_trusted_certs": None,
    "login_timeout": START_TIMEOUT_SECONDS,
    "max_startups": None,
    "max_sessions": MAX_CHANNELS,
    "accept_env": ["*"],
    "agent_forwarding": False,
    "line_editor": False,
    "encoding": None,
    "window": 2**20,
}


class SshFrontend(Frontend):
    def __init__(self, services: FrontendServices, host_key_file: Path) -> None:
        try:
            pwd.getpwuid(os.getuid())
        except KeyError:
            # The sidecar's uid is random, and asyncssh requires a user name and a home directory.
            os.environ.update(LOGNAME="outgate", HOME="/nonexistent")
        # At INFO, asyncssh logs every command as the agent wrote it.
        logging.getLogger("asyncssh").setLevel(logging.WARNING)
        self.services = SshServices(
            services.gate, services.masks, SshConnectionPool(services.dialer, services.credentials)
        )
        self.channel_tasks: set[asyncio.Task[None]] = set()
        self._host_keys = asyncssh.load_keypairs([asyncssh.read_private_key(host_key_file)])
        self._connections: set[_AgentConnection] = set()
        add_gauge = services.gate.metrics.add_gauge
        add_gauge("ssh_connections", self._connections.__len__)
        add_gauge("ssh_channels", self.channel_tasks.__len__)
        add_gauge("ssh_upstream_connections", self.services.pool.connections.__len__)

    async def serve(
        self,
        agent_socket: socket.socket,
        destination: Destination,
        token: str = "",
        report: ChannelReport | None = None,
    ) -> None:
        """Return when the connection and its channels have closed. `token` is the task token of its commands."""
        if len(self._connections) >= MAX_CONNECTIONS:
            refusal = ActionRefusedError(Reason.TOO_MANY, f"{MAX_CONNECTIONS} SSH connections are open already.")
            self.services.gate.record_refusal("ssh", str(destination), refusal)
            with agent_socket, suppress(OSError):
                agent_socket.send(f"outgate: {_format_refusal(refusal)}\r\n".encode())
            return
        async with asyncio.TaskGroup() as tasks:
            agent_connection = _AgentConnection(self, tasks, destination._replace(scheme="ssh"), token, report)
            await self._run_connection(agent_socket, agent_connection)

    async def _run_connection(self, agent_socket: socket.socket, agent_connection: _AgentConnection) -> None:
        self._connections.add(agent_connection)
        try:
            with suppress(asyncssh.Error, OSError):
                connection = await asyncssh.run_server(
                    agent_socket,
                    server_factory=lambda: agent_connection,
                    server_host_keys=self._host_keys,
                    encryption_algs=await _select_ciphers(agent_socket),
                    **_SERVER_OPTIONS,
                )
                await connection.wait_closed()
        finally:
            self._connections.remove(agent_connection)
            if agent_connection.connection:
                agent_connection.connection.abort()
            else:
                agent_socket.close()

    async def close(self) -> None:
        for task in self.channel_tasks:
            task.cancel()
        await asyncio.gather(*self.channel_tasks, return_exceptions=True)
        for agent_connection in self._connections:
            if agent_connection.connection:
                agent_connection.connection.close()
        await self.services.pool.close()


async def _select_ciphers(agent_socket: socket.socket) -> list[str]:
    """Offer OpenSSH only AES-GCM, since it would prefer a slower cipher. Older libraries need the others."""
    with suppress(TimeoutError):
        async with asyncio.timeout(0.25):
            if b"OpenSSH" in await peek_bytes(agent_socket, 64):
                return _FAST_CIPHERS
    return [*_FAST_CIPHERS, "aes128-ctr", "aes256-ctr", "chacha20-poly1305@openssh.com"]


class _AgentConnection(asyncssh.SSHServer):
    """One connection from the agent. asyncssh refuses any request whose callback is not overridden here."""

    def __init__(
        self,
        frontend: SshFrontend,
        tasks: asyncio.TaskGroup,
        destination: Destination,
        token: str,
        report: ChannelReport | None,
    ) -> None:
        self.connection: asyncssh.SSHServerConnection | None = None
        self._frontend = frontend
        self._tasks = tasks
        self._destination = destination
        self._token = token
        self._report = report
        self._user = ""
        self._endpoints: set[ChannelEndpoint] = set()

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self.connection = conn

    def connection_lost(self, exc: Exception | None) -> None:
        # A held channel is not yet confirmed, so asyncssh does not notify its endpoint.
        for endpoint in self._endpoints:
            endpoint.connection_lost(exc)

    def begin_auth(self, username: str) -> bool:
        self._user = username
        return False

    def session_requested(self) -> SessionEndpoint:
        agent = SessionEndpoint()
        channel = self._create_channel(agent)
        self._start_channel_task(channel, _run_session(channel, agent))
        return agent

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        agent = ForwardEndpoint()
        channel = self._create_channel(agent)
        opened: asyncio.Future[ActionRefusedError | None] = asyncio.get_running_loop().create_future()

        async def run_forward() -> None:
            refusal = None
            try:
                refusal = await channel.run(forward_port(channel, dest_host, dest_port, opened))
            finally:
                if not opened.done():
                    opened.set_result(refusal or ActionRefusedError(Reason.UPSTREAM_FAILED, "The channel was closed."))
            if agent.channel:
                agent.channel.close()

        async def confirm_channel() -> ForwardEndpoint:
            if refusal := await asyncio.shield(opened):
                raise _create_open_error(refusal)
            return agent

        self._start_channel_task(channel, run_forward())
        return confirm_channel()

    def server_requested(self, listen_host: str, listen_port: int) -> bool:
        return self._refuse_forwarding("(remote forward)")

    def unix_server_requested(self, listen_path: str) -> bool:
        return self._refuse_forwarding("(remote forward)")

    def unix_connection_requested(self, dest_path: str) -> bool:
        return self._refuse_forwarding("(forward to a socket)")

    def _refuse_forwarding(self, description: str) -> bool:
        refusal = ActionRefusedError(Reason.NO_RULE, "No rule can permit this kind of forwarding.")
        AgentChannel(self._frontend.services, self._destination, self._user, ChannelEndpoint()).record_refusal(
            description, refusal
        )
        return False

    def _create_channel(self, agent: ChannelEndpoint) -> AgentChannel:
        channel = AgentChannel(self._frontend.services, self._destination, self._user, agent, self._token, self._report)
        if len(self._frontend.channel_tasks) >= MAX_CHANNELS:
            refusal = ActionRefusedError(Reason.TOO_MANY, f"{MAX_CHANNELS} SSH channels are open already.")
            raise _create_open_error(channel.record_refusal("(channel)", refusal))
        return channel

    def _start_channel_task(self, channel: AgentChannel, coroutine: Coroutine[Any, Any, None]) -> None:
        async def run_until_closed() -> None:
            try:
                await coroutine
            except Exception as error:
                log_error("an SSH channel failed", error)
                if channel.agent.channel:
                    channel.agent.channel.abort()
            # The channel and its buffers count towards MAX_CHANNELS until the client has also closed it.
            if channel.agent.channel:
                await channel.agent.channel.wait_closed()

        task = self._tasks.create_task(run_until_closed())
        self._endpoints.add(channel.agent)
        self._frontend.channel_tasks.add(task)
        task.add_done_callback(self._frontend.channel_tasks.remove)
        task.add_done_callback(lambda _: self._endpoints.remove(channel.agent))


async def _run_session(channel: AgentChannel, agent: SessionEndpoint) -> None:
    refusal = await channel.run(_dispatch_session(channel, agent))
    if channel.report:
        channel.report.refusal = refusal
    if refusal and agent.channel:
        channel.write_notice(_format_refusal(refusal))
        agent.channel.exit(REFUSED_EXIT_STATUS)
    elif agent.channel:
        agent.channel.close()


async def _dispatch_session(channel: AgentChannel, agent: SessionEndpoint) -> None:
    deadline = monotonic() + START_TIMEOUT_SECONDS
    while True:
        # asyncssh stores every variable that it receives and has no callback for them, so poll their size.
        started = await agent.changed.wait_until(lambda: agent.started, 0.02)
        variables = agent.channel.get_environment_bytes() if agent.channel else {}
        if len(variables) > MAX_VARIABLES or sum(map(len, (*variables, *variables.values()))) > MAX_VARIABLE_BYTES:
            detail = f"A session may set {MAX_VARIABLES} variables, of {MAX_VARIABLE_BYTES} bytes in all."
            raise channel.record_refusal("(variables)", ActionRefusedError(Reason.TOO_LARGE, detail))
        if started:
            break
        if monotonic() > deadline:
            raise ActionRefusedError(Reason.TOO_SLOW, "The session was opened, and no command followed.")
    subsystem = agent.channel.get_subsystem()
    if subsystem is None:
        await run_command(channel, agent)
    elif subsystem == "sftp":
        await run_sftp(channel, agent)
    else:
        refusal = ActionRefusedError(Reason.NO_RULE, "No rule can permit a subsystem other than sftp.")
        raise channel.record_refusal(f"(subsystem {subsystem[:64]})", refusal)


def _format_refusal(refusal: ActionRefusedError) -> str:
    return f"{refusal.reason}: {refusal.detail}"


def _create_open_error(refusal: ActionRefusedError) -> asyncssh.ChannelOpenError:
    return asyncssh.ChannelOpenError(
        asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, escape_control_characters(f"outgate: {_format_refusal(refusal)}")
    )
