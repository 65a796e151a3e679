"""Fault injection from the lab cluster's node, which has access to every process and packet."""

from contextlib import contextmanager
from itertools import count

import pytest

from tests.cluster.cluster import LabCluster, poll_until
from tests.support.prerequisites import LAB

_MARKS = count(1)
_HOOKS = ("input", "forward", "output")
_CHAIN = "chain {0} {{ type filter hook {0} priority 0; jump marking; ct mark {1} drop; }}"


class LabNode:
    def __init__(self, cluster):
        if not isinstance(cluster, LabCluster):
            pytest.skip("needs the lab's node")
        self._cluster = cluster

    def read_log(self, pod):
        """Return the complete lines of `pod`'s log from the node's files, which works while the API server is down."""
        files = (LAB / "run/var-log/pods").glob(f"{pod.namespace.name}_{pod.name}_*/main/*.log")
        return [line.split(" ", 3)[3] for file in files for line in file.read_text().split("\n")[:-1]]

    def kill_containers(self, *containers):
        """Send SIGKILL to `containers`, which are container status objects."""
        for status in containers:
            container_id = status["containerID"].removeprefix("containerd://")
            self._cluster.run("ctr", "-n", "k8s.io", "task", "kill", "--signal=KILL", "--all", container_id)

    def crash_sidecar(self, agent):
        """Kill the sidecar of `agent`, and wait until it has restarted."""
        before = agent.sidecar_status
        self.kill_containers(before)
        poll_until(lambda: (now := agent.sidecar_status)["restartCount"] > before["restartCount"] and now["started"])

    def flush_rules(self, container):
        """Remove the nftables rules in the network namespace of `container`."""
        tasks = [line.split() for line in self._cluster.run("ctr", "-n", "k8s.io", "task", "list").stdout.splitlines()]
        [pid] = [task[1] for task in tasks if container["containerID"].endswith(task[0])]
        self._cluster.run("nsenter", "--net", f"--target={pid}", "nft", "flush", "ruleset")

    def find_peer(self, address, pods):
        """Return the member of `pods` to which `address` has an established connection, after Service NAT."""
        flows = self._cluster.run("conntrack", "-L", "-p", "tcp", "--state", "ESTABLISHED", "-s", address).stdout
        [pod] = [pod for pod in pods if f"src={pod['status']['podIP']} " in flows]
        return pod

    @contextmanager
    def kill_api_server(self):
        run = self._cluster.run
        [pid] = run("pgrep", "--newest", "--exact", "kube-apiserver").stdout.split()
        command = run("cat", f"/proc/{pid}/cmdline").stdout.split("\0")[:-1]
        run("kill", "-KILL", pid)
        try:
            yield
        finally:
            run("sh", "-c", 'setsid "$@" </dev/null >>"$0" 2>&1 &', LAB / "logs/kube-apiserver.log", *command)
            poll_until(lambda: self._cluster.kubectl("get", "--raw=/readyz", check=False).returncode == 0)

    @contextmanager
    def create_partitioner(self):
        """Yield `partition`, a context manager that drops the packets between pairs of client and server addresses.

        A connection that sends a packet during a partition stays blocked until the outer context exits, as if a
        firewall had lost its state.
        """
        # A conntrack mark persists for the connection's lifetime, so each call uses a new one.
        mark = next(_MARKS)

        def run_nft(script):
            self._cluster.run("nft", "-f", "-", input=script)

        @contextmanager
        def partition(*links):
            for clients, servers in links:
                match = f"ct original ip saddr {_format_nft_set(clients)} ct reply ip saddr {_format_nft_set(servers)}"
                run_nft(f"add rule ip silence marking {match} ct mark set {mark}")
            yield
            run_nft("flush chain ip silence marking")

        run_nft(
            "\n".join(["table ip silence {", "chain marking { }", *(_CHAIN.format(hook, mark) for hook in _HOOKS), "}"])
        )
        try:
            yield partition
        finally:
            run_nft("delete table ip silence")


def _format_nft_set(addresses):
    return "{" + ", ".join(addresses) + "}"
