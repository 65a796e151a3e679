"""The capture step, which runs in the pod's network namespace before any of the agent's containers."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from outgate.pod import CAPTURE_PORT
from outgate_sidecar.capture.rules import LOADED_ADDRESS, Network, render_ruleset

# The pod's own hosts file maps the pod's name, which its author chooses, to the agent.
_HOSTS = "127.0.0.1 localhost\n::1 localhost\n"
# Resolve a dotted name as absolute first, so that no Service can shadow a host in the policy.
_RESOLVER_OPTIONS = "\noptions ndots:1\n"
# A container runtime writes the cluster's servers, then one line of options. It copies `dnsConfig.options` into that
# line unescaped, so any later line was written by the pod's author.
_RUNTIME_LINES = re.compile(rb"^nameserver\s.*?^options\s[^\n]*", re.DOTALL | re.MULTILINE)


class CaptureError(OSError):
    pass


def load_rules(
    sidecar_id: int, probes: Mapping[int, int], probe_sources: Sequence[Network], inbound: Sequence[int]
) -> None:
    """Load the ruleset. Probes are accepted from `probe_sources` and the pod's gateway, which is usually the node."""
    rules = render_ruleset(sidecar_id, probes, list(dict.fromkeys([*probe_sources, *_list_gateways()])), inbound)
    result = subprocess.run(["nft", "-f", "-"], input=rules, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CaptureError(
            "the capture rules were not loaded, so the agent will not start. They need the capability NET_ADMIN, and "
            "a kernel (5.2 or later) with nftables, NAT and conntrack zones. nft reported:\n"
            + "\n".join(result.stderr.splitlines()[:6])
        )


def wait_for_rules() -> None:
    """Block, with no timeout, until the node agent has loaded the rules."""
    with socket.create_server(("127.0.0.1", CAPTURE_PORT)):
        while True:
            try:
                socket.create_connection((LOADED_ADDRESS, CAPTURE_PORT), timeout=1).close()
            except OSError:
                time.sleep(0.05)
            else:
                return


def save_resolver_config(directory: Path, source: Path = Path("/etc/resolv.conf")) -> None:
    """Write the sidecar's resolv.conf and hosts. Existing files are kept: the agent may since have edited `source`."""
    resolv_conf = source.read_bytes()
    if match := _RUNTIME_LINES.search(resolv_conf):
        resolv_conf = resolv_conf[: match.end()]
    for name, text in (("resolv.conf", resolv_conf + _RESOLVER_OPTIONS.encode()), ("hosts", _HOSTS.encode())):
        if not (directory / name).exists():
            temporary_path = directory / f"{name}.new"
            temporary_path.write_bytes(text)
            temporary_path.chmod(0o644)
            temporary_path.rename(directory / name)


def _list_gateways() -> Iterator[Network]:
    for route in _read_route_table("route")[1:]:
        if address := int.from_bytes(bytes.fromhex(route[2]), sys.byteorder):
            yield IPv4Network(address)
    for route in _read_route_table("ipv6_route"):
        if address := int(route[4], 16):
            yield IPv6Network(address)


def _read_route_table(name: str) -> list[list[str]]:
    path = Path("/proc/net", name)
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []
