"""HTTP credentials that are embedded in a request's path, in its body, or in a WebSocket message.

Reference: Credentials / Secrets in paths, bodies and messages

Rules match the agent's request, so write Telegram's path as `/bot*/sendMessage`. A path without the prefix is refused:
its `/file/bot` needs a second credential. A `body` credential refuses a multipart or compressed body. A `message`
credential needs `upgrade: true`, and leaves a message that is not a JSON object unchanged. Discord takes one for its
gateway, and `header: {name: authorization, prefix: "Bot "}` for its REST API.
"""

from typing import Annotated

from outgate.model.base import constrain_format, doc
from outgate.model.credential_kinds.base import CredentialKind
from outgate.model.http import HttpRule

MemberPath = Annotated[
    str, constrain_format(r"^\$(\.[A-Za-z0-9_-]+){1,16}$", 256, "a JSONPath of member names, as in $.auth.token")
]


class PathSegment(CredentialKind, frozen=True):
    prefix: Annotated[
        str,
        constrain_format(r"^(/[A-Za-z0-9_~:@=-][A-Za-z0-9._~:@=-]*)+/?$|^/$", 256, "the start of a path, as in /bot"),
        doc("The path up to the secret, which replaces the rest of that segment."),
    ]

    def get_location(self) -> str:
        return "the path"


class _JsonMember(CredentialKind, frozen=True):
    field: Annotated[MemberPath, doc("The field that carries the secret, such as $.token.")]

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(self.field.split(".")[1:])


class BodyField(_JsonMember, frozen=True):
    def get_location(self) -> str:
        return f"the body's {self.field}"


class MessageField(_JsonMember, frozen=True):
    def get_location(self) -> str:
        return f"a message's {self.field}"

    def validate_http_rule(self, rule: HttpRule) -> None:
        if not rule.upgrade:
            raise ValueError(f'rule "{rule.name}" permits no WebSocket to carry the secret; add upgrade: true')
