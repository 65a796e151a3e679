"""Checks a host against the ceilings that are compiled into a policy."""

from outgate.action import Destination
from outgate.model.ceiling import CEILING_KIND, CEILING_PREFIX
from outgate.policy.policy import Policy
from outgate.reasons import ActionRefusedError, Reason


def check_allowed_host(policy: Policy, host: str) -> None:
    """Raise `ActionRefusedError` if `host` is outside a ceiling's `allowedHosts`."""
    for ceiling_name, allowed_hosts in policy.host_allowlists:
        if not allowed_hosts.matches_host(host):
            detail = f'{host} is not among the allowedHosts of the {CEILING_KIND} "{ceiling_name}".'
            raise ActionRefusedError(Reason.RULE_DENIES, detail)


def check_denied_host(policy: Policy, destination: Destination) -> None:
    """Raise `ActionRefusedError` if a ceiling's `deniedHosts` has `destination`. The policy's own rules are ignored."""
    for rule in policy.get_table(destination).deny_all_rules:
        if rule.name.startswith(CEILING_PREFIX):
            raise ActionRefusedError(Reason.RULE_DENIES, f'Rule "{rule.name}" denies {destination.host}.', rule.name)
