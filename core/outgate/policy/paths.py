"""The variants of a URL path under different servers' normalization, and the patterns that match them.

Reference: HTTP / Ambiguous paths

Servers differ on dot segments, `%2F`, `//`, backslashes, `;parameters`, double encoding, and method overrides in a
header or the query. Each interpretation is evaluated, and the request is refused with `ambiguous` unless all get the
same decision. So `/ok/../admin` fails `/ok/**`, while `/ok/a%2Fb` passes. `X-Original-URL`, `X-Rewrite-URL` and
`X-Forwarded-Host` are refused, and `CONNECT`, `TRACE` and `TRACK` are never forwarded.

A deny rule ignores case and a trailing slash. A request that misses a stricter rule only in those ways, and would fall
through to a milder one, is `ambiguous` too.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from urllib.parse import unquote

from outgate.policy.globs import DECODED_SLASH, translate_glob, validate_glob
from outgate.reasons import ActionRefusedError, Reason

MAX_PATH_VARIANTS = 32
"""Limit: Ways in which servers could interpret one path. Beyond it, the request is refused with `ambiguous`."""

# Represents a percent-encoded slash that the server treats as part of its segment.
ENCODED_SLASH = "\uf8fe"

_NEEDS_NORMALIZATION = re.compile(r"[%\\;#]|/[/.]")
_SEGMENT = re.compile(f"[/{DECODED_SLASH}][^/{DECODED_SLASH}]*")
_PARAMETER = re.compile(r"\{task\.([A-Za-z_][A-Za-z0-9_-]*)\}")

Params = tuple[tuple[str, str | int], ...]


def _percent_decode(path: str) -> str:
    return unquote(re.sub("%2[fF]", ENCODED_SLASH, path), "latin-1")


def _resolve_dots(path: str) -> str:
    segments: list[str] = []
    segment = ""
    for segment in _SEGMENT.findall(path):
        if segment[1:] == "..":
            del segments[-1:]
        elif segment[1:] != ".":
            segments.append(segment)
    return "".join(segments) + ("/" if segment[1:] in (".", "..") else "")


# Each step is applied by some servers and not by others, either before or after percent-decoding.
_NORMALIZATION_STEPS: tuple[Callable[[str], str], ...] = (
    _resolve_dots,
    lambda path: path.replace("\\", "/"),
    lambda path: re.sub(f";[^/{DECODED_SLASH}]*", "", path),
    lambda path: re.sub(f"[/{DECODED_SLASH}]{{2,}}", "/", path),
    _resolve_dots,
)
_BEFORE_DECODING = (lambda path: path.partition("#")[0], *_NORMALIZATION_STEPS)
_AFTER_DECODING = (
    _resolve_dots,
    _percent_decode,
    lambda path: path.partition("\0")[0],
    lambda path: path.replace(ENCODED_SLASH, DECODED_SLASH),
    *_NORMALIZATION_STEPS,
)


def get_path_variants(path: str) -> tuple[str, ...]:
    """Return every interpretation of `path`, the canonical one first. Raise `ActionRefusedError`."""
    if path[:1] != "/":
        raise ActionRefusedError(Reason.MALFORMED, "The request's target does not start with a slash.")
    if not _NEEDS_NORMALIZATION.search(path):
        return (path,)
    return _apply_optional_steps(map(_percent_decode, _apply_optional_steps([path], _BEFORE_DECODING)), _AFTER_DECODING)


def _apply_optional_steps(paths: Iterable[str], steps: Iterable[Callable[[str], str]]) -> tuple[str, ...]:
    variants = dict.fromkeys(paths)
    for step in steps:
        variants.update(dict.fromkeys([step(variant) for variant in variants]))
        if len(variants) > MAX_PATH_VARIANTS:
            raise ActionRefusedError(
                Reason.AMBIGUOUS, f"Servers could read this path in over {MAX_PATH_VARIANTS} ways."
            )
    return tuple(variants)


def format_variant(variant: str) -> str:
    """Return `variant` with the slash markers replaced by their usual notation."""
    return variant.replace(ENCODED_SLASH, "%2F").replace(DECODED_SLASH, "/")


def validate_path_pattern(pattern: str) -> str:
    if not pattern.startswith("/"):
        raise ValueError(f'"{pattern}" does not start with a slash; write "/{pattern}"')
    if "?" in pattern or "#" in pattern:
        raise ValueError(f'"{pattern}" contains a query or fragment; paths match the part before it')
    if "//" in pattern or "%2a" in pattern.lower():
        raise ValueError(f'"{pattern}" has an empty segment or an encoded *; write a single slash, or a wildcard')
    for segment in pattern.split("/"):
        if _percent_decode(segment) in (".", ".."):
            raise ValueError(f'"{pattern}" has a dot segment; write the path that it leads to')
        if ("{" in segment or "}" in segment) and not _PARAMETER.fullmatch(segment):
            raise ValueError(f'"{pattern}" has "{segment}"; write * or {{task.NAME}} as a whole segment')
    return validate_glob(pattern)


def to_latin1(text: str) -> str:
    """Return the UTF-8 bytes of `text` decoded as Latin-1, which is how a request's target is represented."""
    return text.encode(errors="replace").decode("latin-1")


