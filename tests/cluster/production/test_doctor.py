"""`outgate doctor` against real failures."""

import json
from base64 import b64encode
from contextlib import ExitStack

import pytest

from tests.cluster.cluster import Namespace, poll_until
from tests.cluster.deployment import POLICY
from tests.cluster.production.services import seal_vault
from tests.support.prerequisites import OUTGATE


@pytest.fixture(scope="module")
def agent(team, services):
    spec = team.make_credential_spec()
    spec["credentials"].append({"name": "deploy", "vault": {"mount": "ssh-client", "signRole": "deploy"}})
    rules = {"http": [team.make_rule("read", credential="api")], "ssh": [services.make_ssh_rule("look", "whoami")]}
    team.apply_policy(**rules, approvals={"channel": "on-call"}, **spec)
    return team.launch_pods(team.make_pod(), team.make_pod("bare", bound=False))[0]


@pytest.fixture
def doctor(team, external, services):
    """A function that runs doctor and returns its checks by name, without those of other namespaces' policies."""
    secrets = (
        team.secret,
        external.webhook_secret[6:],
        services.slack.token,
        services.slack.signing_secret,
        "eyJ",
        "hvs.",
    )

    def run(pod=None):
        result = team.cluster.run(OUTGATE, "doctor", "--json", *([f"{team.name}/{pod}"] if pod else []), check=False)
        assert [secret for secret in secrets if secret in result.stdout + result.stderr] == []
        assert result.stderr == ""
        checks = json.loads(result.stdout)
        assert result.returncode == any(check["result"] == "failed" for check in checks)
        assert all(check["fix"] for check in checks if check["result"] != "ok")
        return {check["name"]: check for check in checks if "/" not in check["name"] or team.name in check["name"]}

    return run


def get_failures(checks):
    return {name: check["detail"] for name, check in checks.items() if check["result"] != "ok"}


def test_healthy_installation_and_pod_pass_every_check(doctor, agent):
    checks = doctor() | doctor("agent")
    assert get_failures(checks) == {}
    assert checks.keys() >= {
        *("outgate-operator", "outgate-review", "admission", "CA", "review's certificate", "database", "page login"),
        *("channel on-call", "channel chat", "capture", "link to the operator", "link to review", "Vault login"),
        *("credential api", "credential deploy"),
    }


def test_each_installation_failure_is_reported(doctor, agent, team, release, services):
    def patch_field(namespace, resource, path, value):
        before = namespace.get(resource)
        for key in path:
            before = before[key]
        patches = [[{"op": "replace", "path": "/" + "/".join(map(str, path)), "value": to}] for to in (value, before)]
        apply, revert = (("patch", resource, "--type=json", f"--patch={json.dumps(patch)}") for patch in patches)
        namespace.kubectl(*apply)
        stack.callback(namespace.kubectl, *revert)

    default_namespace = Namespace(release.cluster, "default")
    with ExitStack() as stack:
        stack.callback(release.wait_for_rollout)
        team.patch(POLICY, {"spec": {"approvals": {"channel": "nobody"}}})
        team.wait(POLICY)
        patch_field(
            default_namespace, "validatingwebhookconfiguration/outgate", ("webhooks", 0, "failurePolicy"), "Ignore"
        )
        patch_field(
            default_namespace, "validatingadmissionpolicybinding/outgate-exec", ("spec", "validationActions"), ["Audit"]
        )
        hooks = "mutatingwebhookconfiguration/outgate"
        index = [hook["name"] for hook in default_namespace.get(hooks)["webhooks"]].index("pods.outgate.dev")
        patch_field(default_namespace, hooks, ("webhooks", index, "clientConfig", "service", "name"), "absent")
        patch_field(release, "secret/outgate-review-tls", ("data", "tls.crt"), b64encode(b"damaged").decode())
        patch_field(services, "service/robot", ("spec", "selector"), {"app": "none"})
        stack.callback(setattr, services.slack, "token", services.slack.token)
        services.slack.token = "xoxb-replaced"
        failures = poll_until(lambda: "channel robot" in (failures := get_failures(doctor())) and failures)
    team.patch(POLICY, {"spec": {"approvals": None}})
    expected = {
        "validating webhook": "would admit anything",
        "admission rules": "outgate-exec",
        "admission": "New agent pods are refused",
        "review's certificate": "damaged",
        "channel robot": "cannot be reached",
        "channel chat": "invalid_auth",
        f"policy {team.name}/agent": 'no channel "nobody"',
    }
    assert {name: text for name, text in expected.items() if text in failures.get(name, "")} == expected, failures
    assert failures.keys() == expected.keys()


def test_each_credential_failure_is_reported(doctor, agent, team):
    spec = team.get(POLICY)["spec"]
    api = spec["credentials"][0]
    changes = {"api": {}, "wrong-key": {"key": "tokn"}, "not-permitted": {"path": "other"}}
    credentials = [
        {"name": name, "vault": api["vault"] | patch_field, "inject": api["inject"]}
        for name, patch_field in changes.items()
    ]
    rules = [team.make_rule(name, credential=name) for name in changes]
    team.patch(POLICY, {"spec": {"credentials": credentials, "http": rules, "ssh": []}})
    failures = get_failures(poll_until(lambda: "credential wrong-key" in (checks := doctor("agent")) and checks))
    assert 'no text field "tokn"' in failures["credential wrong-key"]
    assert "403 for secret/data/other" in failures["credential not-permitted"]
    assert "credential api" not in failures


def test_rejected_vault_login_is_reported(doctor, agent, team, external):
    external.run_vault_script(f"vault write auth/kubernetes/role/{team.name} audience=another")
    assert f'refused the login as role "{team.name}"' in get_failures(doctor("agent"))["Vault login"]


def test_sealed_vault_and_missing_capture_rules_are_reported_with_fixes(agent, team, external, node):
    node.flush_rules(agent.sidecar_status)
    with seal_vault(external):
        result = team.cluster.run(OUTGATE, "doctor", "-n", team.name, "agent", check=False)
    assert result.returncode == 1
    assert "failed   Vault: Vault is sealed.\n         Fix: Unseal it." in result.stdout
    assert "failed   capture: The pod's traffic does not reach the sidecar" in result.stdout


@pytest.mark.parametrize(("pod", "detail"), [("bare", "nothing confines it"), ("absent", "not found")])
def test_pod_without_a_sidecar_fails_the_check(doctor, agent, pod, detail):
    assert detail in get_failures(doctor(pod))["pod"]
