"""The `inbound` block: the ports that others may connect to, and how an HTTP request becomes a task."""

from typing import Annotated

from outgate.model.base import Model, Name, constrain_format, doc
from outgate.model.containment import Port

HeaderName = Annotated[str, constrain_format(r"^[A-Za-z0-9-]+$", 255, "a header's name, such as x-conversation-id")]
PathTemplate = Annotated[
    str,
    constrain_format(
        r"^(/[A-Za-z0-9._~*-]+)*/\{id\}$", 255, "the start of the path, ending in {id}, as in /threads/{id}"
    ),
]
IssuerUrl = Annotated[
    str, constrain_format(r"^https?://[^\s/?#@]+(/[^\s?#]*)?$", 2048, "a URL, such as https://login.example.com")
]


class ConversationSource(Model, frozen=True):
    header: Annotated[HeaderName | None, doc("The header that has the conversation's id.")] = None
    path: Annotated[PathTemplate | None, doc("The start of the path, as in /threads/{id}. * is any segment.")] = None
    body: Annotated[str | None, doc("The JSONPath of the id in the body, such as $.conversation_id.")] = None

    def __post_init__(self) -> None:
        if not (self.header or self.path or self.body):
            raise ValueError("names no source of the id; set header, path or body")


class InboundHttp(Model, frozen=True):
    port: Annotated[Port, doc("The port on which the agent serves plain HTTP/1.1.")]
    issuer: Annotated[IssuerUrl, doc("The OIDC issuer of the callers' bearer tokens.")]
    audience: Annotated[str, doc("The audience that a caller's token must have.")]
    issuer_ca: Annotated[str | None, doc("The issuer's CA, as PEM. Default: the public CAs and upstreamCA.")] = None
    principal_claim: Annotated[str, doc("The claim that is the task's principal.")] = "sub"
    params: Annotated[dict[Name, str], doc("The task's parameters, each with the claim that it comes from.")] = {}  # noqa: RUF012
    conversation: Annotated[
        ConversationSource | None, doc("Where a request names its conversation. Default: a principal has one task.")
    ] = None
    summary: Annotated[
        str | None, doc("The JSONPath of the user's own words in the body, which the task then vouches for.")
    ] = None


class Inbound(Model, frozen=True):
    ports: Annotated[tuple[Port, ...], doc("TCP ports that others may connect to. The session starts untrusted.")] = ()
    http: Annotated[
        tuple[InboundHttp, ...], doc("HTTP ports on which the sidecar verifies each caller and makes a task.")
    ] = ()

    @property
    def all_ports(self) -> tuple[int, ...]:
        return (*self.ports, *(listener.port for listener in self.http))
