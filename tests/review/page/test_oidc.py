import time

import pytest
from aiohttp import web
from joserfc import jwk, jwt
from msgspec.structs import replace

from outgate_review.config import OidcConfig
from outgate_review.errors import RequestError
from outgate_review.http_client import open_http_client
from outgate_review.page.oidc import LoginState, OidcClient, create_user, import_keys, verify_id_token
from outgate_review.schemas import User
from tests.support.upstream import UpstreamServer

SETTINGS = OidcConfig("https://id.example.test", "outgate", "unused")
KEY = jwk.ECKey.generate_key(parameters={"kid": "1"})
UNUSABLE_KEYS = [
    {"kty": "AKP", "alg": "ML-DSA-44", "pub": "AA"},
    {"kty": "EC", "crv": "BP-256", "x": "AA", "y": "AA"},
    {},
]
KEYS = [*UNUSABLE_KEYS, KEY.as_dict(private=False)]
USERINFO = {"sub": "1", "email": "a@x.test", "groups": ["sre"]}


def make_token(key=KEY, algorithm="ES256", **changes):
    claims = {
        "iss": SETTINGS.issuer,
        "aud": "outgate",
        "nonce": "n",
        "exp": int(time.time()) + 3600,
        "email": "a@x.test",
    }
    claims = {name: value for name, value in (claims | changes).items() if value is not None}
    return jwt.encode({"alg": algorithm, "kid": "1"}, claims, key)


def verify_user(settings, token):
    return create_user(settings, verify_id_token(settings, token, import_keys(KEYS), "n"))


def test_claims_are_prefixed_and_system_groups_are_dropped():
    prefixed = replace(SETTINGS, username_prefix="id:", groups_prefix="id:")
    assert verify_user(prefixed, make_token(groups="sre")) == User(name="id:a@x.test", groups=("id:sre",))
    assert verify_user(SETTINGS, make_token(groups=["system:masters", "sre"])).groups == ("sre",)


@pytest.mark.parametrize(
    "changes",
    [
        {"key": jwk.ECKey.generate_key()},
        {"key": jwk.OctKey.import_key(KEY.as_der(private=False).hex()), "algorithm": "HS256"},
        {"iss": "https://other.example.test"},
        {"aud": "other"},
        {"aud": ["outgate", "other"], "azp": "other"},
        {"nonce": "other"},
        {"nonce": None},
        {"exp": 1},
        {"exp": None},
        {"email": None},
        {"email": "system:admin"},
        {"email_verified": False},
        {"groups": [1]},
    ],
)
def test_a_token_that_is_not_for_this_login_is_refused(changes):
    with pytest.raises(RequestError):
        verify_user(SETTINGS, make_token(**changes))


@pytest.fixture
async def log_in(tmp_path):
    """Completes a login with a provider whose ID token has `claims`. `userinfo` is JSON, a JWT or a status."""

    async def complete_login(userinfo, **claims):
        async def serve_userinfo(request):
            assert request.headers["Authorization"] == "Bearer access"
            if isinstance(userinfo, dict):
                return web.json_response(userinfo)
            return web.Response(text=userinfo) if isinstance(userinfo, str) else web.Response(status=userinfo)

        def serve_json(document):
            async def respond(_):
                return web.json_response(document)

            return respond

        issuer = f"http://127.0.0.1:{provider.port}"
        paths = ("authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint")
        provider.routes |= {
            "/.well-known/openid-configuration": serve_json({"issuer": issuer} | {p: f"{issuer}/{p}" for p in paths}),
            "/token_endpoint": serve_json(
                {"access_token": "access", "id_token": make_token(iss=issuer, sub="1", **claims)}
            ),
            "/jwks_uri": serve_json({"keys": KEYS}),
            "/userinfo_endpoint": serve_userinfo,
        }
        (tmp_path / "secret").write_text("secret")
        client = OidcClient(OidcConfig(issuer, "outgate", str(tmp_path / "secret")), "", http)
        return await client.authenticate_user(LoginState("/", nonce="n"), "code")

    async with UpstreamServer() as provider, open_http_client(10) as http:
        yield complete_login


async def test_missing_claims_are_taken_from_userinfo(log_in):
    expected = User(name="a@x.test", groups=("sre",))
    assert await log_in(USERINFO, email=None) == expected
    assert await log_in(make_token(**USERINFO), email=None) == expected
    assert await log_in(USERINFO | {"email": "other@x.test"}) == expected


async def test_login_without_groups_is_logged(log_in, caplog):
    assert await log_in(500) == User(name="a@x.test")
    assert "UserInfo request failed" in caplog.text
    assert "logs in with no groups" in caplog.text


@pytest.mark.parametrize(
    ("userinfo", "claims", "cause"),
    [
        (USERINFO | {"sub": "2"}, {"email": None}, '"sub" is not'),
        (USERINFO | {"email_verified": False}, {"email": None, "email_verified": True}, "not verified"),
        (USERINFO | {"padding": "x" * 2**21}, {"email": None}, "over 1048576 bytes"),
        (403, {"email": None}, "UserInfo request failed.*403"),
        ({"sub": "1"}, {"email": None}, "neither the ID token nor UserInfo"),
        ({"sub": "1"}, {"_claim_names": {"groups": "src1"}}, "group overage"),
        ({"sub": "1"}, {"hasgroups": True}, "group overage"),
    ],
)
async def test_failed_login_names_the_cause(log_in, userinfo, claims, cause):
    with pytest.raises(RequestError, match=cause):
        await log_in(userinfo, **claims)


@pytest.mark.parametrize(
    ("advertised", "configured", "expected"),
    [
        (["openid", "email", "profile"], None, "openid email"),
        (["openid", "groups", "email"], None, "openid email groups"),
        (None, None, "openid email"),
        (["openid", "email"], ("groups",), "openid groups"),
    ],
)
async def test_default_scopes_are_those_that_the_provider_advertises(tmp_path, advertised, configured, expected):
    (tmp_path / "secret").write_text("secret")
    async with UpstreamServer() as provider, open_http_client(10) as http:
        issuer = f"http://127.0.0.1:{provider.port}"
        document = dict.fromkeys(("issuer", "authorization_endpoint", "token_endpoint", "jwks_uri"), issuer)

        async def serve_discovery(_):
            return web.json_response(document | ({"scopes_supported": advertised} if advertised else {}))

        provider.routes["/.well-known/openid-configuration"] = serve_discovery
        client = OidcClient(OidcConfig(issuer, "outgate", str(tmp_path / "secret"), scopes=configured), "", http)
        assert (await client.build_login_url(LoginState("/"))).query["scope"] == expected
