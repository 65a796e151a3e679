"""Decides whether a Vault cluster is sealed, when one address leads to any of its nodes.

Vault's Helm chart keeps sealed nodes in its default Service, so one node's answer says nothing about the cluster. A
load balancer selects a node for each connection, and the detector samples nodes by reconnecting. It keeps a connection
to the active node, where one request for each check is enough.

The cluster is sealed if a node is sealed and no node is active. An unsealed standby is no counter-evidence: once a
majority is sealed, the remaining nodes stay unsealed and have no leader.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto

from outgate_sidecar.credentials.backend import VaultSealedError, VaultUnreachableError

MAX_SEALED_RESPONSES = 16
"""Limit: Consecutive new connections that reach a sealed Vault node. Beyond it, the cluster counts as sealed."""
ACTIVE_NODE_TIMEOUT_SECONDS = 2.5
"""Limit: The search for Vault's active node, once a sealed one was seen. Beyond it, the cluster counts as sealed."""
# The connections of a check or request whose result is not in doubt. Every sidecar opens them each second.
ROUTINE_SAMPLE_COUNT = 3
_SAMPLE_INTERVAL_SECONDS = 0.03


class NodeState(Enum):
    ACTIVE = auto()
    STANDBY = auto()
    SEALED = auto()


class SealDetector:
    """`read_node_state` must use a new connection after each result other than `ACTIVE`."""

    def __init__(self, read_node_state: Callable[[], Awaitable[NodeState]]) -> None:
        self._read_node_state = read_node_state
        self.is_sealed = False

    async def check_seal(self) -> None:
        """Raise `VaultSealedError` or `VaultUnreachableError`."""
        for _ in range(ROUTINE_SAMPLE_COUNT):
            state = await self._read_node_state()
            if state is NodeState.ACTIVE:
                self.is_sealed = False
                return
            if state is NodeState.SEALED and not self.is_sealed:
                self.is_sealed = not await self._find_active_node()
                break
        if self.is_sealed:
            raise VaultSealedError

    async def _find_active_node(self) -> bool:
        states: list[NodeState] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(ACTIVE_NODE_TIMEOUT_SECONDS):
                while NodeState.ACTIVE not in states and states != [NodeState.SEALED] * MAX_SEALED_RESPONSES:
                    with suppress(VaultUnreachableError):
                        states.append(await self._read_node_state())
                    await asyncio.sleep(_SAMPLE_INTERVAL_SECONDS)
        return NodeState.ACTIVE in states