def substitute_parameters(pattern: str, get_value: Callable[[str], str]) -> str:
    """Return `pattern` percent-decoded, with each `{task.NAME}` replaced by `get_value(NAME)`."""
    return _PARAMETER.sub(lambda match: get_value(match[1]), _percent_decode(to_latin1(pattern)))


def get_trie_keys(pattern: str) -> set[tuple[str, ...]]:
    """Return trie keys that together cover `pattern`. Each segment is a lower-case literal, `*` or `**`."""
    # An encoded slash, in a pattern or in a parameter's value, may be read as a separator.
    text = substitute_parameters(pattern, lambda name: "**").lower()
    return {
        tuple(
            segment if segment == "**" or "*" not in segment else "*" for segment in variant.rstrip("/").split("/")[1:]
        )
        for variant in (text, text.replace(ENCODED_SLASH, "/"))
    }


@lru_cache(maxsize=1024)
def _compile_patterns(
    patterns: tuple[str, ...], params: Params, normalized: bool, has_decoded_slash: bool
) -> re.Pattern[str]:
    """Few paths contain `DECODED_SLASH`, and a character class that lists it is slow to compile."""
    values = {name: to_latin1(str(value)).replace("/", ENCODED_SLASH) for name, value in params}

    def translate_literal(fragment: str) -> str:
        parameter = _PARAMETER.fullmatch(fragment)
        text = values.get(parameter[1], "") if parameter else _percent_decode(to_latin1(fragment))
        if parameter and text in ("", ".", ".."):
            return "(?!)"
        return re.escape(text).replace(ENCODED_SLASH, f"[{ENCODED_SLASH}{DECODED_SLASH}]")

    if normalized:
        alternatives = "|".join(translate_glob(pattern.rstrip("/"), translate_literal) for pattern in patterns)
        source = f"(?i)(?:{alternatives})[/{DECODED_SLASH}]?"
    else:
        source = "|".join(translate_glob(pattern, translate_literal) for pattern in patterns)
    return re.compile(
        source if has_decoded_slash else source.replace(f"[/{DECODED_SLASH}]", "/").replace(DECODED_SLASH, "")
    )


class PathSet:
    """The `paths` of one rule. A `normalized` set ignores case and a trailing slash, as many servers do."""

    def __init__(self, patterns: tuple[str, ...], *, normalized: bool = False) -> None:
        self.patterns = patterns
        self._normalized = normalized
        self._has_parameters = any(_PARAMETER.search(pattern) for pattern in patterns)
        self._regex: re.Pattern[str] | None = None

    def matches(self, variant: str, params: Mapping[str, str | int]) -> bool:
        regex, has_decoded_slash = self._regex, DECODED_SLASH in variant
        if regex is None or has_decoded_slash:
            values = tuple(params.items()) if self._has_parameters else ()
            regex = _compile_patterns(self.patterns, values, self._normalized, has_decoded_slash)
            if not (self._has_parameters or has_decoded_slash):
                self._regex = regex
        return regex.fullmatch(variant) is not None
