"""Finds valid rules that can never match: shadowed rules and unreachable hosts."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice, product

import msgspec

from outgate.action import Destination
from outgate.loader.task_checks import lint_task_fields
from outgate.pod import INTERNAL_HOST
from outgate.policy import paths
from outgate.policy.addresses import check_host
from outgate.policy.findings import Finding
from outgate.policy.hosts import HostPattern
from outgate.policy.policy import Policy
from outgate.policy.rules import Rule
from outgate.policy.trie import PathTrie
from outgate.protocols.http.matchers.registry import MATCHER_KINDS
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.reasons import ActionRefusedError, Reason

# Keeps the total number of comparisons linear in the number of rules.
MAX_COMPARED_RULES = 32
"""Limit: Rules that `check` compares a rule with, for each host and path. Beyond it, shadowing is not reported. It
compares `when`, `schema` and matchers only for equality, and SSH rules only with a deny of the whole host.
"""
# A private-use character, which only a wildcard matches.
_WILDCARD_SAMPLE = "\uf8fd"


def lint_policy(policy: Policy) -> list[Finding]:
    """Return the compiler's warnings, and those that require comparing rules."""
    findings = [*policy.warnings, *lint_task_fields(policy)]
    for rules in policy.rules.values():
        preceding_rules = _PrecedingRules(policy)
        for rule in sorted(rules, key=lambda rule: not rule.denies):
            if not rule.denies and (shadows := preceding_rules.find_shadowing_rules(rule)):
                findings.append(_create_shadow_warning(rule, shadows))
                continue
            preceding_rules.add_rule(rule)
            if not rule.denies:
                findings += _find_unreachable_hosts(policy, rule)
    return findings


def _create_shadow_warning(rule: Rule, shadows: list[Rule]) -> Finding:
    names = " and ".join(f'"{other.name}"' for other in shadows[:3])
    if any(other.denies for other in shadows):
        cause = f"rule {names}, and a deny always wins; narrow the deny, or remove this rule"
    else:
        cause = f"the earlier rule {names}; move it up, or remove it"
    return Finding(rule.field, f'rule "{rule.name}" can never match: it is shadowed by {cause}', error=False)


def _create_sample_destination(pattern: HostPattern) -> Destination:
    host = str(pattern.network.network_address) if pattern.network else pattern.host.replace("*", "x")
    return Destination(pattern.scheme, host, pattern.port or 0)


def _find_unreachable_hosts(policy: Policy, rule: Rule) -> Iterator[Finding]:
    for pattern in rule.hosts:
        if pattern.wildcard or (pattern.network and pattern.network.num_addresses > 1):
            continue
        target, cause = _create_sample_destination(pattern), None
        try:
            check_host(policy, rule, target)
        except ActionRefusedError as refusal:
            cause = refusal.detail.rstrip(".") if refusal.reason is Reason.FORBIDDEN_ADDRESS else None
        if target.host == INTERNAL_HOST:
            cause = f"the sidecar answers {INTERNAL_HOST} itself"
        if cause:
            yield Finding(
                (*rule.field, "hosts"), f'rule "{rule.name}" can never match there: {cause}; remove it', False
            )
        elif isinstance(rule, CompiledHttpRule) and (
            tcp_rules := policy.get_table(target._replace(scheme="tcp")).permitting_rules
        ):
            message = (
                f'rule "{tcp_rules[0].name}" also passes {target.host}:{target.port} as unread TCP; keep one of the two'
            )
            yield Finding((*rule.field, "hosts"), message, error=False)


def _encode_content_conditions(rule: Rule) -> bytes:
    """Return a key that is equal for rules with the same matcher and conditions, and empty if there are none."""
    if not isinstance(rule, CompiledHttpRule) or not rule.inspects_content:
        return b""
    return msgspec.json.encode(
        [*(kind.get_spec(rule.spec) for kind in MATCHER_KINDS), rule.spec.when, rule.spec.schema]
    )


class _PrecedingRules:
    """An index of the rules that are evaluated before the current one."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._rules: list[Rule] = []
        self._tries: dict[tuple[HostPattern, bytes], PathTrie] = defaultdict(PathTrie)

    def add_rule(self, rule: Rule) -> None:
        if isinstance(rule, CompiledHttpRule) or rule.matches_all:
            for pattern in rule.hosts:
                self._tries[pattern, _encode_content_conditions(rule)].add_entry(rule.paths, len(self._rules))
            self._rules.append(rule)

    def find_shadowing_rules(self, rule: Rule) -> list[Rule]:
        """Return rules that together match every action that `rule` matches, or an empty list."""
        methods = rule.methods if isinstance(rule, CompiledHttpRule) else None
        shadowing_rules: dict[Rule, None] = {}
        for host, path in product(rule.hosts, rule.paths.patterns if rule.paths else ("/**",)):
            candidates = list(islice(self._find_candidates(rule, host, path), MAX_COMPARED_RULES))
            for method in sorted(methods) if methods else (None,):
                shadow = next((other for other in candidates if _is_shadowed_by(other, rule, method, path)), None)
                if shadow is None:
                    return []
                shadowing_rules[shadow] = None
        return list(shadowing_rules)

    def _find_candidates(self, rule: Rule, host: HostPattern, path: str) -> Iterator[Rule]:
        sample = _generate_sample_paths(path, 0)[0]
        for pattern, conditions in product(
            self._policy.find_host_patterns(_create_sample_destination(host)), {b"", _encode_content_conditions(rule)}
        ):
            if (pattern, conditions) in self._tries and pattern.includes(host):
                yield from (
                    self._rules[entry] for entry in chain(*self._tries[pattern, conditions].find_entries(sample))
                )


def _generate_sample_paths(pattern: str, max_segment_count: int) -> list[str]:
    """Return representative paths for `pattern`: each `**` as 0, 1 and `max_segment_count + 1` segments."""
    first, *runs = paths.substitute_parameters(pattern, lambda name: f"{_WILDCARD_SAMPLE}{name}").split("/**")
    substitutions = product(
        ("", f"/{_WILDCARD_SAMPLE}", f"/{_WILDCARD_SAMPLE}" * (max_segment_count + 1)), repeat=len(runs)
    )
    texts = (
        first + "".join(chain(*zip(substitution, runs, strict=True))) for substitution in islice(substitutions, 81)
    )
    return [text.replace("*", _WILDCARD_SAMPLE) or "/" for text in texts]


def _is_shadowed_by(other: Rule, rule: Rule, method: str | None, path: str) -> bool:
    if not isinstance(other, CompiledHttpRule) or not isinstance(rule, CompiledHttpRule):
        return True
    if other.methods is not None and method not in other.methods:
        return False
    if other.spec.upgrade if other.denies else rule.spec.upgrade and not other.spec.upgrade:
        return False
    if other.paths is None:
        return True
    patterns = other.paths.patterns
    if path in patterns:
        return True
    samples = _generate_sample_paths(path, max(pattern.count("/") for pattern in patterns))
    return path.count("**") <= 4 and all(other.paths.matches(sample, {}) for sample in samples)
