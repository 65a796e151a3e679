"""Selects the scrubber for a response whose rule filters MCP listings, redacts, vouches or wraps."""

import secrets
from collections.abc import Callable
from functools import partial

from outgate.containment.labelling import get_response_containments
from outgate.containment.mcp_responses import McpResponseRouter, is_mcp_exchange
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.kubernetes_requests import KubernetesRequest
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.http.scrubbing.documents import (
    JSON_LINES,
    DelimiterScrubber,
    DocumentScrubber,
    Transform,
    WorkerTransform,
)
from outgate_sidecar.http.scrubbing.scrubber import Scrubber
from outgate_sidecar.masking.registry import SecretRegistry


def select_content_scrubber(
    action: HttpAction, context: ActionContext, status: int, media_type: bytes, masks: SecretRegistry
) -> Scrubber | None:
    decision, session, source = context.decision, context.session, context.apply_response_labels()
    transforms: list[Transform] = []
    if status == 200 and any(getattr(part, "lists", False) for part in decision.parts):
        from outgate.protocols.http.matchers.mcp import filter_listing

        transforms.append(partial(filter_listing, context.policy, decision.token_state or session.state, action))

    router = None
    if is_mcp_exchange(decision):
        handles, nonce = session.response_history.handles, secrets.token_hex(12)
        router = McpResponseRouter(context.policy, action, decision, handles, source, context.add_labels, nonce)
        transforms.append(router.route_document)

    containments = get_response_containments(context.policy, decision)
    redacts = any(containment.redact for containment in containments)
    wraps = any(containment.wrap for containment in containments)
    if any(containment.reads_response for containment in containments):
        from outgate.containment.response_filter import ResponseFilter, create_delimiters
        from outgate.containment.vouching import ResponseVoucher

        if redacts and status == 206:
            raise ActionRefusedError(
                Reason.UNREDACTABLE, "The rule redacts this response, so it cannot be requested in ranges."
            )
        delimiters = create_delimiters(secrets.token_hex(12), source.target, source.labels) if wraps else None
        mcp = any(containment.mcp for containment in containments)
        is_text = media_type.lower().startswith(b"text/") and b"event-stream" not in media_type
        if delimiters and is_text and not (mcp or redacts):
            return DelimiterScrubber(masks, delimiters)
        succeeded = 200 <= status < 300
        voucher = None
        if succeeded and any(containment.vouches or containment.owner for containment in containments):
            earlier_calls = router.earlier_calls if router else b""
            voucher = ResponseVoucher(containments, action, decision, context.state, source, earlier_calls)
        response_filter = ResponseFilter(containments, delimiters if mcp and succeeded else None, voucher)

        def check_earlier_calls(document: bytes) -> bytes:
            if voucher and router and router.earlier_calls is None:
                voucher.stop_vouching()
            return document

        def filter_document(document: bytes) -> tuple[bytes, list[Callable[[], None]]]:
            updates: list[Callable[[], None]] = []
            if voucher:
                voucher.deferred_updates = updates
            return response_filter.filter_document(document), updates

        if redacts or voucher or (mcp and delimiters):
            transforms += check_earlier_calls, WorkerTransform(filter_document, voucher)
    strict = (
        redacts
        or any(containment.owner or (containment.wrap and containment.mcp) for containment in containments)
        or bool(router and router.is_strict)
    )
    if status == 200 and any(isinstance(part, KubernetesRequest) and part.verb == "watch" for part in decision.parts):
        media_type = JSON_LINES
    return DocumentScrubber(masks, media_type, transforms, strict=strict) if transforms else None
