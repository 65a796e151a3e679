"""The entry for SSH in the table of protocols."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from outgate.action import ActionPart
from outgate.git.push import extract_push_facts
from outgate.model.base import Effect
from outgate.model.credentials import Credential
from outgate.model.spec import Spec
from outgate.model.ssh import SshRule
from outgate.policy.findings import FindingCollector
from outgate.policy.rules import CompileContext, Rule
from outgate.protocols.base import BufferedBody, Facts, Protocol, ValueExtractor
from outgate.protocols.ssh.action import BaseSshAction, ForwardAction, SftpAction, SshAction
from outgate.records.redaction import redact_command
from outgate.state import State
from outgate.trace import GuardedValue

if TYPE_CHECKING:
    from outgate.protocols.authoring import ProtocolAuthoring


class SshProtocol(Protocol[SshRule, BaseSshAction]):
    schemes = ("ssh",)
    client_sends_host = False

    def compile_rule(self, rule: SshRule, context: CompileContext, report: FindingCollector) -> Rule:
        from outgate.protocols.ssh.rule import CompiledSshRule

        return CompiledSshRule(rule, context, report)

    def validate_credential(self, credential: Credential, rule: SshRule, report: FindingCollector) -> None:
        if credential.settings.protocol != "ssh":
            report.add_error(
                f'"{credential.name}" is for HTTP; SSH takes signRole, a private key with no inject, '
                "or inject: {sshPassword: {}}"
            )

    def create_deny_all_rules(self, prefix: str, hosts: tuple[str, ...], spec: Spec) -> Iterator[SshRule]:
        # Otherwise nothing is sent by SSH, and a sidecar need not load the code for it.
        if spec.ssh or spec.mode == "audit":
            yield SshRule(name=f"{prefix}.ssh", hosts=hosts, effect=Effect.DENY)
        if any(rule.forward for rule in spec.ssh):
            yield SshRule(name=f"{prefix}.forward", hosts=("*",), forward=hosts, effect=Effect.DENY)

    def format_target(self, action: BaseSshAction) -> str:
        return redact_command(action.format_summary())

    def extract_facts(self, action: BaseSshAction) -> Facts | None:
        """Include the kind of action, because a command's text can imitate the summary of any other kind."""
        if isinstance(action, ForwardAction):
            return {"ssh": "forward", "to": action.target.authority}
        if isinstance(action, SftpAction):
            accesses = [[access.mode.value, _redact_path(access.path)] for access in action.accesses if access.path]
            return {"ssh": "sftp", "operation": action.operation, "uses": accesses}
        assert isinstance(action, SshAction)
        facts: Facts = {"ssh": "shell" if action.command is None else "command"}
        flags = {"stdin": action.stdin, "pty": action.pty, "token": bool(action.token)}
        facts |= {name: True for name, is_set in flags.items() if is_set}
        return facts | extract_push_facts(action.push) if action.push else facts

    def get_body(self, action: BaseSshAction) -> BufferedBody | None:
        return None

    def get_metadata_text(self, action: BaseSshAction, *, with_authentication: bool) -> bytes:
        return b""

    def find_guarded_values(
        self, guard: ValueExtractor, action: BaseSshAction, part: ActionPart | None, state: State
    ) -> Sequence[GuardedValue]:
        return []

    def load_authoring(self) -> ProtocolAuthoring[Any]:
        from outgate.protocols.ssh.authoring import SshAuthoring

        return SshAuthoring()


def _redact_path(path: str) -> str:
    return redact_command(path.encode(errors="backslashreplace").decode())
