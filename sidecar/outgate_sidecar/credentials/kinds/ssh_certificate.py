"""A certificate from Vault's SSH engine, for a key that exists only in memory.

Reference: Credentials / SSH certificates

The sidecar generates an Ed25519 key in memory, and has Vault sign it for five minutes with the rule's `users` as
principals. It requests `permit-pty` only if the rule has `pty`, and `permit-port-forwarding` only if it has `forward`.
The key id is `outgate:SESSION`, which sshd logs. Where Vault's role forbids the key id, the lifetime or an extension,
its default applies. So do its `default_extensions` when a rule needs none.
"""

import time
from typing import Any, NamedTuple

import asyncssh
from cryptography.hazmat.primitives.serialization import SSHCertificate, load_ssh_public_identity

from outgate.model.credential_kinds.ssh import SshKey
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory, ssh_key
from outgate_sidecar.credentials.ssh_grant import SshGrant
from outgate_sidecar.credentials.vault.api import VaultRejectedError, sanitize_vault_message

CERTIFICATE_TTL_SECONDS = 300
# Request fields that a Vault role may forbid, with a substring of Vault's error. If omitted, the role's default
# applies.
_OPTIONAL_FIELD_ERRORS = {"key_id": "key_id", "ttl": "ttl is larger", "extensions": "extensions"}


class SshCertificateScope(NamedTuple):
    principals: tuple[str, ...]
    extensions: tuple[str, ...]


def get_scope(rule: Any, _: SshKey) -> SshCertificateScope:
    extensions = {"permit-pty": rule.spec.pty, "permit-port-forwarding": rule.spec.forward}
    return SshCertificateScope(
        tuple(sorted(rule.spec.users)), tuple(name for name, is_required in extensions.items() if is_required)
    )


async def create_grant(grant_request: GrantRequest, settings: SshKey) -> SshGrant:
    if not grant_request.backend.can_sign:
        # The file backend stores a private key instead.
        return await ssh_key.create_grant(grant_request, settings)
    key = asyncssh.generate_private_key("ssh-ed25519")
    scope = get_scope(grant_request.rule, settings)
    signed_key = await _request_certificate(
        grant_request,
        {
            "public_key": key.export_public_key().decode(),
            "cert_type": "user",
            "valid_principals": ",".join(scope.principals),
            "extensions": dict.fromkeys(scope.extensions, ""),
            "key_id": f"outgate:{grant_request.session_id}",
            "ttl": f"{CERTIFICATE_TTL_SECONDS}s",
        },
    )
    try:
        grant = SshGrant(asyncssh.load_keypairs([(key, asyncssh.import_certificate(signed_key))]))
        certificate = load_ssh_public_identity(signed_key.strip())
    except ValueError:
        raise CredentialError("Vault's response contains no certificate: check that mount is an SSH engine.") from None
    assert isinstance(certificate, SSHCertificate)
    grant.ttl_seconds = min(certificate.valid_before - time.time(), CERTIFICATE_TTL_SECONDS) * 0.8
    return grant


async def _request_certificate(grant_request: GrantRequest, parameters: dict[str, object]) -> bytes:
    while True:
        try:
            return await grant_request.backend.sign_ssh_key(grant_request.credential, parameters)
        except VaultRejectedError as error:
            if error.status != 400:
                raise
            forbidden_fields = [
                field
                for field, error_text in _OPTIONAL_FIELD_ERRORS.items()
                if field in parameters and error_text in error.vault_message
            ]
            if not forbidden_fields:
                role = grant_request.credential.vault.sign_role
                raise CredentialError(
                    f'Vault\'s role "{role}" refused to sign ({sanitize_vault_message(error.vault_message)}).'
                ) from None
            del parameters[forbidden_fields[0]]


KIND = GrantFactory(create_grant, get_scope)
