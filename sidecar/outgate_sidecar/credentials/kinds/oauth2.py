"""RFC 6749: a bearer token from the client credentials grant (4.4) a refresh token (6) or a token exchange.

Reference: Credentials / OAuth 2 tokens

The token endpoint needs no rule. It is reached as the rule's hosts are, through `upstreamProxy` and with the rule's
`upstreamCA`. A token is shared by every rule that uses the credential. It is replaced shortly before it expires, at
least hourly, when the secret changes, and after the upstream answers it with 401, which the agent gets. A token with no
`expires_in` is taken to last five minutes.

With `refreshTokenKey`, a pod locks the KV 2 secret by check-and-set, redeems the refresh token, and writes back the
rotated one, so no two pods use the same. The lock and the shared access token are in the field `outgate_state`. Each
refresh adds two versions, so give this secret its own path. Without a `client_secret` field the client is public. To
authorize again, store a new refresh token. Under `outgate run --secrets`, a rotated token is lost on exit.
"""

from urllib.parse import quote_plus

from outgate.model.credential_kinds.oauth2 import OAuth2
from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory
from outgate_sidecar.credentials.kinds.basic import build_basic_authorization
from outgate_sidecar.credentials.oauth_tokens import TokenResponse, create_bearer_grant, request_access_token
from outgate_sidecar.credentials.refresh_tokens import RefreshTokenRedeemer


async def create_grant(grant_request: GrantRequest, oauth2: OAuth2) -> HeaderGrant:
    client_id = (
        grant_request.get_field(oauth2.client_id_key) if oauth2.client_id_key else (oauth2.client_id or "").encode()
    )
    form: dict[str, str | bytes] = {**oauth2.parameters}
    if oauth2.scopes:
        form["scope"] = " ".join(oauth2.scopes)
    authorization = None
    if _is_public_client(grant_request, oauth2):
        form["client_id"] = client_id
    elif oauth2.client_auth == "body":
        form |= {"client_id": client_id, "client_secret": grant_request.get_secret()}
    else:
        # Section 2.3.1: both are form-encoded first.
        encoded = quote_plus(client_id).encode(), quote_plus(grant_request.get_secret()).encode()
        authorization = build_basic_authorization(grant_request, *encoded).decode()

    async def redeem_refresh_token(refresh_token: str) -> TokenResponse:
        grant_fields = {"grant_type": "refresh_token", "refresh_token": refresh_token}
        return await request_access_token(grant_request, {**grant_fields, **form}, authorization)

    if oauth2.refresh_token_key is not None:
        return await RefreshTokenRedeemer(grant_request, oauth2.refresh_token_key, redeem_refresh_token).create_grant()
    response = await request_access_token(
        grant_request, {**_build_grant_fields(grant_request, oauth2), **form}, authorization
    )
    return create_bearer_grant(grant_request, response.get_bearer_token(), response.reuse_seconds)


def _build_grant_fields(grant_request: GrantRequest, oauth2: OAuth2) -> dict[str, str | bytes]:
    if oauth2.exchange is None:
        return {"grant_type": "client_credentials"}
    assert grant_request.caller_token
    token = grant_request.register_secret(grant_request.caller_token.reveal(), "caller")
    if oauth2.exchange == "entra":
        grant_type = "urn:ietf:params:oauth:grant-type:jwt-bearer"
        return {"grant_type": grant_type, "assertion": token, "requested_token_use": "on_behalf_of"}
    return {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": token,
        "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
    }


def _is_public_client(grant_request: GrantRequest, oauth2: OAuth2) -> bool:
    """Whether the client has a refresh token and no secret of its own (section 2.1)."""
    key = grant_request.credential.vault.key
    has_no_secret = oauth2.default_key not in grant_request.fields if key is None else key == oauth2.refresh_token_key
    return oauth2.refresh_token_key is not None and has_no_secret


KIND = GrantFactory(create_grant)
