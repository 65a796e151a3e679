"""Selects the trailers of a request that are forwarded: checksums of its body, which is what clients send there.

Trailers arrive after the decision, so no rule, card or budget has seen them, and some servers merge them into the
headers. A field is therefore forwarded only if it can neither change the request's meaning nor carry data past a check.
"""

import re

from outgate.containment.compiler import SENSITIVE
from outgate.containment.decoding import decode_embedded_text
from outgate.containment.signals import detect_secrets
from outgate.protocols.http.action import HttpAction
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.http.requests import evaluates_headers
from outgate_sidecar.http.streams import Headers

MAX_REQUEST_TRAILERS = 4
"""Limit: Checksum trailers of a request. Beyond it, the others are dropped."""

_CHECKSUM_NAME = re.compile(rb"(?=.{1,40}\Z)(?:[a-z]++-)*?(?:checksum|digest|hash|md5|sha\d++|crc\d++)[a-z0-9-]*+")
_CHECKSUM_VALUE = re.compile(rb"[\w+/=:, -]{1,256}+")


def select_trailers(trailers: Headers, action: HttpAction, context: ActionContext) -> Headers:
    """The names of `trailers` are in lower case."""
    if (
        context.approved
        or SENSITIVE in (context.decision.token_state or context.state).labels
        or context.has_byte_budget
        or evaluates_headers(context.policy, action)
    ):
        return []
    return [
        (name, value)
        for name, value in trailers
        if name not in action.headers
        and _CHECKSUM_NAME.fullmatch(name)
        and _CHECKSUM_VALUE.fullmatch(value)
        and not detect_secrets(b"\n".join([value, decode_embedded_text(value)]))
    ]
