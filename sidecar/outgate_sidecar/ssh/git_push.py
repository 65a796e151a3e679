"""A git push over SSH, as two actions: the ref advertisement, and then the ref updates.

Each action runs its own git-receive-pack, as smart HTTP does. So the updates are sent under their own rule and
credential, and no server process waits for an approval. The server verifies each ref's old commit, so a change between
the two actions is harmless.
"""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from outgate.action import BodyNeededError
from outgate.git import pktline
from outgate.git.push import Push, encode_rejection, parse_push
from outgate.git.report import has_pack
from outgate.model.base import Effect
from outgate.protocols.ssh.action import SshAction
from outgate.reasons import ActionRefusedError
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.git.spool import PackSpool
from outgate_sidecar.ssh.channel import AgentChannel
from outgate_sidecar.ssh.endpoints import SessionEndpoint, UpstreamEndpoint
from outgate_sidecar.ssh.relay import ChannelRelay, relay_exit_status, start_remote_command

# Git reads a rejection only after it has written the complete pack.
DISCARD_TIMEOUT_SECONDS = 20.0
# Each chunk causes the updates to be parsed from the start, so the delay between parses grows with their size.
_REPARSE_BYTES_PER_SECOND = 4 * 2**20
_CHUNK_BYTES = 256 * 1024


async def advertise_refs(
    channel: AgentChannel, agent: SessionEndpoint, action: SshAction, context: ActionContext
) -> bool:
    """Relay the server's ref advertisement, and no input from the agent. Return False if the command failed."""
    async with start_remote_command(channel, agent, action, context) as upstream:
        upstream.write(pktline.FLUSH)
        upstream.channel.write_eof()
        await ChannelRelay(channel, context, upstream).relay_output()
        await upstream.wait_closed()
        context.status = upstream.channel.get_exit_status()
        if context.status != 0:
            relay_exit_status(agent, upstream, context)
    return bool(context.status == 0)


async def relay_push(channel: AgentChannel, agent: SessionEndpoint, action: SshAction) -> None:
    try:
        parsed_push, buffered_input = await _read_updates(agent)
    except ActionRefusedError as refusal:
        raise channel.record_refusal(action.format_request(), refusal) from None
    if not parsed_push.updates:
        agent.channel.exit(0)
        return
    action = replace(action, push=parsed_push)
    spool = PackSpool(channel.gate.session.journal.directory.parent)
    try:
        await _inspect_push(channel, agent, action, spool, buffered_input)
        with await channel.admit(action) as context:
            async with start_remote_command(channel, agent, action, context) as upstream:
                await _PushRelay(channel, context, upstream, spool).run()
                relay_exit_status(agent, upstream, context)
    except ActionRefusedError as refusal:
        if not channel.relaying:
            await _reject_push(agent, encode_rejection(parsed_push, refusal, explain=False))
        raise
    finally:
        spool.close()


async def _inspect_push(
    channel: AgentChannel, agent: SessionEndpoint, action: SshAction, spool: PackSpool, buffered_input: bytes
) -> None:
    """Read the pack of a push that the rules permit, so that the gate can evaluate its contents."""
    decision = channel.preview_decision(action)
    try:
        spool.append(buffered_input)
        if decision.effect is not Effect.DENY and has_pack(decision.parts):
            from outgate_sidecar.ssh.git_inspection import inspect_push

            await inspect_push(channel, agent, action, decision, spool)
    except ActionRefusedError as refusal:
        raise channel.record_refusal(action.format_request(), refusal) from None
    channel.evidence = action.push_report.evidence if action.push_report else ()


class _PushRelay(ChannelRelay):
    """Sends the spooled part of a push before any further input."""

    def __init__(
        self, channel: AgentChannel, context: ActionContext, upstream: UpstreamEndpoint, spool: PackSpool
    ) -> None:
        super().__init__(channel, context, upstream, output_filter=_AdvertisementFilter())
        self._spool = spool

    async def _relay_input(self, data: bytes) -> None:
        for offset in range(0, self._spool.size, _CHUNK_BYTES):
            chunk = self._spool.read_at(offset, _CHUNK_BYTES)
            await self._context.reserve_bytes(len(chunk))
            self._context.send(chunk)
            await self._upstream.send(chunk)
        await super()._relay_input(data)


async def _read_updates(agent: SessionEndpoint) -> tuple[Push, bytes]:
    data = b""
    while True:
        chunk, _ = await agent.read()
        data += chunk
        try:
            return parse_push(data, complete=not chunk) if data else Push(), data
        except BodyNeededError:
            await asyncio.sleep(len(data) / _REPARSE_BYTES_PER_SECOND)


async def _reject_push(agent: SessionEndpoint, report: bytes) -> None:
    agent.write(report)
    with suppress(TimeoutError):
        async with asyncio.timeout(DISCARD_TIMEOUT_SECONDS):
            while (await agent.read())[0]:
                pass


class _AdvertisementFilter:
    """Drops the pkt-lines up to the first flush-pkt, because the client already received the advertisement."""

    def __init__(self) -> None:
        self._partial: bytes | None = b""

    def __call__(self, data: bytes) -> bytes:
        if self._partial is None:
            return data
        data, offset = self._partial + data, 0
        while offset + 4 <= len(data):
            size = pktline.parse_line_size(data[offset : offset + 4])
            if not size:
                self._partial = None
                return data[offset + 4 :]
            if offset + size > len(data):
                break
            offset += size
        self._partial = data[offset:]
        return b""
