"""Reserves a model call's tokens and cost before it is sent, and settles them when it ends.

A call is admitted while settled usage and open reservations together are under the limit, and then reserves the most
that it may use. So all calls but the last fit the budget, however many run at once. A call that finds the rest of a
budget reserved waits, because a reservation is usually many times what its call uses.

The session keeps its own counters, as counts that only grow, since its state file recovers the higher of two copies.
Review keeps shared ones, and those of a Job: NAME has the settled usage, and NAME/committed that plus reservations.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from msgspec.structs import replace

from outgate import events
from outgate.containment.budgets import compute_bucket_expiry
from outgate.containment.evaluation import check_counter_capacity
from outgate.containment.model_budgets import GRANTED_SUFFIX, get_unspent
from outgate.model_usage import ModelUsage
from outgate.policy.decision import BudgetCounter, Decision
from outgate.reasons import ActionRefusedError, Reason
from outgate.wire.task_state import JOB_COUNTER_PREFIX
from outgate_sidecar.event_loop import AsyncCondition
from outgate_sidecar.links.shared_budgets import SharedBudgetClient
from outgate_sidecar.links.shared_state import SharedStateClient
from outgate_sidecar.session.session import Session

MAX_RESERVATION_WAIT_SECONDS = 120.0
"""Limit: A model call's wait while open calls have reserved the rest of a budget. Beyond it, the call is refused with
`too-many`, or under `whenSpent: approve` a person is asked.
"""
JOB_SPEND_SECONDS = 365 * 86400
"""Limit: Time for which tokens and cost count against a Job's budget. Beyond it, they no longer count."""
# Other pods do not announce that they have settled a call.
_POLL_INTERVAL_SECONDS = 0.5
_RESERVED, _RELEASED, _COMMITTED = "/reserved", "/released", "/committed"


@dataclass(frozen=True, slots=True)
class ModelReservation:
    """`bound` is reserved in each of `counters`."""

    counters: Sequence[BudgetCounter]
    bound: ModelUsage


