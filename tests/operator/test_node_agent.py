import asyncio
import subprocess
import threading
import uuid

import pytest

from outgate.loader.documents import load_spec
from outgate_operator.config import InstallConfig
from outgate_operator.node import NodeAgent, get_capture_request
from outgate_operator.pods.injection import inject_pod
from outgate_sidecar.capture.installer import CaptureError
from outgate_sidecar.capture.node import load_rules_into_pod
from tests.support.prerequisites import wait_until


def make_pod(capture, state):
    original = {"metadata": {"uid": "u"}, "spec": {"containers": [{"name": "agent"}]}}
    injected = inject_pod(
        original, "p", load_spec({"serviceAccounts": ["default"]}).spec, InstallConfig(capture=capture), None
    ).pod
    status = {"name": "outgate-capture", "containerID": "containerd://abc", "state": {state: {}}}
    return injected | {
        "status": {"initContainerStatuses": [status], "hostIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]}
    }


def test_waiting_capture_container_yields_a_request_with_node_addresses():
    step = get_capture_request(make_pod("node", "running"))
    assert step[:2] == ("u", "abc")
    assert "--probe-sources=10.0.0.1,fd00::1" in step.options


@pytest.mark.parametrize(("capture", "state"), [("node", "terminated"), ("node", "waiting"), ("init", "running")])
def test_pod_without_a_waiting_capture_container_yields_no_request(capture, state):
    assert get_capture_request(make_pod(capture, state)) is None


def test_container_without_a_process_raises_and_runs_no_command(monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    with pytest.raises(CaptureError, match="no process on this node"):
        load_rules_into_pod(str(uuid.uuid4()), "abc", ["--id=45000"])


async def test_captures_beyond_the_concurrency_limit_are_queued():
    loading, release = [], threading.Event()

    class SixPods:
        async def list_objects(self, *_, **__):
            overrides = ({"metadata": {"uid": name, "name": name, "namespace": "a"}} for name in "abcdef")
            return {
                "metadata": {"resourceVersion": "1"},
                "items": [make_pod("node", "running") | override for override in overrides],
            }

        async def watch(self, *_):
            yield await asyncio.Future()

    def load(step):
        loading.append(step.pod_uid)
        release.wait(60)

    task = asyncio.create_task(NodeAgent(SixPods(), "node", load).run())
    await wait_until(lambda: len(loading) >= 4)
    await asyncio.sleep(0.1)
    concurrent_count = len(loading)
    release.set()
    await wait_until(lambda: len(loading) == 6)
    task.cancel()
    assert concurrent_count == 4
