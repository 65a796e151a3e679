"""The session's model usage by hour and model, which review shows without reading any record."""

import secrets

from outgate.model_usage import ModelUsage, UsageTotals, sum_totals
from outgate.wire.shared_state import MAX_USAGE_ROWS, ModelUsageRow

_HOUR_SECONDS = 3600


class HourlyModelUsage:
    """Rows are cumulative, so one can be sent twice. Each process has its own `run`, so a restart resets none."""

    def __init__(self) -> None:
        self._run = secrets.token_hex(8)
        self._totals: dict[tuple[int, str], UsageTotals] = {}
        self._unsent_keys: set[tuple[int, str]] = set()

    def add_usage(self, model: str, usage: ModelUsage, now: float) -> None:
        key = int(now // _HOUR_SECONDS * _HOUR_SECONDS), model
        self._totals[key] = sum_totals([self._totals.get(key, UsageTotals()), UsageTotals.from_usage(usage)])
        self._unsent_keys.add(key)
        if len(self._totals) > MAX_USAGE_ROWS:
            del self._totals[oldest_key := min(self._totals)]
            self._unsent_keys.discard(oldest_key)

    def mark_all_unsent(self) -> None:
        self._unsent_keys = set(self._totals)

    def take_unsent_rows(self) -> tuple[ModelUsageRow, ...]:
        keys, self._unsent_keys = self._unsent_keys, set()
        return tuple(ModelUsageRow(self._run, *key, self._totals[key]) for key in keys)
