"""The signed JWT with which a GitHub App or a Google service account requests a token."""

from collections.abc import Mapping

from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import RSAKey

from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant_request import GrantRequest


def sign_assertion(grant_request: GrantRequest, claims: Mapping[str, object], private_key: bytes) -> str:
    try:
        assertion = jwt.encode({"alg": "RS256"}, dict(claims), RSAKey.import_key(private_key))
    except ValueError, TypeError, JoseError:
        raise CredentialError("The secret must be an RSA private key, as PEM.") from None
    return grant_request.register_secret(assertion.encode(), "jwt").decode()
