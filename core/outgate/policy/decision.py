"""The result of `decide`."""

from collections.abc import Sequence

import msgspec

from outgate.action import ActionPart
from outgate.model.base import Class, Effect
from outgate.model_usage import ModelCall, SpendUnit
from outgate.policy.rules import UNTRUSTED, Rule
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State
from outgate.trace import GuardedValue

NEVER_EXPIRES = 0
_ONLY_UNTRUSTED = frozenset({UNTRUSTED})


class BudgetCounter(msgspec.Struct, frozen=True):
    """A named count with a limit. A charge made now expires at `expires_at`. `increment` is the batch size.

    If `is_shared`, review keeps the count for all pods. Only a simulation then has it in `State.spent`.
    A counter with a `unit` counts model calls. If it `is_extensible`, a person can add its limit again.
    """

    name: str
    limit: int
    description: str
    expires_at: int = NEVER_EXPIRES
    counts_bytes: bool = False
    increment: int = 1
    is_shared: bool = False
    unit: SpendUnit | None = None
    is_extensible: bool = False

    def get_remaining(self, state: State, now: float) -> int:
        return self.limit - state.get_count(self.name, now)

    def create_refusal(self) -> ActionRefusedError:
        return ActionRefusedError(Reason.BUDGET_SPENT, f"This would exceed {self.description}.")


class Decision(msgspec.Struct, frozen=True):
    """An effect and its reason. With the reason `body-needed`, read more of the body and call `decide` again.

    If a typed matcher split the action, `parts` has all of its parts, and `part_decisions` the rule's decision for
    each. `counters` are charged on commit. `token_state` is the session's state narrowed by the action's task token.
    `model_call` is set if the action is metered, and the gate reserves it in `model_counters`.
    """

    effect: Effect
    reason: Reason
    rule: Rule | None = None
    class_: Class | None = None
    detail: str = ""
    parts: Sequence[ActionPart] = ()
    part_decisions: Sequence[Decision] = ()
    counters: Sequence[BudgetCounter] = ()
    guarded_values: Sequence[GuardedValue] = ()
    flows: tuple[str, ...] = ()
    signals: tuple[str, ...] = ()
    token_state: State | None = None
    model_call: ModelCall | None = None
    model_counters: Sequence[BudgetCounter] = ()

    @property
    def preliminary(self) -> bool:
        """Whether the action only prepares another, as a handshake or a listing does."""
        return bool(self.parts) and self.class_ is Class.READ and all(part.preliminary for part in self.parts)

    @property
    def labels(self) -> frozenset[str]:
        """The labels that the response adds to the session. A preliminary response contains none of the rule's data."""
        labels = _ONLY_UNTRUSTED if self.rule is None else self.rule.labels
        return labels & _ONLY_UNTRUSTED if self.parts and self.preliminary else labels

    @property
    def isolated_task(self) -> str:
        """The id of the action's task under `perTask` isolation. A session's admission belongs to no task."""
        return self.token_state.scope if self.token_state and self.reason is not Reason.SESSION_NEEDS_APPROVAL else ""

    def to_error(self) -> ActionRefusedError:
        return ActionRefusedError(self.reason, self.detail, self.rule.name if self.rule else None)
