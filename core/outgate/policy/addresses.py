"""Checks the IP addresses that a permitted host name resolves to, against server-side request forgery."""

from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import NamedTuple

from outgate.action import Destination
from outgate.policy.ceiling_hosts import check_allowed_host
from outgate.policy.hosts import Address, parse_address
from outgate.policy.policy import Policy
from outgate.policy.rules import Rule
from outgate.reasons import ActionRefusedError, Reason

_METADATA_NETWORKS = [
    ip_network(text)
    for text in (
        "169.254.169.0/24",  # most clouds
        "169.254.170.0/24",  # AWS task and pod identity
        "169.254.0.23/32",  # Tencent
        "168.63.129.16/32",  # Azure's wire server
        "100.100.100.200/32",  # Alibaba
        "192.0.0.192/32",  # Oracle
        "fd00:ec2::/64",  # AWS
        "fd20:ce::254/128",  # Google
    )
]
_METADATA_NAMES = frozenset({"metadata.google.internal", "metadata.goog"})
_EMBEDS_IPV4 = (ip_network("64:ff9b::/96"), ip_network("::/96"))

# Private, though some versions of Python count them as global.
_EXTRA_PRIVATE_NETWORKS = (ip_network("fec0::/10"), ip_network("64:ff9b:1::/48"), ip_network("192.0.0.0/24"))


class _AddressInfo(NamedTuple):
    address: Address
    text: str
    is_metadata: bool
    is_unicast: bool
    is_public: bool


@lru_cache(maxsize=4096)
def _classify_address(address: Address) -> _AddressInfo:
    address = _extract_ipv4(address)
    return _AddressInfo(
        address,
        str(address),
        is_metadata=any(address in network for network in _METADATA_NETWORKS),
        is_unicast=not (address.is_unspecified or address.is_multicast),
        is_public=address.is_global and not any(address in network for network in _EXTRA_PRIVATE_NETWORKS),
    )


def _extract_ipv4(address: Address) -> Address:
    """Return the IPv4 address embedded in a NAT64, 6to4 or mapped address, or else `address`."""
    if isinstance(address, IPv6Address) and int(address) > 1:
        if any(address in network for network in _EMBEDS_IPV4):
            return IPv4Address(address.packed[12:])
        return address.ipv4_mapped or address.sixtofour or address
    return address


def check_host(policy: Policy, rule: Rule | None, destination: Destination) -> None:
    """Run the checks that need no DNS resolution. Raise `ActionRefusedError`."""
    if destination.host in _METADATA_NAMES:
        raise _create_metadata_error(destination)
    if policy.host_allowlists:
        check_allowed_host(policy, destination.host)
    if (address := parse_address(destination.host)) is not None:
        check_address(policy, rule, destination, address)


def check_forward_target(policy: Policy, destination: Destination) -> None:
    """Like `check_host`, but permit a private address, which is one of the SSH server's own network."""
    if destination.host in _METADATA_NAMES:
        raise _create_metadata_error(destination)
    if (address := parse_address(destination.host)) is not None:
        _check_not_forbidden(policy, destination, address)


def _check_not_forbidden(policy: Policy, destination: Destination, address: Address) -> None:
    address_info = _classify_address(address)
    if address_info.is_metadata:
        raise _create_metadata_error(destination)
    if not address_info.is_unicast:
        raise ActionRefusedError(Reason.FORBIDDEN_ADDRESS, f"{destination.host} is not a unicast address.")
    resolved = Destination(destination.scheme, address_info.text, destination.port)
    for deny_rule in policy.get_table(resolved).deny_all_rules:
        if any(host.network and host.matches(resolved) for host in deny_rule.hosts):
            detail = f'Rule "{deny_rule.name}" denies the address of {destination.host}.'
            raise ActionRefusedError(Reason.RULE_DENIES, detail, deny_rule.name)


def check_address(policy: Policy, rule: Rule | None, destination: Destination, address: Address) -> None:
    """Raise `ActionRefusedError` unless `rule` permits connecting to `destination` at `address`.

    `rule` is None for an action that matches no rule, under audit mode or `defaultEffect: approve`.
    """
    _check_not_forbidden(policy, destination, address)
    address_info = _classify_address(address)
    if address_info.is_public or (rule is None and policy.spec.mode == "audit"):
        return
    if rule is None:
        raise ActionRefusedError(
            Reason.PRIVATE_ADDRESS, f"{destination.host} has a private address, which only a rule can permit."
        )
    if any(address_info.address in network for network in rule.networks):
        return
    if not any(not host.wildcard and host.matches(destination) for host in rule.hosts):
        raise ActionRefusedError(
            Reason.PRIVATE_ADDRESS,
            f'{destination.host} has a private address, which the wildcard in rule "{rule.name}" does not '
            "reach. The rule must name the host, or list the range under networks.",
            rule.name,
        )


def _create_metadata_error(destination: Destination) -> ActionRefusedError:
    return ActionRefusedError(
        Reason.FORBIDDEN_ADDRESS, f"{destination.host} is a cloud metadata endpoint, which no rule can reach."
    )
