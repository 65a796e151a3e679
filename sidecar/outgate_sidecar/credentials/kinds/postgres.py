"""A PostgreSQL role and its password."""

from dataclasses import dataclass

from outgate.model.credential_kinds.postgres import PostgresLogin
from outgate.secret import Secret
from outgate_sidecar.credentials.grant import Grant
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory


@dataclass(eq=False)
class PostgresGrant(Grant):
    username: str
    password: Secret


async def create_grant(grant_request: GrantRequest, login: PostgresLogin) -> PostgresGrant:
    username = login.username or grant_request.get_field(login.username_key or "username").decode()
    return PostgresGrant(username, Secret(grant_request.get_secret()))


KIND = GrantFactory(create_grant)
