"""Matching of a value as a complete token in trusted text. A substring match would vouch for too much."""

import re
from collections.abc import Iterator

from outgate.task import Task

_OPENING_DELIMITERS = " \t\r\n\"'`([{<,;=\u201c\u2018"
_CLOSING_DELIMITERS = "\"'`)]}>,;\u201d\u2019"
# A period ends a token only before a delimiter: bob@corp.com is not a token of bob@corp.com.au.
_TOKEN_END = re.compile(
    rf"[.:!?]*+(?:\s|\Z)|[.!?]*+(?!(?<=\d),\d)(?!(?<=\w)['\u2019]\w(?!\b))[{re.escape(_CLOSING_DELIMITERS)}]"
)
_AMOUNT = re.compile(r"([0-9]+)(?:\.([0-9]+))?")
_NUMBER_PREFIXES = ("", "#", "$", "\u20ac", "\u00a3", "\u00a5")
_TOKEN = re.compile(f"[^{re.escape(_OPENING_DELIMITERS + _CLOSING_DELIMITERS)}]+")


def is_token_in(value: str, text: str) -> bool:
    index = text.find(value)
    while index >= 0:
        if _is_token_start(text, index) and _TOKEN_END.match(text, index + len(value)):
            return True
        index = text.find(value, index + 1)
    return False


def _is_token_start(text: str, index: int) -> bool:
    before = text[max(0, index - 2) : index]
    if not before:
        return True
    # No token starts at the 000 of 1,000, or at the brien@corp.com of o'brien@corp.com.
    inside = (
        len(before) == 2
        and before[0].isalnum()
        and (before[1] in "'\u2019" or (before[1] == "," and before[0].isdigit()))
    )
    return before[-1] in _OPENING_DELIMITERS and not inside


def is_in_task(value: str, task: Task) -> bool:
    texts = (task.summary, task.principal, *map(str, task.params.values()))
    return any(is_token_in(variant, text) for variant in get_number_variants(value) for text in texts)


def get_number_variants(value: str) -> list[str]:
    """Return the formats of a number in prose, such as #42 for 42 and $98.70 for 98.7."""
    if number := _AMOUNT.fullmatch(value):
        with_cents = f"{number[1]}.{number[2] or '':0<2}"
        return [prefix + digits for prefix in _NUMBER_PREFIXES for digits in {value, with_cents}]
    return [value]


def split_tokens(field: str) -> Iterator[str]:
    """Yield the values that `field` vouches for: itself, and each complete token in it."""
    yield field
    for match in _TOKEN.finditer(field):
        token = match[0].rstrip(".:!?")
        if (
            token
            and token != field
            and _is_token_start(field, match.start())
            and _TOKEN_END.match(field, match.start() + len(token))
        ):
            yield token
