"""Several teams under one admin, on a real API server with the chart's roles and admission, and a real Vault."""

import copy
import json
import secrets
import ssl
import subprocess
from base64 import b64decode
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import pytest
import yaml
from click.testing import CliRunner

from outgate.decide import decide
from outgate.loader.compiler import compile_policy
from outgate.model.spec import Spec
from outgate.pod import NOT_RECORDED_ANNOTATION, POLICY_LABEL
from outgate.state import State
from outgate.wire.feed import Envelope
from outgate_cli.main import main
from outgate_operator.pods.pod_spec import get_feed_audience
from tests.support.chart_cluster import ChartCluster, get_resource_path
from tests.support.prerequisites import ROOT, wait_until
from tests.support.session import build_request
from tests.support.vault import vault_fixture  # noqa: F401

pytestmark = pytest.mark.timeout(180)


def load_example(path):
    return list(yaml.safe_load_all((ROOT / "examples" / path).read_text()))


[CEILING], [PRESET] = load_example("teams/platform/ceiling.yaml"), load_example("teams/platform/tickets-preset.yaml")
[TRIAGE], [RESEARCH] = load_example("teams/team-a/triage.yaml"), load_example("teams/team-b/research.yaml")


def edit_spec(resource, **spec):
    return {**resource, "spec": resource["spec"] | spec}


def build_policy(namespace, name, **spec):
    return {**TRIAGE, "metadata": {"namespace": namespace, "name": name}, "spec": spec}


def get_warnings(response):
    assert response.is_success, response.text
    return "\n".join(response.headers.get_list("warning")).replace('\\"', '"')


def get_refusal(response):
    assert response.status_code == 403, response.text
    return response.json()["message"]


@pytest.fixture(scope="module")
def cluster():
    cluster = ChartCluster()
    for namespace, account in (("team-a", "triage"), ("team-b", "research")):
        cluster.create("namespaces", "", namespace, {"labels": {"tenant": namespace}})
        cluster.create("serviceaccounts", namespace, account)
        cluster.bind_role(f"{namespace}-admin", "admin", namespace)
    yield cluster
    cluster.stop()


@pytest.fixture
async def teams(cluster):
    """`cluster` with the example applied, each policy by its namespace's admin."""
    get_warnings(cluster.apply(PRESET))
    get_warnings(cluster.apply(CEILING))
    for policy in (TRIAGE, RESEARCH):
        await wait_until(
            lambda policy=policy: cluster.apply(policy, f"{policy['metadata']['namespace']}-admin").is_success
        )
    await wait_until(lambda: (status := cluster.get_status(CEILING)).get("stopped") == 0 and status["restricted"] >= 2)
    return cluster


@asynccontextmanager
async def connect_feed(cluster, policy):
    """Yield a function that returns the next envelope, for a pod of `policy`, that satisfies a predicate."""
    namespace, name = policy["metadata"]["namespace"], policy["metadata"]["name"]
    spec = {"serviceAccountName": name, "containers": [{"name": "agent", "image": "agent"}]}
    pod = cluster.create("pods", namespace, f"p{secrets.token_hex(4)}", {"labels": {POLICY_LABEL: name}}, spec=spec)
    reference = {"kind": "Pod", "name": pod["metadata"]["name"]}
    token = cluster.create_account_token(namespace, name, audiences=[get_feed_audience(name)], boundObjectRef=reference)
    configuration = cluster.call("GET", "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/outgate")
    ca_pem = b64decode(configuration["webhooks"][0]["clientConfig"]["caBundle"]).decode()
    async with (
        aiohttp.ClientSession() as client,
        client.ws_connect(
            f"https://127.0.0.1:{cluster.ports['feed']}/v1/feed/{name}",
            headers={"Authorization": f"Bearer {token}"},
            ssl=ssl.create_default_context(cadata=ca_pem),
            server_hostname="outgate-operator.outgate-system.svc",
        ) as socket,
    ):

        async def receive_envelope(predicate):
            while not predicate(envelope := msgspec.json.decode(await socket.receive_bytes(timeout=30), type=Envelope)):
                pass
            return envelope

        yield receive_envelope


def get_effect(envelope, method, url):
    policy = compile_policy(msgspec.json.decode(envelope.manifest, type=Spec))
    return decide(policy, State(admitted=True), build_request(method, url), 0).effect


