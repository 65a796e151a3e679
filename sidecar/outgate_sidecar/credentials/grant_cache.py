"""The cache of grants, which is cleared when Vault is sealed.

`get_cached` is the synchronous fast path, keyed by rule. `fetch` reads the secret and creates the grant, and a seal or
a change of login can occur at any of its awaits. So clearing the cache increments a generation counter, and `fetch`
discards a result from an earlier generation and retries.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import msgspec

from outgate.model.base import parse_duration
from outgate.model.credentials import Credential, VaultLogin, get_members
from outgate.model.spec import Spec
from outgate.model.user_credentials import has_principal_path, is_per_user
from outgate.policy.rules import Rule
from outgate.secret import Secret
from outgate_sidecar.credentials.backend import CredentialError, SecretBackend, VaultSealedError
from outgate_sidecar.credentials.composite_grant import CompositeGrant
from outgate_sidecar.credentials.file_backend import FileBackend
from outgate_sidecar.credentials.grant import Caller, Grant, HttpGrant
from outgate_sidecar.credentials.grant_request import (
    FetchJson,
    GrantRequest,
    SecretRegistrar,
    SecretRegistrars,
    register_masked_value,
)
from outgate_sidecar.credentials.kinds import GrantFactory, load_grant_factory
from outgate_sidecar.credentials.secret_cache import SecretCache
from outgate_sidecar.credentials.single_flight import SingleFlight
from outgate_sidecar.credentials.user_grants import UserGrantCache, resolve_user_credential
from outgate_sidecar.event_loop import supervise_task

# One interval, one check that times out and one that succeeds must fit in the 5 seconds allowed to detect a seal.
SEAL_CHECK_INTERVAL_SECONDS = 1.0
FETCH_TIMEOUT_SECONDS = 20
"""Limit: An action's wait for its credential. Beyond it, the action is refused with `credential-unavailable`."""
CLOSE_TIMEOUT_SECONDS = 5
"""Limit: Revoking Vault leases and tokens on exit.

Pending requests first get half as long to complete. Beyond it, the leases and tokens expire by their TTL.
"""
MAX_IMMEDIATE_REPLACEMENTS = 3
"""Limit: Consecutive tokens of one credential that are replaced at once after a 401.

Beyond it, each token is used for at least 10 seconds, so that an agent cannot flood the token endpoint.
"""
_REPLACEMENT_INTERVAL_SECONDS = 10

_NO_CALLER = Caller()

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _GrantEntry:
    grant: Grant
    fields: Mapping[str, Secret]
    expires_at: float
    created_at: float
    # How many consecutive predecessors the upstream rejected soon after their creation.
    replacement_count: int = 0
    is_rejected: bool = False

    def matches_fields(self, fields: Mapping[str, Secret]) -> bool:
        return self.fields.keys() == fields.keys() and all(
            value.reveal() == fields[name].reveal() for name, value in self.fields.items()
        )


