"""SSH credentials. A key and a certificate have no settings, so a policy selects them without `inject`."""

from outgate.model.credential_kinds.base import CredentialKind


class SshPassword(CredentialKind, frozen=True):
    protocol = "ssh"


class SshKey(CredentialKind, frozen=True):
    protocol = "ssh"
    default_key = "private_key"
