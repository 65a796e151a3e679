"""The base classes of presets."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar

from outgate.model.base import Model, constrain_format

RawMapping = dict[str, Any]
BasePath = Annotated[
    str, constrain_format(r"^(/[A-Za-z0-9_~+@-][A-Za-z0-9._~+@-]*)*/?$", 256, "a path with no wildcard, as in /api/v3")
]


class Preset(Model, frozen=True, kw_only=True):
    """A preset, whose fields are the parameters of `with`. If `hosts` is empty, the policy must list them.

    A refusal ends with `hint`, which names the settings that permit more. `additions` is what a version adds to v1.
    """

    hosts: ClassVar[tuple[str, ...]] = ()
    hint: ClassVar[str] = ""
    additions: ClassVar[str] = ""

    def generate_rules(self) -> Iterator[RawMapping]:
        """Yield rules as decoded YAML. The first gets the entry's name, and the others get `ENTRY-NAME`."""
        raise NotImplementedError

    def generate_redirect_rules(self, hosts: Sequence[str]) -> Iterator[RawMapping]:
        """Yield rules for other hosts that `hosts` redirect to. They get neither the entry's credential nor its CA."""
        yield from ()


class BasePathPreset(Preset, frozen=True, kw_only=True):
    """A preset for a service that may be mounted under a path prefix."""

    base_path: BasePath = ""

    def prefix_paths(self, paths: str, roots: Iterable[str] = ("",)) -> list[str]:
        """Return `basePath + root + path` for each of `roots` and each of the space-separated `paths`."""
        return [f"{self.base_path.rstrip('/')}{root}{path}" for root in roots for path in paths.split()]


def build_closed_schema(properties: RawMapping, description: str, required: Iterable[str] = ()) -> RawMapping:
    """Return the JSON Schema of an object with no keys other than `properties`."""
    schema = {"description": description, "type": "object", "properties": properties, "additionalProperties": False}
    return {**schema, "required": list(required)} if required else schema
