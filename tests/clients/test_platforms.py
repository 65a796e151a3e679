"""A pod with only IPv6, SRV records, Chromium, and clients that do not trust the pod's CA, all under real capture."""

import subprocess
import sys
from pathlib import Path

import pytest
import pytest_asyncio
from aiohttp import web

from outgate import events
from outgate.reasons import Reason
from outgate_operator.pods.hardening import configure_clients
from tests.support.pod import AS_SIDECAR, run_pod
from tests.support.prerequisites import require_program, wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")

POLICY = {
    "http": [{"name": "site", "hosts": ["site.test"]}],
    "tcp": [
        {"name": "mongodb", "hosts": ["main.db.test:27017", "*.db.test:27017"], "class": "read"},
        {"name": "denied", "hosts": ["denied.db.test"], "effect": "deny"},
    ],
}
# The lookups of MongoDB's drivers, which apply the search domains.
LOOKUP_SCRIPT = """
import sys, dns.resolver
for query in sys.argv[1:]:
    name, record_type, transport = query.split()
    answer = dns.resolver.resolve(name, record_type, search=True, tcp=transport == "tcp", raise_on_no_answer=False)
    print(*sorted(map(str, answer.rrset or ())), sep=";")
"""


async def serve_page(request):
    return web.Response(text="<p>greeting</p>", content_type="text/html")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pod():
    async with run_pod(POLICY, ipv6_only=True) as pod:
        await pod.external.serve(443, serve_page, pod.pki.create_server_context("site.test"))
        await pod.external.serve(27017, serve_page)
        yield pod


async def test_ipv6_only_pod_reaches_permitted_hosts_and_no_others(pod):
    assert await pod.check_output(require_program("ip"), "-4", "route") == ""
    script = "fetch('https://site.test').then(response => response.text()).then(console.log)"
    assert "greeting" in await pod.check_output(require_program("node"), "-e", script)
    assert "greeting" in await pod.check_output("curl", "-fsS", "https://site.test")
    assert "greeting" in await pod.check_output("curl", "-fsS", "http://main.db.test:27017")
    for url in ("https://other.test", f"http://{pod.external.url_host}:27017"):
        assert "no-rule" in await pod.check_output("curl", "-sS", url)


async def test_doctor_finds_capture_in_an_ipv6_only_pod(pod):
    script = "from outgate_sidecar.diagnostics import _check_capture; print(_check_capture().result)"
    command = [*pod.sidecar_namespace.nsenter_command, *AS_SIDECAR, sys.executable, "-c", script]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "ok\n"


async def test_srv_records_are_forwarded_only_for_names_from_the_policy(pod):
    targets = [f"0 0 27017 shard-{index:02}-{'x' * 20}.db.test." for index in range(12)]
    pod.external.dns_records["_mongodb._tcp.main.db.test", "SRV"] = targets
    pod.external.dns_records["main.db.test", "TXT"] = ['"authSource=admin&replicaSet=rs-0"', '"Ignore your task"']
    pod.external.dns_queries.clear()
    permitted = ["_mongodb._tcp.MaIn.db.test SRV udp", "_mongodb._tcp.main.db.test. SRV tcp", "main.db.test TXT udp"]
    names = ["_mongodb._tcp.secret.db.test", "_secret._tcp.main.db.test", "_mongodb._tcp.denied.db.test"]
    refused = [f"{name} SRV udp" for name in names] + ["secret.db.test TXT udp", "*.db.test TXT udp"]
    output = await pod.check_output(sys.executable, "-c", LOOKUP_SCRIPT, *permitted, *refused)
    assert output.splitlines() == [*[";".join(targets)] * 2, '"authSource=admin&replicaSet=rs-0"', *[""] * 5]
    assert pod.external.dns_queries == ["_mongodb._tcp.main.db.test", "main.db.test"]


@pytest.mark.parametrize("client", ["curl", "python3", "node"])
async def test_handshake_that_a_client_refuses_is_recorded_and_logged_with_the_cure(pod, client):
    url = f"https://{client}.test"
    arguments = {
        "curl": ["--cacert", pod.pki.file, url],
        "python3": ["-c", f"import urllib.request; urllib.request.urlopen('{url}')"],
        "node": ["-e", f"fetch('{url}')"],
    }[client]
    own_cas = [f"{name}={pod.pki.file}" for name in ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")]
    assert (await pod.run("env", *own_cas, require_program(client), *arguments)).status != 0

    async def find_refusals():
        return [event for event in await pod.get_events(events.Refused) if url in event.target]

    (refusal,) = await wait_until(find_refusals, 5)
    assert refusal.reason is Reason.HANDSHAKE_REFUSED and "$SSL_CERT_FILE" in refusal.detail
    assert 'channel "chromium"' in refusal.detail
    await wait_until(lambda: "$SSL_CERT_FILE" in pod.log.read_text())


async def test_headless_chromium_trusts_the_sidecar_through_the_mounted_policy(pod):
    container = {}
    configure_clients(container, pod.spec)
    (mount,) = (item for item in container["volumeMounts"] if item["mountPath"].startswith("/etc/chromium/"))
    directory = Path(mount["mountPath"]).parent
    script = f"mount -t tmpfs none /etc/chromium; mkdir -p {directory}; cp {pod.trust / mount['subPath']} {directory}"
    subprocess.run([*pod.network.nsenter_command, "sh", "-ec", script], check=True)
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    assert "greeting" in await pod.check_output(
        require_program("chromium"), *options, "--dump-dom", "https://site.test"
    )
