"""Two replicas on PostgreSQL, with a real API server and the chart's own RBAC."""

import asyncio
import base64
import json
import secrets
import shutil
import signal
import subprocess
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import aiohttp
import pytest
import pytest_asyncio
import yaml

from outgate import events
from outgate.events import ApprovalStatus
from outgate.wire import review as wire
from outgate.wire.shared_state import JobState, StoreSubscription, StoreWrite, StoreWriteList
from outgate_review.auth import LOGIN_SIGNER, get_login_request_name
from outgate_review.keys import RootKey
from tests.support.pki import Pki
from tests.support.prerequisites import ROOT, require_program, wait_until
from tests.support.review import run_outgate
from tests.support.review_kubernetes import SYSTEM_NAMESPACE, ClusterModeReview, RbacApiServer
from tests.support.review_replica import create_database
from tests.support.review_sidecar import TRACE, FakeSidecar, LinkClosedError, make_card

pytestmark = pytest.mark.asyncio(loop_scope="module")
REQUESTS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"


def apply_chart_rbac(cluster):
    templates = [f"--show-only=templates/{name}-rbac.yaml" for name in ("review", "people")]
    users = json.dumps([{"kind": "User", "name": name} for name in ("test", "alice")])
    command = [
        "template",
        "outgate",
        ROOT / "charts/outgate",
        "-n",
        SYSTEM_NAMESPACE,
        f"--set-json=review.users={users}",
    ]
    for resource in yaml.safe_load_all(subprocess.check_output([require_program("helm"), *command, *templates])):
        metadata = resource.pop("metadata")
        cluster.create(resource["kind"].lower() + "s", metadata.get("namespace", ""), metadata["name"], **resource)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(postgres, tmp_path_factory):
    directory, cluster = tmp_path_factory.mktemp("cluster"), RbacApiServer()
    cluster.create_namespace(SYSTEM_NAMESPACE)
    apply_chart_rbac(cluster)
    cluster.bind_role("alice", "outgate-approver")
    cluster.create("secrets", SYSTEM_NAMESPACE, "outgate-review-key")
    (directory / "token").write_text(cluster.create_account_token(SYSTEM_NAMESPACE, "outgate-review"))
    (directory / "database").write_text(await create_database(postgres))
    certificate = str(shutil.copy(cluster.pki.issue_certificate("127.0.0.1"), directory / "tls.pem"))
    config = {
        "tls": {"certFile": certificate, "keyFile": certificate},
        "keySecret": {"namespace": SYSTEM_NAMESPACE, "name": "outgate-review-key"},
        "database": {"urlFile": str(directory / "database")},
        "kubernetes": {"url": cluster.address, "caFile": str(cluster.pki.file), "tokenFile": str(directory / "token")},
    }
    first_replica, second_replica = replicas = [
        ClusterModeReview(directory / f"{n}.yaml", config, cluster.pki.create_client_context()) for n in range(2)
    ]
    async with AsyncExitStack() as stack:
        for replica in replicas:
            stack.push_async_callback(replica.stop)
        await asyncio.gather(first_replica.start(), second_replica.start())
        key = cluster.call("GET", f"/api/v1/namespaces/{SYSTEM_NAMESPACE}/secrets/outgate-review-key")["data"]["key"]
        first_replica.keys = second_replica.keys = RootKey(base64.b64decode(key).decode())
        stack.callback((await cluster.start_tunnel(first_replica.ports["https"])).close)

        async def sidecar(token, replica=second_replica, policy="ci-fixer"):
            connected = await FakeSidecar().connect(replica.tls_url, token, policy, ssl=replica.tls)
            stack.push_async_callback(connected.close)
            return connected

        yield SimpleNamespace(
            cluster=cluster, near=first_replica, far=second_replica, sidecar=sidecar, certificate=certificate
        )


@pytest.fixture
def team(site):
    return site.cluster.create_namespace(f"team-{secrets.token_hex(3)}")


async def test_session_id_is_pod_uid_and_card_has_latest_image_digest(site, team):
    pod, token = site.cluster.create_pod(team, job="fix")
    sidecar, name = await site.sidecar(token), pod["metadata"]["name"]
    assert sidecar.session == pod["metadata"]["uid"]
    running = {"name": "agent", "image": "agent:1", "imageID": "docker.io/library/agent@sha256:abc"}
    site.cluster.call(
        "PATCH", f"/api/v1/namespaces/{team}/pods/{name}/status", {"status": {"containerStatuses": [running]}}
    )
    approval = await site.near.get_card(await sidecar.submit_card(make_card(body=b"one key for both")))
    assert approval["body"]["text"] == "one key for both"
    assert approval["workload"] == {
        "namespace": team,
        "pod": name,
        "serviceAccount": "default",
        "policy": "ci-fixer",
        "owner": "Job/fix",
        "images": ["agent:1@sha256:abc"],
    }
    async with aiohttp.request("GET", site.near.health_url + "/metrics") as response:
        assert f'outgate_review_approvals_pending{{agent_namespace="{team}"}} 1.0' in await response.text()


