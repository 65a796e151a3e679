"""Stock kubectl and the Python client, through a sidecar, against a real API server with no controllers."""

import asyncio
import json
import re
import secrets
from base64 import b64decode
from contextlib import asynccontextmanager, closing
from copy import deepcopy

import httpx
import pytest
from kubernetes import client as kubernetes_client

from outgate import events
from outgate_sidecar.http import kubernetes_lookups
from tests.support.prerequisites import require_program, wait_until
from tests.support.review_channels import WebhookReceiver, post_to_channel
from tests.support.sidecar import start_sidecar
from tests.support.vault import kubernetes_fixture  # noqa: F401

PASSWORD = "inline-hunter2"
MOUNT_SECRET = {
    "volumes": [{"name": "db", "secret": {"secretName": "db"}}],
    "containers": [
        {"name": "app", "command": ["cat", "/db/key"], "volumeMounts": [{"name": "db", "mountPath": "/db"}]}
    ],
}


class KubernetesFixture:
    """A namespace with the Deployment `web`, which has an inline password. `admin` bypasses the sidecar."""

    def __init__(self, proxy, server):
        self.proxy, self._server = proxy, server
        self.approvals = {"hold": "1ms"}
        self.namespace = f"shop-{secrets.token_hex(4)}"
        self.apps = f"/apis/apps/v1/namespaces/{self.namespace}"
        self.admin = httpx.Client(
            base_url=server.address,
            headers={"Authorization": f"Bearer {server.token}"},
            verify=server.pki.create_client_context(),
            trust_env=False,
            timeout=60,
        )
        self.create("/api/v1/namespaces", self.namespace)
        self.create_workload("deployments", "web", env=[{"name": "DB_PASSWORD", "value": PASSWORD}])

    def create(self, path, name, metadata=(), **fields):
        body = {"metadata": {"name": name, **dict(metadata)}, **fields}
        return self.admin.post(path, json=body).raise_for_status().json()

    def create_workload(self, resource, name, metadata=(), app=None, **container):
        labels = {"app": app or name}
        pod = {"containers": [{"name": "app", "image": "app:2", **container}]}
        spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
        return self.create(f"{self.apps}/{resource}", name, {"labels": labels, **dict(metadata)}, spec=spec)

    def get_deployment(self, name="web"):
        return self.admin.get(f"{self.apps}/deployments/{name}").json()

    def apply_rules(self, *rules, preset="kubernetes-read/v2", **parameters):
        target = {
            "hosts": [self._server.address.removeprefix("https://")],
            "credential": "cluster",
            "upstreamCA": {"pem": self._server.pki.pem},
        }
        read = {"preset": preset, "with": {"namespaces": [self.namespace], **parameters}}
        http = [
            {"name": f"r{index}", "hosts": target["hosts"]} | ({} if rule.get("effect") == "deny" else target) | rule
            for index, rule in enumerate((read, *rules))
        ]
        credential = {"name": "cluster", "vault": {"mount": "kv", "path": "a", "key": "b"}, "inject": {"bearer": {}}}
        self.proxy.apply_policy({"credentials": [credential], "http": http, "approvals": self.approvals})

    def create_pod(self, name):
        root = f"/api/v1/namespaces/{self.namespace}"
        self.admin.post(f"{root}/serviceaccounts", json={"metadata": {"name": "default"}})
        self.create(f"{root}/pods", name, spec={"containers": [{"name": "app", "image": "app:2"}]})

    def create_revision(self, workload, number, **container):
        """Store an earlier revision of `workload`, as its controller would, and return the template."""
        kind, name = workload["kind"], workload["metadata"]["name"]
        owner = {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": workload["metadata"]["uid"]}
        metadata = {"ownerReferences": [owner | {"controller": True}], "labels": {"app": name}}
        template = deepcopy(workload["spec"]["template"])
        template["spec"]["containers"][0] |= container
        if kind == "Deployment":
            metadata["annotations"] = {"deployment.kubernetes.io/revision": str(number)}
            self.create_workload("replicasets", f"{name}-{number}", metadata, name, **container)
        else:
            data = {"spec": {"template": template | {"$patch": "replace"}}}
            self.create(f"{self.apps}/controllerrevisions", f"{name}-{number}", metadata, revision=number, data=data)
        return template

    def create_python_client(self):
        configuration = kubernetes_client.Configuration(host=self._server.address)
        configuration.proxy, configuration.no_proxy = self.proxy.url, None
        configuration.ssl_ca_cert = str(self.proxy.ca_file)
        return kubernetes_client.ApiClient(configuration)

    async def run_kubectl(self, line, *arguments):
        """Return the exit status, and stdout followed by stderr."""
        cluster = {"server": self._server.address, "proxy-url": self.proxy.url}
        cluster["certificate-authority"] = str(self.proxy.ca_file)
        config = {
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": {"token": "placeholder"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a", "namespace": self.namespace}}],
            "current-context": "a",
        }
        (file := self.proxy.directory / "kubeconfig").write_text(json.dumps(config))
        options = f"--kubeconfig={file}", f"--cache-dir={self._server.directory}/cache"
        status, stdout, stderr = await self.proxy.run_command(
            require_program("kubectl"), *options, *line.split(), *arguments
        )
        return status, (stdout + stderr).decode()

    async def check_kubectl(self, line, *arguments):
        status, output = await self.run_kubectl(line, *arguments)
        assert status == 0, output
        return output

    async def hold_kubectl(self, line, *arguments):
        """Run a command that is held, and return its card."""
        status, output = await self.run_kubectl(line, *arguments)
        match = re.search("approvals/([0-9a-f]{20})", output)
        assert status == 1 and match, output
        return json.loads((self.proxy.directory / "sidecar/cards" / match[1]).read_text())

    async def approve(self, card):
        await self.proxy.review.submit_vote(card["id"])
        await self.proxy.client.get(f"http://outgate.internal/approvals/{card['id']}?wait")


