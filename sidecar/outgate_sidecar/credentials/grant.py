"""The credential interfaces that the gate and the frontends depend on."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from outgate.policy.rules import Rule
from outgate.protocols.http.action import HttpAction
from outgate.secret import Secret


class Caller(NamedTuple):
    """Whom an action is for. `token` is that of their open inbound request, if any."""

    principal: str = ""
    token: Secret | None = None


class Grant:
    """A credential that is ready for use. Each kind has a subclass."""

    # How long `GrantCache` may reuse this grant, unless its secret changes first.
    ttl_seconds: float = math.inf
    # Set by `GrantCache`.
    on_rejection: Callable[[], None] | None = None
    # Set by `GrantCache`. Returns True once the cache has been cleared, as by a seal.
    is_invalidated: Callable[[], bool] | None = None

    def report_rejection(self) -> None:
        """Call when the upstream rejects the credential, so that later actions get a new one."""
        if self.on_rejection is not None:
            self.on_rejection()


class HttpGrant(Grant):
    # A client certificate chain and its key, as PEM. Connections are pooled by this object's identity.
    certificate: Secret | None = None
    # Whether the relay must call `edit_body`, and `edit_message`.
    edits_body = False
    edits_messages = False
    # A signature covers a rule's other credentials, so it is added last.
    signs_request = False

    def needs_digest(self, request: HttpAction) -> bool:
        """Return True if `attach` requires `body_sha256`. The relay then spools the complete body first."""
        return False

    def attach(self, request: HttpAction, body_sha256: bytes | None) -> None:
        """Add the credential by modifying `headers` or `target` of `request`, the copy that is sent upstream.

        The relay has already removed the agent's own authentication headers. May raise `ActionRefusedError`.
        """
        self.strip_authentication(request)
        self.add_credential(request, body_sha256)

    def strip_authentication(self, request: HttpAction) -> None:
        """The first step of `attach`, which is separate so that one grant cannot remove what another has added."""

    def add_credential(self, request: HttpAction, body_sha256: bytes | None) -> None:
        """The second step of `attach`."""

    def edit_body(self, request: HttpAction, body: bytes) -> bytes:
        """Return the body to send in place of the complete `body`. May raise `ActionRefusedError`."""
        return body

    def edit_message(self, message: bytes) -> bytes:
        """Return the WebSocket message to send in place of `message`. May raise `ActionRefusedError`."""
        return message


class GrantProvider(Protocol):
    def get_cached(self, rule: Rule) -> Grant | None:
        """Return the cached, unexpired grant for the credential of `rule`, or None."""

    async def fetch(self, rule: Rule, caller: Caller = ...) -> Grant:
        """Return a grant for the credential of `rule`. Raise `ActionRefusedError` if it is unavailable."""
