"""The entry for PostgreSQL in the table of protocols."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from outgate.action import ActionPart
from outgate.model.base import MAX_NAME_LENGTH, Effect
from outgate.model.credentials import Credential
from outgate.model.postgres import PostgresRule
from outgate.model.spec import Spec
from outgate.policy.findings import FindingCollector
from outgate.policy.rules import CompileContext, Rule
from outgate.protocols.base import BufferedBody, Facts, Protocol, ValueExtractor
from outgate.records.redaction import REDACTED, redact_command
from outgate.state import State
from outgate.trace import GuardedValue

if TYPE_CHECKING:
    from outgate.protocols.authoring import ProtocolAuthoring
    from outgate.protocols.postgres.action import PostgresAction

# Without one of these, the text has no string literal and no comment, and so no secret.
_QUOTE_OR_COMMENT = re.compile(r"""['"]|\$\D|--|/\*""")
# These statements are refused, and the refusal's record must not keep their secret.
_SECRET_LITERAL = re.compile(r"""(?i)((?:outgate\.task\s*+(?:=|to|',)|password)\s*+')[^'\s]++(?=')""")
_MAX_REDACTED_LENGTH = 16384


class PostgresProtocol(Protocol[PostgresRule, "PostgresAction"]):
    schemes = ("postgres",)
    client_sends_host = False

    def compile_rule(self, rule: PostgresRule, context: CompileContext, report: FindingCollector) -> Rule:
        from outgate.protocols.postgres.rule import CompiledPostgresRule

        return CompiledPostgresRule(rule, context, report)

    def validate_credential(self, credential: Credential, rule: PostgresRule, report: FindingCollector) -> None:
        if credential.settings.protocol != "postgres":
            report.add_error(f'"{credential.name}" is not a PostgreSQL login; give it inject: {{postgres: {{}}}}')

    def create_deny_all_rules(self, prefix: str, hosts: tuple[str, ...], spec: Spec) -> Iterator[PostgresRule]:
        # Otherwise a connection is relayed as TCP, if at all, and a sidecar need not know this protocol.
        if spec.postgres:
            yield PostgresRule(name=f"{prefix}.postgres"[:MAX_NAME_LENGTH], hosts=hosts, effect=Effect.DENY)

    def format_target(self, action: PostgresAction) -> str:
        summary = action.format_summary()[:_MAX_REDACTED_LENGTH]
        if not _QUOTE_OR_COMMENT.search(action.sql):
            return summary
        return redact_command(_SECRET_LITERAL.sub(rf"\1{REDACTED}", summary))

    def extract_facts(self, action: PostgresAction) -> Facts | None:
        """The values of parameters are not recorded, as an HTTP body is not."""
        facts: Facts = {"postgres": action.phase}
        if action.parameters:
            facts["parameters"] = len(action.parameters)
        if action.source_sql:
            facts["source"] = redact_command(action.source_sql[:4096])
        if action.task_token:
            facts["token"] = True
        return facts

    def get_body(self, action: PostgresAction) -> BufferedBody | None:
        """Parameters are in the outbound text. The rows of a COPY arrive after the decision, so no scan reads them."""
        from outgate.protocols.postgres.statements import Command

        is_copy = action.phase == "execute" and action.get_statement().command is Command.COPY_IN
        return BufferedBody(action.sql.encode() if is_copy else b"", complete=True, encoded=is_copy)

    def get_metadata_text(self, action: PostgresAction, *, with_authentication: bool) -> bytes:
        return b""

    def find_guarded_values(
        self, guard: ValueExtractor, action: PostgresAction, part: ActionPart | None, state: State
    ) -> Sequence[GuardedValue]:
        return guard.find_values(action, part, state)

    def load_authoring(self) -> ProtocolAuthoring[Any]:
        from outgate.protocols.postgres.authoring import PostgresAuthoring

        return PostgresAuthoring()