@asynccontextmanager
async def start_cluster_fixture(directory, server, **options):
    async with start_sidecar(directory, {}, secrets={"cluster": server.token}, **options) as proxy:
        fixture = KubernetesFixture(proxy, server)
        with closing(fixture.admin):
            yield fixture


@pytest.fixture
async def cluster(tmp_path, kubernetes):
    async with start_cluster_fixture(tmp_path, kubernetes) as fixture:
        yield fixture


def build_rule(matcher, **fields):
    return {"kubernetes": matcher, "class": "write", **fields}


async def test_read_preset_permits_diagnosis_and_redacts_inline_secrets(cluster):
    cluster.apply_rules()
    for line in ("get all", "auth can-i get pods", "rollout history deploy/web", "get deploy web --subresource=status"):
        await cluster.check_kubectl(line)
    for line in ("get deploy -oyaml", "describe deploy web", "get deploy -w -ojson --request-timeout=2s"):
        output = (await cluster.run_kubectl(line))[1]
        assert "DB_PASSWORD" in output and PASSWORD not in output
    assert "No rule permits" in (await cluster.run_kubectl("get secrets"))[1]


async def test_repeat_of_restart_or_scale_uses_its_approval(cluster):
    cluster.apply_rules(build_rule({"operations": ["restart", "scale"], "replicas": {"max": 5}}, effect="approve"))
    assert PASSWORD not in await cluster.check_kubectl("scale deploy/web --replicas=2 --dry-run=server -oyaml")
    restart = await cluster.hold_kubectl("rollout restart deploy/web")
    scale = await cluster.hold_kubectl("scale deploy/web --current-replicas=1 --replicas=3")
    assert restart["headline"].startswith(f"restart deployment {cluster.namespace}/web")
    assert scale["evidence"][0]["text"] == "- spec.replicas: 1\n+ spec.replicas: 3"
    assert cluster.get_deployment()["metadata"]["generation"] == 1
    await cluster.approve(restart)
    await cluster.approve(scale)
    # kubectl's timestamp has a resolution of one second.
    await asyncio.sleep(1)
    await cluster.check_kubectl("rollout restart deploy/web")
    await cluster.check_kubectl("scale deploy/web --current-replicas=1 --replicas=3")
    spec = cluster.get_deployment()["spec"]
    assert spec["replicas"] == 3 and spec["template"]["metadata"]["annotations"]
    for line in ("scale deploy/web --replicas=6", "set image deploy/web app=other"):
        assert "No rule permits" in (await cluster.run_kubectl(line))[1]


