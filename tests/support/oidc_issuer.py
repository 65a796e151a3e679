"""An OIDC issuer that publishes its keys and signs any claims."""

import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.upstream import UpstreamServer

AUDIENCE = "support-agent"


class OidcIssuer(UpstreamServer):
    def __init__(self):
        super().__init__()
        self.routes = {"/.well-known/openid-configuration": self._serve_discovery, "/keys": self._serve_keys}
        self._key_count = 0
        self.rotate_key()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def rotate_key(self):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._key_count += 1

    def sign_token(self, subject, key=None, algorithm="ES256", **claims):
        """A claim whose value is None is omitted."""
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": subject, "exp": int(time.time()) + 600, **claims}
        payload = {name: value for name, value in claims.items() if value is not None}
        key = None if algorithm == "none" else jwt.Key.load(key or self._key, algorithm)
        return jwt.encode(payload, key, algorithm, headers={"kid": str(self._key_count)})

    async def _serve_discovery(self, _):
        return web.json_response({"issuer": self.url, "jwks_uri": f"{self.url}/keys"})

    async def _serve_keys(self, _):
        key = jwt.algorithms.ECAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        return web.json_response({"keys": [key | {"kid": str(self._key_count), "use": "sig"}]})
