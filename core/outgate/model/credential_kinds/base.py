"""The interface of a credential kind, and the checks of names that several kinds share."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal, NamedTuple

from outgate.model.base import Model
from outgate.model.http import HttpRule

type FieldErrors = Iterator[tuple[tuple[str | int, ...], str]]
"""Each error is the path of a field, relative to the kind's settings, and a message."""

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,255}")
# These determine the destination or the framing of a request.
_FRAMING_HEADERS = frozenset(
    "host content-length content-encoding transfer-encoding connection keep-alive upgrade te trailer expect "  # noqa: SIM905
    "proxy-authorization proxy-connection accept-encoding".split()
)


class TokenEndpoint(NamedTuple):
    field: str
    """The setting that `url` comes from, as a policy spells it."""
    url: str


class CredentialKind(Model, frozen=True):
    protocol: ClassVar[Literal["http", "ssh", "postgres"]] = "http"
    """The protocol whose rules may use the credential."""
    default_key: ClassVar[str] = ""
    """The field of the secret that Vault's engine, or the kind's standard, puts the value in."""
    requires_tls: ClassVar[bool] = False
    placeholders: ClassVar[Mapping[str, str]] = {}
    """Environment variables without which the agent's SDK would not start."""

    @property
    def exchanges_caller_token(self) -> bool:
        """Whether the credential is obtained with the token of the inbound request that the action belongs to."""
        return False

    def get_token_endpoint(self) -> TokenEndpoint | None:
        """Return the URL at which the sidecar exchanges the secret for a token.

        That request is made under no rule, so validation and the ceilings' `deniedHosts` check this URL. The
        sidecar's token exchange takes its URL from here too, so a kind cannot call an endpoint that it did not declare.
        """
        return None

    def get_location(self) -> str:
        """Return the part of a request that carries the credential. Those of one rule's credentials must differ."""
        return "the header authorization"

    def get_rotating_key(self) -> str | None:
        """Return the field of the secret that the sidecar writes back to Vault, if there is one."""
        return None

    def validate_settings(self) -> FieldErrors:
        yield from ()

    def validate_http_rule(self, rule: HttpRule) -> None:
        """Raise `ValueError` if `rule` cannot use the credential."""


def validate_header_name(name: str, *path: str | int) -> FieldErrors:
    if not _HEADER_NAME.fullmatch(name):
        yield path, f"{name[:100]!r} is not a header's name; write one such as x-api-key"
    elif name.lower() in _FRAMING_HEADERS:
        yield path, f'"{name}" is set by the sidecar itself; name the header that carries the key'


def validate_parameter_name(name: str, *path: str | int) -> FieldErrors:
    if not re.fullmatch(r"[$_]?[A-Za-z0-9][A-Za-z0-9._-]{0,254}", name):
        yield path, f"{name[:100]!r} is not a parameter's name; write one such as api_key"
