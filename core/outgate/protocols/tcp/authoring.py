"""Builds TCP connections from command lines, test files and records, and drafts rules for them."""

from collections.abc import Iterator, Mapping, Sequence

from outgate.action import Action, Destination
from outgate.authoring import actions
from outgate.authoring.reconstruction import MissingData, RecordedAction
from outgate.policy.rules import Rule
from outgate.protocols.authoring import (
    DrillInput,
    ExplainOptions,
    HostUsage,
    ProtocolAuthoring,
    StepKind,
    SuggestedRule,
)
from outgate.protocols.base import Facts

_PROTOCOL_NOTES = {
    22: "This relays SSH unread, with the agent's own key. An ssh rule would limit commands and keep the key in Vault.",
    5432: "This relays SQL unread, with the agent's own login. A postgres rule would limit statements and tables.",
}


class _TcpHostUsage(HostUsage):
    def add_action(self, recorded: RecordedAction) -> None:
        """A connection has nothing to collect but its destination."""

    def suggest_rules(self, destination: Destination, omitted: dict[str, str]) -> Iterator[SuggestedRule]:
        notes = [_PROTOCOL_NOTES[destination.port]] if destination.port in _PROTOCOL_NOTES else []
        yield SuggestedRule("tcp", {"name": "tcp", "hosts": [destination.authority], "class": "write"}, notes)


class TcpAuthoring(ProtocolAuthoring[Rule]):
    syntax = "tcp HOST:PORT"

    def parse_arguments(self, arguments: Sequence[str], options: ExplainOptions) -> Action:
        if len(arguments) != 2:
            raise ValueError(f'"{" ".join(arguments)}" is not an action')
        return actions.build_connection(arguments[1])

    def get_step_kinds(self) -> Mapping[str, StepKind]:
        return {"tcp": StepKind(lambda step: actions.build_connection(step.tcp or ""), "HOST:PORT")}

    def rebuild_action(self, target: str, facts: Facts, missing_data: set[MissingData]) -> Action | None:
        return actions.build_connection(target) if target.startswith("tcp://") else None

    def create_host_usage(self) -> HostUsage:
        return _TcpHostUsage()

    def generate_actions(self, rule: Rule, destination: Destination, drill_input: DrillInput) -> Iterator[Action]:
        yield Action(destination)
