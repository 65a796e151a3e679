"""The onboarding guide in a captured pod: audit mode records a workload, and the suggested policy keeps it working."""

import asyncio
from pathlib import Path

import pytest
import yaml
from aiohttp import web
from click.testing import CliRunner

from outgate import events, trust_config
from outgate.pod import ANY_PORT, METRICS_PORT
from outgate_cli.main import main
from tests.sidecar.capture.test_inbound import connect_to_agent, start_agent_server
from tests.support.pki import Pki
from tests.support.pod import run_pod
from tests.support.prerequisites import ROOT, require_program, wait_until
from tests.support.sshd import HOST, USER, export_public_key, get_shared_sshd

POLICY_FILE = ROOT / "examples/onboarding/policy.yaml"
API_HOST = "kubernetes.default.svc"


async def echo_authorization(request):
    return web.Response(text=request.headers["Authorization"])


async def start_api_server(pod):
    """Serve `API_HOST` under a CA of its own, and restart the sidecar with the files that admission projects."""
    cluster_pki, tokens_dir = Pki(pod.directory / "cluster", strict=True), Path(pod.review.link.token_file).parent
    pod.external.extra_hosts.add(API_HOST)
    await pod.external.serve(443, echo_authorization, cluster_pki.create_server_context(API_HOST, "other.test"))
    (tokens_dir / trust_config.CLUSTER_CA_FILE).write_text(cluster_pki.pem)
    (tokens_dir / trust_config.NAMESPACE_FILE).write_text("reports")
    await pod.stop_sidecar()
    await pod.start_sidecar()


@pytest.mark.timeout(120)
async def test_suggested_policy_keeps_what_audit_mode_recorded():
    require_program("ssh")
    sshd = get_shared_sshd()
    async with run_pod(yaml.safe_load(POLICY_FILE.read_text())["spec"], inbound_ports=(ANY_PORT,)) as pod:
        await start_api_server(pod)
        await pod.external.forward(22, sshd.port)
        (pod.home / "known_hosts").write_text(f"{HOST} {export_public_key(sshd.host_keys['ssh-ed25519'])}\n")
        ssh = ["ssh", "-i", sshd.directory / "client", "-oUserKnownHostsFile=known_hosts", f"{USER}@{HOST}", "echo hi"]
        servers = [await start_agent_server(pod, port) for port in (8080, 8081)]
        account_dir = pod.trust / trust_config.AUDITED_ACCOUNT_DIR
        curl = ["curl", "-sS", "--cacert", account_dir / "ca.crt", "-H", "Authorization: Bearer own"]

        assert await pod.check_output(*ssh) == "hi\n"
        assert await pod.check_output(*curl, f"https://{API_HOST}/api/v1/namespaces/reports/pods") == "Bearer own"
        assert (account_dir / "token").readlink() == Path(trust_config.AUDITED_TOKEN_MOUNT, "token")
        assert (account_dir / "namespace").read_text() == "reports"
        for _ in range(2):
            (await wait_until(lambda: connect_to_agent(pod, 8080)))[1].close()
        assert not await connect_to_agent(pod, 8082)
        assert not await connect_to_agent(pod, METRICS_PORT + 1)
        assert [intent.target for intent in await pod.get_events(events.Intent) if "inbound" in intent.target] == [
            "inbound connection to port 8080"
        ]

        def run_outgate(*arguments):
            return CliRunner().invoke(
                main, [*map(str, arguments), f"--state={pod.review.state}"], catch_exceptions=False
            )

        suggested_file = pod.directory / "suggested.yaml"
        suggested_file.write_text((await asyncio.to_thread(run_outgate, "suggest", "-f", POLICY_FILE)).stdout)
        spec = yaml.safe_load(suggested_file.read_text())["spec"]
        assert ("mode" in spec, spec["inbound"]) == (False, {"ports": [8080]})
        assert spec["credentials"] == [{"name": "kubernetes-api", "inject": {"serviceAccount": {}}}]
        [rule] = spec["http"]
        assert (rule["credential"], rule["kubernetes"]["resources"]) == ("kubernetes-api", ["pods"])
        assert "now deny" not in (await asyncio.to_thread(run_outgate, "replay", "-f", suggested_file)).stdout
        assert "upstream-untrusted" in await pod.check_output(*curl, "https://other.test/")

        await pod.apply_policy(spec)
        assert await pod.check_output(*ssh) == "hi\n"
        (await connect_to_agent(pod, 8080))[1].close()
        assert not await connect_to_agent(pod, 8081)
        assert "Traceback" not in pod.log.read_text()
        for server in servers:
            server.close()
