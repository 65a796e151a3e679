"""The result of comparing two policies. The field names are those of the JSON output."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from outgate.authoring import actions
from outgate.authoring.diff.examples import Example, ExampleFinder
from outgate.authoring.diff.fields import FieldChange
from outgate.authoring.diff.proof import Doubt, InclusionProver, SplitPolicy
from outgate.authoring.diff.regions import ANY_METHOD, ANY_PATH, Region, split_policy
from outgate.authoring.diff.settings import compare_settings
from outgate.authoring.simulation import get_credential_name
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.reasons import Reason

type ChangeKind = Literal["widened", "narrowed", "unknown"]

_MAX_VALUE_LENGTH = 200
_MAX_SAMPLED_REGIONS = 32


class ExampleAction(msgspec.Struct, frozen=True):
    """An action with its two decisions, in a session that has `labels`."""

    action: str
    labels: tuple[str, ...]
    old: str
    new: str


class Change(msgspec.Struct):
    """`rules` is empty for a field outside the rules."""

    kind: ChangeKind
    summary: str
    rules: list[str] = []
    example: ExampleAction | None = None


def compare_policies(old: Policy, new: Policy) -> list[Change]:
    """Return the widenings, then what is unknown, then the narrowings, which are widenings from `new` to `old`."""
    if old.spec == new.spec:
        return []
    try:
        sides = SplitPolicy(old, split_policy(old)), SplitPolicy(new, split_policy(new))
    except OverflowError as error:
        return [Change("unknown", str(error))]
    widenings = _Comparison(*sides, is_reversed=False).find_changes()
    narrowings = _Comparison(*sides[::-1], is_reversed=True).find_changes()
    # A value that is replaced, such as a credential, is wider in both directions.
    reported = {(change.summary, change.example) for change in widenings}
    narrowings = [change for change in narrowings if (change.summary, change.example) not in reported]
    return sorted(widenings, key=lambda change: change.kind == "unknown") + narrowings


class _Comparison:
    def __init__(self, baseline: SplitPolicy, candidate: SplitPolicy, *, is_reversed: bool) -> None:
        self._baseline, self._candidate, self._is_reversed = baseline, candidate, is_reversed
        self._finder = ExampleFinder(baseline.policy, candidate.policy)
        self._changes: dict[tuple[ChangeKind, str], Change] = {}

    def find_changes(self) -> list[Change]:
        prover = InclusionProver(self._baseline, self._candidate)
        settings = [*compare_settings(self._baseline.policy.spec, self._candidate.policy.spec)]
        for change in (*settings, *prover.find_default_changes()):
            example = self._find_setting_example(change.field) if change.verdict == "widened" else None
            self._add_change(change.verdict == "widened", self._describe_field(change), None, example)
        for doubts in _group_doubts(prover.find_doubts()):
            self._add_doubts(doubts)
        return list(self._changes.values())

    def _add_doubts(self, doubts: list[Doubt]) -> None:
        """Add doubts that differ only in their method."""
        first = doubts[0]
        name = first.region.profile.rule.name
        for change in first.changes:
            summary = self._describe_field(change)
            if ("widened", summary) in self._changes:
                self._add_change(change.verdict == "widened", summary, name, None)
            elif change.verdict == "widened" or not self._is_reversed:
                example = next(filter(None, map(self._finder.find_example, doubts)), None)
                is_shown = example is not None and (change.verdict == "widened" or example.widens_effect)
                self._add_change(is_shown, summary, name, example)
        if first.changes:
            return
        example = next(filter(None, map(self._finder.find_example, doubts)), None)
        methods = [doubt.region.method for doubt in doubts]
        self._add_change(bool(example), _describe_doubt(first, methods, bool(example)), name, example)

    def _add_change(self, is_shown: bool, summary: str, rule_name: str | None, example: Example | None) -> None:
        if self._is_reversed and not is_shown:
            return
        kind: ChangeKind = "narrowed" if self._is_reversed else "widened" if is_shown else "unknown"
        change = self._changes.setdefault(("widened" if is_shown else "unknown", summary), Change(kind, summary))
        if rule_name and rule_name not in change.rules[-1:]:
            change.rules.append(rule_name)
        if example and not change.example:
            decisions = [_describe_decision(example.baseline), _describe_decision(example.candidate)]
            action = example.action.format_summary()
            parts = [part.summary for part in example.candidate.parts if example.action.protocol == "http"]
            action += "".join(f" ({part})" for part in parts[:3])
            change.example = ExampleAction(action, tuple(sorted(example.labels)), *self._order_values(*decisions))

    def _find_setting_example(self, field: str) -> Example | None:
        """Return an action that the setting applies to, if it applies to actions."""
        if field in ("mode", "defaultEffect"):
            example = self._finder.evaluate_action(actions.build_request("POST", "https://any.example.net/example"))
            return example if example.widens_effect else None
        changes = [FieldChange("widened", field, None, None)]
        class_name = field.removeprefix("budget.")
        regions = [region for region in self._candidate.regions if not region.profile.rule.denies]
        regions.sort(key=lambda region: region.profile.rule.class_ != class_name)
        examples = [
            self._finder.find_example(Doubt(region, None, changes)) for region in regions[:_MAX_SAMPLED_REGIONS]
        ]
        return max(filter(None, examples), key=lambda example: example.widens_effect, default=None)

    def _describe_field(self, change: FieldChange) -> str:
        old, new = self._order_values(_format_value(change.baseline), _format_value(change.candidate))
        return f"{change.field}: was {old}, now {new}"

    def _order_values(self, baseline: str, candidate: str) -> tuple[str, str]:
        return (candidate, baseline) if self._is_reversed else (baseline, candidate)


def _group_doubts(doubts: Iterable[Doubt]) -> Iterator[list[Doubt]]:
    groups: dict[object, list[Doubt]] = {}
    for doubt in doubts:
        regions = (region and region._replace(method="") for region in (doubt.region, doubt.other))
        groups.setdefault((*regions, repr(doubt.changes)), []).append(doubt)
    return iter(groups.values())


def _describe_region(region: Region, methods: list[str]) -> str:
    host, profile = region.host, region.profile
    authority = f"{host.scheme}://{host.network or host.host}" + (
        f":{host.port}" if host.port not in (None, 443) else ""
    )
    if profile.protocol != "http":
        return authority
    method_list = "any method" if ANY_METHOD in methods else ", ".join(methods)
    suffix = " as a WebSocket" if region.upgrade else f" with {profile.matcher}" if profile.matcher else ""
    return f"{method_list} {authority}{'' if region.path == ANY_PATH else region.path}{suffix}"


def _describe_doubt(doubt: Doubt, methods: list[str], is_shown: bool) -> str:
    summary = _describe_region(doubt.region, methods)
    if doubt.other:
        name = doubt.other.profile.rule.name
        return f'{summary}, where rule "{name}" applies in {"only one policy" if is_shown else "the old policy"}'
    fields = ", ".join(sorted(doubt.region.profile.content))
    return summary if is_shown else f"{summary}: no one old rule is known to include it{fields and f' (see {fields})'}"


def _describe_decision(decision: Decision) -> str:
    credential = get_credential_name(decision)
    details = [
        f'rule "{decision.rule.name}"' if decision.rule else None,
        None if decision.reason is Reason.RULE_ALLOWS else decision.reason,
        credential and f'credential "{credential}"',
    ]
    return f"{decision.effect} ({', '.join(filter(None, details))})"


def _format_value(value: Any) -> str:
    text = "unset" if value is None else value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."
