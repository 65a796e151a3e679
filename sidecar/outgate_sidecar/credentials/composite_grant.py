"""The grant of an HTTP rule that lists several credentials."""

from collections.abc import Sequence

from outgate.protocols.http.action import HttpAction
from outgate_sidecar.credentials.grant import HttpGrant


class CompositeGrant(HttpGrant):
    def __init__(self, grants: Sequence[HttpGrant]) -> None:
        self._grants = sorted(grants, key=lambda grant: grant.signs_request)
        self.certificate = next((grant.certificate for grant in grants if grant.certificate), None)
        self.edits_body = any(grant.edits_body for grant in grants)
        self.edits_messages = any(grant.edits_messages for grant in grants)

    def report_rejection(self) -> None:
        for grant in self._grants:
            grant.report_rejection()

    def needs_digest(self, request: HttpAction) -> bool:
        return any(grant.needs_digest(request) for grant in self._grants)

    def strip_authentication(self, request: HttpAction) -> None:
        for grant in self._grants:
            grant.strip_authentication(request)

    def add_credential(self, request: HttpAction, body_sha256: bytes | None) -> None:
        for grant in self._grants:
            grant.add_credential(request, body_sha256)

    def edit_body(self, request: HttpAction, body: bytes) -> bytes:
        for grant in self._grants:
            body = grant.edit_body(request, body)
        return body

    def edit_message(self, message: bytes) -> bytes:
        for grant in self._grants:
            message = grant.edit_message(message)
        return message
