"""Selects a policy's rules for a ceiling to check, and names them in its findings."""

from collections.abc import Iterable

from outgate.model.base import Effect
from outgate.model.rule import RuleSpec
from outgate.model.spec import Spec
from outgate.protocols.registry import get_rule_specs

_MAX_NAMED_RULES = 5


def get_permitting_rules(spec: Spec) -> list[RuleSpec]:
    return [rule for rule in get_rule_specs(spec) if rule.effect is not Effect.DENY]


def format_rule_names(rules: Iterable[RuleSpec]) -> str:
    """Return a phrase such as `the rules "a", "b"`, or an empty string if there are no `rules`."""
    names = [f'"{name}"' for name in dict.fromkeys(rule.group or rule.name for rule in rules)]
    suffix = f" and {len(names) - _MAX_NAMED_RULES} more" if len(names) > _MAX_NAMED_RULES else ""
    return f"the rule{'s' * (len(names) > 1)} {', '.join(names[:_MAX_NAMED_RULES])}{suffix}" if names else ""
