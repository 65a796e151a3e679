"""The destination of an SSH port forward."""

from outgate.action import Destination
from outgate.policy.addresses import check_forward_target
from outgate.policy.hosts import parse_destination
from outgate.policy.policy import Policy
from outgate.reasons import ActionRefusedError, Reason


def parse_forward_target(policy: Policy, host: str, port: int) -> Destination:
    """Return the destination, or raise `ActionRefusedError` if no rule can permit it.

    The SSH server resolves a DNS name, so its address is not checked.
    """
    try:
        target = parse_destination("tcp", f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except ValueError as error:
        raise ActionRefusedError(Reason.MALFORMED, f"Cannot forward: {error}.") from None
    check_forward_target(policy, target)
    return target
