"""The secret in a field of each WebSocket message that has that field."""

from outgate.model.credential_kinds.embedded import MessageField
from outgate.protocols.http.body_fields import set_json_field
from outgate.secret import Secret
from outgate_sidecar.credentials.auth_stripping import AuthStrippingGrant
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory


class MessageGrant(AuthStrippingGrant):
    edits_messages = True

    def __init__(self, grant_request: GrantRequest, settings: MessageField) -> None:
        super().__init__(grant_request.credential)
        self._keys = settings.keys
        self._value = Secret(grant_request.get_secret())

    def edit_message(self, message: bytes) -> bytes:
        return set_json_field(message, self._keys, self._value.reveal().decode())


async def create_grant(grant_request: GrantRequest, settings: MessageField) -> MessageGrant:
    return MessageGrant(grant_request, settings)


KIND = GrantFactory(create_grant)
