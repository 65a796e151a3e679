"""The fetch of an issuer's keys is under the policy's ceilings, wherever its discovery document points."""

from types import SimpleNamespace

import pytest
from aiohttp import web

from outgate.model.inbound import InboundHttp
from outgate_sidecar.capture.oidc import IssuerUnavailableError, TokenVerifier
from outgate_sidecar.net.dialer import Dialer
from tests.core.loader.test_ceilings import compile_with_ceilings
from tests.support.oidc_issuer import AUDIENCE, OidcIssuer


@pytest.mark.parametrize(
    ("ceiling", "issuer_host", "keys_host"),
    [
        ({"deniedHosts": ["localhost"]}, "127.0.0.1", "localhost"),
        ({"allowedHosts": ["127.0.0.1"]}, "127.0.0.1", "localhost"),
        ({"deniedHosts": ["127.0.0.0/8", "::1"]}, "localhost", "localhost"),
    ],
)
async def test_keys_are_not_fetched_from_a_forbidden_host(ceiling, issuer_host, keys_host):
    async with OidcIssuer() as issuer:
        url = f"http://{issuer_host}:{issuer.port}"

        async def serve_discovery(_):
            return web.json_response({"issuer": url, "jwks_uri": f"http://{keys_host}:{issuer.port}/keys"})

        async def verify_token(ceiling):
            spec = {"inbound": {"http": [{"port": 80, "issuer": url, "audience": AUDIENCE}]}}
            policy = compile_with_ceilings(spec, ceiling)
            assert not policy.spec.locked
            dialer = Dialer(SimpleNamespace(policy=policy), [])
            verifier = TokenVerifier(InboundHttp(80, url, AUDIENCE), lambda: policy, dialer)
            return await verifier.verify_token(issuer.sign_token("ann", iss=url))

        issuer.routes["/.well-known/openid-configuration"] = serve_discovery
        with pytest.raises(IssuerUnavailableError):
            await verify_token(ceiling)
        assert (await verify_token({"deniedHosts": ["other.test"]}))["sub"] == "ann"
