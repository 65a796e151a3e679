"""examples/operations-agent.yaml, with stock kubectl and OpenSSH."""

import shlex

import pytest
import yaml

from tests.cluster.cluster import make_manifest
from tests.cluster.production.services import BASTION
from tests.support.prerequisites import ROOT, require_program


@pytest.fixture(scope="module")
def agent(team, services):
    """The team's namespace is also the one that the agent operates. It has a Deployment and a Secret."""
    spec = yaml.safe_load((ROOT / "examples/operations-agent.yaml").read_text().replace("[shop]", f"[{team.name}]"))[
        "spec"
    ]
    for rule in spec["ssh"]:
        rule |= {name: services.make_ssh_rule("")[name] for name in ("hosts", "hostKeys")}
    team.apply_policy(**spec | {"serviceAccounts": ["agent"], "vault": {"role": team.name}})
    account = f"--serviceaccount={team.name}:agent"
    team.kubectl("create", "rolebinding", "operate", "--clusterrole=edit", account)
    team.kubectl("create", "deployment", "web", "--image=web", "--replicas=0")
    team.apply(make_manifest("Secret", "database", stringData={"password": team.secret}))
    [pod] = team.launch_pods(team.make_pod(main={"image": services.image}))
    copy = ["exec", "-i", "-n", team.name, "agent", "--", "install", "/dev/stdin", "/usr/local/bin/kubectl"]
    team.cluster.run("sh", "-c", f'"$0" {shlex.join(copy)} <"$0"', require_program("kubectl"))
    return pod


def run_kubectl(agent, *arguments):
    options = ("--server=https://kubernetes.default.svc", "--token=placeholder", "--namespace", agent.namespace.name)
    return agent.run("kubectl", *options, *arguments, check=False)


def run_ssh(agent, command):
    return agent.run("ssh", "-n", f"deploy@{BASTION}", command, check=False)


def list_approvals(team):
    return team.run_outgate("approvals", "list", "--namespace", team.name, "--all")


def test_diagnosis_needs_no_approval(agent, team):
    for arguments in (("get", "all"), ("describe", "deployment/web"), ("rollout", "history", "deployment/web")):
        result = run_kubectl(agent, *arguments)
        assert (result.returncode, result.stderr) == (0, "") and "web" in result.stdout
    result = run_ssh(agent, "df -h 2>&1 | head -1")
    assert result.stdout.startswith("Filesystem"), result.stderr
    assert list_approvals(team) == []


def test_secrets_and_other_commands_are_refused(agent, team, services):
    mount = '{"spec": {"template": {"spec": {"volumes": [{"name": "s", "secret": {"secretName": "database"}}]}}}}'
    for arguments in (
        ("get", "secret/database"),
        ("patch", "deployment/web", "-p", mount),
        ("exec", "agent", "--", "id"),
    ):
        result = run_kubectl(agent, *arguments)
        assert result.returncode == 1 and "No rule permits" in result.stderr, result.stderr
    for command in ("find /var/log -exec touch /tmp/escaped ';'", "journalctl -u ssh --vacuum-time=1s"):
        assert run_ssh(agent, command).returncode == 126
    assert "escaped" not in services.bastion.run("ls", "/tmp").stdout
    assert agent.run("cat", "/var/run/secrets/kubernetes.io/serviceaccount/token").stdout == "outgate-placeholder"


def test_restart_that_is_approved_after_hold_runs_once_on_one_card(agent, team, external):
    restart = ("rollout", "restart", "deployment/web")
    held = run_kubectl(agent, *restart)
    card = external.wait_for_approval(f"/namespaces/{team.name}/deployments/web")
    assert held.returncode == 1 and card["id"] in held.stderr
    assert team.get("deployment/web")["metadata"]["generation"] == 1

    external.send_decision(card, "approve")
    assert run_kubectl(agent, *restart).stdout == "deployment.apps/web restarted\n"
    assert team.get("deployment/web")["metadata"]["generation"] == 2
    assert [approval["id"] for approval in list_approvals(team)] == [card["id"]]
