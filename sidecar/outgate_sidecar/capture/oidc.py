"""Verifies callers' bearer tokens with the keys that an OIDC issuer publishes."""

import asyncio
import errno
import logging
import math
import socket
import ssl
from collections.abc import Callable
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
from joserfc import jwt
from joserfc.errors import InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from outgate.action import Destination
from outgate.errors import describe_error
from outgate.model.inbound import InboundHttp
from outgate.policy.ceiling_hosts import check_allowed_host, check_denied_host
from outgate.policy.hosts import normalize_host
from outgate.policy.policy import Policy
from outgate.reasons import ActionRefusedError
from outgate.tls import create_client_context
from outgate_sidecar.net.dialer import Dialer

log = logging.getLogger(__name__)

KEY_REFRESH_SECONDS = 300.0
MAX_KEY_AGE_SECONDS = 3600.0
"""Limit: Use of an issuer's keys while it cannot be reached. Beyond it, inbound requests get `503`."""
MAX_DOCUMENT_BYTES = 2**20
"""Limit: An issuer's discovery document or key set. Beyond it, inbound requests get `503`."""
# A token with an unknown key id causes a fetch, and any caller can send one.
MIN_FETCH_INTERVAL_SECONDS = 2.0
_FETCH_TIMEOUT = aiohttp.ClientTimeout(total=5)
_CLOCK_SKEW_SECONDS = 30
# Symmetric algorithms are excluded, because the keys are public. Issuers add header fields of their own.
_REGISTRY = JWSRegistry(
    algorithms=["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA", "Ed25519"],
    strict_check_header=False,
)


class InvalidTokenError(Exception):
    pass


class IssuerUnavailableError(Exception):
    pass


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str


class TokenVerifier:
    """No rule evaluates the key fetch, so it is checked here against the ceilings in `get_policy()`."""

    def __init__(self, listener: InboundHttp, get_policy: Callable[[], Policy], dialer: Dialer) -> None:
        self._listener, self._get_policy, self._dialer = listener, get_policy, dialer
        self._keys: KeySet | None = None
        self._fetched_at = self._attempted_at = -math.inf
        self._fetch_lock = asyncio.Lock()
        self._claims_registry = jwt.JWTClaimsRegistry(
            leeway=_CLOCK_SKEW_SECONDS,
            iss={"essential": True, "value": listener.issuer},
            aud={"essential": True, "value": listener.audience},
            exp={"essential": True},
        )

    async def verify_token(self, token: str) -> dict[str, Any]:
        """Return the claims. Raise `InvalidTokenError` or `IssuerUnavailableError`."""
        try:
            try:
                decoded = jwt.decode(token, await self._get_keys(KEY_REFRESH_SECONDS), registry=_REGISTRY)
            except InvalidKeyIdError:
                decoded = jwt.decode(token, await self._get_keys(0), registry=_REGISTRY)
            self._claims_registry.validate(decoded.claims)
        except JoseError as error:
            raise InvalidTokenError(f"{error.error} {getattr(error, 'claim', '')}".strip()) from None
        except ValueError, TypeError, AttributeError, RecursionError:
            raise InvalidTokenError("it is not a JWT") from None
        return decoded.claims

    async def _get_keys(self, max_age_seconds: float) -> KeySet:
        if monotonic() - self._fetched_at >= max_age_seconds:
            async with self._fetch_lock:
                if monotonic() - self._attempted_at >= MIN_FETCH_INTERVAL_SECONDS:
                    try:
                        self._keys, self._fetched_at = await self._fetch_keys(), monotonic()
                    except (
                        aiohttp.ClientError,
                        ActionRefusedError,
                        OSError,
                        JoseError,
                        ValueError,
                        KeyError,
                        TypeError,
                    ) as error:
                        log.warning("cannot fetch the keys of %s: %s", self._listener.issuer, describe_error(error))
                    self._attempted_at = monotonic()
        if self._keys is None or monotonic() - self._fetched_at > MAX_KEY_AGE_SECONDS:
            raise IssuerUnavailableError
        return self._keys

    async def _fetch_keys(self) -> KeySet:
        issuer, ca = self._listener.issuer, self._listener.issuer_ca
        context = create_client_context(ca_pem=ca, additional_pem=self._dialer.get_additional_cas())
        document = await self._fetch_document(f"{issuer.rstrip('/')}/.well-known/openid-configuration", context)
        discovery = msgspec.json.decode(document, type=_Discovery)
        if discovery.issuer != issuer or not discovery.jwks_uri.startswith(("https://", issuer[:7])):
            raise ValueError("the discovery document names another issuer, or a jwks_uri without TLS")
        return KeySet.import_key_set(msgspec.json.decode(await self._fetch_document(discovery.jwks_uri, context)))

    async def _fetch_document(self, url: str, context: ssl.SSLContext) -> bytes:
        host = normalize_host(urlsplit(url).hostname or "")
        check_allowed_host(self._get_policy(), host)
        check_denied_host(self._get_policy(), Destination("https", host, 443))
        connector = aiohttp.TCPConnector(
            socket_factory=None if self._dialer.get_proxy_url(url) else self._create_socket
        )
        async with (
            aiohttp.ClientSession(connector=connector) as http,
            http.get(
                url,
                ssl=context,
                proxy=self._dialer.get_proxy_url(url),
                timeout=_FETCH_TIMEOUT,
                allow_redirects=False,
                raise_for_status=True,
            ) as response,
        ):
            document = b""
            async for chunk in response.content.iter_any():
                if len(document := document + chunk) > MAX_DOCUMENT_BYTES:
                    raise ValueError(f"the document is over {MAX_DOCUMENT_BYTES} bytes")
            return document

    def _create_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = address_info
        try:
            check_denied_host(self._get_policy(), Destination("https", str(address[0]), 443))
        except ActionRefusedError as refusal:
            raise PermissionError(errno.EACCES, refusal.detail) from None
        return socket.socket(family, kind, protocol)
