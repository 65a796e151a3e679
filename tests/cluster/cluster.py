"""Cluster access through kubectl and helm only, so that the lab cluster and an external one behave identically."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.prerequisites import ROOT, require_program, require_root

LAB_SCRIPT = str(ROOT / "tests/lab/cluster.sh")
PROGRAMS = Path(__file__).with_name("programs")


def poll_until(predicate, timeout_seconds=60):
    """Poll `predicate` until its result is truthy, and return that result. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"predicate is still false after {timeout_seconds} s"
        time.sleep(0.2)
    return result


def make_manifest(kind, name, api="v1", labels=None, **fields):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": labels or {}}, **fields}


def _run_command(command, *, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert not (check and result.returncode), f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result


class Cluster:
    """The cluster in OUTGATE_TEST_KUBECONFIG. The tests create and delete cluster-scoped objects in it."""

    def __init__(self, prefix, images, is_persistent=True):
        self._prefix = prefix
        self.images = images
        self.is_persistent = is_persistent

    @classmethod
    @contextmanager
    def open(cls):
        images = {
            "outgate": "outgate:test",
            "sidecar": "outgate:test-sidecar",
            "agent": "python:3.14-bookworm",
            "vault": "hashicorp/vault:1.20",
            "prometheus": "prom/prometheus:v3.5.0",
        }
        images = {
            name: os.environ.get(f"OUTGATE_TEST_{name.upper()}_IMAGE", default) for name, default in images.items()
        }
        yield cls(["env", f"KUBECONFIG={os.environ['OUTGATE_TEST_KUBECONFIG']}"], images)

    def run(self, *command, input="", check=True):
        """Run `command` with a cluster-admin kubeconfig."""
        return _run_command([*self._prefix, *command], input=input, check=check, timeout=120)

    def start(self, *command):
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        return subprocess.Popen([*self._prefix, *command], text=True, bufsize=1, **pipes)

    def kubectl(self, *arguments, **options):
        return self.run(require_program("kubectl"), *arguments, **options)

    def helm(self, *arguments, **options):
        return self.run(require_program("helm"), *arguments, **options)

    def build_image(self, name, directory):
        """Return the image of the Dockerfile in `directory`. On another cluster than the lab, load it beforehand."""
        return os.environ.get(f"OUTGATE_TEST_{name.upper().replace('-', '_')}_IMAGE", f"outgate-{name}:test")

    def forward_dns_zone(self, zone, address):
        """Forward DNS queries for `zone` to `address`. An `address` of None removes the forwarding."""
        system = Namespace(self, "kube-system")
        corefile = system.get("configmap/coredns")["data"]["Corefile"].partition(f"\n{zone}:53 {{")[0]
        if address:
            corefile += f"\n{zone}:53 {{\n    forward . {address}\n}}\n"
        system.patch("configmap/coredns", {"data": {"Corefile": corefile}})
        system.kubectl("rollout", "restart", "deployment/coredns")
        system.kubectl("rollout", "status", "deployment/coredns")


class LabCluster(Cluster):
    """The local cluster of tests/lab/cluster.sh. It is stopped afterwards unless it was already running."""

    @classmethod
    @contextmanager
    def open(cls):
        require_root()
        require_program("kubelet")
        base, servers, image = "localhost/python-base:lab", "localhost/servers:lab", "localhost/outgate:test"
        was_up = _run_command([LAB_SCRIPT, "status"], check=False).returncode == 0
        _run_command([LAB_SCRIPT, "images"])
        _run_command([LAB_SCRIPT, "build", image, "--build-arg", f"BASE={base}", ROOT])
        _run_command(
            [LAB_SCRIPT, "build", f"{image}-sidecar", "--target", "sidecar", "--build-arg", f"BASE={base}", ROOT]
        )
        try:
            _run_command([LAB_SCRIPT, "up"])
            images = {
                "outgate": image,
                "sidecar": f"{image}-sidecar",
                "agent": base,
                "vault": servers,
                "prometheus": servers,
            }
            yield cls([LAB_SCRIPT, "exec"], images, is_persistent=was_up)
        finally:
            if not was_up:
                _run_command([LAB_SCRIPT, "down"])

    def build_image(self, name, directory):
        image = f"localhost/outgate-{name}:lab"
        _run_command([LAB_SCRIPT, "build", image, "--build-arg", f"BASE={self.images['agent']}", directory])
        return image

    def forward_dns_zone(self, zone, address):
        if address:
            _run_command([LAB_SCRIPT, "forward", zone, address])

    def kill_sandbox(self, pod_uid):
        """Kill the pod's sandbox, as a node restart does. The kubelet recreates it with a new network namespace."""
        ctr = ("ctr", "--namespace=k8s.io")
        selector = f'labels."io.kubernetes.pod.uid"=={pod_uid},labels."io.cri-containerd.kind"==sandbox'
        (sandbox,) = self.run(*ctr, "containers", "list", "--quiet", selector).stdout.split()
        self.run(*ctr, "tasks", "kill", "--signal=KILL", sandbox)


class Namespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.name, *arguments, **options)

    def apply(self, *objects, check=True):
        object_list = {"apiVersion": "v1", "kind": "List", "items": objects}
        return self.kubectl("apply", "--filename=-", input=json.dumps(object_list), check=check)

    def dry_run(self, manifest, *options):
        """Submit `manifest` to admission as a server-side dry run."""
        arguments = ("--filename=-", "--dry-run=server", "--output=json", *options)
        return self.kubectl("create", *arguments, input=json.dumps(manifest), check=False)

    def get(self, *resource):
        return json.loads(self.kubectl("get", *resource, "--output=json").stdout)

    def patch(self, resource, patch, *options, check=True):
        return self.kubectl("patch", resource, "--type=merge", f"--patch={json.dumps(patch)}", *options, check=check)

    def wait(self, *resource, condition="Ready"):
        result = self.kubectl("wait", *resource, f"--for=condition={condition}", "--timeout=60s", check=False)
        assert result.returncode == 0, f"{result.stderr}\n{self.describe()}"

    def describe(self):
        """Return the namespace's pods, Events and recent logs, for failure messages."""
        text = self.kubectl("get", "pods,events").stdout[-5000:]
        for pod in self.kubectl("get", "pods", "--output=name").stdout.split():
            options = ("--all-containers", "--prefix", "--tail=20", "--ignore-errors")
            text += self.kubectl("logs", pod, *options, check=False).stdout
        return text


class Pod:
    """One container of a running pod."""

    def __init__(self, namespace, name, container="main"):
        self.namespace, self.name = namespace, name
        self._exec = (require_program("kubectl"), "exec", "-i", "-n", namespace.name, name, "-c", container, "--")
        self._container = container

    @property
    def status(self):
        return self.namespace.get(f"pod/{self.name}")["status"]

    def run(self, *command, **options):
        return self.namespace.cluster.run(*self._exec, *command, **options)

    def start(self, *command):
        return self.namespace.cluster.start(*self._exec, *command)

    def read_log(self):
        return self.namespace.kubectl("logs", self.name, "--container", self._container).stdout


def make_python_command(name, *arguments):
    """Return a command that runs programs/{name}.py."""
    return ["python3", "-c", (PROGRAMS / f"{name}.py").read_text(), *arguments]
