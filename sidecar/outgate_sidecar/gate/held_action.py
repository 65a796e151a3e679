"""What the gate derives from an action in order to hold it: the digests that identify it, and its headline."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from outgate.action import Action
from outgate.card import MAX_CARD_BODY_BYTES, compute_digest
from outgate.headline import Headline, format_headline
from outgate.policy.decision import Decision
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.canonical import MAX_CANONICAL_BYTES, canonicalize_request
from outgate.protocols.http.matchers.body import KUBERNETES_PROTOBUF
from outgate.protocols.http.matchers.kubernetes_requests import KubernetesRequest
from outgate.state import DEFERRED_DIGEST_SUFFIX
from outgate_sidecar.gate.client import ActionClient, HeldBody

SESSION_DIGEST = "session"


class HeldAction(NamedTuple):
    """`canonical_digest` and `complete_body` are set if the body has a canonical form."""

    body: HeldBody
    headline: str
    exact_digest: str
    canonical_digest: str | None = None
    complete_body: bytes | None = None


SESSION_ADMISSION = HeldAction(HeldBody(), "Start a session", SESSION_DIGEST)


def get_approval_scope(decision: Decision) -> tuple[str | None, bytes]:
    """Return the rule's name and its encoded credential. An approval is valid only while both are unchanged."""
    rule = decision.rule
    return (rule.name, msgspec.json.encode(rule.credential)) if rule else (None, b"")


async def read_held_action(
    action: Action, decision: Decision, client: ActionClient, mask: Callable[[bytes], bytes]
) -> HeldAction:
    body, scope = await client.read_held_body(), get_approval_scope(decision)
    headline = action.get_headline()
    suffix = DEFERRED_DIGEST_SUFFIX if decision.rule and decision.rule.deferred else ""
    canonical_digest = complete_body = shown_body = None
    if (
        isinstance(action, HttpAction)
        and 0 < body.size <= MAX_CANONICAL_BYTES
        and _has_structured_body(action, decision)
    ):
        while not action.complete and len(body.prefix) < body.size:
            await client.read_more_body()
        data = action.body if action.complete else body.prefix
        if canonical := canonicalize_request(replace(action, body=data, complete=True), decision.parts):
            canonical_digest = compute_digest(canonical.action, canonical.body_sha256, *scope) + suffix
            complete_body = data
            if action.headers.get(b"content-type") == KUBERNETES_PROTOBUF:
                shown_body = msgspec.json.encode(canonical.arguments)
            headline = Headline(headline.operation, canonical.arguments)
    part_headlines = list(filter(None, (part.get_headline(action) for part in decision.parts))) or [headline]
    text = format_headline(part_headlines[0], [value.value for value in decision.guarded_values], mask)
    if len(part_headlines) > 1:
        text = f"{len(part_headlines)} operations, first {text}"
    if shown_body:
        body = replace(body, size=len(shown_body), prefix=shown_body[:MAX_CARD_BODY_BYTES])
    return HeldAction(body, text, compute_digest(action, body.sha256, *scope) + suffix, canonical_digest, complete_body)


def _has_structured_body(action: HttpAction, decision: Decision) -> bool:
    content_type = action.headers.get(b"content-type", b"").lower()
    # kubectl sends protobuf, and JSON with no Content-Type.
    if content_type in (b"", KUBERNETES_PROTOBUF):
        return any(isinstance(part, KubernetesRequest) for part in decision.parts)
    return any(marker in content_type for marker in (b"json", b"urlencoded", b"multipart/"))
