"""Routes the requests for outgate.internal. None of them leaves the pod except through the gate."""

from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import parse_qs

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.dispatcher import ProtocolDispatcher
from outgate_sidecar.http.deferred import DeferredRequestQueue
from outgate_sidecar.http.exchange import HttpServices
from outgate_sidecar.http.replies import Reply, build_json_reply
from outgate_sidecar.internal.approvals import LONG_POLL_SECONDS, get_approval_status
from outgate_sidecar.internal.capabilities import get_capabilities, render_capabilities
from outgate_sidecar.internal.tasks import narrow_task_token

if TYPE_CHECKING:
    from outgate_sidecar.internal.mcp import McpServer

_ROUTES_HINT = (
    "GET / or /index.md lists what you may do, GET /approvals/ID returns an approval's status, "
    "POST /tasks narrows a task's token, and /mcp is MCP."
)


class InternalRouter:
    def __init__(
        self, http_services: HttpServices, deferred_queue: DeferredRequestQueue, dispatcher: ProtocolDispatcher
    ) -> None:
        self._http_services = http_services
        self._deferred_queue = deferred_queue
        self._dispatcher = dispatcher

    @cached_property
    def _mcp(self) -> McpServer:
        from outgate_sidecar.internal.mcp import McpServer
        from outgate_sidecar.internal.tools.tool import ToolContext

        return McpServer(ToolContext(self._http_services, self._deferred_queue, self._dispatcher))

    async def handle_request(self, request: HttpAction) -> Reply:
        """Return the reply to `request`, whose body must be complete."""
        session = self._http_services.gate.session
        path, _, query = request.target.partition("?")
        if path in ("/mcp", "/mcp/"):
            return await self._mcp.handle_request(request)
        if (request.method, path) == ("POST", "/tasks"):
            return build_json_reply(narrow_task_token(session.state, request))
        if request.method in ("GET", "HEAD"):
            if path == "/index.md" or (path == "/" and _prefers_text(request.headers.get(b"accept", b""))):
                text = render_capabilities(session, request.token)
                return Reply(200, b"text/markdown; charset=utf-8", text.encode())
            if path in ("/", "/index.json"):
                return build_json_reply(get_capabilities(session, request.token))
            if path.startswith("/approvals/"):
                timeout_seconds = LONG_POLL_SECONDS if "wait" in parse_qs(query, keep_blank_values=True) else 0
                approval_id = path.removeprefix("/approvals/")
                return build_json_reply(
                    await get_approval_status(session, self._deferred_queue, approval_id, timeout_seconds)
                )
        raise ActionRefusedError(Reason.NOT_FOUND, f"There is no such page. {_ROUTES_HINT}")


def _prefers_text(accept: bytes) -> bool:
    return b"text/" in accept.lower().partition(b"application/json")[0]
