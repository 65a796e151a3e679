"""The first line of a card, and the evidence that a protocol can add to it."""

import json
from collections.abc import Callable, Collection, Mapping
from itertools import islice
from typing import Any, NamedTuple

import msgspec

MAX_HEADLINE_ARGUMENTS = 4
"""Limit: Arguments in a card's first line. Further ones are counted, and shown only in the body."""
MAX_HEADLINE_VALUE_LENGTH = 48
"""Limit: Characters of one argument in a card's first line. A longer value is truncated."""
_MAX_OPERATION_LENGTH = 200
_MAX_RANKED_ARGUMENTS = 256
# Masking reads this far past the truncation, so that it finds a secret that the truncation would split.
_MASKED_LENGTH = 16384


class Headline(NamedTuple):
    """`operation` is a tool, route, command or statement, with its host. `arguments` are JSON values, not truncated."""

    operation: str
    arguments: Mapping[str, Any] = {}


class Evidence(msgspec.Struct, frozen=True):
    """Text of several lines that shows an action's effect, such as a diff. An approval is not bound to it."""

    title: str
    text: str


def format_headline(headline: Headline, guarded_values: Collection[str], mask: Callable[[bytes], bytes]) -> str:
    """Return one line. Guarded arguments come first and then short ones, so that filler cannot displace a recipient."""

    def truncate(text: str, max_length: int) -> str:
        masked = mask(text[:_MASKED_LENGTH].encode(errors="backslashreplace")).decode(errors="replace")
        return masked if len(masked) <= max_length else f"{masked[: max_length - 1]}…"

    arguments = [
        (name, json.dumps(value, ensure_ascii=False, default=str))
        for name, value in islice(headline.arguments.items(), _MAX_RANKED_ARGUMENTS)
    ]
    arguments.sort(
        key=lambda argument: (
            not any(value in argument[1][:_MASKED_LENGTH] for value in islice(guarded_values, 16)),
            len(argument[1]) > MAX_HEADLINE_VALUE_LENGTH,
        )
    )
    shown = [
        f"{truncate(name, MAX_HEADLINE_VALUE_LENGTH)}={truncate(text, MAX_HEADLINE_VALUE_LENGTH)}"
        for name, text in arguments[:MAX_HEADLINE_ARGUMENTS]
    ]
    if omitted_count := len(headline.arguments) - len(shown):
        shown.append(f"and {omitted_count} more")
    operation = truncate(headline.operation, _MAX_OPERATION_LENGTH)
    return f"{operation} ({', '.join(shown)})" if shown else operation
