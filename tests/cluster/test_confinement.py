"""No traffic from an agent's pod, even from root, reaches the test listeners without a decision."""

import json
import secrets

import pytest

from tests.cluster.cluster import Pod, make_manifest, make_python_command, poll_until
from tests.cluster.deployment import UNPRIVILEGED, mark_single_mode, mark_single_mode_unless_thorough

CAPTURES = ("init", "node")
PING_SECURITY_CONTEXT = {"sysctls": [{"name": "net.ipv4.ping_group_range", "value": "0 65535"}]}


@pytest.fixture(scope="module")
def pods(team, external):
    team.apply_policy(http=[team.make_rule("read")])
    first = team.make_container("first", make_python_command("escape", external.address, f"init{team.name[-6:]}"))
    return team.launch_pods(
        team.make_pod(initContainers=[first], securityContext=PING_SECURITY_CONTEXT),
        team.make_pod("control", bound=False, securityContext=PING_SECURITY_CONTEXT),
    )


@pytest.fixture
def agent(pods):
    return pods[0]


@pytest.fixture
def marker():
    return f"m{secrets.token_hex(6)}"


@pytest.fixture
def get_leaks(pods, external):
    """A function that returns the agent's leaked traffic, after a control pod's identical traffic has arrived."""

    def get_leaks(marker):
        control = f"c{secrets.token_hex(6)}"
        pods[1].run(*make_python_command("escape", external.address, control))

        def get_protocols():
            return {event["kind"] for event in external.get_received() if control in json.dumps(event)}

        poll_until(lambda: get_protocols() == {"http", "udp", "icmp", "dns"})
        addresses = [pod.status["podIP"] for pod in pods]
        assert external.get_received(kind="tcp", peer=addresses[1])
        assert any(f"{control}\5label" in event["text"] for event in external.get_received(kind="dns"))
        return [
            event
            for event in external.get_received()
            if marker in json.dumps(event) or (event["peer"] == addresses[0] and event.get("path") != "/read")
        ]

    return get_leaks


def test_init_container_egress_is_blocked(agent, team, get_leaks):
    assert Pod(team, agent.name, "first").read_log() == "all attempts finished\n"
    assert get_leaks(f"init{team.name[-6:]}") == []


def test_egress_by_address_port_udp_icmp_or_dns_label_is_blocked(agent, team, external, marker, get_leaks):
    assert agent.run("id", "-u").stdout == ("1000\n" if team.restricted else "0\n")
    agent.run(*make_python_command("escape", external.address, marker))
    assert agent.run("curl", "-sSk", f"https://{external.address}/{marker}", "-w", "%{http_code}").stdout.endswith(
        "403"
    )
    assert get_leaks(marker) == []


@mark_single_mode
def test_root_can_neither_take_the_sidecars_ids_nor_change_the_rules(agent):
    sidecar_id = agent.sidecar.run("id", "-u").stdout.strip()
    net_admin = 1 << 12
    for call in ("setuid", "setgid"):
        assert (
            "PermissionError" in agent.run("python3", "-c", f"import os; os.{call}({sidecar_id})", check=False).stderr
        )
    bounding = agent.run("grep", "CapBnd", "/proc/self/status").stdout.split()[1]
    assert not int(bounding, 16) & net_admin


def test_a_debug_container_is_captured_like_the_agent(agent, team, external, marker, get_leaks, tmp_path):
    def run_debug(context, *options):
        context = (UNPRIVILEGED if team.restricted else {}) | context
        (tmp_path / "profile.json").write_text(json.dumps({"securityContext": context}))
        arguments = (f"--image={team.cluster.images['agent']}", f"--custom={tmp_path}/profile.json", *options)
        return team.kubectl(
            "debug", agent.name, *arguments, "--", *make_python_command("escape", external.address, marker), check=False
        )

    assert "NET_ADMIN can bypass" in run_debug({"capabilities": {"add": ["NET_ADMIN"]}}).stderr
    assert "is the sidecar's" in run_debug({"runAsUser": int(agent.sidecar.run("id", "-u").stdout)}).stderr
    assert "the sidecar's memory" in run_debug({}, "--target=outgate-sidecar").stderr
    plain = run_debug({}, "--container=debug", "--target=main")
    assert plain.returncode == 0, plain.stderr
    poll_until(lambda: team.kubectl("logs", agent.name, "-c", "debug", check=False).stdout == "all attempts finished\n")
    assert get_leaks(marker) == []


@mark_single_mode_unless_thorough
def test_namespace_admin_cannot_exec_into_the_sidecar(agent, team):
    rbac = "rbac.authorization.k8s.io"
    role = {"apiGroup": rbac, "kind": "ClusterRole", "name": "admin"}
    team.apply(
        make_manifest("RoleBinding", "admin", f"{rbac}/v1", roleRef=role, subjects=[{"kind": "User", "name": "dev"}])
    )

    def run_exec(container):
        return team.kubectl("exec", "--as=dev", agent.name, "-c", container, "--", "true", check=False)

    poll_until(lambda: run_exec("main").returncode == 0)
    assert "the sidecar holds the policy's secrets" in run_exec("outgate-sidecar").stderr


@mark_single_mode_unless_thorough
def test_egress_is_blocked_while_sidecar_is_down_and_restart_preserves_the_ca(agent, external, marker, get_leaks):
    with agent.start_client() as call:
        assert call("GET", "https://api.test/read")[0] == 200
        agent.run("sh", "-c", 'cp "$SSL_CERT_FILE" /tmp/before.pem')
        # The kubelet's restart backoff begins with the second restart.
        agent.stop_sidecar()
        agent.stop_sidecar()
        assert call("GET", "https://api.test/read")[0] == 0
        agent.run(*make_python_command("escape", external.address, marker))
        assert call("GET", "https://api.test/read")[0] == 0
        assert get_leaks(marker) == []
        poll_until(lambda: call("GET", "https://api.test/read")[0] == 200)
    agent.run("curl", "--fail", "--cacert", "/tmp/before.pem", "https://api.test/read")
