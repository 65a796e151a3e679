"""Comparison of single fields, by tables that say in which direction a field permits more."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from outgate.model.base import parse_duration
from outgate.model.containment import parse_size

type Fields = dict[str, Any]
type Verdict = Literal["widened", "unknown"]
# Takes the baseline's value and the candidate's, which differ. None stands for the default. Returns None if it is safe.
type Comparator = Callable[[Any, Any], Verdict | None]


class FieldChange(NamedTuple):
    verdict: Verdict
    field: str
    baseline: Any
    candidate: Any


def flatten_fields(model: msgspec.Struct, prefix: str = "") -> Fields:
    """Return the fields that differ from their defaults, by dotted name. A block with none has the value `{}`."""
    fields: Fields = {}
    for name, value in msgspec.to_builtins(model).items():
        block = getattr(model, model.__struct_fields__[model.__struct_encode_fields__.index(name)])
        if isinstance(block, msgspec.Struct) and value:
            fields |= flatten_fields(block, f"{prefix}{name}.")
        else:
            fields[prefix + name] = value
    return fields


def compare_fields(baseline: Fields, candidate: Fields, table: Mapping[str, Comparator]) -> Iterator[FieldChange]:
    """Yield each field by which `candidate` may permit more. One that `table` lacks is unknown if it differs."""
    for field in sorted(baseline.keys() | candidate.keys()) if baseline != candidate else ():
        before, after = baseline.get(field), candidate.get(field)
        if before != after and (verdict := table[field](before, after) if field in table else "unknown"):
            yield FieldChange(verdict, field, before, after)


def ignore_change(baseline: Any, candidate: Any) -> None:
    return None


def compare_permissions(baseline: Any, candidate: Any) -> Verdict | None:
    """Compare lists in which each item permits something."""
    return "widened" if any(item not in (baseline or ()) for item in candidate or ()) else None


def compare_restrictions(baseline: Any, candidate: Any) -> Verdict | None:
    """Compare lists in which each item restricts something."""
    return compare_permissions(candidate, baseline)


def order_by(get_extent: Callable[[Any], float]) -> Comparator:
    """Return a comparator for a field that permits more as `get_extent` of its value grows."""
    return lambda baseline, candidate: "widened" if get_extent(candidate) > get_extent(baseline) else None


def order_values(*values: object) -> Comparator:
    """Return a comparator for a field whose `values` are listed from the strictest. Any other value is unknown."""
    compare = order_by(values.index)
    return lambda baseline, candidate: (
        compare(baseline, candidate) if baseline in values and candidate in values else "unknown"
    )


compare_permitting_flags = order_values(None, True)
compare_restricting_flags = order_values(True, None)
compare_maximums = order_by(lambda value: math.inf if value is None else parse_size(value))


def order_durations(default_seconds: float) -> Comparator:
    return order_by(lambda value: default_seconds if value is None else parse_duration(value))
