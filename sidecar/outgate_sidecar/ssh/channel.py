"""One SSH channel that the agent opened, as a client of the gate."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from outgate.action import Destination
from outgate.decide import decide
from outgate.escaping import escape_control_characters
from outgate.headline import Evidence
from outgate.policy.decision import Decision
from outgate.protocols.ssh.action import BaseSshAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.event_loop import log_error
from outgate_sidecar.gate.action_context import ActionContext, OutcomeFault, convert_to_refusal
from outgate_sidecar.gate.client import ActionClient
from outgate_sidecar.gate.gate import Gate
from outgate_sidecar.masking.registry import SecretRegistry
from outgate_sidecar.ssh.endpoints import STDERR, ChannelEndpoint, SessionEndpoint
from outgate_sidecar.ssh.pool import SshConnectionPool

LINGER_SECONDS = 30.0
"""Limit: Delivery of buffered input after an SSH client has closed its channel. Beyond it, the rest is discarded."""


@dataclass(frozen=True)
class SshServices:
    gate: Gate
    masks: SecretRegistry
    pool: SshConnectionPool
    # Serializes sftp mkdir and rename, so that a path cannot become a directory between its check and its rename.
    rename_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class ChannelReport:
    """The result of a channel, for a client inside the sidecar. Unlike stderr, a remote command cannot forge it."""

    approval: str | None = None
    refusal: ActionRefusedError | None = None


class AgentChannel(ActionClient):
    waits_until_expiry = True

    def __init__(
        self,
        services: SshServices,
        destination: Destination,
        user: str,
        agent: ChannelEndpoint,
        task_token: str = "",
        report: ChannelReport | None = None,
    ) -> None:
        self.gate, self.masks, self.pool = services.gate, services.masks, services.pool
        self.rename_lock = services.rename_lock
        self.destination = destination
        self.user = user
        self.task_token = task_token
        self.agent = agent
        self.report = report
        self.relaying = False
        self.evidence: Sequence[Evidence] = ()
        self._abort_refusal: asyncio.Future[ActionRefusedError] = asyncio.get_running_loop().create_future()

    async def run(self, coroutine: Coroutine[Any, Any, None]) -> ActionRefusedError | None:
        """Run `coroutine` until it returns, is refused or aborted, or the agent closes. Return the refusal, if any."""

        async def raise_on_abort() -> None:
            raise await asyncio.shield(self._abort_refusal)

        async def wait_for_agent_close() -> None:
            await self.agent.changed.wait_until(lambda: self.agent.closed)
            if self.relaying:
                # Input sent before the close may still be buffered. The relay returns once it is delivered.
                await asyncio.sleep(LINGER_SECONDS)

        try:
            await run_until_first_completes(raise_on_abort(), coroutine, wait_for_agent_close())
        except ActionRefusedError as refusal:
            return refusal
        except Exception as error:
            # An exception inside an action is already a refusal with an outcome record. This one is unrecorded.
            return self.record_refusal("(channel)", convert_to_refusal(error))
        return None

    def preview_decision(self, action: BaseSshAction) -> Decision:
        """Return the current decision for `action`, without admitting or recording it."""
        session = self.gate.session
        return decide(session.policy, session.state, action, monotonic())

    def record_refusal(self, description: str, refusal: ActionRefusedError) -> ActionRefusedError:
        """Record and return a `refusal` that the gate did not raise."""
        self.gate.record_refusal("ssh", f"ssh {self.user}@{self.destination.authority} {description}", refusal)
        return refusal

    async def admit(self, action: BaseSshAction, parent: ActionContext | None = None) -> ActionContext:
        context = await self.gate.admit(action, self, parent)
        # asyncssh does not report a close that is queued behind unread input, so check the channel's state.
        if self.agent.channel and self.agent.channel.is_closing():
            context.close(OutcomeFault.AGENT_GONE)
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The client disconnected.")
        return context

    def write_notice(self, text: str) -> None:
        """Write `text` as one line to the client's stderr. A forwarded channel has no stderr, so nothing is written."""
        if isinstance(self.agent, SessionEndpoint):
            line_ending = "\r\n" if self.agent.terminal else "\n"
            self.agent.write(f"outgate: {escape_control_characters(text)}{line_ending}".encode(), STDERR)

    async def collect_evidence(self, decision: Decision) -> Sequence[Evidence]:
        return self.evidence

    def notify_held(self, approval: str) -> None:
        if self.report is None:
            self.write_notice(f"waiting for approval {approval}")
        else:
            self.report.approval = approval

    def abort_action(self, refusal: ActionRefusedError) -> None:
        if not self._abort_refusal.done():
            self._abort_refusal.set_result(refusal)


async def run_until_first_completes(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run `coroutines` until one completes, cancel and await the others, and propagate the first one's exception."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        first_completed = next(task for task in tasks if task.done())
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        error = None if task is first_completed or task.cancelled() else task.exception()
        if error and not isinstance(error, ActionRefusedError | OSError):
            log_error("an SSH channel's subtask failed", error)
    first_completed.result()
