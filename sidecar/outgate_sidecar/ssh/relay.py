"""Starting an admitted command on the server, and relaying a channel's data and exit status."""

import asyncio
import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import asyncssh

from outgate.git.pktline import PktLineTracker
from outgate.protocols.ssh.action import SshAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import ActionContext, Deliverable, OutcomeFault, ResponseStream
from outgate_sidecar.ssh.channel import AgentChannel, run_until_first_completes
from outgate_sidecar.ssh.endpoints import STDERR, SessionEndpoint, UpstreamEndpoint
from outgate_sidecar.ssh.transcript import Transcript

# The server may be waiting for the client to read the withheld bytes.
WITHHOLD_TIMEOUT_SECONDS = 0.1
"""Limit: Withholding SSH output that may be the start of a secret.

Beyond it, the output is delivered, and only the rest of that secret is masked.
"""
# How long EOF on a command's output is delayed while its exit status is pending.
EXIT_STATUS_TIMEOUT_SECONDS = 1.0


class ChannelRelay:
    """Copies data in both directions. `output_filter` transforms stdout, and `transcript` records both directions.

    `pktline_tracker` is for git, which waits for a response after a pkt-line. No secret spans two pkt-lines, so output
    is flushed at each boundary.
    """

    def __init__(
        self,
        channel: AgentChannel,
        context: ActionContext,
        upstream: UpstreamEndpoint,
        *,
        output_filter: Callable[[bytes], bytes] | None = None,
        transcript: Transcript | None = None,
        pktline_tracker: PktLineTracker | None = None,
    ) -> None:
        self._channel = channel
        self._agent = channel.agent
        self._context = context
        self._upstream = upstream
        self._output_filter = output_filter
        self._transcript = transcript
        self._pktline_tracker = pktline_tracker
        self._input_incomplete = False

    async def run(self, buffered_input: bytes = b"", *, with_input: bool = True) -> None:
        """Relay until either side closes the channel. `buffered_input` is sent before further input is read."""
        self._channel.relaying = True
        self._context.is_sending = with_input
        try:
            await run_until_first_completes(
                self._relay_output_until_closed(),
                self._relay_input(buffered_input) if with_input else self._refuse_input(),
            )
        except ActionRefusedError, asyncio.CancelledError:
            self._kill_if_input_incomplete()
            raise

    def _kill_if_input_incomplete(self) -> None:
        """Send SIGKILL, because closing the channel closes stdin and the command would treat partial input as complete.

        The server handles the signal before the close. Git detects truncation itself, and would leave lock files.
        """
        is_command = isinstance(self._agent, SessionEndpoint) and not (self._pktline_tracker or self._output_filter)
        if self._input_incomplete and is_command and not self._upstream.channel.is_closing():
            self._upstream.channel.send_signal("KILL")

    async def relay_output(self) -> None:
        """Mask and relay the server's stdout and stderr until EOF."""
        responses = {stream: ResponseStream(self._context) for stream in (None, STDERR)}
        while True:
            has_withheld_bytes = any(response.withheld_bytes for response in responses.values())
            if has_withheld_bytes and not await self._upstream.wait_readable(WITHHOLD_TIMEOUT_SECONDS):
                for stream, response in responses.items():
                    await self._write_to_agent(response.deliver(b"", flush=True), stream)
            data, stream = await self._upstream.read()
            if not data:
                break
            data = self._output_filter(data) if self._output_filter and not stream else data
            flush = not stream and self._pktline_tracker is not None and self._pktline_tracker.feed_chunk(data)
            await self._write_to_agent(responses[stream].deliver(data, flush=flush), stream)
        for stream, response in responses.items():
            await self._write_to_agent(response.finish(), stream)

    async def _write_to_agent(self, data: Deliverable, stream: int | None) -> None:
        if data:
            if self._transcript:
                self._transcript.record_output(data)
            await self._context.share_state()
            await self._agent.send(data, stream)

    async def _relay_output_until_closed(self) -> None:
        await self.relay_output()
        # A multiplexed client closes as soon as both directions have ended, and would miss the exit status.
        should_send_eof = True
        if isinstance(self._agent, SessionEndpoint):
            await self._upstream.changed.wait_until(lambda: self._upstream.closed, EXIT_STATUS_TIMEOUT_SECONDS)
            should_send_eof = not self._upstream.closed and not self._agent.at_eof
        if should_send_eof:
            self._agent.channel.write_eof()
        await self._upstream.wait_closed()
        await self._context.share_state()  # The exit status is data too.

    async def _relay_input(self, data: bytes) -> None:
        while data or (data := (await self._agent.read())[0]):
            self._input_incomplete = True
            await self._context.reserve_bytes(len(data))
            self._context.send(data)
            if self._transcript:
                self._transcript.record_input(data)
            await self._upstream.send(data)
            data = b""
        self._finish_input()
        await self._agent.changed.wait_until(lambda: self._agent.closed)
        if self._upstream.channel.get_write_buffer_size():
            self._upstream.channel.close()
            await self._upstream.wait_closed()

    async def _refuse_input(self) -> None:
        """Forward EOF only when the agent sends it. Raise `ActionRefusedError` if it sends data instead."""
        if (await self._agent.read())[0]:
            # A server may ignore the signal, as OpenSSH 9.2 does for root. Closing a terminal hangs it up.
            self._input_incomplete = True
            self._upstream.keep_open = self._transcript is None
            raise create_input_refusal(self._context, "was sent SIGKILL. It may have run in part, or still be waiting")
        self._finish_input()
        await self._agent.changed.wait_until(lambda: self._agent.closed)

    def _finish_input(self) -> None:
        self._upstream.channel.write_eof()
        self._context.is_sending = self._input_incomplete = False


