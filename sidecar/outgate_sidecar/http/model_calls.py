"""What the relay does for a metered model call: it asks for usage, and refuses in the provider's own format."""

from collections.abc import Sequence
from typing import Any

import msgspec

from outgate.model.prices import ModelApi
from outgate.policy.policy import Policy
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.body_fields import set_json_field
from outgate.protocols.http.matchers.body import decode_body
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.replies import Reply

MAX_ABANDONED_CALL_SECONDS = 900.0
"""Limit: Time for which a model's response is read for its usage, under a budget, after the agent has disconnected.
Beyond it, the call is charged its whole reservation.
"""
# No retry cures these. Every SDK retries 429, and Codex also 402 and 403, but none retries 400.
_FINAL_REASONS = frozenset(
    {Reason.BUDGET_SPENT, Reason.UNPRICED_MODEL, Reason.APPROVAL_DENIED, Reason.APPROVAL_EXPIRED}
)


class DiscardingStream:
    """Replaces the stream of an agent that has disconnected."""

    def send_head(self, status: int, reason: bytes, headers: bytes, length: int | None) -> None: ...

    def send_interim(self, status: int, reason: bytes, headers: bytes) -> None: ...

    def send_body(self, data: bytes) -> None: ...

    def send_end(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None: ...

    def flush(self) -> None: ...

    def set_reading(self, reading: bool) -> None: ...

    def send_continue(self) -> None: ...

    def abort(self) -> None: ...


def add_stream_options(action: HttpAction, options: dict[str, Any]) -> bytes:
    """Return the body of `action`, with no content coding, and with `options` as its `stream_options`."""
    return set_json_field(decode_body(action), ["stream_options"], options, create=True)


def convert_to_provider_error(reply: Reply, refusal: ActionRefusedError, policy: Policy) -> Reply:
    """Add the provider's error fields to the problem details in `reply`, if it finally refuses a model call."""
    rule = policy.rules_by_name.get(refusal.rule or "")
    api = rule.spec.meter if isinstance(rule, CompiledHttpRule) else None
    if api is None or refusal.reason not in _FINAL_REASONS or reply.content_type != b"application/problem+json":
        return reply
    problem = msgspec.json.decode(reply.body)
    headers = [*reply.headers, (b"X-Should-Retry", b"false")]
    if api == "bedrock":
        headers.append((b"X-Amzn-ErrorType", b"ServiceQuotaExceededException"))
    error = _build_error(api, refusal.reason, f"{problem['title']}: {problem['detail']}")
    return Reply(400, b"application/json", msgspec.json.encode(error | problem | {"status": 400}) + b"\n", headers)


def _build_error(api: ModelApi, reason: Reason, message: str) -> dict[str, object]:
    match api:
        case "anthropic":
            return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        case "openai":
            return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": reason}}
        case "gemini":
            return {"error": {"code": 400, "message": message, "status": "FAILED_PRECONDITION"}}
        case "bedrock":
            return {"message": message}
