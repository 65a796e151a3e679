"""The `ssh_exec` tool: an in-process client of the SSH front end, which evaluates the command like any other."""

import asyncio
import socket
import time
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec import Meta

from outgate.action import Destination
from outgate.decide import decide
from outgate.events import ApprovalStatus
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.requests import parse_destination
from outgate_sidecar.http.subrequest import MAX_RESULT_BYTES
from outgate_sidecar.internal.tools.tool import (
    DEFAULT_TIMEOUT_SECONDS,
    TimeoutSeconds,
    Tool,
    ToolContext,
    ToolResult,
    create_refusal_result,
    encode_output,
)
from outgate_sidecar.session.session import Session

if TYPE_CHECKING:
    import asyncssh

    from outgate_sidecar.ssh.channel import ChannelReport

# The server is in this process, so there is no host key to verify and no file to read.
_CLIENT_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("config", "known_hosts", "client_keys", "agent_path", "gss_host", "x509_trusted_certs")),
    "kex_algs": ["curve25519-sha256"],
}


class SshExec(Tool, frozen=True):
    """Runs one command on a server over SSH, if the policy permits it. The login is made for you.
    A refusal has `reason` and exit status 126. `cut` in the result means that output was dropped.
    """

    has_side_effects: ClassVar[bool] = True

    host: Annotated[str, Meta(max_length=300, description="name, or name:port.")]
    user: Annotated[str, Meta(min_length=1, max_length=256)]
    command: Annotated[str, Meta(min_length=1, max_length=65536)]
    stdin: Annotated[str, Meta(description="Input for the command, if its rule permits any.")] = ""
    timeout: TimeoutSeconds = DEFAULT_TIMEOUT_SECONDS

    async def run(self, context: ToolContext) -> ToolResult:
        """Run both ends of a socket pair in one task group: if the server task fails, the client is cancelled."""
        from outgate_sidecar.ssh.channel import ChannelReport

        destination = parse_destination("ssh", self.host)
        frontend, report = context.dispatcher.ssh, ChannelReport()
        output = _CommandOutput(context.http_services.gate.session, report)
        client_socket, server_socket = socket.socketpair()
        server_socket.setblocking(False)
        async with asyncio.TaskGroup() as group:
            server_task = group.create_task(frontend.serve(server_socket, destination, context.token, report))
            result = await self._run_client(context, destination, client_socket, output)
            server_task.cancel()
        return result

    async def _run_client(
        self, context: ToolContext, destination: Destination, client_socket: socket.socket, output: _CommandOutput
    ) -> ToolResult:
        import asyncssh

        connection = None
        try:
            async with asyncio.timeout(self.timeout):
                connection = await asyncssh.connect(
                    destination.host, sock=client_socket, username=self.user, **_CLIENT_OPTIONS
                )
                process = await connection.create_process(self.command, encoding=None)
                process.stdin.write(self.stdin.encode())
                process.stdin.write_eof()
                await output.collect(process, self._get_hold_seconds(context, destination))
            result = output.create_result(process.returncode)
        except* TimeoutError:
            detail = f"No exit status came in {self.timeout:g} s. The command may still be running."
            result = output.create_result(None, detail)
        except* (asyncssh.Error, ValueError, OSError) as errors:
            detail = f"The SSH session failed: {str(errors.exceptions[0])[:256]}."
            result = create_refusal_result(ActionRefusedError(Reason.UPSTREAM_FAILED, detail))
        finally:
            if connection is None:
                client_socket.close()
            else:
                connection.abort()
        return result

    def _get_hold_seconds(self, context: ToolContext, destination: Destination) -> float:
        """Return the rule's `hold`. An SSH client waits until the approval expires, but a tool call only this long."""
        from outgate.protocols.ssh.action import SshAction

        session = context.http_services.gate.session
        action = SshAction(destination, self.user, self.command, bool(self.stdin), task=context.token)
        rule = decide(session.policy, session.state, action, time.monotonic()).rule
        return rule.hold_seconds if rule else self.timeout


class _CommandOutput:
    def __init__(self, session: Session, report: ChannelReport) -> None:
        self._session = session
        self._report = report
        self._stdout = bytearray()
        self._stderr = bytearray()
        self._is_truncated = False

    async def collect(self, process: asyncssh.SSHClientProcess[bytes], hold_seconds: float) -> None:
        """Return when the command has ended, or if its approval is still pending after `hold_seconds`."""
        async with asyncio.TaskGroup() as group:
            readers = [
                group.create_task(self._read_stream(process.stdout, self._stdout)),
                group.create_task(self._read_stream(process.stderr, self._stderr)),
            ]
            while not all(reader.done() for reader in readers):
                _, unfinished = await asyncio.wait(readers, timeout=max(hold_seconds, 0.1))
                if unfinished and self._get_pending_approval():
                    for reader in unfinished:
                        reader.cancel()
                    return
        await process.wait_closed()

    async def _read_stream(self, stream: asyncssh.SSHReader[bytes], buffer: bytearray) -> None:
        while data := await stream.read(65536):
            self._is_truncated |= len(buffer) + len(data) > MAX_RESULT_BYTES
            buffer += data[: MAX_RESULT_BYTES - len(buffer)]

    def _get_pending_approval(self) -> str | None:
        approval = self._session.state.get_approval(self._report.approval or "")
        return approval.id if approval and approval.status is ApprovalStatus.PENDING else None

    def create_result(self, status: int | None, detail: str = "") -> ToolResult:
        """A negative `status` is the number of the signal that ended the command."""
        if status is None and (approval := self._get_pending_approval()):
            return create_refusal_result(ActionRefusedError(Reason.APPROVAL_PENDING, "", approval=approval))
        content = {
            "exit_status": status,
            **encode_output("stdout", bytes(self._stdout), self._is_truncated),
            **encode_output("stderr", bytes(self._stderr), self._is_truncated),
            "cut": self._is_truncated,
        }
        if self._report.refusal:
            content |= create_refusal_result(self._report.refusal).content
        return ToolResult(content | ({"detail": detail} if detail else {}), is_error=status != 0)