async def test_only_a_token_for_review_from_a_live_labelled_pod_opens_a_link(site, team):
    cluster = site.cluster
    deleted_pod, stale = cluster.create_pod(team)
    cluster.call("DELETE", f"/api/v1/namespaces/{team}/pods/{deleted_pod['metadata']['name']}")
    for token, status in (
        ("nonsense", 401),
        (cluster.token, 401),
        (cluster.create_pod(team, audience="outgate-vault")[1], 401),
        (cluster.create_account_token(team, "default", audiences=["outgate-review"]), 401),
        (stale, 401),
        (cluster.create_pod(team, policy=None)[1], 403),
    ):
        with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
            await site.sidecar(token)
        assert refused.value.status == status
    token = cluster.create_pod(team)[1]
    with pytest.raises(LinkClosedError, match="bound to the policy"):
        await site.sidecar(token, policy="admin")
    with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
        await FakeSidecar().connect(site.far.url, token)


async def test_a_revocation_covers_the_jobs_next_pod_and_no_job_of_another_namespace(site, team):
    first = await site.sidecar(site.cluster.create_pod(team, job="fix")[1])
    await site.near.revoke_session(first.session)
    await first.receive_message(wire.SessionStatus, revoked=True)
    assert (await site.sidecar(site.cluster.create_pod(team, job="fix")[1])).status.revoked
    assert not (await site.sidecar(site.cluster.create_pod(SYSTEM_NAMESPACE, job="fix")[1])).status.revoked


async def test_failed_or_deleted_pod_is_terminated_and_pod_on_other_replica_is_not(site, team):
    async def is_job_unclosed(job):
        return (
            await (await site.sidecar(site.cluster.create_pod(team, job=job)[1], site.near)).receive_message(JobState)
        ).unclosed

    for job, method, part in (("failed", "PATCH", "/status"), ("deleted", "DELETE", "")):
        pod, token = site.cluster.create_pod(team, job=job)
        await site.sidecar(token)
        assert not await is_job_unclosed(job)
        body = {"status": {"phase": "Failed"}} if part else None
        site.cluster.call(method, f"/api/v1/namespaces/{team}/pods/{pod['metadata']['name']}{part}", body)
        assert await is_job_unclosed(job)


async def test_the_charts_roles_let_a_dispatcher_issue_tasks_and_an_approver_review_stores(site, team):
    dispatcher = f"system:serviceaccount:{team}:dispatcher"
    site.cluster.bind_role(dispatcher, "outgate-dispatcher", team)
    sidecar = await site.sidecar(site.cluster.create_pod(team)[1])
    await sidecar.send(StoreSubscription(ask=1, store="notes", mark=StoreWrite(target="POST /", labels=TRACE.labels)))
    await sidecar.receive_message(StoreWriteList)
    for path, body, statuses in (
        ("tasks", {"workload": f"{team}/default", "task": {}}, [200, 403]),
        ("tasks", {"workload": f"{SYSTEM_NAMESPACE}/default", "task": {}}, [403, 403]),
        (f"stores/{team}/notes/reviews", {"writes": [1]}, [404, 200]),
    ):
        assert [
            (await site.near.call_api("POST", f"/v1/{path}", body, user=u))[0] for u in (dispatcher, "alice")
        ] == statuses


