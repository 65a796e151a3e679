"""The part of shared `bytesOut` budgets that review has reserved for one action whose length was not declared."""

from collections.abc import Sequence
from contextlib import suppress

from outgate.policy.decision import BudgetCounter
from outgate.reasons import ActionRefusedError
from outgate_sidecar.links.shared_budgets import SharedBudgetClient

MAX_SPARE_BYTES = 4 * 2**20
"""Limit: What a stream reserves of a shared `bytesOut` before it needs it. Beyond it, it waits for review again."""
# The spare bytes are unavailable to other actions until the stream ends, so they are a fraction of what remains.
_SPARE_DIVISOR = 16


class ByteAllowance:
    """Each byte is reserved before it is sent, so concurrent streams on any pods cannot exceed a budget together."""

    def __init__(self, budgets: SharedBudgetClient, counters: Sequence[BudgetCounter], declared_bytes: int) -> None:
        self._budgets, self._counters = budgets, counters
        self._remaining_bytes = 0
        self._declared_bytes = self.reserved_bytes = declared_bytes
        self._is_released = False

    async def reserve_bytes(self, total_bytes: int) -> None:
        """Raise `reserved_bytes` to at least `total_bytes`, or raise `ActionRefusedError`."""
        missing_bytes = total_bytes - self.reserved_bytes
        spare_bytes = min(MAX_SPARE_BYTES, self._remaining_bytes // _SPARE_DIVISOR)
        if spare_bytes:
            with suppress(ActionRefusedError):
                return await self._charge_bytes(missing_bytes + spare_bytes)
        return await self._charge_bytes(missing_bytes)

    async def _charge_bytes(self, byte_count: int) -> None:
        charged = await self._budgets.charge_counters(self._counters, byte_count, "reserve")
        self._remaining_bytes = min(counter.limit for counter in charged)
        if self._is_released:
            self._budgets.refund_usage(self._counters, byte_count)
        else:
            self.reserved_bytes += byte_count

    def check_reserved(self, total_bytes: int) -> None:
        if total_bytes > self.reserved_bytes:
            raise self._counters[0].create_refusal()

    def release_unused(self, sent_bytes: int) -> None:
        self._is_released = True
        if (unused_bytes := self.reserved_bytes - max(sent_bytes, self._declared_bytes)) > 0:
            self._budgets.refund_usage(self._counters, unused_bytes)
