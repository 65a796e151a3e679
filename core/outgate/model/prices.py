"""The prices of models. A policy, a ceiling and the built-in table all use `ModelPrice`."""

from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta

from outgate.model.base import Model, constrain_format, doc

ModelApi = Literal["anthropic", "openai", "gemini", "bedrock"]
ModelName = Annotated[str, constrain_format(r"^[A-Za-z0-9][A-Za-z0-9._:/@-]*$", 256, "a model's exact name")]
Dollars = (
    Annotated[str, constrain_format(r"^[0-9]{1,9}([.][0-9]{1,12})?$", 22, 'US dollars with no symbol, as in "5.00"')]
    | Annotated[float, Meta(ge=0, lt=1e9)]
)
MICRODOLLARS_PER_DOLLAR = 10**6


def parse_dollars(amount: Dollars) -> Decimal:
    return Decimal(str(amount))


def format_microdollars(amount: int) -> str:
    """Return `amount` in dollars, with two decimals, or more if it is less than a cent."""
    dollars = amount / MICRODOLLARS_PER_DOLLAR
    return f"${dollars:.6f}".rstrip("0") if 0 < dollars < 0.01 else f"${dollars:,.2f}"


class ModelPrice(Model, frozen=True):
    model: Annotated[ModelName, doc("The name that a call gives. It also covers that name with a date after it.")]
    input: Annotated[Dollars, doc("US dollars for a million input tokens.")]
    output: Annotated[Dollars, doc("US dollars for a million output tokens, which include reasoning.")]
    tier: Annotated[str, doc("A service tier or speed, such as priority or fast. Default: the standard one.")] = ""
    above: Annotated[int, Meta(ge=0), doc("Applies to a call with more input tokens than this.")] = 0
    cached: Annotated[Dollars | None, doc("For input that is read from the cache. Default: as input.")] = None
    cache_write: Annotated[Dollars | None, doc("For input that is written to the cache. Default: as input.")] = None
    cache_write_long: Annotated[
        Dollars | None, doc("For input that is cached for an hour. Default: as cacheWrite.")
    ] = None
    audio_input: Annotated[Dollars | None, doc("For audio input. Default: as input.")] = None
    media_output: Annotated[Dollars | None, doc("For audio or image output. Default: as output.")] = None
    searches: Annotated[Dollars, doc("US dollars for a thousand web searches by the provider.")] = "0"
