"""Scrubbers: streaming filters for response bodies that need more than a literal search for secrets.

A *scrubber* decodes a content coding or a framing (WebSocket, gRPC) so that secrets can be masked inside it, or applies
a rule's `redact`, `vouches` and `wrap`. Each kind is imported on first use, so a policy loads only what it needs.
"""

from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.http.byte_ranges import is_range_request
from outgate_sidecar.http.scrubbing.downloads import serves_only_packages
from outgate_sidecar.http.scrubbing.scrubber import Scrubber
from outgate_sidecar.masking.registry import SecretRegistry

__all__ = ["OpaqueBody", "Scrubber", "select_scrubber"]


class OpaqueBody:
    """A compressed body that is forwarded unread. Decoding would be most of its cost, and its host knows no secret."""


def select_scrubber(
    action: HttpAction, context: ActionContext, status: int, content_fields: dict[bytes, bytes], masks: SecretRegistry
) -> Scrubber | OpaqueBody | None:
    """Return None if the body can be masked without decoding. `content_fields` has the headers that describe it."""
    scrubber: Scrubber | None = None
    media_type = content_fields.get(b"content-type", b"")
    if status == 101:
        from outgate_sidecar.http.scrubbing.websocket import WebSocketScrubber

        scrubber = WebSocketScrubber(masks)
    elif context.containment.reads_response or context.decision.parts:
        from outgate_sidecar.http.scrubbing.selection import select_content_scrubber

        scrubber = select_content_scrubber(action, context, status, media_type, masks)
    if isinstance(rule := context.decision.rule, CompiledHttpRule) and rule.spec.issued_tokens and status < 300:
        from outgate_sidecar.http.scrubbing.issued_tokens import IssuedTokenScrubber

        if status == 206:
            raise ActionRefusedError(Reason.UNREDACTABLE, "The rule has issuedTokens, so it cannot serve a range.")
        context.issued_tokens.bind_to_grant(context.grant)
        scrubber = IssuedTokenScrubber(masks, scrubber, rule.name, rule.spec.issued_tokens, context.issued_tokens)
    call = context.decision.model_call
    if call and call.stream_options and context.meter and b"event-stream" in media_type:
        from outgate_sidecar.http.scrubbing.usage_events import UsageEventScrubber

        scrubber = UsageEventScrubber(masks, scrubber, context.meter.feed)
    if scrubber is None and media_type.startswith(b"application/grpc") and b"-text" not in media_type:
        from outgate_sidecar.http.scrubbing.grpc import GrpcScrubber

        scrubber = GrpcScrubber(masks, content_fields.get(b"grpc-encoding", b""))
    if scrubber is None and status == 206 and masks.max_span_bytes and is_range_request(action):
        return None  # A slice of a compressed object cannot be decoded. `RangeRequest` has checked it.
    if b"content-encoding" not in content_fields:
        return scrubber
    from outgate_sidecar.http.scrubbing.codings import CodingScrubber, parse_codings

    codings = parse_codings(content_fields[b"content-encoding"])
    if not codings or not (scrubber or call or masks.max_span_bytes or context.policy.containment.needs_text):
        return scrubber
    if scrubber is None and status == 200 and serves_only_packages(context.policy, action.destination):
        return OpaqueBody()
    accept_encoding = action.headers.get(b"accept-encoding", b"")
    return CodingScrubber(
        masks, codings, accept_encoding=accept_encoding, inner=scrubber, on_text=context.add_decoded_text
    )
