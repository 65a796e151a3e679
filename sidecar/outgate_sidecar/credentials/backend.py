"""The interface of a secret backend, and the errors that it raises."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from outgate.model.credentials import Credential, VaultLogin
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret


class CredentialError(Exception):
    """A credential is unavailable. The message is shown to the agent, so it must not contain a secret."""

    metric_label = "unavailable"

    def to_refusal(self, credential: Credential) -> ActionRefusedError:
        return ActionRefusedError(
            Reason.CREDENTIAL_UNAVAILABLE, f'The credential "{credential.name}" is unavailable. {self}'
        )


class VaultUnreachableError(CredentialError):
    """Vault returned no valid response. Cached secrets remain usable until they expire."""

    metric_label = "outage"


class VaultSealedError(CredentialError):
    metric_label = "sealed"

    def __init__(self) -> None:
        super().__init__("Vault is sealed.")


@dataclass(frozen=True, eq=False)
class SecretData:
    """A secret's fields. They must not be used after `expires_at`, which is a `time.monotonic` value."""

    fields: Mapping[str, Secret]
    expires_at: float = math.inf


@dataclass(frozen=True, repr=False)
class VersionedSecret:
    """A secret's complete data, and the version that it was read at."""

    data: Mapping[str, object]
    version: int


class SecretBackend:
    """The base class of backends. Used directly, it has no secrets. Coroutines may raise `CredentialError`."""

    can_sign = False

    def configure(self, login: VaultLogin | None) -> bool:
        """Set `login`, and return True if it changed, which invalidates cached secrets."""
        return False

    def get_cache_key(self, credential: Credential) -> Hashable:
        """Return a key that is equal for credentials that share one secret."""
        return credential.name

    async def read_secret(self, credential: Credential, previous: SecretData | None) -> SecretData:
        """Read the secret of `credential`, or renew `previous`."""
        raise CredentialError("No Vault is set up: set the chart's vault.address, or give `outgate run` --secrets.")

    async def read_versioned(self, credential: Credential) -> VersionedSecret:
        """Read the current version of the secret of `credential`, for `write_versioned`."""
        raise NotImplementedError

    async def write_versioned(self, credential: Credential, secret: VersionedSecret) -> bool:
        """Store `secret.data`. Return False, and store nothing, if the current version is not `secret.version`."""
        raise NotImplementedError

    async def sign_ssh_key(self, credential: Credential, request: Mapping[str, object]) -> bytes:
        """Return an SSH certificate. Called only if `can_sign` is true."""
        raise NotImplementedError

    async def check_seal(self) -> None:
        """Raise `VaultSealedError` if secrets must no longer be used."""

    async def release_secret(self, secret: SecretData) -> None:
        """Revoke the lease of `secret`, which the policy no longer references."""

    async def close(self) -> None:
        """Revoke all leases and tokens that this backend obtained."""


def extract_fields(data: Mapping[str, object]) -> dict[str, Secret]:
    """Return the string, integer and string-list fields of `data`, without the newline that ends a file's content."""
    fields = {}
    for name, value in data.items():
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = "\n".join(value)
        if type(value) in (str, int):
            fields[name] = Secret(str(value).rstrip("\r\n").encode(errors="replace"))
    return fields
