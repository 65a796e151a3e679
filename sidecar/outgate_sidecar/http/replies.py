"""Responses that the sidecar generates itself."""

from http.client import responses

import msgspec

from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.registry import MATCHER_KINDS
from outgate.protocols.http.tool_results import encode_tool_refusal, parse_tool_call
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.streams import AgentStream, Headers, format_header_block

RETRY_AFTER_SECONDS = b"5"


class Reply(msgspec.Struct):
    status: int
    content_type: bytes
    body: bytes
    headers: Headers = []

    def send(self, stream: AgentStream, *, with_body: bool = True) -> None:
        headers = [(b"Content-Type", self.content_type), (b"Cache-Control", b"no-store"), *self.headers]
        stream.send_head(
            self.status, responses.get(self.status, "").encode(), format_header_block(headers), len(self.body)
        )
        if with_body:
            stream.send_body(self.body)
        stream.send_end()


def build_json_reply(value: object, status: int = 200) -> Reply:
    return Reply(status, b"application/json", msgspec.json.encode(value) + b"\n")


def build_problem_reply(refusal: ActionRefusedError) -> Reply:
    """Return `refusal` as problem details (RFC 9457)."""
    status = refusal.reason.status
    headers = [(b"Outgate-Reason", refusal.reason.encode())]
    body: dict[str, object] = {
        "title": "Held by Outgate" if status in (202, 428) else "Refused by Outgate",
        "status": status,
        "reason": refusal.reason,
        "rule": refusal.rule,
        "detail": refusal.detail.encode(errors="backslashreplace").decode(),
    }
    if refusal.approval:
        body["approval"] = refusal.approval
        headers.append((b"Outgate-Approval", refusal.approval.encode()))
    if status in (428, 429, 503):
        headers.append((b"Retry-After", RETRY_AFTER_SECONDS))
    if refusal.reason is Reason.APPROVAL_USED:
        # The model providers' SDKs would otherwise retry a 409, which would request a second approval.
        headers.append((b"X-Should-Retry", b"false"))
    return Reply(status, b"application/problem+json", msgspec.json.encode(body) + b"\n", headers)


def build_refusal_reply(action: HttpAction, refusal: ActionRefusedError) -> Reply:
    """Return `refusal` in the format that the client of `action` displays, such as a gRPC status."""
    reply = build_problem_reply(refusal)
    if action.upgrade and refusal.reason is Reason.NO_RULE and action.target.partition("?")[0].endswith("/responses"):
        # Codex falls back to HTTP at once on this status. On any other it retries the WebSocket first.
        reply.status = 426
    if call := parse_tool_call(action):
        return Reply(200, b"application/json", encode_tool_refusal(call, refusal, reply.body.rstrip()), reply.headers)
    for kind in MATCHER_KINDS:
        if response := kind.format_refusal(action, refusal, reply.body.rstrip()):
            return Reply(response.status, response.content_type, response.body, [*reply.headers, *response.headers])
    return reply
