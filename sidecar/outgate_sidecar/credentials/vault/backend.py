"""The backend that reads secrets from Vault, and renews and revokes the leases of dynamic secrets."""

import asyncio
import dataclasses
import time
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from outgate.model.credentials import Credential, VaultLogin, VaultSource
from outgate_sidecar.credentials.backend import (
    CredentialError,
    SecretBackend,
    SecretData,
    VersionedSecret,
    extract_fields,
)
from outgate_sidecar.credentials.vault.api import VaultApi, VaultRejectedError, VaultRequest, VaultResponse
from outgate_sidecar.credentials.vault.auth import VaultAuth, VaultToken


@dataclass(eq=False)
class VaultLease:
    """The validity period of a dynamic secret. `id` is empty if the engine returns only an expiry time, as PKI does."""

    id: str
    token: VaultToken
    namespace: str | None
    ttl_seconds: float
    renewable: bool
    expires_at: float
    renewed_at: float

    @property
    def usable_until(self) -> float:
        """The expiry of the lease or of its parent token, whichever is first, less a margin for pending requests."""
        expires_at = min(self.expires_at, self.token.expires_at) if self.id else self.expires_at
        return expires_at - min((expires_at - time.monotonic()) / 10, 30)


@dataclass(frozen=True, eq=False, kw_only=True)
class LeasedSecret(SecretData):
    lease: VaultLease


def _build_read_request(source: VaultSource) -> VaultRequest:
    if source.dynamic and source.dynamic.parameters:
        return _build_write_request(source.api_path, source.dynamic.parameters)
    if source.dynamic:
        return lambda client: client.read(quote(source.api_path))
    if source.kv_version == 1:
        return lambda client: client.secrets.kv.v1.read_secret(source.path or "", source.mount)
    return lambda client: client.secrets.kv.v2.read_secret_version(
        source.path or "", mount_point=source.mount, raise_on_deleted_version=True
    )


def _get_kv_data(source: VaultSource, response: VaultResponse) -> dict[str, Any]:
    data = (response.data or {}).get("data")
    if not isinstance(data, dict):
        raise CredentialError(f"{source.api_path} is not a KV 2 secret: check mount and kvVersion.")
    return data


def _build_write_request(path: str, data: Mapping[str, object]) -> VaultRequest:
    return lambda client: client.write_data(quote(path), data=dict(data))