async def test_whole_object_is_an_operation_only_if_nothing_else_changes(cluster, kubernetes):
    cluster.apply_rules(build_rule({"operations": ["scale"]}))
    url = f"{kubernetes.address}{cluster.apps}/deployments/web"
    for method, content_type in (("PUT", "json"), ("PATCH", "strategic-merge-patch+json")):
        scaled = cluster.get_deployment()
        scaled["spec"]["replicas"] += 1
        edited = deepcopy(scaled)
        edited["spec"]["template"]["spec"]["containers"][0]["image"] = "other"
        for body, expected_status in ((edited, 403), (scaled, 200)):
            headers = {"content-type": f"application/{content_type}"}
            response = await cluster.proxy.client.request(method, url, json=body, headers=headers)
            assert response.status_code == expected_status, response.text
    assert cluster.get_deployment()["spec"]["replicas"] == 3


async def test_rollback_must_restore_a_revision_of_the_same_object(cluster):
    cluster.apply_rules(build_rule({"operations": ["rollback"]}))
    cluster.create_workload("replicasets", "unowned", (), "api", image="other")
    for resource in ("deployments", "statefulsets"):
        template = cluster.create_revision(cluster.create_workload(resource, "api"), 1, image="app:1")
        await cluster.check_kubectl(f"rollout undo {resource}/api --to-revision=1")
        assert cluster.admin.get(f"{cluster.apps}/{resource}/api").json()["spec"]["template"] == template
        template["spec"]["containers"][0]["image"] = "other"
        patch = json.dumps([{"op": "replace", "path": "/spec/template", "value": template}])
        assert "No rule permits" in (await cluster.run_kubectl(f"patch {resource}/api --type=json -p", patch))[1]


async def test_cordon_permits_no_other_change_to_a_node(cluster):
    cluster.apply_rules(build_rule({"operations": ["cordon"], "namespaces": [cluster.namespace]}))
    cluster.create("/api/v1/nodes", node := cluster.namespace)
    await cluster.check_kubectl(f"cordon {node}")
    assert cluster.admin.get(f"/api/v1/nodes/{node}").json()["spec"]["unschedulable"]
    await cluster.check_kubectl(f"uncordon {node}")
    assert "No rule permits" in (await cluster.run_kubectl(f"taint node {node} a=b:NoExecute"))[1]
    cluster.admin.delete(f"/api/v1/nodes/{node}")


async def test_card_of_a_patch_shows_its_diff_and_flags_sensitive_changes(cluster):
    cluster.apply_rules(build_rule({"verbs": ["patch", "delete"], "resources": ["deployments"]}, effect="approve"))
    await cluster.check_kubectl("delete deploy/web --dry-run=server")
    card = await cluster.hold_kubectl("patch deploy/web -p", json.dumps({"spec": {"template": {"spec": MOUNT_SECRET}}}))
    flags, diff = card["evidence"]
    assert flags["title"] == "Sensitive change: command, mount, secret"
    assert '+ spec.template.spec.volumes[db].secret.secretName: "db"' in diff["text"]
    assert cluster.get_deployment()["metadata"]["generation"] == 1


async def test_when_reads_protobuf_and_a_body_with_no_content_type(cluster):
    services = {"verbs": ["create"], "resources": ["services"]}
    cluster.apply_rules(
        build_rule(services, when="body.spec.type == 'ClusterIP' && body.spec.ports[0].targetPort == 8080"),
        build_rule({"verbs": ["update"], "resources": ["deployments/scale"]}, when="body.spec.replicas < 3"),
        build_rule(services, effect="approve"),
    )
    await cluster.check_kubectl("create service clusterip a --tcp=80:8080")
    await cluster.check_kubectl("scale deploy/web --current-replicas=1 --replicas=2")
    assert (await cluster.run_kubectl("scale deploy/web --current-replicas=2 --replicas=3"))[0] == 1
    card = await cluster.hold_kubectl("create service nodeport b --tcp=80:8080")
    assert '+ spec.type: "NodePort"' in card["evidence"][-1]["text"]
    assert json.loads(b64decode(card["body"]))["spec"]["type"] == "NodePort"


