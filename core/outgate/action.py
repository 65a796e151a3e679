"""The protocol-independent description of an action, which is the input of `decide`."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from outgate.headline import Headline
from outgate.model.base import Class

Scheme = Literal["https", "http", "ssh", "postgres", "tcp"]
DEFAULT_PORTS: dict[str, int] = {"https": 443, "http": 80, "ssh": 22, "postgres": 5432}

UNINSPECTED_STREAM_NOTE = "once it is open, the agent may send any data, which is not shown here"


class Destination(NamedTuple):
    """The server that an action is sent to. `host` is normalized by `outgate.policy.hosts.parse_destination`."""

    scheme: Scheme
    host: str
    port: int

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == DEFAULT_PORTS.get(self.scheme) else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


class Action(msgspec.Struct):
    """The base class of each protocol's actions. A direct instance is a TCP connection."""

    protocol: ClassVar[str] = "tcp"

    destination: Destination

    def with_parse_cache(self) -> Action:
        """Return the action that one decision evaluates."""
        return self

    def strip_authentication(self) -> Action:
        """Return the action without the agent's own credentials, which a rule with a credential removes."""
        return self

    def format_summary(self) -> str:
        """Return one line for the record, without values that may be secret."""
        return str(self.destination)

    def format_full_target(self) -> str:
        """Return the complete target, for the card."""
        return self.format_summary()

    def get_headline(self) -> Headline:
        """Return the card's first line, unless a part of the action has one."""
        return Headline(self.format_full_target())

    def get_details(self) -> list[tuple[str, str]]:
        """Return additional (name, value) pairs for the card."""
        return [("data", UNINSPECTED_STREAM_NOTE)]

    def get_identity_fields(self) -> Iterator[bytes]:
        """Yield the fields, other than the body, that an approval is bound to."""
        yield self.format_full_target().encode(errors="backslashreplace")

    def get_forwarded_host(self) -> str | None:
        """Return the further host that the server connects to for this action, if any."""
        return None

    def get_default_class(self) -> Class:
        """Return the class to record when audit mode forwards an action that matches no rule."""
        return Class.WRITE

    @property
    def token(self) -> str:
        """The task token sent with the action, or an empty string."""
        return ""

    @property
    def duplex(self) -> bool:
        """Whether the agent can continue sending after it has received response data."""
        return True

    def get_outbound_text(self) -> bytes:
        """Return the agent-controlled text that is sent, excluding the body."""
        return self.format_full_target().encode(errors="backslashreplace")

    def get_traced_text(self) -> bytes:
        """Return the part of `get_outbound_text` whose values are traced to their sources."""
        return self.get_outbound_text()

    def get_declared_bytes(self) -> int:
        """Return the declared size of the body."""
        return 0

    def get_size_bytes(self) -> int:
        """Return the number of bytes charged to `bytesOut` before the action is sent."""
        return len(self.get_outbound_text()) + self.get_declared_bytes()


class MessagePayload(NamedTuple):
    """What a message carries outside its arguments.

    `inputs` are data for the server to act on. `metadata` are annotations that the protocol does not define.
    `handles` are opaque values that the server must have issued.
    """

    inputs: tuple[Any, ...] = ()
    metadata: tuple[Any, ...] = ()
    handles: tuple[str, ...] = ()


class ActionPart(msgspec.Struct, frozen=True, kw_only=True):
    """One of several operations in a request: a ref update, a GraphQL root field, a tool call.

    Each part is evaluated separately, and the strictest decision applies. A `read` part has the class `read`,
    regardless of its rule. A `preliminary` part is a read that only prepares an action, so `effect: approve` does not
    hold it.

    A `follow_up` belongs to an earlier call, and has no arguments. Its `handle` identifies that call, whose rule
    evaluates it. If the call is unknown, the strictest rule does, unless `needs_owner` is set and the part is refused.
    """

    summary: str
    read: bool = False
    preliminary: bool = False
    follow_up: bool = False
    handle: str = ""
    needs_owner: bool = False
    payload: MessagePayload = MessagePayload()

    def get_headline(self, action: Action) -> Headline | None:
        """Return the card's first line, or None if the action's own says more."""
        return None

    def get_traced_body(self) -> bytes | None:
        """Return the part's values without the protocol's fields, or None to trace the action's whole body."""
        return None

    @property
    def is_poll(self) -> bool:
        """Whether the part only requests the result of a call that was already permitted."""
        return self.follow_up and self.read


class BodyNeededError(Exception):
    """A rule cannot be evaluated until more of the body has been read."""
