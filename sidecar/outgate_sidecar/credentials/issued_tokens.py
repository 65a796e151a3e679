"""Tokens that an allowed call issued. The agent has a placeholder for each, and the sidecar has the token.

A placeholder is substituted only in an authentication header. In a body or a URL, the listed host could store the token
where the agent, or anyone else, can read it.

Reference: Credentials / Issued tokens

`issuedTokens.fields` are JSONPaths into a JSON or form response. In XML, a path's last name selects the element. A
successful response in any other format is refused, so give the token endpoint its own rule.

The token replaces its placeholder in an authentication header or a Basic password, and never in a URL or body. A
request that is signed with placeholder AWS keys is signed again. Such a request still needs a rule, and does not get
that rule's credential. A sealed Vault or a restart of the sidecar drops every issued token.
"""

import re
import secrets
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from outgate.policy.hosts import parse_host_pattern
from outgate.policy.policy import Policy
from outgate.protocols.http.action import AUTHENTICATION_HEADERS, HttpAction
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.secret import Secret
from outgate_sidecar.credentials.auth_stripping import HeaderGrant
from outgate_sidecar.credentials.grant import Grant, HttpGrant
from outgate_sidecar.credentials.grant_request import SecretRegistrar, register_masked_value
from outgate_sidecar.masking.registry import MAX_VALUES_PER_NAME

MAX_ISSUED_TOKENS = 32
"""Limit: Issued tokens in one session. Beyond it, the oldest one's placeholder becomes inert text."""

PLACEHOLDER_PREFIX = "outgate-issued-"
_PLACEHOLDER = re.compile(rb"(?:[A-Za-z]{1,32} +)?(outgate-issued-[0-9a-f]{32})")
_AWS_SCOPE = re.compile(rb"AWS4-HMAC-SHA256 +Credential=(\w{1,128})/\d{8}/([\w.-]{1,64})/([\w.-]{1,64})/aws4_request")
# An entry has at most two masked values. With this many names, the registry masks every entry that is in use.
_MASK_NAME_COUNT = 2 * MAX_ISSUED_TOKENS // MAX_VALUES_PER_NAME


@dataclass(frozen=True)
class _IssuedToken:
    rule_name: str
    value: Secret
    # Set for AWS keys, for which `value` is the secret access key.
    aws_key_id: bytes | None = None
    aws_session_token: Secret | None = None


class IssuedTokenStore:
    def __init__(self) -> None:
        self._tokens: dict[bytes, _IssuedToken] = {}
        self._sequence = count()
        self._is_invalidated: Callable[[], bool] = lambda: False

    def __bool__(self) -> bool:
        return bool(self._tokens)

    def bind_to_grant(self, grant: Grant | None) -> None:
        """Call before adding tokens that `grant` obtained. What invalidates it then drops every token."""
        self._drop_invalidated_tokens()
        if grant is not None and grant.is_invalidated is not None:
            self._is_invalidated = grant.is_invalidated

    def _drop_invalidated_tokens(self) -> None:
        if self._is_invalidated():
            self._tokens.clear()
            self._is_invalidated = lambda: False

    def add_token(self, rule_name: str, token: str, masks: SecretRegistrar) -> str:
        """Return the placeholder. Raise `CredentialError` if `token` cannot be masked."""
        placeholder = PLACEHOLDER_PREFIX + secrets.token_hex(16)
        return self._add_entry(placeholder, _IssuedToken(rule_name, Secret(token.encode())), masks)

    def add_aws_keys(
        self, rule_name: str, key_id: str, secret_key: str, session_token: str, masks: SecretRegistrar
    ) -> str:
        """Return the placeholder for the access key id. Raise `CredentialError` if a key cannot be masked."""
        token = Secret(session_token.encode()) if session_token else None
        entry = _IssuedToken(rule_name, Secret(secret_key.encode()), key_id.encode(), token)
        return self._add_entry(f"OUTGATE{secrets.token_hex(12).upper()}", entry, masks)

    def _add_entry(self, placeholder: str, entry: _IssuedToken, masks: SecretRegistrar) -> str:
        for known_placeholder, known in self._tokens.items():
            if (known.rule_name, known.value.reveal()) == (entry.rule_name, entry.value.reveal()):
                return known_placeholder.decode()
        mask_name = f"(issued)/{next(self._sequence) % _MASK_NAME_COUNT}"
        for value in filter(None, (entry.value, entry.aws_session_token)):
            register_masked_value(masks, mask_name, value.reveal())
        self._tokens[placeholder.encode()] = entry
        if len(self._tokens) > MAX_ISSUED_TOKENS:
            del self._tokens[next(iter(self._tokens))]
        return placeholder

    def find_grant(self, action: HttpAction, policy: Policy) -> HttpGrant | None:
        """Return the grant for the placeholder that `action` authenticates with, if `policy` lists its destination."""
        self._drop_invalidated_tokens()

        def find_entry(placeholder: bytes) -> _IssuedToken | None:
            entry = self._tokens.get(placeholder)
            rule = policy.rules_by_name.get(entry.rule_name) if entry else None
            settings = rule.spec.issued_tokens if isinstance(rule, CompiledHttpRule) else None
            hosts = (parse_host_pattern(text, "https") for text in (settings.hosts if settings else ()))
            return entry if any(host.matches(action.destination) for host in hosts) else None

        authorization = action.headers.get(b"authorization", b"").strip()
        if (scope := _AWS_SCOPE.match(authorization)) and (entry := find_entry(scope[1])) and entry.aws_key_id:
            from outgate.model.credential_kinds.aws import Aws
            from outgate_sidecar.credentials.kinds.aws import AwsGrant

            session_token = entry.aws_session_token.reveal() if entry.aws_session_token else b""
            aws = Aws(service=scope[3].decode(), region=scope[2].decode())
            return AwsGrant(None, aws, entry.aws_key_id, entry.value.reveal(), session_token)
        username, password = _decode_basic_authorization(authorization)
        if (entry := find_entry(password)) and not entry.aws_key_id:
            return HeaderGrant(None, "authorization", b"Basic " + b64encode(username + b":" + entry.value.reveal()))
        for name in sorted(AUTHENTICATION_HEADERS.intersection(action.headers) - {b"cookie"}):
            value = action.headers[name].strip()
            if (match := _PLACEHOLDER.fullmatch(value)) and (entry := find_entry(match[1])):
                return HeaderGrant(None, name.decode(), value[: match.start(1)] + entry.value.reveal())
        return None


def _decode_basic_authorization(authorization: bytes) -> tuple[bytes, bytes]:
    scheme, _, encoded = authorization.partition(b" ")
    try:
        username, _, password = b64decode(encoded if scheme.lower() == b"basic" else b"").partition(b":")
    except ValueError:
        return b"", b""
    return username, password
