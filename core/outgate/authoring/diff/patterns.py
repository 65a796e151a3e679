"""Inclusion and overlap of patterns. An inclusion is never claimed wrongly, and an overlap is never missed."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product

from outgate.authoring.diff.fields import Fields
from outgate.model.base import Effect
from outgate.model.http import KubernetesSpec
from outgate.policy.globs import includes_name, includes_path
from outgate.policy.hosts import HostPattern
from outgate.policy.paths import get_trie_keys

type Segments = tuple[str, ...]


@lru_cache(maxsize=4096)
def get_path_keys(pattern: str) -> tuple[Segments, ...]:
    """Return segment lists that cover `pattern` in any letter case, and with or without a final slash."""
    return tuple(sorted(get_trie_keys(pattern)))


def intersect_segments(first: Segments, second: Segments) -> Segments | None:
    """Return one pattern that is within both, or None if they share no path."""
    pending: list[tuple[int, int, Segments]] = [(0, 0, ())]
    visited = set()
    while pending:
        first_index, second_index, shared = pending.pop()
        if (first_index, second_index) in visited:
            continue
        visited.add((first_index, second_index))
        left, right = first[first_index : first_index + 1], second[second_index : second_index + 1]
        if not left and not right:
            return shared
        if left and right and (left == right or "*" in left[0] + right[0]):
            segment = right[0] if "*" in left[0] else left[0]
            steps = first_index + (left != ("**",)), second_index + (right != ("**",))
            pending.append((*steps, (*shared, segment)))
        if left == ("**",):
            pending.append((first_index + 1, second_index, shared))
        if right == ("**",):
            pending.append((first_index, second_index + 1, shared))
    return None


def overlaps_host(first: HostPattern, second: HostPattern) -> bool:
    """Ignores ports and schemes."""
    if first.network and second.network:
        return first.network.version == second.network.version and first.network.overlaps(second.network)
    if first.network or second.network:
        return "*" in (first.host, second.host)
    return first.matches_host(second.host) or second.matches_host(first.host)


def _includes_glob(outer: str, inner: str) -> bool:
    return includes_path(f"/{outer}", f"/{inner}")


# Lists in which each item matches more actions. In a permitting rule, an empty one matches none.
_ITEM_LISTS: dict[str, Callable[[str, str], bool]] = {
    **dict.fromkeys(("mcp.tools", "mcp.prompts", "grpc.services"), includes_name),
    **dict.fromkeys(("graphql.queries", "graphql.mutations", "graphql.subscriptions"), includes_name),
    **dict.fromkeys(("git.repos", "git.push", "sftp.read", "sftp.write"), _includes_glob),
    **dict.fromkeys(("mcp.resources", "git.pushOptions", "users", "commands", "forward"), str.__eq__),
    **dict.fromkeys(("databases", "statements", "functions"), str.__eq__),
    "tables": includes_name,
}
# Lists that match everything if they are absent, and lists whose default is a particular set.
_FILTER_LISTS = ("kubernetes.namespaces", "kubernetes.names", "grpc.methods", "graphql.fields")
_DEFAULTED_LISTS = ("kubernetes.verbs", "kubernetes.resources", "kubernetes.apiGroups", "kubernetes.operations")
# What a kubernetes rule matches because of its effect. See `get_implied_selectors`.
_HELD_EVICTIONS, _HELD_PROXY_PORTS, _SCALE_READS = "held evictions", "held proxy ports", "reads of the scale"
_FLAGS = (
    *("git.fetch", "git.delete", "git.tags", "anyCommand", "stdin", "pty"),
    *(_HELD_EVICTIONS, _HELD_PROXY_PORTS, _SCALE_READS),
)
_EMPTY_BLOCKS = ("kubernetes", "mcp", "graphql", "sftp")
CONDITIONS = ("when", "schema")
SELECTOR_FIELDS = frozenset({*_ITEM_LISTS, *_FILTER_LISTS, *_DEFAULTED_LISTS, *_FLAGS, *_EMPTY_BLOCKS, *CONDITIONS})


def get_implied_selectors(spec: KubernetesSpec, effect: Effect) -> Fields:
    """Return flags for the requests that the same block matches under `allow` or `approve`, but not under both."""
    if effect is Effect.ALLOW:
        return {_SCALE_READS: True} if "scale" in (spec.operations or ()) else {}
    resources = spec.resources or ("*",)
    selectors = {
        _HELD_EVICTIONS: not {"delete", "*"}.isdisjoint(spec.verbs or ())
        and any(includes_name(resource.partition("/")[0], "pods") for resource in resources),
        _HELD_PROXY_PORTS: bool(spec.names) and any(resource.endswith("/proxy") for resource in resources),
    }
    return {name: True for name, applies in selectors.items() if applies and effect is Effect.APPROVE}


def has_case_variant(first: Fields, second: Fields) -> bool:
    """Whether two git rules spell a repository differently, so that each refuses the other's spelling."""
    return any(
        _includes_glob(outer.lower(), inner.lower()) and not _includes_glob(outer, inner)
        for pair in product(first.get("git.repos", ()), second.get("git.repos", ()))
        for outer, inner in (pair, pair[::-1])
    )


def includes_content(outer: Fields, inner: Fields, *, denies: bool) -> bool:
    """Compare the selector fields of two rules that have the same matcher, and that both deny or both permit."""
    # With no tag under `push`, `tags` permits every tag, so a shorter list can match more.
    if "git.tags" in inner and outer.get("git.push") != inner.get("git.push"):
        return False
    for field in (outer.keys() | inner.keys()).difference(_EMPTY_BLOCKS):
        outer_value, inner_value = outer.get(field), inner.get(field)
        if outer_value == inner_value or (outer_value is None and field in (*CONDITIONS, *_FILTER_LISTS)):
            continue
        if not denies and inner_value is None and field in (*_ITEM_LISTS, *_FLAGS):
            continue
        if not denies and field == "commands" and "anyCommand" in outer:
            continue
        if field in CONDITIONS or not (isinstance(outer_value, Sequence) and outer_value and inner_value):
            return False
        includes = _ITEM_LISTS.get(field, str.__eq__)
        if not all(item in outer_value or any(includes(other, item) for other in outer_value) for item in inner_value):
            return False
    return True


def is_content_disjoint(first: Fields, second: Fields) -> bool:
    """Whether two rules list different users, databases or tools, however a server normalizes their names."""
    only_tools = first.keys() == second.keys() == {"mcp.tools"}
    for field in ("mcp.tools",) if only_tools else ("users", "databases"):
        names = [{re.sub(r"[\s._-]", "", name.lower()) for name in side.get(field, ())} for side in (first, second)]
        is_literal = all(name.isascii() and name.isalnum() for name in names[0] | names[1])
        if all(names) and is_literal and names[0].isdisjoint(names[1]):
            return True
    return False
