"""RFC 6750: the secret as a bearer token."""

from outgate.model.credential_kinds.static import Bearer
from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory


async def create_grant(grant_request: GrantRequest, _: Bearer) -> HeaderGrant:
    return HeaderGrant(grant_request.credential, "authorization", b"Bearer " + grant_request.get_secret())


KIND = GrantFactory(create_grant)
