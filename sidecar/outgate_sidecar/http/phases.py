"""The relay's state machines: every phase, and every transition that is permitted.

A request and its response are in transit at the same time, so each direction of each leg has a phase of its own. Code
changes a phase only by `phase = phase.advance(successor)`, which checks the tables below. No input can cause a
transition that they lack: a `PhaseError` is a bug, and aborts the connection rather than guess where a message ends.

`CLOSED` is in no table. Every phase can advance to it, and it never advances, because a peer, a lock or a budget can
close a stream in the middle of any callback, and the calls that are already on the stack must still return.

Flow control is not a phase. Whether a peer is reading can change at any time, so it is a separate boolean.
"""

from enum import Enum, auto
from typing import cast


class PhaseError(RuntimeError):
    """The relay attempted a transition that its tables do not permit."""


class Phase(Enum):
    successors: tuple[Phase, ...]

    def advance[Kind: Phase](self, successor: Kind) -> Kind:
        if successor in self.successors:
            return successor
        if self.successors:
            raise PhaseError(f"{self} cannot advance to {successor}")
        return cast(Kind, self)


def _declare_transitions[Kind: Phase](closed: Kind, transitions: dict[Kind, list[Kind]]) -> None:
    for phase in type(closed):
        phase.successors = () if phase is closed else (*transitions[phase], closed)


class AgentReadPhase(Phase):
    """What the next bytes from an HTTP/1.1 agent are."""

    HEAD = auto()
    BODY = auto()
    UPGRADING = auto()  # Buffered: until the upstream responds with 101, it would read them as another request.
    TUNNEL = auto()
    CLOSED = auto()  # Discarded. Earlier requests may still be answered.


_declare_transitions(
    AgentReadPhase.CLOSED,
    {
        AgentReadPhase.HEAD: [AgentReadPhase.BODY],
        AgentReadPhase.BODY: [AgentReadPhase.HEAD, AgentReadPhase.UPGRADING],
        AgentReadPhase.UPGRADING: [AgentReadPhase.TUNNEL],
        AgentReadPhase.TUNNEL: [],
    },
)


class WritePhase(Phase):
    """What an HTTP/1.1 connection writes next: a response to the agent, or a request to the upstream."""

    IDLE = auto()
    HEAD = auto()
    BODY = auto()
    CHUNKED_BODY = auto()
    CLOSED = auto()


_declare_transitions(
    WritePhase.CLOSED,
    {
        WritePhase.IDLE: [WritePhase.HEAD],
        # Back to IDLE if the request is found to be malformed before its response has begun.
        WritePhase.HEAD: [WritePhase.BODY, WritePhase.CHUNKED_BODY, WritePhase.IDLE],
        WritePhase.BODY: [WritePhase.IDLE],
        WritePhase.CHUNKED_BODY: [WritePhase.IDLE],
    },
)


class UpstreamReadPhase(Phase):
    """What the next bytes from an HTTP/1.1 upstream are."""

    IDLE = auto()  # Unsolicited: they would be parsed as the next request's response, so they close the connection.
    UNSENT = auto()  # Also unsolicited: the connection is reused, and its request has not been written yet.
    AWAITING = auto()  # The first of a response. A close in this phase may permit a retry.
    HEAD = auto()
    BODY = auto()
    BODY_UNTIL_CLOSE = auto()
    TUNNEL = auto()
    COMPLETE = auto()  # Surplus in the read that ended the response.
    CLOSED = auto()


_declare_transitions(
    UpstreamReadPhase.CLOSED,
    {
        UpstreamReadPhase.IDLE: [UpstreamReadPhase.UNSENT, UpstreamReadPhase.AWAITING],
        UpstreamReadPhase.UNSENT: [UpstreamReadPhase.AWAITING],
        UpstreamReadPhase.AWAITING: [UpstreamReadPhase.HEAD],
        UpstreamReadPhase.HEAD: [
            UpstreamReadPhase.BODY,
            UpstreamReadPhase.BODY_UNTIL_CLOSE,
            UpstreamReadPhase.TUNNEL,
            UpstreamReadPhase.COMPLETE,
        ],
        UpstreamReadPhase.BODY: [UpstreamReadPhase.COMPLETE],
        UpstreamReadPhase.BODY_UNTIL_CLOSE: [UpstreamReadPhase.COMPLETE],
        UpstreamReadPhase.TUNNEL: [],
        UpstreamReadPhase.COMPLETE: [UpstreamReadPhase.IDLE],
    },
)


class MessagePhase(Phase):
    """One direction of an HTTP/2 stream, or a response in the `ResponseForwarder`."""

    HEAD = auto()
    BODY = auto()
    DRAINING = auto()  # The source has ended, and queued data waits for the peer to read.
    COMPLETE = auto()
    CLOSED = auto()


_declare_transitions(
    MessagePhase.CLOSED,
    {
        MessagePhase.HEAD: [MessagePhase.BODY, MessagePhase.COMPLETE],
        MessagePhase.BODY: [MessagePhase.DRAINING, MessagePhase.COMPLETE],
        MessagePhase.DRAINING: [MessagePhase.COMPLETE],
        MessagePhase.COMPLETE: [],
    },
)


class Http2ConnectionPhase(Phase):
    OPEN = auto()
    DRAINING = auto()  # After GOAWAY, of which a peer may send several: open streams finish, and none starts.
    CLOSED = auto()


_declare_transitions(
    Http2ConnectionPhase.CLOSED,
    {
        Http2ConnectionPhase.OPEN: [Http2ConnectionPhase.DRAINING],
        Http2ConnectionPhase.DRAINING: [Http2ConnectionPhase.DRAINING],
    },
)


class RequestBodyPhase(Phase):
    """Where the `RequestBodyReader` puts the next chunk of a request's body."""

    BUFFERING = auto()
    SENDING = auto()  # Still in the buffer, which is being sent or has been, and can be sent again.
    STREAMING = auto()  # Straight to the upstream, so the request can no longer be retried.
    CLOSED = auto()


_declare_transitions(
    RequestBodyPhase.CLOSED,
    {
        RequestBodyPhase.BUFFERING: [RequestBodyPhase.SENDING],
        RequestBodyPhase.SENDING: [RequestBodyPhase.STREAMING, RequestBodyPhase.BUFFERING],
        RequestBodyPhase.STREAMING: [],
    },
)


class ExchangePhase(Phase):
    QUEUED = auto()
    ADMITTING = auto()
    CONNECTING = auto()  # The intent is committed.
    FORWARDING = auto()  # The only phase in which the upstream is sent anything.
    CLOSED = auto()


_declare_transitions(
    ExchangePhase.CLOSED,
    {
        ExchangePhase.QUEUED: [ExchangePhase.ADMITTING],
        ExchangePhase.ADMITTING: [ExchangePhase.CONNECTING],
        ExchangePhase.CONNECTING: [ExchangePhase.FORWARDING],
        ExchangePhase.FORWARDING: [ExchangePhase.CONNECTING],  # A retry.
    },
)
