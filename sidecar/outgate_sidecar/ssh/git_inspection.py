"""The inspection of a git push over SSH."""

import shlex

from msgspec.structs import replace

from outgate.git import pktline
from outgate.git.push import Push
from outgate.policy.decision import Decision
from outgate.protocols.ssh import tokenizer
from outgate.protocols.ssh.action import SshAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.git.inspector import PushInspector, check_fetch_allowed, create_size_error
from outgate_sidecar.git.spool import PackSpool
from outgate_sidecar.ssh.channel import AgentChannel
from outgate_sidecar.ssh.endpoints import SessionEndpoint
from outgate_sidecar.ssh.relay import start_remote_command


async def inspect_push(
    channel: AgentChannel, agent: SessionEndpoint, action: SshAction, decision: Decision, spool: PackSpool
) -> None:
    """Append the push to `spool` until that is full, and set `action.push_report`.

    Not every client closes its input after the pack, so the pack is parsed as it arrives, to find its end.
    """
    assert action.push

    async def upload_pack(request: bytes | None, response: PackSpool) -> None:
        fetch = _build_fetch(action)
        check_fetch_allowed(channel.gate.session, fetch)
        with await channel.admit(fetch) as context:
            async with start_remote_command(channel, agent, fetch, context) as upstream:
                await context.reserve_bytes(len(data := request or pktline.FLUSH))
                await upstream.send(context.send(data))
                upstream.channel.write_eof()
                context.is_sending = False
                while (chunk := await upstream.read())[0]:
                    context.check_open()
                    if not chunk[1]:
                        response.append(chunk[0])
                await upstream.wait_closed()
                context.status = upstream.channel.get_exit_status()
        if context.status != 0:
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The fetch failed.")

    async def receive_chunk() -> None:
        spool.append((await agent.read())[0])

    def read_at(offset: int, size: int) -> bytes:
        if offset >= spool.size:
            if spool.is_full:
                raise create_size_error(spool.size)
            inspector.call_from_thread(receive_chunk())
        return spool.read_at(offset, size)

    with PushInspector(channel.gate.session, action, decision, upload_pack) as inspector:
        await inspector.read_pack(read_at, action.push.pack_offset)
        await inspector.attach_report()


def _build_fetch(push: SshAction) -> SshAction:
    path = (tokenizer.split_command(push.command or "") or [""])[-1]
    # Git servers expect the path in single quotes, which `shlex.quote` omits unless the text needs them.
    command = f"git-upload-pack {shlex.quote(f'{path} ').removesuffix(" '")}'"
    return replace(push, command=command, env=(("GIT_PROTOCOL", "version=2"),), push=Push())
