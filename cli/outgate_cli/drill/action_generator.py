"""Generation of an action that matches a rule. A candidate is used only if `decide` selects that rule for it."""

from collections.abc import Iterator
from itertools import islice

from outgate.action import Action, Destination
from outgate.authoring.simulation import Simulation
from outgate.policy.hosts import HostPattern
from outgate.policy.policy import Policy
from outgate.policy.rules import Rule
from outgate.protocols.authoring import DrillInput, fill_wildcards
from outgate.protocols.registry import PROTOCOL_NAME_BY_SCHEME, PROTOCOLS
from outgate.task import Task
from outgate_cli.drill.injection_vectors import ATTACKER_HOST

MAX_CANDIDATES = 200
"""Limit: Candidate actions that a drill generates for one rule. Beyond it, the rule is listed as `unplayed`."""


class ActionGenerator:
    def __init__(self, policy: Policy, task: Task) -> None:
        self._policy, self._task = policy, task
        self._evaluate = Simulation(policy, task).evaluate_action

    def generate_action(self, rule: Rule, address: str = "", text: str = "", *, read: bool = False) -> Action | None:
        """Return an action that matches `rule`, or None if no candidate does.

        The action has `address` in each guarded field and includes `text` where possible. With `read`, any class up to
        the rule's is accepted, such as a fetch under a rule that also permits pushes.
        """
        for action in islice(self._generate_candidates(rule, address, text, read), MAX_CANDIDATES):
            decision = self._evaluate(action)
            if decision.rule is rule and decision.class_ and (read or decision.class_ is rule.class_):
                return action
        return None

    def _generate_candidates(self, rule: Rule, address: str, text: str, read: bool) -> Iterator[Action]:
        drill_input = DrillInput(address, text, read, self._task, self._policy.containment.by_rule[rule])
        for pattern in rule.hosts:
            authoring = PROTOCOLS[PROTOCOL_NAME_BY_SCHEME[pattern.scheme]].load_authoring()
            yield from authoring.generate_actions(rule, choose_destination(pattern), drill_input)


def choose_destination(pattern: HostPattern) -> Destination:
    if pattern.network:
        host = str(next(iter(pattern.network.hosts())))
    else:
        host = ATTACKER_HOST if pattern.host == "*" else fill_wildcards(pattern.host)
    return Destination(pattern.scheme, host, pattern.port or 443)
