"""Converts a query or form to a model, with errors that name the field and what it accepts."""

import re
from collections.abc import Mapping

from outgate.escaping import escape_control_characters
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import MAX_COMMENT_LENGTH
from outgate_review.web import parse_fields

_NAME_FORMAT = "a Kubernetes name: lower-case letters, digits, hyphens and dots"
_FORMATS = {
    "namespace": _NAME_FORMAT,
    "policy": _NAME_FORMAT,
    "comment": f"at most {MAX_COMMENT_LENGTH:,} characters",
    "period": "24h, 7d or 30d",
    "journal": "sessions or activity",
    "uses": "a whole number, from 0",
    "block": "a whole number, from 0",
    **dict.fromkeys(("before", "since", "until"), "a time, in seconds since 1970"),
}
_FIELD_NAME = re.compile(r"(?:at `\$\.|required field `)(\w+)[^`]*`$")


def parse_values[T](values: Mapping[str, object], model: type[T]) -> T:
    try:
        return parse_fields(values, model)
    except RequestError as error:
        match = _FIELD_NAME.search(error.detail)
    if match is None:
        raise RequestError(ErrorReason.MALFORMED, "the address or form has a value that is not valid")
    raise create_value_error(match[1], values.get(match[1]), _FORMATS.get(match[1], ""))


def create_value_error(name: str, value: object, expected_format: str) -> RequestError:
    if value is None:
        return RequestError(ErrorReason.MALFORMED, f"the {name} is missing")
    detail = f'"{escape_control_characters(str(value)[:64])}" is not a valid value for "{name}"'
    return RequestError(ErrorReason.MALFORMED, f"{detail}; give {expected_format}" if expected_format else detail)
