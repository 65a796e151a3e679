"""The tools of the MCP server. Each is a struct of its arguments, whose docstring the model reads."""

from functools import cache

import msgspec

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import convert_to_refusal
from outgate_sidecar.internal.tools.http_request import HttpRequest
from outgate_sidecar.internal.tools.queries import Capabilities, WaitForApproval
from outgate_sidecar.internal.tools.ssh_exec import SshExec
from outgate_sidecar.internal.tools.tool import Json, Tool, ToolContext, create_refusal_result

TOOLS: dict[str, type[Tool]] = {
    "capabilities": Capabilities,
    "http_request": HttpRequest,
    "ssh_exec": SshExec,
    "wait_for_approval": WaitForApproval,
}


@cache
def list_tools() -> list[Json]:
    schemas = msgspec.json.schema_components(TOOLS.values())[1]
    return [
        {
            "name": name,
            "description": " ".join(schemas[tool.__name__].pop("description").split()),
            "inputSchema": schemas[tool.__name__],
            "annotations": {"readOnlyHint": not tool.has_side_effects, "openWorldHint": tool.has_side_effects},
        }
        for name, tool in TOOLS.items()
    ]


async def call_tool(name: str, arguments: msgspec.Raw, context: ToolContext) -> Json:
    """Run a tool. A refusal is returned as a result and not as a protocol error, so that the model reads it.

    An unexpected exception, in the tool or in one of its tasks, is logged and returned as an `internal` refusal.
    """
    try:
        tool = msgspec.json.decode(b"{}" if arguments == msgspec.Raw(b"null") else arguments, type=TOOLS[name])
        result = await tool.run(context)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        result = create_refusal_result(
            ActionRefusedError(Reason.MALFORMED, f"The arguments of {name} are not valid: {str(error)[:256]}.")
        )
    except Exception as error:
        result = create_refusal_result(convert_to_refusal(error))
    return {
        "content": [{"type": "text", "text": result.text or msgspec.json.encode(result.content).decode()}],
        "structuredContent": result.content,
        "isError": result.is_error,
    }
