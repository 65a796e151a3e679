"""Grants that act as one user: a token exchanged for the caller's, or a secret at a Vault path with the principal.

These never enter the caches that are keyed by rule or by credential. Each is keyed by its principal and caller's token.
"""

import hashlib
import re
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from outgate.model.credentials import Credential
from outgate.model.user_credentials import PRINCIPAL_SEGMENT, has_principal_path
from outgate.secret import Secret
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant import Caller, Grant
from outgate_sidecar.credentials.grant_request import SecretRegistrar
from outgate_sidecar.credentials.single_flight import SingleFlight

MAX_USER_GRANTS = 1024
"""Limit: Cached credentials of single users. Beyond it, the least recently used is fetched again."""
# After an upstream rejects a grant, it is kept this long, so that an agent cannot flood the token endpoint or Vault.
_MIN_LIFETIME_SECONDS = 2.0
_LITERAL_SEGMENT = re.compile(r"(?!\.+\Z)[\w.@:=,~|+ -]+")


class SecretRecorder:
    """Collects the values that a credential kind registers for masking."""

    def __init__(self) -> None:
        self.secrets: list[tuple[str, Secret]] = []

    def add(self, name: str, secret: Secret) -> None:
        self.secrets.append((name, secret))


@dataclass(eq=False)
class _UserGrant:
    grant: Grant
    recorder: SecretRecorder
    created_at: float
    expires_at: float

    def expire(self) -> None:
        self.expires_at = min(self.expires_at, self.created_at + _MIN_LIFETIME_SECONDS)


def resolve_user_credential(credential: Credential, caller: Caller) -> Credential:
    """Return `credential` with the principal in its path. Raise `CredentialError` if `caller` cannot use it."""
    if credential.settings.exchanges_caller_token and caller.token is None:
        raise CredentialError("It is exchanged for the caller's token, and this action has no open inbound request.")
    if not has_principal_path(credential):
        return credential
    if not _LITERAL_SEGMENT.fullmatch(caller.principal):
        raise CredentialError("Its path has {task.principal}, and the principal is missing or is not one path segment.")
    path = (credential.vault.path or "").replace(PRINCIPAL_SEGMENT, caller.principal)
    return replace(credential, vault=replace(credential.vault, path=path))


class UserGrantCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _UserGrant] = OrderedDict()
        self._creations: SingleFlight[_UserGrant] = SingleFlight()

    async def get_grant(
        self,
        scope: Hashable,
        caller: Caller,
        create_grant: Callable[[SecretRegistrar], Awaitable[Grant]],
        masks: SecretRegistrar,
    ) -> Grant:
        """`masks` gets the grant's secrets on every call, because it retains them only for recent users."""
        key = scope, caller.principal, caller.token and hashlib.sha256(caller.token.reveal()).digest()
        entry = self._entries.get(key)
        if entry is None or time.monotonic() >= entry.expires_at:
            entry = self._entries[key] = await self._creations.join(key, partial(_create_entry, create_grant))
        self._entries.move_to_end(key)
        if len(self._entries) > MAX_USER_GRANTS:
            self._entries.popitem(last=False)
        for name, secret in entry.recorder.secrets:
            masks.add(name, secret)
        return entry.grant

    def clear(self) -> None:
        self._entries.clear()

    async def close(self) -> None:
        await self._creations.close()


async def _create_entry(create_grant: Callable[[SecretRegistrar], Awaitable[Grant]]) -> _UserGrant:
    recorder, request_time = SecretRecorder(), time.monotonic()
    grant = await create_grant(recorder)
    entry = _UserGrant(grant, recorder, request_time, request_time + grant.ttl_seconds)
    grant.on_rejection = entry.expire
    return entry
