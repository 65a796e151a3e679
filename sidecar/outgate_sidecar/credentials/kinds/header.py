"""The secret in a header that the policy names."""

from outgate.model.credential_kinds.static import Header
from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory


async def create_grant(grant_request: GrantRequest, header: Header) -> HeaderGrant:
    return HeaderGrant(grant_request.credential, header.name, header.prefix.encode() + grant_request.get_secret())


KIND = GrantFactory(create_grant)
