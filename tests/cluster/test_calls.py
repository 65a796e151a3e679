"""End-to-end requests through the sidecar, with a secret that the agent cannot read."""

import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.cluster import make_manifest, make_python_command, poll_until
from tests.cluster.deployment import POLICY, AgentPod, mark_single_mode, mark_single_mode_unless_thorough

CAPTURES = ("init", "node")


def apply_default_policy(team):
    post = team.make_rule("post", methods=["POST"], effect="approve", credential="api", **{"class": "disclose"})
    rules = [team.make_rule("read", credential="api"), post]
    team.apply_policy(http=rules, approvals={"channel": "on-call"}, **team.make_credential_spec())


@pytest.fixture(scope="module")
def agent(team):
    apply_default_policy(team)
    return team.launch_pods(team.make_pod())[0]


@pytest.fixture(params=[AgentPod.curl, AgentPod.urlopen], ids=["curl", "Python"])
def call(request, agent):
    return lambda method, url: request.param(agent, method, url)


def make_unique_path(rule):
    return f"/{rule}/{secrets.token_hex(6)}"


def assert_refused_within_a_second(call, reason):
    edit_time = time.monotonic()
    while True:
        request_time = time.monotonic()
        if call("GET", "https://api.test/read")[:2] == (403, reason):
            return
        assert request_time - edit_time < 1


def test_an_allowed_call_carries_vaults_secret_and_its_echo_is_masked(call, team, external):
    path = make_unique_path("read")
    status, _, body = call("GET", f"https://api.test{path}")
    assert (status, json.loads(body)["path"]) == (200, path), body
    assert team.secret not in body
    (request,) = poll_until(lambda: external.get_received(path=path))
    assert request["headers"]["authorization"] == f"Bearer {team.secret}"


@pytest.mark.parametrize(("host", "rule"), [("other.test", "read"), ("api.test", "admin")])
def test_any_other_call_is_refused_with_the_reason(call, external, host, rule):
    path = make_unique_path(rule)
    status, reason, body = call("GET", f"https://{host}{path}")
    assert (status, reason, json.loads(body)["reason"]) == (403, "no-rule", "no-rule")
    assert not external.get_received(path=path)


def test_a_call_marked_approve_waits_for_on_call(call, team, external):
    path = make_unique_path("post")
    with ThreadPoolExecutor() as pool:
        response = pool.submit(call, "POST", f"https://api.test{path}")
        approval = external.wait_for_approval(path)
        assert approval["workload"]["namespace"] == team.name
        assert not response.done()
        assert not external.get_received(path=path)
        external.send_decision(approval, "approve")
        assert response.result()[0] == 200
    (request,) = poll_until(lambda: external.get_received(path=path))
    assert request["headers"]["authorization"] == f"Bearer {team.secret}"


def test_a_call_that_on_call_denies_is_never_sent(agent, external):
    path = make_unique_path("post")
    with ThreadPoolExecutor() as pool:
        response = pool.submit(agent.curl, "POST", f"https://api.test{path}")
        external.send_decision(external.wait_for_approval(path), "deny")
        assert response.result()[:2] == (403, "approval-denied")
    assert not external.get_received(path=path)


def test_the_agent_can_find_neither_the_secret_nor_a_token(agent, team):
    assert agent.curl("GET", "https://api.test/read")[0] == 200
    assert agent.run("printenv", "API_TOKEN").stdout == "outgate-placeholder\n"
    assert agent.run(*make_python_command("rummage"), input=team.secret).stdout == ""
    # Positive control: the same search finds a secret written by the test, and the tokens in the sidecar.
    agent.run("tee", "/tmp/planted", input="planted-secret")
    assert agent.run(*make_python_command("rummage"), input="planted-secret").stdout == "/tmp/planted\n"
    assert "/tokens/vault" in agent.sidecar.run(*make_python_command("rummage")).stdout


@mark_single_mode
def test_agent_writes_to_resolver_files_do_not_affect_the_sidecar(agent):
    before = agent.sidecar.run("cat", "/etc/hosts", "/etc/resolv.conf").stdout
    agent.run("sh", "-c", "echo 127.0.0.9 steered.test >>/etc/hosts; echo '# steered' >>/etc/resolv.conf")
    assert agent.sidecar.run("cat", "/etc/hosts", "/etc/resolv.conf").stdout == before


