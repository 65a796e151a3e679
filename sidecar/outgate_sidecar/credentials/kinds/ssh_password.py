"""An SSH password."""

from outgate.model.credential_kinds.ssh import SshPassword
from outgate.secret import Secret
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory
from outgate_sidecar.credentials.ssh_grant import SshGrant


async def create_grant(grant_request: GrantRequest, _: SshPassword) -> SshGrant:
    return SshGrant(None, Secret(grant_request.get_secret()))


KIND = GrantFactory(create_grant)
