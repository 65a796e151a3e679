"""The nftables rules in a real kernel: a pod's network namespace, joined by veth to one for the external network."""

import ctypes
import os
import select
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest

from outgate.pod import CAPTURE_PORT, CAPTURE_PROBE_ADDRESS, DNS_PORT, METRICS_PORT
from outgate_sidecar.capture.installer import save_resolver_config
from tests.support.prerequisites import OUTGATE, require_program, require_root

LIBC = ctypes.CDLL(None, use_errno=True)
CLONE_NEWNET = 0x40000000
SO_ORIGINAL_DST = 80
IP_UNICAST_IF, IPV6_UNICAST_IF = 50, 76
ETH_P_ALL = 3
SIDECAR = (45000, 45000)
ROOT = (0, 0)
TCP, UDP = socket.SOCK_STREAM, socket.SOCK_DGRAM


class Addresses(NamedTuple):
    loopback: str
    pod: str
    node: str
    remote: str


V4 = Addresses("127.0.0.1", "10.7.0.2", "10.7.0.1", "10.7.0.9")
V6 = Addresses("::1", "fd07::2", "fd07::1", "fd07::9")


class NetworkNamespace:
    """A thread in a network namespace of its own. Its sockets and its children belong to that namespace."""

    def __init__(self, stack):
        self._stack = stack
        self._thread = stack.enter_context(ThreadPoolExecutor(1))
        assert self._thread.submit(LIBC.unshare, CLONE_NEWNET).result() == 0
        self.id = self._thread.submit(threading.get_native_id).result()

    def run(self, *command, check=True, **options):
        options["env"] = {
            **os.environ,
            "PATH": f"{Path(require_program('nft')).parent}{os.pathsep}{os.environ['PATH']}",
        }
        return self._thread.submit(
            subprocess.run, command, capture_output=True, text=True, check=check, **options
        ).result()

    def configure(self, *lines):
        self.run(require_program("ip"), "-batch", "-", input="\n".join(lines))

    def socket(self, address, socket_type=TCP, owner=ROOT, protocol=0):
        def create_socket():
            LIBC.setfsuid(owner[0]), LIBC.setfsgid(owner[1])
            try:
                return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket_type, protocol)
            finally:
                LIBC.setfsuid(0), LIBC.setfsgid(0)

        new_socket = self._stack.enter_context(self._thread.submit(create_socket).result())
        new_socket.settimeout(10)
        new_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return new_socket

    def open_sniffer(self):
        """Return a packet socket that receives every frame on eth0."""
        sniffer = self._thread.submit(socket.socket, socket.AF_PACKET, socket.SOCK_RAW).result()
        self._stack.enter_context(sniffer).bind(("eth0", ETH_P_ALL))
        sniffer.settimeout(10)
        return sniffer

    def listen(self, address, port, socket_type=TCP, owner=ROOT):
        listener = self.socket(address, socket_type, owner)
        listener.bind((address, port))
        if socket_type == TCP:
            listener.listen()
        return listener

    def connect(self, address, port, owner=ROOT, source=None, timeout_seconds=10):
        client = self.socket(address, owner=owner)
        if source:
            client.bind((source, 0))
        client.settimeout(timeout_seconds)
        client.connect((address, port))
        return client


def run_capture(pod, directory, *prefix, **options):
    return pod.run(
        *prefix, OUTGATE, "capture", "--id=45000", f"--resolver={directory}", "--probe=14900:8080", **options
    )


@pytest.fixture(scope="module")
def namespaces(tmp_path_factory):
    require_root()
    with ExitStack() as stack:
        pod, external = NetworkNamespace(stack), NetworkNamespace(stack)
        external.configure(
            f"link add eth0 type veth peer name eth0 netns {pod.id}",
            *(f"address add {address}/24 dev eth0" for address in (V4.node, V4.remote)),
            *(f"address add {address}/64 dev eth0 nodad" for address in (V6.node, V6.remote)),
            *("link set lo up", "link set eth0 up"),
        )
        pod.configure(
            *(f"address add {V4.pod}/24 dev eth0", f"address add {V6.pod}/64 dev eth0 nodad"),
            *("link set lo up", "link set eth0 up"),
            *(f"route add default via {V4.node}", f"route add default via {V6.node}"),
        )
        pod.run("sh", "-c", "echo 0 65535 >/proc/sys/net/ipv4/ping_group_range")
        run_capture(pod, tmp_path_factory.mktemp("resolver"))
        yield pod, external