@mark_single_mode_unless_thorough
def test_prometheus_scrapes_the_decisions(agent, team, external, release):
    external.set_scrape_targets(team, release)
    agent.curl("GET", "https://api.test/read")
    agent.curl("GET", "https://other.test/")

    def get_decisions():
        samples = external.query_prometheus(f'outgate_decisions_total{{namespace="{team.name}"}} > 0')
        return {(labels.get("rule"), labels["effect"]) for labels, _ in samples}

    poll_until(lambda: get_decisions() >= {("read", "allow"), (None, "deny")})
    poll_until(
        lambda: external.query_prometheus(
            'outgate_operator_admissions_total{webhook="inject-pod", result="admitted"} > 0'
        )
    )
    poll_until(lambda: external.query_prometheus("outgate_review_records_total > 0"))


@pytest.mark.parametrize(("edit", "reason"), [({"http": []}, "no-rule"), ({"locked": True}, "locked")])
def test_an_edit_takes_effect_in_a_running_pod_within_a_second(agent, team, edit, reason):
    before = team.get(POLICY)["spec"]
    with agent.start_client() as call:
        assert call("GET", "https://api.test/read")[0] == 200
        team.patch(POLICY, {"spec": edit})
        try:
            assert_refused_within_a_second(call, reason)
        finally:
            team.patch(POLICY, {"spec": before})
        poll_until(lambda: call("GET", "https://api.test/read")[0] == 200)


@mark_single_mode_unless_thorough
def test_a_ceiling_binds_a_running_pod_within_a_second_and_refuses_what_exceeds_it(agent, team):
    def make_ceiling(**spec):
        spec["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": team.name}}
        return make_manifest(
            "ClusterAgentPolicy", "base", "outgate.dev/v1alpha1", {"outgate.dev/test": "true"}, spec=spec
        )

    assert 'write "api.test"' in team.apply(make_ceiling(deniedHosts=["api.test:443"]), check=False).stderr
    with agent.start_client() as call:
        assert call("GET", "https://api.test/read")[0] == 200
        try:
            team.apply(make_ceiling(deniedHosts=["*.test"], forbidAuditMode=True, approvalAbove="read"))
            assert_refused_within_a_second(call, "rule-denies")
            poll_until(lambda: team.get(POLICY)["status"].get("ceilings") == ["base"])
            assert "forbids audit mode" in team.patch(POLICY, {"spec": {"mode": "audit"}}, check=False).stderr
            team.apply(make_ceiling(vaultPaths=["secret/data/other/**"]))
            assert_refused_within_a_second(call, "locked")
            team.apply(make_ceiling(vaultPaths=["secret/data/{namespace}/**"]))
            poll_until(lambda: call("GET", "https://api.test/read")[0] == 200)
        finally:
            team.kubectl("delete", "clusteragentpolicy/base")


@mark_single_mode_unless_thorough
def test_the_chart_can_be_applied_again_under_a_running_agent(agent, team, release):
    pods = release.kubectl("get", "pods", "--output=name").stdout
    release.apply_rendered()
    release.helm("upgrade")
    assert team.dry_run(team.make_pod("another")).returncode == 0
    assert release.kubectl("get", "pods", "--output=name").stdout == pods
    assert agent.curl("GET", "https://api.test/read")[0] == 200


@mark_single_mode_unless_thorough
def test_operator_outage_refuses_only_new_agent_pods_and_policy_edits(agent, team, release):
    with agent.start_client() as call:
        with release.scale_to_zero("operator"):
            assert "failed calling webhook" in team.dry_run(team.make_pod("another")).stderr
            assert team.dry_run(team.make_pod("unrelated", bound=False)).returncode == 0
            assert team.dry_run(team.make_pod("bare", bound=False, serviceAccountName="agent")).returncode == 1
            assert call("GET", "https://api.test/read")[0] == 200
            assert team.patch(POLICY, {"spec": {"locked": True, "mode": "audit"}}, check=False).returncode == 1
            team.patch(POLICY, {"spec": {"locked": True}})
        poll_until(lambda: call("GET", "https://api.test/read")[1] == "locked")
        team.patch(POLICY, {"spec": {"locked": False}})
        poll_until(lambda: call("GET", "https://api.test/read")[0] == 200)


@mark_single_mode_unless_thorough
def test_after_an_uninstall_no_agent_starts_unconfined_and_a_running_one_recovers_on_reinstalling(agent, team, release):
    release.uninstall()
    try:
        poll_until(lambda: not release.get("pods")["items"])
        assert "failed calling webhook" in team.dry_run(team.make_pod("another")).stderr
        assert team.dry_run(team.make_pod("unrelated", bound=False)).returncode == 0
        # The Services are gone, which a sidecar soon treats as a silent link.
        assert agent.curl("GET", "https://other.test/")[0] in (403, 503)
    finally:
        release.helm("install")
        release.wait_for_rollout()
    team.patch(POLICY, {"spec": {"http": [team.make_rule("new")]}})
    poll_until(lambda: agent.curl("GET", "https://api.test/new")[0] == 200)
    apply_default_policy(team)
