"""Normalization of host names, and host patterns."""

import re
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import msgspec

from outgate.action import DEFAULT_PORTS, Destination, Scheme

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_NAME = re.compile(r"(?=.{1,253}\Z)(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# Resolvers read 2130706433, 0x7f.1 and 127.1 as addresses.
_NUMERIC_ENDING = re.compile(r"(?:\A|\.)(?:[0-9]+|0x[0-9a-f]*)\Z")
_AUTHORITY = re.compile(r"(?:\[(?P<v6>[^\]:]*:[^\]]+)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")


def parse_address(host: str) -> Address | None:
    """Return the IP address that `host` denotes, or None for a DNS name."""
    return _parse_address_cached(host) if ":" in host or (host[-1:].isdigit() and host[0].isdigit()) else None


@lru_cache(maxsize=4096)
def _parse_address_cached(host: str) -> Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def normalize_host(text: str) -> str:
    host = text.lower().removesuffix(".")
    if text.isascii() and "%" not in host:
        if (address := parse_address(host)) is not None:
            return str(address)
        if _NAME.fullmatch(host) and not _NUMERIC_ENDING.search(host):
            return host
    raise ValueError(f"{text[:255]!a} is not a host name or an IP address")


def _split_authority(authority: str) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(authority)
    if not match:
        raise ValueError(f"{authority[:255]!a} is not of the form host or host:port")
    port = int(match["port"]) if match["port"] else None
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"{authority[:255]!a} has a port outside 1 to 65535")
    return match["v6"] or match["host"], port


def parse_destination(scheme: Scheme, authority: str) -> Destination:
    """Parse `host` or `host:port`. Raise `ValueError` if `authority` is malformed."""
    host, port = _split_authority(authority)
    if port is None and scheme not in DEFAULT_PORTS:
        raise ValueError(f"{authority[:255]!a} needs a port")
    return Destination(scheme, normalize_host(host), port or DEFAULT_PORTS[scheme])


class HostPattern(msgspec.Struct, frozen=True):
    """`host` is a name, `*.name` or `*`, or else `network` is set. No port means every port and scheme."""

    scheme: Scheme
    port: int | None
    host: str = ""
    network: Network | None = None

    @property
    def wildcard(self) -> bool:
        return self.host.startswith("*")

    def matches(self, target: Destination) -> bool:
        matches_port = self.port is None or (self.scheme, self.port) == (target.scheme, target.port)
        return matches_port and self.matches_host(target.host)

    def includes(self, other: HostPattern) -> bool:
        """Whether this matches every destination that `other` does."""
        if self.port is not None and (self.scheme, self.port) != (other.scheme, other.port):
            return False
        if other.network is None:
            return self.matches_host(other.host)
        return self.matches_host(str(other.network[0])) and self.matches_host(str(other.network[-1]))

    def get_covering_wildcards(self) -> list[str]:
        """Return each wildcard that matches every name that `host` does, ending with `*`."""
        labels = self.host.split(".")
        return [".".join(("*", *labels[start:])) for start in range(1, len(labels) + 1)]

    def matches_host(self, host: str) -> bool:
        if self.network is not None:
            address = parse_address(host)
            return address is not None and address in self.network
        return host.endswith(self.host[1:]) if self.wildcard else host == self.host


def parse_network(text: str) -> Network:
    try:
        network = ip_network(text)
    except ValueError as error:
        raise ValueError(f'"{text}" is not a CIDR such as 10.0.0.0/8 ({error})') from None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def parse_host_pattern(text: str, scheme: Scheme, *, denies: bool = False) -> HostPattern:
    """Parse an item of `hosts`. With `denies`, a host with neither port nor scheme matches every port."""
    prefix, separator, rest = text.rpartition("://")
    pattern_scheme: Scheme = scheme
    if separator and scheme == "https" and prefix.lower() == "http":
        pattern_scheme = "http"
    elif separator and prefix.lower() != scheme:
        raise ValueError(f'"{text}" has a scheme that this kind of rule does not take; write "{rest}"')
    if re.search(r":[0-9]+/", rest) and rest.count(":") == 1:
        raise ValueError(f'"{text}" holds a path; write "{rest.partition("/")[0]}" and put the rest in paths')
    host, port = (rest, None) if rest.count(":") > 1 and "[" not in rest else _split_authority(rest)
    if port is None and (separator or not denies):
        if pattern_scheme not in DEFAULT_PORTS:
            raise ValueError(f'"{text}" needs a port, as in "{rest}:5432"')
        port = DEFAULT_PORTS[pattern_scheme]
    if parse_address(host.partition("/")[0].removesuffix(".")) is not None:
        return HostPattern(pattern_scheme, port, network=parse_network(host.removesuffix(".")))
    if "/" in host:
        raise ValueError(f'"{text}" holds a path; write "{host.partition("/")[0]}" and put the rest in paths')
    if host == "*":
        return HostPattern(pattern_scheme, port, host)
    name = host.removeprefix("*.")
    if "*" in name or parse_address(name) is not None:
        raise ValueError(f'"{text}" has a misplaced *; write *.name for any subdomain, or * for any host')
    if not name.isascii():
        raise ValueError(f'"{text}" is not ASCII; write the name in its xn-- form')
    return HostPattern(pattern_scheme, port, host.removesuffix(name) + normalize_host(name))


class HostSet:
    """Host patterns that apply to every port and protocol, indexed by name."""

    def __init__(self, texts: Iterable[str]) -> None:
        patterns = [parse_host_pattern(text, "https", denies=True) for text in texts]
        self._names = {pattern.host for pattern in patterns if pattern.host}
        self._network_patterns = [pattern for pattern in patterns if pattern.network]

    def includes(self, other: HostPattern) -> bool:
        """Whether one pattern matches every host that `other` does."""
        if other.network:
            return "*" in self._names or any(pattern.includes(other) for pattern in self._network_patterns)
        return not self._names.isdisjoint((other.host, *other.get_covering_wildcards()))

    def matches_host(self, host: str) -> bool:
        address = parse_address(host)
        return self.includes(HostPattern("https", None, host, ip_network(address) if address else None))
