"""Generalization of recorded paths to patterns. The agent chose the paths, so a wildcard in one is rejected."""

import re
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import quote, unquote_to_bytes

from outgate.policy.paths import PathSet, get_path_variants, validate_path_pattern
from outgate.reasons import ActionRefusedError
from outgate.records.redaction import REDACTED

# A segment becomes a wildcard when this many paths differ only in it.
MIN_SIBLING_COUNT = 10
MAX_SEGMENTS = 32
"""Limit: Segments in a suggested path. Beyond it, the action is omitted from the suggestion."""

_ID = re.compile(
    r"""(?: \d+ | \d{4}-\d\d-\d\d | [A-Z][A-Z0-9]{1,9}-\d+
        | [0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}
        | (?:sha\d+:)?(?=[a-f]*\d)[0-9a-f]{7,}
        | [a-z]{1,8}_(?=[A-Za-z]*\d)[A-Za-z0-9]{8,}
        | (?=[A-Za-z]*\d)[A-Za-z0-9]{16,}
    )(?P<extension>\.[a-z]{1,8})?""",
    re.VERBOSE | re.ASCII,
)


def generalize_path(path: str, *, replace_ids: bool = True) -> str:
    """Return a pattern for `path` with `*` for each id. Raise `ValueError` if it would match other paths."""
    segments = path.split("/")[1:]
    if len(segments) > MAX_SEGMENTS:
        raise ValueError(f"its path has over {MAX_SEGMENTS} segments")
    # A numeric first segment is usually an API version, and a wildcard there would match every endpoint.
    pattern = "".join(
        f"/{_generalize_segment(segment, replace_ids and index > 0)}" for index, segment in enumerate(segments)
    )
    try:
        paths = PathSet((validate_path_pattern(pattern),))
        if all(paths.matches(variant, {}) for variant in get_path_variants(path)):
            return pattern
    except ValueError, ActionRefusedError:
        pass
    raise ValueError("servers could read its path in more than one way")


def _generalize_segment(raw: str, replace_ids: bool) -> str:
    decoded = unquote_to_bytes(raw.encode("latin-1"))
    if b"*" in decoded:
        raise ValueError("its path contains a *, which is a wildcard in a rule")
    if REDACTED in raw:
        raise ValueError("part of its path was redacted")
    encoded = quote(decoded, safe="@:+,=!$&'()")
    match = _ID.fullmatch(encoded) if replace_ids else None
    return f"*{match['extension'] or ''}" if match else encoded


def merge_sibling_patterns(patterns: Iterable[str]) -> dict[str, str]:
    """Map each pattern to its replacement after merging siblings. The first segment is never merged."""
    current = {pattern: tuple(pattern.split("/")) for pattern in patterns}
    for index in range(max(map(len, current.values()), default=0) - 1, 1, -1):
        sibling_groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for pattern, segments in current.items():
            # Some servers read an encoded slash as two segments, which one * would not match.
            if index < len(segments) and segments[index] and "%2F" not in segments[index]:
                sibling_groups[(*segments[:index], "*", *segments[index + 1 :])].append(pattern)
        for merged_segments, members in sibling_groups.items():
            if len({current[member][index] for member in members}) >= MIN_SIBLING_COUNT:
                current |= dict.fromkeys(members, merged_segments)
    return {pattern: "/".join(segments) for pattern, segments in current.items()}
