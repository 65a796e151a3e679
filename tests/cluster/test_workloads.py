"""Typical workloads, started concurrently under a ResourceQuota."""

import pytest

from tests.cluster.cluster import Pod, make_manifest, make_python_command, poll_until
from tests.cluster.deployment import AgentPod, make_policy

CAPTURES = ("init", "node")
QUOTA = {"requests.cpu": "2", "requests.memory": "2Gi", "limits.cpu": "20", "limits.memory": "8Gi"}
SMALL_RESOURCES = {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "1", "memory": "128Mi"}}


@pytest.fixture(scope="module", autouse=True)
def workloads(team):
    team.apply_policy(http=[team.make_rule("read")])
    team.apply(
        make_manifest("ResourceQuota", "quota", spec={"hard": QUOTA}),
        make_manifest("ServiceAccount", "silent"),
        make_policy("silent"),
    )
    poll_until(lambda: team.get("resourcequota/quota")["status"].get("used"))

    def make_fetch_container(name):
        return {
            "command": ["curl", "-sS", "--fail", f"https://api.test/read/{team.name}/{name}"],
            "resources": SMALL_RESOURCES,
        }

    template = team.make_pod(
        main=make_fetch_container("last"),
        initContainers=[team.make_container("first", **make_fetch_container("first"))],
        restartPolicy="Never",
        automountServiceAccountToken=False,
    )
    job = {
        "backoffLimit": 0,
        "template": {"metadata": {"labels": template["metadata"]["labels"]}, "spec": template["spec"]},
    }
    probes = {
        "startupProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 100},
        "readinessProbe": {"httpGet": {"port": "web"}, "periodSeconds": 1},
    }
    web = {"command": ["python3", "-m", "http.server", "8080"], "ports": [{"name": "web", "containerPort": 8080}]}
    probed = team.make_pod("probed", web | probes | {"resources": SMALL_RESOURCES}, serviceAccountName="silent")
    probed["metadata"]["labels"]["outgate.dev/policy"] = "silent"
    # Outgate's image has an HTTP/2 library.
    health = {
        "command": ["/opt/outgate/bin/python3", *make_python_command("grpc_health")[1:]],
        "resources": SMALL_RESOURCES,
    }
    health |= {"image": team.cluster.images["outgate"], "readinessProbe": {"grpc": {"port": 9000}, "periodSeconds": 1}}
    probed["spec"]["containers"].append(team.make_container("grpc") | health)
    team.apply(make_manifest("Job", "job", "batch/v1", spec=job), probed)


def test_a_job_completes_and_its_init_containers_first_try_succeeds(team, external):
    team.wait("job/job", condition="Complete")
    paths = [item["path"] for item in external.get_received(kind="http") if team.name in item["path"]]
    assert paths == [f"/read/{team.name}/first", f"/read/{team.name}/last"]


def test_a_jobs_records_are_stored_from_its_first_action_to_its_last(team):
    team.wait("job/job", condition="Complete")
    (session,) = [
        item for item in team.run_outgate("sessions", "list", "-n", team.name) if item["workload"]["policy"] == "agent"
    ]
    # Review accepts records only in order, and the closing record ends the session. The others are the opening record,
    # at least one for the policy, and an intent and an outcome for each of the two requests.
    assert session["state"] == "ended"
    assert session["records"] >= 7


def test_http_tcp_and_grpc_probes_pass_under_an_empty_allowlist(team):
    team.wait("pod/probed")
    assert "GET / HTTP/1.1" in Pod(team, "probed").read_log()


def test_another_pod_cannot_reach_a_probed_port(team, external):
    team.wait("pod/probed")
    address = AgentPod(team, "probed").status["podIP"]

    def connect(port):
        return external.pod.run(
            "python3", "-c", f"import socket; socket.create_connection(('{address}', {port}), 10)", check=False
        )

    assert connect(14890).returncode == 0
    for port in (8080, 14900):
        assert "ConnectionRefusedError" in connect(port).stderr
