"""The chart's values, from its schema's descriptions and its defaults."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from docs.generator.markdown import format_table

CHART = Path(__file__).parents[2] / "charts/outgate"


def list_values(schema: dict[str, Any], defaults: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield a row for each value that has a description. Raise `KeyError` for a leaf without one."""
    for name, field in schema["properties"].items():
        default = defaults.get(name)
        if "description" in field:
            is_empty = default in (None, "", [], {})
            yield f"`{prefix}{name}`", "" if is_empty else f"`{json.dumps(default)}`", field["description"]
        else:
            yield from list_values(field, default or {}, f"{prefix}{name}.")


def generate_page() -> Iterator[str]:
    yield "# Chart values"
    yield (
        "An unknown value is an error. A sidecar keeps the values that its pod was admitted with, except `lease` and "
        "`upstreamProxyLogin`."
    )
    schema = json.loads((CHART / "values.schema.json").read_text())
    yield format_table(
        ("Value", "Default", "Meaning"), list_values(schema, yaml.safe_load((CHART / "values.yaml").read_text()))
    )
