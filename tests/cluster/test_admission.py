import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from outgate.pod import POLICY_LABEL
from tests.cluster.cluster import make_manifest, poll_until
from tests.cluster.deployment import POLICY, THOROUGH, make_policy
from tests.support.prerequisites import OUTGATE

CAPTURES = ("init", "node") if THOROUGH else ("init",)


@pytest.fixture(scope="module", autouse=True)
def applied_policy(team):
    team.apply_policy()


def admit_manifest(team, manifest):
    result = team.dry_run(manifest)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def get_refusal(team, manifest):
    result = team.dry_run(manifest)
    return result.stderr if result.returncode else ""


def is_injected(pod):
    return [container["name"] for container in pod["spec"].get("initContainers", [])][:2] == [
        "outgate-capture",
        "outgate-sidecar",
    ]


@pytest.mark.parametrize(
    "spec",
    [
        {"http": [{"name": "comment", "hosts": ["api.test"], "methods": ["POST"]}]},
        {"http": [{"name": "read", "host": "api.test"}]},
        {"mode": "strict"},
        {"locked": "yes"},
    ],
    ids=["no class", "an unknown field", "a wrong choice", "a wrong type"],
)
def test_kubectl_and_check_report_the_same_errors_for_an_invalid_policy(cluster, team, spec):
    bad = make_policy("bad", **spec)
    checked = cluster.run(OUTGATE, "check", "-", input=yaml.safe_dump(bad), check=False)
    messages = [
        line.partition(": error: ")[2] for line in (checked.stdout + checked.stderr).splitlines() if ": error: " in line
    ]
    applied = team.apply(bad, check=False)
    assert (checked.returncode, applied.returncode) == (1, 1)
    assert messages
    assert all(message in applied.stderr for message in messages), applied.stderr


def test_kubectl_get_shows_a_policys_status(team):
    header, row = team.kubectl("get", POLICY).stdout.splitlines()
    assert dict(zip(header.split(), row.split(), strict=True))["READY"] == "True"


def test_policy_with_missing_config_map_gets_a_warning_and_can_be_locked(team):
    rule = team.make_rule("read", upstreamCA={"configMap": "absent"})
    assert '"absent", which is missing' in team.apply(make_policy("lacking", http=[rule])).stderr
    team.wait("agentpolicy/lacking", condition="Ready=False")
    team.apply(make_policy("lacking", http=[rule], locked=True))


def test_a_copy_of_an_injected_pod_is_admitted_unchanged(team):
    probe = {"readinessProbe": {"httpGet": {"port": 8080}}}
    once = admit_manifest(team, team.make_pod(main=probe, initContainers=[team.make_container("first")]))
    assert is_injected(once)
    assert admit_manifest(team, team.make_pod() | {"spec": once["spec"]})["spec"] == once["spec"]


def test_output_of_inject_command_is_admitted(cluster, team, tmp_path):
    (tmp_path / "policy.json").write_text(json.dumps(make_policy()))
    printed = cluster.run(
        OUTGATE, "inject", "-f", tmp_path / "policy.json", "-", input=json.dumps(team.make_pod())
    ).stdout
    assert (
        admit_manifest(team, yaml.safe_load(printed))["spec"]["initContainers"][1]["image"] == cluster.images["sidecar"]
    )


def test_a_pod_is_refused_with_the_reason(team):
    assert "hostNetwork: the node's network cannot be captured" in get_refusal(team, team.make_pod(hostNetwork=True))
    assert '"default" may not use the policy' in get_refusal(team, team.make_pod(serviceAccountName="default"))
    unknown_policy_pod = team.make_pod() | make_manifest("Pod", "stray", labels={POLICY_LABEL: "Absent"})
    assert 'there is no AgentPolicy "Absent"' in get_refusal(team, unknown_policy_pod)


def test_secret_exposed_to_the_agent_produces_a_warning(team):
    result = team.dry_run(team.make_pod(main={"envFrom": [{"secretRef": {"name": "keys"}}]}))
    assert 'Warning: the agent can read the Secret "keys"' in result.stderr


