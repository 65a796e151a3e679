"""Opens upstream connections. Each resolved address is checked against the policy before it is used.

Reference: Pods / A company proxy

Cleartext HTTP is sent as proxy requests, and everything else by `CONNECT`, including `ssh` and `tcp` rules. The login
is sent as Basic authentication, and is masked if an error page quotes it.

In `noProxy`, a name covers its subdomains and may have a port. A CIDR covers only hosts that are given as addresses.
The sidecar checks every address that it can resolve for a host, even though the proxy makes the connection.
"""

import asyncio
import base64
import socket
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit

import aiohappyeyeballs

from outgate.action import DEFAULT_PORTS, Destination
from outgate.policy.addresses import check_address, check_host
from outgate.policy.hosts import Address, HostPattern, parse_address, parse_host_pattern
from outgate.policy.rules import Rule
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate_sidecar.net.loopback import has_loopback_rule, is_loopback
from outgate_sidecar.net.sockets import read_head
from outgate_sidecar.session.session import Session

CONNECT_TIMEOUT_SECONDS = 15.0
"""Limit: Connecting upstream, including DNS and any proxy. Beyond it, the action fails with `upstream-failed`."""
# A NAT may drop an idle connection within minutes, and Linux's first probe is after two hours.
KEEPALIVE_INTERVAL_SECONDS = 30
_RESERVED_ADDRESS_TTL_SECONDS = 30.0

_AddressInfo = tuple[Any, ...]


