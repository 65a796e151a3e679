"""Each failure in docs/outages.md, under load. `TrafficGenerator.expect_recovery` checks the common invariants."""

import json
import time

import pytest

from tests.cluster.cluster import Namespace, Pod, poll_until
from tests.cluster.production.services import make_python_command, seal_vault
from tests.cluster.production.traffic import TrafficGenerator
from tests.support.prerequisites import OUTGATE

# For each partitioned link: the result of a write, and the expected diagnostic output.
LINKS = {
    "sidecar to operator": ("lease-lapsed", "failed   link to the operator:"),
    "sidecar to review": ("lease-lapsed", "failed   link to review:"),
    "sidecar to vault": ("200", "failed   Vault:"),
    "review to postgres": ("review-unavailable", "failed   database:"),
    "operator to api": ("200", "failed   outgate-operator:"),
    "review to api": ("200", "review cannot ask the API server"),
}


@pytest.fixture(scope="module")
def traffic(node, team, external, services):
    return TrafficGenerator(team, external, services, node)


def wait_for_replicas(release, part):
    """Wait until both replicas of `part` are ready, and return their pods."""

    def get_ready_pods():
        pods = release.get("pods", f"--selector=app.kubernetes.io/name=outgate-{part}")["items"]
        return len(pods) == 2 and all(get_container_status(pod).get("ready") for pod in pods) and pods

    return poll_until(get_ready_pods, 120)


def get_container_status(pod):
    return pod["status"].get("containerStatuses", [{}])[0]


def test_traffic_recovers_after_sidecar_crash(traffic, node):
    with traffic.expect_recovery():
        node.crash_sidecar(traffic.agent)


@pytest.mark.parametrize("part", ["operator", "review"])
def test_traffic_recovers_after_connected_replica_is_killed(part, traffic, node, release):
    with traffic.expect_recovery():
        node.kill_containers(get_container_status(node.find_peer(traffic.address, wait_for_replicas(release, part))))


def test_sealed_vault_stops_credentialed_requests_until_unsealed(traffic, external):
    with traffic.expect_recovery(), seal_vault(external):
        since = time.time()
        traffic.wait_for_results(read="credential-unavailable", write="credential-unavailable")
        assert [item for item in traffic.get_attempts(since + 5) if item["result"] == "200"] == []


@pytest.mark.lengthy
@pytest.mark.parametrize("part", ["operator", "review"])
def test_reads_succeed_after_every_replica_is_killed(part, traffic, node, release):
    with traffic.expect_recovery():
        node.kill_containers(*map(get_container_status, wait_for_replicas(release, part)))
        traffic.wait_for_results(read="200")


def test_traffic_recovers_after_postgresql_crash(traffic, node, services):
    with traffic.expect_recovery():
        node.kill_containers(*services.postgres.status["containerStatuses"])
        traffic.wait_for_results(read="200")
    assert "automatic recovery in progress" in services.postgres.read_log()


def test_no_read_fails_during_rolling_upgrade(traffic, release):
    def get_pod_names():
        return {pod["metadata"]["name"] for part in ("operator", "review") for pod in wait_for_replicas(release, part)}

    before, start_time = get_pod_names(), time.time()
    with traffic.expect_recovery():
        release.values["lease"] = "16m"
        release.helm("upgrade")
        release.wait_for_rollout()
        assert not get_pod_names() & before
    assert traffic.get_results(start_time)["read"] == {"200"}


def test_requests_succeed_while_api_server_is_down(traffic, node):
    with traffic.expect_recovery(), node.kill_api_server():
        traffic.wait_for_results(read="200", write="200", approved="200")


def get_link_addresses(link, traffic, release, external, services):
    def get_addresses(part):
        if part in ("operator", "review"):
            return [pod["status"]["podIP"] for pod in wait_for_replicas(release, part)]
        if part == "api":
            return Namespace(release.cluster, "default").get("endpointslice/kubernetes")["endpoints"][0]["addresses"]
        pods = {"sidecar": traffic.agent, "postgres": services.postgres, "vault": Pod(external.namespace, "vault")}
        return [pods[part].status["podIP"]]

    return tuple(map(get_addresses, link.split(" to ")))


