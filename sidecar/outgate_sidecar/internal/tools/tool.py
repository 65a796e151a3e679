"""The base class of a tool, with its context and result types."""

import base64
import codecs
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.dispatcher import ProtocolDispatcher
from outgate_sidecar.http.deferred import DeferredRequestQueue
from outgate_sidecar.http.exchange import HttpServices

Json = dict[str, Any]

# Longer than the default `hold`, and shorter than the 60 s timeout of common MCP clients.
DEFAULT_TIMEOUT_SECONDS = 50.0
"""Limit: Default `timeout` of `http_request` and `ssh_exec`. Beyond it, the call returns an error result."""
MAX_TIMEOUT_SECONDS = 600
"""Limit: A tool call's `timeout` argument. Beyond it, the call is refused with `malformed`."""
TimeoutSeconds = Annotated[
    float, msgspec.Meta(gt=0, le=MAX_TIMEOUT_SECONDS, description="Seconds to allow, with any wait for approval.")
]

_NEXT_STEP_BY_REASON = {
    Reason.APPROVAL_PENDING: "Call wait_for_approval until it is approved, then make exactly the same call again.",
    Reason.APPROVAL_DEFERRED: "Do not make this call again. wait_for_approval gives the response.",
}


class ToolContext(NamedTuple):
    """`token` is the task token from the MCP request's header, which the model cannot set."""

    http_services: HttpServices
    deferred_queue: DeferredRequestQueue
    dispatcher: ProtocolDispatcher
    token: str = ""


class ToolResult(NamedTuple):
    """`text` is shown to the model. If it is empty, `content` is shown as JSON."""

    content: Json
    is_error: bool = False
    text: str = ""


class Tool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    has_side_effects: ClassVar[bool] = False

    async def run(self, context: ToolContext) -> ToolResult:
        """May raise `ActionRefusedError`."""
        raise NotImplementedError


def create_refusal_result(refusal: ActionRefusedError) -> ToolResult:
    content: Json = {"reason": refusal.reason, "rule": refusal.rule, "detail": refusal.detail}
    if refusal.approval:
        content["approval"] = refusal.approval
    if refusal.reason in _NEXT_STEP_BY_REASON:
        content |= {"detail": "This action is waiting for a person.", "next": _NEXT_STEP_BY_REASON[refusal.reason]}
    return ToolResult(content, is_error=refusal.reason is not Reason.APPROVAL_DEFERRED)


def encode_output(name: str, data: bytes, is_truncated: bool) -> Json:
    """Return `data` as text under `name`, or under `<name>_base64` if it is not UTF-8.

    If `is_truncated`, an incomplete final character is dropped.
    """
    try:
        return {name: codecs.getincrementaldecoder("utf-8")().decode(data, final=not is_truncated)}
    except UnicodeDecodeError:
        return {f"{name}_base64": base64.b64encode(data).decode()}
