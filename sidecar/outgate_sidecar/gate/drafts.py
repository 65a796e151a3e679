"""The copy of a deferred request that review keeps, so that another pod can send it."""

import msgspec
from msgspec.structs import replace

from outgate.action import Action
from outgate.policy.decision import Decision
from outgate.protocols.http.action import HttpAction
from outgate.state import State
from outgate_sidecar.gate.client import DraftOrigin, HeldBody
from outgate_sidecar.masking.registry import SecretRegistry


class Draft(msgspec.Struct, frozen=True):
    """`action` has no body. That is the card's, so that review stores it once."""

    action: HttpAction
    origin: DraftOrigin


def encode_draft(action: Action, decision: Decision, state: State, body: HeldBody, masks: SecretRegistry) -> bytes:
    """Return empty bytes if the request must stay in this pod: its card lacks part of it, or it contains a secret."""
    if not isinstance(action, HttpAction) or len(body.prefix) < body.size:
        return b""
    if decision.rule and decision.rule.credential:
        action = action.strip_authentication()
    origin = DraftOrigin((decision.token_state or state).labels, state.task)
    encoded = msgspec.msgpack.encode(Draft(replace(action, body=b"", complete=False), origin))
    return encoded if masks.mask(encoded) == encoded and masks.mask(body.prefix) == body.prefix else b""
