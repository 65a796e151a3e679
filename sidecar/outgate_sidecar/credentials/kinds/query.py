"""The secret in a query parameter that the policy names."""

from urllib.parse import quote

from outgate.model.credential_kinds.static import Query
from outgate.protocols.http.action import HttpAction
from outgate.secret import Secret
from outgate_sidecar.credentials.auth_stripping import AuthStrippingGrant
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory


class QueryGrant(AuthStrippingGrant):
    def __init__(self, grant_request: GrantRequest, name: str) -> None:
        super().__init__(grant_request.credential, query=[name])
        self._name = name
        self._value = Secret(
            grant_request.register_secret(quote(grant_request.get_secret(), safe="").encode(), "query")
        )

    def add_credential(self, request: HttpAction, body_sha256: bytes | None) -> None:
        # Prepend the parameter, so that no agent input can make the secret part of another parameter's value.
        path, _, query = request.target.partition("?")
        request.target = f"{path}?{self._name}={self._value.reveal().decode()}{'&' if query else ''}{query}"


async def create_grant(grant_request: GrantRequest, query: Query) -> QueryGrant:
    return QueryGrant(grant_request, query.name)


KIND = GrantFactory(create_grant)
