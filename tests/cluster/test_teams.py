"""What an admin and a team do to running pods, each with the chart's roles and review's login."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.cluster.cluster import make_manifest, make_python_command, poll_until
from tests.cluster.deployment import LOGIN_GROUP, POLICY, make_policy
from tests.support.monitoring import get_panel_queries
from tests.support.prerequisites import OUTGATE

AS_TEAM_USER = ("--as=dana", f"--as-group={LOGIN_GROUP}")
REFUSAL_COUNT = 40


def make_preset(*paths):
    spec = {"hosts": ["api.test"], "http": [{"name": "read", "paths": paths}]}
    return make_manifest("ClusterAgentPreset", "acme", "outgate.dev/v1alpha1", {"outgate.dev/test": "true"}, spec=spec)


def apply_as_team_user(team, manifest):
    return team.kubectl("apply", "--filename=-", *AS_TEAM_USER, input=json.dumps(manifest))


def get_report(team):
    return team.run_outgate("report", "-n", team.name, *AS_TEAM_USER)


def query_panel(external, team, title, *label_names):
    """Return the values of the Teams dashboard's panel `title`, keyed by the values of `label_names`."""
    expression = dict(get_panel_queries(namespace=team.name))[f"teams: {title} (A)"]
    samples = external.query_prometheus(expression)
    return {tuple(labels[name] for name in label_names): value for labels, value in samples}


@pytest.fixture(scope="module", autouse=True)
def role_bindings(team):
    for role in ("admin", "outgate-approver", "outgate-auditor"):
        team.kubectl("create", "rolebinding", role, f"--clusterrole={role}", "--user=dana")


@pytest.fixture(scope="module")
def agent(team):
    team.apply(make_preset("/tickets/**"))
    rules = [
        team.make_rule("post", methods=["POST"], effect="approve", **{"class": "write"}),
        team.make_rule("idle", credential="api"),
    ]
    team.apply_policy(http=rules, approvals={"channel": "on-call"}, **team.make_credential_spec())
    preset_rule = {"name": "tickets", "preset": "acme", "upstreamCA": {"configMap": "ca"}}
    team.patch(POLICY, {"spec": {"http": [preset_rule, *rules]}})
    yield team.launch_pods(team.make_pod())[0]
    team.kubectl("delete", "clusteragentpreset/acme")


def test_namespace_admin_lists_only_its_own_policies(agent, team):
    assert team.get("agentpolicies", *AS_TEAM_USER)["items"] == [team.get(POLICY)]
    assert "Forbidden" in team.kubectl("get", "agentpolicies", "--all-namespaces", *AS_TEAM_USER, check=False).stderr


def test_preset_edit_reaches_a_running_pod(agent, team):
    with agent.start_client() as call:
        assert call("GET", "https://api.test/tickets/1")[0] == 200
        assert call("GET", "https://api.test/wiki/1")[:2] == (403, "no-rule")
        assert f"{team.name}/agent" in team.apply(make_preset("/tickets/**", "/wiki/**")).stderr
        poll_until(lambda: call("GET", "https://api.test/wiki/1")[0] == 200)


def test_team_approver_lifts_its_own_lock_but_not_an_admins(agent, cluster, team):
    scope = ("-n", team.name)
    team.run_outgate("lock", *scope)
    try:
        team.run_outgate("lock", *scope, *AS_TEAM_USER)
        team.run_outgate("unlock", *scope, *AS_TEAM_USER)
        refused = cluster.run(OUTGATE, "unlock", *scope, *AS_TEAM_USER, check=False)
        assert (refused.returncode, "with cluster-wide rights" in refused.stderr) == (1, True), refused.stderr
        assert agent.curl("GET", "https://api.test/tickets/1")[:2] == (403, "locked")
    finally:
        team.run_outgate("unlock", *scope)
    poll_until(lambda: agent.curl("GET", "https://api.test/tickets/1")[0] == 200)


