"""The changes that a rule makes to a request's body before it is sent.

The rule's conditions and the relay both call `BodyEditor.edit_request`, so the body that is evaluated is the body that
is sent, except for the secret that a `body` credential then adds.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal
from urllib.parse import quote_plus

from msgspec.structs import replace

from outgate.model.credential_kinds.embedded import BodyField
from outgate.model.credentials import Credential
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.body_fields import filter_json_array, set_form_field, set_json_field
from outgate.protocols.http.matchers.body import read_body, require_complete_body
from outgate.protocols.http.matchers.normalization import NamePatterns

# Slack's JavaScript client repeats its bearer token in this field, and Slack authenticates by the field.
_REPEATED_TOKEN_KEY = "token"


def get_body_format(action: HttpAction) -> Literal["json", "form"] | None:
    """Return the format that the request declares, or None if the body is compressed or has another format."""
    if action.headers.get(b"content-encoding", b"identity").lower() != b"identity":
        return None
    media_type = action.headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
    if media_type == b"application/x-www-form-urlencoded":
        return "form"
    return "json" if media_type.endswith((b"/json", b"+json")) else None


class BodyEditor:
    """Removes the agent's own token if the rule has `credentials`, and each tool that `keep_tools` does not list."""

    def __init__(
        self, credentials: Sequence[Credential], keep_tools: Sequence[str] | None, *, rule_reads_body: bool
    ) -> None:
        self._has_credential = bool(credentials)
        self._fields = [
            credential.settings.keys for credential in credentials if isinstance(credential.settings, BodyField)
        ]
        self._tool_types = None if keep_tools is None else NamePatterns(keep_tools, normalized=False)
        self._edits_any_host = rule_reads_body or bool(self._fields) or keep_tools is not None

    def needs_body(self, action: HttpAction) -> bool:
        """Whether `edit_request` may change the body, and so requires all of it."""
        may_edit = self._edits_any_host or _is_slack_request(action)
        return may_edit and not action.upgrade and get_body_format(action) is not None

    def edit_request(self, action: HttpAction) -> HttpAction:
        """Return `action` itself if its body is unchanged. Raise `ActionRefusedError` or `BodyNeededError`."""
        if not self.needs_body(action):
            return action
        require_complete_body(action)
        fields = self._fields
        if self._has_credential and (_is_slack_request(action) or _repeats_bearer_token(action)):
            fields = [*fields, (_REPEATED_TOKEN_KEY,)]
        body = action.body
        for keys in fields:
            body = (set_json_field if get_body_format(action) == "json" else set_form_field)(body, keys, None)
        if self._tool_types is not None and get_body_format(action) == "json":
            body = filter_json_array(body, "tools", partial(_has_listed_type, self._tool_types))
        return action if body is action.body else replace(action, body=body, parse_cache={})


def _has_listed_type(tool_types: NamePatterns, tool: object) -> bool:
    """A tool without a type is the agent's own."""
    tool_type = tool.get("type") if isinstance(tool, dict) else None
    return not isinstance(tool_type, str) or tool_type in tool_types


def _is_slack_request(action: HttpAction) -> bool:
    return f".{action.destination.host}".endswith(".slack.com")


def _repeats_bearer_token(action: HttpAction) -> bool:
    token = action.headers.get(b"authorization", b"").partition(b" ")[2].strip()
    # Most bodies are ruled out by a substring search.
    needle = quote_plus(token).encode() if get_body_format(action) == "form" else b'"%b"' % token
    if not token or needle not in action.body:
        return False
    document = read_body(action).value
    return isinstance(document, dict) and document.get(_REPEATED_TOKEN_KEY) == token.decode("latin-1")
