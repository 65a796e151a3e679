"""The secret in the path, after a prefix that the policy names."""

from urllib.parse import quote

from outgate.model.credential_kinds.embedded import PathSegment
from outgate.policy.paths import get_path_variants
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate_sidecar.credentials.auth_stripping import AuthStrippingGrant
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory


class PathGrant(AuthStrippingGrant):
    def __init__(self, grant_request: GrantRequest, prefix: str) -> None:
        super().__init__(grant_request.credential)
        self._prefix = prefix
        self._value = Secret(
            grant_request.register_secret(quote(grant_request.get_secret(), safe=":@").encode(), "path")
        )

    def add_credential(self, request: HttpAction, body_sha256: bytes | None) -> None:
        path, query_separator, query = request.target.partition("?")
        _, slash, remainder = path.removeprefix(self._prefix).partition("/")
        # A dot segment could remove the secret's segment, and put the agent's own token in its position.
        sentinel = f"{self._prefix}\N{OBJECT REPLACEMENT CHARACTER}"
        variants = get_path_variants(sentinel + slash + remainder)
        if not path.startswith(self._prefix) or not all(variant.startswith(sentinel) for variant in variants):
            raise ActionRefusedError(
                Reason.MALFORMED, f"The rule's credential belongs in a path that starts with {self._prefix}."
            )
        request.target = f"{self._prefix}{self._value.reveal().decode()}{slash}{remainder}{query_separator}{query}"


async def create_grant(grant_request: GrantRequest, path: PathSegment) -> PathGrant:
    return PathGrant(grant_request, path.prefix)


KIND = GrantFactory(create_grant)
