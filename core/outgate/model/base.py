"""The base struct, enums and constrained types of the policy model."""

import re
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta


class Model(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    """A user-written block of YAML. An unknown field is an error."""


class Effect(StrEnum):
    ALLOW = "allow"
    APPROVE = "approve"
    DENY = "deny"


class Class(StrEnum):
    """The risk of an action, in ascending order."""

    READ = "read"
    WRITE = "write"
    DISCLOSE = "disclose"
    DESTRUCTIVE = "destructive"

    @property
    def rank(self) -> int:
        return _RANKS[self]


_RANKS = {class_: rank for rank, class_ in enumerate(Class)}


def constrain_format(pattern: str, max_length: int, form: str) -> Meta:
    """Return the constraint for a string format. A validation error ends with "write `form`"."""
    return Meta(pattern=pattern, max_length=max_length, extra={"form": form})


MAX_NAME_LENGTH = 63
"""Limit: Characters in the name of a policy, rule, credential or label. Beyond it, the policy is invalid."""

Name = Annotated[
    str,
    constrain_format(
        r"^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$", MAX_NAME_LENGTH, "letters, digits and dashes, as in read-issues"
    ),
]
Duration = Annotated[
    str, constrain_format(r"^([0-9]{1,6}(ms|s|m|h|d))+$", 32, "a number and a unit, as in 25s, 15m or 1h30m")
]

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(duration: Duration) -> float:
    return sum(int(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(r"(\d+)(\D+)", duration))


def doc(description: str) -> Meta:
    """Return the metadata that `kubectl explain` shows for a field."""
    return Meta(description=description)
