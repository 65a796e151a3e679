"""Splits the rules of a policy into regions, and finds the regions that overlap one of another policy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product, takewhile
from typing import NamedTuple

import msgspec

from outgate.authoring.diff import patterns
from outgate.authoring.diff.fields import flatten_fields
from outgate.authoring.diff.terms import COMPARATORS, RESOLVED_FIELDS, build_terms
from outgate.model.base import Effect
from outgate.model.rule import RuleSpec
from outgate.policy.globs import includes_path
from outgate.policy.hosts import HostPattern
from outgate.policy.policy import Policy
from outgate.policy.rules import Rule
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.protocols.registry import get_rule_specs

MAX_REGIONS = 500_000
"""Limit: Combinations of host, method and path in a policy that `diff` compares. Beyond it, it cannot tell."""

ANY_METHOD, ANY_PATH = "*", "/**"
_TARGET_FIELDS = ("hosts", "methods", "paths", "upgrade")


class RuleProfile:
    """One rule's selectors and terms. `index` orders the permitting rules, and is -1 for a deny rule."""

    def __init__(self, policy: Policy, protocol: str, index: int, rule: Rule, spec: RuleSpec) -> None:
        self.protocol, self.rule, self.spec = protocol, rule, spec
        self.index = -1 if rule.denies else index
        fields = {name: value for name, value in flatten_fields(spec).items() if name not in _TARGET_FIELDS}
        self.content = {name: fields.pop(name) for name in fields.keys() & patterns.SELECTOR_FIELDS}
        self.terms = build_terms(policy, rule, fields)
        # A field that no table lists may select actions, so the rule may match less than its regions.
        self.other_fields = {name: fields[name] for name in fields.keys() - COMPARATORS.keys() - RESOLVED_FIELDS}
        self.matcher = None
        self.methods: Iterable[str] = (ANY_METHOD,)
        self.paths: Iterable[str] = (ANY_PATH,)
        self.upgrades: tuple[bool, ...] = (False,)
        # An approve rule with a matcher also stops its calls at the methods or paths that it does not list.
        self.unbounded = (False, False)
        if isinstance(rule, CompiledHttpRule):
            kind, methods, paths = rule.matcher_kind, rule.methods, rule.paths and rule.paths.patterns
            if kind and rule.effect is Effect.APPROVE and not kind.checks_variants:
                self.unbounded = rule.spec.methods is None, rule.spec.paths is None
                methods = kind.default_methods if rule.spec.methods is None else methods
                paths = paths or kind.default_paths
            self.matcher = kind and kind.name
            if rule.spec.kubernetes:
                self.content |= patterns.get_implied_selectors(rule.spec.kubernetes, rule.effect)
            self.methods, self.paths = sorted(methods or self.methods), paths or self.paths
            self.upgrades = (False, True) if rule.spec.upgrade != rule.denies else (rule.denies,)

    @cached_property
    def key(self) -> bytes:
        """Equal for rules that treat an action alike, once it is in a region of both."""
        return msgspec.json.encode(
            (self.rule.denies, self.matcher, self.unbounded, self.content, self.terms), order="sorted"
        )

    def includes_content(self, other: RuleProfile) -> bool:
        if self.matcher is None and not self.content:
            return True
        is_comparable = self.matcher == other.matcher and self.rule.denies == other.rule.denies
        return is_comparable and patterns.includes_content(self.content, other.content, denies=self.rule.denies)


class Region(NamedTuple):
    """The actions of one rule at one host pattern, method and path pattern."""

    profile: RuleProfile
    host: HostPattern
    method: str
    path: str
    upgrade: bool

    def includes(self, other: Region) -> bool:
        return (
            self.method in (ANY_METHOD, other.method)
            and self.upgrade == other.upgrade
            and self.host.includes(other.host)
            and includes_path(self.path, other.path)
            and self.profile.includes_content(other.profile)
        )

    def may_affect(self, other: Region) -> bool:
        """Whether this region's rule may decide or refuse an action of `other`, whose host overlaps this one's."""
        profile = self.profile
        if self.host.port and other.host.port and self.host.port != other.host.port:
            return False
        if not (profile.unbounded[0] or self.method == other.method or ANY_METHOD in (self.method, other.method)):
            return False
        if self.upgrade != other.upgrade and not (other.upgrade and profile.rule.restricts):
            return False
        if patterns.is_content_disjoint(profile.content, other.profile.content):
            return False
        keys = product(patterns.get_path_keys(self.path), patterns.get_path_keys(other.path))
        return profile.unbounded[1] or any(patterns.intersect_segments(*pair) is not None for pair in keys)