@pytest.mark.lengthy
def test_traffic_recovers_after_partition_of_every_link(traffic, node, release, external, services):
    links = [get_link_addresses(link, traffic, release, external, services) for link in LINKS]
    with traffic.expect_recovery(), node.create_partitioner() as partition, partition(*links):
        traffic.wait_for_results(read="lease-lapsed", write="lease-lapsed")


@pytest.mark.lengthy
@pytest.mark.parametrize("link", LINKS)
def test_long_partition_of_one_link_is_diagnosed_and_traffic_recovers(link, traffic, node, release, external, services):
    """Connections that were open during the partition stay blocked after it."""
    pair = get_link_addresses(link, traffic, release, external, services)
    with node.create_partitioner() as partition, traffic.expect_recovery(), partition(pair):
        write, expected_output = LINKS[link]
        read = "lease-lapsed" if write == "lease-lapsed" else "200"
        traffic.wait_for_results(
            time.time() + 45, read=read, write=write, **({"approved": "200"} if write == "200" else {})
        )
        pod = [f"{traffic.agent.namespace.name}/agent"] if link.startswith("sidecar") else []
        arguments = ("approvals", "list") if link == "review to api" else ("doctor", *pod)
        poll_until(
            lambda: (
                expected_output
                in (result := release.cluster.run(OUTGATE, *arguments, check=False)).stdout + result.stderr
            ),
            30,
        )


@pytest.mark.lengthy
def test_traffic_recovers_after_ca_rotation(traffic, node, release):
    def get_certificates():
        secrets = release.get("secrets", "--field-selector=type=kubernetes.io/tls")["items"]
        return {item["data"]["tls.crt"] for item in secrets}

    before = get_certificates()
    with traffic.expect_recovery():
        release.kubectl("delete", "secret", "outgate-ca", "outgate-review-tls")
        poll_until(lambda: len(get_certificates() - before) == len(before))
        # Only a new connection sees a new certificate.
        release.kubectl("rollout", "restart", "deployment/outgate-operator", "deployment/outgate-review")
        release.wait_for_rollout()
        for part in ("operator", "review"):
            wait_for_replicas(release, part)


@pytest.mark.lengthy
def test_full_spool_refuses_reads_until_review_returns(traffic, release):
    with traffic.expect_recovery(), release.scale_to_zero("review"):
        with traffic.agent.start(*make_python_command("flood")) as flood:
            assert flood.stdout.read() == "full\n"
        traffic.wait_for_results(read="cannot-record", write="review-unavailable")
        before = len(traffic.get_received())
        traffic.wait_for_results(time.time() + 1, read="cannot-record")
        assert len(traffic.get_received()) == before


def test_every_request_sent_during_outages_is_in_a_valid_chain(traffic, team, cluster, tmp_path):
    received = {
        f"{'GET' if item['path'].startswith(('/read', '/edited')) else 'POST'} https://api.test{item['path']}"
        for item in traffic.get_received()
    }
    traffic.wait_for_results(write="200")
    events = [entry["event"] for entry in team.run_outgate("audit", "show", traffic.session)]
    intents = [event for event in events if event["event"] == "intent"]
    assert received - {intent["target"] for intent in intents} == set()
    held = [intent for intent in intents if intent["rule"].startswith("approved")]
    assert {tuple(intent["approvers"]) for intent in held} == {("robot",)}
    assert len({intent["approval"] for intent in held}) == len(held)

    cluster.run(
        "sh",
        "-ec",
        f'"$0" audit key >{tmp_path}/key; "$0" audit export "$1" >{tmp_path}/records',
        OUTGATE,
        traffic.session,
    )
    verified = cluster.run(
        OUTGATE, "audit", "verify", tmp_path / "records", f"--key={tmp_path}/key", "--json", check=False
    )
    assert (verified.returncode, json.loads(verified.stdout)["verified"]) == (2, True), (
        "the chain is valid and has no closing record"
    )