@pytest.fixture
def pod(namespaces):
    with ExitStack() as namespaces[0]._stack:
        yield namespaces[0]


@pytest.fixture
def external(namespaces):
    with ExitStack() as namespaces[1]._stack:
        yield namespaces[1]


@pytest.fixture(params=[V4, V6], ids=["IPv4", "IPv6"])
def addresses(request):
    return request.param


def is_idle(listener):
    return not select.select([listener], [], [], 0.05)[0]


@pytest.mark.parametrize("owner", [ROOT, (45000, 0), (0, 45000)], ids=["root", "same uid", "same gid"])
def test_agent_connection_is_redirected_with_its_original_destination(pod, external, addresses, owner):
    server, sidecar = (
        external.listen(addresses.remote, 443),
        pod.listen(addresses.loopback, CAPTURE_PORT, owner=SIDECAR),
    )
    pod.connect(addresses.remote, 443, owner).sendall(b"hello")
    with sidecar.accept()[0] as accepted:
        assert accepted.recv(5) == b"hello"
        original = accepted.getsockopt(socket.IPPROTO_IPV6 if addresses is V6 else socket.SOL_IP, SO_ORIGINAL_DST, 28)
    assert socket.inet_pton(server.family, addresses.remote) in original
    assert is_idle(server)


def test_connection_is_refused_when_the_sidecar_is_not_listening(pod, external, addresses):
    server = external.listen(addresses.remote, 443)
    with pytest.raises(ConnectionRefusedError):
        pod.connect(addresses.remote, 443)
    assert is_idle(server)


def test_sidecar_connects_out_and_buffered_data_is_sent_after_close(pod, external, addresses):
    server = external.listen(addresses.remote, 443)
    client = pod.connect(addresses.remote, 443, SIDECAR)
    client.setblocking(False)
    sent = 0
    with suppress(BlockingIOError):
        while True:
            sent += client.send(bytes(65536))
    client.close()
    with server.accept()[0] as accepted, accepted.makefile("rb") as stream:
        accepted.settimeout(10)
        assert len(stream.read()) == sent


def test_agent_udp_is_rejected(pod, external, addresses):
    server = external.listen(addresses.remote, 443, UDP)
    with pytest.raises(PermissionError):
        pod.socket(addresses.remote, UDP).sendto(b"quic", (addresses.remote, 443))
    assert is_idle(server)


def test_only_the_sidecar_can_send_icmp_echo(pod, external, addresses):
    protocol, echo = (socket.IPPROTO_ICMPV6, b"\x80") if addresses is V6 else (socket.IPPROTO_ICMP, b"\x08")
    listener = external.socket(addresses.remote, socket.SOCK_RAW, protocol=protocol)
    for owner, text in [(ROOT, b"agent"), (SIDECAR, b"sidecar")]:
        with suppress(PermissionError):
            pod.socket(addresses.remote, UDP, owner, protocol).sendto(echo + bytes(7) + text, (addresses.remote, 0))
    while not (packet := listener.recv(200)).endswith(b"sidecar"):
        assert b"agent" not in packet


def send_through_interface(client, interface_index, socket_option, payload, destination):
    """Select the outgoing interface in one of the ways that need no capability, then send or connect."""
    ipv6, control_messages = client.family == socket.AF_INET6, []
    level = socket.IPPROTO_IPV6 if ipv6 else socket.SOL_IP
    if socket_option == "SO_BINDTODEVICE":
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
    elif socket_option == "IP_UNICAST_IF":
        client.setsockopt(level, IPV6_UNICAST_IF if ipv6 else IP_UNICAST_IF, struct.pack("!I", interface_index))
    elif ipv6:
        control_messages = [(level, socket.IPV6_PKTINFO, struct.pack("16xI", interface_index))]
    else:
        control_messages = [(level, socket.IP_PKTINFO, struct.pack("I8x", interface_index))]
    client.setblocking(False)
    with suppress(OSError):
        if client.type == TCP:
            client.connect(destination)
        else:
            client.sendmsg([payload], control_messages, 0, destination)


