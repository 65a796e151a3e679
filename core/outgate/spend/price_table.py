"""Looks up a model's prices by its exact name: first in the policy, then in the built-in table.

`prices.tsv` is generated from genai-prices by `make prices`. Each line has an API, a Unix time from which it applies,
the names of one model, and its prices. The file is scanned for each new name, so only prices in use stay in memory.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files

import msgspec

from outgate.model.prices import ModelApi, ModelPrice

# Stands for the date in the name of a model's snapshot.
DATE_PLACEHOLDER = "-{date}"
_DATE_SUFFIX = re.compile(r"-20\d\d(-?)[01]\d\1[0-3]\d\Z")
_decode_prices = msgspec.json.Decoder(tuple[ModelPrice, ...]).decode


def remove_date(model: str) -> str:
    return _DATE_SUFFIX.sub("", model)


def override_prices(prices: Sequence[ModelPrice], overrides: Sequence[ModelPrice]) -> tuple[ModelPrice, ...]:
    models = {price.model for price in overrides}
    return *overrides, *(price for price in prices if models.isdisjoint((price.model, remove_date(price.model))))


def find_prices(overrides: Sequence[ModelPrice], api: ModelApi, model: str, now: float) -> Sequence[ModelPrice]:
    """Return the prices of each tier and input size of `model`, or none. An override replaces all of the table's."""
    undated = remove_date(model)
    for name in (model, undated):
        if prices := [price for price in overrides if price.model == name]:
            return prices
    history = _read_price_history(api, model)
    if not history and undated != model:
        history = _read_price_history(api, undated + DATE_PLACEHOLDER)
    current = next((prices for since, prices in reversed(history) if since <= now), ())
    # An override also covers the other names that the table has for its model.
    return [price for price in overrides if current and price.model == current[0].model] or current


@lru_cache(maxsize=64)
def _read_price_history(api: ModelApi, model: str) -> list[tuple[int, tuple[ModelPrice, ...]]]:
    history, prefix, name = [], f"{api}\t".encode(), model.encode(errors="replace")
    with files(__package__).joinpath("prices.tsv").open("rb") as table:
        for line in table:
            if line.startswith(prefix) and name in line:
                _, since, names, prices = line.split(b"\t")
                if name in names.split():
                    history.append((int(since), _decode_prices(prices)))
    return history
