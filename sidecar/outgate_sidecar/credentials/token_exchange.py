"""The exchange of a secret for a short-lived token at a service's token endpoint."""

import re

import msgspec

from outgate.reasons import ActionRefusedError
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant_request import GrantRequest

MAX_TOKEN_SECONDS = 3600
"""Limit: Reuse of an OAuth 2 or GitHub App token. Beyond it, a new token is requested."""
# The error codes of RFC 6749, 5.2. The rest of an error response is not shown, because it may echo the secret.
_OAUTH_ERROR_CODE = re.compile(rb"invalid_(?:request|client|grant|scope)|unauthorized_client|unsupported_grant_type")


async def exchange_token[Response](
    grant_request: GrantRequest, headers: dict[str, str], body: bytes, response_type: type[Response]
) -> Response:
    """POST to the token endpoint that the credential's kind declares, which the ceilings have checked."""
    token_endpoint = grant_request.credential.settings.get_token_endpoint()
    assert token_endpoint, f"the kind {grant_request.credential.kind} must override get_token_endpoint"
    url = token_endpoint.url
    subject = f"The token endpoint {url.partition('?')[0]}"
    try:
        status, content = await grant_request.fetch_json(grant_request.rule, url, "POST", headers, body)
    except ActionRefusedError as refusal:
        raise CredentialError(f"{subject} cannot be used. {refusal.detail}") from None
    if status not in (200, 201):
        error_code = _OAUTH_ERROR_CODE.search(content)
        raise CredentialError(f"{subject} answered {status}{f' ({error_code[0].decode()})' if error_code else ''}.")
    try:
        return msgspec.json.decode(content, type=response_type, strict=False)
    except ValueError, RecursionError:
        raise CredentialError(f"{subject} answered with no usable token.") from None


def compute_grant_ttl(token_ttl_seconds: float) -> float:
    """Return how long to reuse a token, with a margin so that it does not expire during a request."""
    return min(token_ttl_seconds - min(token_ttl_seconds / 4, 300), MAX_TOKEN_SECONDS)
