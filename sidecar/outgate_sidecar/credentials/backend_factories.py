"""Constructors of the backends that a sidecar can be started with."""

from pathlib import Path

from outgate.pod import ServiceEndpoint
from outgate.secret import Secret
from outgate_sidecar.credentials.backend import SecretBackend
from outgate_sidecar.credentials.file_backend import FileBackend
from outgate_sidecar.credentials.vault.api import VaultApi
from outgate_sidecar.credentials.vault.auth import KubernetesVaultAuth, VaultAuth, VaultToken
from outgate_sidecar.credentials.vault.backend import VaultBackend


def create_vault_backend_with_login(link: ServiceEndpoint) -> SecretBackend:
    api = VaultApi(link.url, link.ca)
    return VaultBackend(api, KubernetesVaultAuth(api, Path(link.token_file)))


def create_vault_backend_with_token(address: str, token: Secret, ca_file: str | Path | None = None) -> SecretBackend:
    """Create a backend that revokes its leases but never `token`. Raise `OSError` if `ca_file` is unreadable."""
    ca_pem = Path(ca_file).read_text(errors="replace") if ca_file else None
    return VaultBackend(VaultApi(address, ca_pem), VaultAuth(VaultToken(Secret(token.reveal().strip()))))


def create_file_backend(text: bytes) -> SecretBackend:
    """Raise `ValueError`, with a message that contains no secret, if `text` is invalid."""
    return FileBackend(text)


def create_empty_backend() -> SecretBackend:
    return SecretBackend()
