"""The cache of secrets, with background refresh and expiry.

Reference: Credentials / Secrets and leases

KV secrets are read when the policy arrives, so they are masked before their first use. Trailing line breaks are
dropped. A Vault path has letters, digits, spaces and `_ . @ : = , ~ -`, and no dot segment. Keys and certificates are
PEM, or in OpenSSH's format, with no passphrase. `vault.key` defaults to `private_key` for keys, `client_secret` for
`oauth2` and `secret_key` for `aws`. A client certificate is sent with the field `ca_chain`, if there is one.

A dynamic secret is leased on first use, for one session, and shared by credentials with the same path and parameters.
The lease is renewed after a third of its duration, replaced before it or its token expires, and revoked when the
session ends or the credential leaves the policy. After a crash it ends with the Vault token: within 15 minutes for the
role that `outgate vault-policy` writes. Requests to Vault use no proxy and follow no redirect. A 412 from a standby is
retried for up to four seconds.
"""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from outgate.model.credentials import Credential
from outgate_sidecar.credentials.backend import CredentialError, SecretBackend, SecretData, VaultUnreachableError
from outgate_sidecar.credentials.single_flight import RETRY_SECONDS, SingleFlight

MAX_STALE_SECONDS = 300
"""Limit: Use of a cached secret while Vault is unreachable. Beyond it, the credential is unavailable."""
_MIN_REFRESH_SECONDS = 0.1


@dataclass(eq=False)
class SecretCacheEntry:
    """A cached secret. `refresh_at` and `expires_at` are `time.monotonic` values."""

    credential: Credential
    secret: SecretData
    refresh_at: float
    expires_at: float


class SecretCache:
    def __init__(
        self,
        backend: SecretBackend,
        on_change: Callable[[], None],
        on_error: Callable[[CredentialError, Credential], None],
    ) -> None:
        """`on_change` is called when an entry is replaced or removed, and `on_error` when a read fails."""
        self._backend = backend
        self._on_change = on_change
        self._on_error = on_error
        self._entries: dict[Hashable, SecretCacheEntry] = {}
        self._configured_keys: set[Hashable] = set()
        self._refresh_seconds = 0.0
        self._generation = 0
        self._reads: SingleFlight[SecretCacheEntry] = SingleFlight()
        self._releases: SingleFlight[None] = SingleFlight()
        self._schedule_changed = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def configure(self, credentials: Iterable[Credential], refresh_seconds: float) -> None:
        self._configured_keys = set(map(self._backend.get_cache_key, credentials))
        self._refresh_seconds = refresh_seconds
        for cache_key in self._entries.keys() - self._configured_keys:
            self._release_entry(cache_key)

    def _release_entry(self, cache_key: Hashable) -> None:
        secret = self._entries.pop(cache_key).secret
        self._releases.start(secret, partial(self._backend.release_secret, secret))
        self._on_change()

    def clear(self) -> None:
        """Remove all entries. Pending reads write to the old dict, and later callers do not join them."""
        self._entries = {}
        self._generation += 1

    def refresh_now(self, credential: Credential) -> None:
        if entry := self._entries.get(self._backend.get_cache_key(credential)):
            entry.refresh_at = time.monotonic()
            self._schedule_changed.set()

    async def get(self, credential: Credential) -> SecretCacheEntry:
        cache_key = self._backend.get_cache_key(credential)
        entry = self._entries.get(cache_key)
        if entry and time.monotonic() < entry.expires_at:
            return entry
        return await self._reads.join((self._generation, cache_key), partial(self._read_entry, cache_key, credential))

    async def _read_entry(self, cache_key: Hashable, credential: Credential) -> SecretCacheEntry:
        entries, request_time = self._entries, time.monotonic()
        previous_entry = entries.get(cache_key)
        try:
            secret = await self._backend.read_secret(credential, previous_entry.secret if previous_entry else None)
        except CredentialError as error:
            if (
                previous_entry
                and isinstance(error, VaultUnreachableError)
                and time.monotonic() < previous_entry.expires_at
            ):
                previous_entry.refresh_at = time.monotonic() + min(self._refresh_seconds, 5 * RETRY_SECONDS)
            elif entries.pop(cache_key, None):
                self._on_change()
            self._on_error(error, credential)
            raise
        finally:
            self._schedule_changed.set()
        expires_at = min(secret.expires_at, request_time + MAX_STALE_SECONDS)
        now = time.monotonic()
        entry = entries[cache_key] = SecretCacheEntry(
            credential,
            secret,
            now + max(min(self._refresh_seconds, (expires_at - now) / 2), _MIN_REFRESH_SECONDS),
            expires_at,
        )
        if previous_entry:
            self._on_change()
        return entry

    async def run_refresh_loop(self) -> None:
        while True:
            self._schedule_changed.clear()
            now = time.monotonic()
            for cache_key, entry in list(self._entries.items()):
                if entry.refresh_at <= now and cache_key not in self._configured_keys:
                    self._release_entry(cache_key)
                elif entry.refresh_at <= now:
                    self._reads.start(
                        (self._generation, cache_key), partial(self._read_entry, cache_key, entry.credential)
                    )
            timeout_seconds = min(
                (max(entry.refresh_at - now, _MIN_REFRESH_SECONDS) for entry in self._entries.values()), default=None
            )
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await self._schedule_changed.wait()

    async def close(self) -> None:
        await asyncio.gather(self._reads.close(), self._releases.close())
