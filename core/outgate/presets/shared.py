"""Presets that an admin defines as `ClusterAgentPreset` objects, and the substitution of their parameters."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import Annotated, Any

import msgspec

from outgate.model.base import constrain_format
from outgate.model.preset import PRESET_KIND, PresetParameter, PresetSpec
from outgate.model.rule import RuleSpec
from outgate.policy.findings import Finding, FindingCollector, PolicyError
from outgate.policy.validation import convert_to_model

MAX_PARAMETER_LENGTH = 256
"""Limit: Characters in a value of a `ClusterAgentPreset`'s parameter. Beyond it, the policy is invalid."""
MAX_ITEM_EXPANSIONS = 1000
"""Limit: Values that one item of a `ClusterAgentPreset` expands to. Beyond it, the policy is invalid."""

SHARED_PRESET_HINT = f"(a command reads a {PRESET_KIND} from --presets FILE)"

_REFERENCE = re.compile(r"\{with\.([^{}]*)\}")

type SharedPresets = Mapping[str, SharedPreset]


@dataclass(frozen=True)
class SharedPreset:
    name: str
    spec: PresetSpec

    @cached_property
    def _arguments_model(self) -> type[msgspec.Struct]:
        """A model of `with`, so that its errors are like those of a built-in preset."""
        fields: list[Any] = [
            (name, get_parameter_type(parameter), *(() if parameter.default is None else (parameter.default,)))
            for name, parameter in self.spec.parameters.items()
        ]
        return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)

    def substitute_arguments(self, arguments: Mapping[str, Any] | None, report: FindingCollector) -> PresetSpec:
        """Return the spec with each `{with.NAME}` replaced. Raise `PolicyError`, with paths below `report`."""
        values = msgspec.structs.asdict(convert_to_model(arguments or {}, self._arguments_model, report))
        try:
            return self.substitute_values(values)
        except ValueError as error:
            raise PolicyError([Finding(report.field, str(error))]) from None

    def substitute_values(self, values: Mapping[str, str | tuple[str, ...]]) -> PresetSpec:
        """`values` has a validated value for each parameter. Raise `ValueError`."""
        template = msgspec.json.decode(msgspec.json.encode(msgspec.structs.replace(self.spec, parameters={})))
        return msgspec.convert(_substitute(template, values), PresetSpec)


def validate_shared_hosts(entry: RuleSpec, spec: PresetSpec, report: FindingCollector) -> None:
    """A ceiling accepts the classes that a preset states, and they hold only for the preset's own hosts."""
    if spec.hosts and not set(entry.hosts) <= set(spec.hosts):
        report.for_field("hosts").add_error(f"the preset is only for {', '.join(spec.hosts[:5])}; remove hosts")


def get_parameter_type(parameter: PresetParameter) -> Any:
    form = f"text that matches {parameter.pattern}"
    value_type: Any = Annotated[str, constrain_format(rf"\A(?:{parameter.pattern})\Z", MAX_PARAMETER_LENGTH, form)]
    # An empty list would remove a restriction such as `paths`.
    return Annotated[tuple[value_type, ...], msgspec.Meta(min_length=1)] if parameter.list else value_type


def _substitute(template: Any, values: Mapping[str, str | tuple[str, ...]]) -> Any:
    match template:
        case dict():
            return {key: _substitute(item, values) for key, item in template.items()}
        case list():
            return [
                result
                for item in template
                for result in (_expand_text(item, values) if isinstance(item, str) else [_substitute(item, values)])
            ]
        case str():
            for name in _REFERENCE.findall(template):
                if isinstance(values.get(name), tuple):
                    raise ValueError(f'"{name}" is a list, so {{with.{name}}} can only be in an item of a list')
            return next(_expand_text(template, values))
    return template


def _expand_text(text: str, values: Mapping[str, str | tuple[str, ...]]) -> Iterator[str]:
    """Yield `text` for each combination of the values that it names."""
    names = list(dict.fromkeys(_REFERENCE.findall(text)))
    if unknown := [name for name in names if name not in values]:
        raise ValueError(f'"{unknown[0]}" is not a parameter; define it under parameters')
    choices = [(value,) if isinstance(value := values[name], str) else value for name in names]
    if prod(map(len, choices)) > MAX_ITEM_EXPANSIONS:
        raise ValueError(f'"{text}" would expand to over {MAX_ITEM_EXPANSIONS} values; give fewer')
    fragments = _REFERENCE.split(text)
    for combination in product(*choices):
        chosen = dict(zip(names, combination, strict=True))
        yield "".join(chosen[fragment] if index % 2 else fragment for index, fragment in enumerate(fragments))