async def test_kubectl_shows_deferred_approval_and_rule_that_denies_exec(cluster):
    cluster.apply_rules(
        build_rule({"operations": ["scale"]}, effect="approve", deferred=True),
        {"name": "no-exec", "effect": "deny", "kubernetes": {"resources": ["pods/exec"]}},
    )
    await cluster.approve(await cluster.hold_kubectl("scale deploy/web --replicas=4"))
    await wait_until(lambda: cluster.get_deployment()["spec"]["replicas"] == 4)
    cluster.create_pod("web")
    assert 'Rule "no-exec" denies' in (await cluster.run_kubectl("exec web -- id"))[1]


@pytest.mark.parametrize("parameters", [{}, {"resources": ["deployments", "pods/*"]}], ids=["default", "wildcard"])
async def test_first_version_of_read_preset_redacts_inline_secrets_and_delivers_logs(cluster, parameters):
    cluster.apply_rules(preset="kubernetes-read", **parameters)
    cluster.create_pod("web")
    output = await cluster.check_kubectl("get deploy -oyaml")
    assert "DB_PASSWORD" in output and PASSWORD not in output
    await cluster.check_kubectl("logs web")
    assert (await cluster.proxy.get_events(events.Intent))[-1].rule == "r0-logs"


@pytest.mark.parametrize("resource", ["deployments", "statefulsets"])
async def test_rollback_restores_redacted_values_and_shows_them_to_nobody(cluster, resource):
    def build_variables(password):
        return [{"name": "DB_PASSWORD", "value": password}]

    cluster.apply_rules(build_rule({"operations": ["rollback"]}, effect="approve"))
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps({"env": build_variables(PASSWORD)})}
    workload = cluster.create_workload(resource, "api", {"annotations": annotations}, env=build_variables(PASSWORD))
    template = cluster.create_revision(workload, 1, image="app:1", env=build_variables(f"{PASSWORD}-old"))
    for number in (2, 3):
        cluster.create_revision(workload, number, image="app:0", env=build_variables(f"{PASSWORD}-{number}"))
    assert "differ only in redacted" in (await cluster.run_kubectl(f"rollout undo {resource}/api --to-revision=2"))[1]
    card = await cluster.hold_kubectl(line := f"rollout undo {resource}/api --to-revision=1")
    assert "+ spec.template.spec.containers[app].env[DB_PASSWORD].value: (not shown)" in card["evidence"][-1]["text"]
    await cluster.approve(card)
    output = await cluster.check_kubectl(line, "-oyaml")
    result = cluster.admin.get(f"{cluster.apps}/{resource}/api").json()
    assert result["spec"]["template"] == template and result["metadata"]["annotations"] == annotations
    assert PASSWORD not in f"{output} {card} {b64decode(card['body'])} {await cluster.proxy.get_events()}"


async def test_lookups_are_recorded_before_they_are_sent_and_end_on_a_lock(cluster, monkeypatch):
    cluster.apply_rules(build_rule({"operations": ["scale"]}, effect="approve"))
    fetch_response, dry_run_started = kubernetes_lookups.fetch_response, asyncio.Event()

    async def delay_dry_run(stream, request, *arguments):
        intent = (await cluster.proxy.get_events(events.Intent))[-1]
        assert intent.target == request.format_summary() and (intent.rule, intent.class_) == ("r1", "read")
        if request.method == "PATCH":
            dry_run_started.set()
            stream.abort()
            await asyncio.Event().wait()
        return await fetch_response(stream, request, *arguments)

    monkeypatch.setattr(kubernetes_lookups, "fetch_response", delay_dry_run)
    monkeypatch.setattr(kubernetes_lookups, "LOOKUP_TIMEOUT_SECONDS", 600)
    scaling = asyncio.create_task(cluster.run_kubectl("scale deploy/web --replicas=2"))
    await dry_run_started.wait()
    await cluster.proxy.review.lock()
    assert "locked" in (await scaling)[1]
    outcomes = await cluster.proxy.get_events(events.Outcome)
    assert [(outcome.status, outcome.fault) for outcome in outcomes[-2:]] == [(200, None), (None, "locked")]


