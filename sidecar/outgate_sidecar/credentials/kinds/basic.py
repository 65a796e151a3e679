"""RFC 7617: the secret as the password, or as a user name with no password."""

from base64 import b64encode

from outgate.model.credential_kinds.static import Basic
from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory


async def create_grant(grant_request: GrantRequest, basic: Basic) -> HeaderGrant:
    username = grant_request.get_field(basic.username_key) if basic.username_key else (basic.username or "").encode()
    secret = grant_request.get_secret()
    user_and_password = (secret, b"") if basic.secret_as_username else (username, secret)
    return HeaderGrant(
        grant_request.credential, "authorization", build_basic_authorization(grant_request, *user_and_password)
    )


def build_basic_authorization(
    grant_request: GrantRequest, username: bytes, password: bytes, suffix: str = "basic"
) -> bytes:
    return b"Basic " + grant_request.register_secret(b64encode(username + b":" + password), suffix)


KIND = GrantFactory(create_grant)