class VaultBackend(SecretBackend):
    can_sign = True

    def __init__(self, api: VaultApi, auth: VaultAuth) -> None:
        self._api = api
        self._auth = auth
        self._leases: set[VaultLease] = set()

    def configure(self, login: VaultLogin | None) -> bool:
        previous_login, self._auth.login = self._auth.login, login
        return previous_login != login

    def get_cache_key(self, credential: Credential) -> Hashable:
        source = credential.vault
        read_options = tuple(sorted(source.dynamic.parameters.items())) if source.dynamic else source.kv_version
        return self._get_namespace(source), source.api_path, read_options

    def _get_namespace(self, source: VaultSource) -> str | None:
        login = self._auth.login
        return source.namespace or (login.namespace if login else None)

    async def read_secret(self, credential: Credential, previous: SecretData | None) -> SecretData:
        source = credential.vault
        if isinstance(previous, LeasedSecret) and await self._renew_lease(previous.lease):
            return dataclasses.replace(previous, expires_at=previous.lease.usable_until)
        request_time = time.monotonic()
        response, token = await self._call_authenticated("read", source, _build_read_request(source))
        data = response.data or {}
        if source.dynamic is None and source.kv_version == 2:
            data = _get_kv_data(source, response)
        ttl_seconds: float = response.lease_duration if response.lease_id else 0
        # The PKI and Google Cloud engines return an expiry time and no lease.
        expiration = data.get("expiration", data.get("expires_at_seconds"))
        if source.dynamic and not ttl_seconds and isinstance(expiration, int):
            ttl_seconds = expiration - time.time()
        if ttl_seconds <= 0:
            return SecretData(extract_fields(data))
        lease = VaultLease(
            response.lease_id,
            token,
            self._get_namespace(source),
            ttl_seconds,
            response.renewable,
            request_time + ttl_seconds,
            request_time,
        )
        self._leases = {
            existing_lease for existing_lease in self._leases if existing_lease.expires_at > request_time
        } | {lease}
        return LeasedSecret(extract_fields(data), lease.usable_until, lease=lease)

    async def read_versioned(self, credential: Credential) -> VersionedSecret:
        source = credential.vault
        response, _ = await self._call_authenticated("read", source, _build_read_request(source))
        return VersionedSecret(_get_kv_data(source, response), (response.data or {})["metadata"]["version"])

    async def write_versioned(self, credential: Credential, secret: VersionedSecret) -> bool:
        body = {"options": {"cas": secret.version}, "data": dict(secret.data)}
        try:
            await self._call_authenticated(
                "write", credential.vault, _build_write_request(credential.vault.api_path, body)
            )
        except VaultRejectedError as error:
            if error.status == 400 and "check-and-set" in error.vault_message:
                return False
            raise
        return True

    async def _renew_lease(self, lease: VaultLease) -> bool:
        """Renew `lease` if a third of its TTL has passed. Return True if it is valid and over half of its TTL remains.

        A renewal makes the engine update its database, so between renewals the lease is only looked up.
        """
        if lease.id and lease.token is not await self._auth.get_token():
            return False
        request_time = time.monotonic()
        if not lease.id:
            # Success restarts the MAX_STALE_SECONDS period, so it requires a response from Vault.
            await self.check_seal()
        elif lease.renewable and request_time >= lease.renewed_at + lease.ttl_seconds / 3:
            try:
                response = await self._call_lease_endpoint(lease, "renew", {"increment": int(lease.ttl_seconds)})
            except VaultRejectedError:
                return False
            lease.renewed_at, lease.expires_at = request_time, request_time + response.lease_duration
        elif await self._is_lease_revoked(lease):
            return False
        return lease.expires_at - request_time > lease.ttl_seconds / 2

    async def _is_lease_revoked(self, lease: VaultLease) -> bool:
        try:
            await self._api.call(
                "lookup-lease", lambda client: client.sys.read_lease(lease.id), lease.token.value, lease.namespace
            )
        except VaultRejectedError as error:
            # A valid token gets 403 if its Vault policy does not permit the lookup.
            return error.status != 403 or await self._auth.discard_if_invalid(lease.token)
        return False

    async def _call_lease_endpoint(self, lease: VaultLease, verb: str, body: Mapping[str, object]) -> VaultResponse:
        # With the id in the path, a Vault policy can confine this to the session's own engines. hvac's `renew_lease`
        # and `revoke_lease` put it in the body, which the output of `outgate vault-policy` does not permit.
        request = _build_write_request(f"sys/leases/{verb}/{lease.id}", body)
        return await self._api.call(f"{verb}-lease", request, lease.token.value, lease.namespace)

    async def sign_ssh_key(self, credential: Credential, request: Mapping[str, object]) -> bytes:
        # hvac's `sign_ssh_key` sends critical_options, which the output of `outgate vault-policy` does not permit.
        response, _ = await self._call_authenticated(
            "sign", credential.vault, _build_write_request(credential.vault.api_path, request)
        )
        return str((response.data or {}).get("signed_key")).encode()

    async def _call_authenticated(
        self, operation: str, source: VaultSource, request: VaultRequest
    ) -> tuple[VaultResponse, VaultToken]:
        async def call_with_token(token: VaultToken) -> tuple[VaultResponse, VaultToken]:
            return await self._api.call(operation, request, token.value, self._get_namespace(source)), token

        token = await self._auth.get_token()
        try:
            return await call_with_token(token)
        except VaultRejectedError as error:
            if error.status != 403 or not await self._auth.discard_if_invalid(token):
                raise
        return await call_with_token(await self._auth.get_token())

    async def check_seal(self) -> None:
        await self._api.check_seal()

    async def release_secret(self, secret: SecretData) -> None:
        if isinstance(secret, LeasedSecret):
            await self._revoke_lease(secret.lease)

    async def _revoke_lease(self, lease: VaultLease) -> None:
        with suppress(CredentialError):
            if lease.id:
                await self._call_lease_endpoint(lease, "revoke", {})
            self._leases.discard(lease)

    async def close(self) -> None:
        try:
            await asyncio.gather(*map(self._revoke_lease, self._leases))
            await self._auth.close()
        finally:
            self._api.close()
