"""The entry for raw TCP in the table of protocols."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from outgate.action import Action, ActionPart
from outgate.model.base import Effect
from outgate.model.credentials import Credential
from outgate.model.rule import TcpRule
from outgate.model.spec import Spec
from outgate.policy.findings import FindingCollector
from outgate.policy.rules import CompileContext, Rule
from outgate.protocols.base import BufferedBody, Facts, Protocol, ValueExtractor
from outgate.records.redaction import redact_command
from outgate.state import State
from outgate.trace import GuardedValue

if TYPE_CHECKING:
    from outgate.protocols.authoring import ProtocolAuthoring


class TcpProtocol(Protocol[TcpRule, Action]):
    schemes = ("tcp",)
    client_sends_host = False

    def compile_rule(self, rule: TcpRule, context: CompileContext, report: FindingCollector) -> Rule:
        return Rule(rule, "tcp", context, report)

    def validate_credential(self, credential: Credential, rule: TcpRule, report: FindingCollector) -> None:
        report.add_error(f'rule "{rule.name}" does not parse its traffic, so it cannot send "{credential.name}"')

    def create_deny_all_rules(self, prefix: str, hosts: tuple[str, ...], spec: Spec) -> Iterator[TcpRule]:
        yield TcpRule(name=f"{prefix}.tcp", hosts=hosts, effect=Effect.DENY)

    def format_target(self, action: Action) -> str:
        return redact_command(action.format_summary())

    def extract_facts(self, action: Action) -> Facts | None:
        return None

    def get_body(self, action: Action) -> BufferedBody | None:
        return None

    def get_metadata_text(self, action: Action, *, with_authentication: bool) -> bytes:
        return b""

    def find_guarded_values(
        self, guard: ValueExtractor, action: Action, part: ActionPart | None, state: State
    ) -> Sequence[GuardedValue]:
        return []

    def load_authoring(self) -> ProtocolAuthoring[Any]:
        from outgate.protocols.tcp.authoring import TcpAuthoring

        return TcpAuthoring()
