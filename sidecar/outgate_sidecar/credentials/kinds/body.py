"""The secret in a field of a JSON or form body."""

from outgate.model.credential_kinds.embedded import BodyField
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.body_editing import get_body_format
from outgate.protocols.http.body_fields import set_form_field, set_json_field
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate_sidecar.credentials.auth_stripping import AuthStrippingGrant
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory


class BodyGrant(AuthStrippingGrant):
    edits_body = True

    def __init__(self, grant_request: GrantRequest, settings: BodyField) -> None:
        # Servers merge the query with the body.
        super().__init__(grant_request.credential, query=settings.keys[:1])
        self._keys = settings.keys
        self._value = Secret(grant_request.get_secret())

    def edit_body(self, request: HttpAction, body: bytes) -> bytes:
        if not body and request.method not in ("POST", "PUT", "PATCH"):
            return body
        if not body and get_body_format(request) is None:
            request.headers[b"content-type"] = b"application/x-www-form-urlencoded"
        match get_body_format(request):
            case "json":
                return set_json_field(body or b"{}", self._keys, self._value.reveal().decode(), create=True)
            case "form":
                return set_form_field(body, self._keys, self._value.reveal().decode())
        raise ActionRefusedError(
            Reason.UNINSPECTABLE,
            "The rule's credential belongs in the body. Send uncompressed JSON or a form.",
        )


async def create_grant(grant_request: GrantRequest, settings: BodyField) -> BodyGrant:
    return BodyGrant(grant_request, settings)


KIND = GrantFactory(create_grant)
