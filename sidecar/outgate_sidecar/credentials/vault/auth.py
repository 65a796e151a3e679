"""Vault authentication: a static token, or a login with the pod's service account token."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from outgate.model.credentials import VaultLogin
from outgate.pod import VAULT_AUDIENCE
from outgate.secret import Secret
from outgate_sidecar.credentials.backend import CredentialError, VaultUnreachableError
from outgate_sidecar.credentials.vault.api import (
    VaultApi,
    VaultAuthInfo,
    VaultRejectedError,
    VaultRequest,
    sanitize_vault_message,
)

# The minimum interval between logins that are triggered by a 403 response.
RELOGIN_SECONDS = 30


@dataclass(eq=False)
class VaultToken:
    value: Secret
    login: VaultLogin | None = None
    ttl_seconds: int = 0
    renewable: bool = False
    renew_at: float = math.inf
    expires_at: float = math.inf

    def update_expiry(self, auth: VaultAuthInfo, request_time: float) -> None:
        self.renewable = auth.renewable
        if self.ttl_seconds:
            self.renew_at = request_time + auth.lease_duration / 3
            self.expires_at = request_time + auth.lease_duration


class VaultAuth:
    """The base class of auth methods. Used directly, it has the user's token, and neither renews nor revokes it."""

    def __init__(self, token: VaultToken | None) -> None:
        self.login: VaultLogin | None = None
        self._token = token

    async def get_token(self) -> VaultToken:
        assert self._token
        return self._token

    async def discard_if_invalid(self, token: VaultToken) -> bool:
        """Return True if `token`, which got a 403, is invalid and `get_token` will return a new one."""
        return False

    async def close(self) -> None:
        pass


class KubernetesVaultAuth(VaultAuth):
    def __init__(self, api: VaultApi, jwt_file: Path) -> None:
        super().__init__(None)
        self._api = api
        self._jwt_file = jwt_file
        self._lock = asyncio.Lock()
        self._last_discard_time = -math.inf
        # A replaced token is not revoked until `close`, because pending requests may use its leases.
        self._issued_tokens: list[VaultToken] = []

    async def get_token(self) -> VaultToken:
        async with self._lock:
            token = self._token
            if token is None or token.login != self.login or not await self._renew_if_due(token):
                token = self._token = await self._log_in()
            return token

    async def _renew_if_due(self, token: VaultToken) -> bool:
        now = time.monotonic()
        if now < token.renew_at:
            return True
        if not token.renewable or now >= token.expires_at:
            return False
        try:
            auth = await self._call_with_token(token, "renew-token", lambda client: client.auth.token.renew_self())
        except VaultRejectedError:
            return False
        if auth:
            token.update_expiry(auth, now)
        # A shorter duration means that the token has reached its maximum TTL.
        return auth is not None and auth.lease_duration >= token.ttl_seconds

    async def _log_in(self) -> VaultToken:
        login = self.login
        if login is None:
            raise CredentialError("The policy sets no vault.role to log in as.")
        try:
            # The kubelet replaces the file before the token in it expires.
            jwt = self._jwt_file.read_text().strip()
        except OSError as error:
            raise VaultUnreachableError(f"The pod's token for Vault cannot be read ({error.strerror}).") from None
        request_time = time.monotonic()
        try:
            response = await self._api.call(
                "login",
                lambda client: client.auth.kubernetes.login(
                    login.role, jwt, use_token=False, mount_point=login.auth_mount
                ),
                namespace=login.namespace,
            )
        except VaultRejectedError as error:
            vault_message = error.vault_message.replace(jwt, "JWT") if jwt else error.vault_message
            raise CredentialError(
                f'Vault refused the login as role "{login.role}" at mount "{login.auth_mount}" with audience '
                f'"{VAULT_AUDIENCE}" ({sanitize_vault_message(vault_message)}). '
                "`outgate vault-policy` prints the role that is needed."
            ) from None
        if response.auth is None or not response.auth.client_token:
            raise CredentialError(f'Vault returned no token for role "{login.role}": it must not require MFA.')
        token = VaultToken(Secret(response.auth.client_token.encode()), login, response.auth.lease_duration)
        token.update_expiry(response.auth, request_time)
        self._issued_tokens = [
            *(issued_token for issued_token in self._issued_tokens if issued_token.expires_at > request_time),
            token,
        ]
        return token

    async def discard_if_invalid(self, token: VaultToken) -> bool:
        async with self._lock:
            if token is not self._token or time.monotonic() >= token.expires_at:
                return True
            if time.monotonic() < self._last_discard_time + RELOGIN_SECONDS:
                return False
            try:
                await self._call_with_token(token, "lookup-token", lambda client: client.auth.token.lookup_self())
            except VaultRejectedError:
                self._token, self._last_discard_time = None, time.monotonic()
            return self._token is None

    async def _call_with_token(self, token: VaultToken, operation: str, request: VaultRequest) -> VaultAuthInfo | None:
        namespace = token.login.namespace if token.login else None
        return (await self._api.call(operation, request, token.value, namespace)).auth

    async def close(self) -> None:
        async with self._lock:
            while self._issued_tokens:
                with suppress(CredentialError):
                    await self._call_with_token(
                        self._issued_tokens.pop(), "revoke-token", lambda client: client.auth.token.revoke_self()
                    )
