"""A PostgreSQL login."""

from typing import Annotated

from outgate.model.base import doc
from outgate.model.credential_kinds.base import CredentialKind, FieldErrors


class PostgresLogin(CredentialKind, frozen=True):
    protocol = "postgres"
    default_key = "password"

    username: Annotated[str | None, doc("The role to log in as, if the secret does not name it.")] = None
    username_key: Annotated[str | None, doc("The field of the secret that holds the role. Default: username.")] = None

    def validate_settings(self) -> FieldErrors:
        if self.username is not None and self.username_key is not None:
            yield ("username",), "username and usernameKey are both set; remove one"