async def test_namespace_admin_authors_its_own_policies_and_nothing_else(teams):
    def get_status_code(method, path):
        return teams.request(method, f"/apis/outgate.dev/v1alpha1/{path}", "team-a-admin").status_code

    assert get_status_code("GET", "namespaces/team-a/agentpolicies") == 200
    assert get_status_code("GET", "namespaces/team-b/agentpolicies") == 403
    assert get_status_code("PUT", "namespaces/team-a/agentpolicies/triage/status") == 403
    teams.bind_role("team-a-admin", "outgate-ceiling-reader")
    await wait_until(lambda: get_status_code("GET", "clusteragentpresets") == 200)
    for resource in (CEILING, PRESET):
        assert "cannot patch" in get_refusal(teams.apply(resource, "team-a-admin"))


async def test_team_cannot_escape_the_ceiling(teams):
    wildcard = {"name": "all", "hosts": ["*"], "methods": ["*"], "class": "read"}
    escape = edit_spec(
        TRIAGE,
        http=[wildcard, {"name": "mine", "hosts": ["team-a.example.com"], "credential": "tickets"}],
        flows=[{"name": name, "effect": "allow"} for name in ("untrusted-then-act", "sensitive-then-sink")],
        signals={"secrets": False},
        vault={"role": "team-b.research"},
    )
    refusal = get_refusal(teams.apply(escape, "team-a-admin"))
    for cause in (
        '"tickets" would go to team-a.example.com',
        'requires the built-in flow "untrusted-then-act"',
        'requires the built-in flow "sensitive-then-sink"',
        "requires the signal secrets",
        'does not permit the role "team-b.research"',
    ):
        assert cause in refusal

    async with connect_feed(teams, TRIAGE) as receive_envelope:
        warnings = get_warnings(teams.apply(edit_spec(TRIAGE, http=[wildcard]), "team-a-admin"))
        assert 'does not accept class read for the writes of the rule "all"' in warnings
        assert 'outside its allowedHosts in the rule "all"' in warnings
        envelope = await receive_envelope(lambda envelope: '"all"' in envelope.manifest)
    assert get_effect(envelope, "GET", "https://wiki.example.com/") == "allow"
    assert get_effect(envelope, "POST", "https://wiki.example.com/") == "approve"
    assert get_effect(envelope, "GET", "https://paste.test/") == "deny"


async def test_dry_run_status_and_feed_name_what_a_narrower_ceiling_stops(teams):
    narrower = edit_spec(CEILING, vaultPaths=CEILING["spec"]["vaultPaths"][:1])
    warnings = get_warnings(teams.apply(narrower, dry_run=True))
    assert "this ceiling stops 2 policies: team-a/triage, team-b/research" in warnings
    assert 'team-b/research: credentials[0]: "tickets" is at kv/data/shared/tickets' in warnings
    assert teams.get_status(CEILING)["stopped"] == 0

    async with connect_feed(teams, TRIAGE) as receive_envelope:
        assert get_warnings(teams.apply(narrower)) == warnings
        assert (await receive_envelope(lambda envelope: envelope.locked)).stopped_by == ("tenants",)
    stopped = await wait_until(lambda: teams.get_status(CEILING).get("stoppedPolicies"))
    assert [item["policy"] for item in stopped] == ["team-a/triage", "team-b/research"]
    assert "kv/data/shared/tickets" in stopped[0]["message"]
    get_warnings(teams.apply(CEILING))
    await wait_until(lambda: "stoppedPolicies" not in teams.get_status(CEILING))


async def test_preset_edit_reaches_pods_under_their_ceiling(teams):
    edited = copy.deepcopy(PRESET)
    edited["spec"]["http"] += [
        {"name": "close", "methods": ["DELETE"], "paths": ["/projects/{with.projects}/tickets/*"], "class": "write"},
        {"name": "files", "hosts": ["files.test"]},
    ]
    project_url = "https://tickets.example.com/projects"
    async with connect_feed(teams, TRIAGE) as receive_envelope:
        envelope = await receive_envelope(lambda envelope: "tickets-search" in envelope.manifest)
        assert get_effect(envelope, "POST", f"{project_url}/APP/search") == "allow"
        assert get_effect(envelope, "GET", f"{project_url}/LAB/tickets/1") == "deny"
        assert get_effect(envelope, "DELETE", f"{project_url}/WEB/tickets/1") == "deny"

        assert "this preset changes 2 policies: team-a/triage, team-b/research" in get_warnings(teams.apply(edited))
        envelope = await receive_envelope(lambda envelope: "tickets-close" in envelope.manifest)
        assert get_effect(envelope, "DELETE", f"{project_url}/WEB/tickets/1") == "approve"
        assert get_effect(envelope, "GET", "https://files.test/") == "deny"

        moved = edit_spec(PRESET, hosts=["other.example.com"])
        assert "this preset stops 2 policies" in get_warnings(teams.apply(moved, dry_run=True))
        teams.call("DELETE", get_resource_path(PRESET))
        await receive_envelope(lambda envelope: envelope.locked)
    assert "is a built-in preset" in get_refusal(teams.apply(PRESET | {"metadata": {"name": "npm"}}))