class GrantCache:
    def __init__(
        self,
        backend: SecretBackend,
        masks: SecretRegistrars,
        fetch_json: FetchJson,
        on_sealed: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_sealed` is called when Vault is sealed, and must abort the open actions that use a credential."""
        self._backend = backend
        self._masks = masks
        self._fetch_json = fetch_json
        self._on_sealed = on_sealed
        self.sealed = False
        self._session_id = ""
        self._static_credentials: list[Credential] = []
        self._refresh_seconds = 0.0
        self._reconfigured = asyncio.Event()
        self._grants_by_rule: dict[Rule, tuple[Grant, float]] = {}
        self._secret_cache = SecretCache(backend, self._grants_by_rule.clear, self._handle_error)
        self._factories: dict[str, GrantFactory[Any]] = {}
        # Keyed by encoded credential and scope, so that rules with equal scopes share a grant.
        self._entries: dict[tuple[bytes, Hashable], _GrantEntry] = {}
        self._creations: SingleFlight[_GrantEntry] = SingleFlight()
        self._user_grants = UserGrantCache()
        self._generation = 0
        self._polls_seal = False
        self._closed = False
        # The last logged message for each credential name, to suppress repeats.
        self._logged_errors: dict[str, str] = {}

    def configure(self, spec: Spec, session_id: str) -> None:
        if self._backend.configure(spec.vault) or session_id != self._session_id:
            self._clear()
        self._session_id = session_id
        self._grants_by_rule.clear()
        self._logged_errors.clear()
        self._refresh_seconds = parse_duration((spec.vault or VaultLogin("")).refresh)
        self._secret_cache.configure(filter(self._is_in_backend, spec.credentials), self._refresh_seconds)
        self._static_credentials = [
            credential
            for credential in spec.credentials
            if credential.uses_vault
            and not (credential.vault.dynamic or credential.vault.sign_role or has_principal_path(credential))
        ]
        self._reconfigured.set()
        configured_keys = set(map(msgspec.json.encode, spec.credentials))
        self._entries = {key: entry for key, entry in self._entries.items() if key[0] in configured_keys}

    def get_cached(self, rule: Rule) -> Grant | None:
        cached_entry = self._grants_by_rule.get(rule)
        return cached_entry[0] if cached_entry is not None and time.monotonic() < cached_entry[1] else None

    async def fetch(self, rule: Rule, caller: Caller = _NO_CALLER) -> Grant:
        while True:
            generation = self._generation
            members = [await self.fetch_member(rule, credential, caller) for credential in get_members(rule.credential)]
            if generation == self._generation:
                break
        grants = [grant for grant, _ in members]
        grant = CompositeGrant(cast(list[HttpGrant], grants)) if grants[1:] else grants[0]
        grant.is_invalidated = lambda: generation != self._generation
        if not any(is_per_user(credential) for credential in get_members(rule.credential)):
            self._grants_by_rule[rule] = grant, min(expires_at for _, expires_at in members)
        return grant

    async def fetch_member(
        self, rule: Rule, credential: Credential, caller: Caller = _NO_CALLER
    ) -> tuple[Grant, float]:
        """Return the grant and its expiry time."""
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_SECONDS):
                if is_per_user(credential):
                    return await self._get_user_grant(rule, credential, caller), 0.0
                while (result := await self._try_get_grant(rule, credential)) is None:
                    pass
                return result
        except TimeoutError:
            timeout_error = CredentialError(f"Fetching it timed out after {FETCH_TIMEOUT_SECONDS} seconds.")
            raise timeout_error.to_refusal(credential) from None
        except CredentialError as error:
            raise error.to_refusal(credential) from None

    async def _try_get_grant(self, rule: Rule, credential: Credential) -> tuple[Grant, float] | None:
        """Return None if the cache was cleared or the secret changed during the call."""
        generation = self._generation
        factory = await self._get_factory(credential.kind)
        is_signed = credential.vault.sign_role is not None and self._backend.can_sign
        secret_entry = (
            None if is_signed or not self._is_in_backend(credential) else await self._secret_cache.get(credential)
        )
        fields = secret_entry.secret.fields if secret_entry else {}
        key = msgspec.json.encode(credential), factory.get_scope(rule, credential.settings)
        entry = self._entries.get(key)
        if entry is None or time.monotonic() >= entry.expires_at or not entry.matches_fields(fields):
            grant_request = GrantRequest(
                credential,
                rule,
                self._session_id,
                fields,
                self._backend,
                self._masks,
                self._fetch_json,
                rejected_grant=entry.grant if entry and entry.is_rejected else None,
            )
            entry = await self._creations.join(
                (generation, key), partial(self._create_entry, factory, grant_request, entry)
            )
            secret_entry = secret_entry and await self._secret_cache.get(credential)
        if generation != self._generation or (secret_entry and not entry.matches_fields(secret_entry.secret.fields)):
            return None
        if entry is not self._entries.get(key):
            self._entries[key] = entry
            self._logged_errors.pop(credential.name, None)
        if credential.uses_vault:
            self._polls_seal, self.sealed = True, False
        return entry.grant, min(entry.expires_at, secret_entry.expires_at if secret_entry else math.inf)

    async def _get_user_grant(self, rule: Rule, credential: Credential, caller: Caller) -> Grant:
        user_credential = resolve_user_credential(credential, caller)
        factory = await self._get_factory(credential.kind)

        async def create_grant(masks: SecretRegistrar) -> Grant:
            if has_principal_path(credential):
                secret = await self._backend.read_secret(user_credential, None)
            else:
                secret = (await self._secret_cache.get(credential)).secret
            grant = await factory.create_grant(
                GrantRequest(
                    user_credential,
                    rule,
                    self._session_id,
                    secret.fields,
                    self._backend,
                    masks,
                    self._fetch_json,
                    caller_token=caller.token,
                ),
                credential.settings,
            )
            if has_principal_path(credential):
                grant.ttl_seconds = min(grant.ttl_seconds, self._refresh_seconds)
            return grant

        scope = self._generation, msgspec.json.encode(credential), factory.get_scope(rule, credential.settings)
        try:
            grant = await self._user_grants.get_grant(
                scope, caller, create_grant, self._masks.get_user_secrets(caller.principal)
            )
        except CredentialError as error:
            self._handle_error(error, credential)
            raise
        self._polls_seal, self.sealed = True, False
        return grant

    def _is_in_backend(self, credential: Credential) -> bool:
        """Outside a pod, the secrets file supplies a service account's token too."""
        return credential.uses_vault or isinstance(self._backend, FileBackend)

    async def _get_factory(self, name: str) -> GrantFactory[Any]:
        if name not in self._factories:
            self._factories[name] = await asyncio.to_thread(load_grant_factory, name)
        return self._factories[name]

    async def _create_entry(
        self, factory: GrantFactory[Any], grant_request: GrantRequest, previous: _GrantEntry | None
    ) -> _GrantEntry:
        request_time = time.monotonic()
        try:
            grant = await factory.create_grant(grant_request, grant_request.credential.settings)
        except CredentialError as error:
            self._handle_error(error, grant_request.credential)
            raise
        entry = _GrantEntry(grant, grant_request.fields, request_time + grant.ttl_seconds, request_time)
        if previous and previous.is_rejected and request_time < previous.created_at + 2 * _REPLACEMENT_INTERVAL_SECONDS:
            entry.replacement_count = previous.replacement_count + 1
        grant.on_rejection = partial(self._expire_rejected_entry, entry, grant_request.credential)
        return entry

    def _expire_rejected_entry(self, entry: _GrantEntry, credential: Credential) -> None:
        """Replace the grant, and check its secret too, which may have been rotated or revoked."""
        if not entry.is_rejected:
            entry.is_rejected = True
            is_immediate = entry.replacement_count < MAX_IMMEDIATE_REPLACEMENTS
            min_lifetime_seconds = 0 if is_immediate else _REPLACEMENT_INTERVAL_SECONDS
            entry.expires_at = min(entry.expires_at, entry.created_at + min_lifetime_seconds)
            self._grants_by_rule.clear()
            self._secret_cache.refresh_now(credential)

    def _handle_error(self, error: CredentialError, credential: Credential | None = None) -> None:
        if isinstance(error, VaultSealedError):
            if self._secret_cache or not self.sealed:
                log.warning("Vault is sealed, so no credential is in use")
                self._clear()
                self._polls_seal = self.sealed = True
                self._on_sealed()
        elif credential and self._logged_errors.get(credential.name) != str(error):
            self._logged_errors[credential.name] = str(error)
            log.warning('credential "%s": %s', credential.name, error)

    def _clear(self) -> None:
        self._generation += 1
        self._grants_by_rule.clear()
        self._entries.clear()
        self._user_grants.clear()
        self._secret_cache.clear()

    async def run(self) -> None:
        """Run the background loops. Each restarts independently, so a failure in one never stops seal detection."""
        async with asyncio.TaskGroup() as tasks:
            for worker in (self._secret_cache.run_refresh_loop, self._poll_seal_status, self._mask_static_secrets):
                tasks.create_task(supervise_task(worker))

    async def _mask_static_secrets(self) -> None:
        """Register static secrets for masking before first use: an upstream may echo one that an earlier pod sent."""
        while not self._closed:
            self._reconfigured.clear()
            for credential in self._static_credentials:
                with suppress(CredentialError, KeyError):
                    secret_entry = await self._secret_cache.get(credential)
                    register_masked_value(
                        self._masks, credential.name, secret_entry.secret.fields[credential.key].reveal()
                    )
            with suppress(TimeoutError):
                async with asyncio.timeout(self._refresh_seconds or None):
                    await self._reconfigured.wait()

    async def _poll_seal_status(self) -> None:
        while True:
            await asyncio.sleep(SEAL_CHECK_INTERVAL_SECONDS)
            if self._polls_seal or self._secret_cache:
                try:
                    await self._backend.check_seal()
                    self.sealed = False
                except CredentialError as error:
                    self._handle_error(error)

    async def close(self) -> None:
        """Stop pending operations, then revoke leases and the sidecar's tokens. Any that remain expire by TTL."""
        if self._closed:
            return
        self._closed = True
        self._polls_seal = False
        self._clear()
        # Wait for pending logins and reads, so that the tokens and leases that they create are revoked too.
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS / 2):
                await asyncio.gather(self._secret_cache.close(), self._creations.close(), self._user_grants.close())
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
                await self._backend.close()