class Dialer:
    """No rule can reach `reserved_urls`: Vault, the operator and review. `resolve` maps hosts to static addresses."""

    def __init__(
        self,
        session: Session,
        reserved_urls: Iterable[str],
        proxy: str | None = None,
        no_proxy: Iterable[str] = (),
        resolve: Mapping[str, str] | None = None,
    ) -> None:
        self._session = session
        self._static_hosts = {} if resolve is None else resolve
        self._reserved_endpoints = {_parse_endpoint(url) for url in reserved_urls}
        self._reserved_addresses: set[tuple[Address | None, int]] = set()
        self._reserved_addresses_expiry = 0.0
        if proxy and not proxy.lower().startswith("http://"):
            raise ValueError("the upstream proxy must be an http:// URL, such as http://proxy.example.com:3128")
        self._proxy = _parse_endpoint(proxy) if proxy else None
        self._no_proxy_patterns = [pattern for entry in no_proxy for pattern in _parse_no_proxy_entry(entry)]
        self.install_ca: str | None = None
        self.proxy_login: Secret | None = None
        self.proxy_headers = b""
        if proxy and (login := urlsplit(proxy)).username:
            self.set_proxy_login(Secret(unquote_to_bytes(f"{login.username}:{login.password or ''}")))

    def set_proxy_login(self, login: Secret) -> None:
        """`login` is `user:password`."""
        self.proxy_login = login
        self.proxy_headers = b"Proxy-Authorization: Basic %b\r\n" % base64.b64encode(login.reveal())

    def forbid_url(self, url: str) -> None:
        self._reserved_endpoints.add(_parse_endpoint(url))
        self._reserved_addresses_expiry = 0.0

    def is_free_loopback(self, destination: Destination) -> bool:
        """Return whether `destination` is a loopback port that neither a rule names nor Vault or Outgate uses."""
        return (
            is_loopback(destination.host)
            and not has_loopback_rule(self._session.policy, destination.port)
            and not any(port == destination.port and is_loopback(host) for host, port in self._reserved_endpoints)
        )

    def get_additional_cas(self) -> str:
        """Return the PEM of the installation's and the policy's CAs, which are trusted beside the public ones."""
        policy_ca = self._session.policy.spec.upstream_ca
        return "\n".join(filter(None, (self.install_ca, policy_ca.pem if policy_ca else None)))

    def is_proxied(self, destination: Destination) -> bool:
        return self._proxy is not None and not any(
            pattern.port in (None, destination.port) and pattern.matches_host(destination.host)
            for pattern in self._no_proxy_patterns
        )

    def get_proxy_url(self, url: str) -> str | None:
        """Return the company proxy's URL with its current login, for an HTTP client that fetches `url` by itself."""
        if self._proxy is None or not self.is_proxied(Destination("tcp", *_parse_endpoint(url))):
            return None
        login = f"{quote(self.proxy_login.reveal(), safe=':')}@" if self.proxy_login else ""
        return f"http://{login}{Destination('tcp', *self._proxy).authority}"

    async def connect(self, rule: Rule | None, destination: Destination, *, tunnel: bool = True) -> socket.socket:
        """Return a connected, non-blocking socket, or raise `ActionRefusedError`.

        Without `tunnel`, a socket for a proxied destination ends at the company proxy.
        """
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                proxied = self.is_proxied(destination)
                address_infos = await self._resolve_permitted_addresses(rule, destination, proxied)
                if proxied and self._proxy:
                    return await self._connect_through_proxy(
                        await self._resolve_host(*self._proxy), destination, tunnel
                    )
                return await _connect_socket(address_infos)
        except OSError as error:
            cause = error.strerror or str(error) or f"no answer in {CONNECT_TIMEOUT_SECONDS:.0f} s"
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, f"Cannot connect to {destination}: {cause}.") from None

    async def _resolve_permitted_addresses(
        self, rule: Rule | None, destination: Destination, proxied: bool
    ) -> list[_AddressInfo]:
        check_host(self._session.policy, rule, destination)
        if (destination.host, destination.port) in self._reserved_endpoints:
            raise _create_reserved_refusal(destination)
        try:
            address_infos = await self._resolve_host(destination.host, destination.port)
        except socket.gaierror:
            if proxied:  # Behind a company proxy, only the proxy may be able to resolve outside names.
                return []
            raise
        await self._refresh_reserved_addresses()
        permitted = []
        refusal = _create_reserved_refusal(destination)
        for info in address_infos:
            address = parse_address(info[4][0])
            try:
                if address is not None and (address, destination.port) not in self._reserved_addresses:
                    check_address(self._session.policy, rule, destination, address)
                    permitted.append(info)
            except ActionRefusedError as address_refusal:
                refusal = address_refusal
        # A proxy picks the address itself, so every address must be permitted.
        if not permitted or (proxied and len(permitted) < len(address_infos)):
            raise refusal
        return permitted

    async def _resolve_host(self, host: str, port: int) -> list[_AddressInfo]:
        """Resolve a dotted `host` as an absolute name first, so that no search domain can shadow it."""
        lookup = asyncio.get_running_loop().getaddrinfo
        host = self._static_hosts.get(host, host)
        if "." in host and parse_address(host) is None:
            with suppress(socket.gaierror):
                return list(await lookup(f"{host}.", port, type=socket.SOCK_STREAM))
        return list(await lookup(host, port, type=socket.SOCK_STREAM))

    async def _refresh_reserved_addresses(self) -> None:
        if time.monotonic() >= self._reserved_addresses_expiry:
            for host, port in list(self._reserved_endpoints):
                with suppress(socket.gaierror):
                    self._reserved_addresses.update(
                        (parse_address(info[4][0]), port) for info in await self._resolve_host(host, port)
                    )
            self._reserved_addresses_expiry = time.monotonic() + _RESERVED_ADDRESS_TTL_SECONDS

    async def _connect_through_proxy(
        self, proxy: list[_AddressInfo], destination: Destination, tunnel: bool
    ) -> socket.socket:
        connection = await _connect_socket(proxy)
        if not tunnel:
            return connection
        try:
            target = destination._replace(scheme="tcp").authority.encode()
            request = b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, self.proxy_headers)
            await asyncio.get_running_loop().sock_sendall(connection, request)
            status = (await read_head(connection))[9:12]
            if status != b"200":
                raise ConnectionError(f"the company proxy answered {status.decode(errors='replace')}")
        except BaseException:
            connection.close()
            raise
        return connection


async def _connect_socket(address_infos: list[_AddressInfo]) -> socket.socket:
    connection = await aiohappyeyeballs.start_connection(address_infos, happy_eyeballs_delay=0.25)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_INTERVAL_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS)
    return connection


def _parse_no_proxy_entry(entry: str) -> list[HostPattern]:
    """As in NO_PROXY, a name matches its subdomains too, with or without a leading dot."""
    pattern = parse_host_pattern(entry.strip().removeprefix("."), "tcp", denies=True)
    if pattern.network or pattern.wildcard:
        return [pattern]
    return [pattern, HostPattern("tcp", pattern.port, f"*.{pattern.host}")]


def _parse_endpoint(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("expected a URL such as http://host:3128")
    return parts.hostname.removesuffix("."), parts.port or DEFAULT_PORTS[parts.scheme]


def _create_reserved_refusal(destination: Destination) -> ActionRefusedError:
    detail = f"{destination} leads to Vault or to a part of Outgate, which no rule can reach."
    return ActionRefusedError(Reason.FORBIDDEN_ADDRESS, detail)
