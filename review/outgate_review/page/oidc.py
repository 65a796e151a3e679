"""OpenID Connect's authorization code flow, with PKCE."""

import base64
import hashlib
import logging
import secrets
from contextlib import suppress
from typing import Any, ClassVar
from urllib.parse import quote

import aiohttp
import msgspec
from joserfc import jwk, jwt
from joserfc.errors import JoseError
from yarl import URL

from outgate.escaping import escape_control_characters
from outgate.tls import create_client_context
from outgate_review.config import OidcConfig, read_secret
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import User

log = logging.getLogger(__name__)

Claims = dict[str, Any]

_DEFAULT_SCOPES = ("email", "groups")
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA", "Ed25519"]


class LoginState(msgspec.Struct, frozen=True):
    """A login in progress. It is stored in a cookie, which binds it to one browser."""

    token_purpose: ClassVar[str] = "Attempt"

    destination: str
    state: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))
    nonce: str = msgspec.field(default_factory=secrets.token_urlsafe)
    verifier: str = msgspec.field(default_factory=secrets.token_urlsafe)


class _Discovery(msgspec.Struct):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    scopes_supported: tuple[str, ...] | None = None


class _Tokens(msgspec.Struct):
    id_token: str
    access_token: str = ""


class _KeySet(msgspec.Struct):
    keys: list[Any]


class OidcClient:
    def __init__(self, settings: OidcConfig, redirect_uri: str, http: aiohttp.ClientSession) -> None:
        self._settings = settings
        self._redirect_uri = redirect_uri
        self._http = http
        self._tls = create_client_context(ca_file=settings.ca_file)
        self._discovery: _Discovery | None = None
        read_secret(settings.client_secret_file)

    async def build_login_url(self, login_state: LoginState) -> URL:
        challenge = base64.urlsafe_b64encode(hashlib.sha256(login_state.verifier.encode()).digest())
        discovery, scopes = await self._get_discovery(), self._settings.scopes
        if scopes is None:
            # Google and Keycloak answer `invalid_scope` to a scope that they do not have.
            scopes = tuple(scope for scope in _DEFAULT_SCOPES if scope in (discovery.scopes_supported or ["email"]))
        return URL(discovery.authorization_endpoint).update_query(
            response_type="code",
            client_id=self._settings.client_id,
            redirect_uri=self._redirect_uri,
            scope=" ".join(dict.fromkeys(("openid", *scopes))),
            state=login_state.state,
            nonce=login_state.nonce,
            code_challenge=challenge.decode().rstrip("="),
            code_challenge_method="S256",
        )

    async def authenticate_user(self, login_state: LoginState, code: str) -> User:
        settings, discovery = self._settings, await self._get_discovery()
        form = {"grant_type": "authorization_code", "code": code, "redirect_uri": self._redirect_uri}
        # RFC 6749, 2.3.1: the id and the secret are form-encoded before they are joined.
        client = ":".join(
            quote(part, safe="") for part in (settings.client_id, read_secret(settings.client_secret_file))
        )
        headers = {"Authorization": f"Basic {base64.b64encode(client.encode()).decode()}"}
        tokens = await self._fetch_json(
            "POST",
            discovery.token_endpoint,
            _Tokens,
            data=form | {"code_verifier": login_state.verifier},
            headers=headers,
        )
        keys = import_keys((await self._fetch_json("GET", discovery.jwks_uri, _KeySet)).keys)
        claims = verify_id_token(settings, tokens.id_token, keys, login_state.nonce)
        if discovery.userinfo_endpoint and not claims.keys() >= {settings.username_claim, settings.groups_claim}:
            try:
                claims = await self._add_userinfo(discovery.userinfo_endpoint, tokens.access_token, keys, claims)
            except RequestError as error:
                detail = f"the ID token lacks claims, and the UserInfo request failed: {error.detail}"
                if settings.username_claim not in claims:
                    raise RequestError(error.reason, detail) from None
                log.warning("%s", detail)
        return create_user(settings, claims)

    async def _add_userinfo(self, url: str, access_token: str, keys: jwk.KeySet, claims: Claims) -> Claims:
        """Return `claims`, plus those that the provider gives only at its UserInfo endpoint, as JSON or a JWT."""
        body = await self._fetch_body("GET", url, headers={"Authorization": f"Bearer {access_token}"})
        try:
            is_json = body.lstrip().startswith(b"{")
            userinfo = msgspec.json.decode(body) if is_json else jwt.decode(body.strip(), keys, _ALGORITHMS).claims
        except (JoseError, ValueError, msgspec.DecodeError) as error:
            raise RequestError(ErrorReason.UNAUTHENTICATED, f"the response is not valid: {error}") from None
        # OpenID Connect Core, 5.3.2: the response must not be used unless its subject is the ID token's.
        if not claims.get("sub") or userinfo.get("sub") != claims["sub"]:
            raise RequestError(ErrorReason.UNAUTHENTICATED, 'its "sub" is not the ID token\'s')
        merged: Claims = userinfo | claims
        if "email" not in claims and "email_verified" in userinfo:
            merged["email_verified"] = userinfo["email_verified"]
        return merged

    async def _get_discovery(self) -> _Discovery:
        if not self._discovery:
            issuer = self._settings.issuer
            discovery = await self._fetch_json(
                "GET", issuer.rstrip("/") + "/.well-known/openid-configuration", _Discovery
            )
            if discovery.issuer != issuer:
                raise RequestError(
                    ErrorReason.UNAVAILABLE,
                    f"the identity provider's issuer is {discovery.issuer}; set oidc.issuer to that",
                )
            self._discovery = discovery
        return self._discovery

    async def _fetch_json[T](self, method: str, url: str, model: type[T], **options: Any) -> T:
        try:
            return msgspec.json.decode(await self._fetch_body(method, url, **options), type=model)
        except msgspec.DecodeError as error:
            raise RequestError(
                ErrorReason.UNAVAILABLE, f"the identity provider's response from {url} is not valid: {error}"
            ) from None

    async def _fetch_body(self, method: str, url: str, **options: Any) -> bytes:
        try:
            async with self._http.request(method, url, ssl=self._tls, **options) as response:
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or type(error).__name__
            raise RequestError(
                ErrorReason.UNAVAILABLE, f"the request to the identity provider failed: {cause}"
            ) from None
        if not response.ok:
            excerpt = escape_control_characters(body[:200].decode(errors="replace"))
            raise RequestError(
                ErrorReason.UNAUTHENTICATED, f"the identity provider answered {response.status}: {excerpt}"
            )
        return body


