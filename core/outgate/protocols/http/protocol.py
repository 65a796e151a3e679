"""The entry for HTTP and HTTPS in the table of protocols."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from outgate.action import ActionPart
from outgate.model.base import Effect
from outgate.model.credentials import Credential
from outgate.model.http import HttpRule
from outgate.model.spec import Spec
from outgate.policy.findings import FindingCollector
from outgate.policy.hosts import parse_host_pattern
from outgate.policy.rules import CompileContext, Rule
from outgate.protocols.base import BufferedBody, Facts, Protocol, ValueExtractor
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.facts import extract_request_facts
from outgate.records.redaction import redact_target
from outgate.state import State
from outgate.trace import GuardedValue

if TYPE_CHECKING:
    from outgate.protocols.authoring import ProtocolAuthoring


class HttpProtocol(Protocol[HttpRule, HttpAction]):
    schemes = ("https", "http")
    client_sends_host = True

    def compile_rule(self, rule: HttpRule, context: CompileContext, report: FindingCollector) -> Rule:
        from outgate.protocols.http.rule import CompiledHttpRule

        return CompiledHttpRule(rule, context, report)

    def validate_credential(self, credential: Credential, rule: HttpRule, report: FindingCollector) -> None:
        if credential.settings.protocol != "http":
            report.add_error(
                f'"{credential.name}" does not say how HTTP carries it; give it inject, such as {{bearer: {{}}}}'
            )
        for host in rule.hosts:
            if credential.settings.requires_tls and host.lower().startswith("http://"):
                report.add_error(f'"{credential.name}" is a TLS certificate, and "{host}" is cleartext; remove http://')
            elif _is_cleartext_host(host):
                report.add_warning(f'"{credential.name}" crosses the network in the clear to "{host}"; prefer TLS')
        try:
            credential.settings.validate_http_rule(rule)
        except ValueError as error:
            report.add_error(str(error))

    def create_deny_all_rules(self, prefix: str, hosts: tuple[str, ...], spec: Spec) -> Iterator[HttpRule]:
        yield HttpRule(name=f"{prefix}.http", hosts=hosts, effect=Effect.DENY)

    def format_target(self, action: HttpAction) -> str:
        return redact_target(action.format_summary())

    def extract_facts(self, action: HttpAction) -> Facts | None:
        return extract_request_facts(action)

    def get_body(self, action: HttpAction) -> BufferedBody | None:
        return (
            None
            if action.upgrade
            else BufferedBody(action.body, action.complete, b"content-encoding" in action.headers)
        )

    def get_metadata_text(self, action: HttpAction, *, with_authentication: bool) -> bytes:
        return action.get_metadata_text(with_authentication=with_authentication)

    def find_guarded_values(
        self, guard: ValueExtractor, action: HttpAction, part: ActionPart | None, state: State
    ) -> Sequence[GuardedValue]:
        return guard.find_values(action, part, state)

    def load_authoring(self) -> ProtocolAuthoring[Any]:
        from outgate.protocols.http.authoring import HttpAuthoring

        return HttpAuthoring()


def _is_cleartext_host(host: str) -> bool:
    """Whether the host pattern `host` is reached without TLS over a non-loopback network."""
    try:
        pattern = parse_host_pattern(host, "https")
    except ValueError:
        return False
    is_loopback = pattern.network.is_loopback if pattern.network else pattern.host == "localhost"
    return pattern.scheme == "http" and not is_loopback
