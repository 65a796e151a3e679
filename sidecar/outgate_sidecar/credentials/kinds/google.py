"""A Google service account's access token, from the JWT bearer grant (RFC 7523, 2.1).

Reference: Credentials / Google service accounts

The secret is the key file: as its fields (`vault kv put kv/agents/gcp @key.json`), or whole in the field `vault.key`,
as JSON or base64. Google's libraries do not start without a credential, so give them anonymous credentials or a
placeholder API key.
"""

import time
from base64 import b64decode

import msgspec

from outgate.model.credential_kinds.google import Google
from outgate_sidecar.credentials.assertions import sign_assertion
from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory
from outgate_sidecar.credentials.oauth_tokens import create_bearer_grant, request_access_token

# Google requires this audience at its regional and private endpoints too.
_AUDIENCE = "https://oauth2.googleapis.com/token"


class _KeyFile(msgspec.Struct):
    client_email: str
    private_key: str


def _read_key_file(grant_request: GrantRequest) -> _KeyFile:
    """The secret has the key file's fields, or the whole file in one field. Vault's engine encodes that in base64."""
    secret = grant_request.get_secret().strip()
    if secret.startswith(b"-----"):
        return _KeyFile(grant_request.get_field("client_email").decode(), secret.decode())
    try:
        key_file = msgspec.json.decode(secret if secret.startswith(b"{") else b64decode(secret), type=_KeyFile)
    except ValueError:
        raise CredentialError("The secret must be a service account's JSON key file, or have its fields.") from None
    grant_request.register_secret(key_file.private_key.encode(), "key")
    return key_file


async def create_grant(grant_request: GrantRequest, google: Google) -> HeaderGrant:
    key_file = _read_key_file(grant_request)
    now = int(time.time())
    claims = {
        "iss": key_file.client_email,
        "scope": " ".join(google.scopes),
        "aud": _AUDIENCE,
        "iat": now - 60,
        "exp": now + 300,
        **({"sub": google.subject} if google.subject else {}),
    }
    assertion = sign_assertion(grant_request, claims, key_file.private_key.encode())
    form = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion}
    response = await request_access_token(grant_request, form)
    return create_bearer_grant(grant_request, response.get_bearer_token(), response.reuse_seconds)


KIND = GrantFactory(create_grant)
