"""The kinds that exchange their secret for a token, against endpoints that follow the documented protocols."""

import asyncio
import datetime
from base64 import b64decode
from urllib.parse import unquote_plus

import jwt
import pytest
import yaml
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from outgate_sidecar.credentials.backend_factories import create_file_backend
from tests.support.credentials import build_credential_spec, create_root_backend, get_secret_path
from tests.support.prerequisites import wait_until

CLIENT_SECRET = "p+ss: wörd/&="


class TokenEndpoint:
    """RFC 6749, sections 2.3.1 and 4.4."""

    def __init__(self, **answer):
        self.secret = CLIENT_SECRET
        self.response_fields = {"token_type": "Bearer", "expires_in": 3600, **answer}
        self.forms = []

    async def __call__(self, request):
        form = dict(await request.post())
        client = [form.pop("client_id", None), form.pop("client_secret", None)]
        if "authorization" in request.headers:
            assert client == [None, None]
            client = [*map(unquote_plus, b64decode(request.headers["authorization"][6:]).decode().split(":"))]
        if client != ["the:agent", self.secret]:
            return web.json_response({"error": "invalid_client", "error_description": f"not {client}"}, status=401)
        self.forms.append(form)
        return web.json_response({"access_token": f"issued-{len(self.forms)}", **self.response_fields})


async def build_oauth2_spec(credential_env, endpoint, **settings):
    url = await credential_env.start_server(endpoint)
    return build_credential_spec(
        {"oauth2": {"tokenUrl": f"{url}/token", "clientId": "the:agent", **settings}}, key=None
    )


def create_backend(value):
    return create_file_backend(yaml.safe_dump({"api": value}).encode())


@pytest.mark.parametrize("client_auth", ["basic", "body"])
async def test_one_oauth2_token_serves_every_rule_and_request(credential_env, client_auth):
    endpoint = TokenEndpoint(expires_in="3599")
    spec = await build_oauth2_spec(
        credential_env, endpoint, scopes=["a", "b"], parameters={"audience": "c"}, clientAuth=client_auth
    )
    spec["http"].append({"name": "other", "hosts": ["other.test"], "credential": "api"})
    client = credential_env.start_client(create_backend(CLIENT_SECRET), spec)
    authorizations = await asyncio.gather(*(client.get_authorization(rule) for rule in ["api", "other"] * 25))
    assert set(authorizations) == {"Bearer issued-1"}
    assert endpoint.forms == [{"grant_type": "client_credentials", "scope": "a b", "audience": "c"}]
    assert client.is_masked("issued-1")
    assert client.is_masked(CLIENT_SECRET)


async def test_an_oauth2_token_is_replaced_when_it_is_about_to_expire(credential_env):
    client = credential_env.start_client(
        create_backend(CLIENT_SECRET), await build_oauth2_spec(credential_env, TokenEndpoint(expires_in=0.4))
    )
    assert (await client.get_grant()).ttl_seconds < 0.4
    await wait_until(lambda: client.has_authorization("Bearer issued-2"))


async def test_rotated_client_secret_causes_new_token_exchange(credential_env, vault):
    endpoint = TokenEndpoint()
    spec = await build_oauth2_spec(credential_env, endpoint, clientId=None, clientIdKey="id")
    vault.put_secret(get_secret_path(spec), id="the:agent", client_secret=CLIENT_SECRET)
    client = credential_env.start_client(create_root_backend(vault), spec)
    assert await client.get_authorization() == "Bearer issued-1"
    endpoint.secret = "the-new-one"
    vault.put_secret(get_secret_path(spec), id="the:agent", client_secret="the-new-one")
    await wait_until(lambda: client.has_authorization("Bearer issued-2"))


