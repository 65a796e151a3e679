"""Validation of inbound ports and of the policy's fields for tasks, and warnings about how they combine with rules."""

from collections.abc import Iterator, Mapping, Sequence

from outgate.model.base import parse_duration
from outgate.model.containment import SharedBudget
from outgate.model.credential_kinds.base import validate_header_name
from outgate.model.inbound import InboundHttp
from outgate.model.spec import Spec
from outgate.pod import RESERVED_PORTS
from outgate.policy.findings import Finding, FindingCollector
from outgate.policy.policy import Policy
from outgate.policy.rules import UNTRUSTED, Rule

MAX_INBOUND_PORTS = 64
"""Limit: Inbound ports in a policy. Beyond it, or with a port from 14800 to 14999, the policy is invalid."""
MAX_BUDGETS = 16
"""Limit: Entries in a policy's `budgets`. Beyond it, the policy is invalid."""


def validate_task_fields(spec: Spec, rules: Mapping[str, Sequence[Rule]], report: FindingCollector) -> None:
    _validate_inbound(spec, report.for_field("inbound"))
    validate_shared_budgets(spec.budgets, report.for_field("budgets"))
    for rule, rule_spec in zip(rules["http"], spec.http, strict=True):
        for _, message in validate_header_name(rule_spec.principal_header) if rule_spec.principal_header else ():
            report.for_field(*rule.field, "principalHeader").add_error(message)
    for index, name in enumerate(spec.session.taskless_rules):
        if not any(rule.matches_any_name((name,)) for protocol_rules in rules.values() for rule in protocol_rules):
            report.for_field("session", "tasklessRules", index).add_error(f'"{name}" is not a rule or a group')


def validate_shared_budgets(budgets: Sequence[SharedBudget], report: FindingCollector) -> None:
    if len(budgets) > MAX_BUDGETS:
        report.add_error(f"there are {len(budgets)} and the limit is {MAX_BUDGETS}")
    periods = [(budget.for_, round(parse_duration(budget.per))) for budget in budgets]
    for index, budget in enumerate(budgets):
        if parse_duration(budget.per) < 1:
            report.for_field(index, "per").add_error(f'"{budget.per}" is too short; use 1s or more')
        elif periods[index] in periods[:index]:
            report.for_field(index).add_error(f"the {budget.for_} already has a budget for {budget.per}; merge the two")


def _validate_inbound(spec: Spec, report: FindingCollector) -> None:
    inbound = spec.inbound
    if (port_count := len(inbound.all_ports)) > MAX_INBOUND_PORTS:
        report.for_field("ports").add_error(f"there are {port_count} and the limit is {MAX_INBOUND_PORTS}; remove some")
        return
    port_reports = [report.for_field("ports", index) for index in range(len(inbound.ports))]
    for index, listener in enumerate(inbound.http):
        port_reports.append(report.for_field("http", index, "port"))
        _validate_listener(listener, report.for_field("http", index))
        if inbound.all_ports.count(listener.port) > 1:
            port_reports[-1].add_error(f"{listener.port} is listed twice under inbound; keep one")
    for port, port_report in zip(inbound.all_ports, port_reports, strict=True):
        if port in RESERVED_PORTS:
            port_report.add_error(
                f"{port} is among Outgate's own ({RESERVED_PORTS[0]} to {RESERVED_PORTS[-1]}); choose another"
            )


def _validate_listener(listener: InboundHttp, report: FindingCollector) -> None:
    from outgate.containment.jsonpath import FieldPath

    if not listener.audience:
        report.for_field("audience").add_error("is empty; name the audience that the issuer gives this service")
    if listener.issuer.startswith("http://"):
        report.for_field("issuer").add_warning("its keys are fetched without TLS, so they could be forged; use https")
    if listener.issuer_ca is not None and "-----BEGIN CERTIFICATE-----" not in listener.issuer_ca:
        report.for_field("issuerCa").add_error("has no certificate; paste the CA's PEM")
    conversation_path = listener.conversation.body if listener.conversation else None
    for field, path in ((("summary",), listener.summary), (("conversation", "body"), conversation_path)):
        try:
            if path is not None:
                FieldPath(path)
        except ValueError as error:
            report.for_field(*field).add_error(str(error))


def lint_task_fields(policy: Policy) -> Iterator[Finding]:
    spec, session = policy.spec, policy.spec.session
    is_isolated = session.isolation == "perTask"
    if spec.inbound.all_ports and not is_isolated:
        message = (
            "the pod serves inbound traffic, and every caller shares its labels and vouched values; "
            "set session.isolation to perTask"
        )
        yield Finding(("inbound",), message, error=False)
    # A pod with an inbound port starts untrusted, so that label cannot spill over.
    initial_labels = {UNTRUSTED} if spec.inbound.all_ports else set()
    for protocol, rules in policy.rules.items():
        for rule in (rule for rule in rules if not rule.denies):
            is_listed = rule.matches_any_name(session.taskless_rules)
            if protocol == "tcp" and session.task == "required" and not is_listed:
                message = (
                    f'rule "{rule.name}" can never match: session.task is required, and a TCP connection cannot name '
                    "a task; list it in session.tasklessRules, or remove it"
                )
                yield Finding(rule.field, message, error=False)
            elif is_isolated and (protocol == "tcp" or is_listed) and (labels := rule.labels - initial_labels):
                message = (
                    f'rule "{rule.name}" is used with no task, so every task in the pod would become '
                    f"{' and '.join(sorted(labels))}; reach this data through a rule whose actions name their task"
                )
                yield Finding(rule.field, message, error=False)
