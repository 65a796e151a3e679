"""Validates decoded YAML against a model. Unlike `msgspec.convert`, it reports every error, each with a fix."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from outgate.policy.findings import FindingCollector, PolicyError

_SCALARS: dict[type[inspect.Type], tuple[tuple[type, ...], str]] = {
    inspect.StrType: ((str,), "text"),
    inspect.IntType: ((int,), "a whole number"),
    inspect.FloatType: ((int, float), "a number"),
    inspect.BoolType: ((bool,), "true or false"),
}
_get_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def convert_to_model[Shape](raw: object, model: type[Shape], report: FindingCollector | None = None) -> Shape:
    """Validate `raw` and convert it to `model`. Raise `PolicyError`, with paths below the field of `report`."""
    report = FindingCollector(field=report.field if report else ())
    try:
        msgspec.json.encode(raw)
    except TypeError, ValueError, RecursionError:
        report.add_error("the value cannot be encoded as JSON, as with a lone surrogate; remove it")
        raise PolicyError(report.findings) from None
    validated = _validate_value(raw, _get_type_info(model), report)
    if not report.findings:
        try:
            return msgspec.convert(validated, model)
        except msgspec.ValidationError as error:
            report.add_error(str(error))
    raise PolicyError(report.findings)


def suggest_correction(word: str, choices: Iterable[str]) -> str:
    """Return a hint that names the closest of `choices` to `word`, or lists them all."""
    choices_by_lowercase = {name.lower(): name for name in choices}
    close_matches = get_close_matches(word[:64].lower(), choices_by_lowercase, n=1, cutoff=0.7)
    return (
        f'did you mean "{choices_by_lowercase[close_matches[0]]}"?'
        if close_matches
        else f"use one of {', '.join(choices_by_lowercase.values())}"
    )


def _format_value(value: object) -> str:
    if isinstance(value, dict | list | tuple):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= 80 else f"{text[:77]}..."


def _validate_value(value: Any, type_info: inspect.Type, report: FindingCollector, form: str | None = None) -> Any:
    match type_info:
        case inspect.Metadata():
            return _validate_value(value, type_info.type, report, (type_info.extra or {}).get("form", form))
        case inspect.AnyType():
            pass
        case _ if value is None:
            # An empty `paths:` must not come to mean every path.
            report.add_error("has no value; give it one ({} for an empty block) or remove it")
        case inspect.UnionType():
            options = [option for option in type_info.types if not isinstance(option, inspect.NoneType)]
            if len(options) == 1:
                return _validate_value(value, options[0], report, form)
            if len(options) == 2 and isinstance(options[1], inspect.CollectionType):  # One item, or a list of them.
                return _validate_value(value, options[isinstance(value, list | tuple)], report, form)
            if len(options) == 2 and isinstance(
                number_option := _strip_metadata(options[1]), inspect.IntType | inspect.FloatType
            ):
                is_number = type(value) in _SCALARS[type(number_option)][0]
                return _validate_value(value, options[is_number], report, form)
        case inspect.StructType() | inspect.DictType() if not isinstance(value, dict):
            report.add_error(f"{_format_value(value)} is not a mapping; write its fields as name: value")
        case inspect.StructType():
            return _validate_struct(value, type_info, report)
        case inspect.DictType():
            return {
                key: _validate_value(item, type_info.value_type, report.for_field(key)) for key, item in value.items()
            }
        case inspect.CollectionType() if not isinstance(value, list | tuple):
            fix = "start each item with a dash" if isinstance(value, dict) else f"write [{_format_value(value)}]"
            report.add_error(f"{_format_value(value)} is not a list; {fix}")
        case inspect.CollectionType() if len(value) < (type_info.min_length or 0):
            report.add_error(f"the list is too short; give it at least {type_info.min_length}")
        case inspect.CollectionType():
            return [
                _validate_value(item, type_info.item_type, report.for_field(index)) for index, item in enumerate(value)
            ]
        case inspect.EnumType():
            _validate_choice(value, [member.value for member in type_info.cls], report)
        case inspect.LiteralType():
            _validate_choice(value, list(type_info.values), report)
        case _ if type(type_info) in _SCALARS:
            _validate_scalar(value, type_info, report, form)
    return value


def _validate_struct(value: dict[Any, Any], type_info: inspect.StructType, report: FindingCollector) -> dict[str, Any]:
    fields = {field.encode_name: field for field in type_info.fields if not _is_compiled(field.type)}
    validated = {}
    for name, item in value.items():
        if name in fields:
            if item is not None or fields[name].default != ():
                validated[name] = _validate_value(item, fields[name].type, report.for_field(name))
        else:
            fix = suggest_correction(str(name), fields) if fields else "this block takes none, so write {}"
            report.for_field(str(name)).add_error(f"{_format_value(name)} is not a field here; {fix}")
    for name, field in fields.items():
        if field.required and name not in value:
            report.for_field(name).add_error(f'"{name}" is required; add it')
    return validated


def _strip_metadata(type_info: inspect.Type) -> inspect.Type:
    return type_info.type if isinstance(type_info, inspect.Metadata) else type_info


def _is_compiled(type_info: inspect.Type) -> bool:
    return isinstance(type_info, inspect.Metadata) and "compiled" in (type_info.extra or {})


def _validate_choice(value: object, choices: list[Any], report: FindingCollector) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        fix = (
            suggest_correction(str(value), map(str, choices))
            if str(value) not in map(str, choices)
            else "remove the quotes"
        )
        report.add_error(f"{_format_value(value)} is not a value of this field; {fix}")


def _validate_scalar(value: Any, type_info: inspect.Type, report: FindingCollector, form: str | None) -> None:
    types, noun = _SCALARS[type(type_info)]
    if type(value) not in types:
        quotable = str in types and not isinstance(value, dict | list)
        fix = f"write {form}" if form else "put it in quotes" if quotable else f"write {noun}"
        report.add_error(f"{_format_value(value)} is not {noun}; {fix}")
    elif isinstance(type_info, inspect.StrType):
        if type_info.max_length is not None and len(value) > type_info.max_length:
            report.add_error(f"{_format_value(value)} is too long; use at most {type_info.max_length} characters")
        elif type_info.pattern and (not re.search(type_info.pattern, value) or value.endswith("\n")):
            report.add_error(
                f"{_format_value(value)} is not well formed; write {form or f'text that matches {type_info.pattern}'}"
            )
    elif isinstance(type_info, inspect.IntType | inspect.FloatType):
        if type_info.ge is not None and value < type_info.ge:
            report.add_error(f"{value} is too small; use {type_info.ge} or more")
        elif type_info.le is not None and value > type_info.le:
            report.add_error(f"{value} is too large; use {type_info.le} or less")