async def test_vault_policy_leaves_the_role_of_another_namespace_unchanged(cluster, vault):
    mount, role = f"teams-{secrets.token_hex(3)}", f"bot-{secrets.token_hex(3)}"
    cluster.bind_role("system:serviceaccount:default:vault", "system:auth-delegator")
    for name in (mount, f"{mount}-other"):
        cluster.enable_vault_auth(vault, name)

    def build_bot(namespace, auth_mount=mount):
        source = {"mount": "kv", "path": f"{namespace}/key", "key": "token"}
        credentials = [{"name": "key", "vault": source, "inject": {"bearer": {}}}]
        login = {"role": role, "authMount": auth_mount}
        return build_policy(namespace, "bot", serviceAccounts=["default"], vault=login, credentials=credentials)

    def run_vault_policy(policy):
        script = CliRunner().invoke(main, ["vault-policy", "-f", "-"], input=json.dumps(policy)).stdout
        return subprocess.run(["sh"], input=script, env=vault.environment, capture_output=True, text=True, check=False)

    first, second = build_bot(cluster.create_namespace("first")), build_bot(cluster.create_namespace("second"))
    get_warnings(cluster.apply(first))
    await wait_until(lambda: cluster.get_status(first))
    assert f'another namespace names the role "{role}"' in get_warnings(cluster.apply(second))

    assert [run_vault_policy(first).returncode for _ in range(2)] == [0, 0]
    for policy, subject in ((second, "role"), (build_bot("second", f"{mount}-other"), "policy")):
        result = run_vault_policy(policy)
        assert (result.returncode, f"the Vault {subject} " in result.stderr) == (1, True), result.stderr
    jwt = cluster.create_account_token("first", "default", audiences=["outgate-vault"])
    token = vault.write(f"auth/{mount}/login", role=role, jwt=jwt)["auth"]["client_token"]
    expected = {"kv/data/first/key": ["read"], "kv/data/second/key": ["deny"]}
    assert vault.write("sys/capabilities", token=token, paths=list(expected))["data"] == expected


async def test_audit_mode_keeps_the_pods_ports_and_token_of_a_running_deployment(cluster):
    account, deployment, service = load_example("onboarding/workload.yaml")
    [policy] = load_example("onboarding/policy.yaml")
    pod_spec = deployment["spec"]["template"]["spec"]

    def list_pods():
        return cluster.call("GET", "/api/v1/namespaces/reports/pods")["items"]

    def admit_pod(labels=None, **spec):
        pod = {"metadata": {"generateName": "p", "labels": labels}, "spec": pod_spec | spec}
        return cluster.request("POST", "/api/v1/namespaces/reports/pods", json=pod, params={"dryRun": "All"})

    def has_api_token(pod):
        return any(
            mount["name"].startswith("kube-api-access-") for mount in pod["spec"]["containers"][0]["volumeMounts"]
        )

    cluster.create_namespace("reports")
    for resource in (account, deployment, service):
        get_warnings(cluster.apply(resource))
    [old_pod] = await wait_until(list_pods)
    assert "initContainers" not in old_pod["spec"]

    get_warnings(cluster.apply(policy))
    await wait_until(lambda: cluster.get_status(policy))
    cluster.call("DELETE", f"/api/v1/namespaces/reports/pods/{old_pod['metadata']['name']}")
    [pod] = await wait_until(list_pods)
    assert pod["metadata"]["labels"].items() >= {"app": "reporter", POLICY_LABEL: "reporter"}.items()
    assert "--inbound=0" in pod["spec"]["initContainers"][0]["args"]
    assert has_api_token(pod)
    assert has_api_token(admit_pod({POLICY_LABEL: "reporter"}).json())

    unconfined = admit_pod(hostNetwork=True).json()
    assert "hostNetwork" in unconfined["metadata"]["annotations"][NOT_RECORDED_ANNOTATION]
    assert "initContainers" not in unconfined["spec"]

    selector = {"matchLabels": {"kubernetes.io/metadata.name": "reports"}}
    strict = {
        **CEILING,
        "metadata": {"name": "strict"},
        "spec": {"namespaceSelector": selector, "forbidAuditMode": True},
    }
    get_warnings(cluster.apply(strict))
    await wait_until(lambda: admit_pod().status_code == 403)
    assert "cannot run a pod without the sidecar" in get_refusal(admit_pod())
    enforced = admit_pod({POLICY_LABEL: "reporter"}).json()
    assert not has_api_token(enforced)
    assert "--inbound=0" not in enforced["spec"]["initContainers"][0]["args"]
