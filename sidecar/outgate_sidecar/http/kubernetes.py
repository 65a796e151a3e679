"""Compares a Kubernetes write with the live object, to verify a named operation or show a diff on a card."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from outgate.decide import decide
from outgate.headline import Evidence
from outgate.policy.decision import Decision
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import read_body
from outgate.protocols.http.matchers.kubernetes_diff import find_changes, find_sensitive_changes, format_diff
from outgate.protocols.http.matchers.kubernetes_operations import (
    NO_OPERATION,
    UNVERIFIED,
    get_field,
    identify_live_operation,
)
from outgate.protocols.http.matchers.kubernetes_requests import KubernetesRequest
from outgate.protocols.http.matchers.kubernetes_rollback import restore_rollback
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.kubernetes_lookups import ObjectClient
from outgate_sidecar.session.session import Session

type ClientFactory = Callable[[CompiledHttpRule, HttpAction], ObjectClient]


async def verify_operation(session: Session, create_client: ClientFactory, action: HttpAction) -> bool:
    """Set `action.live_operation` if a rule is waiting for it, and return whether one was."""
    policy = session.policy
    rule = decide(policy, session.state, action, monotonic()).rule
    if not isinstance(rule, CompiledHttpRule) or rule.spec.kubernetes is None:
        return False
    request = next(iter(rule.parse_parts(action, rule.get_variants(action)[0])), None)
    if not isinstance(request, KubernetesRequest) or request.operation != UNVERIFIED:
        return False

    def redact(document: Any) -> None:
        for field in policy.containment.by_rule[rule].redact:
            field.remove_matches(document)

    client, target = create_client(rule, action), (request.group, request.resource)
    live, result = states = await client.fetch_states(request)
    operation = identify_live_operation(target, live, result, ())
    if operation == NO_OPERATION and get_field(live, ("spec", "template")) != get_field(result, ("spec", "template")):
        revisions = await client.fetch_revisions(live)
        operation = identify_live_operation(target, live, result, revisions)
        if operation == NO_OPERATION and action.method == "PATCH":
            patch = read_body(action).value
            operation, action.restored_body = restore_rollback(target, patch, states, revisions, redact)
    action.live_operation = operation.name, operation.value
    return True


async def collect_diff(create_client: ClientFactory, action: HttpAction, decision: Decision) -> Sequence[Evidence]:
    """Return the sensitive changes and the diff of a held write, or why there are none. `action` is complete."""
    rule, request = decision.rule, decision.parts[0]
    assert isinstance(request, KubernetesRequest)
    try:
        if not isinstance(rule, CompiledHttpRule):
            raise ActionRefusedError(Reason.NO_RULE, "No rule permits a dry run.")
        if decision.signals:
            raise ActionRefusedError(Reason.SIGNAL, "A dry run would send the data that raised the signal.")
        changes = list(find_changes(*await create_client(rule, action).fetch_states(request)))
        title = "Diff against the live object, from a dry run"
        evidence = []
    except ActionRefusedError as refusal:
        evidence = [Evidence("No diff against the live object", refusal.detail)]
        try:
            changes = list(find_changes(None, read_body(action).value))
        except ActionRefusedError:
            return evidence
        title = "Fields in the request"
    if sensitive_changes := find_sensitive_changes(changes):
        paths = "\n".join(f"{category}: {path}" for category, path in sensitive_changes.items())
        evidence.append(Evidence(f"Sensitive change: {', '.join(sensitive_changes)}", paths))
    diff = format_diff(changes, is_secret=request.resource == "secrets", is_restored=action.restored_body is not None)
    return [*evidence, Evidence(title, diff or "No change.")]
