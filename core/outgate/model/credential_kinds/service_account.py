"""The pod's own Kubernetes service account."""

from outgate.model.credential_kinds.base import CredentialKind


class ServiceAccount(CredentialKind, frozen=True):
    default_key = "token"
    requires_tls = True
