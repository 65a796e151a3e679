"""Local port forwarding (`ssh -L`, `-D` and `-W`) through the upstream server."""

import asyncio

import asyncssh

from outgate.protocols.ssh.action import ForwardAction
from outgate.protocols.ssh.forward import parse_forward_target
from outgate.reasons import ActionRefusedError
from outgate_sidecar.ssh.channel import AgentChannel
from outgate_sidecar.ssh.endpoints import UpstreamEndpoint
from outgate_sidecar.ssh.relay import ChannelRelay


async def forward_port(
    channel: AgentChannel, host: str, port: int, opened: asyncio.Future[ActionRefusedError | None]
) -> None:
    """Relay to `host`:`port`. Resolve `opened` once the server has connected, which confirms the agent's channel."""
    try:
        target = parse_forward_target(channel.gate.session.policy, host, port)
    except ActionRefusedError as refusal:
        raise channel.record_refusal(f"(forward to {host[:255]}:{port})", refusal) from None

    async def connect(connection: asyncssh.SSHClientConnection, endpoint: UpstreamEndpoint) -> None:
        await connection.create_connection(lambda: endpoint, target.host, target.port)

    with await channel.admit(ForwardAction(channel.destination, channel.user, target)) as context:
        async with channel.pool.open_channel(context, connect) as upstream:
            opened.set_result(None)
            await channel.agent.changed.wait_until(lambda: channel.agent.channel)
            await ChannelRelay(channel, context, upstream).run()
