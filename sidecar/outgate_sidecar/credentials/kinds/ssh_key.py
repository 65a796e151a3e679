"""An SSH private key."""

import asyncssh

from outgate.model.credential_kinds.ssh import SshKey
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory
from outgate_sidecar.credentials.ssh_grant import SshGrant


async def create_grant(grant_request: GrantRequest, _: SshKey) -> SshGrant:
    try:
        key = asyncssh.import_private_key(grant_request.get_secret())
    except ValueError:
        raise CredentialError(
            "The secret must be an SSH private key with no passphrase. For a password, set inject: {sshPassword: {}}."
        ) from None
    return SshGrant(asyncssh.load_keypairs([key]))


KIND = GrantFactory(create_grant)
