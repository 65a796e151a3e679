"""Charges to the budget counters that review keeps for all pods."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from typing import Literal

from msgspec.structs import replace

from outgate.policy.decision import BudgetCounter
from outgate.reasons import ActionRefusedError
from outgate.wire import task_state as wire
from outgate_sidecar.links.review import ReviewLink
from outgate_sidecar.links.task_link import TaskLink

_CHARGES_PER_REQUEST = 64
_FLUSH_INTERVAL_SECONDS = 0.5


def _get_amount(counter: BudgetCounter, size: int) -> int:
    return size if counter.counts_bytes else counter.increment


class SharedBudgetClient:
    """A charge whose reply is lost may be applied twice, or for an action that is not sent. Neither widens a budget.

    A negative charge would, so it is sent at most once.
    """

    def __init__(self, link: TaskLink, review: ReviewLink) -> None:
        self._link, self._review = link, review
        self._unsent_usage: dict[tuple[str, int], int] = {}

    async def charge_counters(
        self, counters: Sequence[BudgetCounter], size: int, mode: Literal["reserve", "check"]
    ) -> list[BudgetCounter]:
        """Charge an action of `size` bytes to all of `counters`, or raise `ActionRefusedError` and charge none.

        Return the counters with `limit` reduced to the capacity that remains.
        """
        reply = await self.request_charges(counters, size, mode)
        if reply.exceeded is not None:
            raise counters[reply.exceeded].create_refusal()
        return [
            replace(counter, limit=remaining - _get_amount(counter, size))
            for counter, remaining in zip(counters, reply.remaining, strict=True)
        ]

    async def request_charges(
        self, counters: Sequence[BudgetCounter], size: int, mode: Literal["reserve", "check"]
    ) -> wire.ChargeReply:
        await self.send_usage()
        charges = tuple(
            wire.CounterCharge(counter.name, counter.expires_at, _get_amount(counter, size), counter.limit)
            for counter in counters
        )
        return await self._link.send_request(wire.ChargeRequest(charges=charges, mode=mode), wire.ChargeReply)

    def add_usage(self, counter: BudgetCounter, amount: int) -> None:
        """Count usage that has already happened. It is sent before the next charge, or by `run`."""
        key = counter.name, counter.expires_at
        self._unsent_usage[key] = self._unsent_usage.get(key, 0) + amount

    def refund_usage(self, counters: Sequence[BudgetCounter], amount: int) -> None:
        """Return `amount` of a reservation. A refund can be lost, but is never applied twice."""
        charges = tuple(wire.CounterCharge(counter.name, counter.expires_at, -amount, 0) for counter in counters)
        self._link.send_notification(wire.ChargeRequest(charges=charges, mode="force"))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_INTERVAL_SECONDS)
            with suppress(ActionRefusedError):
                await self.send_usage()

    async def send_usage(self) -> None:
        for keys in batched(list(self._unsent_usage), _CHARGES_PER_REQUEST, strict=False):
            await self._review.wait_until_up()
            usage = {key: self._unsent_usage.pop(key) for key in keys if key in self._unsent_usage}
            charges = tuple(wire.CounterCharge(*key, amount, 0) for key, amount in usage.items())
            try:
                await self._link.send_request(wire.ChargeRequest(charges=charges, mode="force"), wire.ChargeReply)
            except BaseException:
                for key, amount in usage.items():
                    self._unsent_usage[key] = self._unsent_usage.get(key, 0) + max(amount, 0)
                raise
