"""HTTP grants that strip the agent's own authentication, so that it cannot act under another account.

Reference: Credentials / Keys that are removed from a request

On a rule with a credential, the sidecar removes:

- the usual headers, such as `Authorization`, `Cookie` and `X-Api-Key`, and the credential's own;
- query parameters that always mean a key, such as `access_token`, `api_key` and `private_token`, in any spelling;
- `key` for `googleapis.com`, `token` for `slack.com` and `sig` for `core.windows.net`;
- `token` in a JSON or form body, for `slack.com`, or if the rule reads the body and it repeats the bearer token;
- whatever the credential lists under `replaces`.
"""

import re
from collections.abc import Iterable

from outgate.model.credentials import Credential, ReplacedFields
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.body_fields import normalize_parameter_name, remove_parameters
from outgate.secret import Secret
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.grant import Grant, HttpGrant

# Query parameters that carry a credential on any host.
_AUTH_PARAMETERS = [
    "access_token",
    "oauth_token",
    "auth_token",
    "bearer_token",
    "private_token",
    "job_token",
    "api_key",
    "api_token",
    "x-api-key",
    "subscription-key",
    "client_secret",
    "authorization",
    "AWSAccessKeyId",
    "X-Amz-Credential",
    "X-Amz-Signature",
    "X-Amz-Security-Token",
    "X-Goog-Credential",
    "X-Goog-Signature",
    "GoogleAccessId",
]
# Query parameters that carry a credential on these domains only.
_AUTH_PARAMETERS_BY_DOMAIN = {
    ".googleapis.com": ("key", "$key"),
    ".slack.com": ("token",),
    ".core.windows.net": ("sig",),
}


def remove_query_parameters(target: str, names: frozenset[str]) -> str:
    path, _, query = target.partition("?")
    filtered_query = remove_parameters(query, names)
    if filtered_query == query:
        return target
    return f"{path}?{filtered_query}" if filtered_query else path


class AuthStrippingGrant(HttpGrant):
    """Strips well-known credential parameters, the names in `credential.replaces`, and `headers` and `query`."""

    def __init__(self, credential: Credential | None, headers: Iterable[str] = (), query: Iterable[str] = ()) -> None:
        """`credential` is None for an issued token."""
        replaces = credential.replaces if credential else ReplacedFields()
        header_names = (*replaces.headers, *headers)
        self._stripped_headers = frozenset(name.lower().replace("_", "-").encode() for name in header_names)
        self._stripped_parameters = frozenset(
            map(normalize_parameter_name, (*_AUTH_PARAMETERS, *replaces.query, *query))
        )

    def strip_authentication(self, request: HttpAction) -> None:
        if self._stripped_headers:
            # CGI-style servers treat X_Name as X-Name.
            for name in [name for name in request.headers if name.replace(b"_", b"-") in self._stripped_headers]:
                del request.headers[name]
        if "?" in request.target:
            names = self._stripped_parameters
            for domain, domain_parameters in _AUTH_PARAMETERS_BY_DOMAIN.items():
                if f".{request.destination.host}".endswith(domain):
                    names = names.union(map(normalize_parameter_name, domain_parameters))
            request.target = remove_query_parameters(request.target, names)


class HeaderGrant(AuthStrippingGrant):
    def __init__(self, credential: Credential | None, name: str, value: bytes) -> None:
        # A purely alphabetic name has no underscore variant, and `attach` overwrites it.
        super().__init__(credential, headers=() if name.isalpha() else [name])
        self._name = name.lower().encode()
        self._value = Secret(validate_header_value(value))

    def has_same_value(self, other: Grant | None) -> bool:
        return isinstance(other, HeaderGrant) and other._value.reveal() == self._value.reveal()

    def add_credential(self, request: HttpAction, body_sha256: bytes | None) -> None:
        request.headers[self._name] = self._value.reveal()


def validate_header_value(value: bytes) -> bytes:
    if re.search(rb"[\x00-\x1f\x7f]", value):
        raise CredentialError("The secret has a line break or another control character, so a header cannot carry it.")
    return value.strip()
