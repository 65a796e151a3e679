"""What a model call may use, and what it did use. Field names of `ModelUsage` and `UsageTotals` are serialized."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from outgate.model.prices import ModelApi

# What a budget of model calls counts. Cost is in millionths of a US dollar.
SpendUnit = Literal["tokens", "cost"]
UsageCount = Annotated[int, Meta(ge=0, lt=2**53)]


class ModelCall(msgspec.Struct, frozen=True):
    """A metered request. `models` has the requested model, then each fallback or advisor. It is empty for a poll.

    `max_input` and `max_output` bound the tokens of one model. `stream_options` is set if the request must be sent with
    that value, because its stream would otherwise have no usage.
    """

    api: ModelApi
    models: tuple[str, ...] = ()
    tier: str = ""
    body_bytes: int = 0
    max_input: int = 0
    max_output: int = 0
    is_background: bool = False
    stream_options: dict[str, Any] | None = None


class ModelUsage(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The tokens of one call. `input` includes `cached` and `cache_write`, and `output` includes `reasoning`.

    `microdollars` is None if the model has no price. `estimated` is set if the provider did not report every count.
    """

    model: str = ""
    input: int = 0
    output: int = 0
    cached: int = 0
    cache_write: int = 0
    reasoning: int = 0
    tier: str = ""
    microdollars: int | None = None
    estimated: bool = False

    def get_amount(self, unit: SpendUnit | None) -> int:
        return self.input + self.output if unit == "tokens" else self.microdollars or 0


class UsageTotals(msgspec.Struct, frozen=True):
    """The sum of some calls' usage. `unpriced` counts the calls that `microdollars` leaves out."""

    calls: UsageCount = 0
    input: UsageCount = 0
    output: UsageCount = 0
    cached: UsageCount = 0
    reasoning: UsageCount = 0
    microdollars: UsageCount = 0
    unpriced: UsageCount = 0

    @classmethod
    def from_usage(cls, usage: ModelUsage) -> UsageTotals:
        cost = usage.microdollars
        return cls(1, usage.input, usage.output, usage.cached, usage.reasoning, cost or 0, int(cost is None))


def sum_totals(totals: Iterable[UsageTotals]) -> UsageTotals:
    return UsageTotals(*map(sum, zip(*map(msgspec.structs.astuple, totals), strict=True)))
