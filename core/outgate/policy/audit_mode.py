"""How audit mode treats SSH and PostgreSQL, whose servers the sidecar can log in to only under a rule.

Where no rule of that protocol concerns the destination, the connection is relayed as TCP, and the agent logs in by
itself. Where one does, the connection has the rule's credential, so what matches no rule is refused.
"""

from outgate.action import Destination
from outgate.model.ceiling import CEILING_PREFIX
from outgate.policy.policy import Policy, RuleTable


def get_relayed_table(policy: Policy, destination: Destination) -> RuleTable | None:
    """Return the `tcp` rules for `destination` if audit mode relays its connections as TCP, and otherwise None."""
    if policy.spec.mode != "audit" or policy.get_rules(destination):
        return None
    # A relayed connection's address is checked only against `tcp` rules, of which a ceiling always has one.
    if destination.scheme != "tcp" and any(
        rule.denies and not rule.name.startswith(CEILING_PREFIX) and any(host.network for host in rule.hosts)
        for rule in policy.rules[destination.scheme]
    ):
        return None
    return policy.get_table(destination._replace(scheme="tcp"))