def test_a_policys_account_cannot_run_without_the_sidecar(team):
    bare = team.make_pod(bound=False, serviceAccountName="agent")
    assert "cannot run a pod without the sidecar" in poll_until(lambda: get_refusal(team, bare))
    assert not is_injected(admit_manifest(team, team.make_pod(bound=False)))


@pytest.mark.parametrize("bound", [False, True])
def test_pod_that_projects_a_sidecar_audience_is_refused(team, bound):
    sources = [{"serviceAccountToken": {"audience": "outgate-vault", "path": "token"}}]
    manifest = team.make_pod(bound=bound, volumes=[{"name": "token", "projected": {"sources": sources}}])
    assert "is for the sidecar alone" in get_refusal(team, manifest)


def test_a_namespaces_label_binds_every_pod_and_none_can_opt_out(create_team):
    team = create_team({POLICY_LABEL: "agent"})
    team.apply_policy()
    pod = admit_manifest(team, team.make_pod(bound=False, serviceAccountName="agent"))
    assert is_injected(pod)
    assert pod["metadata"]["labels"][POLICY_LABEL] == "agent"
    assert "may not use the policy" in get_refusal(team, team.make_pod(bound=False))
    assert "is empty" in get_refusal(
        team, team.make_pod(bound=False) | make_manifest("Pod", "out", labels={POLICY_LABEL: ""})
    )


def test_policy_label_and_sidecar_image_are_immutable(team):
    gated = {"schedulingGates": [{"name": "outgate.dev/test"}]}
    team.apply(team.make_pod("bound", **gated), team.make_pod("free", bound=False, **gated))
    for pod, value, options in [
        ("bound", None, ()),
        ("bound", "other", ["--subresource=status"]),
        ("free", "agent", ()),
    ]:
        result = team.patch(f"pod/{pod}", {"metadata": {"labels": {POLICY_LABEL: value}}}, *options, check=False)
        assert "is fixed when a pod is admitted" in result.stderr
    swapped = team.kubectl("set", "image", "pod/bound", "outgate-sidecar=mine:1", check=False)
    assert "is fixed when a pod is admitted" in swapped.stderr
    team.kubectl("label", "pod/bound", "team=blue")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"op": "remove", "path": "/spec/initContainers/1/restartPolicy"}, "restartPolicy"),
        (
            {
                "op": "add",
                "path": "/spec/containers/-",
                "value": {"name": "x", "image": "x", "securityContext": {"privileged": True}},
            },
            "a privileged container can remove the capture rules",
        ),
    ],
    ids=["strips restartPolicy", "adds a privileged container"],
)
def test_a_later_webhook_cannot_undo_the_injection(team, external, change, reason):
    with external.install_mutating_webhook(team.name, [change]):
        assert reason in poll_until(lambda: get_refusal(team, team.make_pod()))
    poll_until(lambda: not get_refusal(team, team.make_pod()))


def test_identity_webhook_gives_a_token_to_the_running_agent_and_not_to_its_sidecar(team, external):
    team.apply_policy(http=[team.make_rule("read")])
    with external.install_identity_webhook(team.name):
        poll_until(lambda: "the agent can read the service account token" in team.dry_run(team.make_pod()).stderr)
        [agent] = team.launch_pods(team.make_pod("with-identity"))
    command = ("sh", "-c", "printenv AWS_ROLE_ARN; ls /token")
    assert agent.run(*command).stdout.split() == ["arn:aws:iam::1:role/agent", "token"]
    assert agent.sidecar.run(*command, check=False).stdout == ""
    assert agent.curl("GET", "https://api.test/read")[0] == 200


def test_pods_created_throughout_a_rotation_on_two_replicas_are_all_injected(team, release):
    def count_certificates():
        pods = release.get("pods", "--selector=app.kubernetes.io/name=outgate-operator")["items"]
        return [release.kubectl("logs", pod["metadata"]["name"]).stdout.count("Serving a certificate") for pod in pods]

    def has_rotated():
        assert all(map(is_injected, pool.map(lambda _: admit_manifest(team, team.make_pod()), range(4))))
        return all(now > then for now, then in zip(count_certificates(), before, strict=True))

    before = count_certificates()
    assert len(before) == 2
    with ThreadPoolExecutor(2) as pool:
        poll_until(has_rotated)
