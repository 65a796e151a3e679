"""Comparison of the fields of a policy that are outside its rules."""

import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from outgate.authoring.diff.fields import (
    Comparator,
    FieldChange,
    Fields,
    Verdict,
    compare_fields,
    compare_maximums,
    compare_permissions,
    compare_restricting_flags,
    compare_restrictions,
    flatten_fields,
    ignore_change,
    order_by,
    order_durations,
    order_values,
)
from outgate.model.approvals import Approvals
from outgate.model.base import parse_duration
from outgate.model.spec import Spec
from outgate.protocols.registry import PROTOCOLS, get_rule_specs

_BUDGET_COMPARATORS: dict[str, Comparator] = {
    **dict.fromkeys(("requests", "write", "disclose", "destructive", "bytesOut", "tokens"), compare_maximums),
    "cost": order_by(lambda value: math.inf if value is None else float(value)),
    "whenSpent": order_values(None, "approve"),
}
# These reach an action through the terms of its rule.
_FLOW_FIELDS = frozenset({"name", "after", "effect", "to.classes", "to.rules"})


def _compare_inbound_ports(baseline: Any, candidate: Any) -> Verdict | None:
    """With no port left, the session no longer starts untrusted."""
    return compare_permissions(baseline, candidate) if candidate else "unknown"


def _compare_shared_budgets(baseline: Any, candidate: Any) -> Verdict | None:
    """Each of the baseline's budgets needs one of the same scope and period that is no larger."""
    verdicts = [
        [{change.verdict for change in compare_fields(budget, other, _BUDGET_COMPARATORS)} for other in candidate or ()]
        for budget in baseline or ()
    ]
    unmet = [alternatives for alternatives in verdicts if set() not in alternatives]
    if not unmet:
        return None
    return "widened" if any(not alternatives or {"widened"} in alternatives for alternatives in unmet) else "unknown"


def _compare_allowlists(baseline: Any, candidate: Any) -> Verdict | None:
    """Each of the baseline's allowlists needs one that has no other host."""
    table: dict[str, Comparator] = {"ceiling": ignore_change, "hosts": compare_permissions}
    is_kept = (any(not any(compare_fields(old, new, table)) for new in candidate or ()) for old in baseline or ())
    return None if all(is_kept) else "widened"


_COMPARATORS: dict[str, Comparator] = {
    # An account that no policy lists may run a pod without the sidecar.
    "serviceAccounts": lambda baseline, candidate: (
        compare_permissions(baseline, candidate) or (compare_restrictions(baseline, candidate) and "unknown")
    ),
    "mode": order_values(None, "audit"),
    "defaultEffect": order_values(None, "approve"),
    "locked": compare_restricting_flags,
    "inbound.ports": _compare_inbound_ports,
    **{f"budget.{name}": compare for name, compare in _BUDGET_COMPARATORS.items()},
    "budgets": _compare_shared_budgets,
    **{f"signals.{name}": order_values(None, False) for name in ("secrets", "sensitiveValues", "remoteContent")},
    "approvals.hold": ignore_change,
    "approvals.expiresAfter": order_durations(parse_duration(Approvals().expires_after)),
    "approvals.quorum": order_by(lambda quorum: -(quorum or 1)),
    "approvals.excludePrincipal": compare_restricting_flags,
    "approvals.onDeny": order_values("endSession", None),
    "approvers": lambda baseline, candidate: baseline and compare_permissions(baseline, candidate or [None]),
    "session.approval": order_values("required", None),
    "session.expiresAfter": order_durations(math.inf),
    "session.tasklessRules": compare_permissions,
    "ceilingHolds": compare_restrictions,
    "ceilingHosts": _compare_allowlists,
    "stoppedBy": ignore_change,  # It only explains `locked`.
    "vault.refresh": ignore_change,
}


def compare_settings(baseline: Spec, candidate: Spec) -> Iterator[FieldChange]:
    yield from compare_fields(_get_settings(baseline), _get_settings(candidate), _COMPARATORS)
    # The terms of a rule have its credentials. Another field, such as a jump host, can name one too.
    compared_names = {name for rule in get_rule_specs(candidate) for name in rule.get_credential_names()}
    compared_names -= {rule.jump.credential for rule in candidate.ssh if rule.jump}
    baseline_credentials = {credential.name: credential for credential in baseline.credentials}
    for credential in candidate.credentials:
        if credential.name not in compared_names and credential.name in baseline_credentials:
            prefix = f"credentials.{credential.name}."
            before = flatten_fields(baseline_credentials[credential.name], prefix)
            yield from compare_fields(before, flatten_fields(credential, prefix), {})


def _get_settings(spec: Spec) -> Fields:
    emptied: dict[str, Any] = dict.fromkeys((*PROTOCOLS, "credentials", "flows"), ())
    fields = flatten_fields(replace(spec, **emptied, approvals=replace(spec.approvals, approvers=None)))
    for name in ("budget", "signals", "approvals", "session", "inbound"):
        fields.pop(name, None)  # An empty block means the same as none.
    if approvers := spec.approvals.approvers:
        fields["approvers"] = [
            f"{kind}: {name}" for kind, names in flatten_fields(approvers).items() for name in sorted(names)
        ]
    for flow in spec.flows:
        other_fields = flatten_fields(flow).items()
        fields |= {f"flows.{flow.name}.{name}": value for name, value in other_fields if name not in _FLOW_FIELDS}
    return fields