class ModelBudgets:
    def __init__(self, session: Session, shared_state: SharedStateClient, shared_budgets: SharedBudgetClient) -> None:
        # The settled share of the fullest budget that the latest call was under.
        self.used_ratio = 0.0
        self._session, self._shared_state, self._shared_budgets = session, shared_state, shared_budgets
        self._settled = AsyncCondition()
        self._settle_count = self._extension_count = 0
        self._settle_interrupted_calls()

    def _settle_interrupted_calls(self) -> None:
        """A call that was open when the sidecar crashed is charged its whole reservation."""
        spent = self._session.state.spent
        charges: list[events.Charge] = []
        for name in [name.removesuffix(_RESERVED) for name in spent if name.endswith(_RESERVED)]:
            for expires_at, reserved in spent[name + _RESERVED].items():
                if (amount := reserved - spent.get(name + _RELEASED, {}).get(expires_at, 0)) > 0:
                    charges += (name, expires_at, amount), (name + _RELEASED, expires_at, amount)
        self._charge_session(charges)

    async def reserve(
        self, decision: Decision, request_extension: Callable[[BudgetCounter], Awaitable[bool]]
    ) -> ModelReservation | None:
        """Return None if the call must be decided again. `request_extension` returns whether a person approved."""
        from outgate.spend.pricing import CallPricer

        session, policy = self._session, self._session.policy
        assert decision.model_call is not None
        bound = CallPricer(policy.spec.prices, decision.model_call, session.get_time()).compute_upper_bound()
        reservation = ModelReservation([*map(self._share_within_job, decision.model_counters)], bound)
        deadline = monotonic() + MAX_RESERVATION_WAIT_SECONDS
        while session.policy is policy and not session.get_halt_decision():
            settle_count, extension_count = self._settle_count, self._extension_count
            if (shortage := await self._try_reserve(reservation)) is None:
                return reservation
            counter, is_spent = shortage
            if extension_count != self._extension_count:
                continue
            if is_spent and not counter.is_extensible:
                raise counter.create_refusal()
            # The reservations of a pod that was lost are never settled.
            if is_spent or (counter.is_extensible and monotonic() >= deadline):
                if await request_extension(counter):
                    self._extend_budget(counter)
                return None
            if monotonic() >= deadline:
                detail = f"Open calls have reserved the rest of {counter.description}. Try again when they end."
                raise ActionRefusedError(Reason.TOO_MANY, detail)
            await self._wait_for_settlement(settle_count)
        return None

    async def _wait_for_settlement(self, settle_count: int) -> None:
        await self._settled.wait_until(lambda: self._settle_count != settle_count, _POLL_INTERVAL_SECONDS)

    def _share_within_job(self, counter: BudgetCounter) -> BudgetCounter:
        if counter.is_shared or not self._shared_state.in_job:
            return counter
        expires_at = counter.expires_at or compute_bucket_expiry(JOB_SPEND_SECONDS, self._session.get_time())
        return replace(counter, name=JOB_COUNTER_PREFIX + counter.name, expires_at=expires_at, is_shared=True)

    async def _try_reserve(self, reservation: ModelReservation) -> tuple[BudgetCounter, bool] | None:
        """Reserve in every counter, or in none and return one without capacity, and whether it is spent."""
        state, now = self._session.state, self._session.get_time()
        local = _select_counters(reservation, is_shared=False)
        unspent = {counter: get_unspent(counter, state, now) for counter in local.counters}
        self._update_used_ratio(unspent)
        for counter, amount in sorted(unspent.items(), key=lambda item: item[1] > 0):
            check_counter_capacity(counter.name + _RESERVED, state)
            if amount <= state.get_count(counter.name + _RESERVED, now) - state.get_count(
                counter.name + _RELEASED, now
            ):
                return counter, amount <= 0
        is_reserved = False
        try:
            if charges := _list_charges(local.counters, _RESERVED, reservation.bound):
                self._session.apply_unrecorded(events.Charged(tuple(charges)))
            shortage = await self._reserve_shared(_select_counters(reservation, is_shared=True), unspent)
            is_reserved = shortage is None
            return shortage
        finally:
            if not is_reserved:
                self._apply_settlement(local, ModelUsage())

    async def _reserve_shared(
        self, reservation: ModelReservation, local_unspent: dict[BudgetCounter, int]
    ) -> tuple[BudgetCounter, bool] | None:
        if not (counters := reservation.counters):
            return None
        amounts = [reservation.bound.get_amount(counter.unit) for counter in counters]
        # Review requires that the whole amount fits, so this limit admits a call if any capacity remains.
        committed = [
            replace(counter, name=counter.name + _COMMITTED, increment=amount, limit=counter.limit + max(amount - 1, 0))
            for counter, amount in zip(counters, amounts, strict=True)
        ]
        request = asyncio.create_task(self._shared_budgets.request_charges([*counters, *committed], 0, "reserve"))

        def release_unused(_: object) -> None:
            if not request.cancelled() and not request.exception() and request.result().exceeded is None:
                self.settle(reservation, ModelUsage())

        try:
            reply = await asyncio.shield(request)
        except asyncio.CancelledError:  # The agent has gone, and review may yet apply the reservation.
            request.add_done_callback(release_unused)
            raise
        self._update_used_ratio(local_unspent | dict(zip(counters, reply.remaining, strict=False)))
        if reply.exceeded is None:
            return None
        return counters[reply.exceeded % len(counters)], reply.exceeded < len(counters)

    def _update_used_ratio(self, unspent: dict[BudgetCounter, int]) -> None:
        if unspent:
            self.used_ratio = max(1 - amount / (counter.limit or 1) for counter, amount in unspent.items())

    def settle(self, reservation: ModelReservation, usage: ModelUsage) -> None:
        """Replace `reservation` with `usage`. Call it once for each reservation."""
        self._apply_settlement(reservation, usage)
        self._settle_count += 1
        self._settled.notify_all()

    def _apply_settlement(self, reservation: ModelReservation, usage: ModelUsage) -> None:
        local = _select_counters(reservation, is_shared=False).counters
        self._charge_session([*_list_charges(local, "", usage), *_list_charges(local, _RELEASED, reservation.bound)])
        for counter in _select_counters(reservation, is_shared=True).counters:
            amount = usage.get_amount(counter.unit)
            self._charge_shared(counter, amount, amount - reservation.bound.get_amount(counter.unit))

    def _extend_budget(self, counter: BudgetCounter) -> None:
        self._extension_count += 1
        if counter.is_shared:
            self._charge_shared(counter, -counter.limit, -counter.limit)
        else:
            self._charge_session([(counter.name + GRANTED_SUFFIX, counter.expires_at, counter.limit)])

    def _charge_shared(self, counter: BudgetCounter, settled_amount: int, committed_amount: int) -> None:
        self._shared_budgets.add_usage(counter, settled_amount)
        self._shared_budgets.add_usage(replace(counter, name=counter.name + _COMMITTED), committed_amount)

    def _charge_session(self, charges: list[events.Charge]) -> None:
        # The charge applies even if it cannot be saved yet, and no action starts until it is.
        with suppress(ActionRefusedError):
            if charges:
                self._session.apply_unrecorded(events.Charged(tuple(charges)))


def _select_counters(reservation: ModelReservation, *, is_shared: bool) -> ModelReservation:
    counters = [counter for counter in reservation.counters if counter.is_shared == is_shared]
    return ModelReservation(counters, reservation.bound)


def _list_charges(counters: Sequence[BudgetCounter], suffix: str, usage: ModelUsage) -> list[events.Charge]:
    return [(counter.name + suffix, counter.expires_at, usage.get_amount(counter.unit)) for counter in counters]
