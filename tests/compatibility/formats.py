"""Describes each serialized format as a set of lines that do not depend on Python class names.

`python -m tests.compatibility.formats DIRECTORY` writes the descriptions, to pin the formats of a release.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from outgate import events, pod
from outgate.containment.task_tokens import TokenBlock
from outgate.model.ceiling import CeilingSpec
from outgate.model.spec import Spec
from outgate.records.entries import RecordEntry
from outgate.records.export_format import Line
from outgate.wire import feed, review, shared_state
from outgate_cli.main import main
from outgate_operator.config import OperatorConfig
from outgate_review.api import openapi
from outgate_review.config import ReviewConfig

type Schema = dict[str, Any]


def flatten_schema(schema: Schema, definitions: Schema, path: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield one line for each field's type, enum value and requirement. A tagged union's members are told by tag."""
    if reference := schema.get("$ref"):
        if (name := reference.rpartition("/")[2]) not in ancestors:
            yield from flatten_schema(definitions[name], definitions, path, (*ancestors, name))
        return
    properties = schema.get("properties", {})
    tags = [values[0] for field in properties.values() if len(values := field.get("enum", ())) == 1]
    path += f"<{tags[0]}>" if tags else ""
    children = [(path, member) for member in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]
    children += [(f"{path}.{name}", field) for name, field in properties.items()]
    children += [(f"{path}[{index}]", item) for index, item in enumerate(schema.get("prefixItems", ()))]
    children += [(f"{path}[*]", schema.get(keyword)) for keyword in ("items", "additionalProperties")]
    for child_path, child in children:
        if isinstance(child, dict):
            yield from flatten_schema(child, definitions, child_path, ancestors)
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    yield from (f"{path}.{name} is required" for name in schema.get("required", ()))
    if "type" in schema and "enum" not in schema:
        yield f"{path}: {schema['type']}"


def describe_type(annotation: Any) -> Iterator[str]:
    schema = msgspec.json.schema(annotation)
    return flatten_schema(schema, schema.get("$defs", {}), "$")


def describe_api() -> Iterator[str]:
    """Clients generated from the OpenAPI document depend on its operation ids and schema names too."""
    document = openapi.build_openapi_document()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield f"{method} {path}: {operation['operationId']}"
            yield from (f"{method} {path} takes {parameter['name']}" for parameter in operation["parameters"])
    definitions = document["components"]["schemas"]
    for name, schema in definitions.items():
        yield from flatten_schema(schema, definitions, name, tuple(definitions))


def describe_commands(command: click.Command = main, path: str = "outgate") -> Iterator[str]:
    yield path
    yield from (f"{path} {name}" for option in command.params for name in option.opts if name.startswith("-"))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from describe_commands(command.get_command(context, name), f"{path} {name}")


FORMATS: dict[str, Callable[[], Iterator[str]]] = {
    "api": describe_api,
    "ceiling": lambda: describe_type(CeilingSpec),
    "commands": describe_commands,
    "entry": lambda: describe_type(RecordEntry),
    "export": lambda: describe_type(Line),
    "feed": lambda: describe_type(feed.Envelope),
    "link-from-review": lambda: describe_type(review.FromReview | shared_state.FromReview),
    "link-from-sidecar": lambda: describe_type(review.FromSidecar | shared_state.FromSidecar),
    "operator-config": lambda: describe_type(OperatorConfig),
    "policy": lambda: describe_type(Spec),
    "record": lambda: describe_type(events.Event),
    "review-config": lambda: describe_type(ReviewConfig),
    "sidecar-settings": lambda: describe_type(pod.SidecarSettings),
    "task-token": lambda: describe_type(TokenBlock),
}

if __name__ == "__main__":
    for format_name, describe in FORMATS.items():
        Path(sys.argv[1], f"{format_name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(describe()))))
