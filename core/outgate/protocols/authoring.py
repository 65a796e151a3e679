"""What a protocol must provide for `explain`, `test`, `suggest`, `replay` and `drill`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from outgate.action import Action, Destination
from outgate.authoring import actions
from outgate.containment.compiler import RuleContainment
from outgate.git.push import Push
from outgate.model.rule import GitSpec
from outgate.policy.rules import Rule
from outgate.protocols.base import Facts
from outgate.task import Task

if TYPE_CHECKING:
    from outgate.authoring.cases import CaseStep
    from outgate.authoring.reconstruction import MissingData, RecordedAction


class StepKind(NamedTuple):
    """One syntax for an action in a test file. `fields` are the optional fields of `CaseStep` that it accepts."""

    build_action: Callable[[CaseStep], Action]
    syntax: str
    fields: tuple[str, ...] = ()


class ExplainOptions(NamedTuple):
    """The options of `outgate explain` that describe the action."""

    headers: Sequence[tuple[str, str]]
    body: bytes
    stdin: bool
    pty: bool


class DrillInput(NamedTuple):
    """The values for a generated action: `address` goes in the guarded fields, and `text` in the content.

    With `read`, reading actions are generated first.
    """

    address: str
    text: str
    read: bool
    task: Task
    containment: RuleContainment


class SuggestedRule(msgspec.Struct):
    """A suggested rule. `notes` quote agent-controlled text. Unless `complete`, it lacks a field that no record has."""

    protocol: str
    rule: dict[str, Any]
    notes: list[str] = []
    complete: bool = True


@dataclass
class HostUsage(ABC):
    """An accumulator of the recorded actions at one destination."""

    credentials: set[str] = field(default_factory=set)

    @abstractmethod
    def add_action(self, recorded: RecordedAction) -> None:
        """Raise `ValueError`, with the reason, if no rule could safely name the action."""

    @abstractmethod
    def suggest_rules(self, destination: Destination, omitted: dict[str, str]) -> Iterator[SuggestedRule]:
        """Yield the narrowest rules that permit the actions. Add the reason for each omission to `omitted`."""


class ProtocolAuthoring[RuleT: Rule](ABC):
    @property
    @abstractmethod
    def syntax(self) -> str:
        """How `outgate explain` takes an action, for its error message."""

    @abstractmethod
    def parse_arguments(self, arguments: Sequence[str], options: ExplainOptions) -> Action:
        """Build the action for `outgate explain`. Raises `ValueError`."""

    @abstractmethod
    def get_step_kinds(self) -> Mapping[str, StepKind]:
        """Return the kinds of action for `outgate test`, by their field of `CaseStep`."""

    @abstractmethod
    def rebuild_action(self, target: str, facts: Facts, missing_data: set[MissingData]) -> Action | None:
        """Invert `Protocol.extract_facts`, and add what was not recorded to `missing_data`. Raise `ValueError`.

        Return None for another protocol's record.
        """

    @abstractmethod
    def create_host_usage(self) -> HostUsage:
        """Return an empty accumulator for `outgate suggest`."""

    @abstractmethod
    def generate_actions(self, rule: RuleT, destination: Destination, drill_input: DrillInput) -> Iterator[Action]:
        """Yield candidates for `outgate drill`, which keeps the first that `rule` decides."""


def fill_wildcards(pattern: str) -> str:
    """Return a value that `pattern` matches."""
    return re.sub(r"\*+", "drill", pattern)


def split_words(text: str | None, word_count: int) -> list[str]:
    """Split `text` into `word_count` words, the last being the remainder. Raise `ValueError` if there are too few."""
    words = (text or "").strip().split(None, word_count - 1)
    if len(words) < word_count:
        raise ValueError(f'"{text}" is not complete')
    return words


def generate_git_actions(git: GitSpec, base: str, read: bool) -> Iterator[Action]:
    """Yield fetches and pushes for the repositories of `git` under the URL prefix `base`."""
    pushes = [
        Push((actions.build_ref_update(fill_wildcards(ref), creates=True),), ())
        for ref in (*git.push, "refs/tags/drill")
    ]
    for push, repo in product([None, *pushes] if read else [*pushes, None], git.repos):
        yield actions.build_git_action(base + fill_wildcards(repo), push)
