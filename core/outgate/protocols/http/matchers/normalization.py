"""Normalization of names and keys, to detect the variants that some server treats as equal."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any
from unicodedata import normalize

from outgate.policy.globs import translate_name_pattern
from outgate.reasons import ActionRefusedError, Reason

_SEPARATOR = re.compile(r"(?<=[^\W_])[-_. ]+(?=[^\W_])|\[.*|\0.*", re.DOTALL)


def _normalize_case(text: str) -> str:
    # Convert to upper case first, so that the Turkish dotless and dotted i fold as they do in Java.
    return normalize("NFKC", text).strip().upper().casefold().replace("\u0307", "")


def normalize_key(key: str) -> str:
    """Normalize `key`: Go ignores case, protobuf JSON equates a_b with aB, and PHP and Rails a[] with a."""
    return key.lower() if key.isascii() and key.isalnum() else _SEPARATOR.sub("", _normalize_case(key))


def get_root_name(parameter: str) -> str:
    """The top-level key that frameworks derive from `a[b]`, `a.b` or `[a]`."""
    return re.split(r"[\[\].]", parameter.lstrip("[] "), maxsplit=1)[0]


class NamePatterns:
    """Name patterns in which `*` matches any text. With `normalized`, case is ignored and `-` equals `_`."""

    def __init__(self, patterns: Iterable[str], *, normalized: bool) -> None:
        self._normalize: Callable[[str], str] = (
            (lambda name: _normalize_case(name).replace("-", "_")) if normalized else str
        )
        self._regex = re.compile(
            "|".join(["(?!)", *(translate_name_pattern(self._normalize(pattern)) for pattern in patterns)]), re.DOTALL
        )

    def __contains__(self, name: str) -> bool:
        return self._regex.fullmatch(self._normalize(name)) is not None


class KeySet:
    """The keys that a rule evaluates."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        self._names_by_normalized_key: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._names):
            self._names_by_normalized_key[normalize_key(name)].append(name)

    def __contains__(self, key: str) -> bool:
        """Return whether `key` equals a member after normalization."""
        return normalize_key(key) in self._names_by_normalized_key

    def generate_variants(self, value: Any, keys: Collection[str]) -> list[Any]:
        """Return copies of `value` with variant keys replaced by members. `keys` must have all of its keys."""
        variant_keys = {}
        for key in keys:
            if (matching_names := self._names_by_normalized_key.get(normalize_key(key))) and matching_names != [key]:
                variant_keys[key] = matching_names
        if not variant_keys:
            return []
        return [
            _rename_keys(
                value,
                {key: matching_names[index % len(matching_names)] for key, matching_names in variant_keys.items()},
            )
            for index in range(max(map(len, variant_keys.values())))
        ]


def _rename_keys(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_rename_keys(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {}
    for key, item in value.items():
        if (name := names.get(key, key)) in renamed:
            raise ActionRefusedError(Reason.AMBIGUOUS, f'The key "{name}" appears in two variants. Send it once.')
        renamed[name] = _rename_keys(item, names)
    return renamed


def collect_keys(value: Any) -> set[str]:
    keys: set[str] = set()
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            keys.update(item)
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return keys


def create_key_variant_error() -> ActionRefusedError:
    return ActionRefusedError(
        Reason.AMBIGUOUS,
        "A key differs from one that the rule evaluates only in case or punctuation, and servers could read it "
        "either way. Use the API's exact key.",
    )
