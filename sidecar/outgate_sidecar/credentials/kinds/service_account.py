"""The pod's service account token, as a bearer token. The kubelet replaces its file well before it expires."""

from pathlib import Path

from outgate.model.credential_kinds.service_account import ServiceAccount
from outgate.pod import API_TOKEN_FILE
from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory

REREAD_SECONDS = 60


async def create_grant(grant_request: GrantRequest, _: ServiceAccount) -> HeaderGrant:
    token = grant_request.get_secret() if grant_request.fields else grant_request.register_secret(_read_token())
    grant = HeaderGrant(grant_request.credential, "authorization", b"Bearer " + token)
    grant.ttl_seconds = REREAD_SECONDS
    return grant


def _read_token() -> bytes:
    try:
        return Path(API_TOKEN_FILE).read_bytes().strip()
    except OSError:
        raise CredentialError(
            "The sidecar has no service account token. Restart a pod that is older than the credential, "
            "or give `outgate run` the token with --secrets."
        ) from None


KIND = GrantFactory(create_grant)
