"""HTTP credentials that are sent as Vault stores them, with no token exchange or signature."""

import re
from typing import Annotated

from outgate.model.base import doc
from outgate.model.credential_kinds.base import (
    CredentialKind,
    FieldErrors,
    validate_header_name,
    validate_parameter_name,
)


class Bearer(CredentialKind, frozen=True):
    pass


class Basic(CredentialKind, frozen=True):
    username: Annotated[str | None, doc("The user name. The secret is the password.")] = None
    username_key: Annotated[str | None, doc("The field of the secret that holds the user name.")] = None
    secret_as_username: Annotated[bool, doc("The secret is the user name, and the password is empty.")] = False

    def validate_settings(self) -> FieldErrors:
        if (self.username is not None) + (self.username_key is not None) + self.secret_as_username != 1:
            yield (), "set exactly one of username, usernameKey and secretAsUsername"
        elif self.username and (":" in self.username or not self.username.isprintable()):
            yield ("username",), f"{self.username[:100]!r} has a colon or a control character; remove it"


class Header(CredentialKind, frozen=True):
    name: Annotated[str, doc("The header's name.")]
    prefix: Annotated[str, doc("Text to put before the secret.")] = ""

    def get_location(self) -> str:
        return f"the header {self.name.lower()}"

    def validate_settings(self) -> FieldErrors:
        yield from validate_header_name(self.name, "name")
        if not re.fullmatch(r"([!-~][ -~]{0,254})?", self.prefix):
            yield ("prefix",), f'{self.prefix[:100]!r} cannot start a header; write ASCII such as "Token "'


class Query(CredentialKind, frozen=True):
    name: Annotated[str, doc("The query parameter's name.")]

    def get_location(self) -> str:
        return f"the query parameter {self.name}"

    def validate_settings(self) -> FieldErrors:
        return validate_parameter_name(self.name, "name")


class ClientCertificate(CredentialKind, frozen=True):
    certificate_key: Annotated[str, doc("The field of the secret that holds the certificate.")] = "certificate"

    default_key = "private_key"
    requires_tls = True

    def get_location(self) -> str:
        return "the TLS handshake"
