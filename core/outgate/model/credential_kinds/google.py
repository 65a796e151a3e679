"""A Google service account's access token, obtained with a signed assertion (RFC 7523)."""

from typing import Annotated

from msgspec import Meta

from outgate.model.base import doc
from outgate.model.credential_kinds.base import CredentialKind, FieldErrors, TokenEndpoint
from outgate.model.credential_kinds.oauth2 import validate_scopes


class Google(CredentialKind, frozen=True):
    scopes: Annotated[tuple[str, ...], Meta(min_length=1), doc("The OAuth scopes, each a full URL.")]
    subject: Annotated[str | None, doc("The user to act as, with domain-wide delegation.")] = None
    token_url: Annotated[str, doc("The token endpoint. The key file's token_uri is ignored.")] = (
        "https://oauth2.googleapis.com/token"
    )

    default_key = "private_key"

    def get_token_endpoint(self) -> TokenEndpoint:
        return TokenEndpoint("tokenUrl", self.token_url)

    def validate_settings(self) -> FieldErrors:
        return validate_scopes(self.scopes)