def import_keys(entries: list[Any]) -> jwk.KeySet:
    """Import a key set's entries. RFC 7517, 5: a key of an unknown type, or with unusable values, is ignored."""
    keys = []
    for entry in entries:
        with suppress(JoseError, ValueError, KeyError, TypeError):
            keys += jwk.KeySet.import_key_set({"keys": [entry]}).keys
    if not keys:
        raise RequestError(ErrorReason.UNAVAILABLE, "the identity provider's key set has no RSA, EC or OKP key")
    return jwk.KeySet(keys)


def verify_id_token(settings: OidcConfig, token: str, keys: jwk.KeySet, nonce: str) -> Claims:
    expected = jwt.JWTClaimsRegistry(
        leeway=60,
        iss={"essential": True, "value": settings.issuer},
        aud={"essential": True, "value": settings.client_id},
        azp={"value": settings.client_id},
        nonce={"essential": True, "value": nonce},
        exp={"essential": True},
    )
    try:
        claims = jwt.decode(token, keys, _ALGORITHMS).claims
        expected.validate(claims)
    except (JoseError, ValueError, KeyError) as error:
        raise RequestError(ErrorReason.UNAUTHENTICATED, f"the ID token is not valid: {error}") from None
    return claims


def create_user(settings: OidcConfig, claims: Claims) -> User:
    """Return the user that `claims` identify. User and group names that start with `system:` are not accepted."""
    name = claims.get(settings.username_claim)
    if not name or not isinstance(name, str):
        raise RequestError(
            ErrorReason.UNAUTHENTICATED,
            f'neither the ID token nor UserInfo has the claim "{settings.username_claim}", only '
            f"{escape_control_characters(', '.join(sorted(claims))[:300])}; check oidc.usernameClaim and oidc.scopes",
        )
    if settings.username_claim == "email" and claims.get("email_verified", True) not in (True, "true"):
        raise RequestError(ErrorReason.UNAUTHENTICATED, "the identity provider has not verified your email address")
    if (name := settings.username_prefix + name).startswith("system:"):
        raise RequestError(ErrorReason.UNAUTHENTICATED, 'a name that starts with "system:" cannot log in')
    prefixed_groups = (settings.groups_prefix + group for group in _extract_groups(settings.groups_claim, claims, name))
    return User(name=name, groups=tuple(group for group in prefixed_groups if not group.startswith("system:")))


def _extract_groups(claim: str, claims: Claims, user_name: str) -> list[str]:
    if claim and claim not in claims:
        # Entra ID replaces too long a list by a distributed claim (OpenID Connect Core, 5.6.2), or by `hasgroups`.
        distributed = claims.get("_claim_names")
        if (isinstance(distributed, dict) and claim in distributed) or (claim == "groups" and claims.get("hasgroups")):
            raise RequestError(
                ErrorReason.UNAUTHENTICATED,
                f'the identity provider left out the claim "{claim}", as it does for a user in too many groups (group '
                "overage); have it send only the groups assigned to this application, or set oidc.groupsClaim to roles",
            )
        log.warning('%r logs in with no groups: the identity provider sent no claim "%s"', user_name, claim)
    try:
        groups: list[str] | str = msgspec.convert(claims.get(claim) or [], list[str] | str)
    except msgspec.ValidationError as error:
        raise RequestError(ErrorReason.UNAUTHENTICATED, f'the claim "{claim}" is not valid: {error}') from None
    return [groups] if isinstance(groups, str) else groups
