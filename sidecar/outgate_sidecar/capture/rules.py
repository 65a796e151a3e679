"""The nftables ruleset that redirects a pod's outbound traffic to the sidecar and drops the rest.

Reference: Pods / Ports and ids

The rules cover IPv4 and IPv6, and exempt the sidecar's uid and gid, which are drawn for each pod from 40000 to 59999,
or on OpenShift from the namespace's range. Traffic within the pod is free, but a packet to a loopback address is
dropped if its socket selects another interface. The agent cannot listen on ports 14801, 14802, 14853 and 14890. The
last serves the sidecar's metrics.

An agent often serves on the port that is probed, and traffic through a NodePort can come from the node's address. So
that port stays closed: each HTTP, TCP and gRPC probe or hook is pointed at an alias from 14900 up, which only the
node's addresses, the pod's gateway and the chart's `probeSources` can reach. A NodePort Service that targets an alias
may still reach the probed port.
"""

from collections.abc import Mapping, Sequence
from ipaddress import IPv4Network, IPv6Address, IPv6Network

from outgate.pod import (
    ANY_PORT,
    CAPTURE_PORT,
    CAPTURE_PROBE_ADDRESS,
    DNS_PORT,
    INBOUND_PORT,
    METRICS_PORT,
    RESERVED_PORTS,
    SYNTHETIC_IPV6_PREFIX,
)

Network = IPv4Network | IPv6Network

# Redirected to 127.0.0.1 once the rules are loaded. As a loopback address, it can be polled safely before then.
LOADED_ADDRESS = "127.44.128.1"

# nft does not parse the dotted form.
_IPV6_PROBE_ADDRESS = IPv6Address(SYNTHETIC_IPV6_PREFIX + CAPTURE_PROBE_ADDRESS)

# Conntrack marks. Each network namespace has its own conntrack table, so these cannot collide with other marks.
_SIDECAR_MARK = 1
_PROBE_MARK = 2

_NEIGHBOR_DISCOVERY = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, nd-router-solicit, nd-router-advert }"


def render_ruleset(
    sidecar_id: int, probes: Mapping[int, int], probe_sources: Sequence[Network], inbound: Sequence[int]
) -> str:
    """Return one transaction that replaces any earlier rules. `probes` maps each alias port to its target port."""
    sidecar = f"meta skuid {sidecar_id} meta skgid {sidecar_id}"
    aliases = "\n".join(
        f"{'ip' if source.version == 4 else 'ip6'} saddr {source} tcp dport {alias} "
        f"ct mark set {_PROBE_MARK} redirect to :{port}"
        for source in probe_sources
        for alias, port in probes.items()
    )
    inbound_matches = [f"!= {RESERVED_PORTS[0]}-{RESERVED_PORTS[-1]}"] if ANY_PORT in inbound else inbound
    inbound_redirects = "\n".join(f"tcp dport {match} redirect to :{INBOUND_PORT}" for match in inbound_matches)
    return f"""
table inet outgate
delete table inet outgate
table inet outgate {{
    # A separate zone: a sidecar query that reused an agent query's source port would inherit its redirect.
    chain zones {{
        type filter hook output priority raw
        {sidecar} udp dport 53 ct original zone set 1
    }}
    chain capture {{
        type nat hook output priority -100
        ip daddr {{ {CAPTURE_PROBE_ADDRESS}, {LOADED_ADDRESS} }} meta l4proto tcp redirect to :{CAPTURE_PORT}
        ip6 daddr {_IPV6_PROBE_ADDRESS} meta l4proto tcp redirect to :{CAPTURE_PORT}
        {sidecar} return
        oifname "lo" return
        meta l4proto {{ tcp, udp }} th dport 53 redirect to :{DNS_PORT}
        meta l4proto tcp redirect to :{CAPTURE_PORT}
    }}
    chain outbound {{
        type filter hook output priority filter; policy drop
        # A redirected packet still names the interface that it was first routed to.
        oifname "lo" accept
        ip daddr 127.0.0.0/8 accept
        ip6 daddr ::1 accept
        {_NEIGHBOR_DISCOVERY} accept
        {sidecar} ct mark set {_SIDECAR_MARK} accept
        ct mark {_PROBE_MARK} ct direction reply accept
        # Any other open socket is the agent's, even on a port or a tracked flow that was the sidecar's.
        meta skuid >= 0 reject with icmpx admin-prohibited
        # Remaining packets are the kernel's: the teardown of a connection that the sidecar closed, or a reset.
        ct mark {_SIDECAR_MARK} tcp flags & syn == 0 accept
        tcp flags & rst == rst accept
    }}
    # A socket can select its interface with no capability (SO_BINDTODEVICE, IP_UNICAST_IF, IP_PKTINFO), and the kernel
    # then routes even a loopback destination through it. Only this hook sees a redirected packet's final interface.
    chain loopback_only {{
        type filter hook postrouting priority filter
        oifname != "lo" ip daddr 127.0.0.0/8 drop
        oifname != "lo" ip6 daddr ::1 drop
    }}
    chain arrivals {{
        type nat hook prerouting priority -100
        {aliases}
        {inbound_redirects}
    }}
    chain inbound {{
        type filter hook input priority filter; policy drop
        iifname "lo" accept
        {_NEIGHBOR_DISCOVERY} accept
        ct mark {{ {_SIDECAR_MARK}, {_PROBE_MARK} }} accept
        # Only the sidecar's SYN-ACK passes the outbound chain, so only it can accept on these ports.
        tcp dport {METRICS_PORT} accept
        tcp dport {INBOUND_PORT} ct status dnat accept
        tcp flags & (syn | ack) == syn reject with tcp reset
    }}
    chain forwarded {{
        type filter hook forward priority filter; policy drop
    }}
}}
"""
