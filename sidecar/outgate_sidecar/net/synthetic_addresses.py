"""Maps each name that the agent resolves to a synthetic address, and a connection's address back to the name."""

import errno
import socket
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from outgate.pod import CAPTURE_PORT, CAPTURE_PROBE_ADDRESS, SYNTHETIC_IPV6_PREFIX, SYNTHETIC_NETWORK
from outgate.policy.hosts import parse_address
from outgate.policy.policy import Policy
from outgate.protocols.registry import PROTOCOLS

MAX_NAMES = 8192
"""Limit: Resolved names that are cached. Beyond it, the least recently resolved name is evicted."""

_NETWORK = IPv4Network(SYNTHETIC_NETWORK)
_IPV6_NETWORK = IPv6Network(f"{SYNTHETIC_IPV6_PREFIX}{_NETWORK.network_address}/{96 + _NETWORK.prefixlen}")


def detect_address_prefix() -> str:
    """Return the text that precedes each synthetic IPv4 address in this pod. It is empty if the pod routes IPv4.

    The kernel routes a packet before the capture rules see it. Connecting a UDP socket finds the route, and sends
    nothing.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        has_no_route = probe.connect_ex((CAPTURE_PROBE_ADDRESS, CAPTURE_PORT)) == errno.ENETUNREACH
    return SYNTHETIC_IPV6_PREFIX if has_no_route else ""


def remove_address_prefix(address: str) -> str:
    """Return the IPv4 form of a synthetic IPv6 address, and any other `address` unchanged."""
    parsed = parse_address(address)
    return (
        str(IPv4Address(parsed.packed[12:])) if isinstance(parsed, IPv6Address) and parsed in _IPV6_NETWORK else address
    )


class SyntheticAddressMap:
    """An address is derived from the name's hash, so it is stable across restarts and evictions."""

    def __init__(self, search_domains: Sequence[str], address_prefix: str = "") -> None:
        self.address_prefix = address_prefix
        self._search_domains = search_domains
        self._names_by_address: OrderedDict[str, str] = OrderedDict()

    def allocate_address(self, name: str) -> str:
        seed = zlib.crc32(name.encode())
        while self._names_by_address.setdefault(address := _compute_address(seed), name) != name:
            seed += 1
        self._names_by_address.move_to_end(address)
        if len(self._names_by_address) > MAX_NAMES:
            self._names_by_address.popitem(last=False)
        return address

    def get_host(self, address: str, policy: Policy) -> str:
        """Return the host name for `address`, or `address` itself if it has no mapping."""
        queried_name = self._names_by_address.get(address) or self._recompute_name(address, policy)
        return address if queried_name is None else self.remove_search_domain(queried_name, policy)

    def remove_search_domain(self, queried_name: str, policy: Policy) -> str:
        """Return the host that the agent meant by `queried_name`.

        Every query is answered, so a resolver stops at its first candidate: the name with the first search domain
        appended. This method removes that suffix and repeats the search against the policy's hosts.
        """
        bare_name = queried_name.removesuffix(f".{self._search_domains[0]}") if self._search_domains else queried_name
        for candidate in (queried_name, bare_name, *(f"{bare_name}.{domain}" for domain in self._search_domains)):
            if policy.has_host(candidate):
                return candidate
        return bare_name if "." in bare_name else queried_name

    def _recompute_name(self, address: str, policy: Policy) -> str | None:
        """Recover the name for an address from before a restart, for protocols whose clients do not send the host."""
        parsed = parse_address(address)
        if parsed is None or parsed not in _NETWORK:
            return None
        protocol_names = [name for name, protocol in PROTOCOLS.items() if not protocol.client_sends_host]
        hosts = [pattern.host for name in protocol_names for rule in policy.rules[name] for pattern in rule.hosts]
        bare_names = {*hosts, *(host.removesuffix(f".{domain}") for host in hosts for domain in self._search_domains)}
        suffixes = ("", *(f".{domain}" for domain in self._search_domains[:1]))
        candidates = (name + suffix for name in sorted(bare_names) for suffix in suffixes)
        return next((name for name in candidates if _compute_address(zlib.crc32(name.encode())) == address), None)


def _compute_address(seed: int) -> str:
    """The last octet is never 0 or 255, which some clients reject, or 1, which the capture probe address uses."""
    block, host = divmod(seed % (_NETWORK.num_addresses // 256 * 253), 253)
    return str(IPv4Address(int(_NETWORK.network_address) + block * 256 + host + 2))
