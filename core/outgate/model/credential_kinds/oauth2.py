"""RFC 6749, 4.4 and 6: a bearer token obtained with client credentials or a refresh token."""

import re
from typing import Annotated, Literal

from outgate.model.base import doc
from outgate.model.credential_kinds.base import (
    CredentialKind,
    FieldErrors,
    TokenEndpoint,
)


def validate_scopes(scopes: tuple[str, ...]) -> FieldErrors:
    for index, scope in enumerate(scopes):
        if not re.fullmatch(r"[!#-\[\]-~]+", scope):  # RFC 6749, 3.3
            yield ("scopes", index), f"{scope[:100]!r} is not a scope; write one to an item"


class OAuth2(CredentialKind, frozen=True):
    token_url: Annotated[str, doc("The token endpoint.")]
    client_id: Annotated[str | None, doc("The client's id. The secret is the client's secret.")] = None
    client_id_key: Annotated[str | None, doc("The field of the secret that holds the client's id.")] = None
    scopes: Annotated[tuple[str, ...], doc("The scopes to ask for.")] = ()
    parameters: Annotated[dict[str, str], doc("Further form fields, such as audience or resource.")] = {}  # noqa: RUF012
    client_auth: Annotated[Literal["basic", "body"], doc("Where the endpoint expects the id and secret.")] = "basic"
    refresh_token_key: Annotated[
        str | None, doc("The field of the secret that holds a refresh token. A rotated one is written back.")
    ] = None
    exchange: Annotated[
        Literal["rfc8693", "entra"] | None,
        doc("Exchange the inbound caller's token: by RFC 8693, or by Entra's on-behalf-of grant."),
    ] = None

    default_key = "client_secret"

    @property
    def exchanges_caller_token(self) -> bool:
        return self.exchange is not None

    def get_token_endpoint(self) -> TokenEndpoint:
        return TokenEndpoint("tokenUrl", self.token_url)

    def get_rotating_key(self) -> str | None:
        return self.refresh_token_key

    def validate_settings(self) -> FieldErrors:
        if (self.client_id is None) == (self.client_id_key is None):
            yield (), "set exactly one of clientId and clientIdKey"
        yield from validate_scopes(self.scopes)
        reserved_names = {"grant_type", "client_id", "client_secret", "scope"}
        if self.refresh_token_key is not None:
            reserved_names.add("refresh_token")
        if self.exchange is not None:
            reserved_names |= {"subject_token", "assertion", "requested_token_use"}
            if self.refresh_token_key is not None:
                yield ("exchange",), "cannot be combined with refreshTokenKey; remove one"
            if not (self.scopes or self.parameters.keys() & {"audience", "resource"}):
                yield ("exchange",), "would not narrow the caller's token; add scopes, or an audience in parameters"
        for name in sorted(self.parameters.keys() & reserved_names):
            yield ("parameters", name), f'"{name}" is set by the sidecar itself; remove it'
