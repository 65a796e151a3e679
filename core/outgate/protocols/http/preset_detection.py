"""Detects the presets that match the recorded requests to a host."""

import re
from collections.abc import Iterator
from typing import Any

from outgate.action import Destination
from outgate.loader.documents import load_spec
from outgate.policy.findings import PolicyError
from outgate.policy.paths import get_path_variants
from outgate.presets import PRESETS
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError
from outgate.state import State

RawRule = dict[str, Any]
MethodAndPath = tuple[str, str]

# Paths specific to each kind of package repository. The matching group is the base path.
_REPOSITORY_PATH_PATTERNS = {
    "python": re.compile(r"(.*?)/\+?simple/[^/]+/|().*\.whl(?:\.metadata)?"),
    "npm": re.compile(r"(.*?)(?:/@[^/]+)?/[^/]+/-/.*\.tgz|(.*?)/@[\w.-]+%2[fF][\w.-]+"),
    "cargo": re.compile(r"(.*?)(?:/api/v1)?/crates/[^/]+/(?:[^/]+/download|[^/]+\.crate)"),
    "go": re.compile(r"().*/@v/[^/]+"),
    "apt": re.compile(r"(.*?)/dists/[^/]+/(?:InRelease|Release)|(.*?)/pool/.*\.deb"),
}
_HOST_PRESETS = ("anthropic", "openai", "gemini", "github-read")
_GITHUB_REPO = re.compile(r"/repos/([\w-]+/[\w.-]+)(?:/|\Z)", re.ASCII)


def format_host_pattern(destination: Destination) -> str:
    return f"http://{destination.authority}" if destination.scheme == "http" else destination.authority


def detect_presets(
    destination: Destination, requests: set[MethodAndPath]
) -> Iterator[tuple[RawRule, set[MethodAndPath]]]:
    """Yield each preset entry, without a name, and the requests that it matches and no earlier entry does."""
    remaining = set(requests)
    read_paths = sorted(path for method, path in requests if method in ("GET", "HEAD"))
    for name in _HOST_PRESETS:
        if format_host_pattern(destination) in PRESETS[f"{name}/v1"].hosts:
            repos = sorted({match[1] for path in read_paths if (match := _GITHUB_REPO.match(path))})
            entry: RawRule = {"preset": name} | ({"with": {"repos": repos}} if name == "github-read" else {})
            if covered := _find_matched_requests(entry, destination, remaining):
                remaining -= covered
                yield entry, covered
    for name, pattern in _REPOSITORY_PATH_PATTERNS.items():
        bases = {match[match.lastindex or 0] for path in read_paths if (match := pattern.fullmatch(path))}
        if bases:
            entry = {"preset": name, "hosts": [format_host_pattern(destination)]}
            if len(bases) == 1 and (base := bases.pop()):
                entry["with"] = {"basePath": base}
            if covered := _find_matched_requests(entry, destination, remaining):
                remaining -= covered
                yield entry, covered


def _find_matched_requests(
    entry: RawRule, destination: Destination, requests: set[MethodAndPath]
) -> set[MethodAndPath]:
    try:
        rules = load_spec({"http": [{"name": "preset", **entry}]}).rules["http"]
    except PolicyError:
        return set()
    state = State()

    def matches_request(method: str, path: str) -> bool:
        action = HttpAction(destination, method, path, {})
        try:
            return any(
                all(rule.matches_target(action, (method, variant), state) for variant in get_path_variants(path))
                for rule in rules
            )
        except ActionRefusedError:
            return False

    return {request for request in requests if matches_request(*request)}
