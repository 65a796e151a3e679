"""The input from which a credential kind creates a grant."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from outgate.model.credentials import Credential
from outgate.policy.rules import Rule
from outgate.secret import Secret
from outgate_sidecar.credentials.backend import CredentialError, SecretBackend
from outgate_sidecar.credentials.grant import Grant

MIN_SECRET_BYTES = 4
"""Limit: Minimum length of a secret. A shorter one cannot be masked, so the credential is unavailable."""
MAX_SECRET_BYTES = 64 << 10
"""Limit: Maximum length of a secret. Beyond it, the credential is unavailable."""

FetchJson = Callable[[Rule, str, str, dict[str, str], bytes], Awaitable[tuple[int, bytes]]]


class SecretRegistrar(Protocol):
    def add(self, name: str, secret: Secret) -> None: ...


class SecretRegistrars(SecretRegistrar, Protocol):
    def get_user_secrets(self, principal: str) -> SecretRegistrar: ...


@dataclass(frozen=True)
class GrantRequest:
    credential: Credential
    rule: Rule
    session_id: str
    fields: Mapping[str, Secret]
    backend: SecretBackend
    masks: SecretRegistrar
    fetch_json: FetchJson
    # The grant that is being replaced, if the upstream rejected it.
    rejected_grant: Grant | None = None
    caller_token: Secret | None = None

    def get_field(self, key: str) -> bytes:
        """Return the field `key` without registering it for masking, as for a user name."""
        if key not in self.fields:
            raise CredentialError(f'The secret has no text field "{key}".')
        return self.fields[key].reveal()

    def get_secret(self) -> bytes:
        return self.register_secret(self.get_field(self.credential.key))

    def register_secret(self, value: bytes, suffix: str = "") -> bytes:
        """Register `value` for masking and return it.

        Only the latest values of each name stay masked, so each value derived from a secret needs its own `suffix`.
        """
        register_masked_value(self.masks, f"{self.credential.name}/{suffix}" if suffix else self.credential.name, value)
        return value


def register_masked_value(masks: SecretRegistrar, name: str, value: bytes) -> None:
    # A server may trim the value before it echoes it.
    trimmed = value.strip()
    if not MIN_SECRET_BYTES <= len(trimmed) <= MAX_SECRET_BYTES:
        raise CredentialError(f"A secret must be {MIN_SECRET_BYTES} bytes to 64 KiB long, so that it can be masked.")
    masks.add(name, Secret(trimmed))