def test_report_and_dashboard_explain_a_burst_of_refusals(agent, team, external):
    path = f"/post/{secrets.token_hex(6)}"
    with agent.start_client() as call, ThreadPoolExecutor() as pool:
        response = pool.submit(call, "POST", f"https://api.test{path}")
        external.send_decision(external.wait_for_approval(path), "approve")
        assert response.result()[0] == 200
        assert call("GET", "https://api.test/tickets/1")[0] == 200

        spec = team.get(POLICY)["spec"]
        spec["http"].append({"name": "block", "hosts": ["other.test"], "effect": "deny"})
        apply_as_team_user(team, make_policy(**spec))
        poll_until(lambda: call("GET", "https://other.test/")[1] == "rule-denies")
        for _ in range(REFUSAL_COUNT - 1):
            call("GET", "https://other.test/")

    # Prometheus first scrapes the pod after the burst, so the series starts at its final value.
    external.set_scrape_targets(team)
    assert (
        poll_until(lambda: query_panel(external, team, "Refusals by reason", "reason"))["rule-denies",] == REFUSAL_COUNT
    )
    assert list(query_panel(external, team, "Refusals by policy", "namespace", "policy")) == [(team.name, "agent")]

    report = poll_until(lambda: (report := get_report(team))["edits"][0]["refused"] == REFUSAL_COUNT and report)
    assert report["edits"][0]["change"] == f"policy: generation {team.get(POLICY)['metadata']['generation']}"
    most_refused = report["refusals"][0]
    assert (most_refused["host"].partition(":")[0], most_refused["count"]) == ("other.test", REFUSAL_COUNT)
    assert [(row["kind"], row["name"]) for row in report["unused"]] == [("rule", "idle"), ("credential", "api")]
    assert [(row["rule"], row["approved"], row["medianSeconds"] > 0) for row in report["approvals"]] == [
        ("post", 1, True)
    ]


def test_audit_mode_keeps_a_deployments_service_and_api_token_working(cluster, team, external):
    labels = {"app": "reporter"}
    probe = {"tcpSocket": {"port": 8080}, "periodSeconds": 1}
    main = {"command": make_python_command("reporter"), "readinessProbe": probe}
    pod = team.make_pod(main=main, bound=False, serviceAccountName="reporter", terminationGracePeriodSeconds=1)
    template = {"metadata": {"labels": labels}, "spec": pod["spec"]}
    deployment = {"selector": {"matchLabels": labels}, "template": template}
    team.apply(
        make_manifest("ServiceAccount", "reporter"),
        make_manifest("Deployment", "reporter", "apps/v1", spec=deployment),
        make_manifest("Service", "reporter", spec={"selector": labels, "ports": [{"port": 80, "targetPort": 8080}]}),
    )

    def wait_for_service():
        """Return the Deployment's only pod, once it answers through the Service with its account's name."""
        result = team.kubectl("rollout", "status", "deployment/reporter", "--timeout=90s", check=False)
        assert result.returncode == 0, team.describe()
        [pod] = poll_until(lambda: len(pods := team.get("pods", "--selector=app=reporter")["items"]) == 1 and pods)
        url = f"http://reporter.{team.name}.svc/"
        username = external.pod.run("curl", "-sSm10", "--retry", "3", "--retry-connrefused", url).stdout
        assert username == f"system:serviceaccount:{team.name}:reporter", team.describe()
        return pod

    assert "initContainers" not in wait_for_service()["spec"]
    apply_as_team_user(team, make_policy("reporter", mode="audit"))
    team.wait("agentpolicy/reporter")
    team.kubectl("rollout", "restart", "deployment/reporter")
    assert "outgate-sidecar" in [container["name"] for container in wait_for_service()["spec"]["initContainers"]]

    external.set_scrape_targets(team)
    poll_until(lambda: query_panel(external, team, "Audit mode would deny", "policy").get(("reporter",)))
    assert ("would deny",) in query_panel(external, team, "Decisions by effect", "effect")
    poll_until(lambda: any("selfsubjectreviews" in row["example"] for row in get_report(team)["audit"]))
    suggested = cluster.run(OUTGATE, "suggest", "-n", team.name, "--recorded-under=reporter", *AS_TEAM_USER).stdout
    assert yaml.safe_load(suggested)["spec"]["inbound"]["ports"] == [8080]
