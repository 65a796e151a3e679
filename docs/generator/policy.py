"""The fields of the custom resources, from the schemas that `kubectl explain` shows."""

from collections.abc import Iterator
from typing import Any

from docs.generator.markdown import format_table
from outgate.loader.crd import build_ceiling_crd, build_policy_crd, build_preset_crd
from outgate.model.preset import PRESET_KIND

type Schema = dict[str, Any]


def format_type(schema: Schema) -> str:
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    return f"list of {format_type(schema['items'])}" if "items" in schema else schema.get("type", "any")


def list_fields(schema: Schema, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield the path, type and description of each field below `schema`, depth first."""
    for name, field in schema.get("properties", {}).items():
        required = "Required. " if name in schema.get("required", ()) else ""
        yield f"`{prefix}{name}`", format_type(field), required + field.get("description", "")
        yield from list_fields(field.get("items", field), f"{prefix}{name}{'[]' if 'items' in field else ''}.")


def generate_page() -> Iterator[str]:
    yield "# Policy fields"
    yield "An unknown field is an error, and so is one with no value: an empty `paths:` never means every path."
    header = ("Field", "Type", "Meaning")
    for crd in (build_policy_crd(), build_ceiling_crd(), build_preset_crd()):
        spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
        sections = {
            name: field for name, field in spec["properties"].items() if "properties" in field.get("items", field)
        }
        simple_fields = {name: field for name, field in spec["properties"].items() if name not in sections}
        yield f"## {crd['spec']['names']['kind']}"
        yield spec["description"]
        yield format_table(header, list_fields(spec | {"properties": simple_fields}))
        for name, field in sections.items():
            if (crd["spec"]["names"]["kind"], name) == (PRESET_KIND, "http"):
                yield "`http` is a list of rules, with the fields of a policy's `http`."
                continue
            yield f"### `{name}`"
            yield f"{'A list. ' if 'items' in field else ''}{field.get('description', '')}"
            yield format_table(header, list_fields(field.get("items", field)))
