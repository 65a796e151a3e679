"""`capture: node`: the upgrade to it, and pods that start while the node agent is down."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.cluster.cluster import LabCluster, Namespace, Pod, make_python_command, poll_until
from tests.cluster.deployment import POLICY, RESTRICTED, AgentPod

NODE_AGENT = "daemonset/outgate-node"


@pytest.fixture(scope="module")
def restricted(create_team):
    team = create_team(RESTRICTED)
    team.apply_policy(http=[team.make_rule("read")])
    return team


@contextmanager
def stop_node_agent(cluster):
    system = Namespace(cluster, "kube-system")

    def set_node_selector(value):
        system.patch(NODE_AGENT, {"spec": {"template": {"spec": {"nodeSelector": {"outgate.dev/test": value}}}}})

    set_node_selector("nowhere")
    try:
        poll_until(lambda: not system.get("pods", "--selector=app.kubernetes.io/name=outgate-node")["items"])
        yield
    finally:
        set_node_selector(None)


def test_upgrade_to_node_capture_preserves_running_agents_and_admits_restricted_pods(team, restricted, release):
    release.set_capture_mode("init")
    assert 'violates PodSecurity "restricted' in restricted.dry_run(restricted.make_pod()).stderr
    team.apply_policy(http=[team.make_rule("read")])
    (agent,) = team.launch_pods(team.make_pod())
    with agent.start_client() as call, ThreadPoolExecutor() as pool:
        upgrade = pool.submit(release.set_capture_mode, "node")
        poll_until(lambda: call("GET", "https://api.test/read")[0] != 200 or upgrade.done(), 150)
        assert upgrade.done()
        upgrade.result()
        team.patch(POLICY, {"spec": {"locked": True}})
        poll_until(lambda: call("GET", "https://api.test/read")[1] == "locked")
    assert restricted.dry_run(restricted.make_pod()).returncode == 0


def test_with_the_node_agent_down_nothing_starts_in_a_new_pod_or_a_new_sandbox(cluster, restricted, release, external):
    if not isinstance(cluster, LabCluster):
        pytest.skip("killing a sandbox requires the lab cluster")
    release.set_capture_mode("node")
    team, marker = restricted, f"m{secrets.token_hex(6)}"

    def make_pod(name):
        first = team.make_container("first", make_python_command("escape", external.address, marker))
        # The kubelet creates a new sandbox only after the agent container has exited.
        return team.make_pod(
            name, {"command": ["sh", "-c", "trap exit TERM; sleep infinity & wait"]}, initContainers=[first]
        )

    def is_waiting(agent, restarts):
        step, *others = agent.status.get("initContainerStatuses", [{"state": {}}])
        if "running" not in step["state"] or step["restartCount"] != restarts:
            return False
        assert not any("running" in status["state"] for status in others + agent.status["containerStatuses"])
        return "Waiting for the rules" in Pod(team, agent.name, "outgate-capture").read_log()

    (old,), new = team.launch_pods(make_pod("old")), AgentPod(team, "new")
    with stop_node_agent(cluster):
        assert old.curl("GET", "https://api.test/read")[0] == 200
        cluster.kill_sandbox(team.get("pod/old")["metadata"]["uid"])
        team.apply(make_pod("new"))
        poll_until(lambda: is_waiting(new, 0) and is_waiting(old, 1))
        debug = team.kubectl("debug", "new", "--image=none", "--profile=restricted", check=False)
        assert "is not captured yet" in debug.stderr
    team.wait("pods", "old", "new")
    for agent in (old, new):
        assert Pod(team, agent.name, "first").read_log() == "all attempts finished\n"
        assert agent.curl("GET", "https://api.test/read")[0] == 200
    assert marker not in str(external.get_received())