def create_input_refusal(context: ActionContext, consequence: str) -> ActionRefusedError:
    """Return the refusal for input that arrives after a command was admitted without any."""
    rule = context.decision.rule
    detail = (
        f"Input arrived for a command that was permitted without any, so the command {consequence}. "
        "Set stdin: true on its rule, or send no input (ssh -n)."
    )
    return ActionRefusedError(Reason.NO_RULE, detail, rule.name if rule else None)


def start_remote_command(
    channel: AgentChannel, agent: SessionEndpoint, action: SshAction, context: ActionContext
) -> AbstractAsyncContextManager[UpstreamEndpoint]:
    async def open_session(connection: asyncssh.SSHClientConnection, endpoint: UpstreamEndpoint) -> None:
        term_type, size, modes = agent.terminal if action.pty and agent.terminal else ("", (0, 0, 0, 0), {})
        if context.approved and action.pty and not action.stdin:
            # The card shows only that there is a terminal. Its type, modes and size changes could carry data.
            (term_type, size, modes), agent.terminal = ("xterm", (80, 24, 0, 0), {}), None
        await connection.create_session(
            lambda: endpoint,
            action.command,
            env=dict(action.env),
            request_pty="force" if action.pty else False,
            term_type=term_type if re.fullmatch(r"[\w.+-]{0,64}", term_type) else "dumb",
            term_size=size,
            term_modes=modes,
            encoding=None,
        )
        agent.upstream = endpoint
        if agent.terminal and agent.terminal[1] != size:
            agent.terminal_size_changed(*agent.terminal[1])

    return channel.pool.open_channel(context, open_session)


def relay_exit_status(agent: SessionEndpoint, upstream: UpstreamEndpoint, context: ActionContext) -> None:
    if agent.closed:
        context.close(OutcomeFault.AGENT_GONE)
        return
    context.apply_response_labels()
    if signal := upstream.channel.get_exit_signal():
        context.close(OutcomeFault.SIGNAL)
        agent.channel.exit_with_signal(signal[0] if re.fullmatch("[A-Z0-9]{1,8}", signal[0]) else "KILL", signal[1])
    elif (status := upstream.channel.get_exit_status()) is not None:
        context.status = status
        agent.channel.exit(status)
    else:
        detail = f"{context.action.destination.authority} closed with no exit status. The command may have run."
        raise ActionRefusedError(Reason.UPSTREAM_FAILED, detail)
