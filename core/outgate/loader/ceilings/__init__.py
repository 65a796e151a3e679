"""Compiles ceilings, and applies them to a policy.

The result is again a `Spec`, so `decide` enforces it. Denied hosts become `deny` rules, which take precedence.
`approvalAbove` becomes a flow that requires no label and that no policy can redefine. Required flows, signals, budgets
and approvers are written into the policy's own fields. What cannot be narrowed, such as a credential's Vault path,
locks the policy.

Reference: Ceilings / A policy that exceeds a ceiling

| The policy | When it is applied | If it preceded the ceiling |
|---|---|---|
| Has a rule for a forbidden host | A warning | That host is denied |
| Allows a class above `approvalAbove` | A warning | Those actions are held |
| Has a higher budget, other approvers or a lower quorum | A warning | The ceiling's apply |
| Has `trusted` or `accepts: [untrusted]` outside `trustedHosts`, under a required flow | A warning | It is ignored |
| Has `mode: audit`, or weakens a required flow or signal | Refused | That setting is overridden |
| Names a forbidden Vault role or path, or sends a secret outside `credentialHosts` | Refused | Stopped |
| Has a forbidden token endpoint, jump host or OIDC issuer | Refused | Stopped |

A stopped policy can still be edited, if the edit adds no further excess. A secret counts as sent to its rules' hosts,
jump hosts and `issuedTokens` hosts, and to its token endpoint.

A sidecar that is too old to enforce a ceiling denies everything until its pod is restarted. If only audit mode needs
`allowedHosts`, it enforces the rules instead. If the operator cannot read a stored ceiling, the policies that it
selects are locked, or all if its selector cannot be read.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from outgate.loader.ceilings import classes, destinations, requirements
from outgate.loader.ceilings.classes import CeilingContainment
from outgate.loader.ceilings.definition import Ceiling, load_ceiling
from outgate.model.ceiling import CEILING_PREFIX
from outgate.model.spec import Spec
from outgate.policy.findings import Finding, FindingCollector
from outgate.spend.price_table import override_prices

__all__ = ["CEILING_PREFIX", "Ceiling", "CeilingContainment", "CeilingResult", "apply_ceilings", "load_ceiling"]


class CeilingResult(NamedTuple):
    """A policy with its ceilings applied, and the findings by the name of the ceiling.

    `locks` are the errors because of which `spec` is locked. Of the `restrictions`, an error is a setting that the
    ceiling forbids and overrides.
    """

    spec: Spec
    locks: Mapping[str, list[Finding]]
    restrictions: Mapping[str, list[Finding]]

    @property
    def locking_errors(self) -> list[Finding]:
        return [finding for findings in self.locks.values() for finding in findings]

    @property
    def effects(self) -> list[Finding]:
        return [*self.locking_errors, *(finding for findings in self.restrictions.values() for finding in findings)]


def apply_ceilings(
    spec: Spec, namespace: str, ceilings: Iterable[Ceiling], preset_rule_names: Collection[str] = ()
) -> CeilingResult:
    """Apply `ceilings` to `spec`, which must be valid and have its presets expanded.

    `preset_rule_names` is the attribute of the compiled `Policy`: the rules whose class a preset states.
    """
    ceilings = list(ceilings)
    reports = {ceiling.name: FindingCollector() for ceiling in ceilings}
    locking_reports = {ceiling.name: FindingCollector() for ceiling in ceilings}
    for ceiling in ceilings:
        destinations.check_vault_access(spec, namespace, ceiling, locking_reports[ceiling.name])
        destinations.check_sidecar_connections(spec, namespace, ceiling, locking_reports[ceiling.name])
    # The second pass depends on the mode and on the classes, which any ceiling may change.
    for ceiling in ceilings:
        report = reports[ceiling.name]
        if ceiling.spec.forbid_audit_mode and spec.mode == "audit":
            report.for_field("mode").add_error(f"{ceiling} forbids audit mode, so the policy is enforced; remove mode")
            spec = replace(spec, mode="enforce")
        spec = classes.correct_classes(spec, namespace, ceiling, preset_rule_names, report)
    for ceiling in ceilings:
        report = reports[ceiling.name]
        spec = classes.add_approval_threshold(spec, ceiling, report)
        spec = destinations.bound_hosts(spec, namespace, ceiling, report)
        spec = requirements.require_flows(spec, ceiling, report)
        spec = requirements.restrict_trust(spec, namespace, ceiling, report)
        spec = requirements.require_signals(spec, ceiling, report)
        spec = requirements.require_budgets(spec, ceiling, report)
        spec = replace(spec, prices=override_prices(spec.prices, ceiling.spec.prices))
    spec = requirements.require_approvers(spec, ceilings, reports, locking_reports)
    locks, restrictions = (
        {name: report.findings for name, report in collectors.items() if report.findings}
        for collectors in (locking_reports, reports)
    )
    return CeilingResult(replace(spec, locked=True, stopped_by=tuple(locks)) if locks else spec, locks, restrictions)
