"""An installation of release 0.1.0, with a running agent and a pending card, upgrades to this checkout."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from tests.cluster.cluster import make_manifest, poll_until
from tests.cluster.deployment import POLICY, HelmRelease, TeamNamespace, make_policy, remove_installation
from tests.cluster.external_services import SYSTEM_NAMESPACE
from tests.support.pki import Pki
from tests.support.prerequisites import OUTGATE, ROOT

pytestmark = pytest.mark.lengthy

RELEASED_COMMIT = "94f134e"
_SERVER = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    do_POST = do_GET
HTTPServer(("", 8080), Handler).serve_forever()
"""


@pytest.fixture
def release(cluster, tmp_path):
    """Return the released chart, installed with default values."""
    subprocess.run(f"git archive {RELEASED_COMMIT} | tar -x -C {tmp_path}", shell=True, cwd=ROOT, check=True)
    repository, _, tag = cluster.build_image("released", tmp_path).rpartition(":")
    release = HelmRelease(cluster, SimpleNamespace(webhook_url="", vault_address="", pki=Pki(tmp_path / "pki")))
    release.values = {name: release.values[name] for name in ("image", "sidecar")}
    try:
        release.apply(make_manifest("Namespace", SYSTEM_NAMESPACE, labels={"outgate.dev/test": "true"}))
        values = json.dumps({"image": {"repository": repository, "tag": tag}})
        chart = ("outgate", tmp_path / "charts/outgate", "--namespace", SYSTEM_NAMESPACE)
        cluster.helm("install", *chart, "--values=-", input=values)
        release.wait_for_rollout()
        yield release
    finally:
        remove_installation(cluster)


def test_old_sidecar_keeps_working_uses_its_pending_card_and_obeys_locks(cluster, release, tmp_path):
    team = TeamNamespace(cluster, SimpleNamespace(pki=Pki(tmp_path / "team")))
    server = team.make_pod("server", {"command": ["python3", "-c", _SERVER]}, bound=False)
    team.apply(server)
    team.wait("pod/server")
    url = f"http://{team.get('pod/server')['status']['podIP']}:8080"
    post = {"name": "post", "hosts": [url], "methods": ["POST"], "class": "write", "effect": "approve", "hold": "1s"}
    rules = [{"name": "read", "hosts": [url], "paths": ["/read"]}, post]
    team.apply_policy(http=rules)
    [agent] = team.launch_pods(team.make_pod())
    assert agent.curl("POST", url)[:2] == (428, "approval-pending")

    release.helm("upgrade")
    release.wait_for_rollout()
    poll_until(lambda: agent.curl("GET", f"{url}/read")[0] == 200)
    [card] = poll_until(lambda: team.run_outgate("approvals", "list", "--namespace", team.name))
    team.run_outgate("approvals", "approve", card["id"])
    poll_until(lambda: agent.curl("POST", url)[0] == 200)

    team.apply(make_policy(http=[*rules, {"name": "more", "hosts": [url], "paths": ["/more"]}]))
    poll_until(lambda: agent.curl("GET", f"{url}/more")[0] == 200)
    cluster.run(OUTGATE, "lock", "--namespace", team.name)
    assert agent.curl("GET", f"{url}/read")[:2] == (403, "locked")
    cluster.run(OUTGATE, "unlock", "--namespace", team.name)
    poll_until(lambda: agent.curl("GET", f"{url}/read")[0] == 200)
    team.patch(POLICY, {"spec": {"locked": True}})
    poll_until(lambda: agent.curl("GET", f"{url}/read")[1] == "locked")

    assert agent.sidecar_status["restartCount"] == 0 and "outgate-released" in agent.sidecar_status["image"]
    (tmp_path / "audit.pub").write_text(cluster.run(OUTGATE, "audit", "key").stdout)
    (tmp_path / "records.jsonl").write_text(cluster.run(OUTGATE, "audit", "export").stdout)
    verify = ("audit", "verify", "--json", tmp_path / "records.jsonl", "--key", tmp_path / "audit.pub")
    assert json.loads(cluster.run(OUTGATE, *verify, check=False).stdout)["verified"]