@pytest.mark.parametrize(
    ("protocol", "socket_option"),
    [
        ("tcp", "SO_BINDTODEVICE"),
        *product(("udp", "dns", "icmp"), ("SO_BINDTODEVICE", "IP_UNICAST_IF", "IP_PKTINFO")),
    ],
)
def test_no_packet_to_a_loopback_address_leaves_the_pod(pod, external, addresses, protocol, socket_option):
    """A DNS query and a TCP connection get their loopback destination from the redirect."""
    sniffer = external.open_sniffer()
    interface_index = int(pod.run(require_program("ip"), "-oneline", "link", "show", "eth0").stdout.partition(":")[0])
    icmp, echo = (socket.IPPROTO_ICMPV6, b"\x80") if addresses is V6 else (socket.IPPROTO_ICMP, b"\x08")
    for address in (addresses.loopback, addresses.remote, *(["127.9.9.9"] if addresses is V4 else [])):
        client = pod.socket(address, TCP if protocol == "tcp" else UDP, protocol=icmp if protocol == "icmp" else 0)
        destination = (address, 53 if protocol == "dns" else 7000)
        send_through_interface(client, interface_index, socket_option, echo + bytes(7), destination)
    pod.socket(addresses.node, UDP, SIDECAR).sendto(b"end of test", (addresses.node, 7000))
    loopback_addresses = (socket.inet_pton(client.family, addresses.loopback), socket.inet_aton("127.9.9.9"))
    while not (frame := sniffer.recv(2000)).endswith(b"end of test"):
        assert not any(address in frame for address in loopback_addresses), frame.hex()


def test_dns_query_to_any_server_is_redirected_to_the_sidecar(pod, external, addresses):
    server, sidecar = external.listen(addresses.remote, 53, UDP), pod.listen(addresses.loopback, DNS_PORT, UDP, SIDECAR)
    client = pod.socket(addresses.remote, UDP)
    client.connect((addresses.remote, 53))
    client.send(b"query")
    sidecar.sendto(b"answer", sidecar.recvfrom(100)[1])
    assert client.recv(100) == b"answer"
    assert is_idle(server)
    over_tcp = pod.listen(addresses.loopback, DNS_PORT, owner=SIDECAR)
    pod.connect(addresses.remote, 53)
    assert not is_idle(over_tcp)


def test_dns_queries_with_the_same_source_port_are_tracked_separately(pod, external, addresses):
    server, sidecar = external.listen(addresses.remote, 53, UDP), pod.listen(addresses.loopback, DNS_PORT, UDP, SIDECAR)
    for owner, receiver in [(SIDECAR, server), (ROOT, sidecar), (SIDECAR, server)]:
        with pod.listen(addresses.pod, 5300, UDP, owner) as client:
            client.sendto(b"query", (addresses.remote, 53))
            receiver.sendto(b"answer", receiver.recvfrom(100)[1])
            assert client.recv(100) == b"answer"
    assert is_idle(server)


def test_agent_cannot_reuse_a_conntrack_entry_of_the_sidecar(pod, external, addresses):
    server = external.listen(addresses.remote, 7000, UDP)
    with pod.listen(addresses.pod, 5301, UDP, SIDECAR) as sidecar:
        sidecar.sendto(b"first", (addresses.remote, 7000))
        server.sendto(b"answer", server.recvfrom(100)[1])
    with pytest.raises(PermissionError):
        pod.listen(addresses.pod, 5301, UDP).sendto(b"second", (addresses.remote, 7000))
    assert is_idle(server)


