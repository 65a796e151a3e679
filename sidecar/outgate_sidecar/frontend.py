"""The interface between the dispatcher and a front end, which implements one protocol's agent-facing side."""

import socket
from abc import ABC, abstractmethod
from dataclasses import dataclass

from outgate.action import Destination
from outgate_sidecar.credentials.grant import GrantProvider
from outgate_sidecar.gate.gate import Gate
from outgate_sidecar.masking.registry import SecretRegistry
from outgate_sidecar.net.dialer import Dialer


@dataclass(frozen=True)
class FrontendServices:
    gate: Gate
    dialer: Dialer
    masks: SecretRegistry
    credentials: GrantProvider


class Frontend(ABC):
    """Turns a connection into actions, and passes each to `Gate.admit` before it sends anything upstream."""

    @abstractmethod
    async def serve(self, connection: socket.socket, destination: Destination, /) -> None:
        """Return when `connection` has closed. `destination` is what the agent connected to."""

    async def close(self) -> None:  # noqa: B027
        """Release resources that outlive a connection. Called once, when the sidecar stops."""
