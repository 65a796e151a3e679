"""The reply to a repeat of a deferred request that has been sent: its saved response."""

from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.tool_results import encode_saved_result, encode_tool_error, parse_tool_call
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.replies import Reply
from outgate_sidecar.http.subrequest import SubrequestResult
from outgate_sidecar.http.tool_calls import format_server_error

_REPLY_HEADERS = (b"content-type", b"cache-control")


def build_saved_reply(action: HttpAction, approval_id: str, result: SubrequestResult | None) -> Reply:
    """Raise `ActionRefusedError` if `result` is missing or incomplete."""
    if result is None or result.cut:
        status = f", and answered with status {result.status}" if result and result.status else ""
        detail = (
            f"This action was approved and attempted once{status}, but its complete response is not available. "
            "It was not sent again. Check whether it took effect."
        )
        raise ActionRefusedError(Reason.APPROVAL_USED, detail, approval=approval_id)
    marker = (b"Outgate-Approval", approval_id.encode())
    if call := parse_tool_call(action):
        body = encode_saved_result(call, result.body) or encode_tool_error(
            call, format_server_error(result.status, result.body)
        )
        return Reply(200, b"application/json", body, [marker])
    content_type = next((value for name, value in result.headers if name.lower() == b"content-type"), None)
    headers = [(name, value) for name, value in result.headers if name.lower() not in _REPLY_HEADERS]
    return Reply(result.status, content_type or b"application/octet-stream", result.body, [*headers, marker])
