"""The messages between a sidecar and the operator or the review service.

A *link* is a WebSocket that the sidecar opens with `Authorization: Bearer TOKEN`. Each message is one WebSocket frame.
A receiver ignores unknown fields. Tags and field names are fixed, because older sidecars keep running.
"""

import msgspec

# The longest interval between a server's messages. A sidecar that receives none for three times this reconnects.
HEARTBEAT_SECONDS = 10.0
MAX_MESSAGE_BYTES = 8 * 2**20
"""Limit: One message between a sidecar and review. Beyond it, the link is closed."""

# To a sidecar that sends this header, a server sends an unsolicited Pong frame (RFC 6455, 5.5.3) on connection and at
# this interval. It needs no reply and no database query, so it costs an idle link one small write.
KEEPALIVE_HEADER = "Outgate-Keepalive"
KEEPALIVE_SECONDS = 1.0


class CorrelatedMessage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request or its reply. `ask` is the request id."""

    ask: int = 0
