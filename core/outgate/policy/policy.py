"""A compiled policy: its rules, indexed by destination and then by path."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from ipaddress import ip_network
from typing import TYPE_CHECKING, Any

from outgate.action import Destination, Scheme
from outgate.model.spec import Spec
from outgate.policy.decision import Decision
from outgate.policy.findings import Finding
from outgate.policy.hosts import HostPattern, HostSet, Network, parse_address
from outgate.policy.rules import Rule
from outgate.policy.trie import PathTrie

if TYPE_CHECKING:
    from outgate.containment.compiler import Containment

# Up to this many rules, a linear scan is faster than a trie lookup.
_MAX_LINEAR_SCAN_RULES = 4
_MAX_CACHED_PATH_LENGTH = 256


class RuleTable:
    """The rules for one destination: the deny rules, then the others in the policy's order.

    `deny_all_rules` are those that deny every action at the destination.
    """

    __slots__ = ("_trie", "deny_all_rules", "permitting_rules", "rules")

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.permitting_rules = tuple(rule for rule in rules if not rule.denies)
        self.rules = (*(rule for rule in rules if rule.denies), *self.permitting_rules)
        self.deny_all_rules = tuple(rule for rule in rules if rule.denies and rule.matches_all)
        self._trie = None
        if len(rules) > _MAX_LINEAR_SCAN_RULES and any(rule.paths for rule in rules):
            self._trie = PathTrie()
            for index, rule in enumerate(self.rules):
                self._trie.add_entry(rule.paths, index)

    def get_candidates(self, variant: Any) -> Sequence[Rule]:
        """Return, in order, a superset of the rules whose paths match `variant` exactly or after normalization."""
        if self._trie is None:
            return self.rules
        path = variant[1]
        return _find_by_path_cached(self, path) if len(path) <= _MAX_CACHED_PATH_LENGTH else self.find_by_path(path)

    def find_by_path(self, path: str) -> Sequence[Rule]:
        assert self._trie is not None
        indexes = {index for entries in self._trie.find_entries(path) for index in entries}
        return tuple(self.rules[index] for index in sorted(indexes))


# Agents repeat a few paths. This caches the candidate rules, never a decision.
_find_by_path_cached = lru_cache(maxsize=512)(RuleTable.find_by_path)


class Policy:
    """`rules` is keyed by protocol name, and `protocol_names` maps each scheme to such a key.

    `preset_rule_names` are the rules whose class a preset states, and not the policy's author.
    """

    def __init__(
        self,
        spec: Spec,
        rules: Mapping[str, Sequence[Rule]],
        protocol_names: Mapping[Scheme, str],
        containment: Containment,
        warnings: tuple[Finding, ...],
        preset_rule_names: frozenset[str] = frozenset(),
    ) -> None:
        self._protocol_names = protocol_names
        self.spec = spec
        self.rules = rules
        self.containment = containment
        self.warnings = warnings
        self.preset_rule_names = preset_rule_names
        self.host_allowlists = [(allowlist.ceiling, HostSet(allowlist.hosts)) for allowlist in spec.ceiling_hosts]
        # Each rule's decision for an action that it matches unconditionally, computed on first use.
        self.decision_cache: dict[Rule, Decision] = {}
        self.rules_by_name = {rule.name: rule for protocol_rules in rules.values() for rule in protocol_rules}
        self._rule_indexes: dict[HostPattern, list[int]] = defaultdict(list)
        for protocol_rules in rules.values():
            for index, rule in enumerate(protocol_rules):
                for pattern in rule.hosts:
                    self._rule_indexes[pattern].append(index)
        self._patterns: dict[str | Network, list[HostPattern]] = defaultdict(list)
        for pattern in self._rule_indexes:
            self._patterns[pattern.network or pattern.host].append(pattern)
        self._prefix_lengths = {pattern.network.prefixlen for pattern in self._rule_indexes if pattern.network}
        # The agent controls the destinations, so both caches are bounded. Each has capacity for every listed host.
        cache = lru_cache(maxsize=1024 + len(self._rule_indexes))
        self._get_pattern_table = cache(self._build_table)
        self.get_table = cache(self._find_table)

    def get_rules(self, destination: Destination) -> tuple[Rule, ...]:
        """Return the rules whose hosts match: the deny rules, then the others in the policy's order."""
        return self.get_table(destination).rules

    def find_host_patterns(self, destination: Destination) -> Iterator[HostPattern]:
        """Yield the patterns of the destination's protocol that match its host or subdomains, on any port."""
        protocol_name = self._protocol_names[destination.scheme]
        for key in self._generate_host_keys(destination.host):
            yield from (
                pattern
                for pattern in self._patterns.get(key, ())
                if self._protocol_names[pattern.scheme] == protocol_name
            )

    def get_table_for_pattern(self, pattern: HostPattern) -> RuleTable:
        return self._get_pattern_table((pattern,))

    def has_host(self, host: str) -> bool:
        """Whether any rule lists exactly `host`."""
        return host in self._patterns

    def _find_table(self, destination: Destination) -> RuleTable:
        return self._get_pattern_table(
            tuple(pattern for pattern in self.find_host_patterns(destination) if pattern.matches(destination))
        )

    def _build_table(self, patterns: tuple[HostPattern, ...]) -> RuleTable:
        indexes = {index for pattern in patterns for index in self._rule_indexes[pattern]}
        return RuleTable([self.rules[self._protocol_names[patterns[0].scheme]][index] for index in sorted(indexes)])

    def _generate_host_keys(self, host: str) -> Iterator[str | Network]:
        if (address := parse_address(host)) is not None:
            lengths = (length for length in self._prefix_lengths if length <= address.max_prefixlen)
            yield from (ip_network((address, length), strict=False) for length in lengths)
        else:
            yield host
            while host:
                yield f"*.{host}"
                host = host.partition(".")[2]
        yield "*"
