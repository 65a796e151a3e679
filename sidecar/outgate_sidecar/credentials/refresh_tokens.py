"""Redeems an OAuth 2 refresh token that several pods share.

A provider that rotates refresh tokens accepts each once, and may revoke the whole grant if one is used twice. So a pod
first takes a lock, by a check-and-set write of the secret. One more write then stores the new refresh token, publishes
the access token and releases the lock. The other pods use that access token, since some providers invalidate the
previous one at each refresh, and since pods that each refreshed on seeing the secret change would never stop.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import sha256

import msgspec

from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.backend import CredentialError, VersionedSecret
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.oauth_tokens import TokenResponse, create_bearer_grant

STATE_FIELD = "outgate_state"
REFRESH_LOCK_SECONDS = 60
"""Limit: One pod's lock on an OAuth 2 refresh token. Beyond it, another pod may take the lock."""
_POLL_SECONDS = 0.25
_WRITE_RETRY_SECONDS = 1.0

log = logging.getLogger(__name__)


class _SharedState(msgspec.Struct):
    """The JSON in `STATE_FIELD`. Times are Unix times."""

    # The state is void once an administrator has stored another refresh token.
    refresh_token_sha256: str
    locked_until: float = 0
    # For each digest of a credential's settings: an access token, and the time until which it may be reused.
    access_tokens: dict[str, tuple[str, float]] = {}


def _compute_digest(value: str) -> str:
    return sha256(value.encode()).hexdigest()


class RefreshTokenRedeemer:
    def __init__(
        self, grant_request: GrantRequest, key: str, redeem: Callable[[str], Awaitable[TokenResponse]]
    ) -> None:
        """`key` is the field that holds the refresh token, and `redeem` sends one to the token endpoint."""
        self._request, self._key, self._redeem = grant_request, key, redeem
        self._backend, self._credential = grant_request.backend, grant_request.credential
        self._settings_digest = _compute_digest(msgspec.json.encode(self._credential.settings).decode())

    async def create_grant(self) -> HeaderGrant:
        while True:
            secret = await self._backend.read_versioned(self._credential)
            refresh_token = secret.data.get(self._key)
            if not isinstance(refresh_token, str):
                raise CredentialError(f'The secret has no text field "{self._key}".')
            refresh_token = refresh_token.strip()
            self._request.register_secret(refresh_token.encode(), "refresh")
            state = _decode_state(secret, refresh_token)
            if grant := self._get_shared_grant(state):
                return grant
            # The upper bound ignores a lock from a node whose clock is far ahead.
            if not 0 < state.locked_until - time.time() < 2 * REFRESH_LOCK_SECONDS:
                state.locked_until = time.time() + REFRESH_LOCK_SECONDS
                if await self._write_state(secret, refresh_token, state):
                    return await self._refresh_with_lock(refresh_token, state)
            await asyncio.sleep(_POLL_SECONDS)

    def _get_shared_grant(self, state: _SharedState) -> HeaderGrant | None:
        token, reuse_until = state.access_tokens.get(self._settings_digest, ("", 0))
        if reuse_until <= time.time():
            return None
        grant = create_bearer_grant(self._request, token, reuse_until - time.time())
        return None if grant.has_same_value(self._request.rejected_grant) else grant

    async def _refresh_with_lock(self, refresh_token: str, state: _SharedState) -> HeaderGrant:
        now, new_refresh_token = time.time(), refresh_token
        state.access_tokens = {
            digest: entry
            for digest, entry in state.access_tokens.items()
            if entry[1] > now and digest != self._settings_digest
        }
        try:
            async with asyncio.timeout(REFRESH_LOCK_SECONDS / 2):
                response = await self._redeem(refresh_token)
            new_refresh_token = response.refresh_token or refresh_token
            self._request.register_secret(new_refresh_token.encode(), "refresh")
            state.access_tokens[self._settings_digest] = response.get_bearer_token(), now + response.reuse_seconds
        except TimeoutError:
            raise CredentialError("The token endpoint did not answer.") from None
        finally:
            await self._release_lock(refresh_token, new_refresh_token, state)
        return create_bearer_grant(self._request, response.access_token, response.reuse_seconds)

    async def _release_lock(self, used_token: str, new_token: str, state: _SharedState) -> None:
        """Retry for as long as this process has the only copy of `new_token`."""
        state.refresh_token_sha256, state.locked_until = _compute_digest(new_token), 0
        has_logged = False
        while True:
            try:
                secret = await self._backend.read_versioned(self._credential)
                is_replaced = str(secret.data.get(self._key)).strip() != used_token
                if is_replaced or await self._write_state(secret, new_token, state):
                    return
            except CredentialError as error:
                if new_token == used_token:
                    return
                if not has_logged:
                    log.error('credential "%s": cannot store the new refresh token: %s', self._credential.name, error)
                has_logged = True
            await asyncio.sleep(_WRITE_RETRY_SECONDS)

    async def _write_state(self, secret: VersionedSecret, refresh_token: str, state: _SharedState) -> bool:
        data = {**secret.data, self._key: refresh_token, STATE_FIELD: msgspec.json.encode(state).decode()}
        return await self._backend.write_versioned(self._credential, VersionedSecret(data, secret.version))


def _decode_state(secret: VersionedSecret, refresh_token: str) -> _SharedState:
    digest = _compute_digest(refresh_token)
    with suppress(ValueError):
        state = msgspec.json.decode(str(secret.data.get(STATE_FIELD)), type=_SharedState)
        if state.refresh_token_sha256 == digest:
            return state
    return _SharedState(digest)
