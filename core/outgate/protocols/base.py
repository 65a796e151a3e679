"""What a protocol must provide for its policies to be compiled and enforced.

Every member is abstract, even where most protocols give the same answer. A default would let a new protocol escape a
ceiling or a scan by omission, whereas a missing member fails the type check of the table.
"""

import typing
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from outgate.action import Action, ActionPart, Scheme
from outgate.model.credentials import Credential
from outgate.model.rule import RuleSpec
from outgate.model.spec import Spec
from outgate.policy.findings import FindingCollector
from outgate.policy.rules import CompileContext, Rule
from outgate.state import State
from outgate.trace import GuardedValue

if TYPE_CHECKING:
    from outgate.protocols.authoring import ProtocolAuthoring


type Facts = dict[str, Any]
# Marks the record of a request that the sidecar made itself, to evaluate one of the agent's.
INSPECTION_FACT = "inspection"


class BufferedBody(NamedTuple):
    """`data` is what has been read so far. If it is `encoded`, as by compression, a scan cannot read it."""

    data: bytes
    complete: bool
    encoded: bool


class ValueExtractor(typing.Protocol):
    """A compiled `guard`. The containment layer implements it."""

    def find_values(self, action: Any, part: ActionPart | None, state: State) -> Sequence[GuardedValue]: ...


class Protocol[RuleSpecT: RuleSpec, ActionT: Action](ABC):
    @property
    @abstractmethod
    def schemes(self) -> tuple[Scheme, ...]:
        """The schemes of the protocol's destinations."""

    @property
    @abstractmethod
    def client_sends_host(self) -> bool:
        """Whether a client speaks first and names its host. If not, only the policy and the dialled address do."""

    @abstractmethod
    def compile_rule(self, rule: RuleSpecT, context: CompileContext, report: FindingCollector) -> Rule:
        """Import the compiled rule's module here, so that only a policy with such a rule loads it."""

    @abstractmethod
    def validate_credential(self, credential: Credential, rule: RuleSpecT, report: FindingCollector) -> None:
        """Report an error if `rule` cannot use `credential`."""

    @abstractmethod
    def create_deny_all_rules(self, prefix: str, hosts: tuple[str, ...], spec: Spec) -> Iterator[RuleSpecT]:
        """Yield rules, named `prefix.*`, that deny every way in which `spec` could reach `hosts` by this protocol."""

    @abstractmethod
    def format_target(self, action: ActionT) -> str:
        """Return the action's summary for its record, with secrets redacted."""

    @abstractmethod
    def extract_facts(self, action: ActionT) -> Facts | None:
        """Return what `ProtocolAuthoring.rebuild_action` needs besides the target, with secrets redacted."""

    @abstractmethod
    def get_body(self, action: ActionT) -> BufferedBody | None:
        """Return the body for signals and traces to scan, or None if the action has an unbounded stream."""

    @abstractmethod
    def get_metadata_text(self, action: ActionT, *, with_authentication: bool) -> bytes:
        """Return the text outside the body and `Action.get_outbound_text`, such as trace ids."""

    @abstractmethod
    def find_guarded_values(
        self, guard: ValueExtractor, action: ActionT, part: ActionPart | None, state: State
    ) -> Sequence[GuardedValue]:
        """Return the values of the guard's fields. If there are none, the action is held."""

    @abstractmethod
    def load_authoring(self) -> ProtocolAuthoring[Any]:
        """Import and return the protocol's support for the command line, which a sidecar never loads."""


type AnyProtocol = Protocol[Any, Any]
