"""Generates actions in a region, and evaluates them under two policies with `decide`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

from msgspec.structs import replace

from outgate.action import Action, Destination
from outgate.authoring.diff import patterns
from outgate.authoring.diff.proof import Doubt
from outgate.authoring.diff.regions import ANY_METHOD, Region
from outgate.authoring.simulation import Simulation
from outgate.containment.compiler import RuleContainment
from outgate.loader.compiler import compile_policy
from outgate.model.base import Effect
from outgate.model.http import HttpRule
from outgate.policy.decision import Decision
from outgate.policy.hosts import HostPattern
from outgate.policy.policy import Policy
from outgate.protocols.authoring import DrillInput
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.drill import fill_task_parameters, generate_requests
from outgate.protocols.registry import PROTOCOLS
from outgate.reasons import Reason
from outgate.task import Task

MAX_EXAMPLES = 300
"""Limit: Actions that `diff` tries for one difference. Beyond it, it cannot tell."""

_WORD = "example"
_STRICTNESS = list(Effect)


class Example(NamedTuple):
    """`labels` are those that the session has."""

    action: Action
    labels: frozenset[str]
    baseline: Decision
    candidate: Decision

    @property
    def widens_effect(self) -> bool:
        is_less_strict = _STRICTNESS.index(self.candidate.effect) < _STRICTNESS.index(self.baseline.effect)
        return is_less_strict and self.baseline.reason is not Reason.BODY_NEEDED


class ExampleFinder:
    def __init__(self, baseline: Policy, candidate: Policy) -> None:
        self._task = fill_task_parameters(fill_task_parameters(Task(), baseline), candidate)
        self._simulations = [Simulation(_remove_session_conditions(side), self._task) for side in (baseline, candidate)]
        for simulation in self._simulations:
            simulation.admit_session()
        self._label_sets = dict.fromkeys(
            [frozenset[str](), *(frozenset(flow.after) for flow in baseline.containment.flows)]
        )
        self._reachable_labels = baseline.containment.labels

    def find_example(self, doubt: Doubt) -> Example | None:
        """Return an action that the candidate treats less strictly, or else one to which `doubt.changes` apply."""
        has_flow = any(change.field.startswith("flow") for change in doubt.changes)
        expects_effect = not doubt.changes or has_flow or any(change.field == "effect" for change in doubt.changes)
        label_sets = [labels for labels in self._label_sets if labels <= self._reachable_labels]
        regions = [doubt.region] if doubt.other in (None, doubt.region) else [doubt.region, doubt.other or doubt.region]
        names = {region.profile.rule.name for region in regions}
        fallback = None
        for action in islice(self._generate_actions(regions), MAX_EXAMPLES):
            for labels in label_sets if has_flow else label_sets[:1]:
                example = self.evaluate_action(action, labels)
                rule_names = {
                    decision.rule and decision.rule.name for decision in (example.baseline, example.candidate)
                }
                if example.candidate.effect is Effect.DENY or not (names & rule_names):
                    continue
                if example.widens_effect:
                    return example
                if doubt.changes and rule_names <= names | {None}:
                    fallback = fallback or example
            if fallback and not expects_effect:
                break
        return fallback

    def evaluate_action(self, action: Action, labels: frozenset[str] = frozenset()) -> Example:
        baseline, candidate = (simulation.evaluate_action(action, labels) for simulation in self._simulations)
        return Example(action, labels, baseline, candidate)

    def _generate_actions(self, regions: list[Region]) -> Iterator[Action]:
        drill_input = DrillInput("", "", False, self._task, RuleContainment())
        destinations = dict.fromkeys(_choose_destination(region.host, regions[0].host) for region in regions)
        for destination, region in product(destinations, regions):
            profile = region.profile
            # A deny rule may lack what an action needs, such as a user.
            with suppress(ValueError, IndexError):
                if not isinstance(profile.spec, HttpRule):
                    authoring = PROTOCOLS[profile.protocol].load_authoring()
                    yield from authoring.generate_actions(profile.rule, destination, drill_input)
                    continue
                methods = [other.method for other in regions if other.method != ANY_METHOD][:1]
                spec = replace(profile.spec, methods=tuple(methods or ("POST", "DELETE", "GET", "PURGE")))
                for action in generate_requests(replace(spec, paths=_choose_paths(regions)), destination, drill_input):
                    assert isinstance(action, HttpAction)
                    yield replace(action, upgrade=regions[0].upgrade)


def _remove_session_conditions(policy: Policy) -> Policy:
    """A lock or a required task refuses every example, and is compared as a setting."""
    spec = policy.spec
    if not spec.locked and spec.session.task != "required":
        return policy
    return compile_policy(
        replace(spec, locked=False, session=replace(spec.session, task="optional", taskless_rules=()))
    )


def _choose_destination(pattern: HostPattern, default: HostPattern) -> Destination:
    if pattern.network:
        host = str(pattern.network[-1 if pattern.network.num_addresses <= 2 else -2])
    else:
        host = "any.example.net" if pattern.host == "*" else pattern.host.replace("*", "any")
    port_pattern = default if default.port else pattern
    return Destination(port_pattern.scheme, host, port_pattern.port or 443)


def _choose_paths(regions: list[Region]) -> tuple[str, ...]:
    globs = [region.path for region in regions]
    if shared := patterns.intersect_segments(*(patterns.get_path_keys(glob)[0] for glob in (globs[0], globs[-1]))):
        globs.append("/" + "/".join(shared))
    paths = (
        re.sub(r"\*", _WORD, glob.replace("/**", substitute)) or "/"
        for substitute in (f"/{_WORD}", "", f"/{_WORD}/{_WORD}/{_WORD}")
        for glob in globs
    )
    return tuple(dict.fromkeys(paths))
