"""The commands of docs/install.md, from an empty cluster to an approved action and back.

The lab has no uplink, so the test replaces the images and the example's host. The commands are otherwise as written.
"""

import json
import re
import secrets
import shutil
from pathlib import Path

import pytest

from tests.cluster.cluster import LabCluster, Namespace, Pod, make_manifest, poll_until
from tests.cluster.deployment import remove_installation
from tests.cluster.external_services import SYSTEM_NAMESPACE, make_server_manifests
from tests.support.prerequisites import OUTGATE, ROOT

pytestmark = pytest.mark.lengthy

GUIDE = ROOT / "docs/install.md"
UPSTREAM_URL = "http://upstream.vault.svc:8080"
_UPSTREAM = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        print("POST with", self.headers["Authorization"], flush=True)
        self.send_response(204)
        self.end_headers()
HTTPServer(("", 8080), Handler).serve_forever()
"""


def get_guide_commands(marker):
    """Return the commands of the guide's shell block that contains `marker`."""
    [block] = [block for block in re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.S) if marker in block]
    return block.replace("\\\n", "").replace("https://example.com", UPSTREAM_URL).splitlines()


@pytest.fixture
def run_shell(cluster, tmp_path):
    """Yield a function that runs a command in a copy of the checkout, logged in to a Vault with no auth method."""
    if not isinstance(cluster, LabCluster):
        pytest.skip("the vault CLI reaches a Service's address only on the lab cluster")
    images, token, vault = cluster.images, secrets.token_hex(16), Namespace(cluster, "vault")
    for directory in ("charts", "examples"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    example = tmp_path / "examples/on-call.yaml"
    text = re.sub(r"python:3\.\d+", images["agent"], example.read_text())
    example.write_text(text.replace("[example.com]", json.dumps([UPSTREAM_URL])))
    repository, _, tag = images["outgate"].rpartition(":")
    values = tmp_path / "charts/outgate/values.yaml"
    default_image = 'repository: outgate\n  tag: ""'
    values.write_text(values.read_text().replace(default_image, f"repository: {repository}\n  tag: {tag}"))

    server = ["vault", "server", "-dev", "-dev-listen-address=0.0.0.0:8200", f"-dev-root-token-id={token}"]
    vault.apply(make_manifest("Namespace", "vault", labels={"outgate.dev/test": "true"}))
    try:
        vault.kubectl("wait", "serviceaccount/default", "--for=create")
        # Vault's Helm chart creates this binding by default.
        binding = ("clusterrolebinding", "outgate-test-guide")
        vault.kubectl("create", *binding, "--clusterrole=system:auth-delegator", "--serviceaccount=vault:default")
        vault.kubectl("label", *binding, "outgate.dev/test=true")
        vault.apply(
            make_manifest("Secret", "files"),
            *make_server_manifests("vault", images["vault"], 8200, server),
            *make_server_manifests("upstream", images["agent"], 8080, ["python3", "-c", _UPSTREAM]),
        )
        vault.wait("pods", "--all")
        variables = (f"VAULT_ADDR=http://{Pod(vault, 'vault').status['podIP']}:8200", f"VAULT_TOKEN={token}")
        prelude = f"set -o pipefail; cd {tmp_path}; PATH={Path(OUTGATE).parent}:$PATH"
        yield lambda command: cluster.run("env", *variables, "bash", "-c", f"{prelude}\n{command}").stdout
    finally:
        remove_installation(cluster)
        cluster.kubectl("delete", "namespaces", "agents", SYSTEM_NAMESPACE, "--ignore-not-found")


def test_ten_commands_reach_an_approved_action_and_cleanup_leaves_a_working_cluster(cluster, run_shell):
    commands = get_guide_commands("--setup-auth in-cluster")
    assert len(commands) <= 10
    *setup_commands, request_command, logs_command, approve_command = commands
    for command in setup_commands:
        run_shell(command)
    run_shell(f"({request_command}) </dev/null >/dev/null 2>&1")
    approval_id = poll_until(lambda: re.search(r"approve (\S+) YOUR_NAME", run_shell(logs_command)))[1]
    upstream = Pod(Namespace(cluster, "vault"), "upstream")
    assert "POST" not in upstream.read_log()
    run_shell(approve_command.replace(" ID ", f" {approval_id} "))
    poll_until(lambda: "POST with Bearer not-a-real-token" in upstream.read_log())

    agents = Namespace(cluster, "agents")
    containers = [{"name": "main", "image": cluster.images["agent"]}]

    def is_admitted(account):
        pod = make_manifest("Pod", "ordinary", spec={"serviceAccountName": account, "containers": containers})
        return agents.dry_run(pod).returncode == 0

    run_shell(f"helm uninstall outgate -n {SYSTEM_NAMESPACE} --wait")
    assert (is_admitted("default"), is_admitted("demo")) == (True, False)
    agents.kubectl("delete", "pod/agent", "--grace-period=1")
    for command in get_guide_commands("delete validatingwebhookconfiguration"):
        run_shell(command)
    poll_until(lambda: is_admitted("default") and is_admitted("demo"))
    kinds = "validatingadmissionpolicies,validatingwebhookconfigurations,mutatingwebhookconfigurations,crds"
    assert "outgate" not in cluster.kubectl("get", kinds, "--output=name").stdout
