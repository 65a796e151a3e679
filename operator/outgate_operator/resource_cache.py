"""The replica's in-memory caches of ceilings, presets and namespace labels. No I/O."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from outgate.loader.ceilings import Ceiling, load_ceiling
from outgate.loader.shared_presets import load_preset
from outgate.model.ceiling import CEILING_KIND, LabelSelector
from outgate.policy.findings import PolicyError
from outgate.policy.validation import convert_to_model
from outgate.presets.shared import SharedPreset
from outgate_operator.pods.pod_spec import Json, get_object


def get_revision(raw: Json) -> int:
    return int(raw["metadata"]["resourceVersion"])


class ResourceCache[Value]:
    """The result of `parse_object` for each object of one cluster-scoped kind, by name.

    `on_change` is called with the name when that result changes or the object is deleted. `objects` has each
    object's status, `resourceVersion` and `generation`.
    """

    def __init__(
        self, parse_object: Callable[[Json], Value], on_change: Callable[[str], None], ttl_seconds: float
    ) -> None:
        self.values: dict[str, Value] = {}
        self.objects: dict[str, Json] = {}
        self.revision = 0
        self._parse_object, self._on_change, self._ttl_seconds = parse_object, on_change, ttl_seconds
        self._stale_at = 0.0

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self._stale_at

    def matches_revisions(self, objects: Iterable[Json]) -> bool:
        return {name: get_revision(raw) for name, raw in self.objects.items()} == {
            raw["metadata"]["name"]: get_revision(raw) for raw in objects
        }

    def replace_all(self, objects: list[Json], revision: int) -> None:
        for raw in objects:
            self.update_object(raw)
        for name in self.values.keys() - {raw["metadata"]["name"] for raw in objects}:
            self.delete_object({"metadata": {"name": name}})

    def mark_fresh(self, revision: int) -> None:
        self.revision = revision
        self._stale_at = time.monotonic() + self._ttl_seconds

    def update_object(self, raw: Json) -> None:
        name, value = raw["metadata"]["name"], self._parse_object(raw)
        metadata = {field: raw["metadata"].get(field) for field in ("resourceVersion", "generation")}
        self.objects[name] = {"metadata": metadata, "status": raw.get("status")}
        if name not in self.values or self.values[name] != value:
            self.values[name] = value
            self._on_change(name)

    def delete_object(self, raw: Json) -> None:
        name = raw["metadata"]["name"]
        self.objects.pop(name, None)
        self.values.pop(name, None)
        self._on_change(name)


class CeilingEntry(NamedTuple):
    """A parsed ceiling, or its `error`. If the selector is invalid too, the entry selects every namespace."""

    selector: LabelSelector
    ceiling: Ceiling | None
    error: str = ""

    @classmethod
    def parse(cls, raw: Json) -> CeilingEntry:
        name = raw["metadata"].get("name", "")
        selector = LabelSelector()
        try:
            selector = convert_to_model(get_object(raw, "spec").get("namespaceSelector", {}), LabelSelector)
            return cls(selector, load_ceiling(name, raw.get("spec")))
        except PolicyError as error:
            return cls(selector, None, f'the {CEILING_KIND} "{name}" is not valid: {error}')


def parse_preset(raw: Json) -> SharedPreset | None:
    """Return None for an invalid preset, which makes the policies that use it invalid."""
    try:
        return load_preset(raw["metadata"]["name"], raw.get("spec"))
    except PolicyError:
        return None


def get_labels(namespace: Json) -> Mapping[str, str]:
    return get_object(namespace, "metadata", "labels")