async def test_the_command_acts_as_the_kubeconfigs_user_within_their_rbac(site, team):
    cluster = site.cluster
    own_sidecar, other_sidecar = (
        await site.sidecar(cluster.create_pod(team)[1]),
        await site.sidecar(cluster.create_pod(SYSTEM_NAMESPACE)[1]),
    )
    id, _ = await own_sidecar.submit_card(make_card({"quorum": 2})), await other_sidecar.submit_card(make_card())
    cluster.bind_role("test", "outgate-approver", team)
    pair = str(cluster.pki.issue_certificate("unused.test"))
    by_certificate = ["--kubeconfig", cluster.write_kubeconfig(**{"client-certificate": pair, "client-key": pair})]
    by_token = ["--kubeconfig", cluster.write_kubeconfig(token=cluster.token)]

    listed, approved, locked, wrong_namespace = await asyncio.gather(
        run_outgate("approvals", "list", "--json", *by_certificate),
        run_outgate("approvals", "approve", id, *by_certificate),
        run_outgate("lock", "--all", *by_certificate),
        run_outgate("sessions", "list", "--review-namespace", "default", *by_token),
    )
    assert [approval["id"] for approval in json.loads(listed[1])] == [id]
    assert "1 of 2 approvals (test)" in approved[1]
    assert (locked[0], "test may not lock locks.outgate.dev across the cluster" in locked[2]) == (1, True)
    assert (wrong_namespace[0], "--review-namespace" in wrong_namespace[2]) == (1, True)
    version = {"apiVersion": "client.authentication.k8s.io/v1"}
    credential = json.dumps(version | {"kind": "ExecCredential", "status": {"token": cluster.token}})
    by_plugin = ["--kubeconfig", cluster.write_kubeconfig(exec=version | {"command": "echo", "args": [credential]})]
    status, _, stderr = await run_outgate("approvals", "approve", id, "--as", "alice", *by_plugin)
    assert status == 0, stderr
    assert await own_sidecar.wait_for_answer(id) == wire.ApprovalAnswer(id, ApprovalStatus.APPROVED, ("test", "alice"))
    [unredeemed] = cluster.call("GET", REQUESTS)["items"]

    async def redeem_secret(secret):
        return (await site.near.call_api("POST", "/v1/tickets", {"secret": secret}))[0]

    assert await redeem_secret(unredeemed["metadata"]["name"][-64:]) == 401
    for signer, expected in ((LOGIN_SIGNER, [200, 401]), ("example.test/other", [401, 401])):
        secret, spec = secrets.token_hex(32), unredeemed["spec"] | {"signerName": signer, "username": "alice"}
        created = cluster.call("POST", REQUESTS, {"metadata": {"name": get_login_request_name(secret)}, "spec": spec})
        assert created["spec"]["username"] == "admin"
        assert sorted(await asyncio.gather(redeem_secret(secret), redeem_secret(secret))) == expected


async def test_killing_a_replica_after_each_step_loses_nothing(site, team):
    token, card = site.cluster.create_pod(team)[1], make_card({"quorum": 2})
    sidecar = await site.sidecar(token)
    await sidecar.submit_card(card)
    await sidecar.record_events(events.Held(card.id, card.digest, card.target, card.expires))
    await site.far.submit_vote(card.id)
    await site.far.stop(signal.SIGKILL)
    await site.near.submit_vote(card.id, user="admin", groups=["system:masters"])
    await site.far.start()
    sidecar = await site.sidecar(token)
    assert sidecar.status.stored.seq == 1
    assert (await sidecar.wait_for_answer(await sidecar.submit_card(card))).approvers == ("alice", "admin")


async def test_renewed_certificate_is_served_and_open_links_stay_connected(site, team, tmp_path):
    sidecar, renewed = await site.sidecar(site.cluster.create_pod(team)[1]), Pki(tmp_path)
    shutil.copy(renewed.issue_certificate("127.0.0.1"), site.certificate)
    site.near.tls = site.far.tls = renewed.create_client_context()

    async def is_trusted():
        with suppress(aiohttp.ClientConnectorCertificateError):
            async with aiohttp.ClientSession() as http:
                return [await http.head(replica.tls_url, ssl=replica.tls) for replica in (site.near, site.far)]

    await wait_until(is_trusted)
    await sidecar.record_events(events.Closed())


async def test_lock_is_lifted_only_with_the_rights_that_set_it(site, team):
    site.cluster.bind_role("bob", "outgate-approver", team)
    scope = {"namespace": team}

    async def change_lock(verb, user, **fields):
        return await site.near.call_api("POST", f"/v1/{verb}", scope | fields, user=user)

    assert (await change_lock("lock", "alice"))[0] == 200
    assert (await change_lock("lock", "bob"))[0] == 200
    assert (await change_lock("unlock", "bob", by="alice"))[0] == 403
    assert (await change_lock("unlock", "bob"))[0] == 200
    status, error = await change_lock("unlock", "bob")
    assert (status, "with cluster-wide rights" in str(error)) == (403, True)
    assert (await change_lock("unlock", "alice"))[0] == 200

    assert (await change_lock("lock", "bob"))[0] == 200
    status, locks = await change_lock("unlock", "alice")
    assert (status, team in str(locks)) == (200, False)
