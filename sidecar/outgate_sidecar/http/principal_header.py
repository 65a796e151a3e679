"""Passes a task's principal upstream in the header that a rule names."""

from functools import lru_cache

from outgate.policy.policy import Policy
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import ActionContext


@lru_cache(maxsize=1)
def get_principal_headers(policy: Policy) -> frozenset[bytes]:
    return frozenset(rule.principal_header.lower().encode() for rule in policy.spec.http if rule.principal_header)


def set_principal_header(headers: dict[bytes, bytes], context: ActionContext) -> None:
    """Remove every rule's principal header, since two rules can reach one server, and then set this rule's."""
    reserved_names, decision = get_principal_headers(context.policy), context.decision
    for name in [name for name in headers if name.replace(b"_", b"-") in reserved_names]:
        del headers[name]
    principal = (decision.token_state or context.state).task.principal
    for rule in {part.rule for part in decision.part_decisions or (decision,)}:
        if isinstance(rule, CompiledHttpRule) and rule.spec.principal_header:
            if principal and principal.isprintable() and principal == principal.strip():
                headers[rule.spec.principal_header.lower().encode()] = principal.encode()
            elif not decision.preliminary:
                raise ActionRefusedError(
                    Reason.TASK_INVALID, f'Rule "{rule.name}" passes on the principal, and this task has no usable one.'
                )
