"""The read-only tools, which send nothing upstream."""

from typing import Annotated

from msgspec import Meta

from outgate_sidecar.internal.approvals import LONG_POLL_SECONDS, get_approval_status
from outgate_sidecar.internal.capabilities import get_capabilities, render_capabilities
from outgate_sidecar.internal.tools.tool import TimeoutSeconds, Tool, ToolContext, ToolResult


class Capabilities(Tool, frozen=True):
    """Lists what you may do: the hosts, paths and commands that the policy permits, and which need approval."""

    async def run(self, context: ToolContext) -> ToolResult:
        session = context.http_services.gate.session
        return ToolResult(get_capabilities(session, context.token), text=render_capabilities(session, context.token))


class WaitForApproval(Tool, frozen=True):
    """Waits for a person to answer a held action. The status is pending, approved, denied, expired or sent."""

    approval: Annotated[str, Meta(max_length=64, description="The id that the held call returned.")]
    timeout: TimeoutSeconds = LONG_POLL_SECONDS

    async def run(self, context: ToolContext) -> ToolResult:
        return ToolResult(
            await get_approval_status(
                context.http_services.gate.session, context.deferred_queue, self.approval, self.timeout
            )
        )