def split_policy(policy: Policy) -> list[Region]:
    """Return the regions in the order of evaluation. Raise `OverflowError` beyond `MAX_REGIONS`."""
    regions: list[Region] = []
    for protocol, rules in policy.rules.items():
        for index, (rule, spec) in enumerate(zip(rules, get_rule_specs(policy.spec, protocol), strict=True)):
            profile = RuleProfile(policy, protocol, index, rule, spec)
            for host, path, upgrade, method in product(rule.hosts, profile.paths, profile.upgrades, profile.methods):
                regions.append(Region(profile, host, method, path, upgrade))
                if len(regions) > MAX_REGIONS:
                    raise OverflowError(f"a policy has over {MAX_REGIONS:,} combinations of host, method and path")
    return sorted(regions, key=lambda region: region.profile.index)


@dataclass
class _PrefixNode:
    """`here` has the regions whose literal path prefix ends at the node, and `below` those whose prefix is longer."""

    here: list[Region]
    below: list[Region]


def _get_literal_prefix(region: Region) -> patterns.Segments:
    keys = patterns.get_path_keys(region.path)
    if len(keys) > 1 or region.profile.unbounded[1]:
        return ()
    return tuple(takewhile(lambda segment: "*" not in segment, keys[0]))


class RegionIndex:
    """Regions by host and literal path prefix, so that a lookup does not scan unrelated rules."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self._nodes: dict[HostPattern, dict[patterns.Segments, _PrefixNode]] = {}
        self._hosts_by_name: dict[str, list[HostPattern]] = defaultdict(list)
        for region in regions:
            if (nodes := self._nodes.get(region.host)) is None:
                nodes = self._nodes[region.host] = defaultdict(lambda: _PrefixNode([], []))
                self._hosts_by_name["" if region.host.wildcard else region.host.host].append(region.host)
            prefix = _get_literal_prefix(region)
            nodes[prefix].here.append(region)
            for length in range(len(prefix)):
                nodes[prefix[:length]].below.append(region)

    def find_overlapping(self, region: Region) -> list[Region]:
        """Return the regions of the same protocol that may affect `region`, in the order of evaluation."""
        candidates = (other for other in self.find_by_host(region) if other.profile.protocol == region.profile.protocol)
        return sorted(
            (other for other in candidates if other.may_affect(region)), key=lambda other: other.profile.index
        )

    def find_by_host(self, region: Region) -> Iterator[Region]:
        """Yield a superset of the regions, of any protocol, that share a host and path with `region`."""
        is_name = region.host.host and not region.host.wildcard
        hosts = [*self._hosts_by_name.get(region.host.host, ()), *self._hosts_by_name[""]] if is_name else self._nodes
        for host in hosts:
            is_overlapping = patterns.overlaps_host(host, region.host)
            # A deny rule for a network also applies to the address of a name, or one that IPv6 embeds.
            if is_overlapping or host.network:
                nodes, prefix = self._nodes[host], _get_literal_prefix(region)
                matches = [*nodes[prefix].below] if prefix in nodes else []
                for length in range(len(prefix) + 1):
                    matches += nodes[prefix[:length]].here if prefix[:length] in nodes else ()
                yield from (other for other in matches if is_overlapping or _denies_addresses(other, region))


def _denies_addresses(network_region: Region, region: Region) -> bool:
    is_ipv4_literal = region.host.network is not None and region.host.network.version == 4
    return network_region.profile.rule.denies and network_region.profile.rule.matches_all and not is_ipv4_literal
