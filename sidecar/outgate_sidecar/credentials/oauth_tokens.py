"""The token request and response of OAuth 2 (RFC 6749, 5.1), which every grant type shares."""

from collections.abc import Mapping
from typing import Annotated
from urllib.parse import urlencode

import msgspec

from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.token_exchange import compute_grant_ttl, exchange_token

DEFAULT_TOKEN_TTL_SECONDS = 300


class TokenResponse(msgspec.Struct):
    access_token: str
    token_type: str = "bearer"
    expires_in: Annotated[float, msgspec.Meta(ge=0)] | None = None
    refresh_token: str | None = None

    def __repr__(self) -> str:
        return "<token>"

    @property
    def reuse_seconds(self) -> float:
        return compute_grant_ttl(self.expires_in or DEFAULT_TOKEN_TTL_SECONDS)

    @property
    def is_bearer(self) -> bool:
        # Slack's token rotation returns bearer tokens of the types `bot` and `user`.
        return self.token_type.lower() in ("bearer", "bot", "user")

    def get_bearer_token(self) -> str:
        if not self.is_bearer:
            raise CredentialError("The token endpoint returned a token that is not of type Bearer.")
        return self.access_token


async def request_access_token(
    grant_request: GrantRequest, form: Mapping[str, str | bytes], authorization: str | None = None
) -> TokenResponse:
    headers = {"content-type": "application/x-www-form-urlencoded", "accept": "application/json"}
    if authorization:
        headers["authorization"] = authorization
    return await exchange_token(grant_request, headers, urlencode(form).encode(), TokenResponse)


def create_bearer_grant(grant_request: GrantRequest, token: str, ttl_seconds: float) -> HeaderGrant:
    value = b"Bearer " + grant_request.register_secret(token.encode(), "token")
    grant = HeaderGrant(grant_request.credential, "authorization", value)
    grant.ttl_seconds = ttl_seconds
    return grant
