"""A GitHub App's installation token, narrowed to the rule's repositories. The secret is the app's private key.

Reference: Credentials / GitHub Apps

Each rule gets a token for only the repositories in its `git.repos`, or in its paths of the form `/repos/OWNER/NAME`. A
rule that reaches anything else, such as `/graphql` or `acme/*`, gets the credential's `repositories`, and is invalid if
there are none. A `git` rule that only fetches gets `contents: read`. One that pushes gets `permissions`, or else
`contents: write`. Other rules default to the installation's permissions.
"""

import time
from datetime import datetime
from typing import NamedTuple
from zlib import crc32

import msgspec

from outgate.model.credential_kinds.github_app import GithubApp
from outgate.policy.rules import Rule
from outgate.protocols.http.rule import CompiledHttpRule
from outgate_sidecar.credentials.assertions import sign_assertion
from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory
from outgate_sidecar.credentials.kinds.basic import build_basic_authorization
from outgate_sidecar.credentials.token_exchange import compute_grant_ttl, exchange_token


class InstallationTokenScope(NamedTuple):
    repositories: tuple[str, ...]
    permissions: tuple[tuple[str, str], ...]
    is_git: bool


class _TokenResponse(msgspec.Struct):
    token: str
    expires_at: datetime


def get_scope(rule: Rule, app: GithubApp) -> InstallationTokenScope:
    assert isinstance(rule, CompiledHttpRule)
    git = rule.spec.git
    permissions: dict[str, str] = dict(app.permissions)
    if git and not (git.push or git.tags):
        permissions = {"contents": "read"}
    elif git and not permissions:
        permissions = {"contents": "write"}
    return InstallationTokenScope(
        app.get_token_repositories(rule.spec), tuple(sorted(permissions.items())), git is not None
    )


async def create_grant(grant_request: GrantRequest, app: GithubApp) -> HeaderGrant:
    scope = get_scope(grant_request.rule, app)
    body_fields = {"repositories": scope.repositories, "permissions": dict(scope.permissions)}
    response = await exchange_token(
        grant_request,
        {
            "authorization": f"Bearer {_create_app_jwt(grant_request, app.app_id)}",
            "accept": "application/vnd.github+json",
            "content-type": "application/json",
            "user-agent": "outgate",
        },
        msgspec.json.encode({name: value for name, value in body_fields.items() if value}),
        _TokenResponse,
    )
    scope_hash = f"{crc32(repr(scope).encode()):08x}"
    token = grant_request.register_secret(response.token.encode(), f"token-{scope_hash}")
    # GitHub's git endpoints accept only Basic authentication.
    value = (
        build_basic_authorization(grant_request, b"x-access-token", token, f"basic-{scope_hash}")
        if scope.is_git
        else b"Bearer " + token
    )
    grant = HeaderGrant(grant_request.credential, "authorization", value)
    grant.ttl_seconds = compute_grant_ttl(response.expires_at.timestamp() - time.time())
    if grant.ttl_seconds <= 0:
        raise CredentialError("GitHub returned an expired token: check this node's clock.")
    return grant


def _create_app_jwt(grant_request: GrantRequest, app_id: int) -> str:
    """Create the app's JWT. GitHub requires `exp` within ten minutes; `iat` and `exp` allow for clock skew."""
    now = int(time.time())
    claims = {"iss": str(app_id), "iat": now - 60, "exp": now + 300}
    return sign_assertion(grant_request, claims, grant_request.get_secret())


KIND = GrantFactory(create_grant, get_scope)
