"""Parses YAML as kubectl does, with resource limits, and keeps the line number of each field."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import yaml

from outgate.loader.yaml_dialect import KubectlLoader
from outgate.policy.findings import SpecPath

MAX_FILE_BYTES = 8 * 2**20
"""Limit: A YAML file of policies or test cases. Beyond it, the file is invalid."""
MAX_DEPTH = 64
"""Limit: Nesting levels in a YAML file. Beyond it, the file is invalid."""
MAX_VALUES = 1_000_000
"""Limit: Values in a YAML file, with aliases expanded. Beyond it, the file is invalid."""

_QUOTING_HINT = "quote any value that starts with * or holds { or }, and indent with spaces"


class YamlError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class DuplicateKeyError(YamlError):
    """A mapping sets one key twice. `line` is that of the second occurrence."""


@dataclass(frozen=True)
class YamlDocument:
    """One YAML document."""

    value: Any
    node: yaml.Node

    def get_node(self, *steps: str | int) -> yaml.Node:
        return self._find_nodes(steps)[1]

    def get_line(self, field: SpecPath = ()) -> int:
        """Return the line number of `field` or, if it is absent, of its nearest ancestor."""
        return self._find_nodes(field)[0].start_mark.line + 1

    def _find_nodes(self, field: SpecPath) -> tuple[yaml.Node, yaml.Node]:
        key = node = self.node
        for step in field:
            if isinstance(node, yaml.MappingNode):
                key, node = _index_mapping(node).get(step, (key, key))
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
                key = node = node.value[step]
        return key, node


@lru_cache(maxsize=MAX_DEPTH)
def _index_mapping(node: yaml.MappingNode) -> dict[str | int, tuple[yaml.Node, yaml.Node]]:
    """Return a mapping's nodes by key. The result is cached, because each error causes one lookup."""
    return {key.value: (key, value) for key, value in node.value}


def parse_yaml(data: bytes | str, *, literal_scalars: bool = False) -> list[YamlDocument]:
    """Return every non-empty document, with a Kubernetes `List` expanded into its items. Raise `YamlError`.

    With `literal_scalars`, every scalar is a string, so `0123` and `no` are not converted.
    """
    if len(data) > MAX_FILE_BYTES:
        raise YamlError(1, f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it")
    documents = []
    loader = yaml.CBaseLoader(data) if literal_scalars else KubectlLoader(data)
    try:
        _validate_events(data)
        while loader.check_node() and (node := loader.get_node()):
            try:
                document = YamlDocument(loader.construct_document(node), node)
            except (ValueError, KeyError) as error:
                raise YamlError(node.start_mark.line + 1, f"a value does not fit its type ({error})") from None
            documents += _expand_list(document)
    except yaml.MarkedYAMLError as error:
        # libyaml places the end of the input on the line after the last one.
        line = min(error.problem_mark.line + 1, len(data.splitlines())) if error.problem_mark else 1
        raise YamlError(line, f"this is not valid YAML ({error.problem}); {_QUOTING_HINT}") from None
    except yaml.YAMLError:
        raise YamlError(1, "this is not text, or it holds a control character; save it as UTF-8") from None
    return [document for document in documents if document.value is not None]


def parse_config[Config](data: bytes, model: type[Config]) -> Config:
    """Decode a file of at most one document as `model`. An empty file gives the defaults. Raises `YamlError`."""
    documents = parse_yaml(data)
    if len(documents) > 1:
        raise YamlError(documents[1].get_line(), f"the file has {len(documents)} documents; merge them into one")
    try:
        return msgspec.convert(documents[0].value if documents else {}, model)
    except msgspec.ValidationError as error:
        raise YamlError(documents[0].get_line(_parse_error_path(str(error))) if documents else 1, str(error)) from None


def _parse_error_path(message: str) -> SpecPath:
    """Return the field that a msgspec error names, as in "unknown field `x` - at `$.channels[0]`"."""
    path = message.partition(" - at `$")[2]
    steps = [name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", path)]
    return (*steps, *re.findall(r"unknown field `([^`]*)`", message))


def _expand_list(document: YamlDocument) -> list[YamlDocument]:
    value = document.value
    if isinstance(value, dict) and value.get("kind") == "List" and isinstance(value.get("items"), list):
        return [YamlDocument(*pair) for pair in zip(value["items"], document.get_node("items").value, strict=False)]
    return [document]


@dataclass
class _OpenCollection:
    """A sequence or mapping whose end event has not been parsed. `keys` is None for a sequence."""

    anchor: str | None
    start: int
    keys: set[str] | None
    children: int = 0
    height: int = 1


def _validate_events(data: bytes | str) -> None:
    """Reject duplicate keys, and check depth and size with aliases expanded, before any object is constructed."""
    value_count = 0
    anchors: dict[str | None, tuple[int, int]] = {}
    collections = [_OpenCollection(None, 0, None)]
    for event in yaml.parse(data, KubectlLoader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        height = 0
        if isinstance(event, yaml.CollectionEndEvent):
            closed = collections.pop()
            height = closed.height
            anchors[closed.anchor] = (value_count - closed.start, height)
        elif isinstance(event, yaml.NodeEvent):
            _validate_key(collections[-1], event, line)
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = (1 + len(event.value) // 64, 0)
            elif isinstance(event, yaml.CollectionStartEvent):
                anchors[event.anchor] = (1, 0)
                collections.append(
                    _OpenCollection(event.anchor, value_count, set() if type(event) is yaml.MappingStartEvent else None)
                )
            elif event.anchor not in anchors or any(collection.anchor == event.anchor for collection in collections):
                raise YamlError(line, f"*{event.anchor} names no earlier block; {_QUOTING_HINT}")
            size, height = anchors[event.anchor]
            value_count += size
        collections[-1].height = max(collections[-1].height, height + 1)
        if len(collections) + height > MAX_DEPTH:
            raise YamlError(line, f"blocks are nested more than {MAX_DEPTH} deep; flatten them")
        if value_count > MAX_VALUES:
            raise YamlError(line, f"with its aliases expanded the file has over {MAX_VALUES:,} values; split it")


def _validate_key(collection: _OpenCollection, event: yaml.NodeEvent, line: int) -> None:
    collection.children += 1
    if collection.keys is None or collection.children % 2 == 0:
        return
    if not isinstance(event, yaml.ScalarEvent):
        raise YamlError(line, f"a field's name is not plain text; {_QUOTING_HINT}")
    if event.value in collection.keys:
        raise DuplicateKeyError(line, f'"{event.value}" is set twice in one block; keep one, or merge the two')
    collection.keys.add(event.value)