@pytest.mark.parametrize(
    ("secret", "answer", "expected_message"),
    [
        ("wrong-secret", {}, "answered 401 (invalid_client)"),
        (CLIENT_SECRET, {"access_token": None}, "no usable token"),
        (CLIENT_SECRET, {"access_token": "token\r\nx: y"}, "control character"),
        (CLIENT_SECRET, {"token_type": "DPoP"}, "not of type Bearer"),
    ],
)
async def test_invalid_token_response_is_refused_without_being_quoted(credential_env, secret, answer, expected_message):
    detail = await credential_env.start_client(
        create_backend(secret), await build_oauth2_spec(credential_env, TokenEndpoint(**answer))
    ).get_refusal_detail()
    assert expected_message in detail
    assert secret not in detail


class FakeGithub:
    def __init__(self):
        self.key = rsa.generate_private_key(65537, 2048)
        self.pem = self.key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        ).decode()
        self.requests_by_token = {}

    async def __call__(self, request):
        assert (request.method, request.path) == ("POST", "/api/v3/app/installations/34/access_tokens")
        assertion = request.headers["authorization"].removeprefix("Bearer ")
        claims = jwt.decode(
            assertion,
            jwt.Key.load(self.key.public_key(), "RS256"),
            ["RS256"],
            issuer="12",
            options={"require": ["iat"]},
        )
        now = datetime.datetime.now(datetime.UTC)
        assert claims["exp"] <= now.timestamp() + 600
        token = f"ghs_number{len(self.requests_by_token):02}"
        self.requests_by_token[token] = await request.json()
        expiry = f"{now + datetime.timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}"
        return web.json_response({"token": token, "expires_at": expiry}, status=201)


async def build_github_spec(credential_env, github, rules, **settings):
    app = {
        "appId": 12,
        "installationId": 34,
        "apiUrl": f"{await credential_env.start_server(github)}/api/v3",
        **settings,
    }
    http_rules = [
        {"name": name, "hosts": [f"{name}.test"], "credential": "api", **rule} for name, rule in rules.items()
    ]
    return build_credential_spec({"githubApp": app}, key=None) | {"http": http_rules}


async def test_each_rule_gets_a_token_for_its_own_repositories(credential_env):
    github = FakeGithub()
    rules = {
        "issues": {"paths": ["/api/v3/repos/acme/widget/issues/**"]},
        "pulls": {"paths": ["/api/v3/repos/acme/Widget/pulls/**"]},
        "search": {"paths": ["/api/v3/search/**"]},
        "clone": {"git": {"repos": ["acme/gadget"], "fetch": True}},
    }
    permissions = {"issues": "write", "contents": "write"}
    spec = await build_github_spec(
        credential_env, github, rules, repositories=["widget", "gadget"], permissions=permissions
    )
    client = credential_env.start_client(create_backend(github.pem), spec)
    authorizations = {name: await client.get_authorization(name) for name in rules}

    assert authorizations["issues"] == authorizations["pulls"] == "Bearer ghs_number00"
    assert authorizations["search"] == "Bearer ghs_number01"
    assert b64decode(authorizations["clone"].removeprefix("Basic ")) == b"x-access-token:ghs_number02"
    assert list(github.requests_by_token.values()) == [
        {"repositories": ["widget"], "permissions": permissions},
        {"repositories": ["gadget", "widget"], "permissions": permissions},
        {"repositories": ["gadget"], "permissions": {"contents": "read"}},
    ]


async def test_the_tokens_of_many_rules_all_stay_masked(credential_env):
    github = FakeGithub()
    rules = {f"r{index}": {"paths": [f"/api/v3/repos/acme/r{index}/**"]} for index in range(10)}
    client = credential_env.start_client(
        create_backend(github.pem), await build_github_spec(credential_env, github, rules)
    )
    for name in rules:
        await client.get_grant(name)
    assert [client.is_masked(token) for token in github.requests_by_token] == [True] * 10


async def test_a_secret_that_is_not_an_rsa_key_is_refused(credential_env):
    spec = await build_github_spec(credential_env, FakeGithub(), {"api": {}}, repositories=["*"])
    assert (
        "RSA private key"
        in await credential_env.start_client(create_backend("ghp_a-personal-token"), spec).get_refusal_detail()
    )