def test_connections_to_local_addresses_are_not_redirected(pod, addresses):
    for address in (addresses.loopback, addresses.pod):
        server = pod.listen(address, 5432)
        pod.connect(address, 5432)
        assert not is_idle(server)


def test_metrics_port_is_reachable_only_if_the_sidecar_owns_the_socket(pod, external, addresses):
    with pod.listen(addresses.pod, METRICS_PORT, owner=SIDECAR) as sidecar:
        client = external.connect(addresses.pod, METRICS_PORT, source=addresses.remote)
        with sidecar.accept()[0] as accepted:
            accepted.sendall(b"metrics")
        assert client.recv(100) == b"metrics"
    agent_listener = pod.listen(addresses.pod, METRICS_PORT)
    with pytest.raises(TimeoutError):
        external.connect(addresses.pod, METRICS_PORT, source=addresses.remote, timeout_seconds=0.2)
    assert is_idle(agent_listener)


def test_probe_port_is_reachable_only_from_the_node_through_its_alias(pod, external, addresses):
    agent = pod.listen(addresses.pod, 8080)
    for source, port in [(addresses.remote, 8080), (addresses.remote, 14900), (addresses.node, 8080)]:
        with pytest.raises(ConnectionRefusedError):
            external.connect(addresses.pod, port, source=source)
    assert is_idle(agent)
    probe = external.connect(addresses.pod, 14900, source=addresses.node)
    with agent.accept()[0] as accepted:
        accepted.sendall(b"healthy")
    assert probe.recv(100) == b"healthy"


def test_inbound_udp_is_dropped(pod, external, addresses):
    agent = pod.listen(addresses.pod, 7000, UDP)
    external.listen(addresses.remote, 53, UDP).sendto(b"orders", (addresses.pod, 7000))
    assert is_idle(agent)


def test_loading_rules_is_idempotent(pod, tmp_path):
    before = pod.run(require_program("nft"), "list", "ruleset").stdout
    run_capture(pod, tmp_path)
    assert "redirect" in before
    assert pod.run(require_program("nft"), "list", "ruleset").stdout == before


def test_missing_net_admin_fails_capture_with_the_cause(pod, tmp_path):
    result = run_capture(
        pod, tmp_path, require_program("setpriv"), "--bounding-set=-net_admin", "--inh-caps=-net_admin", check=False
    )
    assert result.returncode == 1
    assert "the agent will not start" in result.stderr
    assert "Operation not permitted" in result.stderr
    assert "Traceback" not in result.stderr


def test_capture_probe_is_redirected_to_the_sidecar(pod):
    sidecar = pod.listen(V4.loopback, CAPTURE_PORT, owner=SIDECAR)
    pod.connect(CAPTURE_PROBE_ADDRESS, 1, SIDECAR)
    assert not is_idle(sidecar)


def test_second_run_does_not_overwrite_the_resolver_config(tmp_path):
    shared = tmp_path / "shared"
    for server in ("10.96.0.10", "10.7.0.9"):
        shared.write_text(f"nameserver {server}")
        save_resolver_config(tmp_path, shared)
    assert (tmp_path / "resolv.conf").read_text().splitlines() == ["nameserver 10.96.0.10", "options ndots:1"]
    assert (tmp_path / "hosts").read_text().split() == ["127.0.0.1", "localhost", "::1", "localhost"]


@pytest.mark.parametrize("injected_line", ["nameserver 10.7.0.9", "search steered.test", "domain steered.test"])
def test_lines_injected_through_a_dns_option_do_not_reach_the_sidecars_resolver(tmp_path, injected_line):
    cluster_lines = ["search svc.cluster.local", "nameserver 10.96.0.10", "nameserver 10.96.0.11", "options rotate"]
    (tmp_path / "shared").write_text("\n".join([*cluster_lines, injected_line, "options ndots:5", ""]))
    save_resolver_config(tmp_path, tmp_path / "shared")
    assert (tmp_path / "resolv.conf").read_text().splitlines() == [*cluster_lines, "options ndots:1"]
