"""Exec and shell requests: build the `SshAction`, admit it, and relay the command.

Reference: SSH and git / Input to a command

SSH has no request for input, so the sidecar watches for data. If it arrives within 50 ms of a command whose rule lacks
`stdin`, the command is refused. If it arrives later, the command is killed and `ssh` exits with 126. A command whose
input a lock or a budget interrupts is killed too, so that it cannot take a part for the whole. `tee`, `dd` and `cat >`
truncate their file first, so without `stdin` they start only once the client has ended its input.

Killing uses SSH's `signal` request, which OpenSSH ignores for a forced command, under `sudo`, and in some versions for
root. The sidecar then keeps the command's input open: kill it on the server, or it sees the end of its input when the
sidecar disconnects. After a lock, as after any lost connection, a command with no terminal may keep running.
"""

import re
from itertools import filterfalse

from msgspec.structs import replace

from outgate.git.pktline import PktLineTracker
from outgate.model.base import Effect
from outgate.protocols.ssh import tokenizer
from outgate.protocols.ssh.action import SshAction
from outgate.protocols.ssh.commands import MAX_COMMAND_BYTES
from outgate.protocols.ssh.git_commands import LFS_AUTHENTICATE, RECEIVE_PACK, get_git_service
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.ssh import git_push
from outgate_sidecar.ssh.channel import AgentChannel
from outgate_sidecar.ssh.endpoints import SessionEndpoint
from outgate_sidecar.ssh.relay import ChannelRelay, create_input_refusal, relay_exit_status, start_remote_command
from outgate_sidecar.ssh.transcript import Transcript

# How long to wait for input from the client, when its presence changes the decision.
STDIN_PROBE_SECONDS = 0.05

# These truncate a file as they start, and then block on stdin. Killing one when input arrives would be too late, and
# it cannot finish before its input does, so it is not started until the client has sent data or EOF.
_TRUNCATES_THEN_READS = re.compile(
    r"""(?!.*(?:<|\sif=|--help|--version))\s*+
    (?:(?:cd|mkdir|umask)\s[^;&|]*+(?:&&|;)\s*+|sudo\s++(?:-u\s++\S++\s++|-\S++\s++)*+|(?:ba)?sh\s++-c\s++['"])*+
    (?:/usr)?(?:/bin/)?(?:tee\s|dd\s|(?:cat|gzip|gunzip|base64)(?:\s++-\w*+)*+\s*+>)""",
    re.VERBOSE | re.DOTALL,
)
# Clients send these variables by default, so they are dropped without a notice.
_DEFAULT_VARIABLE = re.compile(r"LANG|LANGUAGE|LC_\w+|COLORTERM|NO_COLOR|TERM_PROGRAM\w*|XMODIFIERS|GIT_PROTOCOL")


async def run_command(channel: AgentChannel, agent: SessionEndpoint) -> None:
    command: str | None = agent.channel.get_command()
    git_service = (
        get_git_service(tokenizer.split_command(command)) if command and len(command) <= MAX_COMMAND_BYTES else None
    )
    action = SshAction(
        channel.destination, channel.user, command, bool(git_service) or command is None, bool(agent.terminal)
    )
    action.task = channel.task_token
    variables = agent.channel.get_environment()
    action = _add_permitted_variables(channel, await _detect_stdin(channel, action), variables)
    with await channel.admit(action) as context:
        if dropped_names := sorted(filterfalse(_DEFAULT_VARIABLE.fullmatch, variables.keys() - dict(action.env))):
            channel.write_notice(
                f"the command runs without {', '.join(dropped_names)}, which its rule does not list in env"
            )
        if git_service == LFS_AUTHENTICATE:
            # The server would return a token. Without one, git-lfs uses HTTPS, where the sidecar adds the credential.
            agent.write(b"{}\n")
            context.status = 0
            agent.channel.exit(0)
            return
        if git_service != RECEIVE_PACK or not context.decision.parts:
            await _relay_command(channel, agent, action, context, PktLineTracker() if git_service else None)
            return
        if not await git_push.advertise_refs(channel, agent, action, context):
            return
    await git_push.relay_push(channel, agent, action)


async def _relay_command(
    channel: AgentChannel,
    agent: SessionEndpoint,
    action: SshAction,
    context: ActionContext,
    pktline_tracker: PktLineTracker | None,
) -> None:
    if agent.has_data and not action.stdin:
        raise create_input_refusal(context, "was not started")
    interactive = action.command is None or action.pty
    transcript = Transcript(channel.gate.session, channel.masks, context.seq) if interactive else None
    async with start_remote_command(channel, agent, action, context) as upstream:
        await ChannelRelay(channel, context, upstream, transcript=transcript, pktline_tracker=pktline_tracker).run(
            with_input=action.stdin
        )
        relay_exit_status(agent, upstream, context)


def _has_same_decision(channel: AgentChannel, action: SshAction, other_action: SshAction) -> bool:
    decision, other_decision = channel.preview_decision(action), channel.preview_decision(other_action)
    return decision.rule is other_decision.rule and decision.reason is other_decision.reason


async def _detect_stdin(channel: AgentChannel, action: SshAction) -> SshAction:
    """Return `action` with `stdin` set if it is permitted or data arrives. SSH does not declare use of stdin."""
    action_with_stdin = replace(action, stdin=True)
    if action.stdin:
        return action_with_stdin
    decision = channel.preview_decision(action)
    if decision.rule and _has_same_decision(channel, action, action_with_stdin):
        return action_with_stdin
    must_wait = decision.effect is not Effect.DENY and _TRUNCATES_THEN_READS.match(action.command or "")
    await channel.agent.wait_readable(None if must_wait else STDIN_PROBE_SECONDS)
    return action_with_stdin if channel.agent.has_data else action


def _add_permitted_variables(channel: AgentChannel, action: SshAction, variables: dict[str, str]) -> SshAction:
    """Return `action` with the `variables` that its rule lists. One that raises a signal holds the command."""
    candidates = {pair: replace(action, env=(pair,)) for pair in variables.items()}
    permitted = [
        pair
        for pair, candidate in candidates.items()
        if _has_same_decision(channel, action, candidate) or channel.preview_decision(candidate).signals
    ]
    return replace(action, env=tuple(permitted))
