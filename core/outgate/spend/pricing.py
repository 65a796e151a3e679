"""Converts tokens to cost: the most that a call may cost, and what its reported usage did."""

import math
from collections.abc import Sequence
from decimal import Decimal

from outgate.model.prices import Dollars, ModelPrice, parse_dollars
from outgate.model_usage import ModelCall, ModelUsage
from outgate.reasons import ActionRefusedError, Reason
from outgate.spend.price_table import find_prices, remove_date
from outgate.spend.reports import TokenCounts

# The name under which metrics and review count a model without a price. No other name comes from the agent.
UNLISTED_MODEL = "other"
# A tier that costs less than the standard one, whose price is used if it has none.
_DISCOUNTED_TIER = "flex"


class CallPricer:
    """The prices that apply to `call` at the Unix time `now`."""

    def __init__(self, overrides: Sequence[ModelPrice], call: ModelCall, now: float) -> None:
        self._overrides, self._call, self._now = overrides, call, now

    def _find_prices(self, model: str, tier: str) -> list[ModelPrice]:
        prices = find_prices(self._overrides, self._call.api, model, self._now)
        matches = [price for price in prices if price.tier == tier]
        return self._find_prices(model, "") if tier == _DISCOUNTED_TIER and not matches else matches

    def check_priced(self) -> None:
        """Raise `ActionRefusedError` unless each model of the call has a price in the requested tier."""
        tier = self._call.tier
        for model in self._call.models:
            if not self._find_prices(model, tier):
                subject = f"The model {model!a}" + (f" in the tier {tier!a}" if tier else "")
                raise ActionRefusedError(
                    Reason.UNPRICED_MODEL,
                    f"{subject} has no price, so a cost budget cannot count it. Add it to the policy's prices.",
                )

    def compute_upper_bound(self) -> ModelUsage:
        """Return the usage if every model used all its tokens, at its highest rates. A provider may change the tier."""
        call, microdollars = self._call, Decimal(0)
        for model in call.models:
            prices = [*self._find_prices(model, call.tier), *self._find_prices(model, "")]
            prices = [price for price in prices if price.above < call.max_input] or prices
            input_rates = ((p.input, p.cache_write, p.cache_write_long, p.audio_input) for p in prices)
            output_rates = ((price.output, price.media_output) for price in prices)
            for count, rates in ((call.max_input, input_rates), (call.max_output, output_rates)):
                microdollars += count * max((parse_dollars(rate or 0) for row in rates for rate in row), default=0)
        count = len(call.models)
        return ModelUsage(
            input=call.max_input * count, output=call.max_output * count, microdollars=math.ceil(microdollars)
        )

    def price_usage(self, parts: Sequence[TokenCounts], tier: str | None, *, estimated: bool) -> tuple[ModelUsage, str]:
        """Return the sum of `parts`, and the listed name of the last one's model. `tier` is the reported one."""
        tier = self._call.tier if tier is None else tier
        prices = [self._select_price(part, tier) for part in parts]
        costs = [_compute_cost(part, price) for part, price in zip(parts, prices, strict=True) if price]
        usage = ModelUsage(
            model=parts[-1].model or self._call.models[0],
            input=sum(part.input for part in parts),
            output=sum(part.output for part in parts),
            cached=sum(part.cached for part in parts),
            cache_write=sum(part.cache_write for part in parts),
            reasoning=sum(part.reasoning for part in parts),
            tier=tier,
            microdollars=math.ceil(sum(costs)) if costs else None,
            estimated=estimated,
        )
        return usage, prices[-1].model if prices[-1] else UNLISTED_MODEL

    def _select_price(self, part: TokenCounts, tier: str) -> ModelPrice | None:
        """The requested name comes before the reported one, which an override of the requested name may not cover."""
        models = self._call.models
        requested = next((model for model in models if remove_date(model) == remove_date(part.model)), models[0])
        for model in (requested, part.model):
            if prices := self._find_prices(model, tier) or self._find_prices(model, self._call.tier):
                applicable = [price for price in prices if price.above < part.input]
                return max(applicable, key=_get_threshold) if applicable else min(prices, key=_get_threshold)
        return None


def _get_threshold(price: ModelPrice) -> int:
    return price.above


def _compute_cost(counts: TokenCounts, price: ModelPrice) -> Decimal:
    """Return microdollars, which are tokens times dollars for a million."""

    def select_rate(*rates: Dollars | None) -> Decimal:
        return parse_dollars(next(rate for rate in rates if rate is not None))

    uncached = max(counts.input - counts.cached - counts.cache_write, 0)
    audio, media = min(counts.audio_input, uncached), min(counts.media_output, counts.output)
    long_write = min(counts.cache_write_long, counts.cache_write)
    return (
        (uncached - audio) * select_rate(price.input)
        + audio * select_rate(price.audio_input, price.input)
        + counts.cached * select_rate(price.cached, price.input)
        + (counts.cache_write - long_write) * select_rate(price.cache_write, price.input)
        + long_write * select_rate(price.cache_write_long, price.cache_write, price.input)
        + (counts.output - media) * select_rate(price.output)
        + media * select_rate(price.media_output, price.output)
        + counts.searches * 1000 * select_rate(price.searches)
    )
