"""The callbacks through which the gate reaches a protocol's front end."""

import hashlib
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from outgate.headline import Evidence
from outgate.policy.decision import Decision
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State
from outgate.task import Task


class HeldBody(msgspec.Struct, frozen=True):
    """The digest and size of a held action's body. `prefix` is the part that a card shows."""

    sha256: bytes = hashlib.sha256().digest()
    size: int = 0
    prefix: bytes = b""


class DraftOrigin(msgspec.Struct, frozen=True):
    """The labels and the task that a draft was held under. What another session has read cannot have shaped it."""

    labels: frozenset[str]
    task: Task

    def apply_to_state(self, state: State) -> State:
        return replace(state, labels=self.labels, task=self.task, admitted=True)


class ActionClient:
    """The agent's side of one action. If the agent disconnects, cancel the call of `Gate.admit`."""

    __slots__ = ()

    # Whether to wait until the approval expires, rather than for the rule's `hold`.
    waits_until_expiry = False
    # The agent's own reason, for the card.
    justification = ""
    # Set when the action may use this approval only.
    approval: str | None = None
    # Set when the action is the deferred request of another session.
    origin: DraftOrigin | None = None

    async def read_more_body(self) -> None:
        """Append to the action's body, because a rule needs more of it."""
        raise ActionRefusedError(Reason.UNINSPECTABLE, "The rule needs more of this action than was sent.")

    async def read_held_body(self) -> HeldBody:
        """Read the complete body, so that an approval can be bound to its digest."""
        return HeldBody()

    async def collect_evidence(self, decision: Decision) -> Sequence[Evidence]:
        """Return what a new card shows of the action's effect. Called after `read_held_body`, and not for a repeat."""
        return ()

    def replace_body(self, body: bytes) -> None:
        """Send `body` instead of the one that `read_held_body` read."""
        raise NotImplementedError

    def select_hold_seconds(self, hold_seconds: float) -> float | None:
        """Return how long to wait for an answer, given the policy's `hold`. None means until the approval expires."""
        return None if self.waits_until_expiry else hold_seconds

    def notify_held(self, approval: str) -> None:
        """Called when the action is held and review has acknowledged the card of `approval`."""

    def abort_action(self, refusal: ActionRefusedError) -> None:
        """Abort the transfer immediately, because the action is no longer permitted. Its context is already closed."""
        raise NotImplementedError
