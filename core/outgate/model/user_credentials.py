"""Which credentials differ for each user."""

from outgate.model.credentials import Credential

PRINCIPAL_SEGMENT = "{task.principal}"


def has_principal_path(credential: Credential) -> bool:
    return PRINCIPAL_SEGMENT in (credential.vault.path or "")


def is_per_user(credential: Credential) -> bool:
    return has_principal_path(credential) or credential.settings.exchanges_caller_token
