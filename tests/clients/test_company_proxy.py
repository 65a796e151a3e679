"""Squid as the company proxy, with a login."""

import json
import re
import shutil
import subprocess
from urllib.parse import quote, unquote

import pytest
import pytest_asyncio
from aiohttp import web
from msgspec.structs import replace

from outgate.action import Destination
from outgate_sidecar.net.dialer import Dialer
from tests.support.pod import run_pod
from tests.support.pod_network import EXTERNAL_ADDRESS, POD_ADDRESS
from tests.support.prerequisites import require_program
from tests.support.sidecar import start_sidecar
from tests.support.upstream import serve_script

module_event_loop = pytest.mark.asyncio(loop_scope="module")

PASSWORD = "p@ss:w/rd-0123456789"
NAMES = ("far.test", "near.test", "a.near.test", "passed.test", "only-the-proxy-knows.example")
POLICY = {
    "http": [
        {"name": "web", "hosts": [*(name for name in NAMES if name != "passed.test"), "http://far.test"]},
        {"name": "down", "hosts": ["far.test:444"]},
        {"name": "wide", "hosts": ["*.wide.test"]},
    ],
    "tcp": [{"name": "passed", "hosts": ["passed.test:443"], "class": "read"}],
}
SQUID = """
http_port {address}:3128
visible_hostname squid.test
dns_nameservers {address}
hosts_file {directory}/hosts
auth_param basic program /usr/lib/squid/basic_ncsa_auth {directory}/passwords
acl known proxy_auth REQUIRED
http_access allow known
cache deny all
cache_mem 0
pinger_enable off
pid_filename none
cache_log {directory}/log
access_log none
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pod():
    async def echo_request(request):
        return web.json_response({"from": request.remote, "headers": [name.lower() for name in request.headers]})

    proxy = f"http://agent:{quote(PASSWORD, '')}@squid.test:3128"
    async with run_pod(POLICY, upstream_proxy=proxy, no_proxy=("near.test",)) as pod:
        await pod.external.serve(443, echo_request, pod.pki.create_server_context(*NAMES))
        await pod.external.serve(80, echo_request)
        (directory := pod.directory / "squid").mkdir()
        shutil.chown(directory, "proxy")
        password_hash = subprocess.check_output([require_program("openssl"), "passwd", "-6", PASSWORD], text=True)
        (directory / "passwords").write_text(f"agent:{password_hash}")
        (directory / "hosts").write_text(f"{EXTERNAL_ADDRESS} {NAMES[-1]}\n")
        (directory / "conf").write_text(SQUID.format(address=EXTERNAL_ADDRESS, directory=directory))
        # Squid leaves shared memory behind when it is killed.
        subprocess.run([*pod.external.nsenter_command, "mount", "-t", "tmpfs", "none", "/dev/shm"], check=True)
        await pod.external.start_server(3128, require_program("squid"), "-N", "-f", directory / "conf")
        yield pod


@module_event_loop
@pytest.mark.parametrize("url", ["http://far.test", "https://far.test", "https://passed.test", f"https://{NAMES[-1]}"])
async def test_request_uses_proxy_and_upstream_gets_no_proxy_authorization(pod, url):
    echoed = json.loads(await pod.check_output("curl", "-fsS", url))
    assert echoed["from"] == EXTERNAL_ADDRESS and "proxy-authorization" not in echoed["headers"]


@module_event_loop
@pytest.mark.parametrize("host", ["near.test", "a.near.test"])
async def test_no_proxy_names_a_host_and_its_subdomains(pod, host):
    assert json.loads(await pod.check_output("curl", "-fsS", f"https://{host}"))["from"] == POD_ADDRESS


@module_event_loop
@pytest.mark.parametrize(
    ("url", "reason"), [("https://other.test", "no-rule"), ("https://a.wide.test", "private-address")]
)
async def test_policy_applies_to_proxied_requests(pod, url, reason):
    assert json.loads(await pod.check_output("curl", "-sS", url))["reason"] == reason


@module_event_loop
async def test_proxy_tunnel_failure_is_reported(pod):
    refusal = json.loads(await pod.check_output("curl", "-sS", "https://far.test:444"))
    assert refusal["reason"] == "upstream-failed" and "the company proxy answered 503" in refusal["detail"]


async def test_proxy_credentials_are_masked_in_its_error_page(tmp_path):
    async def echo_request_head(reader, writer):
        page = quote(await reader.readuntil(b"\r\n\r\n")).encode()
        writer.write(b"HTTP/1.1 503 Unavailable\r\nContent-Length: %d\r\n\r\n%b" % (len(page), page))

    async with serve_script(echo_request_head) as port:
        address = f"http://agent:{quote(PASSWORD, '')}@127.0.0.1:{port}"
        async with start_sidecar(tmp_path, POLICY, upstream_proxy=address) as sidecar:
            page = unquote((await sidecar.client.get("http://far.test/")).text)
    assert re.search(r"Proxy-Authorization: Basic \*{30,}\S{0,3}\r", page), page


@module_event_loop
async def test_wrong_proxy_password_is_reported_without_direct_fallback(pod):
    valid_settings = pod.settings
    for settings in (replace(valid_settings, upstream_proxy="http://agent:wrong@squid.test:3128"), valid_settings):
        await pod.stop_sidecar()
        pod.settings = settings
        await pod.start_sidecar()
        response = json.loads(await pod.check_output("curl", "-sS", "https://far.test"))
        assert (
            response["from"] == EXTERNAL_ADDRESS if settings is valid_settings else "answered 407" in response["detail"]
        )


@pytest.mark.parametrize(
    ("entry", "host", "direct"),
    [
        (".corp.test", "corp.test", True),
        (".corp.test", "a.b.corp.test", True),
        ("corp.test", "notcorp.test", False),
        ("*.corp.test", "corp.test", False),
        ("corp.test:80", "corp.test", True),
        ("corp.test:443", "corp.test", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("*", "any.test", True),
    ],
)
def test_no_proxy_takes_domains_ports_and_ranges(entry, host, direct):
    dialer = Dialer(None, [], "http://squid.test:3128", [entry])
    assert dialer.is_proxied(Destination("http", host, 80)) is not direct


def test_https_proxy_url_is_rejected():
    with pytest.raises(ValueError, match="must be an http:// URL"):
        Dialer(None, [], "https://agent:secret@squid.test")
