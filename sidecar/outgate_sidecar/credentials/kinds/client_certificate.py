"""A TLS client certificate. The secret is its private key."""

import time

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from outgate.model.credential_kinds.static import ClientCertificate
from outgate.secret import Secret
from outgate_sidecar.credentials.auth_stripping import AuthStrippingGrant
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory

PEM = serialization.Encoding.PEM


async def create_grant(grant_request: GrantRequest, settings: ClientCertificate) -> AuthStrippingGrant:
    chain_pem = grant_request.get_field(settings.certificate_key)
    # Vault's PKI engine returns the intermediate certificates in a separate field.
    if "ca_chain" in grant_request.fields:
        chain_pem += b"\n" + grant_request.get_field("ca_chain")
    try:
        chain = x509.load_pem_x509_certificates(chain_pem)
        key = serialization.load_pem_private_key(grant_request.get_secret(), None)
        key_matches = chain[0].public_key() == key.public_key()
    except ValueError, TypeError, UnsupportedAlgorithm:
        raise CredentialError("The secret must hold a certificate and its key as PEM, with no passphrase.") from None
    if not key_matches:
        raise CredentialError("The private key does not belong to the first certificate.")

    grant = AuthStrippingGrant(grant_request.credential)
    grant.ttl_seconds = chain[0].not_valid_after_utc.timestamp() - time.time()
    if grant.ttl_seconds <= 0:
        raise CredentialError(f"The certificate expired on {chain[0].not_valid_after_utc:%Y-%m-%d}.")
    grant.certificate = Secret(
        b"".join(certificate.public_bytes(PEM) for certificate in dict.fromkeys(chain))
        + key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return grant


KIND = GrantFactory(create_grant)