async def test_python_client_forms_of_each_operation(cluster):
    cluster.apply_rules(build_rule({"operations": ["restart", "scale", "rollback", "evict", "cordon"]}))
    workload = cluster.create_workload("deployments", "api")
    old_template = cluster.create_revision(workload, 1, image="app:1")
    cluster.create("/api/v1/nodes", node := cluster.namespace)
    cluster.create_pod("web")
    name = "api", cluster.namespace
    restart = {"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": "2027-01-01T00:00:00.123456+00:00"}}}

    def run_operations(apps, core):
        apps.patch_namespaced_deployment_scale(*name, {"spec": {"replicas": 2}})
        apps.patch_namespaced_deployment(*name, [{"op": "replace", "path": "/spec/replicas", "value": 3}])
        for read, write in (
            (apps.read_namespaced_deployment_scale, apps.replace_namespaced_deployment_scale),
            (apps.read_namespaced_deployment_scale, apps.patch_namespaced_deployment_scale),
            (apps.read_namespaced_deployment, apps.replace_namespaced_deployment),
            (apps.read_namespaced_deployment, apps.patch_namespaced_deployment),
        ):
            document = read(*name)
            document.spec.replicas += 1
            write(*name, document)
        apps.patch_namespaced_deployment(*name, {"spec": {"template": restart}})
        template = apps.read_namespaced_replica_set("api-1", cluster.namespace).spec.template
        apps.patch_namespaced_deployment(*name, [{"op": "replace", "path": "/spec/template", "value": template}])
        assert core.patch_node(node, {"spec": {"unschedulable": True}}).spec.unschedulable
        document = core.read_node(node)
        document.spec.unschedulable = False
        assert not core.replace_node(node, document).spec.unschedulable
        with pytest.raises(kubernetes_client.ApiException, match="No rule permits"):
            core.delete_namespaced_pod("web", cluster.namespace)
        eviction = kubernetes_client.V1Eviction(metadata=kubernetes_client.V1ObjectMeta(name="web"))
        core.create_namespaced_pod_eviction("web", cluster.namespace, eviction)

    with cluster.create_python_client() as api:
        await asyncio.to_thread(run_operations, kubernetes_client.AppsV1Api(api), kubernetes_client.CoreV1Api(api))
    spec = cluster.get_deployment("api")["spec"]
    assert (spec["replicas"], spec["template"]) == (7, old_template)
    assert cluster.admin.get(f"/api/v1/namespaces/{cluster.namespace}/pods/web").status_code == 404
    cluster.admin.delete(f"/api/v1/nodes/{node}")


async def test_restart_takes_one_card_that_a_webhook_approves_after_hold(tmp_path, kubernetes):
    async with WebhookReceiver(tmp_path) as receiver:
        config = {"url": "https://review.example.test", "channels": [{"name": "on-call", **receiver.settings}]}
        async with start_cluster_fixture(tmp_path, kubernetes, review_config=config) as cluster:
            cluster.approvals["channel"] = "on-call"
            cluster.apply_rules(build_rule({"operations": ["restart"]}, effect="approve"))
            approval_id = (await cluster.hold_kubectl("rollout restart deploy/web"))["id"]
            await wait_until(lambda: receiver.events)
            vote = receiver.sign_vote(receiver.events[0]["data"]["approval"]["id"])
            assert (await post_to_channel(cluster.proxy.review.url, "on-call", vote))[0] == 200
            await cluster.proxy.client.get(f"http://outgate.internal/approvals/{approval_id}?wait")
            await cluster.check_kubectl("rollout restart deploy/web")
            assert cluster.get_deployment()["metadata"]["generation"] == 2
            assert len(await cluster.proxy.get_events(events.Held)) == 1
